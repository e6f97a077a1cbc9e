"""Split-merge moves (Jain and Neal, 2004)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import optimization_barrier
from jaxtyping import Array, Bool, Float

from taskzoo.inference.gaussian.batched_linalg import batched_matmul, make_batched_identity, transpose_batch
from taskzoo.inference.gaussian.potential import GaussianPotential
from taskzoo.inference.mcmc.moves.partition import Partition, PartitionPosterior
from taskzoo.inference.runtime.control_flow import select_tree
from taskzoo.models.weights import encode_one_hot

#: The launch state is built in batches, each of which multiplies the number of allocated tasks by this factor.
_BATCH_GROWTH = 2.0
#: The number of restricted scans over all tasks that follow.
_SCAN_COUNT = 2
#: The probability of proposing a merge rather than a reallocation.
_MERGE_PROBABILITY = 0.5


class ProposalUniforms(NamedTuple):
    first_anchor: Any
    second_anchor: Any
    merge: Any
    empty_cluster: Any
    launch_order: Float[Any, " task"]
    launch_side: Float[Any, " task"]
    side: Float[Any, " task"]

    @classmethod
    def get_layout(cls, task_count: int) -> ProposalUniforms:
        """Return the layout for `task_count` tasks."""
        by_task = (task_count,)
        return cls((), (), (), (), launch_order=by_task, launch_side=by_task, side=by_task)


class SplitMergeUniforms(NamedTuple):
    acceptance: Any
    proposal: ProposalUniforms

    @classmethod
    def get_layout(cls, task_count: int) -> SplitMergeUniforms:
        """Return the layout for `task_count` tasks."""
        return cls(acceptance=(), proposal=ProposalUniforms.get_layout(task_count))


class _LaunchState(NamedTuple):
    sides: Bool[Array, "2 task"]
    log_odds: Float[Array, " task"]
    #: The next iteration allocates the tasks whose `launch_order` is at most this.
    fraction: Array


def run_split_merge(
    uniforms: SplitMergeUniforms, posterior: PartitionPosterior, partition: Partition, noise: Array
) -> Partition:
    """Return `partition` after one Metropolis-Hastings step on `posterior` with `uniforms`, at the whitened `noise`."""
    labels, log_ratio = propose_split_merge(uniforms.proposal, posterior, partition.labels)
    proposal = Partition.from_labels(posterior, labels, lambda conditional: conditional.transform_noise(noise))
    log_ratio += proposal.compute_log_density(posterior.prior) - partition.compute_log_density(posterior.prior)
    return select_tree(jnp.log(uniforms.acceptance) < log_ratio, proposal, partition)


def propose_split_merge(
    uniforms: ProposalUniforms, posterior: PartitionPosterior, labels: Array
) -> tuple[Array, Array]:
    """Return a proposal to replace `labels` under `posterior`, and log q(reverse) - log q(forward).

    Two anchor tasks are drawn with `uniforms`. If they share a cluster, it is split with one anchor on each side.
    Otherwise their clusters are merged, or the members are reallocated between them. Reallocation moves groups of
    tasks even when no cluster is empty.
    """
    task_count = len(labels)
    first_anchor = (uniforms.first_anchor * task_count).astype(int)
    second_anchor = (first_anchor + 1 + (uniforms.second_anchor * (task_count - 1)).astype(int)) % task_count
    is_split = labels[first_anchor] == labels[second_anchor]
    is_merge = ~is_split & (uniforms.merge < _MERGE_PROBABILITY)
    is_empty = encode_one_hot(labels, posterior.max_clusters).sum(0) == 0
    empty_cluster = jnp.argmax(jnp.cumsum(is_empty) > uniforms.empty_cluster * is_empty.sum())
    first_cluster, second_cluster = optimization_barrier(
        (labels[first_anchor], jnp.where(is_split, empty_cluster, labels[second_anchor]))
    )
    is_involved = (labels == first_cluster) | (labels == second_cluster)
    is_anchor = jnp.arange(task_count) == jnp.stack([first_anchor, second_anchor])[:, None]
    is_free = is_involved & ~is_anchor.any(0)

    log_odds = _compute_side_log_odds(uniforms, posterior, first_cluster, second_cluster, is_anchor, is_free)
    is_second_side = is_anchor[1] | (is_free & (uniforms.side < jax.nn.sigmoid(log_odds)))
    # Row 0 is for the forward proposal, and row 1 for the reverse.
    signed_log_odds = jnp.where(jnp.stack([is_second_side, labels == second_cluster]), log_odds, -log_odds)
    is_sampled = is_free & jnp.stack([~is_merge, ~is_split])[:, None]
    log_forward, log_reverse = jnp.where(is_sampled, jax.nn.log_sigmoid(signed_log_odds), 0).sum(1)
    # A split also selects one of the empty clusters, and a merge is selected over a reallocation.
    log_selection = jnp.log(_MERGE_PROBABILITY * (is_empty.sum() + is_merge))
    log_ratio = log_reverse - log_forward + jnp.where(is_split, log_selection, jnp.where(is_merge, -log_selection, 0.0))

    new_labels = jnp.where(is_second_side & ~is_merge, second_cluster, first_cluster)
    return jnp.where(is_involved, new_labels, labels), log_ratio


def _compute_side_log_odds(
    uniforms: ProposalUniforms,
    posterior: PartitionPosterior,
    first_cluster: Array,
    second_cluster: Array,
    is_anchor: Bool[Array, "2 task"],
    is_free: Bool[Array, " task"],
) -> Float[Array, " task"]:
    """Return each task's log odds of the second side, given a launch state that is independent of the current split.

    The free tasks are allocated in growing batches, each given the earlier ones, and then all are allocated again.
    """
    prior = posterior.prior
    messages = jax.tree.map(
        lambda *pair: jnp.stack(pair),
        posterior.get_cluster_messages(first_cluster),
        posterior.get_cluster_messages(second_cluster),
    )
    prior_log_odds = prior.task_log_weights[:, second_cluster] - prior.task_log_weights[:, first_cluster]

    def allocate_batch(launch: _LaunchState) -> _LaunchState:
        other_counts = launch.sides.sum(1, keepdims=True) - launch.sides
        log_predictive = jax.vmap(_approximate_log_predictive)(messages, launch.sides)
        logits = log_predictive + prior.log_size_terms[other_counts + 1] - prior.log_size_terms[other_counts]
        log_odds = logits[1] - logits[0] + prior_log_odds
        is_second_side = uniforms.launch_side < jax.nn.sigmoid(log_odds)
        is_allocated = is_free & (uniforms.launch_order <= launch.fraction)
        sides = is_anchor | (is_allocated & jnp.stack([~is_second_side, is_second_side]))
        return _LaunchState(sides, log_odds, launch.fraction * _BATCH_GROWTH)

    initial = _LaunchState(is_anchor, jnp.zeros(len(is_free)), _BATCH_GROWTH / jnp.maximum(is_free.sum(), 1))
    final_fraction = _BATCH_GROWTH ** (_SCAN_COUNT + 1)
    return lax.while_loop(lambda launch: launch.fraction < final_fraction, allocate_batch, initial).log_odds


def _approximate_log_predictive(messages: GaussianPotential, is_member: Bool[Array, " task"]) -> Float[Array, " task"]:
    """Return each task's log predictive density given the other members, without a factorization for each task.

    With a cluster mean N(m, S) and a potential f of precision J and information vector h, it is
    log f(m) + r'(S^-1 + J)^-1 r / 2 - log|I + S J| / 2, where r = h - J m. The eigenvalues of S J are taken as equal
    in the directions that the members inform, and as zero in the others. N(m, S) already includes a member's
    potential, so that enters with the opposite sign.
    """
    potential = jax.tree.map(lambda leaf: (leaf * is_member).sum(-1, keepdims=True), messages)
    conditional = potential.compute_conditional()
    covariance = batched_matmul(transpose_batch(conditional.inverse_cholesky), conditional.inverse_cholesky)
    reduction = make_batched_identity(len(covariance)) - covariance
    effective_rank = jnp.maximum(jnp.trace(reduction) ** 2 / ((reduction**2).sum() + 1e-300), 1.0)
    eigenvalue = (messages.precision * covariance).sum((0, 1)) / effective_rank
    centered = messages.translate_origin(conditional.transform_noise())
    sign = jnp.where(is_member, -1.0, 1.0)
    precision_ratio = jnp.maximum(1 + sign * eigenvalue, 0.05)
    quadratic_form = (conditional.whiten(centered.information_vector) ** 2).sum(0) / precision_ratio
    return centered.log_scale + sign / 2 * (quadratic_form - effective_rank * jnp.log(precision_ratio))
