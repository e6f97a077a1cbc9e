"""A kernel whose trajectories marginalize the labels, for finite mixtures with overlapping clusters.

Given the labels, the weights, means and covariances of such clusters can change only slightly, and vice versa. With the
labels marginalized they mix quickly, at the cost of evaluating every task under every cluster.

In this kernel's `LatentState`, `base_mean_noise` and `cluster_noise` hold the base mean and the cluster means
themselves, and `global_latents` ends with unnormalized log weights g. Under a Dirichlet(a) prior these have the density

    prod_k exp(a g_k - e^g_k) x prod_t sum_k e^g_k p(y_t | cluster k),

so that given the labels e^g_k is Gamma(a + size_k). A gate ignores them.
"""

from math import prod
from typing import Any, NamedTuple, override

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float

from taskzoo.inference.density.joint import ConditionalGaussianModel, LatentState, get_state_shapes
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.draws import Draws
from taskzoo.inference.mcmc.conditionals import Conditionals, get_label_prior
from taskzoo.inference.mcmc.kernel import Kernel, KernelParameters, LabelUpdate
from taskzoo.inference.mcmc.moves.sweep import PartitionUniforms, run_sweeps
from taskzoo.inference.runtime.control_flow import index_tree
from taskzoo.inference.runtime.random import GAMMA_PROPOSAL_COUNT, sample_log_gamma, transform_to_gumbel


class _MoveUniforms(NamedTuple):
    partition: PartitionUniforms
    labels: Float[Any, "cluster task"]
    weight_powers: Float[Any, " cluster"]
    weight_gammas: Float[Any, "proposal cluster"]


class MarginalKernel(Kernel):
    """Samples the density with the labels marginalized, then draws labels and applies the collapsed moves."""

    @override
    def conditions_on_labels(self, problem: Problem) -> bool:
        return False

    @override
    def get_state_shapes(self, problem: Problem) -> list[tuple[int, ...]]:
        (global_count,), *other_shapes = get_state_shapes(problem)
        return [(global_count + problem.structure.max_clusters,), *other_shapes]

    @override
    def count_latents(self, problem: Problem) -> int:
        *latent_shapes, _task_noise_shape = self.get_state_shapes(problem)
        return sum(map(prod, latent_shapes))

    @override
    def compute_log_density(self, problem: Problem, latents: LatentState, labels: Array) -> Array:
        model = self.build_model(problem, latents)
        log_weights = latents.global_latents[-problem.structure.max_clusters :]
        concentration = get_label_prior(problem, model).get_dirichlet_shape(0)
        _, deviations = _split_cluster_means(latents)
        standard_normals = [latents.base_mean_noise[:, 0] / model.base_mean_scale, deviations]
        if not problem.is_conjugate:
            standard_normals.append(latents.task_noise)
        return (
            model.log_prior
            - jnp.log(model.base_mean_scale).sum()
            + (concentration * log_weights - jnp.exp(log_weights)).sum()
            - 0.5 * sum((values**2).sum() for values in standard_normals)
            + logsumexp(_compute_label_logits(problem, model, latents), axis=0).sum()
        )

    @override
    def get_uniform_layout(self, problem: Problem, parameters: KernelParameters, sweep_count: int) -> _MoveUniforms:
        max_clusters = problem.structure.max_clusters
        return _MoveUniforms(
            partition=PartitionUniforms.get_layout(problem, sweep_count),
            labels=(max_clusters, problem.n_tasks),
            weight_powers=(max_clusters,),
            weight_gammas=(2 * GAMMA_PROPOSAL_COUNT, max_clusters),
        )

    @override
    def update_labels(
        self, uniforms: _MoveUniforms, conditionals: Conditionals, labels: Array, parameters: KernelParameters
    ) -> LabelUpdate:
        latents = conditionals.latents
        logits = _compute_label_logits(conditionals.problem, conditionals.model, latents)
        base_mean, deviations = _split_cluster_means(latents)
        posterior = conditionals.build_partition_posterior(base_mean)
        swept = run_sweeps(
            uniforms.partition,
            posterior,
            jnp.argmax(logits + transform_to_gumbel(uniforms.labels), 0),
            deviations,
            laplace_probability=parameters.laplace_probability,
            is_enabled=parameters.updates_labels,
        )
        labels = swept.partition.labels
        draw, log_likelihood = conditionals.build_draw(labels, base_mean, swept.deviations)

        # The sweeps integrate the weights out, so these are resampled. For a uniform variate U, Gamma(shape) is
        # Gamma(shape + 1) U^(1 / shape).
        shape = posterior.prior.get_dirichlet_shape(swept.partition.sizes)
        log_weights = sample_log_gamma(shape + 1, uniforms.weight_gammas) + jnp.log(uniforms.weight_powers) / shape
        latents = latents._replace(
            global_latents=latents.global_latents.at[-len(log_weights) :].set(log_weights),
            base_mean_noise=base_mean[: len(latents.base_mean_noise)],
            cluster_noise=base_mean + swept.deviations,
        )
        log_density = log_likelihood + posterior.prior.log_prob(labels)
        return LabelUpdate(latents, labels, draw, log_density, swept.peak_cluster_count)

    def encode_draw(self, problem: Problem, draw: Draws) -> np.ndarray:
        """Return a state vector for `problem` at the single `draw`, with weights from its cluster sizes."""
        vector = np.zeros(self.count_state_entries(problem))
        views: Any = self.unflatten_state(problem, vector)
        sizes = np.bincount(draw.labels, minlength=len(draw.cluster_deviations))
        views.global_latents[:] = np.concatenate([draw.global_latents, np.log1p(sizes)])
        views.task_latents[:, : len(draw.labels)] = draw.task_latents
        views.base_mean_noise[:, 0] = draw.base_mean[: len(views.base_mean_noise)]
        views.cluster_noise[:] = (draw.base_mean + draw.cluster_deviations).T
        return vector


def _split_cluster_means(latents: LatentState) -> tuple[Array, Array]:
    """Return the base mean, which is zero if the prior has none, and the cluster means' deviations from it."""
    base_mean = latents.base_mean_noise if len(latents.base_mean_noise) else jnp.zeros((len(latents.cluster_noise), 1))
    return base_mean, latents.cluster_noise - base_mean


def _compute_label_logits(
    problem: Problem, model: ConditionalGaussianModel, latents: LatentState
) -> Float[Array, "cluster task"]:
    """Return each task's log weight plus log evidence under each cluster, including the residual at its noise.

    Trajectories differentiate this. `compute_log_evidence` has a closed-form gradient, which the messages of
    `model.compute_cluster_log_evidence` lack.
    """

    def compute_log_evidence(cluster: int) -> Array:
        factor = index_tree(model.covariance_factors, cluster)
        cluster_mean = model.distribution.base @ latents.cluster_noise[:, cluster, None]
        potential = model.potential.translate_origin(cluster_mean).compose_linear(factor)
        if problem.is_conjugate:
            return potential.compute_log_evidence()
        conditional = potential.compute_conditional()
        coef = model.means + cluster_mean + factor.multiply(conditional.transform_noise(latents.task_noise))
        return conditional.log_evidence + model.likelihood.compute_log_likelihood_residual(coef)

    prior = get_label_prior(problem, model)
    max_clusters = problem.structure.max_clusters
    log_weights = prior.task_log_weights.T if prior.is_gated else latents.global_latents[-max_clusters:, None]
    return jnp.stack([compute_log_evidence(cluster) for cluster in range(max_clusters)]) + log_weights
