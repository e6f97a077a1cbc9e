"""Multi-task averaging of means: the closed-form estimator, and the Bayesian model whose posterior mean it is."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from taskzoo.datasets import DataError, TaskData
from taskzoo.datasets.errors import format_list
from taskzoo.models.averaging.cross_validation import Loss, make_training_mask, select_penalty, split_folds
from taskzoo.models.averaging.laplacian_penalty import LaplacianPenalty, parse_similarity
from taskzoo.models.averaging.parsing import LabeledArray, parse_penalty, parse_tasks, require_nonnegative
from taskzoo.models.averaging.summaries import TaskSummaries, parse_summaries
from taskzoo.models.likelihoods import Gaussian
from taskzoo.models.model import Model
from taskzoo.models.priors import Graph
from taskzoo.models.scaling import compute_center_and_scale
from taskzoo.models.similarity import Similarity

_SIMILARITY_NAMES = ("constant", "minimax")
#: A named similarity is a complete graph, so the cost of fitting `model` is cubic in the number of tasks.
MAX_DENSE_TASKS = 500
#: `level_scale` divided by the magnitude of the data. The prior then shifts the estimates by less than
#: 1 / _LEVEL_SCALE_RATIO^2 posterior standard deviations.
_LEVEL_SCALE_RATIO = 1e3


def means(
    values: Any,
    task: Any,
    similarity: Any = "constant",
    *,
    strength: float | str = 1.0,
    weighted: bool = True,
    tasks: Any = None,
    seed: int = 0,
) -> pd.Series | pd.DataFrame:
    """Return the estimated task means m = (I + (strength / T) S L)^-1 ybar, with S = diag(variance_t / count_t).

    Args:
        values: one number per row, or a matrix or table, whose columns are averaged independently.
        task: each row's task label.
        similarity: the matrix A with Laplacian L, as a labeled DataFrame, a dense or sparse matrix, or an edge list.
            "constant" is 1 / var(ybar) between all tasks, and "minimax" is 2 / (max ybar - min ybar)^2.
        strength: the weight of the penalty, or "cv" to select it by cross-validation. Zero gives the sample means.
        weighted: if False, minimize sum_ti (y_ti - m_t)^2 + strength sum_rs A_rs (m_r - m_s)^2 instead.
            A named similarity then uses the pooled variance for every task.
        tasks: the labels of all tasks, including those without rows.
        seed: the random seed of the folds for "cv".

    Returns:
        A Series by task, or a DataFrame if `values` has columns. `attrs["strength"]` is the strength used.
    """
    problem = _MeansProblem.from_arguments(
        values, task, similarity, strength=strength, weighted=weighted, tasks=tasks, seed=seed
    )
    estimates = problem.estimator.estimate_means(problem.summaries, problem.strength)
    return _label_estimates(estimates, problem.observations, problem.labels, problem.strength)


def means_from_summaries(
    means: Any,
    variances: Any,
    counts: Any,
    task: Any = None,
    similarity: Any = "constant",
    *,
    strength: float = 1.0,
    weighted: bool = True,
    tasks: Any = None,
) -> pd.Series | pd.DataFrame:
    """Return the estimates of `averaging.means` from the tasks' sample `means`, sample `variances` and row `counts`.

    Without the labels `task`, pandas objects are aligned by their index, and arrays are labeled 0, 1, ... A scalar
    variance or count is broadcast. For estimates with standard errors, give their squares and counts of 1.
    `similarity`, `strength`, `weighted` and `tasks` are as in `averaging.means`, except that "cv" is not available.
    """
    similarity = parse_similarity(similarity, *_SIMILARITY_NAMES)
    strength = require_nonnegative(strength, "strength")
    summaries, sample_means, labels = parse_summaries(means, variances, counts, task, similarity, tasks)
    estimator = _MeansEstimator(similarity, LaplacianPenalty.from_similarity(similarity, labels), weighted)
    return _label_estimates(estimator.estimate_means(summaries, strength), sample_means, labels, strength)


def model(
    values: Any,
    task: Any,
    similarity: Any = "constant",
    *,
    strength: float | str = 1.0,
    weighted: bool = True,
    tasks: Any = None,
    seed: int = 0,
) -> tuple[Model, TaskData]:
    """Return the model and data for which the posterior mean of `tz.fit(model, data)` is the estimate of `means`:

        y_ti ~ N(m_t, variance_t),    m ~ Graph(A, strength / T), with a diffuse prior on the level.

    `values`, `task`, `similarity`, `strength`, `weighted`, `tasks` and `seed` are as in `means`, except that `values`
    must be one column and no similarity may be negative. The variances, the similarity and the strength are treated
    as known. With `weighted=False` every task has the pooled variance.
    """
    problem = _MeansProblem.from_arguments(
        values, task, similarity, strength=strength, weighted=weighted, tasks=tasks, seed=seed
    )
    observations = problem.observations
    labels = problem.labels
    if len(observations.columns) > 1:
        raise DataError(
            f"A model has one target, but the values have {format_list(observations.columns)}. Give one column."
        )
    variance = problem.estimator.compute_row_variances(problem.summaries)[:, 0]
    magnitude = np.abs(observations.values).max() + np.sqrt(variance.max())
    prior = _build_graph_prior(problem, variance, level_scale=_LEVEL_SCALE_RATIO * magnitude)
    task_name = str(labels.name or "task")
    target_name = str(observations.columns[0])
    if task_name == target_name:
        raise DataError(f"The values and the tasks are both named {target_name!r}. Rename one.")
    columns = {task_name: labels[problem.task_index], target_name: observations.values[:, 0]}
    return (
        Model(prior, Gaussian(pd.Series(np.sqrt(variance), labels)), standardize=False),
        TaskData.from_frame(pd.DataFrame(columns, observations.index), task=task_name, target=target_name),
    )


@dataclass(frozen=True)
class _MeansEstimator:
    similarity: Similarity | str
    penalty: LaplacianPenalty
    weighted: bool

    def __post_init__(self) -> None:
        if not isinstance(self.weighted, bool | np.bool_):
            raise DataError(f"weighted must be True or False, not {self.weighted!r}.")

    def estimate_means(self, summaries: TaskSummaries, strength: float) -> np.ndarray:
        """Return the estimates [task, column] from `summaries`, with the penalty weight `strength`."""
        center = np.nanmean(summaries.mean, axis=0)
        precisions, penalty_factors = self.compute_objective_weights(summaries)
        blocks = np.hsplit(summaries.mean - center, len(penalty_factors))
        estimates = [
            self.penalty.shrink_values(precision, block, strength * factor)
            for block, precision, factor in zip(blocks, precisions, penalty_factors, strict=True)
        ]
        return center + np.hstack(estimates)

    def compute_row_variances(self, summaries: TaskSummaries) -> np.ndarray:
        """Return the variance assumed for each task's rows, as [task, column].

        It is the sample variance in `summaries` if that is positive and `weighted` is true, and else the pooled one.
        """
        pooled = summaries.compute_pooled_variance()
        if not pooled.all():
            between = summaries.compute_between_variance()
            reference = np.where(between > 0, between, 1.0)
            negligible = np.finfo(float).eps * reference
            pooled = np.where(pooled > 0, pooled, negligible)
        return np.where((summaries.variance > 0) & self.weighted, summaries.variance, pooled)

    def compute_objective_weights(self, summaries: TaskSummaries) -> tuple[np.ndarray, np.ndarray]:
        """Return the precisions [column, task] of the means in `summaries`, and the factors [column] on the penalty.

        The column axis has length one if all columns share the weights.
        """
        count = summaries.count
        is_named = isinstance(self.similarity, str)
        if not (self.weighted or is_named):
            return count[None], np.ones(1)
        precision = (count[:, None] / self.compute_row_variances(summaries)).T
        if not is_named:
            return precision, np.full(len(precision), 1 / (2 * len(count)))
        if self.similarity == "minimax":
            dispersion = (np.nanmax(summaries.mean, axis=0) - np.nanmin(summaries.mean, axis=0)) ** 2 / 2
        else:
            dispersion = summaries.compute_between_variance()
        # If all means are equal, every similarity gives the same estimate.
        return precision, 1 / np.where(dispersion > 0, dispersion, 1.0)

    def compute_strength_scale(self, summaries: TaskSummaries) -> float:
        """Return the strength at which the penalty has the same weight as the median task's rows in `summaries`."""
        precision, penalty_factors = self.compute_objective_weights(summaries)
        has_rows = summaries.count > 0
        observed_precision = precision[:, has_rows]
        ratios = observed_precision / penalty_factors[:, None]
        return float(np.median(ratios)) / self.penalty.mean_degree


