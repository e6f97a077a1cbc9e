"""The roles of a table's columns, and the design matrices that follow from them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, overload

import numpy as np
import pandas as pd

from taskzoo.datasets.encoding import Encoding
from taskzoo.datasets.errors import DataError, format_row, format_value

INTERCEPT = "intercept"


@overload
def to_names(names: str | Iterable[str] | None) -> tuple[str, ...]: ...
@overload
def to_names(names: str | Iterable[str] | None, default: None) -> tuple[str, ...] | None: ...
def to_names(names: str | Iterable[str] | None, default: tuple[()] | None = ()) -> tuple[str, ...] | None:
    """Return `names`, which is one name or several, as a tuple of strings. Return `default` if it is None."""
    if names is None:
        return default
    if isinstance(names, str) or not isinstance(names, Iterable):
        return (str(names),)
    return tuple(str(name) for name in names)


def normalize_roles(task: Any, target: Any, inputs: Any, shared: Any, task_features: Any) -> dict[str, Any]:
    """Return the arguments by name: `task` and `target` as strings, and the others as tuples of strings."""
    for role, name in {"task": task, "target": target}.items():
        if np.ndim(name) != 0:
            raise DataError(f"{role}= takes the name of one column. For arrays, use TaskData.from_arrays.")
    return {
        "task": str(task),
        "target": str(target),
        "inputs": to_names(inputs),
        "shared": to_names(shared),
        "task_features": to_names(task_features),
    }


def check_roles(
    task: str, target: str, inputs: Sequence[str], shared: Sequence[str], task_features: Sequence[str]
) -> list[str]:
    """Return the columns in `task`, `target`, `inputs`, `shared` and `task_features`, which must be distinct."""
    predictors = {"inputs": inputs, "shared": shared, "task_features": task_features}
    role_by_column: dict[str, str] = {}
    for role, names in {"task": [task], "target": [target], **predictors}.items():
        for name in names:
            if name == INTERCEPT and role in predictors:
                raise DataError(
                    f"{INTERCEPT!r} in {role} is the name of the constant input, which is added automatically. "
                    "Omit or rename the column."
                )
            previous_role = role_by_column.get(name)
            if previous_role == role:
                raise DataError(f"Column {name!r} is repeated in {role}. List it once.")
            if previous_role == "target":
                raise DataError(f"The target {name!r} is also in {role}, where it predicts itself. Remove it.")
            if previous_role is not None:
                raise DataError(f"Column {name!r} has two roles, {previous_role} and {role}. Keep one.")
            role_by_column[name] = role
    return list(role_by_column)


def get_encoded_names(encodings: Iterable[Encoding]) -> tuple[str, ...]:
    """Return the names of the matrix columns that `encodings` produce, in order."""
    return tuple(name for encoding in encodings for name in encoding.names)


@dataclass(frozen=True)
class Schema:
    """The roles and encodings of a table's columns. It holds no rows."""

    task: str
    target: Encoding
    inputs: tuple[Encoding, ...]
    shared: tuple[Encoding, ...]
    task_features: tuple[Encoding, ...]

    def __post_init__(self) -> None:
        for name, count in Counter(get_encoded_names(self.inputs + self.shared + self.task_features)).items():
            if count > 1:
                raise DataError(f"Two columns are both encoded as {name!r}. Rename one.")

    @classmethod
    def from_table(
        cls,
        table: pd.DataFrame,
        task_count: int,
        *,
        task: str,
        target: str,
        inputs: Sequence[str],
        shared: Sequence[str],
        task_features: Sequence[str],
    ) -> Self:
        """Return the schema inferred from `table`, which has `task_count` tasks. The keywords name its columns."""
        return cls(
            task=task,
            target=Encoding.from_target(table[target]),
            inputs=tuple(Encoding.from_input(table[name], len(table), "rows") for name in inputs),
            shared=tuple(Encoding.from_input(table[name], len(table), "rows") for name in shared),
            task_features=tuple(Encoding.from_input(table[name], task_count, "tasks") for name in task_features),
        )

    def get_required_columns(self, *, target: bool, features: bool) -> list[str]:
        """Return the source columns that new rows need, with the target if `target` and task features if `features`."""
        encodings = self.inputs + self.shared + self.task_features * features + (self.target,) * target
        return [self.task, *(encoding.column for encoding in encodings)]


def build_row_matrix(table: pd.DataFrame, encodings: Iterable[Encoding], *, intercept: bool = False) -> np.ndarray:
    """Return `table` under `encodings` as [row, encoded name], with a leading column of ones if `intercept`."""
    blocks = [encoding.build_matrix(encoding.read(table[encoding.column])) for encoding in encodings]
    ones = np.ones((len(table), int(intercept)))
    return np.hstack([ones, *blocks])


def build_task_matrix(
    table: pd.DataFrame, encodings: Iterable[Encoding], task_index: np.ndarray, tasks: pd.Index
) -> np.ndarray:
    """Return `table` under `encodings` as [task, encoded name]. Every column must be constant within tasks.

    `task_index` is each row's index in `tasks`.
    """
    remedy = "Give each task one value, such as its mean, or list the column under inputs or shared."
    blocks = [np.ones((len(tasks), 0))]
    for encoding in encodings:
        column = table[encoding.column]
        values = encoding.read(column)
        first_rows = find_first_rows(column, values, task_index, tasks, role="Task feature", remedy=remedy)
        blocks.append(encoding.build_matrix(values[first_rows]))
    return np.hstack(blocks)


def find_first_rows(
    column: pd.Series, values: np.ndarray, task_index: np.ndarray, tasks: pd.Index, *, role: str, remedy: str
) -> np.ndarray:
    """Return the index of the first row of each of `tasks`, given each row's `task_index`.

    Raise `DataError` if `values`, the encoded `column`, vary within a task. Its message starts with `role` and ends
    with `remedy`.
    """
    first_rows = np.full(len(tasks), len(column))
    np.minimum.at(first_rows, task_index, np.arange(len(column)))
    differs = values != values[first_rows][task_index]
    if differs.any():
        row = int(differs.argmax())
        task = task_index[row]
        first, second = (
            f"{format_value(column.iloc[index])} in " + format_row(column.index[index])
            for index in (first_rows[task], row)
        )
        problem = f"{role} {column.name!r} varies within task {format_value(tasks[task])}: "
        raise DataError(problem + first + " but " + second + ". " + remedy)
    return first_rows
