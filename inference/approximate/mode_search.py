"""Multistart search for the mode of the marginal posterior."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from taskzoo.datasets.messages import METHOD_NUTS
from taskzoo.inference.approximate.laplace import LaplaceApproximation, build_laplace_approximation
from taskzoo.inference.approximate.minibatches import Minibatches
from taskzoo.inference.approximate.objective import Objective
from taskzoo.inference.density.initialization import estimate_singleton_means, initialize_partition
from taskzoo.inference.density.marginal import ObjectiveOptions
from taskzoo.inference.findings import Finding
from taskzoo.inference.runtime.progress import Progress

#: The optimizer has converged if `LaplaceApproximation.predicted_gain` is at most this.
MAX_PREDICTED_GAIN = 0.01
#: Local optima whose objective values differ by less than this count as the same one.
_SAME_OPTIMUM_TOLERANCE = 0.1


class Optimum(NamedTuple):
    laplace: LaplaceApproximation
    #: The log likelihood ratio of the fitted clusters against a single cluster.
    log_likelihood_ratio: float
    findings: tuple[Finding, ...]
    #: The result of `Minibatches.build_estimator_options`, expanded at the mode.
    batch_options: list[ObjectiveOptions]


class _LocalOptimum(NamedTuple):
    value: float
    vector: np.ndarray
    #: The log likelihood that this start reached with all tasks in one cluster.
    single_cluster_log_likelihood: float


def find_optimum(
    batches: Minibatches,
    rng: np.random.Generator,
    progress: Progress,
    *,
    include_hyperprior: bool,
    start_count: int | None,
    max_steps: int,
    select_by_mass: bool,
) -> Optimum:
    """Return the best local optimum of the marginal density of `batches`, with its Laplace approximation.

    The starts are compared on the first minibatch only.

    Args:
        rng: draws the starting points.
        progress: advances by one for each start.
        include_hyperprior: whether to maximize the posterior instead of the likelihood.
        start_count: by default 4 for mixtures and hidden layers, otherwise 2.
        max_steps: the iteration limit of each start.
        select_by_mass: whether to select the optimum by the probability mass of its Laplace approximation instead of
            by its density.
    """
    problem = batches.problems[0]
    options = batches.build_options(include_hyperprior, likelihood_scale=batches.processes.count)
    if problem.structure.marginal_latent_count == 0:
        laplace = LaplaceApproximation(np.zeros(0), np.zeros((0, 0)), predicted_gain=0.0, shrinkage=1.0)
        batch_options = [replace(options, likelihood_scale=batches.likelihood_scale)] * len(batches.problems)
        return Optimum(laplace, log_likelihood_ratio=0.0, findings=(), batch_options=batch_options)
    has_clusters = problem.structure.max_clusters > 1
    start_count = start_count or (4 if has_clusters or problem.model.hidden is not None else 2)
    objective = Objective(batches, options, progress, low_precision=batches.is_subsampled)
    start_rngs = rng.spawn(start_count)

    def run_start(index: int) -> _LocalOptimum:
        local_optimum = _optimize_from_start(objective, start_rngs[index], index, max_steps)
        progress.advance()
        return local_optimum

    def estimate_log_mass(local_optimum: _LocalOptimum) -> float:
        factor = build_laplace_approximation(objective, local_optimum.vector, rng).covariance_factor
        return np.linalg.slogdet(factor).logabsdet - local_optimum.value

    with progress.stage("Optimizing", start_count + 1):
        optima = sorted(objective.map_jobs(run_start, range(start_count)), key=lambda optimum: optimum.value)
        best = optima[0]
        distinct = [
            optimum
            for previous, optimum in pairwise(optima)
            if optimum.value > previous.value + _SAME_OPTIMUM_TOLERANCE
        ]
        if select_by_mass and distinct:
            best = max([best, *distinct], key=estimate_log_mass)
        null_log_likelihood = max(optimum.single_cluster_log_likelihood for optimum in optima)
        log_likelihood_ratio = objective.compute_log_likelihood(best.vector, options) - null_log_likelihood
        mode = best.vector
        preconditioner = None
        if batches.is_subsampled:
            mode, preconditioner = _optimize_preconditioned(batches, objective, mode, max_steps, rng)
        batch_options = batches.build_estimator_options(mode, include_hyperprior, progress, preconditioner)
        laplace = build_laplace_approximation(Objective(batches, batch_options[0], progress), mode, rng)
        if not batches.is_subsampled and MAX_PREDICTED_GAIN < laplace.predicted_gain < np.inf:
            # With very many rows the Hessian is too ill-conditioned for L-BFGS to converge without a preconditioner.
            mode, _ = _optimize_preconditioned(batches, objective, mode, max_steps, rng)
            laplace = build_laplace_approximation(objective, mode, rng)
        progress.advance()

    findings = []
    best_count = sum(abs(optimum.value - best.value) < _SAME_OPTIMUM_TOLERANCE for optimum in optima)
    if start_count > 1 and best_count == 1:
        message = f"Only one of {start_count} starts reached the best optimum, so a better one may exist."
        findings.append(Finding("note", "local optima", message, "Raise starts=, or use " + METHOD_NUTS + "."))
    searched_task_count = batches.processes.all_gather(len(batches.task_indices[0])).sum()
    if searched_task_count < batches.full_problem.n_tasks and has_clusters:
        message = f"The cluster search used {searched_task_count:,} of the tasks, and can miss a very small cluster."
        findings.append(Finding("note", "one batch", message, "Raise batch= to search more tasks."))
    return Optimum(laplace, log_likelihood_ratio, tuple(findings), batch_options)


def _fix_labels(objective: Objective, labels: np.ndarray) -> ObjectiveOptions:
    """Return the options of `objective` with the hyperprior included and each task constrained to its label."""
    cluster_indices = np.arange(objective.problem.structure.max_clusters)
    is_member = labels[:, None] == cluster_indices
    log_weight_mask = np.where(is_member, 0, -1e9)
    return replace(objective.options, include_hyperprior=True, log_weight_mask=log_weight_mask)


def _optimize_from_start(
    objective: Objective, rng: np.random.Generator, start_index: int, max_steps: int
) -> _LocalOptimum:
    """Return the local optimum from one random start.

    The first stage has all tasks in one cluster, and a mixture's second stage has the labels of a k-means partition.
    Both include the hyperprior, even if the last stage does not.
    """
    problem = objective.problem
    structure = problem.structure
    processes = objective.processes
    single_cluster = replace(_fix_labels(objective, np.zeros(problem.n_tasks, int)), include_weights=False)
    vector = rng.uniform(-0.5, 0.5, structure.marginal_latent_count)
    vector = objective.minimize(vector, min(max_steps, 200), single_cluster)
    single_cluster_log_likelihood = objective.compute_log_likelihood(vector, single_cluster)
    if structure.max_clusters > 1:
        task_latents = np.zeros((structure.layout.task_latent_count, problem.n_tasks))
        local_means = estimate_singleton_means(problem, vector[: structure.layout.global_count], task_latents)
        means = processes.all_concatenate(local_means)
        has_rows = processes.all_concatenate(problem.has_rows)
        labels = initialize_partition(rng, means, has_rows, structure, start_index)
        local_labels = processes.get_local_slice(labels, problem.n_tasks)
        vector = objective.minimize(vector, min(max_steps, 100), _fix_labels(objective, local_labels))
    vector = objective.minimize(vector, max_steps, objective.options)
    return _LocalOptimum(objective.compute_value(vector), vector, single_cluster_log_likelihood)


def _optimize_preconditioned(
    batches: Minibatches, objective: Objective, start: np.ndarray, max_steps: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mode for all tasks, and the covariance factor that preconditioned its search from `start`.

    The preconditioner whitens the Hessian of the first minibatch, so that L-BFGS needs few passes over the data.
    """
    from scipy.optimize import minimize

    progress = objective.progress
    scaled_options = replace(objective.options, likelihood_scale=batches.likelihood_scale)
    factor = build_laplace_approximation(Objective(batches, scaled_options, progress), start, rng).covariance_factor

    def evaluate_full_objective(whitened: np.ndarray) -> tuple[float, np.ndarray]:
        vector = start + factor @ whitened
        # At its expansion point, the estimator of any minibatch has the value and gradient of the full objective.
        batch_options = batches.build_estimator_options(vector, objective.options.include_hyperprior, progress)
        value, gradient = objective(vector, batch_options[0])
        return value, gradient @ factor

    settings = {"maxiter": max_steps, "maxcor": 30, "ftol": 0.0, "gtol": 0.05 / np.sqrt(len(start))}
    solution = minimize(evaluate_full_objective, np.zeros(len(start)), method="L-BFGS-B", jac=True, options=settings)
    return start + factor @ solution.x, factor
