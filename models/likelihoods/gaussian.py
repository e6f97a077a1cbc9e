"""Real-valued targets."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jaxtyping import Array
from scipy.special import ndtri

from taskzoo.datasets import DataError, TaskData
from taskzoo.models.checks import check_positive, to_float
from taskzoo.models.equations import format_half_normal, format_number
from taskzoo.models.law import TASK_PLATE, Tasks
from taskzoo.models.likelihoods.base import Likelihood, check_rows, compute_order_statistics
from taskzoo.models.scaling import compute_center_and_scale

_SQRT_TWO_PI = math.sqrt(2 * math.pi)


def _convert_noise(value: Any) -> Any:
    """Return `value` in a hashable form: a mapping or Series becomes a tuple of (task, sd) pairs."""
    if isinstance(value, Mapping | pd.Series):
        return tuple((task, float(sd)) for task, sd in value.items())
    return float(value) if isinstance(value, Real) else value


class Gaussian(Likelihood):
    """y ~ N(eta, noise^2).

    Args:
        noise: "shared" for one standard deviation, noise ~ HalfNormal(noise_scale). "per_task" adds
            log noise_t ~ N(log noise, spread^2), spread ~ HalfNormal(spread_scale). Anything else gives known standard
            deviations in the target's units: a number, a mapping or Series by task, or the name of a column.
        noise_scale: the prior scale of a learned `noise`.
        spread_scale: the prior scale of the standard deviation of log noise_t across tasks.
    """

    is_conjugate: ClassVar[bool] = True
    noise: Any = eqx.field(static=True, converter=_convert_noise, default="shared")
    noise_scale: float = eqx.field(converter=to_float, default=1.0, kw_only=True)
    spread_scale: float = eqx.field(converter=to_float, default=0.5, kw_only=True)

    def __check_init__(self) -> None:
        check_positive(self, "noise_scale", "spread_scale")
        is_by_task = isinstance(self.noise, tuple) and all(isinstance(pair, tuple) for pair in self.noise)
        if not (is_by_task or isinstance(self.noise, str | float)):
            raise TypeError('noise must be "shared", "per_task", a number, a mapping by task or the name of a column.')
        if isinstance(self.noise, float):
            check_positive(self, "noise")

    @property
    def has_known_noise(self) -> bool:
        return self.noise not in ("shared", "per_task")

    @property
    def learns_noise(self) -> bool:
        return not self.has_known_noise

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.noise,) if self.has_known_noise and isinstance(self.noise, str) else ()

    def equations(self) -> list[str]:
        if self.has_known_noise:
            value = format_number(self.noise) if isinstance(self.noise, float) else "given by task"
            value = self.noise if isinstance(self.noise, str) else value
            return ["y ~ N(eta, noise^2)", f"noise = {value}, in the target's units"]
        noise_line = format_half_normal("noise", self.noise_scale)
        if self.noise == "shared":
            return ["y ~ N(eta, noise^2)", noise_line]
        spread_line = format_half_normal("spread", self.spread_scale)
        return ["y ~ N(eta, noise[t]^2)", "log noise[t] ~ N(log noise, spread^2)", noise_line, spread_line]

    def read_row_parameter(self, data: TaskData) -> np.ndarray:
        if not self.has_known_noise:
            return np.ones(data.n_rows)
        if isinstance(self.noise, float):
            return np.full(data.n_rows, self.noise)
        if isinstance(self.noise, str):
            try:
                values = data.column(self.noise)
            except DataError as error:
                context = f'noise={self.noise!r} is not "shared" or "per_task", so it names a column. '
                raise DataError(context + error.args[0]) from None
            return check_rows(values > 0, data, self.noise, values, "must hold positive standard deviations")
        # Labels that the data lack have index -1, which is the extra last entry.
        task_sd = np.full(data.n_tasks + 1, np.nan)
        task_sd[data.locate([task for task, _ in self.noise])] = [sd for _, sd in self.noise]
        values = task_sd[data.task_index]
        is_valid = np.isfinite(values) & (values > 0)
        if not is_valid.all():
            task = data.tasks.tolist()[data.task_index[np.argmin(is_valid)]]
            raise DataError(f"noise= gives no positive standard deviation for task {task!r}.")
        return values

    def read_target(self, data: TaskData) -> np.ndarray:
        return data.y

    def compute_link_scaling(self, y: np.ndarray, row_parameter: np.ndarray) -> tuple[float, float]:
        center, scale = compute_center_and_scale(y)
        return float(center), float(scale)

    def standardize(
        self, y: np.ndarray, row_parameter: np.ndarray, center: float, scale: float
    ) -> tuple[np.ndarray, np.ndarray]:
        return (y - center) / scale, row_parameter / scale if self.has_known_noise else row_parameter

    def unstandardize_target(self, y: np.ndarray, center: float, scale: float) -> np.ndarray:
        return center + scale * y

    def unstandardize_latents(self, latents: dict[str, np.ndarray], scale: float) -> dict[str, np.ndarray]:
        return {} if self.has_known_noise else {"noise": latents["noise"] * scale}

    def strip_metadata(self) -> Likelihood:
        return replace(self, noise=1.0) if self.has_known_noise else self

    def sample_noise(self, tasks: Tasks) -> Array:
        if self.has_known_noise:
            return jnp.ones(())
        noise = jnp.asarray(numpyro.sample("noise", dist.HalfNormal(self.noise_scale)))
        if self.noise == "shared":
            return noise
        spread = numpyro.sample("noise_spread", dist.HalfNormal(self.spread_scale))
        with numpyro.plate(TASK_PLATE, tasks.n_tasks):
            return noise * jnp.exp(spread * numpyro.sample("noise_offset", dist.Normal()))

    def distribution(self, eta: Array, row_parameter: Any, noise: Array) -> dist.Distribution:
        return dist.Normal(eta, row_parameter * noise)

    def log_kernel(self, y: Array, eta: Array, row_parameter: Array) -> Array:
        return -0.5 * ((y - eta) / row_parameter) ** 2

    def log_constant(self, y: np.ndarray, row_parameter: np.ndarray) -> np.ndarray:
        return -np.log(row_parameter * _SQRT_TWO_PI)

    def initialize_predictor(self, y: np.ndarray, row_parameter: np.ndarray) -> np.ndarray:
        return y

    def compute_moments(
        self, eta: np.ndarray, row_parameter: np.ndarray, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return eta, (row_parameter * noise) ** 2

    def sample_targets(
        self, rng: np.random.Generator, eta: np.ndarray, row_parameter: np.ndarray, noise: np.ndarray
    ) -> np.ndarray:
        return eta + row_parameter * noise * rng.standard_normal(eta.shape)

    def compute_quantiles(
        self, probabilities: list[float], eta: np.ndarray, row_parameter: np.ndarray, noise: np.ndarray
    ) -> Any:
        # All rows use one stratified sample of errors, so identical rows get identical intervals.
        draw_count = eta.shape[-1]
        midpoints = (np.arange(draw_count) + 0.5) / draw_count
        errors = np.random.default_rng(0).permutation(ndtri(midpoints))
        ranks = np.array(probabilities) * draw_count - 0.5
        return compute_order_statistics(eta + row_parameter * noise * errors, ranks)
