"""The population parameters of each draw, computed from its coefficient distribution on the standardized scale."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from taskzoo.inference.density.padding import drop_rows
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.draws import Draws
from taskzoo.inference.runtime.parallel import map_draws, precompile_map_draws
from taskzoo.inference.runtime.random import make_keys, wrap_key
from taskzoo.models.law import Law
from taskzoo.models.weights import Gate, encode_one_hot

#: Correlations are reported for at most this many coefficients, since their number grows quadratically.
MAX_CORRELATED_INPUTS = 30
_CHUNK_SIZE = 100


class LowRankCovariance(NamedTuple):
    """The covariances factor factor' + diag(scale^2), which for many inputs are too large to store densely."""

    factor: Float[Any, "draw *cluster input rank"]
    scale: Float[Any, "draw *cluster input"]

    def is_nonzero(self) -> bool:
        """Return whether any of the covariances is nonzero."""
        return bool(self.factor.any() or self.scale.any())

    def to_dense(self) -> Float[np.ndarray, "draw *cluster input input"]:
        """Return the covariance matrices."""
        return self.factor @ self.factor.mT + self.scale[..., None] ** 2 * np.eye(self.scale.shape[-1])

    def compute_sd(self, matrix: Float[np.ndarray, "#draw input input"] | None = None) -> np.ndarray:
        """Return the standard deviations, after the linear map `matrix` if there is one."""
        if matrix is None:
            return np.sqrt((self.factor**2).sum(-1) + self.scale**2)
        factor_variance = (transform_vectors(self.factor.mT, matrix) ** 2).sum(-2)
        return np.sqrt(factor_variance + transform_vectors(self.scale**2, matrix**2))

    def compute_correlations(self, matrix: Float[np.ndarray, "#draw row input"]) -> Float[np.ndarray, "draw pair"]:
        """Return the correlations after the linear map `matrix`, for its pairs of rows in upper-triangular order."""
        factor = matrix @ self.factor
        covariance = factor @ factor.mT + matrix * self.scale[:, None] ** 2 @ matrix.mT
        sd = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
        rows, columns = np.triu_indices(factor.shape[1], 1)
        return covariance[:, rows, columns] / (sd[:, rows] * sd[:, columns] + 1e-300)


def transform_vectors(
    vectors: Float[np.ndarray, "draw *any input"], matrix: Float[np.ndarray, "#draw input input"]
) -> Any:
    """Return each draw's `matrix` times each of its `vectors`."""
    vector_count = vectors.size // vectors.shape[-1] // len(matrix)
    return (vectors.reshape(len(matrix), vector_count, vectors.shape[-1]) @ matrix.mT).reshape(vectors.shape)


class PopulationParameters(NamedTuple):
    #: For a task with average features.
    cluster_means: Float[Any, "draw cluster input"]
    #: The cluster axis has length one if the clusters share one covariance.
    within_covariance: LowRankCovariance
    #: The moments of the mixture over the tasks' clusters, or over their values of a field.
    mean: Float[Any, "draw input"]
    total_covariance: LowRankCovariance
    feature_effects: Float[Any, "draw feature input"] | None
    gate: Float[Any, "draw cluster feature+1"] | None
    shared: Float[Any, "draw shared"]
    hidden: Float[Any, "draw unit input"] | None
    noise: Float[Any, " draw *task"]
    #: The covariance that a field with unit variance adds to the coefficients.
    field_covariance: LowRankCovariance | None
    loadings: Float[Any, "draw input factor"]
    factor_scores: Float[Any, "draw task factor"]
    #: The total within-cluster variance that the latent factors do not explain.
    residual_variance: Float[Any, " draw"]
    #: The sites that belong to no plate, and a mixture's collapsed hyperparameters, by name.
    latents: dict[str, Any]


def get_loadings_and_scores(
    distribution: Law, base_values: Float[Array, "task base"], random_effects: Float[Array, "task effect"]
) -> tuple[Float[Array, "input factor"], Float[Array, "task factor"]]:
    """Return the loadings and the tasks' factor scores, which are empty if `distribution` has no latent factors.

    The scores are `base_values`, the tasks' coordinates in a mixture's or field's base, or else `random_effects`.
    """
    if distribution.sources is None:
        return distribution.base[:, :0], base_values[:, :0]
    if base_values.shape[1]:
        return distribution.base, base_values
    factors, _ = distribution.get_covariance_factors()
    factor_scale = 1 if distribution.source_scale is None else distribution.source_scale
    return factors[0], random_effects[:, : factors.shape[-1]] * factor_scale


