"""Reading a model's columns from a CSV or Parquet file, with detection of the CSV header and dialect."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from taskzoo.cli.text_columns import match_labels, normalize_text, parse_columns, parse_labels
from taskzoo.datasets.errors import PYARROW_REQUIRED, DataError, suggest_name

_SEPARATORS = ",;\t|"
#: The header must be one of this many lines at the start of the file.
_HEADER_SEARCH_LINES = 50


@dataclass(frozen=True)
class ParsedTable:
    #: For a CSV file, the index holds the line numbers.
    frame: pd.DataFrame
    #: Messages about skipped lines.
    notes: tuple[str, ...] = ()


def is_parquet(path: Path) -> bool:
    """Return whether `path` is read as Parquet. Any other file is read as CSV."""
    return path.suffix.lower() in (".parquet", ".pq")


def read_table(
    path: Path,
    task: str,
    columns: Sequence[str],
    *,
    categorical: Collection[str] = (),
    known_labels: Mapping[str, Iterable[Any]] | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> ParsedTable:
    """Return the column `task` and `columns` of the CSV file `path`, or every column of a Parquet file.

    Args:
        categorical: columns whose values are labels, even if they look like numbers.
        known_labels: for `task` or columns in `categorical`, the values that their text is matched to.
        decimal: the decimal mark, "." or ",". By default it is inferred.
        encoding: the text encoding of a CSV file.
    """
    if is_parquet(path):
        return ParsedTable(_read_parquet(path))
    try:
        text = normalize_text(path.read_text(encoding))
    except (UnicodeError, LookupError) as error:
        raise DataError(
            f"{path.name} is not {encoding.removesuffix('-sig')} text ({error}). Save it as CSV in UTF-8, or name its "
            "encoding, as with --encoding cp1252 or utf-16."
        ) from None
    names = list(dict.fromkeys([task, *columns]))
    header_index, separator = _find_header(text, names, path.name)
    text_table = _split_fields(text, header_index, separator, names, path.name)
    label_columns = {task, *categorical}
    frame = parse_columns(text_table[[name for name in names if name not in label_columns]], separator, decimal)
    for name in label_columns.intersection(names):
        if known_labels and name in known_labels:
            frame[name] = match_labels(text_table[name], known_labels[name])
        else:
            frame[name] = parse_labels(text_table[name], is_declared=name in categorical)
    notes = (f"Skipped {header_index} line(s) above the header of {path.name}.",) if header_index else ()
    return ParsedTable(frame[names], notes)


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        frame = pd.read_parquet(path)
    except ImportError:
        raise DataError(PYARROW_REQUIRED) from None
    return frame.reset_index() if any(frame.index.names) else frame


def _find_header(text: str, names: list[str], filename: str) -> tuple[int, str]:
    """Return the index of the first line of `text` whose fields include all of `names`, and its separator."""
    best_header: list[str] = []
    for index, line in enumerate(text.split("\n", _HEADER_SEARCH_LINES)[:_HEADER_SEARCH_LINES]):
        for separator in _SEPARATORS:
            reader = csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True)
            fields = [field.strip() for field in next(reader, [])]
            if set(names) <= set(fields):
                return index, separator
            best_header = max(best_header, fields, key=lambda header: (len(set(names) & set(header)), len(header)))
    if not any(best_header):
        raise DataError(f"{filename} is empty. It needs a header and at least one row.")
    missing = next(name for name in names if name not in best_header)
    raise DataError(
        f"{filename} has no column {missing!r}. {suggest_name(missing, best_header)} The header must be one of the "
        f"first {_HEADER_SEARCH_LINES} lines, with commas, semicolons, tabs or vertical bars between the names."
    )


def _split_fields(text: str, header_index: int, separator: str, names: list[str], filename: str) -> pd.DataFrame:
    """Return the columns `names` of `text` as stripped strings, indexed by line number, without blank rows."""
    body = io.StringIO(text.split("\n", header_index)[-1])
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    line_numbers = []
    rows = []
    try:
        header = [field.strip() for field in next(reader)]
        for name in names:
            if (count := header.count(name)) > 1:
                raise DataError(f"{filename} has {count} columns named {name!r}. Rename the repeated ones.")
        # Trailing separators add unnamed columns, which rows may omit.
        column_count = max(index for index, name in enumerate(header) if name) + 1
        column_indices = [header.index(name) for name in names]
        for row in reader:
            if not "".join(row).strip():
                continue
            line_number = reader.line_num + header_index
            if len(row) < column_count or "".join(row[len(header) :]).strip():
                raise DataError(
                    f"Line {line_number} of {filename} has {len(row)} cell(s) under a header of {column_count}: "
                    f"{_truncate_text(separator.join(row))!r}. Delete the line if it is a note, and quote any cell "
                    f"that contains {separator!r}."
                )
            line_numbers.append(line_number)
            rows.append([row[index].strip() for index in column_indices])
    except csv.Error as error:
        line_number = reader.line_num + header_index
        raise DataError(f"Line {line_number} of {filename} has unbalanced quotes: {error}.") from None
    return pd.DataFrame(rows, index=pd.Index(line_numbers, dtype=int, name="line"), columns=names, dtype=str)


def _truncate_text(text: str) -> str:
    return re.sub(r"(?<=.{60}).{4,}", "...", text, flags=re.S)
