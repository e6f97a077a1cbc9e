"""The argument of a prior (`Tasks`) and its return value (`Law`, the coefficient distribution)."""

from dataclasses import replace
from typing import Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from taskzoo.datasets import DataError
from taskzoo.datasets.messages import mention_parameter
from taskzoo.models.checks import check_choice
from taskzoo.models.field import Field, Links
from taskzoo.models.weights import Weights

TASK_PLATE = "tasks"
CLUSTER_PLATE = "clusters"


class Tasks(eqx.Module):
    """The task metadata that a prior may depend on.

    Attributes:
        features: the standardized task features.
        inputs: the names of a task's coefficients, with the intercept first.
        n_shared: the number of shared inputs.
        n_raw_inputs: the number of inputs before any hidden layer, including the constant.
        max_clusters: the number of components allocated for a nonparametric mixture. None lets the prior choose.
        links: the graph that the prior's `link` returned.
        axes: orthonormal estimates of the directions in which the coefficients vary most. They may affect the
            parameterization of a prior, but not its distribution.
    """

    features: Float[Array, "task feature"]
    inputs: tuple[str, ...] = eqx.field(static=True)
    n_shared: int = eqx.field(static=True)
    n_raw_inputs: int = eqx.field(static=True)
    max_clusters: int | None = eqx.field(static=True, default=None)
    links: Links | None = None
    axes: Float[Array, "input axis"] | None = None

    @property
    def n_tasks(self) -> int:
        return self.features.shape[0]

    @property
    def n_features(self) -> int:
        return self.features.shape[1]

    @property
    def n_inputs(self) -> int:
        return len(self.inputs)

    @property
    def coefficient_scales(self) -> Float[np.ndarray, " input"]:
        """Relative scales under which all slopes together contribute as much variance to eta as the intercept."""
        return np.r_[1.0, np.full(self.n_inputs - 1, max(self.n_inputs - 1, 1) ** -0.5)]

    @property
    def graph(self) -> Links:
        assert self.links is not None, "a prior with a field must define link()"
        return self.links

    def get_leading_axes(self, count: int) -> Float[Array, "input axis"]:
        """Return at most the first `count` columns of `axes`."""
        return jnp.zeros((self.n_inputs, 0)) if self.axes is None else jnp.asarray(self.axes)[:, :count]

    def with_max_clusters(self, max_clusters: int | None) -> Tasks:
        """Return a copy with this `max_clusters`."""
        return replace(self, max_clusters=max_clusters)

    def select_coefficients(self, on: tuple[str, ...] | None) -> tuple[np.ndarray, np.ndarray]:
        """Return two selection matrices: the identity's columns for the coefficients in `on`, and for the others.

        None selects all coefficients. The name of a categorical column selects all its levels.
        """
        is_selected = np.full(self.n_inputs, on is None)
        for name in on or ():
            is_match = np.array([column == name or column.startswith(f"{name}[") for column in self.inputs])
            if not is_match.any():
                raise DataError(
                    mention_parameter("on", "on=")
                    + f" names {name!r}, but the per-task coefficients are {list(self.inputs)}."
                )
            is_selected |= is_match
        identity = np.eye(self.n_inputs)
        return identity[:, is_selected], identity[:, ~is_selected]


class Mixture(eqx.Module):
    """Clusters whose means are drawn from a Gaussian base measure:

        center_k = base (level + u_k),   u_k ~ N(0, I),   level ~ N(0, diag(level_scale^2)).

    Attributes:
        weights: the distribution of the cluster labels.
        base: a factor of the base measure's covariance.
        level_scale: the prior standard deviations of `level`, the base measure's mean. None fixes it at zero.
    """

    weights: Weights
    base: Float[Array, "input rank"]
    level_scale: Float[Array, " rank"] | None = None


class Law(eqx.Module):
    """The distribution of the coefficients of task t in cluster k, given the prior's latents:

        N(mean_t + f_t trend + center,  factor_k diag(source_scale_t^2) factor_k' + diag(scale_k^2)).

    Only `mean` is required, and the task and cluster axes are optional. With neither `factor` nor `scale`, the
    distribution is a point mass.

    Attributes:
        mean: the mean, before the terms below are added.
        factor: a factor of the low-rank term of the covariance.
        scale: the standard deviations of its diagonal term.
        trend: the coefficients of the regression on the task features f_t.
        mixture: clusters. `center` is then the mean of cluster k.
        field: a Gaussian Markov random field. `center` is then its contribution to task t.
        source_scale: per-task multipliers of the columns of `factor`.
        sources: if set, fits report the base of the mixture or field, or else `factor`, as loadings. The value is the
            symmetry of the latent factors: "rotate" if rotations leave the model unchanged, and "permute" if only
            permutations and sign changes do.
    """

    mean: Float[Array, "*task input"]
    factor: Float[Array, "*cluster input rank"] | None = None
    scale: Float[Array, "*cluster input"] | None = None
    trend: Float[Array, "feature input"] | None = None
    mixture: Mixture | None = None
    field: Field | None = None
    source_scale: Float[Array, "task rank"] | None = None
    sources: Literal["rotate", "permute"] | None = eqx.field(static=True, default=None)

    def __check_init__(self) -> None:
        check_choice("sources", self.sources, None, "rotate", "permute")
        if self.mixture is not None and self.field is not None:
            raise ValueError("A Law can have a mixture or a field, but not both.")
        if self.sources is not None and self.base.shape[1] == 0 and (self.factor is None or self.factor.ndim != 2):
            raise ValueError("A Law with sources needs loadings: one factor for all clusters, a mixture or a field.")

    @property
    def base(self) -> Float[Array, "input rank"]:
        """The base of the mixture or field. It has no columns if there is neither."""
        structure = self.field if self.mixture is None else self.mixture
        return jnp.zeros((self.mean.shape[-1], 0)) if structure is None else structure.base

    @property
    def max_clusters(self) -> int:
        return 1 if self.mixture is None else self.mixture.weights.max_clusters

    def compute_task_means(self, tasks: Tasks) -> Float[Array, "task input"]:
        """Return mean_t + f_t trend for each of `tasks`."""
        mean = self.mean if self.trend is None else self.mean + tasks.features @ self.trend
        return jnp.broadcast_to(mean, (tasks.n_tasks, tasks.n_inputs))

    def get_covariance_factors(self) -> tuple[Float[Array, "#cluster input rank"], Float[Array, "#cluster input_or_0"]]:
        """Return `factor` and `scale`, empty if omitted. Their cluster axis has length one if clusters share them."""
        factor = jnp.zeros((self.mean.shape[-1], 0)) if self.factor is None else self.factor
        scale = jnp.zeros(0) if self.scale is None else self.scale
        cluster_shape = jnp.broadcast_shapes(factor.shape[:-2], scale.shape[:-1], (1,))
        return (
            jnp.broadcast_to(factor, cluster_shape + factor.shape[-2:]),
            jnp.broadcast_to(scale, cluster_shape + scale.shape[-1:]),
        )
