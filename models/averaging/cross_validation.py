"""Selection of a penalty weight by k-fold cross-validation."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from taskzoo.datasets import DataError
from taskzoo.models.averaging.parsing import argsort_rows
from taskzoo.models.averaging.sparse_solver import IndefiniteError

FOLD_COUNT = 5

#: One fold's test loss, as a function of the penalty weight.
type Loss = Callable[[float], float]


def split_folds(values: np.ndarray, task_index: np.ndarray | None, seed: int) -> list[np.ndarray]:
    """Return each fold's test row indices in random order, stratified by `task_index`.

    Rows are sorted by `values` [row, column] before `seed` shuffles them, so the folds do not depend on row order.
    """
    row_count = len(values)
    if row_count < FOLD_COUNT:
        raise DataError(
            f"Cross-validation needs {FOLD_COUNT} rows, and there are {row_count}. Give each penalty as a number."
        )
    task_index = np.zeros(row_count, np.intp) if task_index is None else task_index
    rng = np.random.default_rng(seed)
    shuffled_rows = rng.permutation(argsort_rows(values, task_index))
    shuffled_tasks = task_index[shuffled_rows]
    # Tasks are ordered by their first occurrence in the shuffle, which does not depend on their labels.
    first_occurrence = np.full(task_index.max() + 1, row_count)
    np.minimum.at(first_occurrence, shuffled_tasks, np.arange(row_count))
    sort_keys = first_occurrence[shuffled_tasks]
    rows_by_task = shuffled_rows[sort_keys.argsort(kind="stable")]
    return [rng.permutation(rows_by_task[fold::FOLD_COUNT]) for fold in range(FOLD_COUNT)]


def make_training_mask(test_rows: np.ndarray, row_count: int) -> np.ndarray:
    """Return a mask of length `row_count` that is false at the indices `test_rows`."""
    return np.bincount(test_rows, minlength=row_count) == 0


def select_penalty(fold_losses: Sequence[Loss], scale: float) -> float:
    """Return the penalty weight that minimizes the sum of `fold_losses`.

    The search covers about 1e-4 to 1e6 times `scale`, with a resolution of a quarter of a decade.
    """

    @cache
    def compute_loss(exponent: float) -> float:
        try:
            return sum(fold_loss(scale * 10**exponent) for fold_loss in fold_losses)
        except IndefiniteError:
            return np.inf

    exponent: float = min(range(-2, 3), key=compute_loss)
    while -4 < exponent <= -2 and compute_loss(exponent - 1) <= compute_loss(exponent):
        exponent -= 1
    while 2 <= exponent < 6 and compute_loss(exponent + 1) < compute_loss(exponent):
        exponent += 1
    for step in (0.5, 0.25):
        exponent = min(exponent, exponent - step, exponent + step, key=compute_loss)
    return float(scale * 10**exponent)
