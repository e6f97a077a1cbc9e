"""A reversible-jump move that splits a cluster into two similar ones, or merges two, including their covariances.

The other moves hold covariances fixed, so they can split only once an empty cluster has drawn a suitable covariance
from the prior. Here a cluster with parameters x and weight g transfers a fraction s of that weight to an empty cluster,
whose parameters v determine the difference between the two (after Richardson and Green, 1997):

    x - s R v,   x + (1 - s) R v.

R R' is the second moment of such differences in earlier draws. The labels are resampled, so they cancel from the
acceptance ratio. Under a Dirichlet(a) prior the density is then

    prior(parameters) x prod_k g_k^(a - 1) e^-g_k / Gamma(a) x prod_t sum_k g_k p(y_t | cluster k),

over the occupied clusters k. A proposal that leaves one of these empty is rejected.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import optimization_barrier
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, Int

from taskzoo.inference.density.joint import ConditionalGaussianModel
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.draws import Draws, count_cluster_sizes
from taskzoo.inference.runtime.control_flow import index_tree, select_tree
from taskzoo.inference.runtime.random import GAMMA_PROPOSAL_COUNT, sample_log_gamma
from taskzoo.inference.runtime.uniforms import Repeated
from taskzoo.models.weights import LabelPrior, encode_one_hot

_ATTEMPT_COUNT = 3
#: With more parameters in a cluster, a random split is rarely accepted.
_MAX_PARAMETER_COUNT = 20


class SplitProposal(NamedTuple):
    """The matrix R, over a cluster's latents and then the deviation of its mean."""

    factor: Float[Any, "parameter parameter"]
    inverse_factor: Float[Any, "parameter parameter"]
    log_determinant: Any
    attempt_count: Any = _ATTEMPT_COUNT


class _AttemptUniforms(NamedTuple):
    acceptance: Any
    first_cluster: Any
    second_cluster: Any
    fraction: Float[Any, " 3"]
    signs: Float[Any, " parameter"]
    labels: Float[Any, " task"]


class ReversibleJumpUniforms(NamedTuple):
    weights: Float[Any, "proposal cluster"]
    attempts: Any

    @classmethod
    def get_layout(cls, problem: Problem, proposal: SplitProposal) -> ReversibleJumpUniforms:
        """Return the layout for the clusters of `problem`, with as many parameters as `proposal` has."""
        attempt = _AttemptUniforms((), (), (), fraction=(3,), signs=(len(proposal.factor),), labels=(problem.n_tasks,))
        weights = (2 * GAMMA_PROPOSAL_COUNT, problem.structure.max_clusters)
        return cls(weights=weights, attempts=Repeated(_ATTEMPT_COUNT, attempt))


class _MixtureState(NamedTuple):
    parameters: Float[Array, "cluster parameter"]
    #: Unnormalized, and zero for an empty cluster.
    weights: Float[Array, " cluster"]
    labels: Int[Array, " task"]
    log_density: Array


def build_disabled_proposal(problem: Problem) -> SplitProposal | None:
    """Return a proposal that is never attempted, or None if the move does not apply to `problem`.

    It has the shape of an estimated proposal, which can therefore replace it without recompilation.
    """
    structure = problem.structure
    latent_count = structure.layout.get_cluster_indices(structure.max_clusters).shape[1]
    parameter_count = latent_count + structure.base_rank
    is_dirichlet_mixture = structure.max_clusters > 1 and not structure.is_gated
    if not (problem.is_conjugate and is_dirichlet_mixture and latent_count and parameter_count <= _MAX_PARAMETER_COUNT):
        return None
    return SplitProposal(np.eye(parameter_count), np.eye(parameter_count), log_determinant=0.0, attempt_count=0)


def estimate_split_proposal(problem: Problem, draws: Draws, rng: np.random.Generator) -> SplitProposal | None:
    """Return the proposal estimated from `draws`, or None if the move does not apply to `problem`.

    A pair of clusters is weighted by how often its members share a cluster in another draw, selected with `rng`.
    """
    disabled = build_disabled_proposal(problem)
    if disabled is None:
        return None
    max_clusters = problem.structure.max_clusters
    labels = draws.labels[:, problem.has_rows]
    joint_labels = max_clusters * labels + rng.permutation(labels)
    contingency = count_cluster_sizes(joint_labels, max_clusters**2).reshape(-1, max_clusters, max_clusters)
    first, second = np.triu_indices(max_clusters, 1)
    pair_counts = (contingency[:, first] * contingency[:, second]).sum(-1)
    # The power favors the halves of a cluster over a few outliers, whose differences are much larger.
    weights = (pair_counts**4.0).ravel()
    if not weights.any():
        return disabled
    latents = draws.global_latents[:, problem.structure.layout.get_cluster_indices(max_clusters)]
    parameters = np.concatenate([latents, draws.cluster_deviations], -1)
    differences = (parameters[:, first] - parameters[:, second]).reshape(len(weights), -1)
    second_moment = differences.T * weights @ differences / weights.sum()
    eigenvalues, eigenvectors = np.linalg.eigh(second_moment)
    min_eigenvalue = 1e-8 * eigenvalues[-1]
    clipped_eigenvalues = np.maximum(eigenvalues, min_eigenvalue)
    scales = np.sqrt(clipped_eigenvalues)
    return SplitProposal(eigenvectors * scales, (eigenvectors / scales).T, np.log(scales).sum())


