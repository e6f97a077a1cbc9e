"""Marginals and conditionals of a Gaussian Markov random field, whose integral does not factorize over tasks."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Float, Int

from taskzoo.inference.density.integrals.coefficients import NewtonIterate, maximize_damped_newton
from taskzoo.inference.density.integrals.tasks import CandidateClusters, build_field_candidates
from taskzoo.inference.density.joint import ConditionalGaussianModel, get_state_shapes
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.density.row_blocks import build_expansion, differentiate_log_kernel
from taskzoo.inference.gaussian.batched_linalg import (
    batched_matmul,
    invert_cholesky,
    make_batched_identity,
    transpose_batch,
)
from taskzoo.inference.runtime.control_flow import index_tree
from taskzoo.models.field import Field, Links


class FieldIntegral(NamedTuple):
    """The log evidence of all tasks together, and a posterior draw or the mode of the marginalized variables."""

    log_evidence: Array
    values: Float[Array, "base node"]
    random_effects: Float[Array, "effect task"]
    coef: Float[Array, "input task"]


def marginalize_field(problem: Problem, global_latents: Any, key: Array | None) -> FieldIntegral:
    """Return the integral over the field and all coefficients of `problem`, given `global_latents`.

    It is exact for a conjugate likelihood, and otherwise the Laplace approximation at the joint mode. The result holds
    a draw if `key` is given, and the mode otherwise.
    """
    labels = jnp.zeros(problem.n_tasks, int)
    *_, field_shape, effect_shape = get_state_shapes(problem)
    zero_noise = (jnp.zeros(field_shape), jnp.zeros(effect_shape))

    def solve_gaussian(global_latents: Any, eta: Array | None, noise: tuple[Array, Array]) -> FieldIntegral:
        """Return the integral with the log likelihood expanded to second order at the linear predictor `eta`."""
        field_noise, effect_noise = noise
        expansion = None
        if eta is not None:
            derivatives = differentiate_log_kernel(problem.model.resolved_likelihood, problem.rows, eta)
            expansion = build_expansion(eta, *derivatives)
        model = ConditionalGaussianModel(problem, global_latents, None, expansion)
        message = model.compute_message(model.select_by_label(model.covariance_factors, labels))
        posterior = model.condition_cluster_means(message, labels)
        _, values = posterior.transform_noise(jnp.zeros((0, 1)), field_noise)
        task_values = model.gather_by_task(values, labels)
        u = message.transform_noise(task_values, effect_noise)
        return FieldIntegral(posterior.log_evidence, values, u, model.compute_coefficients(labels, task_values, u))

    noise = zero_noise
    if key is not None:
        field_key, effect_key = random.split(key)
        noise = (random.normal(field_key, field_shape), random.normal(effect_key, effect_shape))
    if problem.is_conjugate:
        return solve_gaussian(global_latents, None, noise)

    constant_latents = lax.stop_gradient(global_latents)
    model = ConditionalGaussianModel(problem, constant_latents, None)

    def evaluate_iterate(point: FieldIntegral) -> NewtonIterate:
        assert model.distribution.field is not None
        energy = model.distribution.field.compute_energy(point.values) + 0.5 * (point.random_effects**2).sum()
        log_joint = model.likelihood.compute_log_likelihood(point.coef).sum() - energy
        target = solve_gaussian(constant_latents, model.likelihood.compute_linear_predictor(point.coef), zero_noise)
        step = jax.tree.map(jnp.subtract, target, point)
        return NewtonIterate(log_joint, step, error=jnp.abs(step.coef).max())

    start = FieldIntegral(jnp.zeros(()), *zero_noise, coef=model.means)
    point, iterate = maximize_damped_newton(evaluate_iterate, start, tolerance=1e-5)
    mode_coef = point.coef + iterate.step.coef
    # By the implicit function theorem, one Newton step from the mode has the derivative of the mode itself.
    mode = solve_gaussian(global_latents, model.likelihood.compute_linear_predictor(mode_coef), zero_noise)
    likelihood = ConditionalGaussianModel(problem, global_latents, None).likelihood
    return solve_gaussian(global_latents, likelihood.compute_linear_predictor(mode.coef), noise)


def compute_cavity_distribution(problem: Problem, global_latents: Any, task_latents: Any) -> CandidateClusters:
    """Return the distribution of each task's field value given only the rows of the other tasks of `problem`.

    It is conditional on `global_latents` and `task_latents`. The likelihood must be conjugate.
    """
    model = ConditionalGaussianModel(problem, global_latents, task_latents)
    n_tasks = problem.n_tasks
    field = model.distribution.field
    assert field is not None
    potentials = model.compute_message(index_tree(model.covariance_factors, 0)).message
    precision = field.pad_to_nodes(potentials.precision)
    information = field.pad_to_nodes(potentials.information_vector)
    marginal_mean = field.factorize(precision, information).transform_noise(jnp.zeros_like(information))[:, :n_tasks]
    inverse_cholesky = invert_cholesky(field.compute_marginal_covariances(precision)[..., :n_tasks])
    marginal_precision = batched_matmul(transpose_batch(inverse_cholesky), inverse_cholesky)
    # Dividing the marginal by the task's potential subtracts its precision and its information vector.
    cavity_inverse_cholesky = invert_cholesky(marginal_precision - potentials.precision)
    cavity_information = batched_matmul(marginal_precision, marginal_mean) - potentials.information_vector
    cavity_factor = transpose_batch(cavity_inverse_cholesky)
    cavity_mean = batched_matmul(cavity_factor, batched_matmul(cavity_inverse_cholesky, cavity_information))
    return build_field_candidates(cavity_mean, cavity_factor)


def match_nodes(graph: Links, fitted_graph: Links, n_tasks: int) -> Int[np.ndarray, " node"]:
    """Return the index in `fitted_graph` of each node of `graph`, or -1 for its first `n_tasks`, the new tasks."""
    order = np.argsort(fitted_graph.node_id)
    sorted_ids: Any = fitted_graph.node_id[order]
    fitted_index = order[sorted_ids.searchsorted(graph.node_id[n_tasks:])]
    return np.r_[np.full(n_tasks, -1), fitted_index]


def condition_on_fitted_nodes(
    field: Field, fitted_values: Float[Array, "fitted_node base"], fitted_index: Array, n_tasks: int, key: Array | None
) -> CandidateClusters:
    """Return the distribution of the values of `field` at `n_tasks` new tasks, given `fitted_values`.

    `fitted_index` is the result of `match_nodes`. Without `key` the result holds each task's marginal, and with `key`
    it is a point mass at one joint draw.
    """
    graph = field.links
    is_new = fitted_index < 0
    information = jnp.where(is_new, field.sum_neighbors(jnp.where(is_new, 0.0, fitted_values[fitted_index].T)), 0.0)
    # Conditioning removes the edges to fitted nodes from the graph, and keeps their weight on the diagonal.
    edge_weight = jnp.where(is_new[graph.edge_source] & is_new[graph.edge_target], field.edge_weight, 0.0)
    node_weight = field.compute_diagonal() - graph.sum_at_nodes(edge_weight, edge_weight)
    conditional = replace(field, edge_weight=edge_weight, node_weight=node_weight)
    zero_precision = jnp.zeros((field.rank, *information.shape))
    noise = jnp.zeros(information.shape) if key is None else random.normal(key, information.shape)
    mean = conditional.factorize(zero_precision, information).transform_noise(noise)[:, :n_tasks]
    if key is not None:
        return build_field_candidates(mean, zero_precision[:, :0, :n_tasks])
    # Without likelihood potentials the components of a node's value are independent, so its covariance is diagonal.
    covariances = conditional.compute_marginal_covariances(zero_precision)[..., :n_tasks]
    return build_field_candidates(mean, jnp.sqrt(make_batched_identity(field.rank) * covariances))
