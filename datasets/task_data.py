"""Rows grouped into tasks, validated and encoded as the arrays that every model takes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from taskzoo.datasets.display import format_html
from taskzoo.datasets.encoding import Encoding, find_classes
from taskzoo.datasets.errors import FILL_IN, FILL_IN_OR_DROP, DataError, format_list, format_row, format_value
from taskzoo.datasets.frames import build_table, get_column, split_columns, to_series, to_table
from taskzoo.datasets.schema import (
    INTERCEPT,
    Schema,
    build_row_matrix,
    build_task_matrix,
    check_roles,
    find_first_rows,
    get_encoded_names,
    normalize_roles,
    to_names,
)
from taskzoo.datasets.values import drop_incomplete_rows, factorize, find_indices, require_complete


@dataclass(frozen=True, eq=False, repr=False)
class TaskData:
    """An immutable table of rows in tasks. Build it with `from_frame` or `from_arrays`.

    Rows keep their original order, and values their original units.

    Attributes:
        x: [row, input], named by `inputs`. The first column is all ones.
        shared_x: [row, shared input], named by `shared`.
        features: [task, task feature], named by `task_features`. It has no column of ones.
        y: [row]. Numbers are as given; booleans and named classes are 0 and 1.
        task_index: [row], each row's index in `tasks`.
        tasks: the sorted task labels.
        classes: the negative and the positive class of a binary target, else None.
        n_dropped: the number of rows that `drop_missing` removed.
    """

    x: np.ndarray
    shared_x: np.ndarray
    features: np.ndarray
    y: np.ndarray
    task_index: np.ndarray
    tasks: pd.Index
    classes: tuple[Any, Any] | None
    n_dropped: int
    _schema: Schema
    _table: pd.DataFrame

    def __post_init__(self) -> None:
        for array in (self.x, self.shared_x, self.features, self.y, self.task_index):
            array.flags.writeable = False

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies and pickles go through the constructor, so that their arrays are read-only too.
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        *,
        task: str,
        target: str,
        inputs: str | Iterable[str] = (),
        shared: str | Iterable[str] = (),
        task_features: str | Iterable[str] = (),
        drop_missing: bool = False,
    ) -> Self:
        """Return the validated and encoded rows of `frame`.

        Args:
            frame: a pandas, polars or pyarrow table with one row per observation.
            task: the column that labels each row's task.
            target: the column to predict.
            inputs: columns with one coefficient per task. An intercept is added first.
            shared: columns with one coefficient for all tasks.
            task_features: columns that describe the task itself, constant within each task.
            drop_missing: whether to drop rows with a missing or infinite value in any of these columns.
        """
        table = to_table(frame)
        roles = normalize_roles(task, target, inputs, shared, task_features)
        names = check_roles(**roles)
        row_count = len(table)
        if row_count == 0:
            raise DataError("The table is empty. Give it at least one row.")
        columns = [get_column(table, name) for name in names]
        if drop_missing:
            table = drop_incomplete_rows(table, columns)
        else:
            for column in columns:
                require_complete(column, FILL_IN_OR_DROP)
        task_index, tasks = factorize(table[roles["task"]])
        schema = Schema.from_table(table, len(tasks), **roles)
        data = cls._from_schema(table, schema, task_index, tasks, target=True, features=True)
        return replace(data, classes=find_classes(schema.target, data.y), n_dropped=row_count - len(table))

    @classmethod
    def from_arrays(
        cls,
        X: Any,
        y: Any,
        task: Any,
        *,
        inputs: str | Sequence[str] | None = None,
        shared: Any = None,
        task_features: Any = None,
        columns: Mapping[str, Any] | None = None,
    ) -> Self:
        """Return the validated and encoded rows of arrays. The task column is named "task", and the target "y".

        Args:
            X: [row, input] without a column of ones, a vector, or None for an intercept alone.
            y: [row], the target.
            task: [row], each row's task label.
            inputs: names for the columns of `X`, by default x0, x1, ...
            shared: shared inputs, named shared0, shared1, ..., or a dict of named vectors.
            task_features: likewise, named feature0, feature1, ..., and repeated on each of a task's rows.
            columns: further named vectors for `column`, such as numbers of trials.
        """
        roles = {
            "inputs": split_columns(X, "x", to_names(inputs, default=None)),
            "shared": split_columns(shared, "shared"),
            "task_features": split_columns(task_features, "feature"),
        }
        arrays = {"task": task, "y": y}
        for pairs in (*roles.values(), (columns or {}).items()):
            for name, values in pairs:
                if name in arrays:
                    raise DataError(f"Two arrays are named {name!r}. Rename one; 'task' and 'y' are reserved.")
                arrays[name] = values
        names: dict[str, Any] = {role: [name for name, _ in pairs] for role, pairs in roles.items()}
        return cls.from_frame(build_table(arrays), task="task", target="y", **names)

    @classmethod
    def _from_schema(
        cls,
        table: pd.DataFrame,
        schema: Schema,
        task_index: np.ndarray,
        tasks: pd.Index,
        *,
        target: bool,
        features: bool,
    ) -> Self:
        missing_features = np.full((len(tasks), len(get_encoded_names(schema.task_features))), np.nan)
        return cls(
            x=build_row_matrix(table, schema.inputs, intercept=True),
            shared_x=build_row_matrix(table, schema.shared),
            features=build_task_matrix(table, schema.task_features, task_index, tasks)
            if features
            else missing_features,
            y=build_row_matrix(table, [schema.target])[:, 0] if target else np.full(len(table), np.nan),
            task_index=task_index,
            tasks=tasks,
            classes=None,
            n_dropped=0,
            _schema=schema,
            _table=table,
        )

    @property
    def task(self) -> str:
        return self._schema.task

    @property
    def target(self) -> str:
        return self._schema.target.column

    @property
    def variable(self) -> str:
        """The target's name, with a trailing underscore if xarray or netCDF reserves that name."""
        return self.target + "_" * (self.target in ("chain", "draw", "sample", "row", "task", "", "."))

    @property
    def inputs(self) -> tuple[str, ...]:
        return (INTERCEPT, *get_encoded_names(self._schema.inputs))

    @property
    def shared(self) -> tuple[str, ...]:
        return get_encoded_names(self._schema.shared)

    @property
    def task_features(self) -> tuple[str, ...]:
        return get_encoded_names(self._schema.task_features)

    @property
    def source_columns(self) -> tuple[tuple[str, ...], ...]:
        """The source columns of the inputs, of the shared inputs and of the task features."""
        roles = (self._schema.inputs, self._schema.shared, self._schema.task_features)
        return tuple(tuple(encoding.column for encoding in role) for role in roles)

    @property
    def encodings(self) -> Schema:
        """The role and encoding of each source column."""
        return self._schema

    @property
    def levels(self) -> dict[str, tuple[Any, ...]]:
        """The levels of each categorical column in `source_columns`, with the reference level first."""
        encodings = self._schema.inputs + self._schema.shared + self._schema.task_features
        return {encoding.column: encoding.levels for encoding in encodings if encoding.levels}

    @property
    def row_labels(self) -> pd.Index:
        """The index of a pandas source table, or the row numbers of any other source."""
        return self._table.index.copy()

    @property
    def task_order(self) -> pd.Index | None:
        """The categories of the task column, if it is an ordered categorical."""
        dtype = self._table[self.task].dtype
        return dtype.categories if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered else None

    @property
    def n_rows(self) -> int:
        return len(self.y)

    @property
    def n_tasks(self) -> int:
        return len(self.tasks)

    def binary_y(self) -> np.ndarray:
        """Return the target as 1 for the positive class and 0 for the negative. An absent target stays NaN."""
        if self._schema.target.kind != "number" or np.isnan(self.y).all():
            return self.y.copy()
        classes = self.classes or pd.Series(self.y).value_counts().index[:2].tolist()
        is_other = ~np.isin(self.y, classes)
        if is_other.any():
            row = np.argmax(is_other)
            raise DataError(
                f"The target {self.target!r} has a third value, {format_value(self.y[row])} in "
                + format_row(self.row_labels[row])
                + f", besides {format_list(classes)}. Recode it as two classes, or use a likelihood for numbers."
            )
        if self.classes is None:
            raise DataError(f"The target {self.target!r} has no two known classes. Code it as 0 and 1.")
        return (self.y == self.classes[1]).astype(np.float64)

    def column(self, name: str) -> np.ndarray:
        """Return the numeric source column `name`, such as trials, exposure or known noise, as [row]."""
        column = get_column(self._table, name)
        require_complete(column, FILL_IN)
        return Encoding(name, "number").read(column)

    def by_task(self, name: str) -> pd.Series:
        """Return the source column `name`, which must be constant within tasks, as a Series indexed by task."""
        column = get_column(self._table, name)
        require_complete(column, FILL_IN)
        is_empty = np.bincount(self.task_index, minlength=self.n_tasks) == 0
        if is_empty.any():
            raise DataError(
                f"The task {format_list(self.tasks[is_empty])} has no rows, so column {name!r} has no value for it. "
                "Give the values as a mapping by task."
            )
        codes, _ = factorize(column)
        remedy = "Give each task one value."
        first_rows = find_first_rows(column, codes, self.task_index, self.tasks, role="Column", remedy=remedy)
        return column.iloc[first_rows].set_axis(self.tasks)

    def encode(self, frame: Any, *, target: bool = False, features: bool = False) -> Self:
        """Return the rows of `frame`, a table or a TaskData, encoded with this data's levels, names and classes.

        The result has the tasks that occur in `frame`. Its `y` is NaN unless `target` is true, and its `features`
        are NaN unless `features` is true.
        """
        table = frame._table if isinstance(frame, TaskData) else to_table(frame)
        for name in self._schema.get_required_columns(target=target, features=features):
            require_complete(get_column(table, name), FILL_IN)
        task_index, tasks = factorize(table[self.task])
        data = self._from_schema(table, self._schema, task_index, tasks, target=target, features=features)
        return replace(data, classes=self.classes)

    def locate(self, labels: Any) -> np.ndarray:
        """Return the index in `tasks` of each of `labels`, or -1. The label 7 matches 7.0 but not "7"."""
        return find_indices(to_series([labels] if np.ndim(labels) == 0 else labels, "labels"), self.tasks)

    def take(self, rows: Any) -> Self:
        """Return the subset `rows`, given as indices or a boolean mask. Every task is kept, even if it has no rows."""
        indices = np.asarray(rows)
        if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "biu"):
            raise DataError("rows must be a list of indices or a boolean mask.")
        try:
            indices = np.arange(self.n_rows)[indices if indices.size else []]
        except IndexError as error:
            raise DataError(f"rows must select from {self.n_rows:,} rows: {error}.") from None
        return replace(
            self,
            x=self.x[indices],
            shared_x=self.shared_x[indices],
            y=self.y[indices],
            task_index=self.task_index[indices],
            _table=self._table.take(indices),
        )

    def with_target(self, y: Any) -> Self:
        """Return a copy whose target has the numeric values `y` and the same name."""
        column = to_series(y, self.target).rename(self.target)
        if len(column) != self.n_rows:
            raise DataError(f"The target has {len(column):,} values for {self.n_rows:,} rows. Give one per row.")
        column.index = self._table.index
        require_complete(column, FILL_IN)
        encoding = Encoding(self.target, "number")
        values = encoding.read(column)
        table = self._table.copy(deep=False)
        table[self.target] = column.array.copy()
        schema = replace(self._schema, target=encoding)
        return replace(self, y=values, classes=find_classes(encoding, values), _schema=schema, _table=table)

    def trimmed(self, columns: Iterable[str] = (), *, rows: bool = True) -> Self:
        """Return a copy whose source table has only `columns` and those with a role, and no rows unless `rows`."""
        used = {*self._schema.get_required_columns(target=True, features=True), *columns}
        table = self._table[[name for name in self._table if name in used]].copy(deep=False)
        for name, column in table.select_dtypes("category").items():
            # The categories would otherwise retain the labels of rows that were filtered out.
            table[name] = (column if column.cat.ordered else column.cat.remove_unused_categories()).array
        data = replace(self, _table=table if rows else table.reset_index(drop=True))
        return data if rows else data.take([])

    def to_frame(self) -> pd.DataFrame:
        """Return a copy of the source table, with all its columns, for the rows of this data."""
        return self._table.copy()

    def __repr__(self) -> str:
        dropped = f", {self.n_dropped:,} dropped for missing values" if self.n_dropped else ""
        classes = f" ({format_value(self.classes[1])} against {format_value(self.classes[0])})" if self.classes else ""
        roles = {"inputs": self.inputs, "shared": self.shared, "task features": self.task_features}
        row_counts = np.bincount(self.task_index, minlength=max(self.n_tasks, 1))
        lines = [
            f"TaskData: {self.n_rows:,} rows in {self.n_tasks:,} tasks by {self.task!r}{dropped}",
            f"rows a task: {row_counts.min():,} to {row_counts.max():,}, median {np.median(row_counts):,.0f}",
            f"target: {self.target!r}{classes}",
            *(f"{role}: {format_list(names)}" for role, names in roles.items() if names),
        ]
        return "\n  ".join(lines)

    def _repr_html_(self) -> str:
        return format_html(repr(self))
