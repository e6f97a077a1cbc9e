"""Multi-task kernel density estimation: multi-task averaging of kernel values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from taskzoo.datasets import DataError
from taskzoo.datasets.errors import format_list, format_value
from taskzoo.models.averaging.cross_validation import Loss, make_training_mask, select_penalty, split_folds
from taskzoo.models.averaging.laplacian_penalty import LaplacianPenalty, parse_similarity
from taskzoo.models.averaging.parsing import (
    LabeledArray,
    key_by_task_index,
    parse_penalty,
    parse_tasks,
    require_row_count,
)
from taskzoo.models.averaging.summaries import TaskSummaries

#: The number of kernel values in a block, small enough to fit in the CPU cache, and the maximum of its rows.
_BLOCK_ELEMENTS = 2**18
_BLOCK_ROWS = 2**10
#: Bounds on the test rows of a fold, which keep the cost of cross-validation linear in the number of rows.
_MIN_TEST_ROWS = 100
_MAX_TEST_ROWS = 400
#: The degrees of freedom given to the pooled variance in a task's bandwidth.
_POOLED_DEGREES_OF_FREEDOM = 4


def density(
    points: Any,
    task: Any,
    at: Any = None,
    similarity: Any = "constant",
    *,
    at_by_task: Mapping[Any, Any] | None = None,
    strength: float | str = "cv",
    bandwidth: Any = None,
    log: bool = False,
    tasks: Any = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Return every task's density estimate with Gaussian kernels K_t. At each query point z it minimizes

        sum_ti (K_t(x_ti, z_t) - p_t)^2 + strength sum_rs A_rs (p_r - p_s)^2.

    Args:
        points: [row, dimension], or a vector.
        task: each row's task label.
        at: [query, dimension], the query points of all tasks. Each estimate then integrates to one.
        similarity: the non-negative matrix A, or "constant" for 1 / (2 T) between all tasks, under which `strength`
            is the number of rows that each task borrows.
        at_by_task: instead of `at`, a mapping from tasks to query points. The penalty couples points of equal index.
        strength: a number, or "cv" to maximize the held-out log density. Zero gives single-task estimates.
        bandwidth: the kernel's standard deviation: a number, one for each dimension, or a mapping from tasks to
            either. The default is Scott's rule, with each task's variance shrunk toward the pooled variance.
        log: whether to return log densities, which do not underflow in high dimensions.
        tasks: the labels of all tasks, including those without rows.
        seed: the random seed of the folds for "cv".

    Returns:
        [query, task]. `attrs["strength"]` is the strength used.
    """
    similarity = parse_similarity(similarity, "constant")
    selected_strength = parse_penalty(strength, "strength")
    sample = LabeledArray.from_value(points, "points")
    task_index, labels = parse_tasks(task, sample.index, similarity, tasks)
    penalty = LaplacianPenalty.from_similarity(similarity, labels)
    if penalty.negative_edge:
        raise DataError(f"The {penalty.negative_edge} could make a density negative. Use similarities of at least 0.")
    summaries = TaskSummaries.from_rows(sample.values, task_index, len(labels))
    has_rows = summaries.count > 0
    queries, query_labels = _parse_queries(at, at_by_task, sample, labels, has_rows)
    if bandwidth is None:
        bandwidths = _compute_scott_bandwidths(summaries, sample.columns)
    else:
        bandwidths = _parse_bandwidths(bandwidth, sample, labels, has_rows)
    kernels = _GaussianKernels(sample.values, task_index, bandwidths)
    log_peaks = kernels.compute_log_peaks()[has_rows]
    if not log and np.abs(log_peaks).max() > 600:
        raise DataError("Densities in these units and dimensions overflow or underflow float64. Pass log=True.")
    if selected_strength is None:
        if at_by_task is not None:
            raise DataError("Cross-validation is not defined with at_by_task=. Give strength as a number.")
        folds = split_folds(sample.values, task_index, seed)
        fold_losses = [_build_fold_loss(kernels, penalty, test_rows) for test_rows in folds]
        selected_strength = select_penalty(fold_losses, summaries.count[has_rows].mean() / penalty.mean_degree)
    log_densities = kernels.compute_log_densities(queries)
    block_size = max(1, 8 * _BLOCK_ELEMENTS // len(labels))
    for start in range(0, len(query_labels), block_size):
        block = log_densities[:, start : start + block_size]
        block[:] = _shrink_log_densities(block, summaries.count, penalty, selected_strength)
    estimates = log_densities if log else np.exp(log_densities, out=log_densities)
    result = pd.DataFrame(estimates.T, query_labels, labels, copy=False)
    result.attrs["strength"] = selected_strength
    return result


@dataclass(frozen=True, eq=False)
class _GaussianKernels:
    """A Gaussian kernel centered on each row of `points`, with standard deviations `bandwidths` [task, dimension]."""

    points: np.ndarray
    task_index: np.ndarray
    bandwidths: np.ndarray

    def count_rows(self) -> np.ndarray:
        """Return each task's number of rows."""
        return np.bincount(self.task_index, minlength=len(self.bandwidths)).astype(float)

    def compute_log_peaks(self) -> np.ndarray:
        """Return the log density of each task's kernel at its mode."""
        normalizers = self.bandwidths * np.sqrt(2 * np.pi)
        return -np.log(normalizers).sum(1)

    def compute_log_densities(self, queries: list[np.ndarray]) -> np.ndarray:
        """Return single-task log densities [task, query] at `queries`, one [query, dimension] array for each task."""
        boundaries = np.cumsum(self.count_rows()[:-1]).astype(int)
        rows_by_task = np.split(np.argsort(self.task_index, kind="stable"), boundaries)
        log_peaks = self.compute_log_peaks()
        log_densities = np.full((len(rows_by_task), max(map(len, queries))), -np.inf)
        for task, rows in enumerate(rows_by_task):
            if len(rows):
                log_sums = _compute_log_kernel_sums(self.points[rows], queries[task], self.bandwidths[task])
                log_densities[task] = log_sums + log_peaks[task] - np.log(len(rows))
        return log_densities


def _compute_log_kernel_sums(points: np.ndarray, queries: np.ndarray, bandwidth: np.ndarray) -> np.ndarray:
    """Return log sum_i exp(-|(x_i - z) / bandwidth|^2 / 2) over `points` x_i for each z in `queries`, in blocks."""
    center = points.mean(0)
    points = (points - center) / bandwidth
    # One matrix product gives z . x - |x|^2 / 2, and |z|^2 / 2 is the same for every row.
    points = np.column_stack([points, -0.5 * np.square(points).sum(1)])
    log_sums = np.full(len(queries), -np.inf)
    elements_per_query = max(min(len(points), _BLOCK_ROWS), len(center))
    block_size = max(_BLOCK_ELEMENTS // elements_per_query, 1)
    for query_start in range(0, len(queries), block_size):
        block = (queries[query_start : query_start + block_size] - center) / bandwidth
        augmented_block = np.column_stack([block, np.ones(len(block))])
        block_log_sums = log_sums[query_start : query_start + len(block)]
        for row_start in range(0, len(points), _BLOCK_ROWS):
            exponents = points[row_start : row_start + _BLOCK_ROWS] @ augmented_block.T
            max_exponent = exponents.max(0)
            exponents -= max_exponent
            # Terms below exp(-700) are negligible, and exp is slow where it underflows.
            np.maximum(exponents, -700, out=exponents)
            sums = np.exp(exponents, out=exponents).sum(0)
            np.logaddexp(block_log_sums, max_exponent + np.log(sums), out=block_log_sums)
        block_log_sums -= 0.5 * np.square(block).sum(1)
    return log_sums


def _shrink_log_densities(
    log_densities: np.ndarray, row_counts: np.ndarray, penalty: LaplacianPenalty, strength: float
) -> np.ndarray:
    """Return the log of the multi-task average of exp(log_densities), scaling each component by its maximum."""
    has_rows = row_counts > 0
    log_scale = log_densities.max(0)
    if penalty.matrix is not None:
        maxima = np.full((penalty.component.max() + 1, log_densities.shape[1]), -np.inf)
        np.maximum.at(maxima, penalty.component, log_densities)
        log_scale = np.where(np.isfinite(maxima), maxima, log_scale)[penalty.component]
    with np.errstate(divide="ignore"):
        scaled_estimates = penalty.shrink_values(row_counts, np.exp(log_densities - log_scale), strength)
        log_estimates = log_scale + np.log(np.maximum(scaled_estimates, 0))
    observed = log_densities[has_rows]
    if (is_unreachable := penalty.find_unreachable(has_rows)).any():
        log_estimates[is_unreachable] = np.logaddexp.reduce(observed) - np.log(has_rows.sum())
    # The weight of a task's single-task estimate is at least count / (count + strength Q_tt). This lower bound holds
    # even where that estimate is lost to rounding in the solve.
    penalty_diagonal = strength * (1.0 if penalty.matrix is None else penalty.matrix.diagonal()[has_rows])
    penalty_ratio = penalty_diagonal / row_counts[has_rows]
    lower_bound = observed - np.log1p(penalty_ratio)[:, None]
    log_estimates[has_rows] = np.maximum(log_estimates[has_rows], lower_bound)
    return log_estimates


def _build_fold_loss(kernels: _GaussianKernels, penalty: LaplacianPenalty, test_rows: np.ndarray) -> Loss:
    task_count = len(kernels.bandwidths)
    mask = make_training_mask(test_rows, len(kernels.points))
    test_rows = test_rows[: np.clip(2 * _BLOCK_ELEMENTS // task_count, _MIN_TEST_ROWS, _MAX_TEST_ROWS)]
    training_kernels = _GaussianKernels(kernels.points[mask], kernels.task_index[mask], kernels.bandwidths)
    log_densities = training_kernels.compute_log_densities([kernels.points[test_rows]] * task_count)
    row_counts = training_kernels.count_rows()
    test_tasks = kernels.task_index[test_rows]
    query_index = np.arange(len(test_rows))
    # Without this bound, one row whose density underflows would make the loss infinite for every strength.
    lower_bound = log_densities.max(0) - 700

    def compute_loss(strength: float) -> float:
        log_estimates = _shrink_log_densities(log_densities, row_counts, penalty, strength)
        scores = log_estimates[test_tasks, query_index]
        return -np.maximum(scores, lower_bound).sum()

    return compute_loss


def _compute_scott_bandwidths(summaries: TaskSummaries, columns: pd.Index) -> np.ndarray:
    """Return sd count^(-1 / (dimensions + 4)), with each task's log variance shrunk toward the pooled one."""
    pooled_variance = summaries.compute_pooled_variance()
    pooled_variance = np.where(pooled_variance > 0, pooled_variance, summaries.compute_between_variance())
    if not pooled_variance.all():
        raise DataError(
            f"Column {format_value(columns[np.argmin(pooled_variance)])} is constant, so its default bandwidth is 0. "
            "Remove it, or pass bandwidth=."
        )
    count = np.maximum(summaries.count, 1)[:, None]
    variance_ratio = np.where(summaries.variance > 0, summaries.variance / pooled_variance, 1.0)
    variance = pooled_variance * variance_ratio ** ((count - 1) / (count - 1 + _POOLED_DEGREES_OF_FREEDOM))
    return np.sqrt(variance) * count ** (-1 / (len(columns) + 4))


def _parse_queries(
    at: Any, at_by_task: Mapping[Any, Any] | None, sample: LabeledArray, labels: pd.Index, has_rows: np.ndarray
) -> tuple[list[np.ndarray], pd.Index]:
    """Return each task's query points, and the labels of the queries."""
    if (at is None) == (at_by_task is None) or not isinstance(at_by_task, Mapping | None):
        raise DataError("Give query points either as at=, or as at_by_task= with a mapping from tasks to points.")
    if at_by_task is None:
        if isinstance(at, Mapping) and any(np.ndim(values) > 1 for values in at.values()):
            raise DataError("at= is one table of points for all tasks. Give per-task points as at_by_task=.")
        shared_queries = sample.parse_like(at, "at")
        return [shared_queries.values] * len(labels), shared_queries.index
    queries = [np.empty(0)] * len(labels)
    query_count = 0
    for task, values in key_by_task_index(at_by_task, "at_by_task", labels, has_rows).items():
        name = f"at_by_task[{format_value(labels[task])}]"
        queries[task] = sample.parse_like(values, name).values
        query_count = query_count or len(queries[task])
        require_row_count(name, len(queries[task]), query_count)
    return queries, pd.RangeIndex(query_count)


def _parse_bandwidths(bandwidth: Any, sample: LabeledArray, labels: pd.Index, has_rows: np.ndarray) -> np.ndarray:
    def parse_bandwidth(value: Any) -> np.ndarray:
        if isinstance(value, pd.Series) and sample.has_column_names:
            value = value.rename(index=str).reindex(sample.columns)
        array = np.asarray(value)
        has_valid_type = array.dtype.kind in "iuf" and array.shape in ((), (len(sample.columns),))
        if not (has_valid_type and np.all(np.isfinite(array) & (array > 0))):
            raise DataError(
                f"A bandwidth must be a positive number, or one for each of {format_list(sample.columns)}, "
                f"not {value!r}."
            )
        return array

    bandwidths = np.ones((len(labels), len(sample.columns)))
    if isinstance(bandwidth, Mapping):
        for task, value in key_by_task_index(bandwidth, "bandwidth", labels, has_rows).items():
            bandwidths[task] = parse_bandwidth(value)
    else:
        bandwidths[:] = parse_bandwidth(bandwidth)
    return bandwidths
