"""Gaussian potentials in information form, and their integrals against Gaussian priors.

A prior enters through a factor L of its covariance, as x = L u with standard normal u. For a potential with precision
J, only I + L'JL is factorized, which stays well conditioned as the prior's covariance tends to zero.
"""

from typing import NamedTuple

import jax
from jaxtyping import Array, Float

from taskzoo.inference.gaussian.batched_linalg import (
    batched_matmul,
    invert_cholesky,
    make_batched_identity,
    sum_log_diagonal,
    transpose_batch,
)
from taskzoo.inference.gaussian.covariance_factor import CovarianceFactor


class GaussianPotential(NamedTuple):
    """A batch of functions exp(log_scale + information_vector' x - x' precision x / 2)."""

    precision: Float[Array, "x x n"]
    information_vector: Float[Array, "x n"]
    log_scale: Float[Array, " n"]

    def multiply_precision(self, x: Float[Array, " x #n"]) -> Float[Array, "x n"]:
        """Return the product of the precision and `x`."""
        return batched_matmul(self.precision, x)

    def multiply_precision_columns(self, matrix: Float[Array, "x k"]) -> Float[Array, "x k n"]:
        """Return the product of the precision and `matrix`, which the batch shares."""
        return transpose_batch(batched_matmul(matrix.T, self.precision))

    def evaluate_log(self, x: Float[Array, " x #n"]) -> Float[Array, " n"]:
        """Return the logarithm of the potential at `x`."""
        return self.log_scale + (x * (self.information_vector - 0.5 * self.multiply_precision(x))).sum(0)

    def translate_origin(self, origin: Float[Array, " x #n"]) -> GaussianPotential:
        """Return the potential as a function of x - `origin`."""
        return GaussianPotential(
            precision=self.precision,
            information_vector=self.information_vector - self.multiply_precision(origin),
            log_scale=self.evaluate_log(origin),
        )

    def compose_linear(self, factor: CovarianceFactor) -> GaussianPotential:
        """Return the potential as a function of u, where x = `factor` u."""
        return GaussianPotential(
            precision=factor.multiply_transpose(transpose_batch(factor.multiply_transpose(self.precision))),
            information_vector=factor.multiply_transpose(self.information_vector),
            log_scale=self.log_scale,
        )

    def temper(self, variance: Float[Array, " n"]) -> GaussianPotential:
        """Return the potential to the power 1 / `variance`."""
        return jax.tree.map(lambda parameter: parameter * (1 / variance), self)

    def sum_by_cluster(self, membership: Float[Array, "n cluster"]) -> GaussianPotential:
        """Return the product of the potentials in each cluster, given the one-hot matrix `membership`."""
        return jax.tree.map(lambda parameter: parameter @ membership, self)

    def compute_conditional(self) -> GaussianConditional:
        """Return the normalized product of the potential and the standard normal density."""
        inverse_cholesky = invert_cholesky(make_batched_identity(len(self.information_vector)) + self.precision)
        whitened_mean = batched_matmul(inverse_cholesky, self.information_vector)
        log_evidence = self.log_scale + 0.5 * (whitened_mean**2).sum(0) + sum_log_diagonal(inverse_cholesky)
        return GaussianConditional(inverse_cholesky, whitened_mean, log_evidence)

    def compute_log_evidence(self) -> Float[Array, " n"]:
        """Return `compute_conditional().log_evidence`, with a cheaper gradient: the conditional's first two moments."""
        return _compute_log_evidence(self)


class GaussianConditional(NamedTuple):
    """The normalized product of a potential on u and the standard normal density.

    A draw is u = W'(whitened_mean + noise), where W is `inverse_cholesky` and the noise is standard normal.
    """

    inverse_cholesky: Float[Array, "u u n"]
    whitened_mean: Float[Array, "u n"]
    #: The logarithm of the product's normalizing constant.
    log_evidence: Float[Array, " n"]

    @property
    def log_det_scale(self) -> Float[Array, " n"]:
        """log det W."""
        return sum_log_diagonal(self.inverse_cholesky)

    def whiten(self, u: Float[Array, " u *k #n"]) -> Float[Array, " u *k n"]:
        """Return W `u`."""
        return batched_matmul(self.inverse_cholesky, u)

    def unwhiten(self, whitened: Float[Array, " u #n"]) -> Float[Array, "u n"]:
        """Return W' `whitened`."""
        return batched_matmul(transpose_batch(self.inverse_cholesky), whitened)

    def transform_noise(self, noise: Float[Array, " u #n"] | float = 0.0) -> Float[Array, "u n"]:
        """Return the draw of u for the standard normal `noise`. The default gives the mean."""
        return self.unwhiten(self.whitened_mean + noise)


@jax.custom_vjp
def _compute_log_evidence(potential: GaussianPotential) -> Float[Array, " n"]:
    return potential.compute_conditional().log_evidence


def _compute_log_evidence_forward(potential: GaussianPotential) -> tuple[Array, GaussianConditional]:
    conditional = potential.compute_conditional()
    return conditional.log_evidence, conditional


def _compute_log_evidence_backward(conditional: GaussianConditional, cotangent: Array) -> tuple[GaussianPotential]:
    mean = conditional.transform_noise()
    covariance = batched_matmul(transpose_batch(conditional.inverse_cholesky), conditional.inverse_cholesky)
    second_moment = covariance + mean[:, None] * mean
    potential_cotangent = GaussianPotential(
        precision=-0.5 * cotangent * second_moment, information_vector=cotangent * mean, log_scale=cotangent
    )
    return (potential_cotangent,)


_compute_log_evidence.defvjp(_compute_log_evidence_forward, _compute_log_evidence_backward)
