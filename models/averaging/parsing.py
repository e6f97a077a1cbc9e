"""Parsing and validation of the estimators' arguments: arrays, tables, task labels and penalty weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from taskzoo.datasets import DataError
from taskzoo.datasets.encoding import Encoding
from taskzoo.datasets.errors import FILL_IN, format_list
from taskzoo.datasets.frames import get_column, split_columns, to_series, to_table
from taskzoo.datasets.values import factorize, find_indices, require_complete
from taskzoo.models.similarity import Similarity


def _is_table(values: Any) -> bool:
    return isinstance(values, Mapping) or hasattr(values, "columns")


@dataclass(frozen=True, eq=False)
class LabeledArray:
    """A float64 array `values` [row, column], with the `columns` and `index` of the argument that it came from.

    Attributes:
        has_column_names: whether the user supplied `columns`. Otherwise they are generated.
        is_vector: whether the argument was one-dimensional.
    """

    values: np.ndarray
    columns: pd.Index
    index: pd.Index
    has_column_names: bool
    is_vector: bool

    @classmethod
    def from_value(cls, values: Any, name: str, *, allow_missing: bool = False) -> Self:
        """Return the parsed vector, matrix or table `values`. NaN raises `DataError` unless `allow_missing` is true.

        `name` identifies the argument in error messages, and names columns that have no name.
        """
        _reject_column_name(values, name)
        series = [to_series(column, label).rename(label) for label, column in split_columns(values, name)]
        if not series or len(series[0]) == 0:
            raise DataError(f"{name!r} is empty. Give it at least one row and one column.")
        is_table = _is_table(values)
        is_vector = not is_table and len(series) == 1 and np.ndim(values[:1] if type(values) is list else values) == 1
        series_name = getattr(values, "name", None)
        vector_name = series_name if isinstance(series_name, str) and series_name else name
        columns = pd.Index([vector_name] if is_vector else [column.name for column in series])
        if not columns.is_unique:
            raise DataError(f"{name!r} repeats the columns {format_list(columns[columns.duplicated()])}. Rename them.")
        index = values.index if isinstance(values, pd.Series | pd.DataFrame) else series[0].index
        array = np.empty((len(series), len(index)))
        for column_index, column in enumerate(series):
            column = column.set_axis(index).rename(columns[column_index])
            if not allow_missing:
                require_complete(column, FILL_IN)
            array[column_index] = Encoding(column.name, "number").read(column)
        return cls(array.T, columns, index, has_column_names=is_table, is_vector=is_vector)

    def parse_like(self, values: Any, name: str, *, allow_missing: bool = False) -> Self:
        """Return `from_value(values, name, allow_missing=allow_missing)`, restricted to this array's columns.

        Columns are matched by name if both sides have names, and by position otherwise.
        """
        if self.has_column_names and _is_table(values):
            table = to_table(values)
            values = pd.concat([get_column(table, column) for column in self.columns], axis=1)
        parsed = self.from_value(values, name, allow_missing=allow_missing)
        if len(parsed.columns) != len(self.columns):
            raise DataError(
                f"{name!r} has {len(parsed.columns)} columns where {len(self.columns)} are expected "
                f"({format_list(self.columns)}). Give it as [row, column]."
            )
        return parsed

    def attach_labels(self, values: np.ndarray, index: pd.Index) -> pd.Series | pd.DataFrame:
        """Return `values` labeled by `index` and this array's columns: a Series if `is_vector`, else a DataFrame."""
        if self.is_vector:
            return pd.Series(values[:, 0], index, name=self.columns[0])
        return pd.DataFrame(values, index, self.columns)


def require_row_count(name: str, actual: int, expected: int) -> None:
    """Raise `DataError` about the argument `name` unless its row count `actual` equals `expected`."""
    if actual != expected:
        raise DataError(f"{name!r} has {actual:,} rows where {expected:,} are expected. Give one for each row.")


def parse_tasks(
    task: Any, row_labels: pd.Index, similarity: Similarity | str, tasks: Any
) -> tuple[np.ndarray, pd.Index]:
    """Return each row's task index, and the sorted task labels. `task` has one label for each of `row_labels`.

    Tasks without rows come from `tasks` or, if that is None, from the labels of a `similarity` matrix.
    """
    codes, observed_labels = factorize(_parse_labels(task, "task", row_labels))
    if tasks is not None:
        if isinstance(tasks, str) or not isinstance(tasks, Iterable):
            raise DataError(f"tasks must list every task's label, not be {tasks!r}.")
        _, labels = factorize(_parse_labels(list(tasks), "tasks", None))
    elif isinstance(similarity, Similarity) and similarity.labels is not None and not similarity.from_edges:
        labels = similarity.labels
    else:
        return codes, observed_labels
    indices = find_indices(pd.Series(observed_labels), labels)
    if (indices < 0).any():
        source = "The similarity" if tasks is None else "tasks="
        raise DataError(
            f"{source} lacks the tasks {format_list(observed_labels[indices < 0])}, which have rows. "
            f"It has {format_list(labels)}. Add them, or check the labels' type."
        )
    return indices[codes], labels.rename(observed_labels.name)


def _parse_labels(values: Any, name: str, row_labels: pd.Index | None) -> pd.Series:
    _reject_column_name(values, name)
    column = to_series(values, name).rename(getattr(values, "name", None) or name)
    if row_labels is not None:
        require_row_count(name, len(column), len(row_labels))
        column.index = row_labels
    require_complete(column, FILL_IN)
    return column


def _reject_column_name(values: Any, name: str) -> None:
    """Most of the package takes a table and column names, so a string for `values` is the most likely mistake."""
    if isinstance(values, str):
        raise DataError(f"{name!r} is the name {values!r}. Give the column itself, as in frame[{values!r}].")


def key_by_task_index(
    mapping: Mapping[Any, Any], name: str, labels: pd.Index, is_required: np.ndarray
) -> dict[int, Any]:
    """Return the argument `mapping`, called `name` in errors, with each key replaced by its index in `labels`.

    Every task for which `is_required` is true must be a key.
    """
    keys = pd.Series(list(mapping), dtype=object)
    indices = find_indices(keys, labels)
    if (indices < 0).any():
        raise DataError(
            f"{name} names {format_list(keys[indices < 0])}, which are not among the tasks {format_list(labels)}."
        )
    is_missing = is_required & (np.bincount(indices, minlength=len(labels)) == 0)
    if is_missing.any():
        raise DataError(f"{name} lacks the tasks {format_list(labels[is_missing])}. Give it an entry for each.")
    return dict(zip(indices.tolist(), mapping.values(), strict=True))


def require_nonnegative(value: Any, name: str, alternative: str = "") -> float:
    """Return `value` as a float, or raise `DataError` about the parameter `name` unless it is finite and >= 0.

    `alternative` is added to the error message to describe other valid values.
    """
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < np.inf:
        raise DataError(f"{name} must be a finite number of at least 0{alternative}, not {value!r}.")
    return float(value)


def parse_penalty(value: Any, name: str) -> float | None:
    """Return `value` of the parameter `name` as a non-negative penalty weight, or None if it is "cv"."""
    return None if isinstance(value, str) and value == "cv" else require_nonnegative(value, name, ' or "cv"')


def argsort_rows(*arrays: np.ndarray) -> np.ndarray:
    """Return the indices that sort the rows of the column-stacked `arrays` lexicographically."""
    return np.lexsort(np.column_stack(arrays).T[::-1])
