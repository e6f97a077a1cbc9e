"""The time of each task, read from its label, a column, a mapping or an ordered list."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from taskzoo.datasets import DataError, TaskData
from taskzoo.datasets.errors import format_list, format_value
from taskzoo.datasets.messages import mention_parameter
from taskzoo.datasets.values import find_indices, get_column_kind, to_builtin, to_numbers

#: YYYYMM or YYYYMMDD, as an integer or a float.
_COMPACT_DATE_PATTERN = r"(19|20)\d\d(0[1-9]|1[0-2])([0-3]\d)?(\.0)?"
_TIME_PARAMETER = mention_parameter("time", "time=")


def to_time_spec(value: Any) -> Any:
    """Return `value`, an argument of `time=`, in hashable form: None, a column name, or (task, time) pairs."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, Mapping | pd.Series):
        value = value.items()
    if not isinstance(value, Iterable) or isinstance(value, set | frozenset):
        raise TypeError(f"time must be a column's name, a mapping by task or the tasks in order, not {value!r}.")
    items = list(value)
    if not all(isinstance(item, tuple) and len(item) == 2 for item in items):
        items = [(task, step) for step, task in enumerate(items)]
    return tuple((to_builtin(task), to_builtin(time)) for task, time in items)


def infer_time_type(time: Any, data: TaskData) -> str | tuple[Any, ...]:
    """Return the type of the times of `data`'s tasks: "number", "date", "duration", or a tuple of ordered labels.

    `time` is a result of `to_time_spec`. Tasks that are added later must have times of the same type.
    """
    source, values = _get_raw_times(time, data)
    order = data.task_order if time is None else None
    if get_column_kind(values) == "category" and values.cat.ordered:
        order = values.cat.categories
    if order is not None:
        # The declared order takes precedence over the numeric one, as for the months 11, 12, 1, 2.
        times = _parse_times(pd.Series(order))
        if times is None or (np.diff(to_numbers(times)) <= 0).any():
            return tuple(map(to_builtin, order))
    times = _parse_times(values)
    if times is None:
        raise DataError(
            f"{source}, such as {format_list(values, 3)}, are not all numbers or dates like 2024-01-31, so their order "
            "is unknown. Pass "
            + _TIME_PARAMETER
            + " as a numeric or date column, a mapping by task, or the tasks listed in order."
        )
    if not isinstance(time, tuple) and times.astype(str).str.fullmatch(_COMPACT_DATE_PATTERN).all():
        raise DataError(
            f"{source}, such as {format_list(values, 3)}, look like dates without dashes, whose numeric differences "
            "are not time intervals. Convert them to dates, or pass " + _TIME_PARAMETER + " as a mapping by task."
        )
    return get_column_kind(times)


def read_times(time: Any, data: TaskData, time_type: str | tuple[Any, ...]) -> np.ndarray:
    """Return the time of each of `data`'s tasks as a float. Dates and durations are in days.

    `time` is a result of `to_time_spec`, and `time_type` one of `infer_time_type`.
    """
    source, values = _get_raw_times(time, data)
    if isinstance(time_type, tuple):
        steps = find_indices(values, time_type)
        if (steps < 0).any():
            raise DataError(
                f"The time {format_list(values[steps < 0])} is not in the declared order, {format_list(time_type)}. "
                "Include the times to be forecast in the categories of the fitted data."
            )
        return steps.astype(float)
    parsed = _parse_times(values)
    if parsed is None or get_column_kind(parsed) != time_type:
        raise DataError(f"{source}, such as {format_list(values, 3)}, must be {time_type}s, as the fitted times are.")
    times = to_numbers(parsed)
    is_missing = ~np.isfinite(times)
    if is_missing.any():
        raise DataError(f"The time of task {format_list(data.tasks[is_missing])} is missing. Fill it in.")
    return times


def _get_raw_times(time: Any, data: TaskData) -> tuple[str, pd.Series]:
    """Return a description of the times' source for error messages, and each task's unparsed time."""
    if time is None:
        return "The tasks' labels", pd.Series(data.tasks)
    if isinstance(time, str):
        return f"The values of column {time!r}", data.by_task(time)
    labels = pd.Series([task for task, _ in time])
    if labels.duplicated().any():
        duplicates = format_list(labels[labels.duplicated()])
        raise DataError(_TIME_PARAMETER + f" lists the task {duplicates} twice. Keep one.")
    indices = find_indices(pd.Series(data.tasks), labels)
    if (indices < 0).any():
        raise DataError(
            _TIME_PARAMETER + f" has nothing for the task {format_list(data.tasks[indices < 0])}; it names "
            f"{format_list(labels, 3)}. List every task there, including those to be forecast."
        )
    return "The given times", pd.Series([value for _, value in time]).iloc[indices]


def _parse_times(values: pd.Series) -> pd.Series | None:
    """Return `values` as numbers, dates or durations, or None if they are none of these."""
    values = pd.Series(values.tolist()) if get_column_kind(values) == "category" else values
    if get_column_kind(values) == "text":
        numbers = pd.to_numeric(values, errors="coerce")
        dates = pd.to_datetime(values, format="ISO8601", errors="coerce", utc=True)
        values = next((parsed for parsed in (numbers, dates) if parsed.notna().all()), values)
    return values if get_column_kind(values) in ("number", "date", "duration") else None


def require_distinct_times(times: np.ndarray, data: TaskData) -> None:
    """Raise `DataError` if `times` has a duplicate. It lists `data`'s tasks, then any previously fitted tasks."""
    duplicates = np.flatnonzero(pd.Index(times).duplicated())
    if len(duplicates):
        second_index = int(duplicates[0])
        is_equal: np.ndarray = times == times[second_index]
        first = format_value(data.tasks[is_equal.argmax()])
        second = f"task {format_value(data.tasks[second_index])}" if second_index < data.n_tasks else "a fitted task"
        raise DataError(f"Task {first} has the same time as {second}. Merge them, or give them distinct times.")
