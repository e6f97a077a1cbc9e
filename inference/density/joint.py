"""The density that NUTS samples, given the tasks' cluster labels.

With each task's likelihood replaced by its Gaussian potential, the model is Gaussian in the base mean, the cluster
means (or a field's values) and the tasks' coefficients. These are written as their conditional means plus a linear
function of standard normal noise, so that

    p(latents, labels, noise | y)  ~  p(latents, labels) x evidence of the potentials x N(noise) x exp(residual),

where the residual is the log likelihood minus the log potentials. For Gaussian targets it is zero, and the noise is
independent of the rest. For other targets the posterior is exact however inaccurate the potentials are.
"""

from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from taskzoo.inference.density.problem import Problem
from taskzoo.inference.density.row_blocks import TaylorExpansion
from taskzoo.inference.density.task_likelihood import TaskLikelihood
from taskzoo.inference.gaussian.batched_linalg import batched_matmul
from taskzoo.inference.gaussian.covariance_factor import CovarianceFactor
from taskzoo.inference.gaussian.messages import ClusterMeanPosterior, FieldPosterior, TaskMessage
from taskzoo.inference.gaussian.potential import GaussianPotential
from taskzoo.inference.runtime.control_flow import index_tree
from taskzoo.models.weights import encode_one_hot


class LatentState(NamedTuple):
    """The continuous variables of the joint density: unconstrained latents, then standard normal noise."""

    global_latents: Float[Array, " latent"]
    task_latents: Float[Array, "task_latent task"]
    base_mean_noise: Float[Array, "base_or_0 1"]
    cluster_noise: Float[Array, "base cluster"]
    task_noise: Float[Array, "effect task"]

    @classmethod
    def from_vector(cls, vector: Any, shapes: list[tuple[int, ...]]) -> LatentState:
        """Return consecutive slices of `vector`, reshaped to `shapes`. Those of a NumPy array are views."""
        bounds = pairwise(accumulate(map(prod, shapes), initial=0))
        return cls(*(vector[start:stop].reshape(shape) for (start, stop), shape in zip(bounds, shapes, strict=True)))


def get_state_shapes(problem: Problem) -> list[tuple[int, ...]]:
    """Return the shape of each field of a `LatentState` of `problem`."""
    structure = problem.structure
    return [
        (structure.layout.global_count,),
        (structure.layout.task_latent_count, problem.n_tasks),
        (structure.base_mean_rank, 1),
        (structure.base_rank, problem.tasks.graph.n_nodes if structure.has_field else structure.max_clusters),
        (structure.effect_rank, problem.n_tasks),
    ]


def unflatten_state(problem: Problem, vector: Any) -> LatentState:
    """Return the `LatentState` of `problem` that is stored in `vector`."""
    return LatentState.from_vector(vector, get_state_shapes(problem))


def flatten_state(state: LatentState) -> Array:
    """Return the fields of `state` as one vector."""
    return jnp.concatenate([field.ravel() for field in state])