@dataclass(frozen=True, eq=False)
class _MeansProblem:
    """The validated arguments of `means`, with a numeric `strength`."""

    observations: LabeledArray
    task_index: np.ndarray
    labels: pd.Index
    summaries: TaskSummaries
    estimator: _MeansEstimator
    strength: float

    @classmethod
    def from_arguments(
        cls, values: Any, task: Any, similarity: Any, *, strength: float | str, weighted: bool, tasks: Any, seed: int
    ) -> Self:
        similarity = parse_similarity(similarity, *_SIMILARITY_NAMES)
        selected_strength = parse_penalty(strength, "strength")
        observations = LabeledArray.from_value(values, "values")
        task_index, labels = parse_tasks(task, observations.index, similarity, tasks)
        estimator = _MeansEstimator(similarity, LaplacianPenalty.from_similarity(similarity, labels), weighted)
        summaries = TaskSummaries.from_rows(observations.values, task_index, len(labels))
        if selected_strength is None:
            folds = split_folds(observations.values, task_index, seed)
            if isinstance(similarity, str) and summaries.count.max() == 1:
                raise DataError("With one row per task, cross-validation cannot select strength. Give it as a number.")
            fold_losses = [_build_fold_loss(estimator, observations.values, task_index, rows) for rows in folds]
            selected_strength = select_penalty(fold_losses, estimator.compute_strength_scale(summaries))
        return cls(observations, task_index, labels, summaries, estimator, selected_strength)


