"""Latent factor priors: coef_t = mean + loadings s_t + e_t (Zhang, Ghahramani and Yang, 2008)."""

from typing import Any, ClassVar, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr
from jaxtyping import Array, Float

from taskzoo.models.checks import check_count, check_positive, to_float
from taskzoo.models.equations import format_half_normal, format_normal, format_number
from taskzoo.models.law import TASK_PLATE, Law, Tasks
from taskzoo.models.priors.base import Prior, sample_mean, sample_vector

#: Appended to the equation of a scale that `Tasks.coefficient_scales` multiplies.
SLOPE_SCALING_SUFFIX = ", with the scale of slopes divided by sqrt(number of slopes)"


def sample_loadings(scale: Any, rank: int, tasks: Tasks) -> Float[Array, "input rank"]:
    """Return Gaussian loadings of this `scale` for `rank` latent factors whose distribution is rotation invariant.

    Only the product loadings loadings' is then identified, and samplers would have to traverse all rotations. The
    factors are therefore rotated so that the loadings are triangular along `tasks.axes`. With a chi-distributed
    diagonal, the distribution of the product is unchanged for any axes (Bartlett decomposition).
    """
    loadings = _sample_standard_loadings(tasks, rank)
    axes = tasks.get_leading_axes(rank - 1)
    axis_count = axes.shape[1]
    squared_diagonal = sample_vector("loading_length", dist.Gamma((rank - np.arange(axis_count)) / 2, 0.5))
    diagonal = jnp.sqrt(squared_diagonal)[:, None] * np.eye(axis_count, rank)
    loadings += axes @ (diagonal - jnp.triu(axes.T @ loadings))
    return _scale_loadings(loadings, scale, tasks)


def sample_laplace_scales(tasks: Tasks, rank: int) -> Float[Array, "task rank"]:
    """Return `rank` scales for each of `tasks` that turn standard normal factor scores into Laplace(0, 1) variates.

    A Laplace variate is a Gaussian one whose variance is exponential with mean two. Saved fits depend on this site.
    """
    with numpyro.plate(TASK_PLATE, tasks.n_tasks):
        variance = -2 * log_ndtr(sample_vector("source_quantile", dist.Normal(jnp.zeros(rank))))
    return jnp.sqrt(variance + 1e-300)


def _sample_standard_loadings(tasks: Tasks, rank: int) -> Array:
    return sample_vector("loading_noise", dist.Normal(jnp.zeros((tasks.n_inputs, rank))))


def _scale_loadings(loadings: Array, scale: Any, tasks: Tasks) -> Array:
    return jnp.asarray(numpyro.deterministic("loadings", (scale * tasks.coefficient_scales)[:, None] * loadings))


class LowRank(Prior):
    """The base class of factor models: coef_t = mean + loadings s_t + e_t, e_t ~ N(0, diag(sd^2)).

    `mean_scale`, `loading_scale` and `sd_scale` apply to the intercept. For slopes they are divided by the square root
    of the number of slopes, so that the prior variance of eta does not grow with the number of inputs.
    """

    rank: int = eqx.field(static=True)
    mean_scale: float = eqx.field(converter=to_float, default=2.5, kw_only=True)
    loading_scale: float = eqx.field(converter=to_float, default=1.0, kw_only=True)
    sd_scale: float = eqx.field(converter=to_float, default=1.0, kw_only=True)

    def __check_init__(self) -> None:
        check_count(self, "rank")
        check_positive(self, "mean_scale", "loading_scale", "sd_scale")

    def _sample_distribution(
        self, tasks: Tasks, loadings: Array, symmetry: Literal["rotate", "permute"], factor_scale: Array | None = None
    ) -> Law:
        """Return the coefficient distribution with these `loadings`, sampling `sd` and `mean`."""
        sd = sample_vector("sd", dist.HalfNormal(self.sd_scale * tasks.coefficient_scales))
        mean = sample_mean(self.mean_scale * tasks.coefficient_scales)
        return Law(mean, factor=loadings, scale=sd, source_scale=factor_scale, sources=symmetry)

    def _format_equations(self, score_distribution: str, loadings_line: str | None = None) -> list[str]:
        return [
            "coef[t] ~ N(mean + loadings s[t], diag(sd^2))",
            f"s[t] ~ {score_distribution}, factor scores of dimension {self.rank}",
            format_normal("mean", self.mean_scale) + SLOPE_SCALING_SUFFIX,
            (loadings_line or format_normal("loadings", self.loading_scale)) + SLOPE_SCALING_SUFFIX,
            format_half_normal("sd", self.sd_scale) + SLOPE_SCALING_SUFFIX,
        ]


