"""Marginalization of each task's coefficients, cluster label and task latents, given the population.

The three integrals are nested, with the coefficients innermost (see coefficients.py). Each is a weighted sum
of components, and `combine_components` propagates the evidence, the row densities and the draws through it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from taskzoo.inference.density.integrals.coefficients import (
    RetainedDraw,
    TaskIntegral,
    combine_components,
    fold_key,
    marginalize_coefficients,
)
from taskzoo.inference.density.integrals.quadrature import (
    QuadratureRule,
    build_task_latent_grid,
    sample_importance_nodes,
    weight_importance_nodes,
)
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.density.task_likelihood import TaskLikelihood
from taskzoo.inference.draws import Draws
from taskzoo.inference.gaussian.batched_linalg import batched_matmul, make_batched_identity
from taskzoo.inference.gaussian.covariance_factor import CovarianceFactor
from taskzoo.inference.runtime.control_flow import index_tree
from taskzoo.models.field import Field
from taskzoo.models.law import Law
from taskzoo.models.weights import encode_one_hot

_MAX_GRID_ADAPTATIONS = 30
#: Adaptation of the grid ends when it shifts and rescales by less than this, in units of its standard deviation.
_GRID_TOLERANCE = 0.1


class CandidateClusters(NamedTuple):
    """The clusters that each task can join. The mean of an empty one is marginalized over the base measure.

    In a field each task has one deviation, with mean `cluster_deviations` and covariance factor `deviation_factor`.
    """

    log_weights: Float[Array, "#task cluster"]
    base_mean: Float[Array, " base"]
    cluster_deviations: Float[Array, "cluster base"]
    is_empty: Bool[Array, "#task cluster"] | None = None
    deviation_factor: Float[Array, "base rank task"] | None = None


def _marginalize_deviation(
    likelihood: TaskLikelihood,
    mean: Array,
    factor: CovarianceFactor,
    deviation_mean: Float[Array, " base #task"],
    deviation_factor: Float[Array, "base rank #task"],
    key: Array | None,
    retained: RetainedDraw | None,
    low_order_quadrature: bool,
) -> TaskIntegral:
    """Return `marginalize_coefficients` around a cluster mean whose deviation is Gaussian and marginalized too."""
    base = likelihood.population.distribution.base
    rank = deviation_factor.shape[1]
    joint_mean = mean + base @ deviation_mean
    joint_factor = factor.prepend_columns(batched_matmul(base, deviation_factor))
    integral = marginalize_coefficients(
        likelihood, joint_mean, joint_factor, key, retained, low_order_quadrature=low_order_quadrature
    )
    return integral._replace(
        cluster_deviation=deviation_mean + batched_matmul(deviation_factor, integral.random_effects[:rank]),
        random_effects=integral.random_effects[rank:],
    )


def marginalize_clusters(
    likelihood: TaskLikelihood,
    clusters: CandidateClusters,
    key: Array | None,
    retained: Draws | None,
    *,
    low_order_quadrature: bool = False,
) -> TaskIntegral:
    """Return the integral of `likelihood` over each task's coefficients and its label among `clusters`.

    `key` and `low_order_quadrature` are as in `marginalize_coefficients`. `retained` is a posterior draw of the same
    tasks.
    """
    distribution = likelihood.population.distribution
    n_tasks = likelihood.problem.n_tasks
    means = distribution.compute_task_means(likelihood.problem.tasks).T
    factors = CovarianceFactor.from_distribution(distribution)
    if distribution.mixture is None:
        factor = index_tree(factors, 0)
        retained_effects = None
        if clusters.deviation_factor is None:
            if retained is not None:
                retained_effects = RetainedDraw(retained.random_effects.T, jnp.array(True))
            return marginalize_coefficients(
                likelihood, means, factor, key, retained_effects, low_order_quadrature=low_order_quadrature
            )
        if retained is not None:
            difference = retained.cluster_deviations[:n_tasks] - clusters.cluster_deviations
            noise = difference / jnp.diagonal(clusters.deviation_factor)
            retained_effects = RetainedDraw(jnp.hstack([noise, retained.random_effects]).T, jnp.array(True))
        return _marginalize_deviation(
            likelihood,
            means,
            factor,
            deviation_mean=clusters.cluster_deviations.T,
            deviation_factor=clusters.deviation_factor,
            key=key,
            retained=retained_effects,
            low_order_quadrature=low_order_quadrature,
        )

    max_clusters = distribution.max_clusters
    means += (distribution.base @ clusters.base_mean)[:, None]
    if retained is None:
        is_member = jnp.zeros((max_clusters, 1), bool)
    else:
        is_member = encode_one_hot(retained.labels, max_clusters).T
    identity = make_batched_identity(len(clusters.base_mean))

    def map_clusters(
        key: Array | None, deviations: Array, deviation_factor: Any, is_member: Array, is_required: Array | None
    ) -> TaskIntegral:
        """Return the stacked integrals of the clusters, with zeros for those where `is_required` is false."""
        u = None
        if retained is not None:
            noise = retained.cluster_deviations[retained.labels, : deviation_factor.shape[1]]
            u = jnp.hstack([noise, retained.random_effects]).T

        def integrate_cluster(k: Array) -> TaskIntegral:
            return _marginalize_deviation(
                likelihood,
                means,
                factor=index_tree(factors, k),
                deviation_mean=deviations[k, :, None],
                deviation_factor=deviation_factor,
                key=fold_key(key, k),
                retained=None if u is None else RetainedDraw(u, is_member[k]),
                low_order_quadrature=low_order_quadrature,
            )

        indices = jnp.arange(len(deviations))
        if is_required is None:
            return lax.map(integrate_cluster, indices)
        jitted = jax.jit(integrate_cluster)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(jitted, 0))
        return lax.map(lambda k: lax.cond(is_required[k], jitted, lambda _: zeros, k), indices)

    if clusters.is_empty is None:
        components = map_clusters(key, clusters.cluster_deviations, identity[:, :0], is_member, None)
    else:
        is_empty = jnp.broadcast_to(clusters.is_empty.T, (max_clusters, n_tasks))
        occupied = map_clusters(
            key, clusters.cluster_deviations, identity[:, :0], is_member & ~is_empty, ~is_empty.all(1)
        )
        is_singleton = is_member & is_empty
        is_required = is_empty.any(1)
        if len(factors.factor) == 1:
            # With a tied covariance all empty clusters have the same integral, which is computed once.
            is_singleton = is_singleton.any(0, keepdims=True)
            is_required = is_required.any(keepdims=True)
        zero_deviations = jnp.zeros((len(is_required), len(identity)))
        empty = map_clusters(fold_key(key, max_clusters), zero_deviations, identity, is_singleton, is_required)
        vector_mask = is_empty[:, None]
        masks = TaskIntegral(
            log_evidence=is_empty,
            row_log_densities=likelihood.rows.broadcast_to_rows(is_empty),
            coef=vector_mask,
            label=is_empty,
            task_latents=vector_mask,
            cluster_deviation=vector_mask,
            random_effects=vector_mask,
        )
        components = jax.tree.map(jnp.where, masks, empty, occupied)
    components = components._replace(label=jnp.broadcast_to(jnp.arange(max_clusters)[:, None], components.label.shape))
    return combine_components(likelihood.rows, components, clusters.log_weights.T, fold_key(key, max_clusters + 1))


class _GridState(NamedTuple):
    """The affine map of the quadrature grid for the task latents, during its adaptation."""

    iteration: Any
    mean: Float[Array, "task_latent task"]
    sd: Float[Array, "task_latent task"]
    last_change: Any


def marginalize_tasks(
    problem: Problem,
    global_latents: Any,
    get_clusters: Callable[[Law], CandidateClusters],
    key: Array | None = None,
    *,
    task_latents: Any = None,
    retained: Draws | None = None,
    sample_task_latents: bool = False,
    low_order_quadrature: bool = False,
) -> TaskIntegral:
    """Return the integral of each task's likelihood over its coefficients, its label and its task latents.

    Args:
        global_latents: the population parameters, in any form that `problem.constrain_population` accepts.
        get_clusters: returns the candidate clusters, given the coefficient distribution.
        key: if given, the result holds a posterior draw instead of the mode.
        task_latents: if given, the task latents are fixed at these values instead of marginalized.
        retained: a posterior draw of the same tasks (see `RetainedDraw`). It is ignored if there are task latents
            to marginalize.
        sample_task_latents: whether, given `key`, to marginalize the task latents by importance sampling instead of
            quadrature, so that their draws are not restricted to a grid.
        low_order_quadrature: whether quadrature over the coefficients uses a smaller grid.
    """

    def integrate_given(task_latents: Any, key: Array | None, retained: Draws | None) -> tuple[TaskIntegral, Array]:
        population, latents = problem.constrain_population(global_latents, task_latents)
        likelihood = TaskLikelihood(problem, population)
        clusters = get_clusters(population.distribution)
        integral = marginalize_clusters(likelihood, clusters, key, retained, low_order_quadrature=low_order_quadrature)
        if task_latents is not None:
            integral = integral._replace(task_latents=task_latents)
        return integral, latents.task_log_prior

    dimension = problem.structure.layout.task_latent_count
    if dimension == 0 or task_latents is not None:
        integral, _ = integrate_given(task_latents, key, retained)
        return integral

    def evaluate_rule(rule: QuadratureRule, state: _GridState, key: Array | None) -> tuple[TaskIntegral, Array]:
        """Return the integral at each node of `rule`, and the log weights of the nodes under the prior."""
        components, log_prior = lax.map(
            lambda node: integrate_given(state.mean + state.sd * node, key, None), rule.nodes
        )
        negative_log_proposal = (jnp.log(state.sd * np.sqrt(2 * np.pi)) + 0.5 * rule.nodes**2).sum(1)
        return components, rule.log_weights + negative_log_proposal + log_prior

    grid = build_task_latent_grid(dimension)

    def adapt_grid(state: _GridState) -> _GridState:
        """Move the grid to the posterior mean and standard deviation that its current nodes estimate."""
        components, log_weights = lax.stop_gradient(evaluate_rule(grid, state, None))
        weights = jax.nn.softmax(components.log_evidence + log_weights, axis=0)[:, None]
        shift = (weights * grid.nodes).sum(0)
        sd_ratio = jnp.sqrt((weights * (grid.nodes - shift) ** 2).sum(0))
        sd_ratio = jnp.maximum(sd_ratio, jnp.maximum(0.3, 0.3 * jnp.abs(shift)))
        return _GridState(
            iteration=state.iteration + 1,
            mean=state.mean + state.sd * shift,
            sd=state.sd * sd_ratio,
            last_change=(jnp.abs(shift) + jnp.abs(sd_ratio - 1)).max(),
        )

    def should_continue(state: _GridState) -> Array:
        return (state.iteration < _MAX_GRID_ADAPTATIONS) & (state.last_change > _GRID_TOLERANCE)

    zeros = jnp.zeros((dimension, problem.n_tasks))
    state = lax.while_loop(should_continue, adapt_grid, _GridState(0, mean=zeros, sd=zeros + 1, last_change=jnp.inf))
    rule = grid
    # The large indices of the keys cannot collide with the cluster indices that `marginalize_clusters` folds in.
    if sample_task_latents and key is not None:
        rule = weight_importance_nodes(sample_importance_nodes(fold_key(key, 2**29), dimension, problem.n_tasks))
    components, log_weights = evaluate_rule(rule, state, key)
    return combine_components(problem.rows, components, log_weights, fold_key(key, 2**30))


def condition_on_other_nodes(field: Field, values: Float[Array, "node base"], n_tasks: int) -> CandidateClusters:
    """Return the distribution of each of the first `n_tasks` nodes of `field`, given the other nodes' `values`."""
    precision = jnp.broadcast_to(field.compute_diagonal(), values.T.shape)[:, :n_tasks]
    mean = field.sum_neighbors(values.T)[:, :n_tasks] / precision
    return build_field_candidates(mean, make_batched_identity(field.rank) * precision**-0.5)