def _build_fold_loss(
    estimator: _MeansEstimator, values: np.ndarray, task_index: np.ndarray, test_rows: np.ndarray
) -> Loss:
    mask = make_training_mask(test_rows, len(values))
    _, scale = compute_center_and_scale(values)
    summaries = TaskSummaries.from_rows(values[mask], task_index[mask], len(estimator.penalty.component))
    test_tasks = task_index[test_rows]
    test_values = values[test_rows]

    def compute_loss(strength: float) -> float:
        estimates = estimator.estimate_means(summaries, strength)
        predictions = estimates[test_tasks]
        residuals = (predictions - test_values) / scale
        return np.square(residuals).sum()

    return compute_loss


def _label_estimates(
    estimates: np.ndarray, template: LabeledArray, labels: pd.Index, strength: float
) -> pd.Series | pd.DataFrame:
    result = template.attach_labels(estimates, labels)
    result.attrs["strength"] = strength
    return result


def _build_graph_prior(problem: _MeansProblem, variance: np.ndarray, level_scale: float) -> Graph:
    """Return the prior under which the objective is proportional to -2 log posterior, for rows with `variance`."""
    estimator = problem.estimator
    task_count = len(problem.labels)
    if problem.strength == 0:
        empty_graph = Similarity(problem.labels, sparse.csr_array((task_count, task_count)))
        return Graph(empty_graph, 1.0, level_scale=level_scale)
    if estimator.penalty.negative_edge:
        raise DataError(f"The {estimator.penalty.negative_edge} gives no prior. Use similarities of at least 0.")
    if isinstance(estimator.similarity, Similarity):
        matrix = estimator.similarity.get_matrix(problem.labels)
    elif task_count <= MAX_DENSE_TASKS:
        matrix = sparse.csr_array((1 - np.eye(task_count)) / (2 * task_count))
    else:
        raise DataError(
            f"The similarity {estimator.similarity!r} connects all pairs of {task_count:,} tasks, and a model allows "
            f"{MAX_DENSE_TASKS:,}. Give a sparse similarity, or use tz.priors.SharedMean(), which learns the same "
            "shrinkage."
        )
    precision, penalty_factors = estimator.compute_objective_weights(problem.summaries)
    # The unweighted objective omits the variance, so it is this multiple of -2 log posterior.
    objective_scale = precision.sum() / (problem.summaries.count / variance).sum()
    strength = 2 * problem.strength * penalty_factors[0] / objective_scale
    return Graph(Similarity(problem.labels, matrix), strength, level_scale=level_scale)
