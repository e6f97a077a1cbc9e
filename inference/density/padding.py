"""Padding of problems to standard sizes, so that data sets of similar size share compiled programs.

The padding consists of tasks without rows. Under a separable prior they leave the posterior of all other variables
unchanged.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from taskzoo.inference.density.problem import Problem
from taskzoo.inference.density.row_blocks import RowBlocks


def round_up_size(size: int) -> int:
    """Return `size` rounded up to a multiple of 4 or, above 64, to one of eight equally spaced sizes per doubling."""
    step = max(4, 2 ** (size.bit_length() - 4))
    return int(-(-size // step) * step)


def get_padded_task_count(problem: Problem) -> int:
    """Return the number of tasks in `pad_problem(problem)`."""
    return round_up_size(problem.n_tasks) if problem.model.prior.separable else problem.n_tasks


def pad_problem(problem: Problem) -> Problem:
    """Return a problem of standard size with the posterior of `problem`. Pointwise scores need the original."""
    problem = _drop_unused_arrays(problem)
    if not problem.model.prior.separable:
        return problem
    task_count = get_padded_task_count(problem)
    extra_block_count = len(problem.rows.block_task) - problem.n_tasks
    block_count = _get_padded_block_count(task_count, extra_block_count)
    return select_tasks(problem, np.arange(problem.n_tasks), task_count, block_count)


def split_problem(problem: Problem, groups: list[np.ndarray]) -> Iterator[Problem]:
    """Return the restriction of `problem` to each sorted array of task indices in `groups`.

    All have the same shape, except those that need more than 1.5 times the median number of blocks.
    """
    problem = _drop_unused_arrays(problem)
    task_count = round_up_size(max(map(len, groups)))
    extra_block_counts = np.bincount(problem.rows.block_task) - 1
    block_counts = [_get_padded_block_count(task_count, int(extra_block_counts[group].sum())) for group in groups]
    outlier_threshold = 1.5 * np.median(block_counts)
    common_block_count = max(count for count in block_counts if count <= outlier_threshold)
    return (
        select_tasks(problem, group, task_count, max(block_count, common_block_count))
        for group, block_count in zip(groups, block_counts, strict=True)
    )


def _get_padded_block_count(task_count: int, extra_block_count: int) -> int:
    """Return the standard size for one block per task plus `extra_block_count` blocks."""
    return round_up_size(task_count + extra_block_count) if extra_block_count else task_count


def _drop_unused_arrays(problem: Problem) -> Problem:
    """Return `problem` without `flat_row_index`, and without rows if its Gram matrices are sufficient statistics."""
    if problem.has_sufficient_statistics:
        return drop_rows(problem)
    return replace(problem, rows=replace(problem.rows, flat_row_index=np.zeros(0, int)))


def drop_rows(problem: Problem) -> Problem:
    """Return `problem` with one block of size zero per task. The row counts and the Gram matrices remain."""

    def make_empty_blocks(array: Any) -> Any:
        return np.zeros((*array.shape[:-2], 0, problem.n_tasks), array.dtype)

    rows = replace(
        problem.rows,
        block_task=np.arange(problem.n_tasks),
        flat_row_index=np.zeros(0, int),
        **jax.tree.map(make_empty_blocks, problem.rows.row_arrays),
    )
    return replace(problem, rows=rows, expansion=jax.tree.map(make_empty_blocks, problem.expansion))


def select_tasks(problem: Problem, task_indices: np.ndarray, task_count: int, block_count: int) -> Problem:
    """Return `problem` for the sorted `task_indices`, padded to `task_count` tasks and `block_count` blocks."""
    rows = problem.rows
    block_indices = np.flatnonzero(np.isin(rows.block_task, task_indices))
    take_tasks = partial(_take_and_pad, indices=task_indices, size=task_count)
    take_blocks = partial(_take_and_pad, indices=block_indices, size=block_count)

    row_arrays = jax.tree.map(take_blocks, rows.row_arrays)
    row_arrays["row_parameter"] = take_blocks(rows.row_parameter, fill_value=1)
    selected_block_task = np.searchsorted(task_indices, rows.block_task[block_indices])
    # Every padding task gets one padding block, and the last task gets the remaining ones.
    padding_block_task = len(task_indices) + np.arange(block_count - len(block_indices))
    padding_block_task = np.minimum(padding_block_task, task_count - 1)
    selected_rows = RowBlocks(
        **row_arrays,
        block_task=np.r_[selected_block_task, padding_block_task],
        flat_row_index=rows.flat_row_index,
        row_counts=take_tasks(rows.row_counts),
        task_log_constant=take_tasks(rows.task_log_constant),
    )
    return replace(
        problem,
        tasks=replace(problem.tasks, features=take_tasks(problem.tasks.features.T).T),
        rows=selected_rows,
        expansion=jax.tree.map(take_blocks, problem.expansion),
        gram=jax.tree.map(take_tasks, problem.gram),
    )


def _take_and_pad(array: Any, indices: np.ndarray, size: int, fill_value: int = 0) -> Any:
    """Return `array[..., indices]`, with its last axis padded to `size` with `fill_value`."""
    padded = np.full((*array.shape[:-1], size), fill_value, array.dtype)
    padded[..., : len(indices)] = np.asarray(array)[..., indices]
    return padded