def compute_population_parameters(problem: Problem, draws: Draws, rng: np.random.Generator) -> PopulationParameters:
    """Return the population parameters at the `draws` of `problem`. `rng` draws the collapsed hyperparameters."""
    return map_draws(_compute_for_draw, *_get_program_inputs(problem, draws, rng), chunk=_CHUNK_SIZE)


def precompile_population_parameters(problem: Problem) -> None:
    """Start compiling `compute_population_parameters` for `problem`, unless its shapes depend on the draws."""
    structure = problem.structure
    if structure.is_nonparametric:
        return
    component_count = problem.tasks.graph.n_nodes if structure.has_field else structure.max_clusters
    draws = Draws(
        global_latents=np.zeros((1, structure.layout.global_count)),
        task_latents=np.zeros((1, structure.layout.task_latent_count, problem.n_tasks)),
        base_mean=np.zeros((1, structure.base_rank)),
        cluster_deviations=np.zeros((1, component_count, structure.base_rank)),
        labels=np.zeros((1, problem.n_tasks), int),
        random_effects=np.zeros((1, problem.n_tasks, structure.effect_factor_count)),
        coef=None,
    )
    inputs = _get_program_inputs(problem, draws, np.random.default_rng(0))
    precompile_map_draws(_compute_for_draw, *inputs, chunk=_CHUNK_SIZE)


def _get_program_inputs(problem: Problem, draws: Draws, rng: np.random.Generator) -> tuple[Problem, tuple[Draws, Any]]:
    factor_scores = draws.random_effects[..., : problem.structure.effect_factor_count]
    draws = draws._replace(coef=None, random_effects=factor_scores)
    return replace(drop_rows(problem), gram=None), (draws, make_keys(rng, len(draws.labels)))


def _compute_for_draw(problem: Problem, keyed_draw: tuple[Draws, Array]) -> PopulationParameters:
    draw, key = keyed_draw
    population, latents = problem.constrain_population(draw.global_latents, draw.task_latents)
    distribution = population.distribution
    mixture = distribution.mixture
    base = distribution.base
    n_tasks = problem.n_tasks
    sizes = encode_one_hot(draw.labels, distribution.max_clusters).sum(0)
    unplated_sites = {name: latents.values[name] for name in latents.layout.unplated_sites}
    if mixture is not None:
        unplated_sites |= mixture.weights.sample_hyperparameters(wrap_key(key), sizes, n_tasks)

    deviations = draw.cluster_deviations
    base_values = draw.base_mean + (deviations[draw.labels] if distribution.field is None else deviations[:n_tasks])
    mean_offset = distribution.compute_task_means(problem.tasks).mean(0)
    mean_base_value = base_values.mean(0)
    if distribution.field is None:
        cluster_base_values = draw.base_mean + deviations
        between_factor = base @ (cluster_base_values - mean_base_value).T * jnp.sqrt(sizes / n_tasks)
    else:
        cluster_base_values = mean_base_value[None]
        between_factor = base @ jnp.linalg.qr((base_values - mean_base_value) / np.sqrt(n_tasks), mode="r").T

    factor, scale = distribution.get_covariance_factors()
    scale = scale if scale.size else jnp.zeros(factor.shape[:2])
    if distribution.source_scale is not None:
        factor *= jnp.sqrt((distribution.source_scale**2).mean(0))
    weights = sizes / n_tasks if len(factor) > 1 else jnp.ones(1)
    total_factor = jnp.hstack([between_factor, *(factor * jnp.sqrt(weights)[:, None, None])])
    residual_factor = factor[..., problem.structure.effect_factor_count :]
    loadings, factor_scores = get_loadings_and_scores(distribution, base_values, draw.random_effects)
    return PopulationParameters(
        cluster_means=mean_offset + cluster_base_values @ base.T,
        within_covariance=LowRankCovariance(factor, scale),
        mean=mean_offset + base @ mean_base_value,
        total_covariance=LowRankCovariance(total_factor, jnp.sqrt(weights @ scale**2)),
        feature_effects=distribution.trend,
        gate=mixture.weights.coefficients if mixture is not None and isinstance(mixture.weights, Gate) else None,
        shared=population.shared,
        hidden=population.hidden,
        noise=population.noise,
        field_covariance=None if distribution.field is None else LowRankCovariance(base, jnp.zeros_like(mean_offset)),
        loadings=loadings,
        factor_scores=factor_scores,
        residual_variance=weights @ ((scale**2).sum(1) + (residual_factor**2).sum((1, 2))),
        latents=unplated_sites,
    )
