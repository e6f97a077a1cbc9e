"""The static structure of a model on a set of tasks."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from taskzoo.datasets.limits import require_memory
from taskzoo.inference.density.unconstrained import LatentLayout, constrain_latents
from taskzoo.inference.gaussian.covariance_factor import CovarianceFactor
from taskzoo.inference.runtime.compilation import tracing_context
from taskzoo.models.law import Law, Tasks
from taskzoo.models.model import Model
from taskzoo.models.program import sample_cluster_means

#: The approximate number of arrays of the size of a field's Cholesky factor that a gradient holds.
_FIELD_COPY_COUNT = 20


@dataclass(frozen=True)
class ModelStructure:
    """The sizes and the type of a model's coefficient distribution and latents, which key its compiled programs."""

    layout: LatentLayout
    #: The number of latents in `layout`, plus those of a mixture's weights and cluster means.
    marginal_latent_count: int
    max_clusters: int
    is_mixture: bool
    is_nonparametric: bool
    is_gated: bool
    has_field: bool
    #: The number of standard normal random effects of a task.
    effect_rank: int
    #: The number of entries in the covariance factors of all clusters.
    covariance_factor_size: int
    base_rank: int
    #: `base_rank` if the base measure has a random mean, and otherwise zero.
    base_mean_rank: int
    uses_features: bool
    #: The `sources` of the `Law`.
    factor_symmetry: str | None
    #: The number of leading random effects that are factor scores.
    effect_factor_count: int


def sample_mixture_latents(distribution: Law) -> tuple[Array, Array, Array]:
    """Return the log weights, base mean and cluster deviations of `distribution`: one cluster if it is no mixture."""
    if distribution.mixture is None:
        return jnp.zeros(1), jnp.zeros(0), jnp.zeros((1, 0))
    return distribution.mixture.weights.sample_log_weights(), *sample_cluster_means(distribution.mixture)


def infer_structure(model: Model, tasks: Tasks) -> ModelStructure:
    """Return the structure of `model` on `tasks`, by tracing it without compiling."""
    leaves, treedef = jax.tree.flatten((model, tasks))
    return _trace_structure(treedef, tuple(jax.ShapeDtypeStruct(np.shape(x), np.result_type(x)) for x in leaves))


@lru_cache(64)
def _trace_structure(treedef: Any, leaves: tuple[jax.ShapeDtypeStruct, ...]) -> ModelStructure:
    structures = []
    with tracing_context():
        jax.eval_shape(lambda *tracers: structures.append(_read_structure(*treedef.unflatten(tracers))), *leaves)
    return structures[0]


def _read_structure(model: Model, tasks: Tasks) -> ModelStructure:
    population, latents = constrain_latents(lambda: model.sample_population(tasks), None, None)
    distribution = population.distribution
    if not isinstance(distribution, Law):
        raise TypeError(f"{type(model.prior).__name__} must return a Law, not {type(distribution).__name__}.")
    mixture = distribution.mixture
    is_nonparametric = mixture is not None and mixture.weights.is_nonparametric
    if is_nonparametric and latents.layout.cluster_latent_indices:
        raise ValueError("The clusters of a Dirichlet process can differ in their means only.")
    is_gated = mixture is not None and mixture.weights.marginalize_weights(tasks.n_tasks).is_gated
    base_rank = distribution.base.shape[1]
    if distribution.field is not None:
        links = distribution.field.links
        element_count = _FIELD_COPY_COUNT * links.n_nodes * links.bandwidth * base_rank**2
        require_memory(element_count, "Coupling the tasks", "Link each task to fewer others, or use fewer inputs.")
    _, mixture_latents = constrain_latents(lambda: sample_mixture_latents(distribution), None, None)
    factor, _ = distribution.get_covariance_factors()
    return ModelStructure(
        layout=latents.layout,
        marginal_latent_count=latents.layout.global_count + mixture_latents.layout.global_count,
        max_clusters=distribution.max_clusters,
        is_mixture=mixture is not None,
        is_nonparametric=is_nonparametric,
        is_gated=is_gated,
        has_field=distribution.field is not None,
        effect_rank=CovarianceFactor.from_distribution(distribution).column_count,
        covariance_factor_size=factor.size,
        base_rank=base_rank,
        base_mean_rank=0 if mixture is None or mixture.level_scale is None else base_rank,
        uses_features=is_gated or distribution.trend is not None or distribution.mean.ndim > 1,
        factor_symmetry=distribution.sources,
        effect_factor_count=0 if distribution.sources is None or base_rank else factor.shape[-1],
    )
