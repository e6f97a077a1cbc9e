"""The convolution of a potential with a Gaussian of full rank, and its gradient in closed form.

Let x = mean + L u with standard normal u, and S = L L'. Integrating out u turns the potential on x, with precision J
and information vector h, into a potential on the mean, with precision M and information vector g:

    M = (I + J S)^-1 J,   g = (I + J S)^-1 h,   dM = -M dS M,   dg = -M dS g.

The gradient therefore needs no backward pass through the factorization, and a third of the matrix products.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from taskzoo.inference.gaussian.batched_linalg import (
    batched_matmul,
    make_batched_identity,
    map_in_tiles,
    transpose_batch,
)
from taskzoo.inference.gaussian.potential import GaussianConditional, GaussianPotential


class _Residuals(NamedTuple):
    """The values that the forward pass saves for the backward pass."""

    #: (M, g).
    message: GaussianPotential
    #: L.
    factor: Float[Array, "x u #n"]
    #: The distribution of u at a mean of zero, with inverse Cholesky factor W.
    conditional: GaussianConditional
    #: W L' J.
    coupling: Float[Array, "u x n"]


def convolve_potential(
    potential: GaussianPotential, factor: Float[Array, "x u #n"], noise: Float[Array, " #n"]
) -> GaussianPotential:
    """Return `potential` to the power 1 / `noise`^2, convolved with N(0, `factor` `factor`').

    `noise` divides `factor` instead of `potential`, so that the tasks' precisions are constants in the gradient.
    """
    message, log_det_scale = map_in_tiles(_compute_convolution, potential, factor / noise)
    message = message.temper(noise**2)
    return message._replace(log_scale=message.log_scale + log_det_scale)


@jax.custom_vjp
def _compute_convolution(
    potential: GaussianPotential, factor: Float[Array, "x u #n"]
) -> tuple[GaussianPotential, Float[Array, " n"]]:
    """Return the potential on the mean and, separately, the log determinant term of its `log_scale`."""
    output, _ = _convolve_with_residuals(potential, factor)
    return output


def _convolve_with_residuals(
    potential: GaussianPotential, factor: Array
) -> tuple[tuple[GaussianPotential, Array], _Residuals]:
    factor_transpose = transpose_batch(factor)
    information_vector = optimization_barrier(potential.information_vector)
    cross_precision = batched_matmul(factor_transpose, potential.precision)
    conditional = GaussianPotential(
        precision=batched_matmul(factor_transpose, transpose_batch(cross_precision)),
        information_vector=batched_matmul(factor_transpose, information_vector),
        log_scale=potential.log_scale,
    ).compute_conditional()
    coupling = conditional.whiten(cross_precision)
    message = GaussianPotential(
        precision=potential.precision - batched_matmul(transpose_batch(coupling), coupling),
        information_vector=information_vector - batched_matmul(transpose_batch(coupling), conditional.whitened_mean),
        log_scale=potential.log_scale + 0.5 * (conditional.whitened_mean**2).sum(0),
    )
    return (message, conditional.log_det_scale), _Residuals(message, factor, conditional, coupling)


def _convolve_forward(potential: Any, factor: Any) -> Any:
    # With `symbolic_zeros=True`, JAX wraps every array argument in a `CustomVJPPrimal`.
    return _convolve_with_residuals(GaussianPotential(*(primal.value for primal in potential)), factor.value)


def _convolve_backward(
    residuals: _Residuals, cotangents: tuple[GaussianPotential, Array]
) -> tuple[GaussianPotential, Array]:
    """Return the cotangents of the potential and the factor. `d_name` is the cotangent of `name`."""
    (precision, information, _), factor, conditional, coupling = residuals
    d_message, d_log_det = cotangents
    d_precision, d_information, d_log_scale, d_log_det = (
        jnp.zeros(cotangent.shape) if isinstance(cotangent, SymbolicZero) else cotangent
        for cotangent in (*d_message, d_log_det)
    )
    left_vector = d_log_scale / 2 * information - batched_matmul(precision, d_information)
    d_covariance = left_vector[:, None] * information - d_log_det / 2 * precision
    if not isinstance(d_message.precision, SymbolicZero):
        d_covariance -= batched_matmul(precision, batched_matmul(d_precision, precision))
    if factor.shape[-1] == 1:
        d_covariance = d_covariance.sum(-1, keepdims=True)

    # S g and S M come from the conditional of u. As products with S they would be lost to rounding at small noise.
    mode = batched_matmul(factor, conditional.transform_noise())
    # (I - S M) d_information.
    propagated = d_information - batched_matmul(factor, conditional.unwhiten(batched_matmul(coupling, d_information)))
    # Only a hidden layer needs the cotangent of J. Otherwise XLA eliminates it as dead code.
    conditional_factor = batched_matmul(factor, transpose_batch(conditional.inverse_cholesky))
    # I - S M.
    propagator = make_batched_identity(len(information)) - batched_matmul(conditional_factor, coupling)
    d_input_precision = batched_matmul(propagator, batched_matmul(d_precision, transpose_batch(propagator)))
    d_input_precision -= d_log_det / 2 * batched_matmul(conditional_factor, transpose_batch(conditional_factor))
    d_input_precision -= (propagated + d_log_scale / 2 * mode)[:, None] * mode
    d_potential = GaussianPotential(
        precision=d_input_precision, information_vector=propagated + d_log_scale * mode, log_scale=d_log_scale
    )
    return d_potential, batched_matmul(d_covariance + transpose_batch(d_covariance), factor)


_compute_convolution.defvjp(_convolve_forward, _convolve_backward, symbolic_zeros=True)
