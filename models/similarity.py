"""Conversion of a similarity between tasks, given as a matrix, table or edge list, to a symmetric sparse matrix."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from taskzoo.datasets.encoding import Encoding
from taskzoo.datasets.errors import DataError, format_list, format_value
from taskzoo.datasets.frames import to_table
from taskzoo.datasets.values import factorize, find_indices, get_column_kind, require_complete

_FORMAT_HINT = (
    "Give a DataFrame with the tasks as both index and columns, a square array or sparse matrix in the sorted "
    "order of the tasks, or edges as (task, task) or (task, task, weight) tuples."
)


@dataclass(frozen=True, eq=False)
class Similarity:
    """The edge weights of an undirected graph on tasks. Build it with `from_value`.

    Attributes:
        labels: the sorted labels of the rows and columns, or None if they are matched to tasks by position.
        matrix: (A + A') / 2 for the given A, with a zero diagonal, because no penalty depends on the diagonal.
        from_edges: whether the input was an edge list, which may omit isolated tasks.
    """

    labels: pd.Index | None
    matrix: sparse.csr_array
    from_edges: bool = False

    @classmethod
    def from_value(cls, value: Any) -> Self:
        """Return the similarity in `value`: a labeled square DataFrame, a dense or sparse matrix, or an edge list.

        An array is always a matrix, and a list of tuples always an edge list. An edge listed once is undirected,
        and one listed in both directions gets the mean of its two weights. A table or a list of lists that could
        be either a matrix or an edge list raises `DataError`.
        """
        if isinstance(value, cls):
            return value
        if hasattr(value, "columns"):
            return cls._from_frame(value)
        if sparse.issparse(value) or hasattr(value, "__array__"):
            return cls(None, _symmetrize_matrix(value, None))
        if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
            raise DataError(f"The similarity cannot be a {type(value).__name__}. {_FORMAT_HINT}")
        return cls._from_rows(list(value))

    @classmethod
    def _from_rows(cls, rows: list[Any]) -> Self:
        for index, row in enumerate(rows):
            if not isinstance(row, tuple | list | np.ndarray):
                raise DataError(f"Item {index} of the similarity is {format_value(row)}. {_FORMAT_HINT}")
        row_lengths = {len(row) for row in rows}
        could_be_edges = row_lengths <= {2, 3}
        if row_lengths == {len(rows)} and not (could_be_edges and all(isinstance(row, tuple) for row in rows)):
            table = pd.DataFrame(rows)
            if not could_be_edges or _is_numeric(table):
                _reject_ambiguous_table(table)
                return cls(None, _symmetrize_matrix(rows, None))
        if not could_be_edges:
            index = next(index for index, row in enumerate(rows) if len(row) not in (2, 3))
            raise DataError(f"Item {index} of the similarity has {len(rows[index])} values. {_FORMAT_HINT}")
        edges = [(*row, 1.0)[:3] for row in rows]
        return cls._from_edge_table(pd.DataFrame(edges, columns=["first task", "second task", "weight"]))

    @classmethod
    def _from_frame(cls, frame: Any) -> Self:
        detail = ""
        if isinstance(frame, pd.DataFrame) and frame.shape[0] == frame.shape[1]:
            index, columns = (pd.Series(axis.to_flat_index(), name="similarity") for axis in frame.axes)
            unmatched = columns[find_indices(columns, index) < 0]
            if unmatched.empty:
                return cls._from_labeled_matrix(frame, index, columns)
            detail = (
                f" Its columns {format_list(unmatched, 3)} are not in its index, which has {format_list(index, 3)}."
            )
        table = to_table(frame)
        if table.shape[1] not in (2, 3) or _is_unambiguous_matrix(table):
            raise DataError(
                f"The similarity table is neither a labeled matrix nor an edge list.{detail} {_FORMAT_HINT}"
            )
        return cls._from_edge_table(table)

    @classmethod
    def _from_labeled_matrix(cls, frame: pd.DataFrame, index: pd.Series, columns: pd.Series) -> Self:
        if isinstance(frame.columns, pd.RangeIndex):
            if len(frame) in (2, 3) and not _is_numeric(frame):
                return cls._from_edge_table(to_table(frame))
            _reject_ambiguous_table(frame)
        for axis in (index, columns):
            if axis.duplicated().any():
                raise DataError(f"The similarity lists {format_list(axis[axis.duplicated()])} twice. Keep one of each.")
        codes, labels = factorize(index)
        matrix = frame.iloc[np.argsort(codes), np.argsort(find_indices(columns, labels))]
        if len(frame) and all(isinstance(dtype, pd.SparseDtype) and dtype.fill_value == 0 for dtype in frame.dtypes):
            matrix = matrix.sparse.to_coo()
        return cls(labels.rename(None), _symmetrize_matrix(matrix, labels))

    @classmethod
    def _from_edge_table(cls, table: pd.DataFrame) -> Self:
        columns = [column for _, column in table.items()]
        for column in columns:
            require_complete(column, "Fill it in, or drop that edge from the similarity.")
        weights = Encoding(columns[2].name, "number").read(columns[2]) if len(columns) == 3 else np.ones(len(table))
        codes, labels = factorize(pd.concat(columns[:2], ignore_index=True).rename("similarity"))
        sources, targets = codes.reshape(2, -1)
        edge_ids = pd.Index(sources * len(labels) + targets)
        is_repeated = edge_ids.duplicated()
        if is_repeated.any():
            row = np.argmax(is_repeated)
            source, target = (format_value(labels[nodes[row]]) for nodes in (sources, targets))
            raise DataError(
                f"The similarity repeats the edge from {source} to {target} in row {format_value(table.index[row])}. "
                "List it once, with its total weight."
            )
        has_reverse = pd.Index(targets * len(labels) + sources).isin(edge_ids)
        # Symmetrization halves the weight of an edge that is listed in one direction only.
        weights = np.where(has_reverse, weights, 2 * weights)
        matrix = sparse.coo_array((weights, (sources, targets)), shape=(len(labels),) * 2)
        return cls(labels.rename(None), _symmetrize_matrix(matrix, labels), from_edges=True)

    def get_matrix(self, tasks: pd.Index, node_kind: str = "task") -> sparse.csr_array:
        """Return the matrix in the order of `tasks`, which error messages call `node_kind`.

        A task that an edge list omits is isolated.
        """
        size = self.matrix.shape[0]
        if self.labels is None:
            if size != len(tasks):
                raise DataError(
                    f"The similarity is {size:,} by {size:,}, but there are {len(tasks):,} {node_kind}s. Give it a row "
                    f"and a column for each {node_kind} in order, or label it as a DataFrame."
                )
            return self.matrix.copy()
        if not tasks.is_unique:
            raise DataError(
                f"Several {node_kind}s have the labels {format_list(tasks[tasks.duplicated()].unique())}, so the "
                "similarity cannot name them. Make the labels unique, as with reset_index()."
            )
        indices = find_indices(pd.Series(self.labels), tasks)
        is_unknown = indices < 0
        is_missing = np.ones(len(tasks), bool)
        is_missing[indices[~is_unknown]] = False
        if is_unknown.any():
            hint = f", and does not name the {node_kind}s {format_list(tasks[is_missing])}" if is_missing.any() else ""
            raise DataError(
                f"The similarity names {format_list(self.labels[is_unknown])}, which are not among the "
                f"{node_kind}s{hint}. Check the labels' spelling and type, or remove them."
            )
        if is_missing.any() and not self.from_edges:
            raise DataError(
                f"The similarity lacks the {node_kind}s {format_list(tasks[is_missing])}. "
                "Give each a row and a column, of zeros if it is isolated."
            )
        entries = self.matrix.tocoo()
        return sparse.csr_array((entries.data, (indices[entries.row], indices[entries.col])), shape=(len(tasks),) * 2)


def build_laplacian(matrix: sparse.csr_array) -> sparse.csr_array:
    """Return L = diag(A 1) - A for the symmetric `matrix` A, so that m' L m = sum_rs A_rs (m_r - m_s)^2 / 2."""
    return sparse.csr_array(sparse.diags_array(matrix.sum(axis=1), dtype=np.float64) - matrix)


def _symmetrize_matrix(values: Any, labels: pd.Index | None) -> sparse.csr_array:
    """Return (A + A') / 2 with a zero diagonal for the matrix `values`. `labels` are used in error messages."""
    try:
        values = values if sparse.issparse(values) else np.asarray(values, dtype=np.float64)
    except TypeError, ValueError:
        raise DataError(f"The similarity matrix holds values that are not numbers. {_FORMAT_HINT}") from None
    if values.ndim != 2 or values.shape[0] != values.shape[1]:
        raise DataError(f"The similarity matrix has shape {values.shape}, which is not square. {_FORMAT_HINT}")
    entries = sparse.coo_array(values, dtype=np.float64)
    is_off_diagonal = entries.row != entries.col
    rows = entries.row[is_off_diagonal]
    columns = entries.col[is_off_diagonal]
    weights = entries.data[is_off_diagonal]
    if not np.isfinite(weights).all():
        edge = np.argmin(np.isfinite(weights))
        row, column = (format_value(node if labels is None else labels[node]) for node in (rows[edge], columns[edge]))
        raise DataError(f"The similarity in row {row} and column {column} is {weights[edge]}. Use 0 for no edge.")
    half = sparse.csr_array((weights / 2, (rows, columns)), shape=values.shape)
    return sparse.csr_array(half + half.T)


def _is_numeric(table: pd.DataFrame) -> bool:
    return all(get_column_kind(column) in ("number", "boolean") for _, column in table.items())


def _is_unambiguous_matrix(table: pd.DataFrame) -> bool:
    """Return whether `table` is square, and has fractional task columns or is symmetric with a zero diagonal."""
    if table.shape[0] != table.shape[1] or not _is_numeric(table):
        return False
    values = table.to_numpy(dtype=np.float64, na_value=np.nan)
    endpoints = values[:, :2]
    return bool((endpoints > np.floor(endpoints)).any() or ((values == values.T).all() and not values.diagonal().any()))


def _reject_ambiguous_table(table: pd.DataFrame) -> None:
    if len(table) in (2, 3) and not _is_unambiguous_matrix(table):
        raise DataError(
            f"The similarity could be a {len(table)} by {len(table)} matrix or a list of {len(table)} edges. "
            "Give a matrix as a NumPy array, or edges as a list of tuples."
        )
