"""Detection of weakly identified random slopes: inputs that vary in only a few tasks, such as a rare category.

The data say little about the standard deviation of such a coefficient, and the uncertainty of its mean grows with that
standard deviation. A Gaussian approximation covers only the neck of this funnel, and can be fifty times too narrow.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from taskzoo.datasets.errors import format_list
from taskzoo.datasets.messages import METHOD_NUTS
from taskzoo.inference.approximate.minibatches import Minibatches
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.findings import Finding
from taskzoo.inference.runtime.compilation import jit_to_numpy

#: An input is rare if it varies in at most this many tasks, and in at most a quarter of all tasks.
_MAX_INFORMATIVE_TASKS = 5


class CoefficientMoments(NamedTuple):
    """The mean and the between-task variance of each coefficient."""

    mean: Any
    variance: Any


def compute_coefficient_moments(problem: Problem, vector: Array) -> CoefficientMoments:
    """Return the moments of the coefficients of `problem` under the population parameters `vector`."""
    population, _ = problem.constrain_population(vector, None)
    factor, scale = population.distribution.get_covariance_factors()
    variance = (factor**2).sum(-1).mean(0) + ((scale**2).mean(0) if scale.size else 0.0)
    return CoefficientMoments(population.distribution.compute_task_means(problem.tasks).mean(0), variance)


@jit_to_numpy
def compute_moment_jacobians(problem: Problem, vector: Array) -> CoefficientMoments:
    """Return the Jacobians of `compute_coefficient_moments(problem, vector)` with respect to `vector`."""
    return jax.jacfwd(compute_coefficient_moments, 1)(problem, vector)


def find_rare_inputs(batches: Minibatches, vector: np.ndarray) -> Int[np.ndarray, " rare_input"]:
    """Return the indices of the rare inputs of `batches` whose coefficient variance has a gradient at `vector`."""
    problem = batches.problems[0]
    if problem.model.hidden is not None:
        return np.zeros(0, int)
    n_inputs = batches.full_problem.tasks.n_inputs
    task_counts = np.zeros(n_inputs)
    for gram in (batch.gram for batch in batches.problems if batch.gram is not None):
        precision = np.asarray(gram.precision)[:n_inputs, :n_inputs]
        diagonal = np.diagonal(precision).T
        # An input is constant within a task if its Gram matrix with the intercept, input 0, is singular.
        determinant = diagonal * diagonal[0] - precision[0] ** 2
        is_varying = determinant > 1e-9 * diagonal * diagonal[0]
        task_counts += is_varying.sum(1)
    task_counts = batches.processes.all_gather(task_counts).sum(0)
    max_task_count = min(_MAX_INFORMATIVE_TASKS, batches.full_problem.n_tasks / 4)
    indices = np.flatnonzero((task_counts > 0) & (task_counts <= max_task_count))
    if len(indices) == 0 or len(vector) == 0:
        return indices[:0]
    has_learned_variance = compute_moment_jacobians(problem, vector).variance[indices].any(1)
    return indices[has_learned_variance]


def report_rare_inputs(problem: Problem, indices: Int[np.ndarray, " rare_input"]) -> Finding:
    """Return the failure for the rare inputs of `problem` at `indices`, if their draws cannot be corrected."""
    names = format_list([problem.tasks.inputs[index] for index in indices])
    message = f"Only a few tasks inform the standard deviation of {names}, so its intervals are far too narrow."
    remedy = "Move it to shared=, merge rare levels, or use " + METHOD_NUTS + "."
    return Finding("failure", "scarce input", message, remedy)
