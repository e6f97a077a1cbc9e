"""Empirical Bayes: maximization of the marginal likelihood of the population parameters."""

from dataclasses import dataclass, replace

import numpy as np

from taskzoo.datasets.messages import METHOD_NUTS
from taskzoo.inference.approximate.base import Approximation, build_result, precompile_programs
from taskzoo.inference.approximate.conditional_draws import sample_task_parameters
from taskzoo.inference.approximate.minibatches import Minibatches
from taskzoo.inference.approximate.mode_search import MAX_PREDICTED_GAIN, find_optimum
from taskzoo.inference.approximate.process_group import SINGLE_PROCESS, ProcessGroup
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.diagnostics.psis import MAX_PARETO_K, estimate_pareto_k
from taskzoo.inference.findings import Finding
from taskzoo.inference.result.method import Result
from taskzoo.inference.result.population import compute_population_parameters
from taskzoo.inference.runtime.progress import Progress

#: A `LaplaceApproximation.shrinkage` below this is reported.
_MIN_SHRINKAGE = 0.8


@dataclass(frozen=True)
class EmpiricalBayes(Approximation):
    """The method of Bakker and Heskes (2003). `fit.estimate` holds the maximizer and each task's mode.

    Draws, and therefore intervals and scores, come from the Laplace approximation at the maximizer.

    Args:
        hyperprior: whether the objective includes the prior density of the population parameters. Without it, this
            is maximum likelihood, as in lme4.
        starts: the number of random starts. By default 4 for mixtures and hidden layers, otherwise 2.
        draws: the number of draws. By default 1,000, or as few as 100 for very many tasks.
        max_steps: the optimizer's iteration limit for each start.
        batch: the number of tasks in a minibatch. With over three times this many tasks, the starts are compared on
            one minibatch. By default 1,024, or 16,384 on a GPU.
    """

    hyperprior: bool = True

    def run(
        self, problem: Problem, rng: np.random.Generator, progress: Progress, processes: ProcessGroup = SINGLE_PROCESS
    ) -> Result:
        """Return the maximizer for `problem`, and draws from the Laplace approximation there."""
        batches = Minibatches.from_problem(problem, self.batch_size, rng, processes)
        draw_count = self.count_draws(batches.full_problem.tasks)
        precompile_programs(batches, draw_count)
        optimum = find_optimum(
            batches,
            rng,
            progress,
            include_hyperprior=self.hyperprior,
            start_count=self.starts,
            max_steps=self.max_steps,
            # With an unbounded number of clusters, the highest optimum is merely the one with the most clusters.
            select_by_mass=problem.structure.is_nonparametric,
        )
        laplace = optimum.laplace
        result = build_result(
            batches,
            optimum,
            rng,
            progress,
            mean=laplace.mode,
            covariance_factor=laplace.covariance_factor,
            draw_count=draw_count,
            include_hyperprior=self.hyperprior,
        )
        findings = result.findings
        assert result.log_importance_ratio is not None
        if laplace.predicted_gain > MAX_PREDICTED_GAIN:
            message = "The optimizer did not converge to a maximum."
            remedy = "Raise max_steps=, keep hyperprior=True, or use " + METHOD_NUTS + "."
            findings += (Finding("failure", "optimiser", message, remedy),)
        interval_remedy = "Use " + METHOD_NUTS + " for intervals."
        if laplace.shrinkage < _MIN_SHRINKAGE:
            message = (
                "The posterior of the population is far from Gaussian, so its draws were shrunk to "
                f"{laplace.shrinkage:.0%} of the width of the Laplace approximation. "
                "The estimate is unaffected, but intervals are too narrow."
            )
            findings += (Finding("note", "narrow intervals", message, interval_remedy),)
        elif self.hyperprior and (pareto_k := estimate_pareto_k(result.log_importance_ratio)) > MAX_PARETO_K:
            message = (
                f"The posterior of the population is far from Gaussian (Pareto k {pareto_k:.2f}). "
                "The estimate is unaffected, but the population's intervals may be too narrow."
            )
            findings += (Finding("note", "narrow intervals", message, interval_remedy),)
        modes, stats = sample_task_parameters(batches, optimum.batch_options, laplace.mode[None], None, progress)
        population = compute_population_parameters(batches.full_problem, modes, rng)
        return replace(
            result,
            findings=findings,
            metrics=result.metrics | {"shortfall": laplace.predicted_gain},
            estimate=(modes, population, float(stats["log_likelihood"][0])),
        )
