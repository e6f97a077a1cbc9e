"""Blocked and collapsed Gibbs updates of the cluster labels."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from taskzoo.inference.mcmc.moves.partition import Partition, PartitionPosterior
from taskzoo.inference.runtime.control_flow import apply_proposal_if, select_tree
from taskzoo.inference.runtime.random import GAMMA_PROPOSAL_COUNT, sample_log_gamma, transform_to_gumbel
from taskzoo.inference.runtime.uniforms import Repeated
from taskzoo.models.weights import encode_one_hot


class _RowUniforms(NamedTuple):
    order: Float[Any, " row"]
    by_cluster: Float[Any, "row cluster"]


class BlockedGibbsUniforms(NamedTuple):
    #: One row for each task.
    labels: Any
    #: The rows of `sample_log_gamma`, which does not use `order`.
    weights: Any

    @classmethod
    def get_layout(cls, task_count: int, max_clusters: int) -> BlockedGibbsUniforms:
        """Return the layout for `task_count` tasks and `max_clusters` clusters."""
        row = _RowUniforms(order=(), by_cluster=(max_clusters,))
        return cls(labels=Repeated(task_count, row), weights=Repeated(2 * GAMMA_PROPOSAL_COUNT, row))


class CollapsedGibbsUniforms(NamedTuple):
    task: Any
    acceptance: Any
    by_cluster: Float[Any, " cluster"]

    @classmethod
    def get_layout(cls, max_clusters: int) -> CollapsedGibbsUniforms:
        """Return the layout of one update among `max_clusters` clusters."""
        return cls(task=(), acceptance=(), by_cluster=(max_clusters,))


def run_blocked_gibbs(
    uniforms: BlockedGibbsUniforms, posterior: PartitionPosterior, labels: Array, deviations: Array
) -> Array:
    """Return a Gibbs update of all `labels` under `posterior`, given the clusters' `deviations`, using `uniforms`.

    Tasks move among the occupied clusters, which must have the lowest indices. They are put in a random order. The
    first member of each cluster stays, and the others may join only a cluster whose first member precedes them. No
    cluster becomes empty and no first member changes, so the labels are independent given the weights.
    """
    prior = posterior.prior
    one_hot = encode_one_hot(labels, posterior.max_clusters)
    sizes = one_hot.sum(0)
    order = uniforms.labels.order
    first_order = jnp.where(one_hot, order[:, None], jnp.inf).min(0)

    def add_cluster(cluster: Array, log_likelihoods: Array) -> Array:
        by_task = posterior.get_cluster_messages(cluster).evaluate_log(deviations[:, cluster, None])
        if posterior.compute_residual is not None:
            by_task += posterior.compute_residual(jnp.full_like(labels, cluster), deviations)
        return log_likelihoods.at[cluster].set(by_task)

    # The loop skips the empty clusters, which are the majority under a Dirichlet process.
    logits = lax.fori_loop(0, (sizes > 0).sum(), add_cluster, jnp.zeros(one_hot.T.shape)).T + prior.task_log_weights
    if not prior.is_gated:
        logits += sample_log_gamma(prior.get_dirichlet_shape(sizes), uniforms.weights.by_cluster)
    logits = jnp.where((order[:, None] > first_order) & ~jnp.isnan(logits), logits, -jnp.inf)
    sampled_labels = jnp.argmax(logits + transform_to_gumbel(uniforms.labels.by_cluster), 1)
    return jnp.where(order == first_order[labels], labels, sampled_labels)


def run_collapsed_gibbs(
    uniforms: CollapsedGibbsUniforms, posterior: PartitionPosterior, partition: Partition, noise: Array
) -> tuple[Partition, Array]:
    """Return `partition` after updating one random task for each row of `uniforms`, and the peak cluster count.

    A task may move to any cluster of `posterior`, occupied or not. The cluster means' whitened `noise` is fixed.
    """

    def iterate(partition: Partition, variates: tuple[Array, Array, Array]) -> tuple[Partition, Array]:
        return _update_label(posterior, partition, noise, *variates), partition.count_clusters()

    tasks = (uniforms.task * len(partition.labels)).astype(int)
    variates = (tasks, transform_to_gumbel(uniforms.by_cluster), jnp.log(uniforms.acceptance))
    partition, cluster_counts = lax.scan(iterate, partition, variates)
    return partition, jnp.maximum(cluster_counts.max(), partition.count_clusters())


def _update_label(
    posterior: PartitionPosterior, partition: Partition, noise: Array, task: Array, gumbel: Array, log_uniform: Array
) -> Partition:
    prior = posterior.prior
    clusters = jnp.arange(posterior.max_clusters)
    old_label = partition.labels[task]
    # The task is removed from its cluster, and added to every other cluster.
    sign = jnp.where(clusters == old_label, -1, 1)
    toggled_potentials = jax.tree.map(
        lambda total, message: total + sign * message, partition.potentials, posterior.get_task_messages(task)
    )
    toggled_conditional = toggled_potentials.compute_conditional()
    sizes_without_task = partition.sizes - (clusters == old_label)
    log_predictive = sign * (toggled_conditional.log_evidence - partition.conditional.log_evidence)
    log_weights = prior.task_log_weights[task if len(prior.task_log_weights) > 1 else 0]
    new_label = jnp.argmax(log_predictive + prior.compute_join_log_prob(sizes_without_task) + log_weights + gumbel)

    def propose() -> tuple[Array, Partition]:
        potentials, conditional = select_tree(
            (clusters == old_label) | (clusters == new_label),
            (toggled_potentials, toggled_conditional),
            (partition.potentials, partition.conditional),
        )
        labels = partition.labels.at[task].set(new_label)
        residual = posterior.sum_residuals(labels, conditional.transform_noise(noise))
        proposal = Partition(labels, sizes_without_task + (clusters == new_label), potentials, conditional, residual)
        return log_uniform < residual - partition.residual, proposal

    return apply_proposal_if(new_label != old_label, propose, partition)
