"""The settings that SVI and empirical Bayes share, and the `Result` for a Gaussian over the population parameters."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from taskzoo.datasets.limits import require_memory
from taskzoo.datasets.messages import METHOD_NUTS
from taskzoo.inference.approximate.conditional_draws import precompile_task_sampler, sample_task_parameters
from taskzoo.inference.approximate.corrections import correct_draws
from taskzoo.inference.approximate.laplace import sample_antithetic_gaussian
from taskzoo.inference.approximate.minibatches import Minibatches, count_batches
from taskzoo.inference.approximate.mode_search import Optimum
from taskzoo.inference.approximate.process_group import SINGLE_PROCESS, ProcessGroup
from taskzoo.inference.density.marginal import compute_value_and_gradient
from taskzoo.inference.density.memory import FEWER_PARAMETERS
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.density.structure import ModelStructure
from taskzoo.inference.findings import Finding
from taskzoo.inference.result.method import Method, Result, compact_clusters
from taskzoo.inference.result.population import compute_population_parameters, precompile_population_parameters
from taskzoo.inference.runtime.compilation import has_accelerator
from taskzoo.inference.runtime.progress import Progress
from taskzoo.models.checks import check_count
from taskzoo.models.law import Tasks
from taskzoo.models.model import Model

#: The default number of draws is reduced, down to the minimum, to keep the coefficients within this many elements.
_MAX_COEFFICIENT_ELEMENTS = 2**25
_MIN_DEFAULT_DRAW_COUNT = 100
_CPU_BATCH_SIZE = 1024
_GPU_BATCH_SIZE = 16384
_MAX_TRUNCATION_MASS = 0.01


@dataclass(frozen=True, kw_only=True)
class Approximation(Method):
    """A method that approximates the marginal posterior of the population parameters by a Gaussian."""

    starts: int | None = None
    draws: int | None = None
    max_steps: int = 2000
    batch: int | None = None
    default_draw_count: ClassVar[int] = 1000

    def __post_init__(self) -> None:
        if self.draws is not None:
            check_count(self, "draws", 30)
        if self.batch is not None:
            check_count(self, "batch", 16)
        check_count(self, "max_steps")
        if self.starts is not None:
            check_count(self, "starts")

    @abstractmethod
    def run(
        self, problem: Problem, rng: np.random.Generator, progress: Progress, processes: ProcessGroup = SINGLE_PROCESS
    ) -> Result:
        """Return the fit of the tasks of all `processes`, of which `problem` holds those of this process."""

    @property
    def batch_size(self) -> int:
        return self.batch or (_GPU_BATCH_SIZE if has_accelerator() else _CPU_BATCH_SIZE)

    def count_draws(self, tasks: Tasks) -> int:
        """Return `draws`, or its default for the size of `tasks`."""
        max_draw_count = _MAX_COEFFICIENT_ELEMENTS // (tasks.n_tasks * tasks.n_inputs)
        return self.draws or int(np.clip(max_draw_count, _MIN_DEFAULT_DRAW_COUNT, self.default_draw_count))

    def count_tasks_per_gradient(self, model: Model, tasks: Tasks) -> int:
        """Return the number of `tasks` in one minibatch of `model`."""
        return tasks.n_tasks // count_batches(model, tasks.n_tasks, self.batch_size)

    def check_supported(self, model: Model, tasks: Tasks, structure: ModelStructure) -> None:
        """Raise an error if `structure` has too many parameters, or has task latents as well as a field."""
        dimension = structure.marginal_latent_count
        remedy = "Use " + METHOD_NUTS + ", or " + FEWER_PARAMETERS + "."
        require_memory(2 * dimension**2, f"A Gaussian over {dimension:,} parameters", remedy)
        if structure.has_field and structure.layout.task_latent_count:
            raise ValueError(
                f"{type(model.prior).__name__} couples the tasks, so {type(self).__name__} cannot marginalize a latent "
                'of each task, such as Gaussian(noise="per_task"). Use ' + METHOD_NUTS + "."
            )


def precompile_programs(batches: Minibatches, draw_count: int) -> None:
    """Start compiling the programs of `find_optimum`, and of `build_result` for `draw_count` draws of `batches`.

    The mode search occupies one core, so the programs that follow it compile concurrently on the others.
    """
    options = batches.build_options(include_hyperprior=True)
    if not batches.is_subsampled:
        precompile_population_parameters(batches.full_problem)
    if dimension := batches.full_problem.structure.marginal_latent_count:
        compute_value_and_gradient.precompile(batches.problems[0], np.zeros(dimension), options)
    precompile_task_sampler(batches, options, draw_count)


def build_result(
    batches: Minibatches,
    optimum: Optimum,
    rng: np.random.Generator,
    progress: Progress,
    *,
    mean: np.ndarray,
    covariance_factor: np.ndarray,
    draw_count: int,
    include_hyperprior: bool,
) -> Result:
    """Return `draw_count` draws for `batches`, from the Gaussian with `mean` and `covariance_factor` near `optimum`.

    The importance ratios compare the Gaussian with the posterior if `include_hyperprior`, and otherwise with the
    likelihood.
    `rng` supplies the randomness, and `progress` shows the stages.
    """
    problem = batches.full_problem
    vectors, log_q = sample_antithetic_gaussian(rng, mean, covariance_factor, draw_count)
    draws, stats = sample_task_parameters(batches, optimum.batch_options, vectors, rng, progress)
    log_p = stats["lp" if include_hyperprior else "log_likelihood"]
    log_importance_ratio = log_p - log_q
    findings: list[Finding] = []
    metrics = {}
    # Without the hyperprior, the target of the corrections may be improper.
    if include_hyperprior:
        corrected, findings = correct_draws(
            batches,
            optimum.batch_options[0],
            vectors,
            rng,
            progress,
            mean=mean,
            covariance_factor=covariance_factor,
            log_importance_ratio=log_importance_ratio,
        )
        if corrected is not vectors:
            draws, stats = sample_task_parameters(batches, optimum.batch_options, corrected, rng, progress)
    del stats["log_likelihood"]
    if not (np.isfinite(log_p).all() and np.isfinite(draws.coef).all()):
        findings.append(Finding("failure", "overflow", "Some draws are not finite.", "Use " + METHOD_NUTS + "."))
    if "leftover" in stats:
        truncation_mass = float(stats["leftover"].mean())
        metrics["leftover"] = truncation_mass
        if truncation_mass > _MAX_TRUNCATION_MASS:
            message = (
                f"The last stick-breaking component has {truncation_mass:.1%} of the mass, "
                "so truncation limits the number of clusters."
            )
            remedy = "Raise truncation=, or use " + METHOD_NUTS + "."
            findings.append(Finding("failure", "truncation", message, remedy))
    if problem.structure.is_nonparametric:
        message = "This method covers one mode of the posterior, so it gives no posterior for the number of clusters."
        remedy = "Use " + METHOD_NUTS + " to learn which tasks belong together."
        findings.append(Finding("note", "one mode", message, remedy))
    problem, draws = compact_clusters(problem, draws, rng)
    return Result(
        problem=problem,
        draws=draws,
        population=compute_population_parameters(problem, draws, rng),
        chains=1,
        stats=stats,
        findings=(*findings, *optimum.findings),
        metrics=metrics,
        log_importance_ratio=log_importance_ratio,
        log_likelihood_ratio=optimum.log_likelihood_ratio,
    )
