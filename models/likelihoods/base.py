"""The interface that every likelihood implements.

Throughout, `y` is a row's target and `eta` its linear predictor. `row_parameter` is its known parameter: the number of
trials, the exposure or the noise standard deviation. `noise` is its task's learned noise standard deviation. Both are
one where the likelihood has no such quantity.
"""

from abc import abstractmethod
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, Float

from taskzoo.datasets import DataError, TaskData
from taskzoo.datasets.errors import format_row
from taskzoo.models.law import Tasks


class Likelihood(eqx.Module):
    """The distribution of `y` given `eta`.

    The generative program uses `distribution`. Inference uses the faster `log_kernel + log_constant`, which must equal
    its log density at unit noise.
    """

    #: Whether the log density is quadratic in eta, so that a task's Gaussian potential is exact.
    is_conjugate: ClassVar[bool] = False

    def equations(self) -> list[str]:
        """Return the lines that a model prints for this likelihood."""
        return [f"y ~ {type(self).__name__}(eta)"]

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the data columns that `read_row_parameter` reads."""
        return ()

    @property
    def learns_noise(self) -> bool:
        return False

    def read_row_parameter(self, data: TaskData) -> np.ndarray:
        """Return the row parameter of each row of `data`."""
        return np.ones(data.n_rows)

    @abstractmethod
    def read_target(self, data: TaskData) -> np.ndarray:
        """Return the targets of `data` as numbers. Raise `DataError` if any is outside the support."""

    def compute_link_scaling(self, y: np.ndarray, row_parameter: np.ndarray) -> tuple[float, float]:
        """Return the center and scale that standardize eta, estimated from `y` and `row_parameter`."""
        return 0.0, 1.0

    def standardize(
        self, y: np.ndarray, row_parameter: np.ndarray, center: float, scale: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the `y` and `row_parameter` whose linear predictor is (eta - `center`) / `scale`."""
        return y, row_parameter

    def unstandardize_target(self, y: np.ndarray, center: float, scale: float) -> np.ndarray:
        """Return `y` in its original units, inverting `standardize` for this `center` and `scale`."""
        return y

    def unstandardize_latents(self, latents: dict[str, np.ndarray], scale: float) -> dict[str, np.ndarray]:
        """Return the entries of `latents` that have the target's units, multiplied by its `scale`."""
        return {}

    def strip_metadata(self) -> Likelihood:
        """Return a copy without the fields that only `read_row_parameter` needs, which would cause recompilation."""
        return self

    def sample_noise(self, tasks: Tasks) -> Float[Array, "*task"]:
        """Return `noise`, shared or for each of `tasks`, sampling its latents with `numpyro.sample`."""
        return jnp.ones(())

    @abstractmethod
    def distribution(self, eta: Array, row_parameter: Any, noise: Array) -> dist.Distribution:
        """Return the distribution of the target given `eta`, `row_parameter` and `noise`."""

    @abstractmethod
    def log_kernel(self, y: Array, eta: Array, row_parameter: Array) -> Array:
        """Return the terms of log p(`y` | `eta`, `row_parameter`) at unit noise that depend on eta, concave in eta."""

    @abstractmethod
    def log_constant(self, y: np.ndarray, row_parameter: np.ndarray) -> np.ndarray:
        """Return the terms of that log density that depend only on `y` and `row_parameter`."""

    @abstractmethod
    def initialize_predictor(self, y: np.ndarray, row_parameter: np.ndarray) -> np.ndarray:
        """Return a finite eta that fits each row's `y` and `row_parameter`, to initialize Newton's method."""

    @abstractmethod
    def compute_moments(
        self, eta: np.ndarray, row_parameter: np.ndarray, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and variance of the target given `eta`, `row_parameter` and `noise`."""

    @abstractmethod
    def sample_targets(
        self, rng: np.random.Generator, eta: np.ndarray, row_parameter: np.ndarray, noise: np.ndarray
    ) -> np.ndarray:
        """Return targets drawn with `rng`, given `eta`, `row_parameter` and `noise`."""

    def compute_quantiles(
        self, probabilities: list[float], eta: np.ndarray, row_parameter: np.ndarray, noise: np.ndarray
    ) -> Any:
        """Return each row's posterior predictive quantiles at `probabilities`, with shape (probability, row).

        The last axis of `eta`, `row_parameter` and `noise` indexes posterior draws.
        """
        draws = self.sample_targets(np.random.default_rng(0), eta, row_parameter, noise)
        expected_counts = np.array(probabilities) * eta.shape[-1]
        return compute_order_statistics(draws, np.ceil(expected_counts - 1e-9) - 1)


def compute_order_statistics(values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return the order statistics of each row of `values` at `ranks`, with shape (rank, row).

    Ranks start at zero, and fractional ones are interpolated. Sorting is much faster than `np.quantile`.
    """
    ranks = ranks.clip(0, values.shape[1] - 1)
    sorted_values = np.sort(values).T
    lower = sorted_values[np.floor(ranks).astype(int)]
    upper = sorted_values[np.ceil(ranks).astype(int)]
    return lower + (ranks % 1)[:, None] * (upper - lower)


def check_rows(is_valid: np.ndarray, data: TaskData, column: str, values: np.ndarray, requirement: str) -> np.ndarray:
    """Return `values`, the contents of `column` in `data`, if every entry of `is_valid` is true.

    Otherwise raise a `DataError` that states `requirement` and names the first invalid row.
    """
    if not is_valid.all():
        index = int(np.argmin(is_valid))
        row = format_row(data.row_labels[index])
        raise DataError(f"Column {column!r} {requirement}, but " + row + f" holds {values[index]:g}.")
    return values


def check_counts(data: TaskData, column: str, values: np.ndarray) -> np.ndarray:
    """Return `values`, the contents of `column` in `data`. Raise `DataError` unless they are nonnegative integers."""
    is_count = (values >= 0) & (values == np.round(values))
    return check_rows(is_count, data, column, values, "must hold counts (0, 1, 2, ...)")
