"""The posterior of new tasks, by importance resampling of a fit's draws.

Each new task weights the draws of the population by its marginal likelihood, and then samples its cluster and
coefficients given the resampled draws. The result is the posterior of a refit with this one task added.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, Float, Int
from scipy.special import softmax

from taskzoo.datasets import TaskData
from taskzoo.inference.density.integrals.markov_field import condition_on_fitted_nodes, match_nodes
from taskzoo.inference.density.integrals.tasks import CandidateClusters, get_candidate_clusters, marginalize_tasks
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.draws import Draws, count_cluster_sizes
from taskzoo.inference.posterior.prediction import Predictor
from taskzoo.inference.result.method import Result
from taskzoo.inference.result.population import get_loadings_and_scores
from taskzoo.inference.runtime.parallel import map_draws
from taskzoo.inference.runtime.progress import Progress
from taskzoo.inference.runtime.random import make_keys, wrap_key
from taskzoo.models.law import Law
from taskzoo.models.model import Model

#: The cluster index of a task in a cluster that holds none of the parent's tasks.
_NEW_CLUSTER = -1
_PROGRESS_DELAY_SECONDS = 5


@dataclass(frozen=True, eq=False)
class NewTaskPosterior:
    """Resampled draws of new tasks. `predictor.ancestor_index` gives the parent's draw behind each."""

    predictor: Predictor
    #: The raw label in the parent's draw, or `_NEW_CLUSTER`.
    cluster_index: Int[np.ndarray, "draw task"]
    #: Of the importance weights.
    effective_sample_size: Float[np.ndarray, " task"]
    factor_scores: Float[np.ndarray, "draw task factor"]


class _ConditionalDraw(NamedTuple):
    """A draw of the new tasks given a draw of the population, with their log marginal likelihoods."""

    log_evidence: Float[Any, "*draw task"]
    coef: Float[Any, "*draw task input"]
    cluster_index: Int[Any, "*draw task"]
    noise: Float[Any, "*draw task"]
    factor_scores: Float[Any, "*draw task factor"]


def _sample_given_population(
    fixed: tuple[Problem, Any], draw_inputs: tuple[Draws, Array, Array], *, fitted_task_count: int
) -> _ConditionalDraw:
    problem, node_match = fixed
    draw, cluster_sizes, raw_key = draw_inputs
    key, field_key = random.split(wrap_key(raw_key))

    def get_candidates(distribution: Law) -> CandidateClusters:
        if distribution.field is None:
            return get_candidate_clusters(draw, cluster_sizes[None], fitted_task_count + 1)(distribution)
        # Without rows the importance weights are uniform, so the new tasks can be sampled jointly.
        joint_key = None if problem.rows.flat_row_index.size else field_key
        return condition_on_fitted_nodes(
            distribution.field, draw.cluster_deviations, node_match, problem.n_tasks, joint_key
        )

    integral = marginalize_tasks(problem, draw.global_latents, get_candidates, key, sample_task_latents=True)
    population, _ = problem.constrain_population(draw.global_latents, integral.task_latents)
    _, factor_scores = get_loadings_and_scores(
        population.distribution, draw.base_mean + integral.cluster_deviation.T, integral.random_effects.T
    )
    return _ConditionalDraw(
        log_evidence=integral.log_evidence,
        coef=integral.coef.T,
        cluster_index=jnp.where(cluster_sizes[integral.label] > 0, integral.label, _NEW_CLUSTER),
        noise=jnp.broadcast_to(population.noise, problem.n_tasks),
        factor_scores=factor_scores,
    )


def _resample_systematically(weights: Float[np.ndarray, "draw task"]) -> Int[np.ndarray, "draw task"]:
    """Return each task's ancestor indices. They are sorted, and are the identity under uniform `weights`."""
    draw_count = len(weights)
    points = (np.arange(draw_count) + 0.5) / draw_count
    ancestors = [np.searchsorted(task_weights.cumsum(), points) for task_weights in weights.T]
    return np.column_stack(ancestors).clip(max=draw_count - 1)


def sample_new_tasks(
    model: Model, parent: Result, data: TaskData, rng: np.random.Generator, progress: Progress, *, rows: bool = True
) -> NewTaskPosterior:
    """Return the posterior of the tasks of `data`, given the fit `parent` of `model`.

    If `rows` is false, their rows are ignored and the tasks are sampled from the population.
    `rng` supplies the randomness, and `progress` shows the stages.
    """
    fitted_graph = parent.problem.tasks.links
    graph = model.prior.link(data, fitted_graph)
    standardized = model.standardized(data if rows else data.take([]), target=rows, row_parameter=rows)
    parent_problem, draws = parent.bind_constrained()
    problem = Problem.build(parent_problem.model, standardized.with_graph(graph), parent_problem.parameterization)
    node_match = None if graph is None or fitted_graph is None else match_nodes(graph, fitted_graph, data.n_tasks)
    draw_count = len(draws.coef)
    population_draws = draws._replace(task_latents=None, labels=None, random_effects=None, coef=None)
    cluster_sizes = count_cluster_sizes(draws.labels, problem.structure.max_clusters)
    keys = make_keys(rng, draw_count)
    with progress.stage("Adapting", draw_count, delay=_PROGRESS_DELAY_SECONDS):
        conditional = map_draws(
            _sample_given_population,
            (problem, node_match),
            (population_draws, cluster_sizes, keys),
            progress=progress,
            fitted_task_count=parent.problem.n_tasks,
        )
    weights = softmax(np.nan_to_num(conditional.log_evidence, nan=-np.inf), axis=0)
    ancestor_index = _resample_systematically(weights)
    resampled = (ancestor_index, np.arange(problem.n_tasks))
    return NewTaskPosterior(
        predictor=Predictor(
            model, parent.population, conditional.coef[resampled], conditional.noise[resampled], ancestor_index
        ),
        cluster_index=conditional.cluster_index[resampled],
        effective_sample_size=np.nan_to_num(1 / (weights**2).sum(0)),
        factor_scores=conditional.factor_scores[resampled],
    )
