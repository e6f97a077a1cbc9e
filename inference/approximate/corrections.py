"""MCMC steps that move each draw of a Gaussian approximation towards the exact posterior of the population.

A kernel that leaves the posterior invariant cannot increase the KL divergence from the draws to the posterior, and
keeps their importance weights valid (Neal, 2001). Two kernels handle the heavy tails and funnels that no Gaussian
represents: Metropolis rescaling for the funnels of rare inputs, and short NUTS trajectories for fits with few tasks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Float, Int

from taskzoo.inference.approximate.minibatches import Minibatches
from taskzoo.inference.approximate.rare_inputs import (
    compute_coefficient_moments,
    compute_moment_jacobians,
    find_rare_inputs,
    report_rare_inputs,
)
from taskzoo.inference.density.marginal import ObjectiveOptions, compute_marginal_log_density
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.diagnostics.psis import MAX_PARETO_K, estimate_pareto_k
from taskzoo.inference.findings import Finding
from taskzoo.inference.hamiltonian.trajectory import count_trajectory_uniforms, sample_trajectory
from taskzoo.inference.runtime.control_flow import select_tree
from taskzoo.inference.runtime.parallel import map_draws
from taskzoo.inference.runtime.progress import Progress
from taskzoo.inference.runtime.random import make_keys, transform_to_normal, wrap_key

_RESCALING_STEPS_PER_INPUT = 30
_MAX_NUTS_TASKS = 32
_TRAJECTORY_COUNT = 6
_TREE_DEPTH = 3
_MAX_STEP_HALVINGS = 3

#: `kernel(problem, options, parameters, vector, key)` returns `vector` after the kernel's steps.
type _Kernel = Callable[[Problem, ObjectiveOptions, Any, Array, Array], Array]


def correct_draws(
    batches: Minibatches,
    options: ObjectiveOptions,
    vectors: Float[np.ndarray, "draw parameter"],
    rng: np.random.Generator,
    progress: Progress,
    *,
    mean: np.ndarray,
    covariance_factor: np.ndarray,
    log_importance_ratio: np.ndarray,
) -> tuple[np.ndarray, list[Finding]]:
    """Return `vectors` after the MCMC steps that they need, and findings for the steps that would cost too much.

    `vectors` are draws from the Gaussian with `mean` and `covariance_factor`, and have `log_importance_ratio` for the
    density of `batches` under `options`. If no kernel applies, the result is the same array object.
    `rng` supplies the randomness, and `progress` shows the stages.
    """
    problem = batches.problems[0]
    # One evaluation of the density must need neither the rows, nor quadrature, nor a pass over several minibatches.
    is_affordable = problem.has_sufficient_statistics and not (
        batches.is_subsampled or problem.structure.layout.task_latent_count
    )
    kernels: list[tuple[_Kernel, Any]] = []
    findings = []
    rare_inputs = find_rare_inputs(batches, mean)
    if len(rare_inputs):
        # Rescaling assumes that a coefficient has one mean and one variance, which excludes clusters and fields.
        if is_affordable and not problem.structure.base_rank:
            kernels.append((_run_rescaling_steps, _build_rescaling_parameters(problem, rare_inputs, vectors)))
        else:
            findings.append(report_rare_inputs(problem, rare_inputs))
    has_few_tasks = batches.full_problem.n_tasks <= _MAX_NUTS_TASKS
    if is_affordable and has_few_tasks and estimate_pareto_k(log_importance_ratio) > MAX_PARETO_K:
        kernels.append((_run_nuts_trajectories, covariance_factor))
    for kernel, parameters in kernels:
        keyed_vectors = (vectors, make_keys(rng, len(vectors)))
        with progress.stage("Correcting the draws", len(vectors), delay=5):
            vectors = map_draws(
                _apply_kernel, (problem, options, parameters), keyed_vectors, progress=progress, kernel=kernel
            )
    return vectors, findings


def _apply_kernel(
    fixed: tuple[Problem, ObjectiveOptions, Any], keyed_vector: tuple[Array, Array], *, kernel: _Kernel
) -> Array:
    problem, options, parameters = fixed
    vector, key = keyed_vector
    return kernel(problem, options, parameters, vector, wrap_key(key))


def _run_nuts_trajectories(
    problem: Problem, options: ObjectiveOptions, covariance_factor: Array, vector: Array, key: Array
) -> Array:
    """Return `vector` after NUTS trajectories whose inverse mass matrix has the factor `covariance_factor`."""
    dimension = len(vector)
    step_size: Any = dimension**-0.25

    def run_trajectory(vector: Array, uniforms: Array) -> tuple[Array, None]:
        def compute_potential(displacement: Array) -> Array:
            return -compute_marginal_log_density(problem, vector + covariance_factor @ displacement, options)

        momentum = transform_to_normal(uniforms[:dimension])
        trajectory = sample_trajectory(
            compute_potential, momentum, step_size, uniforms[dimension:], _TREE_DEPTH, _TREE_DEPTH, _MAX_STEP_HALVINGS
        )
        return vector + covariance_factor @ trajectory.position, None

    uniforms = random.uniform(
        key, (_TRAJECTORY_COUNT, dimension + count_trajectory_uniforms(_TREE_DEPTH)), minval=2.0**-53
    )
    vector, _ = lax.scan(run_trajectory, vector, uniforms)
    return vector


class _RescalingParameters(NamedTuple):
    #: The mean and the variance of the uncorrected draws.
    mean: Float[Any, " parameter"]
    variance: Float[Any, " parameter"]
    #: For each rare input: its index, and those of the parameters that control its coefficient's mean and variance.
    indices: Int[Any, "rare_input 3"]


def _build_rescaling_parameters(problem: Problem, rare_inputs: np.ndarray, vectors: np.ndarray) -> _RescalingParameters:
    mean = vectors.mean(0)
    jacobians = compute_moment_jacobians(problem, mean)
    mean_sensitivity = np.abs(jacobians.mean[rare_inputs])
    scale_indices = np.abs(jacobians.variance[rare_inputs]).argmax(1)
    # If no parameter controls the mean, equal indices mark a step that changes only the scale.
    location_indices = np.where(mean_sensitivity.any(1), mean_sensitivity.argmax(1), scale_indices)
    indices = np.column_stack([rare_inputs, location_indices, scale_indices])
    return _RescalingParameters(mean, vectors.var(0), indices)


def _run_rescaling_steps(
    problem: Problem, options: ObjectiveOptions, parameters: _RescalingParameters, vector: Array, key: Array
) -> Array:
    """Return `vector` after Metropolis-Hastings steps along the funnel of each rare input.

    A step perturbs the parameter of a coefficient's variance, and rescales the deviation of its mean in proportion to
    the width of the funnel. That ratio is also the Jacobian of the proposal.
    """

    def take_step(state: tuple[Array, Array], inputs: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], None]:
        vector, log_density = state
        (input_index, location_index, scale_index), increment, log_uniform = inputs
        center = parameters.mean[location_index]

        def compute_squared_width(vector: Array) -> Array:
            moments = compute_coefficient_moments(problem, vector.at[location_index].set(center))
            return moments.variance[input_index] + parameters.variance[location_index]

        proposal = vector.at[scale_index].add(increment)
        width_ratio = jnp.sqrt(compute_squared_width(proposal) / compute_squared_width(vector))
        width_ratio = jnp.where(location_index == scale_index, 1.0, width_ratio)
        proposal = proposal.at[location_index].add((width_ratio - 1) * (vector[location_index] - center))
        proposal_log_density = compute_marginal_log_density(problem, proposal, options)
        is_accepted = log_uniform < proposal_log_density - log_density + jnp.log(width_ratio)
        return select_tree(is_accepted, (proposal, proposal_log_density), state), None

    schedule = jnp.tile(parameters.indices, (_RESCALING_STEPS_PER_INPUT, 1))
    increment_key, accept_key = random.split(key)
    # The first increment is zero, so that the first step only initializes the log density.
    increments = 2 * random.normal(increment_key, (len(schedule),)).at[0].set(0.0)
    log_uniforms = jnp.log(random.uniform(accept_key, increments.shape))
    (vector, _), _ = lax.scan(take_step, (vector, jnp.array(-jnp.inf)), (schedule, increments, log_uniforms))
    return vector
