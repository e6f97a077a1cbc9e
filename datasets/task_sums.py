"""Per-task sufficient statistics (sums of squares and products), streamed from Parquet that may exceed memory."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from taskzoo.datasets.encoding import MAX_LEVELS
from taskzoo.datasets.errors import FILL_IN_OR_DROP, PYARROW_REQUIRED, DataError, format_row, format_value
from taskzoo.datasets.frames import get_column, to_table
from taskzoo.datasets.limits import require_memory
from taskzoo.datasets.schema import check_roles, normalize_roles
from taskzoo.datasets.task_data import TaskData
from taskzoo.datasets.values import get_column_kind, is_missing, require_complete

_ELEMENTS_PER_BATCH = 2**22
#: A temporary column that carries each row's index in the data set through Arrow operations.
_ROW_INDEX_COLUMN = "__taskzoo_row_index__"


@dataclass(frozen=True, eq=False, repr=False)
class TaskSums:
    """The sufficient statistics of a table for a Gaussian model without a tanh layer. Build it with `from_parquet`.

    Attributes:
        data: the tasks, their features and the encoding, with no rows.
        products: [task, column, column], summed over each task's rows. The columns are the inputs, the shared inputs
            and the target.
        origin: [column], subtracted from the columns before they are multiplied, to limit cancellation error.
    """

    data: TaskData
    products: np.ndarray
    origin: np.ndarray

    @classmethod
    def from_parquet(
        cls,
        source: Any,
        *,
        task: str,
        target: str,
        inputs: str | Iterable[str] = (),
        shared: str | Iterable[str] = (),
        task_features: str | Iterable[str] = (),
        drop_missing: bool = False,
    ) -> Self:
        """Return the sums of `source`: a Parquet file, a directory or a list of files, with rows in any order.

        The data are read twice. The other parameters are those of `TaskData.from_frame`.
        """
        roles = normalize_roles(task, target, inputs, shared, task_features)
        reader = _ParquetReader(source, check_roles(**roles), drop_missing)
        sample = TaskData.from_frame(reader.read_representative_rows(roles["task"], roles["target"]), **roles)
        # The origin is the first row, except that the intercept stays 1.
        origin = np.r_[0.0, _stack_columns(sample)[1:, 0]]
        column_count = len(origin)
        require_memory(sample.n_tasks * column_count**2, "The tasks' sums", "Use fewer inputs, or fewer levels.")
        products = np.zeros((sample.n_tasks, column_count, column_count))
        for _, table in reader.iterate_batches(column_count):
            batch = sample.encode(table, target=True, features=True)
            task_indices = sample.tasks.get_indexer(batch.tasks)
            _require_same_features(batch, sample.features[task_indices])
            columns = _stack_columns(batch) - origin[:, None]
            for i, j in zip(*np.triu_indices(column_count), strict=True):
                products[task_indices, i, j] += np.bincount(batch.task_index, columns[i] * columns[j])
        products += np.triu(products, 1).mT
        n_dropped = reader.dataset.count_rows() - int(products[:, 0, 0].sum())
        return cls(replace(sample.take([]), n_dropped=n_dropped), products, origin)

    @property
    def n_rows(self) -> int:
        return int(self.products[:, 0, 0].sum())

    def __repr__(self) -> str:
        data = self.data
        dropped = f", {data.n_dropped:,} dropped for missing values" if data.n_dropped else ""
        heading = f"TaskSums: {self.n_rows:,} rows in {data.n_tasks:,} tasks by {data.task!r}{dropped}"
        return "\n".join([heading, *repr(data).splitlines()[2:]])


def _stack_columns(data: TaskData) -> np.ndarray:
    """Return the inputs, shared inputs and target of `data` as [column, row]."""
    return np.vstack([data.x.T, data.shared_x.T, data.y])


def _require_same_features(batch: TaskData, expected: np.ndarray) -> None:
    for task, feature in np.argwhere(batch.features != expected)[:1]:
        row_label = batch.row_labels[np.argmax(batch.task_index == task)]
        raise DataError(
            f"Task feature {batch.task_features[feature]!r} varies within task {format_value(batch.tasks[task])}: "
            + format_row(row_label)
            + " differs from its first row. Give each task one value, or list the column under inputs or shared."
        )


class _ParquetReader:
    def __init__(self, source: Any, column_names: list[str], drop_missing: bool) -> None:
        try:
            import pyarrow.dataset
        except ImportError:
            raise DataError(PYARROW_REQUIRED) from None
        partitioning = pyarrow.dataset.HivePartitioning.discover(infer_dictionary=True)
        paths = os.fspath(source) if isinstance(source, str | os.PathLike) else list(map(os.fspath, source))
        try:
            self.dataset = pyarrow.dataset.dataset(paths, format="parquet", partitioning=partitioning)
        except pyarrow.ArrowInvalid as error:
            raise DataError(f"Could not read {paths!r} as Parquet: {error}") from None
        for name in column_names:
            get_column(pd.DataFrame(columns=self.dataset.schema.names), name)
        self.column_names = column_names
        self.drop_missing = drop_missing

    def iterate_batches(self, column_count: int) -> Iterator[tuple[Any, pd.DataFrame]]:
        """Yield batches of complete rows, each as an Arrow table and as a pandas table indexed by row in the data set.

        A batch has at most `_ELEMENTS_PER_BATCH` elements when it is encoded as `column_count` columns.
        """
        import pyarrow

        stop = 0
        for batch in self.dataset.to_batches(
            self.column_names,
            batch_size=_ELEMENTS_PER_BATCH // column_count,
            use_threads=False,
            batch_readahead=0,
            fragment_readahead=0,
        ):
            start = stop
            stop += len(batch)
            arrow_table = pyarrow.Table.from_batches([batch])
            table = to_table(arrow_table).set_axis(pd.RangeIndex(start, stop))
            if self.drop_missing:
                is_complete = ~np.any([is_missing(table[name]) for name in self.column_names], axis=0)
                arrow_table = arrow_table.filter(is_complete)
                table = table[is_complete]
            for name in self.column_names:
                require_complete(table[name], FILL_IN_OR_DROP)
            if len(table):
                yield arrow_table, table

    def read_representative_rows(self, task: str, target: str) -> pd.DataFrame:
        """Return a subset of rows from which `TaskData.from_frame` infers the same schema as from all rows.

        It has every label of the column `task`, every level, and enough values of `target` to show if it is binary.
        """
        import pyarrow

        def select_rows(table: pd.DataFrame) -> np.ndarray:
            # With fewer rows, a column with many levels would be rejected as an identifier.
            mask = np.arange(len(table)) <= 2 * MAX_LEVELS
            for name, column in table.items():
                if name in (task, target) or get_column_kind(column) in ("category", "text"):
                    first_occurrences = np.flatnonzero(~column.duplicated())
                    mask[first_occurrences[: None if name == task else MAX_LEVELS + 1]] = True
            return mask

        def append_row_index(arrow_table: Any, indices: Any) -> Any:
            return arrow_table.append_column(_ROW_INDEX_COLUMN, pyarrow.array(indices, pyarrow.int64()))

        subsets = [append_row_index(self.dataset.head(0, self.column_names), [])]
        for arrow_table, table in self.iterate_batches(len(self.column_names)):
            subsets.append(append_row_index(arrow_table, table.index).filter(select_rows(table)))
            if sum(map(len, subsets)) > 2 * len(subsets[0]):
                merged = pyarrow.concat_tables(subsets)
                subsets = [merged.filter(select_rows(to_table(merged)))]
        return to_table(pyarrow.concat_tables(subsets)).set_index(_ROW_INDEX_COLUMN).rename_axis(None)
