"""The default kernel, whose trajectories condition on the labels."""

from math import prod
from typing import NamedTuple, override

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from taskzoo.inference.density.joint import LatentState, compute_joint_log_density, flatten_state, get_state_shapes
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.gaussian.messages import ClusterMeanPosterior
from taskzoo.inference.mcmc.conditionals import Conditionals
from taskzoo.inference.mcmc.kernel import Kernel, KernelParameters, LabelUpdate
from taskzoo.inference.mcmc.moves.gibbs import run_blocked_gibbs
from taskzoo.inference.mcmc.moves.reversible_jump import ReversibleJumpUniforms, run_reversible_jump
from taskzoo.inference.mcmc.moves.sweep import PartitionUniforms, run_sweeps
from taskzoo.models.weights import encode_one_hot


class _MoveUniforms(NamedTuple):
    partition: PartitionUniforms
    reversible_jump: ReversibleJumpUniforms | None


class ConditionalKernel(Kernel):
    """Samples the density of `density.joint`, then updates the labels of a mixture."""

    @override
    def conditions_on_labels(self, problem: Problem) -> bool:
        return problem.structure.max_clusters > 1

    @override
    def get_state_shapes(self, problem: Problem) -> list[tuple[int, ...]]:
        return get_state_shapes(problem)

    @override
    def count_latents(self, problem: Problem) -> int:
        global_shape, task_shape, *_ = get_state_shapes(problem)
        return prod(global_shape) + prod(task_shape)

    @override
    def compute_log_density(self, problem: Problem, latents: LatentState, labels: Array) -> Array:
        return compute_joint_log_density(problem, latents, labels, non_centered=self.non_centered)

    @override
    def get_sampled_mask(self, problem: Problem, labels: Array) -> Array:
        mask = self.unflatten_state(problem, super().get_sampled_mask(problem, labels))
        if self.conditions_on_labels(problem):
            # The mean of an empty cluster is drawn from its prior, which reduces the dimension of the trajectory.
            sizes = encode_one_hot(labels, problem.structure.max_clusters).sum(0)
            mask = mask._replace(cluster_noise=mask.cluster_noise & (sizes > 0))
        return flatten_state(mask)

    @override
    def get_step_scales(self, problem: Problem, labels: Array) -> Array:
        scales = super().get_step_scales(problem, labels)
        latent_indices = problem.structure.layout.get_cluster_indices(problem.structure.max_clusters)
        if not (self.conditions_on_labels(problem) and latent_indices.size):
            return scales
        # The posterior of a cluster's latents narrows as the cluster grows, so they take shorter steps.
        sizes = encode_one_hot(labels, problem.structure.max_clusters).sum(0)
        return scales.at[latent_indices].set(lax.rsqrt(1 + sizes / 4.0)[:, None])

    @override
    def get_uniform_layout(
        self, problem: Problem, parameters: KernelParameters, sweep_count: int
    ) -> _MoveUniforms | None:
        if not self.conditions_on_labels(problem):
            return None
        proposal = parameters.split_proposal
        return _MoveUniforms(
            partition=PartitionUniforms.get_layout(problem, sweep_count),
            reversible_jump=None if proposal is None else ReversibleJumpUniforms.get_layout(problem, proposal),
        )

    @override
    def update_labels(
        self, uniforms: _MoveUniforms | None, conditionals: Conditionals, labels: Array, parameters: KernelParameters
    ) -> LabelUpdate:
        problem = conditionals.problem
        latents = conditionals.latents
        base_mean, deviations = conditionals.compute_cluster_means(labels)
        if uniforms is None:
            draw, log_likelihood = conditionals.build_draw(labels, base_mean, deviations)
            return LabelUpdate(latents, labels, draw, log_likelihood, peak_cluster_count=jnp.ones((), int))

        posterior = conditionals.build_partition_posterior(base_mean)
        gibbs_labels = run_blocked_gibbs(uniforms.partition.blocked_gibbs, posterior, labels, deviations)
        swept = run_sweeps(
            uniforms.partition,
            posterior,
            jnp.where(parameters.updates_labels, gibbs_labels, labels),
            deviations,
            laplace_probability=parameters.laplace_probability,
            is_enabled=parameters.updates_labels,
        )
        labels = swept.partition.labels
        draw, log_likelihood = conditionals.build_draw(labels, base_mean, swept.deviations)
        log_density = log_likelihood + posterior.prior.log_prob(labels)
        if not problem.is_conjugate:
            # The next trajectory starts from this noise, which must encode the same means under the new labels.
            mean_posterior = ClusterMeanPosterior.from_potentials(
                swept.partition.potentials.translate_origin(-base_mean), conditionals.model.base_mean_scale
            )
            latents = latents._replace(
                base_mean_noise=mean_posterior.recover_base_mean_noise(base_mean), cluster_noise=swept.noise
            )
        if uniforms.reversible_jump is not None and parameters.split_proposal is not None:
            global_latents, labels = run_reversible_jump(
                uniforms.reversible_jump, problem, posterior.prior, draw, parameters.split_proposal
            )
            latents = latents._replace(global_latents=global_latents)
        latents, labels = _sort_clusters(problem, latents, labels, uniforms.partition.tie_breakers)
        return LabelUpdate(latents, labels, draw, log_density, swept.peak_cluster_count)


def _sort_clusters(
    problem: Problem, latents: LatentState, labels: Array, tie_breakers: Array
) -> tuple[LatentState, Array]:
    """Return `latents` and `labels` with the clusters in order of decreasing size.

    One mass matrix then suits each cluster index throughout the chain.
    """
    max_clusters = problem.structure.max_clusters
    keys = encode_one_hot(labels, max_clusters).sum(0) + tie_breakers
    ranks = (keys[:, None] < keys).sum(1)
    indices = problem.structure.layout.get_cluster_indices(max_clusters)
    global_latents = latents.global_latents.at[jnp.asarray(indices)[ranks]].set(latents.global_latents[indices])
    cluster_noise = latents.cluster_noise.at[:, ranks].set(latents.cluster_noise)
    return latents._replace(global_latents=global_latents, cluster_noise=cluster_noise), ranks[labels]
