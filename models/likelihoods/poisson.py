"""Counts of events."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array
from scipy.special import gammaln, xlogy

from taskzoo.datasets import TaskData
from taskzoo.models.likelihoods.base import Likelihood, check_counts, check_rows


class Poisson(Likelihood):
    """y ~ Poisson(exposure exp(eta)).

    Args:
        exposure: the name of the column that holds each row's exposure. By default, every exposure is one.
    """

    exposure: str | None = eqx.field(static=True, default=None)

    def __check_init__(self) -> None:
        if not isinstance(self.exposure, str | None):
            raise TypeError(f"exposure must be the name of a column, not {self.exposure!r}.")

    @property
    def columns(self) -> tuple[str, ...]:
        return () if self.exposure is None else (self.exposure,)

    def equations(self) -> list[str]:
        return [f"y ~ Poisson({' '.join([*self.columns, 'exp(eta)'])})"]

    def read_row_parameter(self, data: TaskData) -> np.ndarray:
        if self.exposure is None:
            return np.ones(data.n_rows)
        values = data.column(self.exposure)
        return check_rows(values > 0, data, self.exposure, values, "must hold positive exposures")

    def read_target(self, data: TaskData) -> np.ndarray:
        return check_counts(data, data.target, data.y)

    def compute_link_scaling(self, y: np.ndarray, row_parameter: np.ndarray) -> tuple[float, float]:
        overall_rate = (y.sum() + 0.5) / row_parameter.sum() if len(y) else 1.0
        return float(np.log(overall_rate)), 1.0

    def standardize(
        self, y: np.ndarray, row_parameter: np.ndarray, center: float, scale: float
    ) -> tuple[np.ndarray, np.ndarray]:
        return y, row_parameter * np.exp(center)

    def distribution(self, eta: Array, row_parameter: Any, noise: Array) -> dist.Distribution:
        return dist.Poisson(row_parameter * jnp.exp(eta))

    def log_kernel(self, y: Array, eta: Array, row_parameter: Array) -> Array:
        return y * eta - row_parameter * jnp.exp(eta)

    def log_constant(self, y: np.ndarray, row_parameter: np.ndarray) -> np.ndarray:
        return xlogy(y, row_parameter) - gammaln(y + 1)

    def initialize_predictor(self, y: np.ndarray, row_parameter: np.ndarray) -> np.ndarray:
        return np.log((y + 0.5) / row_parameter)

    def compute_moments(
        self, eta: np.ndarray, row_parameter: np.ndarray, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        rate = row_parameter * np.exp(eta)
        return rate, rate

    def sample_targets(
        self, rng: np.random.Generator, eta: np.ndarray, row_parameter: np.ndarray, noise: np.ndarray
    ) -> np.ndarray:
        # NumPy rejects rates whose counts could overflow a 64-bit integer.
        return rng.poisson(np.minimum(row_parameter * np.exp(eta), 1e18))