def build_field_candidates(
    mean: Float[Array, "base task"], factor: Float[Array, "base rank task"]
) -> CandidateClusters:
    """Return the candidates of tasks whose field values are distributed as N(`mean`, `factor` `factor`')."""
    return CandidateClusters(jnp.zeros((1, 1)), jnp.zeros(len(mean)), mean.T, deviation_factor=factor)


def get_candidate_clusters(
    draw: Draws, cluster_sizes: Int[Array, "#task cluster"], n_tasks: int
) -> Callable[[Law], CandidateClusters]:
    """Return the `get_clusters` argument of `marginalize_tasks` for one of `n_tasks` tasks, given `draw`.

    `cluster_sizes` counts the other tasks in each cluster.
    """

    def get_clusters(distribution: Law) -> CandidateClusters:
        if distribution.field is not None:
            return condition_on_other_nodes(distribution.field, draw.cluster_deviations, n_tasks)
        if distribution.mixture is None:
            return CandidateClusters(jnp.zeros((1, 1)), draw.base_mean, draw.cluster_deviations)
        prior = distribution.mixture.weights.marginalize_weights(n_tasks)
        log_weights = jax.nn.log_softmax(prior.task_log_weights + prior.compute_join_log_prob(cluster_sizes))
        return CandidateClusters(log_weights, draw.base_mean, draw.cluster_deviations, is_empty=cluster_sizes == 0)

    return get_clusters
