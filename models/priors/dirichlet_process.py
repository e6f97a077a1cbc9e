"""A prior that learns the number of clusters (Xue, Liao, Carin and Krishnapuram, 2007)."""

from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array

from taskzoo.models.checks import check_count, check_positive, to_float
from taskzoo.models.equations import format_normal, format_number
from taskzoo.models.law import Law, Mixture, Tasks
from taskzoo.models.priors.base import sample_mean, sample_vector
from taskzoo.models.priors.clusters import ClusterPrior
from taskzoo.models.priors.sources import SLOPE_SCALING_SUFFIX, sample_loadings
from taskzoo.models.weights import Gamma, StickBreaking, Weights


class Normal(eqx.Module):
    """A fixed base measure: center_c ~ N(mean, scale^2 I).

    Args:
        mean: the mean of the cluster means.
        scale: their standard deviation.
    """

    mean: float = eqx.field(converter=to_float, default=0.0)
    scale: float = eqx.field(converter=to_float, default=2.5)

    def __check_init__(self) -> None:
        check_positive(self, "scale")

    def sample_mixture(self, selection: np.ndarray, weights: Weights) -> tuple[Array, Mixture]:
        """Return the fixed mean of a `Law`, and its mixture with `weights` over the coefficients in `selection`."""
        mean = selection.sum(1) * jnp.asarray(self.mean)
        return mean, Mixture(weights, jnp.reshape(self.scale, (-1, 1)) * selection)

    def equations(self) -> list[str]:
        """Return the lines that a model prints for this base measure."""
        return [format_normal("center[c]", self.scale, self.mean)]


class NormalGamma(eqx.Module):
    """A learned base measure:

        center_c ~ N(level, diag(1 / precision)),   precision_j ~ Gamma(shape, rate),
        level ~ N(0, diag(1 / (mean_precision precision))).

    Args:
        shape: the shape of the prior of each precision.
        rate: its rate.
        mean_precision: the precision of `level`, the base measure's mean, as a multiple of `precision`.
    """

    shape: float = eqx.field(converter=to_float, default=1.0)
    rate: float = eqx.field(converter=to_float, default=0.1)
    mean_precision: float = eqx.field(converter=to_float, default=1.0)

    def __check_init__(self) -> None:
        check_positive(self, "shape", "rate", "mean_precision")

    def sample_mixture(self, selection: np.ndarray, weights: Weights) -> tuple[Array, Mixture]:
        """Return the fixed mean of a `Law`, and its mixture with `weights` over the coefficients in `selection`."""
        ones = jnp.ones(selection.shape[1])
        precision = sample_vector("base_precision", dist.Gamma(self.shape * ones, self.rate))
        mean = jnp.zeros(len(selection))
        return mean, Mixture(weights, selection * precision**-0.5, level_scale=ones * self.mean_precision**-0.5)

    def equations(self) -> list[str]:
        """Return the lines that a model prints for this base measure."""
        return [
            "center[c] ~ N(level, 1 / precision)",
            f"level ~ N(0, 1 / ({format_number(self.mean_precision)} precision))",
            f"precision ~ {Gamma(self.shape, self.rate)}",
        ]


def _convert_concentration(value: Any) -> Any:
    return value if isinstance(value, Gamma) else to_float(value)


