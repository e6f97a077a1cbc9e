"""Type inference for the text columns of a CSV file. Ambiguous text raises `DataError`."""

import re
import unicodedata
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from taskzoo.datasets.errors import DataError

_MISSING_WORDS = ["na", "n/a", "#n/a", "nan", "null", "<na>"]
_TOTAL_WORDS = ["total", "totals", "grand total", "sum"]
_BOOLEANS = {"true": True, "false": False}
#: The characters that may separate groups of three digits, for each decimal mark.
_GROUP_SEPARATORS = {".": ", '", ",": ". '"}
#: Text that starts like a number or a date, optionally after a sign or a currency symbol.
_NUMERIC_PREFIX_PATTERN = r"[^\w\s]{0,3}\s?[.,]?\d"
_ISO_DATE_PATTERN = r"\d{4}-\d\d-\d\d([T ].*)?"


def normalize_text(text: str) -> str:
    """Return `text` in Unicode form NFC, with no-break spaces replaced by ordinary ones."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ").replace("\u202f", " ")


def parse_columns(table: pd.DataFrame, separator: str, decimal: str | None) -> pd.DataFrame:
    """Return each text column of `table` as numbers, booleans, ISO dates or, if no value resembles those, labels.

    If the decimal mark `decimal` is None, it is inferred from the numbers and the file's field `separator`.
    """
    is_number = {
        name: {mark: table[name].str.fullmatch(_build_number_pattern(mark)) for mark in ".,"} for name in table
    }
    mark = decimal or _infer_decimal_mark(table, is_number, separator)
    return pd.DataFrame({name: _parse_column(table[name], is_number[name][mark], mark) for name in table}, table.index)


def parse_labels(column: pd.Series, *, is_declared: bool) -> pd.Series:
    """Return the text `column` as labels: integers if that is lossless, else text, so that "007" and "7" differ.

    Unless `is_declared` says that the column is categorical, the ambiguous words "NA" and "Total" raise `DataError`.
    """
    if not is_declared and (is_missing_word := column.str.lower().isin(_MISSING_WORDS)).any():
        raise DataError(
            f"Column {column.name!r} has {_format_first_match(column, is_missing_word)}. Empty the cell if the value "
            f"is missing, or pass --categorical {column.name!r} if it is a label."
        )
    if not is_declared and (is_total := column.str.lower().isin(_TOTAL_WORDS)).sum() == 1:
        raise DataError(
            f"Column {column.name!r} has {_format_first_match(column, is_total)}. Delete the line if it sums the "
            f"others, or pass --categorical {column.name!r} if it is a label."
        )
    column = column.where(column != "")
    return column.astype("Int64") if column.dropna().str.fullmatch("0|-?[1-9][0-9]{0,17}").all() else column


def match_labels(column: pd.Series, known_labels: Iterable[Any]) -> pd.Series:
    """Return the text `column` as values of `known_labels`. Other text is converted to their type if possible."""
    label_by_text = {text: label for label in known_labels for text in _list_spellings(label)}
    example = next(iter(label_by_text.values()), "")
    label_by_text |= {text: _parse_as_type_of(example, text) for text in set(column) - label_by_text.keys()}
    return pd.Series([label_by_text[text] for text in column], index=column.index, dtype=object).infer_objects()


def _build_number_pattern(decimal: str) -> str:
    """Return a regular expression for numbers with the mark `decimal` and, optionally, digits grouped in threes."""
    mark = re.escape(decimal)
    integer = rf"(\d+|[1-9]\d{{0,2}}([{_GROUP_SEPARATORS[decimal]}]\d{{3}})+)"
    return "[-+\u2212]?" + rf"({integer}({mark}\d*)?|{mark}\d+)([eE][-+]?\d+)?"


def _format_first_match(column: pd.Series, mask: pd.Series) -> str:
    line = mask.idxmax()
    return f"{column[line]!r} in line {line}"


def _infer_decimal_mark(table: pd.DataFrame, is_number: dict[str, dict[str, pd.Series]], separator: str) -> str:
    """Return the decimal mark under which a value parses that does not parse under the other mark.

    `is_number[name][mark]` is the mask of the values in column `name` that parse under `mark`.
    """
    examples: dict[str, str] = {}
    for mark, other_mark in (".,", ",."):
        for name, masks in is_number.items():
            requires_mark = masks[mark] & ~masks[other_mark]
            if requires_mark.any():
                examples[mark] = f"{_format_first_match(table[name], requires_mark)} of {name!r}"
                break
    if len(examples) == 2:
        raise DataError(
            f"The numbers mix decimal points, as {examples['.']}, with commas, as {examples[',']}. Use one mark."
        )
    if examples:
        return next(iter(examples))
    for name, masks in is_number.items():
        is_ambiguous = masks["."] & table[name].str.contains("[.,]" if separator == ";" else ",")
        if is_ambiguous.any():
            raise DataError(
                f"Column {name!r} has {_format_first_match(table[name], is_ambiguous)}, whose mark could separate "
                "decimals or thousands. Specify the decimal mark with --decimal . or --decimal ,"
            )
    return "."


def _parse_column(column: pd.Series, is_number: pd.Series, decimal: str) -> pd.Series:
    lowercase = column.str.lower()
    is_missing = lowercase.isin(["", *_MISSING_WORDS])
    if (is_number | is_missing).all():
        digits = column.where(is_number, "nan").str.replace(f"[{_GROUP_SEPARATORS[decimal]}]", "", regex=True)
        values = digits.str.replace(",", ".").str.replace("\u2212", "-").to_numpy(object).astype(np.float64)
        return pd.Series(values, column.index)
    if (lowercase.isin(_BOOLEANS) | is_missing).all():
        return lowercase.map(_BOOLEANS)
    date_text = column.where(column.str.fullmatch(_ISO_DATE_PATTERN))
    dates = pd.to_datetime(date_text, format="ISO8601", errors="coerce", utc=True)
    is_date = dates.notna()
    if (is_date | is_missing).all():
        return dates
    if column.str.match(_NUMERIC_PREFIX_PATTERN).any():
        is_invalid = ~(is_missing | (is_number if is_number.sum() >= is_date.sum() else is_date))
        raise DataError(
            f"Column {column.name!r} seems to hold numbers or dates, but {_format_first_match(column, is_invalid)} is "
            f"not one. Write numbers without units and with {decimal!r} as the decimal mark, and dates as 2024-01-31, "
            f"or pass --categorical {column.name!r} if they are labels."
        )
    return parse_labels(column, is_declared=False)


def _parse_as_type_of(example: Any, text: str) -> Any:
    """Return `text` as a number or a timestamp if `example` is one and `text` parses. Empty text becomes None."""
    if isinstance(example, Real) and (match := re.fullmatch(r"(-?(?:0|[1-9][0-9]*))(\.0*)?|-?[0-9]+\.[0-9]+", text)):
        return float(text) if match[1] is None else int(match[1])
    if isinstance(example, pd.Timestamp) and re.fullmatch(_ISO_DATE_PATTERN, text):
        timestamp = pd.Timestamp(text)
        return timestamp if timestamp.tz else timestamp.tz_localize(example.tz)
    return text or None


def _list_spellings(label: Any) -> set[str]:
    """Return the common spellings of `label` in a CSV file, such as TRUE and true for True."""
    text = str(label)
    if isinstance(label, str):
        return {normalize_text(text)}
    return {text, text.upper(), text.lower()}
