"""Each task's row count, sample mean and sample variance."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from taskzoo.datasets import DataError
from taskzoo.datasets.errors import format_list, format_value
from taskzoo.datasets.values import find_indices
from taskzoo.models.averaging.parsing import LabeledArray, parse_tasks, require_row_count
from taskzoo.models.similarity import Similarity


@dataclass(frozen=True, eq=False)
class TaskSummaries:
    """`count` is [task]. `mean` and `variance` are [task, column], and NaN where a task has too few rows."""

    count: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def from_rows(cls, values: np.ndarray, task_index: np.ndarray, task_count: int) -> Self:
        """Return the summaries of `values` [row, column], grouped by `task_index` into `task_count` tasks."""
        count = np.bincount(task_index, minlength=task_count).astype(float)
        mean_divisor = np.where(count > 0, count, np.nan)
        variance_divisor = np.where(count > 1, count - 1, np.nan)
        means, variances = np.zeros((2, values.shape[1], task_count))
        for column, mean, variance in zip(values.T, means, variances, strict=True):
            # Shifting by one of the task's values avoids cancellation, and gives equal values a variance of exactly 0.
            mean[task_index] = column
            deviations = column - mean[task_index]
            sums = np.bincount(task_index, deviations, task_count)
            sums_of_squares = np.bincount(task_index, deviations * deviations, task_count)
            mean_deviation = sums / mean_divisor
            mean += mean_deviation
            centered_squares = sums_of_squares - sums * mean_deviation
            variance += np.maximum(centered_squares, 0) / variance_divisor
        return cls(count, means.T, variances.T)

    def compute_pooled_variance(self) -> np.ndarray:
        """Return the within-task variance [column].

        If no task has a sample variance, return the variance of the sample means, which is an upper bound.
        """
        has_variance = np.isfinite(self.variance) & (self.count > 0)[:, None]
        degrees_of_freedom = np.maximum(self.count - 1, 1)
        weights = has_variance * degrees_of_freedom[:, None]
        total_weight = weights.sum(0)
        variances = np.where(has_variance, self.variance, 0)
        pooled = (weights * variances).sum(0) / np.maximum(total_weight, 1)
        return pooled if total_weight.all() else np.where(total_weight > 0, pooled, self.compute_between_variance())

    def compute_between_variance(self) -> np.ndarray:
        """Return the variance of the sample means [column]."""
        means = self.mean[self.count > 0]
        return (means - means[0]).var(0, ddof=int(len(means) > 1))


def parse_summaries(
    means: Any, variances: Any, counts: Any, task: Any, similarity: Similarity | str, tasks: Any
) -> tuple[TaskSummaries, LabeledArray, pd.Index]:
    """Return the summaries in sorted task order, the parsed `means`, and the sorted task labels.

    `means`, `variances`, `counts`, `task`, `similarity` and `tasks` are the arguments of `means_from_summaries`.
    """
    mean = LabeledArray.from_value(means, "mean", allow_missing=True)
    aligns_by_label = task is None and isinstance(means, pd.Series | pd.DataFrame)
    task_index, labels = parse_tasks(mean.index if task is None else task, mean.index, similarity, tasks)
    is_repeated = np.bincount(task_index) > 1
    if is_repeated.any():
        label = format_value(labels[np.argmax(is_repeated)])
        raise DataError(f"Task {label} has several means. Give one summary per task.")

    def align_with_means(values: Any, name: str, template: LabeledArray | None) -> np.ndarray:
        if np.ndim(values) == 0 and not isinstance(values, dict):
            values = [values] * len(task_index)
            template = None
        parse_array = template.parse_like if template else LabeledArray.from_value
        parsed = parse_array(values, name, allow_missing=True)
        require_row_count(name, len(parsed.index), len(task_index))
        if not (aligns_by_label and isinstance(values, pd.Series | pd.DataFrame)):
            return parsed.values
        order = find_indices(pd.Series(mean.index), parsed.index)
        if (order < 0).any():
            raise DataError(f"{name!r} lacks the tasks {format_list(mean.index[order < 0])}. Index it like the means.")
        return parsed.values[order]

    def require_valid(is_valid: np.ndarray, values: np.ndarray, statistic: str, suggestion: str) -> None:
        if not is_valid.all():
            row, column = np.argwhere(~is_valid)[0]
            label = format_value(labels[task_index[row]])
            raise DataError(f"Task {label} has the {statistic} {values[row, column]:g}. {suggestion}")

    count = align_with_means(counts, "counts", None)
    variance = align_with_means(variances, "variances", mean)
    if count.shape[1] > 1:
        raise DataError(f"'counts' has {count.shape[1]} columns. Give one count per task.")
    require_valid(np.isfinite(count) & (count >= 0), count, "count", "Give its number of rows.")
    if not count.any():
        raise DataError("Every count is 0. At least one task needs a positive count.")
    require_valid(np.isfinite(mean.values) | (count == 0), mean.values, "mean", "Fill it in, or set its count to 0.")
    is_valid = (np.isfinite(variance) & (variance >= 0)) | (np.isnan(variance) & (count <= 1))
    require_valid(is_valid, variance, "variance", "Give the variance of its rows. It may be NaN only if count <= 1.")
    shape = (len(labels), len(mean.columns))
    summaries = TaskSummaries(count=np.zeros(len(labels)), mean=np.full(shape, np.nan), variance=np.full(shape, np.nan))
    has_rows = count > 0
    is_variance_undefined = (count <= 1) & (variance == 0)
    summaries.count[task_index] = count[:, 0]
    summaries.mean[task_index] = np.where(has_rows, mean.values, np.nan)
    summaries.variance[task_index] = np.where(is_variance_undefined, np.nan, variance)
    return summaries, mean, labels