class DirichletProcess(ClusterPrior):
    """An unbounded number of clusters: coef_t ~ G, G ~ DP(concentration, base).

    Tasks in a cluster have identical coefficients, unless `scatter` is set. Coefficients outside `on` always have
    random effects, around one mean.

    Args:
        concentration: a number, or a `Gamma` hyperprior.
        base: the base measure, a `Normal` or a `NormalGamma`.
        scatter: whether tasks have random effects around their cluster's mean, with one covariance for all clusters.
        truncation: the number of stick-breaking components in `model.program`, SVI and empirical Bayes. The last
            takes the remaining mass. NUTS samples the untruncated process.
        rank: a number of latent factors that replace `base`, so that the cluster means lie in a subspace:
            center_c = mean + loadings s_c, s_c ~ N(0, I), with `mean` and `loadings` as in `Subspace`.
        loading_scale: the prior scale of `loadings`.
        on: the names of the coefficients in which clusters differ. By default, all of them.
        shift: whether the mean also has the term f_t trend, for task features f_t.
        trend_scale: the prior standard deviation of each entry of `trend`.
        mean_scale: the prior standard deviation of each entry of `mean`.
        covariance: "full" for diag(sd) R diag(sd), or "diagonal" for diag(sd^2).
        sd_scale: the scale in sd ~ HalfNormal(sd_scale).
        correlation: the concentration in R ~ LKJ(correlation).
    """

    separable: ClassVar[bool] = True
    concentration: float | Gamma = eqx.field(converter=_convert_concentration, default=Gamma(2.0, 1.0))
    base: Normal | NormalGamma = NormalGamma()
    scatter: bool = eqx.field(static=True, default=False, kw_only=True)
    truncation: int = eqx.field(static=True, default=20, kw_only=True)
    rank: int | None = eqx.field(static=True, default=None, kw_only=True)
    loading_scale: float = eqx.field(converter=to_float, default=1.0, kw_only=True)

    def __check_init__(self) -> None:
        check_count(self, "truncation", 2)
        if not isinstance(self.concentration, Gamma):
            check_positive(self, "concentration")
        if not isinstance(self.base, Normal | NormalGamma):
            raise TypeError(f"base must be tz.priors.Normal(...) or NormalGamma(...), not {self.base!r}.")
        check_positive(self, "loading_scale")
        if self.rank is not None:
            check_count(self, "rank")
            if not eqx.tree_equal(self.base, NormalGamma()):
                raise ValueError("With rank=, the factor scores are standard normal and base= is unused. Omit one.")

    def __call__(self, tasks: Tasks) -> Law:
        clustered, unclustered = tasks.select_coefficients(self.on)
        weights = StickBreaking(tasks.max_clusters or self.truncation, self.concentration)
        if self.rank is None:
            mean, mixture = self.base.sample_mixture(clustered, weights)
            mean += sample_mean(self.mean_scale, unclustered)
        else:
            mixture = Mixture(weights, sample_loadings(self.loading_scale * clustered.sum(1), self.rank, tasks))
            mean = sample_mean(self.mean_scale * tasks.coefficient_scales)
        factor, scale = self.sample_covariance(np.eye(tasks.n_inputs) if self.scatter else unclustered)
        trend = self.sample_optional_trend(tasks)
        return Law(mean, factor, scale, trend=trend, mixture=mixture, sources=None if self.rank is None else "rotate")

    def equations(self) -> list[str]:
        if self.rank is None:
            center_lines = self.base.equations()
            if self.on is not None:
                center_lines.append(format_normal("mean", self.mean_scale))
        else:
            center_lines = [
                "center[c] = mean + loadings s[c]",
                f"s[c] ~ N(0, I), factor scores of dimension {self.rank}",
                format_normal("mean", self.mean_scale) + SLOPE_SCALING_SUFFIX,
                format_normal("loadings", self.loading_scale) + SLOPE_SCALING_SUFFIX,
            ]
        center_lines[0] += self.format_on_suffix()
        has_random_effects = self.scatter or self.on is not None
        covariance_lines = self.format_covariance_equations() if has_random_effects else []
        if has_random_effects and not self.scatter:
            covariance_lines[1] += f", and zero for {', '.join(self.on)}"
        alpha = self.concentration
        return [
            *self.format_coefficient_equations("covariance" if has_random_effects else None),
            *center_lines,
            *covariance_lines,
            "c[t] ~ ChineseRestaurant(concentration)",
            f"concentration ~ {alpha}" if isinstance(alpha, Gamma) else f"concentration = {format_number(alpha)}",
        ]