def run_reversible_jump(
    uniforms: ReversibleJumpUniforms, problem: Problem, prior: LabelPrior, draw: Draws, proposal: SplitProposal
) -> tuple[Array, Array]:
    """Return the global latents and the labels of `draw` after the attempts of `proposal`, using `uniforms`.

    `prior` is the label prior of `problem`.
    """
    max_clusters = problem.structure.max_clusters
    latent_indices = problem.structure.layout.get_cluster_indices(max_clusters)
    latent_count = latent_indices.shape[1]
    concentration = prior.get_dirichlet_shape(0)

    def evaluate_mixture(parameters: Array, weights: Array) -> tuple[Array, Float[Array, "cluster task"]]:
        """Return the log density, and each task's unnormalized probability of each cluster."""
        latents, deviations = jnp.split(parameters, [latent_count], 1)
        global_latents = draw.global_latents.at[latent_indices].set(latents)
        model = ConditionalGaussianModel(problem, global_latents, draw.task_latents)
        messages = model.compute_all_messages().message
        logits = model.compute_cluster_log_evidence(messages, draw.base_mean + deviations) + jnp.log(weights)[:, None]
        odds = jnp.exp(logits - logits.max(0))
        log_gamma_densities = (concentration - 1) * jnp.log(weights) - weights - gammaln(concentration)
        is_occupied = weights > 0
        log_weight_prior = jnp.where(is_occupied, log_gamma_densities, 0.0).sum()
        log_weight_prior += prior.log_count_terms[is_occupied.sum()]
        log_prior = model.log_prior - 0.5 * (deviations**2).sum() + log_weight_prior
        return log_prior + (logits.max(0) + jnp.log(odds.sum(0))).sum(), odds

    # Iteration 0 only evaluates the current state, so that the density is compiled once.
    def attempt_jump(index: Array, current: _MixtureState) -> _MixtureState:
        attempt: _AttemptUniforms = index_tree(uniforms.attempts, index - 1)
        parameters, weights, log_ratio = _propose_jump(attempt, current, proposal)
        parameters, weights = select_tree(index > 0, (parameters, weights), (current.parameters, current.weights))
        log_density, odds = evaluate_mixture(parameters, weights)
        labels = jnp.where(index > 0, _sample_categorical(odds, attempt.labels), current.labels)
        is_valid = (encode_one_hot(labels, max_clusters).any(0) == (weights > 0)).all()
        is_accepted = is_valid & (jnp.log(attempt.acceptance) < log_density - current.log_density + log_ratio)
        return select_tree(is_accepted | (index == 0), _MixtureState(parameters, weights, labels, log_density), current)

    sizes = encode_one_hot(draw.labels, max_clusters).sum(0)
    initial = _MixtureState(
        parameters=jnp.hstack([draw.global_latents[latent_indices], draw.cluster_deviations]),
        weights=jnp.where(sizes > 0, jnp.exp(sample_log_gamma(concentration + sizes, uniforms.weights)), 0.0),
        labels=draw.labels,
        log_density=jnp.zeros(()),
    )
    final = lax.fori_loop(0, proposal.attempt_count + (proposal.attempt_count > 0), attempt_jump, initial)
    return draw.global_latents.at[latent_indices].set(final.parameters[:, :latent_count]), final.labels


def _sample_categorical(weights: Float[Array, " category *batch"], uniform: Array) -> Array:
    cumulative = jnp.cumsum(weights, 0)
    return optimization_barrier((cumulative < uniform * cumulative[-1]).sum(0))


def _propose_jump(
    uniforms: _AttemptUniforms, current: _MixtureState, proposal: SplitProposal
) -> tuple[Array, Array, Array]:
    """Return the proposed parameters and weights, and the log proposal ratio including the Jacobian.

    The first cluster is drawn by weight and the second uniformly. The move is a split if the second is empty.
    """
    max_clusters = len(current.weights)
    first = _sample_categorical(current.weights, uniforms.first_cluster)
    second = (first + 1 + (uniforms.second_cluster * (max_clusters - 1)).astype(int)) % max_clusters
    pair = optimization_barrier(jnp.stack([first, second]))
    x, v = current.parameters[pair]
    first_weight, second_weight = current.weights[pair]
    is_split = second_weight == 0
    g = first_weight + second_weight
    # The median of three uniform variates is Beta(2, 2).
    median = uniforms.fraction.sum() - uniforms.fraction.min() - uniforms.fraction.max()
    s = jnp.where(is_split, median, second_weight / g)
    signs = jnp.sign(uniforms.signs - 0.5)
    difference = proposal.factor @ (signs * v)
    split_parameters = jnp.stack([x - s * difference, x + (1 - s) * difference])
    merged_parameters = jnp.stack([x + s * (v - x), signs * (proposal.inverse_factor @ (v - x))])
    parameters, weights = select_tree(
        is_split, (split_parameters, g * jnp.stack([1 - s, s])), (merged_parameters, g * jnp.array([1.0, 0.0]))
    )
    # A split's Jacobian, over its density 6 s (1 - s), times the probability 1 - s that a merge draws the same pair.
    log_split_ratio = proposal.log_determinant + jnp.log(g / (6 * s))
    log_ratio = jnp.where(is_split, log_split_ratio, -log_split_ratio)
    return current.parameters.at[pair].set(parameters), current.weights.at[pair].set(weights), log_ratio
