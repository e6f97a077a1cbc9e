"""Successes out of a known number of trials."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array
from scipy.special import expit, gammaln, logit

from taskzoo.datasets import TaskData
from taskzoo.models.likelihoods.base import Likelihood, check_counts, check_rows


@jax.custom_jvp
def _softplus(eta: Array) -> Array:
    return jnp.maximum(eta, 0) + jnp.log1p(jnp.exp(-jnp.abs(eta)))


@_softplus.defjvp
def _softplus_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The value and the derivative share one exponential, which dominates the cost per row.
    (eta,) = primals
    (tangent,) = tangents
    exponential = jnp.exp(jnp.where(eta > 0, -eta, eta))
    value = jnp.where(eta > 0, eta, 0) + jnp.log(1 + exponential)
    derivative = jnp.where(eta > 0, 1, exponential) / (1 + exponential)
    return value, derivative * tangent


class Logistic(Likelihood):
    """y ~ Binomial(row_parameter, sigmoid(eta)): the base class of `Bernoulli` and `Binomial`."""

    def distribution(self, eta: Array, row_parameter: Any, noise: Array) -> dist.Distribution:
        return dist.BinomialLogits(eta, row_parameter.astype(int))

    def log_kernel(self, y: Array, eta: Array, row_parameter: Any) -> Array:
        return y * eta - row_parameter * _softplus(eta)

    def log_constant(self, y: np.ndarray, row_parameter: np.ndarray) -> np.ndarray:
        return gammaln(row_parameter + 1) - gammaln(y + 1) - gammaln(row_parameter - y + 1)

    def initialize_predictor(self, y: np.ndarray, row_parameter: np.ndarray) -> np.ndarray:
        return logit((y + 0.5) / (row_parameter + 1))

    def compute_moments(
        self, eta: np.ndarray, row_parameter: np.ndarray, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        probability = expit(eta)
        return row_parameter * probability, row_parameter * probability * (1 - probability)

    def sample_targets(
        self, rng: np.random.Generator, eta: np.ndarray, row_parameter: np.ndarray, noise: np.ndarray
    ) -> np.ndarray:
        return rng.binomial(row_parameter.astype(int), expit(eta))


class Binomial(Logistic):
    """y ~ Binomial(trials, sigmoid(eta)).

    Args:
        trials: the name of the column that holds each row's number of trials.
    """

    trials: str = eqx.field(static=True)

    def __check_init__(self) -> None:
        if not isinstance(self.trials, str):
            raise TypeError(f"trials must be the name of a column, not {self.trials!r}.")

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.trials,)

    def equations(self) -> list[str]:
        return [f"y ~ Binomial({self.trials}, sigmoid(eta))"]

    def read_row_parameter(self, data: TaskData) -> np.ndarray:
        return check_counts(data, self.trials, data.column(self.trials))

    def read_target(self, data: TaskData) -> np.ndarray:
        trials = self.read_row_parameter(data)
        y = check_counts(data, data.target, data.y)
        return check_rows(y <= trials, data, data.target, y, f"cannot exceed {self.trials!r}")
