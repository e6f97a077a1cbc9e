"""A split-merge move whose cluster means are proposed from Laplace approximations of the exact likelihood.

The potentials are fitted to the partitions that a chain visited during warm-up, and can be inaccurate for others.
This more expensive move maps each cluster mean between its Laplace approximations under the two partitions. These
depend only on the labels, so the map is invertible and the move is exact.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from taskzoo.inference.gaussian.batched_linalg import batched_matmul
from taskzoo.inference.gaussian.messages import recover_noise
from taskzoo.inference.gaussian.potential import GaussianPotential
from taskzoo.inference.mcmc.moves.partition import PartitionPosterior
from taskzoo.inference.mcmc.moves.split_merge import ProposalUniforms, propose_split_merge
from taskzoo.inference.runtime.control_flow import apply_proposal_if, index_tree
from taskzoo.models.weights import encode_one_hot

_NEWTON_STEP_COUNT = 3
_LINE_SEARCH_STEPS = np.array([1.0, 0.4, 0.1, 0.0])
#: A proposal is rejected without Newton's method if its absolute log acceptance ratio under the potentials is larger.
#: The bound is symmetric, which preserves detailed balance.
_MAX_APPROXIMATE_LOG_RATIO = 12.0


class LaplaceUniforms(NamedTuple):
    acceptance: Any
    attempt: Any
    proposal: ProposalUniforms

    @classmethod
    def get_layout(cls, task_count: int) -> LaplaceUniforms:
        """Return the layout for `task_count` tasks."""
        return cls(acceptance=(), attempt=(), proposal=ProposalUniforms.get_layout(task_count))


def run_laplace_split_merge(
    uniforms: LaplaceUniforms, posterior: PartitionPosterior, labels: Array, deviations: Array, probability: Any
) -> tuple[Array, Array]:
    """Return `labels` and `deviations` after a move on `posterior` with `uniforms`, attempted with `probability`."""
    new_labels, log_ratio = propose_split_merge(uniforms.proposal, posterior, labels)
    log_ratio += posterior.prior.log_prob(new_labels) - posterior.prior.log_prob(labels)
    # Entry 0 of each pair is for the current partition, and entry 1 for the proposal.
    label_pair = jnp.stack([labels, new_labels])
    potential_pair = jax.vmap(posterior.sum_messages)(label_pair)
    log_evidence_pair = jax.vmap(GaussianPotential.compute_conditional)(potential_pair).log_evidence.sum(1)
    approximate_log_ratio = log_ratio + jnp.diff(log_evidence_pair)[0]

    def propose() -> tuple[Array, tuple[Array, Array]]:
        laplace_pair = lax.map(lambda entry: _fit_laplace_potentials(posterior, *entry), (label_pair, potential_pair))
        conditional_pair = jax.vmap(GaussianPotential.compute_conditional)(laplace_pair)
        old_conditional = index_tree(conditional_pair, 0)
        new_conditional = index_tree(conditional_pair, 1)
        noise = recover_noise(index_tree(laplace_pair, 0), old_conditional, deviations)
        new_deviations = new_conditional.transform_noise(noise)
        old_log_density, new_log_density = lax.map(
            lambda entry: _compute_cluster_log_densities(posterior, *entry),
            (label_pair, potential_pair, jnp.stack([deviations, new_deviations])),
        )
        by_cluster = new_log_density - old_log_density + new_conditional.log_det_scale - old_conditional.log_det_scale
        return jnp.log(uniforms.acceptance) < log_ratio + by_cluster.sum(), (new_labels, new_deviations)

    is_plausible = jnp.abs(approximate_log_ratio) < _MAX_APPROXIMATE_LOG_RATIO
    is_attempted = (uniforms.attempt < probability) & is_plausible & (new_labels != labels).any()
    return apply_proposal_if(is_attempted, propose, (labels, deviations))


def _compute_cluster_log_densities(
    posterior: PartitionPosterior, labels: Array, potentials: GaussianPotential, deviations: Array
) -> Float[Array, " cluster"]:
    assert posterior.compute_residual is not None
    one_hot = encode_one_hot(labels, posterior.max_clusters).astype(float)
    residuals = posterior.compute_residual(labels, deviations) @ one_hot
    return potentials.evaluate_log(deviations) - 0.5 * (deviations**2).sum(0) + residuals


def _fit_laplace_potentials(
    posterior: PartitionPosterior, labels: Array, potentials: GaussianPotential
) -> GaussianPotential:
    """Return the clusters' `potentials`, corrected by the gradient and Hessian of the residual near their modes."""
    compute_gradient = jax.grad(lambda deviations: posterior.sum_residuals(labels, deviations))
    basis = jnp.broadcast_to(jnp.eye(len(potentials.information_vector))[..., None], potentials.precision.shape)

    def take_newton_step(_: int, carry: tuple[Array, GaussianPotential]) -> tuple[Array, GaussianPotential]:
        deviations = carry[0]
        # The Hessian is block diagonal, so one product gives the same column of every cluster's block.
        gradient, multiply_hessian = jax.linearize(compute_gradient, deviations)
        hessian = jax.vmap(multiply_hessian)(basis)
        corrected = potentials._replace(
            precision=potentials.precision - hessian,
            information_vector=potentials.information_vector + gradient - batched_matmul(hessian, deviations),
        )
        direction = corrected.compute_conditional().transform_noise() - deviations
        trials = deviations + _LINE_SEARCH_STEPS[:, None, None] * direction
        values = lax.map(lambda trial: _compute_cluster_log_densities(posterior, labels, potentials, trial), trials)
        best = jnp.argmax(jnp.where(jnp.isnan(values), -jnp.inf, values), 0)
        return jnp.take_along_axis(trials, best[None, None], 0)[0], corrected

    initial_deviations = potentials.compute_conditional().transform_noise()
    _, corrected = lax.fori_loop(0, _NEWTON_STEP_COUNT, take_newton_step, (initial_deviations, potentials))
    return corrected