class ConditionalGaussianModel:
    """The Gaussian model of `problem` given `global_latents` and `task_latents`.

    `expansion` and `non_centered` select the tasks' potentials, as in `TaskLikelihood`.
    """

    def __init__(
        self,
        problem: Problem,
        global_latents: Array,
        task_latents: Any,
        expansion: TaylorExpansion | None = None,
        *,
        non_centered: bool = False,
    ) -> None:
        population, latents = problem.constrain_population(global_latents, task_latents)
        self.distribution = population.distribution
        self.likelihood = TaskLikelihood(problem, population, expansion, non_centered=non_centered)
        self.log_prior = latents.log_prior + latents.task_log_prior.sum()
        self.means = self.distribution.compute_task_means(problem.tasks).T
        self.covariance_factors = CovarianceFactor.from_distribution(self.distribution)
        #: Each task's potential on the difference between its coefficients and `means`.
        self.potential = self.likelihood.potential.translate_origin(self.means)
        scale = None if self.distribution.mixture is None else self.distribution.mixture.level_scale
        self.base_mean_scale = jnp.zeros(0) if scale is None else scale

    def encode_labels(self, labels: Int[Array, " task"]) -> Float[Array, "task cluster"]:
        """Return the one-hot encoding of `labels`, for use in matrix products."""
        return encode_one_hot(labels, self.distribution.max_clusters).astype(float)

    def select_by_label[T](self, by_cluster: T, labels: Int[Array, " task"]) -> T:
        """Return each task's entry under its label, from arrays `by_cluster` of shape (covariance, ..., task)."""
        if len(self.covariance_factors.factor) == 1:
            return index_tree(by_cluster, 0)
        return jax.tree.map(lambda leaf: jnp.einsum("k...t,tk->...t", leaf, self.encode_labels(labels)), by_cluster)

    def compute_message(self, factor: CovarianceFactor) -> TaskMessage:
        """Return each task's message to its cluster mean, where its random effects have the covariance `factor`."""
        return TaskMessage.from_potential(self.potential, factor, self.distribution.base)

    def compute_all_messages(self) -> TaskMessage:
        """Return every task's message under every distinct covariance, on a new first axis."""
        return jax.lax.map(self.compute_message, self.covariance_factors)

    def compute_cluster_log_evidence(
        self, messages: GaussianPotential, cluster_means: Float[Array, "cluster base"]
    ) -> Float[Array, "cluster task"]:
        """Return each task's log evidence under each of `cluster_means`, from `compute_all_messages().message`."""
        messages = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(cluster_means), *leaf.shape[1:])), messages)
        return jax.vmap(GaussianPotential.evaluate_log)(messages, cluster_means[..., None])

    def condition_cluster_means(
        self, messages: TaskMessage, labels: Int[Array, " task"]
    ) -> ClusterMeanPosterior | FieldPosterior:
        """Return the posterior of the cluster means or of the field, given the tasks' `messages` and `labels`."""
        if self.distribution.field is not None:
            return FieldPosterior.from_potentials(messages.message, self.distribution.field)
        potentials = messages.message.sum_by_cluster(self.encode_labels(labels))
        return ClusterMeanPosterior.from_potentials(potentials, self.base_mean_scale)

    def gather_by_task(self, cluster_means: Float[Array, "base cluster"], labels: Array) -> Float[Array, "base task"]:
        """Return for each task the column of `cluster_means` at its entry of `labels`, or at its node of a field."""
        if self.distribution.field is not None:
            return cluster_means[:, : len(labels)]
        return cluster_means @ self.encode_labels(labels).T

    def compute_coefficients(
        self, labels: Array, task_cluster_means: Float[Array, "base task"], u: Float[Array, "effect task"]
    ) -> Float[Array, "input task"]:
        """Return the coefficients of tasks with `labels`, `task_cluster_means` and standardized random effects `u`."""
        return (
            self.means
            + batched_matmul(self.distribution.base, task_cluster_means)
            + self.select_by_label(self.covariance_factors, labels).multiply(u)
        )


def compute_joint_log_density(
    problem: Problem, state: LatentState, labels: Int[Array, " task"], *, non_centered: bool = False
) -> Array:
    """Return the log density of `state` given `labels` and the data of `problem`, up to a function of `labels`.

    For conjugate likelihoods the noise is integrated out. `non_centered` is as in `TaskLikelihood`.
    """
    model = ConditionalGaussianModel(problem, state.global_latents, state.task_latents, non_centered=non_centered)
    log_density = model.log_prior
    mixture = model.distribution.mixture
    factor = model.select_by_label(model.covariance_factors, labels)
    convolved = model.likelihood.convolve_potential(model.means, factor) if problem.is_conjugate else None
    if problem.is_conjugate and mixture is None and model.distribution.field is None:
        if convolved is None:
            return log_density + model.potential.compose_linear(factor).compute_log_evidence().sum()
        return log_density + convolved.log_scale.sum()
    if mixture is not None:
        label_prior = mixture.weights.marginalize_weights(problem.n_tasks)
        log_density += (label_prior.task_log_weights * model.encode_labels(labels)).sum()
    if mixture is not None and convolved is not None:
        by_cluster = convolved.sum_by_cluster(model.encode_labels(labels))
        potentials = by_cluster.compose_linear(CovarianceFactor.from_matrix(mixture.base))
        return log_density + ClusterMeanPosterior.from_potentials(potentials, model.base_mean_scale).log_evidence
    messages = model.compute_message(factor)
    mean_posterior = model.condition_cluster_means(messages, labels)
    log_density += mean_posterior.log_evidence
    if problem.is_conjugate:
        return log_density
    base_mean, deviations = mean_posterior.transform_noise(state.base_mean_noise, state.cluster_noise)
    task_cluster_means = model.gather_by_task(base_mean + deviations, labels)
    u = messages.transform_noise(task_cluster_means, state.task_noise)
    residual = model.likelihood.compute_log_likelihood_residual(
        model.compute_coefficients(labels, task_cluster_means, u)
    )
    noises = (state.base_mean_noise, state.cluster_noise, state.task_noise)
    return log_density + residual.sum() - 0.5 * sum((noise**2).sum() for noise in noises)