class Subspace(LowRank):
    """Factor analysis of the coefficients, which lie near an affine subspace:

        coef_t ~ N(mean + loadings s_t, diag(sd^2)),   s_t ~ N(0, I),   loadings ~ N(0, loading_scale^2).

    The scales are those of the intercept. For slopes they are divided by the square root of the number of slopes.

    Args:
        rank: the number of latent factors, which is the length of s_t.
        mean_scale: the prior standard deviation of each entry of `mean`.
        loading_scale: the prior scale of each loading.
        sd_scale: the scale in sd ~ HalfNormal(sd_scale).
    """

    separable: ClassVar[bool] = True

    def __call__(self, tasks: Tasks) -> Law:
        loadings = sample_loadings(self.loading_scale, self.rank, tasks)
        return self._sample_distribution(tasks, loadings, symmetry="rotate")

    def equations(self) -> list[str]:
        return self._format_equations("N(0, I)")


class SparseSources(LowRank):
    """A factor model in which each task depends mostly on a few factors:

        coef_t ~ N(mean + loadings s_t, diag(sd^2)),   s_tj ~ Laplace(0, 1),   loadings ~ N(0, loading_scale^2).

    The scales are those of the intercept. For slopes they are divided by the square root of the number of slopes.

    Args:
        rank: the number of latent factors, which is the length of s_t.
        mean_scale: the prior standard deviation of each entry of `mean`.
        loading_scale: the prior scale of each loading.
        sd_scale: the scale in sd ~ HalfNormal(sd_scale).
    """

    separable: ClassVar[bool] = True

    def __call__(self, tasks: Tasks) -> Law:
        factor_scale = sample_laplace_scales(tasks, self.rank)
        loadings = _scale_loadings(_sample_standard_loadings(tasks, self.rank), self.loading_scale, tasks)
        return self._sample_distribution(tasks, loadings, symmetry="permute", factor_scale=factor_scale)

    def equations(self) -> list[str]:
        return self._format_equations("Laplace(0, 1)")


class SparseLoadings(LowRank):
    """A factor model in which each factor affects mostly a few coefficients:

        coef_t ~ N(mean + loadings s_t, diag(sd^2)),   s_t ~ N(0, I),   loadings ~ Laplace(0, loading_scale).

    The scales are those of the intercept. For slopes they are divided by the square root of the number of slopes.

    Args:
        rank: the number of latent factors, which is the length of s_t.
        mean_scale: the prior standard deviation of each entry of `mean`.
        loading_scale: the prior scale of each loading.
        sd_scale: the scale in sd ~ HalfNormal(sd_scale).
    """

    separable: ClassVar[bool] = True

    def __call__(self, tasks: Tasks) -> Law:
        # Transforming Gaussian noise by Laplace quantiles keeps the log density differentiable at zero.
        noise = _sample_standard_loadings(tasks, self.rank)
        sign = jnp.where(noise < 0, -1.0, 1.0)
        laplace_variates = -sign * (np.log(2) + log_ndtr(-sign * noise))
        loadings = _scale_loadings(laplace_variates, self.loading_scale, tasks)
        return self._sample_distribution(tasks, loadings, symmetry="permute")

    def equations(self) -> list[str]:
        return self._format_equations("N(0, I)", f"loadings ~ Laplace(0, {format_number(self.loading_scale)})")
