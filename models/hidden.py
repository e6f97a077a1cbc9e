"""The hidden layer that all tasks share, and the linear predictor."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from taskzoo.datasets import DataError
from taskzoo.models.checks import check_choice, check_count, check_positive, to_float
from taskzoo.models.equations import format_normal


class HiddenLayer(eqx.Module):
    """A layer h(x) = (1, g(W x + W_0)) whose weights all tasks share. Each task regresses on h(x).

    With g = tanh, the entries of W are N(0, weight_scale^2 / number of inputs) and those of W_0 are N(0, bias_scale^2).
    A linear layer only selects a subspace, because the task coefficients absorb its scale and bias: W is uniform over
    matrices with orthonormal rows, and there is no W_0.

    Args:
        units: the number of hidden units.
        activation: the function g, "tanh" or "linear".
        weight_scale: the prior scale of W under tanh.
        bias_scale: the prior standard deviation of W_0 under tanh.
    """

    units: int = eqx.field(static=True)
    activation: str = eqx.field(static=True, default="tanh")
    weight_scale: float = eqx.field(converter=to_float, default=1.0, kw_only=True)
    bias_scale: float = eqx.field(converter=to_float, default=1.0, kw_only=True)

    def __check_init__(self) -> None:
        check_count(self, "units")
        check_choice("activation", self.activation, "tanh", "linear")
        check_positive(self, "weight_scale", "bias_scale")

    @property
    def is_linear(self) -> bool:
        return self.activation == "linear"

    @property
    def coefficient_names(self) -> tuple[str, ...]:
        return ("intercept", *(f"unit_{unit + 1}" for unit in range(self.units)))

    def equations(self) -> list[str]:
        """Return the lines that a model prints for this layer."""
        if self.is_linear:
            return [f"h = W x in {self.units} units", "W ~ uniform over orthonormal rows"]
        weights = format_normal("W sqrt(inputs)", self.weight_scale)
        return [f"h = tanh(W x + W0) in {self.units} units", weights, format_normal("W0", self.bias_scale)]

    def sample_weights(self, n_inputs: int) -> Float[Array, "unit input"]:
        """Return the matrix (W_0, W) for `n_inputs` inputs, the first of which is the constant."""
        if n_inputs < 2:
            raise DataError("A hidden layer needs per-task inputs. Name them with inputs=[...].")
        shape = (self.units, n_inputs - 1)
        zero_bias = jnp.zeros((self.units, 1))
        if self.is_linear:
            return jnp.concatenate([zero_bias, _sample_orthonormal(*shape)], axis=1)
        weight_prior = dist.Normal(jnp.zeros(shape), self.weight_scale / np.sqrt(shape[1]))
        weights = numpyro.sample("hidden_weights", weight_prior.to_event(2))
        biases = numpyro.sample("hidden_bias", dist.Normal(zero_bias, self.bias_scale).to_event(2))
        return jnp.concatenate([biases, weights], axis=1)

    def activate[T: (Array, np.ndarray)](self, preactivation: T) -> T:
        """Return g(`preactivation`), for a NumPy or JAX array."""
        return preactivation if self.is_linear else preactivation.__array_namespace__().tanh(preactivation)

    def __call__(
        self, weights: Float[Array, "unit input"], x: Float[Array, " input *row"]
    ) -> Float[Array, " unit+1 *row"]:
        """Return h(`x`) under `weights`, with the constant as its first component."""
        return jnp.concatenate([x[:1], self.activate(jnp.tensordot(weights, x, 1))])


def compute_linear_predictor[T: (Array, np.ndarray)](
    x: T,
    coef: T,
    *,
    hidden: HiddenLayer | None = None,
    hidden_weights: T | None = None,
    shared_x: T | None = None,
    shared_coef: T | None = None,
) -> T:
    """Return eta = coef . h(x) + shared_coef . shared_x, of shape (*batch, row, draw), for NumPy or JAX arrays.

    Parameters have their draws on the last axis, so that rows and draws meet in one matrix product. Batch axes
    broadcast as in `matmul`.

    Args:
        x: the inputs, of shape (*batch, row, input). The first input is the constant.
        coef: the task coefficients, of shape (*batch, coefficient, draw).
        hidden: the layer h. Without one, h(x) = x.
        hidden_weights: the weights of `hidden`, of shape (input, unit, draw).
        shared_x: the shared inputs, of shape (*batch, row, shared). None omits the shared term.
        shared_coef: their coefficients, of shape (shared, draw).
    """
    if hidden is None or hidden_weights is None:
        eta = x @ coef
    else:
        xp = x.__array_namespace__()
        activations = hidden.activate(xp.tensordot(x, hidden_weights, 1))
        eta = coef[..., :1, :] + xp.einsum("...rud,...ud->...rd", activations, coef[..., 1:, :])
    if shared_x is not None and shared_coef is not None and len(shared_coef):
        eta += shared_x @ shared_coef
    return eta


def _sample_orthonormal(row_count: int, column_count: int) -> Array:
    """Return a uniformly distributed matrix with orthonormal rows, or orthonormal columns if it is tall.

    It is the Gram-Schmidt orthonormalization of a Gaussian matrix V, which is uniform for any distribution of V V'.
    """
    if row_count > column_count:
        return _sample_orthonormal(column_count, row_count).T
    # The `numpyro.factor` makes V V' Wishart with many degrees of freedom, which keeps samplers away from the funnel
    # at a singular V.
    degrees_of_freedom = max(column_count, row_count + 20)
    entry_prior = dist.Normal(jnp.zeros((row_count, column_count)), degrees_of_freedom**-0.5)
    basis = numpyro.sample("hidden_span", entry_prior.to_event(2))
    cholesky = jnp.linalg.cholesky(jnp.inner(basis, basis))
    numpyro.factor("hidden_conditioning", (degrees_of_freedom - column_count) * jnp.log(jnp.diag(cholesky)).sum())
    return solve_triangular(cholesky, basis, lower=True)
