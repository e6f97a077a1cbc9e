"""Conversion of a column to numbers or labels, independent of the dtype that stores it."""

import datetime
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from taskzoo.datasets.errors import DataError, format_list, format_row

type ColumnKind = Literal["number", "boolean", "date", "duration", "category", "text", "other"]

_KIND_BY_INFERRED_DTYPE: dict[str, ColumnKind] = {
    **dict.fromkeys(["integer", "floating", "mixed-integer-float", "decimal", "empty"], "number"),
    **dict.fromkeys(["date", "datetime", "datetime64", "period"], "date"),
    **dict.fromkeys(["timedelta", "timedelta64"], "duration"),
    "boolean": "boolean",
    "categorical": "category",
    "string": "text",
}


def get_column_kind(column: pd.Series) -> ColumnKind:
    """Return the kind of the non-missing values in `column`."""
    non_missing = column.dropna() if column.dtype == object else column
    return _KIND_BY_INFERRED_DTYPE.get(infer_dtype(non_missing), "other")


def to_numbers(column: pd.Series) -> np.ndarray:
    """Return `column` as float64, with NaN for missing values. Dates are days since 1970 (UTC), durations are days."""
    kind = get_column_kind(column)
    if kind == "date":
        if isinstance(column.dtype, pd.PeriodDtype):
            column = column.dt.to_timestamp()
        timestamps = pd.DatetimeIndex(pd.to_datetime(column, utc=True)).tz_localize(None).to_numpy()
        return (timestamps - np.datetime64(0, "s")) / np.timedelta64(1, "D")
    if kind == "duration":
        return pd.TimedeltaIndex(column).to_numpy() / np.timedelta64(1, "D")
    return column.to_numpy(dtype=np.float64, na_value=np.nan, copy=True)


def is_missing(column: pd.Series) -> np.ndarray:
    """Return a mask of the values in `column` that are missing or infinite."""
    return ~np.isfinite(to_numbers(column)) if get_column_kind(column) == "number" else column.isna().to_numpy()


def require_complete(column: pd.Series, remedy: str) -> None:
    """Raise `DataError` if `column` has a missing or infinite value. `remedy`, which may be a `Message`, ends it."""
    missing_rows = np.flatnonzero(is_missing(column))
    if len(missing_rows):
        row = missing_rows[0]
        problem = "a missing" if pd.isna(column.iloc[row]) else "an infinite"
        total = f" ({len(missing_rows):,} rows are missing or infinite)" if len(missing_rows) > 1 else ""
        raise DataError(
            f"Column {column.name!r} has {problem} value in " + format_row(column.index[row]) + f"{total}. " + remedy
        )


def drop_incomplete_rows(table: pd.DataFrame, columns: list[pd.Series]) -> pd.DataFrame:
    """Return the rows of `table` in which none of `columns` is missing or infinite."""
    missing = np.array([is_missing(column) for column in columns])
    is_complete = ~missing.any(axis=0)
    if not is_complete.any():
        name = columns[missing.sum(axis=1).argmax()].name
        raise DataError(f"Every row has a missing value, most often in {name!r}. Fill in or omit that column.")
    return table if is_complete.all() else table[is_complete]


def to_builtin(label: Any) -> Any:
    """Return `label` in a form whose equality and hash do not depend on its data frame library or time unit."""
    if isinstance(label, datetime.date | np.datetime64):
        return pd.Timestamp(label)
    if isinstance(label, datetime.timedelta | np.timedelta64):
        return pd.Timedelta(label)
    return label.item() if isinstance(label, np.generic) else label


def _normalize_labels(labels: pd.Index) -> pd.Index:
    """Return `labels` with a dtype that does not depend on the data frame library, where that loses no information."""
    if labels.dtype == object or isinstance(labels.dtype, pd.api.extensions.ExtensionDtype):
        values = labels.tolist()
        if infer_dtype(values) != "string":
            values = [to_builtin(value) for value in values]
        labels = pd.Index(values, tupleize_cols=False)
    if labels.dtype.kind in "mM":
        return labels if (labels != labels.as_unit("us")).any() else labels.as_unit("us")
    if labels.dtype.kind in "iuf" and labels.dtype != np.uint64:
        return labels.astype(np.float64 if labels.dtype.kind == "f" else np.int64)
    return labels


def factorize(column: pd.Series, *, declared_order: bool = False) -> tuple[np.ndarray, pd.Index]:
    """Return each row's index in the distinct labels of `column`, and those labels.

    The labels are sorted, unless `declared_order` is true and `column` is a categorical, whose order is then kept.
    """
    try:
        codes, uniques = pd.factorize(column)
    except TypeError, NotImplementedError:
        raise DataError(
            f"Column {column.name!r} holds lists or other containers. Give it one scalar value per row."
        ) from None
    labels = _normalize_labels(uniques)
    if not labels.is_unique:
        merged_codes, labels = pd.factorize(labels)
        codes = merged_codes[codes]
    try:
        order = (uniques if declared_order and isinstance(uniques, pd.CategoricalIndex) else labels).argsort()
    except TypeError:
        examples = {type(label): label for label in labels}.values()
        raise DataError(
            f"Column {column.name!r} mixes types of value, such as {format_list(examples)}. Convert it to one type."
        ) from None
    return np.argsort(order)[codes], labels[order].rename(column.name)


def find_indices(labels: pd.Series, known: Iterable[Any]) -> np.ndarray:
    """Return the index in `known` of each of `labels`, or -1. Unlike a pandas lookup, never parse text as a date."""
    index_by_label = {to_builtin(label): index for index, label in enumerate(known)}
    codes, uniques = pd.factorize(labels)
    indices = [index_by_label.get(to_builtin(label), -1) for label in uniques.tolist()]
    # A missing label has code -1, which selects the appended entry.
    return np.array([*indices, -1], dtype=np.intp)[codes]
