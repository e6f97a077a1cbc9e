"""Priors under which each task's coefficients follow a single Gaussian."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from taskzoo.models.checks import check_positive, to_float
from taskzoo.models.equations import format_normal
from taskzoo.models.law import Law, Tasks
from taskzoo.models.priors.base import Hierarchical, Prior, require_features, sample_mean, sample_trend


class Independent(Prior):
    """No pooling: coef_t ~ N(0, scale^2 I).

    Args:
        scale: the prior standard deviation of each coefficient.
    """

    separable: ClassVar[bool] = True
    scale: float = eqx.field(converter=to_float, default=2.5)

    def __check_init__(self) -> None:
        check_positive(self, "scale")

    def __call__(self, tasks: Tasks) -> Law:
        return Law(jnp.zeros(tasks.n_inputs), scale=jnp.broadcast_to(self.scale, tasks.n_inputs))

    def equations(self) -> list[str]:
        return [format_normal("coef[t]", self.scale)]


class Pooled(Prior):
    """Complete pooling: coef_t = mean, mean ~ N(0, mean_scale^2 I).

    Args:
        mean_scale: the prior standard deviation of each entry of `mean`.
    """

    separable: ClassVar[bool] = True
    mean_scale: float = eqx.field(converter=to_float, default=2.5)

    def __check_init__(self) -> None:
        check_positive(self, "mean_scale")

    def __call__(self, tasks: Tasks) -> Law:
        return Law(sample_mean(self.mean_scale, np.eye(tasks.n_inputs)))

    def equations(self) -> list[str]:
        return ["coef[t] = mean", format_normal("mean", self.mean_scale)]


class SharedMean(Hierarchical):
    """Random intercepts and slopes: coef_t ~ N(mean, covariance), mean ~ N(0, mean_scale^2 I).

    Args:
        mean_scale: the prior standard deviation of each entry of `mean`.
        covariance: "full" for diag(sd) R diag(sd), or "diagonal" for diag(sd^2).
        sd_scale: the scale in sd ~ HalfNormal(sd_scale).
        correlation: the concentration in R ~ LKJ(correlation).
    """

    separable: ClassVar[bool] = True

    def __call__(self, tasks: Tasks) -> Law:
        all_inputs = np.eye(tasks.n_inputs)
        mean = sample_mean(self.mean_scale, all_inputs)
        factor, scale = self.sample_covariance(all_inputs)
        return Law(mean, factor, scale)

    def equations(self) -> list[str]:
        return [
            "coef[t] ~ N(mean, covariance)",
            format_normal("mean", self.mean_scale),
            *self.format_covariance_equations(),
        ]


class TaskFeatures(Hierarchical):
    """Random effects regressed on task features f_t: coef_t ~ N(mean + f_t trend, covariance).

    Args:
        trend_scale: the prior standard deviation of each entry of `trend`.
        mean_scale: the prior standard deviation of each entry of `mean`.
        covariance: "full" for diag(sd) R diag(sd), or "diagonal" for diag(sd^2).
        sd_scale: the scale in sd ~ HalfNormal(sd_scale).
        correlation: the concentration in R ~ LKJ(correlation).
    """

    separable: ClassVar[bool] = True
    trend_scale: float = eqx.field(converter=to_float, default=0.5, kw_only=True)

    def __check_init__(self) -> None:
        check_positive(self, "trend_scale")

    def __call__(self, tasks: Tasks) -> Law:
        require_features(self, tasks)
        all_inputs = np.eye(tasks.n_inputs)
        mean = sample_mean(self.mean_scale, all_inputs)
        trend = sample_trend(self.trend_scale, tasks)
        factor, scale = self.sample_covariance(all_inputs)
        return Law(mean, factor, scale, trend=trend)

    def equations(self) -> list[str]:
        return [
            "coef[t] ~ N(mean + features[t] trend, covariance)",
            format_normal("mean", self.mean_scale),
            format_normal("trend", self.trend_scale),
            *self.format_covariance_equations(),
        ]
