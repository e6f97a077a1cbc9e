"""The numeric encoding of a column: inferred once from a table, then applied to that table and to new rows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from taskzoo.datasets.errors import DataError, format_list, format_row, format_value
from taskzoo.datasets.values import ColumnKind, factorize, find_indices, get_column_kind, to_numbers

MAX_LEVELS = 1000
MAX_INDICATOR_BYTES = 2e9

_KIND_DESCRIPTIONS: dict[ColumnKind, str] = {
    "number": "numbers",
    "boolean": "booleans",
    "date": "dates",
    "duration": "durations",
    "category": "categories",
    "text": "text",
    "other": "mixed or unsupported values",
}


@dataclass(frozen=True)
class Encoding:
    """The encoding of one source column: a number, or treatment coding with the first of `levels` as reference."""

    column: str
    kind: ColumnKind
    levels: tuple[Any, ...] = ()

    @classmethod
    def from_input(cls, column: pd.Series, count: int, unit: str) -> Self:
        """Return the encoding of the predictor `column`, which describes `count` of `unit` ("rows" or "tasks")."""
        kind = get_column_kind(column)
        if kind not in ("category", "text", "other"):
            return cls(column.name, kind)
        _, levels = factorize(column, declared_order=True)
        if kind == "other":
            raise DataError(
                f"Column {column.name!r} holds values such as {format_value(levels[0])}. "
                "Convert it to numbers, booleans, dates, text or a categorical."
            )
        if kind == "text":
            _reject_numeric_text(levels)
        if len(levels) > min(MAX_LEVELS, max(10, count // 2)):
            raise DataError(
                f"Column {column.name!r} has {len(levels):,} levels in {count:,} {unit}, so it looks like an "
                "identifier. Omit it, make it the task column, or merge its levels into fewer groups."
            )
        byte_count = 8 * count * (len(levels) - 1)
        if byte_count > MAX_INDICATOR_BYTES:
            raise DataError(
                f"The {len(levels):,} levels of column {column.name!r} would take {byte_count / 1e9:.1f} GB as "
                "indicators. Make it the task column, or merge its levels into fewer groups."
            )
        return cls(column.name, "category", tuple(levels.tolist()))

    @classmethod
    def from_target(cls, column: pd.Series) -> Self:
        """Return the encoding of the target `column`, which must be numeric, boolean or have two classes."""
        kind = get_column_kind(column)
        if kind in ("number", "boolean"):
            return cls(column.name, kind)
        if kind in ("date", "duration"):
            raise DataError(f"The target {column.name!r} holds {_KIND_DESCRIPTIONS[kind]}. Convert it to numbers.")
        codes, levels = factorize(column, declared_order=True)
        if len(levels) == 1 and isinstance(column.dtype, pd.CategoricalDtype):
            levels = column.cat.categories if len(column.cat.categories) == 2 else levels
        if len(levels) == 1:
            raise DataError(
                f"The target {column.name!r} has the one class {format_value(levels[0])}, so the other is unknown. "
                "Convert it to booleans, or to a categorical that declares both classes."
            )
        if len(levels) > 2:
            if kind == "text":
                _reject_numeric_text(levels)
            rarest_code = np.bincount(codes).argmin()
            row = np.argmax(codes == rarest_code)
            raise DataError(
                f"The target {column.name!r} has {len(levels):,} classes ({format_list(levels)}); the rarest is "
                f"{format_value(column.iloc[row])}, first in "
                + format_row(column.index[row])
                + ". Recode it as two classes or as numbers."
            )
        return cls(column.name, "category", tuple(levels.tolist()))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the columns that `build_matrix` returns."""
        if self.kind == "category":
            return tuple(f"{self.column}[{level}]" for level in self.levels[1:])
        return (self.column,)

    def read(self, column: pd.Series) -> np.ndarray:
        """Return one value per row of `column`: the number, or the index of the level in `levels`."""
        if len(column) == 0:
            return np.empty(0)
        if self.kind == "category":
            codes = find_indices(column, self.levels)
            self._reject_unseen_levels(column, codes < 0, self.levels)
            return codes
        kind = get_column_kind(column)
        if kind != self.kind and {kind, self.kind} != {"number", "boolean"}:
            expected = _KIND_DESCRIPTIONS[self.kind]
            raise DataError(
                f"Column {self.column!r} holds {_KIND_DESCRIPTIONS[kind]}, such as {format_value(column.iloc[0])}, "
                f"where {expected} are expected. Convert it to {expected}."
            )
        numbers = to_numbers(column)
        if self.kind == "boolean":
            self._reject_unseen_levels(column, (numbers != 0) & (numbers != 1), (False, True))
        return numbers

    def build_matrix(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, a result of `read`, as a matrix with one column per entry of `names`."""
        return values[:, None] == np.arange(1, len(self.levels)) if self.levels else values[:, None]

    def _reject_unseen_levels(self, column: pd.Series, is_unseen: np.ndarray, levels: tuple[Any, ...]) -> None:
        if is_unseen.any():
            row = np.argmax(is_unseen)
            raise DataError(
                f"Column {self.column!r} has the unseen level {format_value(column.iloc[row])} in "
                + format_row(column.index[row])
                + f". Recode it as one of {format_list(levels)}, or drop the row."
            )


def _reject_numeric_text(levels: pd.Index) -> None:
    """Raise `DataError` if the text `levels` look like a numeric column that was parsed as text.

    A few levels such as 0, 1, 2, 3+ are categories. Many numbers with an occasional word are not.
    """
    levels = levels[:MAX_LEVELS]
    is_numeric = np.asarray(pd.notna(pd.to_numeric(levels, errors="coerce")))
    if is_numeric.all() or (len(is_numeric) > 10 and is_numeric.mean() >= 0.8):
        example = format_value(levels[np.argmax(is_numeric)])
        non_numeric = levels[~is_numeric]
        exceptions = f", and also {format_list(non_numeric, 3)}" if len(non_numeric) else ""
        raise DataError(
            f"Column {levels.name!r} holds numbers stored as text, such as {example}{exceptions}. "
            "Convert it to numbers, or to a categorical if these are group labels."
        )


def find_classes(target: Encoding, y: np.ndarray) -> tuple[Any, Any] | None:
    """Return the negative and the positive class of `y`, which `target` encoded, or None if it is not binary."""
    if target.kind != "number":
        return (target.levels[0], target.levels[1]) if target.levels else (False, True)
    if len(y) == 0:
        return None
    low = float(y.min())
    high = float(y.max())
    if not np.all((y == low) | (y == high)):
        return None
    if {low, high} <= {0, 1}:
        return (0, 1)
    if low == high:
        return None
    return (int(low), int(high)) if low.is_integer() and high.is_integer() else (low, high)
