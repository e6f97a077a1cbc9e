"""The interface of an inference method, and its result."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from taskzoo.inference.density.problem import Problem
from taskzoo.inference.density.structure import ModelStructure
from taskzoo.inference.draws import Draws, count_cluster_sizes
from taskzoo.inference.findings import Finding
from taskzoo.inference.result.constrained import ConstrainedDraws, bind_constrained_draws, constrain_draws
from taskzoo.inference.result.population import PopulationParameters
from taskzoo.inference.runtime.progress import Progress
from taskzoo.models.law import Tasks
from taskzoo.models.model import Model


@dataclass(frozen=True, eq=False)
class Result:
    problem: Problem
    draws: Draws
    population: PopulationParameters
    chains: int
    #: The statistics of each draw, under ArviZ's names.
    stats: dict[str, np.ndarray]
    findings: tuple[Finding, ...]
    metrics: dict[str, float] = field(default_factory=dict)
    #: log p - log q, where the population's parameters were drawn from an approximation q.
    log_importance_ratio: np.ndarray | None = None
    #: For a method that finds one mode, its log likelihood minus that with all tasks in one cluster.
    log_likelihood_ratio: float | None = None
    #: The maximizer as a single draw, if the method has one, and its marginal log likelihood.
    estimate: tuple[Draws, PopulationParameters, float] | None = None
    #: What `constrained` returns for a loaded fit, whose `draws` have no unconstrained latents.
    stored_draws: ConstrainedDraws | None = None

    @cached_property
    def constrained(self) -> ConstrainedDraws:
        return self.stored_draws or constrain_draws(self.problem, self.draws, self.population)

    def bind_constrained(self) -> tuple[Problem, Draws]:
        """Return the problem and the draws with which to evaluate the model after fitting."""
        return bind_constrained_draws(self.problem, self.draws, self.constrained)


class Method(ABC):
    @abstractmethod
    def count_draws(self, tasks: Tasks) -> int:
        """Return the number of draws that `run` returns for `tasks`."""

    def count_tasks_per_gradient(self, model: Model, tasks: Tasks) -> int:
        """Return how many of `tasks` enter one gradient of `model`."""
        return tasks.n_tasks

    def check_supported(self, model: Model, tasks: Tasks, structure: ModelStructure) -> None:  # noqa: B027
        """Raise an error, before compiling, unless this method can fit `model` with `structure` on `tasks`."""

    @abstractmethod
    def run(self, problem: Problem, rng: np.random.Generator, progress: Progress) -> Result:
        """Return posterior draws for `problem`, with all randomness from `rng`, and report to `progress`."""


def compact_clusters(problem: Problem, draws: Draws, rng: np.random.Generator) -> tuple[Problem, Draws]:
    """Return `problem` and `draws` with a Dirichlet process cut to its occupied clusters and at least one empty one.

    A new task may join an empty cluster. `rng` draws the means of any that are added.
    """
    if not problem.structure.is_nonparametric:
        return problem, draws
    sizes = count_cluster_sizes(draws.labels, problem.structure.max_clusters)
    order = np.argsort(-sizes, axis=1, kind="stable")
    # Rounding up lets similar fits share their compiled programs.
    max_clusters = 4 * (int(np.count_nonzero(sizes, axis=1).max()) // 4 + 1)
    deviations = np.take_along_axis(draws.cluster_deviations, order[..., None], 1)[:, :max_clusters]
    draw_count, cluster_count, base_rank = deviations.shape
    empty_deviations = rng.standard_normal((draw_count, max_clusters - cluster_count, base_rank))
    labels = np.take_along_axis(order.argsort(1), draws.labels, 1)
    draws = draws._replace(labels=labels, cluster_deviations=np.hstack([deviations, empty_deviations]))
    return problem.with_max_clusters(max_clusters), draws
