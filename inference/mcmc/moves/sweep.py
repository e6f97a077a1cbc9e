"""The sequence of partition moves that follows each trajectory."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from taskzoo.inference.density.problem import Problem
from taskzoo.inference.gaussian.messages import recover_noise
from taskzoo.inference.mcmc.moves.gibbs import BlockedGibbsUniforms, CollapsedGibbsUniforms, run_collapsed_gibbs
from taskzoo.inference.mcmc.moves.laplace_split_merge import LaplaceUniforms, run_laplace_split_merge
from taskzoo.inference.mcmc.moves.partition import Partition, PartitionPosterior
from taskzoo.inference.mcmc.moves.split_merge import SplitMergeUniforms, run_split_merge
from taskzoo.inference.runtime.control_flow import index_tree
from taskzoo.inference.runtime.uniforms import Repeated


class _SweepUniforms(NamedTuple):
    collapsed_gibbs: Any
    split_merge: SplitMergeUniforms


class PartitionUniforms(NamedTuple):
    """The variates of the moves that the kernels have in common. A kernel need not use every field."""

    blocked_gibbs: BlockedGibbsUniforms
    laplace: LaplaceUniforms
    sweeps: Any
    #: For sorting clusters of equal size.
    tie_breakers: Float[Any, " cluster"]

    @classmethod
    def get_layout(cls, problem: Problem, sweep_count: int) -> PartitionUniforms:
        """Return the layout for `sweep_count` sweeps over the partition of `problem`."""
        task_count = problem.n_tasks
        max_clusters = problem.structure.max_clusters
        # Only collapsed Gibbs updates create and remove singleton clusters, so their number grows with `task_count`.
        # Under a non-conjugate likelihood, each may cost a pass over all rows.
        update_count = max(8, min(task_count // 8, 256) // (1 if problem.is_conjugate else 4))
        sweep = _SweepUniforms(
            collapsed_gibbs=Repeated(update_count, CollapsedGibbsUniforms.get_layout(max_clusters)),
            split_merge=SplitMergeUniforms.get_layout(task_count),
        )
        return cls(
            blocked_gibbs=BlockedGibbsUniforms.get_layout(task_count, max_clusters),
            laplace=LaplaceUniforms.get_layout(task_count),
            sweeps=Repeated(sweep_count, sweep),
            tie_breakers=(max_clusters,),
        )


class SweepResult(NamedTuple):
    partition: Partition
    deviations: Float[Array, "base cluster"]
    #: `deviations`, whitened by `partition.conditional`.
    noise: Float[Array, "base cluster"]
    #: The largest number of occupied clusters before, during or after the sweeps.
    peak_cluster_count: Array


def run_sweeps(
    uniforms: PartitionUniforms,
    posterior: PartitionPosterior,
    labels: Array,
    deviations: Array,
    *,
    laplace_probability: Any,
    is_enabled: Any,
) -> SweepResult:
    """Return the result of the collapsed moves on `posterior`, starting from `labels` and `deviations`.

    Under a non-conjugate likelihood, the Laplace split-merge move is attempted with `laplace_probability`. If
    `is_enabled`, the sweeps in `uniforms` follow: each is one split-merge move and several collapsed Gibbs updates.
    """
    has_task_pairs = len(labels) > 1
    if posterior.compute_residual is not None and has_task_pairs:
        labels, deviations = run_laplace_split_merge(
            uniforms.laplace, posterior, labels, deviations, laplace_probability
        )
    initial = Partition.from_labels(posterior, labels, lambda _: deviations)
    noise = recover_noise(initial.potentials, initial.conditional, deviations)

    def run_sweep(index: Array, carry: tuple[Partition, Array]) -> tuple[Partition, Array]:
        partition, peak_cluster_count = carry
        sweep: _SweepUniforms = index_tree(uniforms.sweeps, index)
        if has_task_pairs:
            partition = run_split_merge(sweep.split_merge, posterior, partition, noise)
        partition, cluster_count = run_collapsed_gibbs(sweep.collapsed_gibbs, posterior, partition, noise)
        return partition, jnp.maximum(peak_cluster_count, cluster_count)

    sweep_count = is_enabled * len(uniforms.sweeps.split_merge.acceptance)
    partition, peak_cluster_count = lax.fori_loop(0, sweep_count, run_sweep, (initial, initial.count_clusters()))
    return SweepResult(partition, partition.conditional.transform_noise(noise), noise, peak_cluster_count)
