"""Conversion of pandas, polars and pyarrow frames, and of arrays, to a pandas table that shares no memory with them."""

from collections.abc import Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from taskzoo.datasets.errors import DataError, suggest_name


def to_table(frame: Any) -> pd.DataFrame:
    """Return a pandas table with string column names that shares no writable memory with `frame`."""
    if isinstance(frame, Mapping):
        return build_table(frame)
    if isinstance(frame, pd.DataFrame):
        table = frame.copy()
        table.index = frame.index.copy(deep=True)
        table.columns = [str(name) for name in frame.columns]
        for index, dtype in enumerate(table.dtypes):
            if isinstance(dtype, pd.ArrowDtype):
                table.isetitem(index, _copy_arrow_array(table.iloc[:, index].array))
        return table
    try:
        wrapped = nw.from_native(frame, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise DataError(f"The table has a repeated column name; rename one. {error}") from None
    if isinstance(wrapped, nw.LazyFrame):
        raise DataError("The table is a lazy query. Collect it first, as with frame.collect().")
    if not isinstance(wrapped, nw.DataFrame):
        raise DataError(
            f"Expected a pandas, polars or pyarrow table, not {type(frame).__name__}. "
            "For arrays, use TaskData.from_arrays."
        )
    return pd.DataFrame({name: _to_pandas(wrapped[name]) for name in wrapped.columns}, copy=True)


def _copy_arrow_array(values: Any) -> Any:
    """Return a copy of the Arrow-backed `values`, with a dictionary array converted to a categorical.

    pandas does not copy Arrow buffers, which may be views of a NumPy array, and does not expose a dictionary's levels.
    """
    import pyarrow as pa

    if pa.types.is_dictionary(values.dtype.pyarrow_dtype):
        return pa.array(values).to_pandas().array.copy()
    return values.take(np.arange(len(values)))


def _to_pandas(series: nw.Series[Any]) -> Any:
    """Return `series` in a form that pandas accepts. It goes through NumPy: polars' `to_pandas` requires pyarrow."""
    dtype = series.dtype
    if dtype == nw.Date:
        return series.cast(nw.Datetime("us")).to_numpy()
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        utc = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return pd.Series(utc).dt.tz_localize("UTC").dt.tz_convert(dtype.time_zone)
    if dtype.is_integer() and series.null_count():
        # NumPy would hold these as floats, which would merge large identifiers.
        return pd.arrays.IntegerArray(series.fill_null(0).to_numpy(), series.is_null().to_numpy())
    if series.implementation.is_pyarrow():
        return series.to_native().to_pandas()
    if dtype in (nw.Enum, nw.Categorical):
        categories = dtype.categories if isinstance(dtype, nw.Enum) else None
        return pd.Categorical(series.cast(nw.String).to_numpy(), categories=categories)
    if dtype.is_nested():
        return pd.Series(series.to_list(), dtype=object)
    return series.to_numpy()


def to_series(values: Any, name: str) -> pd.Series:
    """Return the vector `values` as a Series with a default index. `name` identifies it in error messages."""
    if isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(values).reset_index(drop=True)
    wrapped = nw.from_native(values, series_only=True, pass_through=True)
    if isinstance(wrapped, nw.Series):
        return pd.Series(_to_pandas(wrapped))
    array = _to_array(values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise DataError(f"{name!r} has shape {array.shape}. Give one value per row.")
    return pd.Series(array).infer_objects()


def _to_array(values: Any) -> np.ndarray:
    """Return `values` as an array. Lists get the object dtype, or NumPy would convert the 7 in [7, "a"] to text."""
    if isinstance(values, list | tuple):
        return np.array(values, dtype=object)
    return values if np.ma.isMaskedArray(values) else np.asarray(values)


def split_columns(values: Any, prefix: str, names: Sequence[str] | None = None) -> list[tuple[str, Any]]:
    """Return a (name, column) pair for each column of `values`: a matrix, vector, table, mapping or None.

    The names are `names` if given, else those in `values`, else `prefix` followed by the column's index.
    """
    if values is None:
        columns: list[tuple[str, Any]] = []
    elif isinstance(values, Mapping) or hasattr(values, "columns"):
        columns = list(to_table(values).items())
    elif isinstance(values, pd.Series | pd.Categorical):
        columns = [(f"{prefix}0", values)]
    else:
        array = _to_array(values)
        if array.ndim not in (1, 2):
            raise DataError(f"The {prefix!r} array has shape {array.shape}. Give it as [row, column].")
        matrix = array[:, None] if array.ndim == 1 else array
        columns = [(f"{prefix}{j}", matrix[:, j]) for j in range(matrix.shape[1])]
    if names is None:
        return columns
    if len(names) != len(columns):
        raise DataError(f"There are {len(names)} input names for {len(columns)} columns. Give one name per column.")
    return [(name, column) for name, (_, column) in zip(names, columns, strict=True)]


def build_table(columns: Mapping[str, Any]) -> pd.DataFrame:
    """Return a table of `columns`, which maps names to vectors of equal length."""
    series = {str(name): to_series(values, name) for name, values in columns.items()}
    first_name = next(iter(series), "")
    for name, values in series.items():
        if len(values) != len(series[first_name]):
            raise DataError(
                f"{name!r} has {len(values):,} rows but {first_name!r} has {len(series[first_name]):,}. "
                "Give every array one value per row."
            )
    return pd.DataFrame(series, copy=True)


def get_column(table: pd.DataFrame, name: str) -> pd.Series:
    """Return the column `name` of `table`. Raise `DataError` unless exactly one column has that name."""
    count = list(table.columns).count(name)
    if count > 1:
        raise DataError(f"The table has {count} columns named {name!r}. Rename or drop the repeated ones.")
    if count == 0 and name in table.index.names:
        raise DataError(f"{name!r} is in the table's index. Make it a column with frame.reset_index().")
    if count == 0:
        raise DataError(f"The table has no column {name!r}. {suggest_name(name, table.columns)}")
    return table[name]
