"""The exception for invalid data, and formatting helpers for its messages."""

from collections.abc import Iterable
from difflib import get_close_matches

import numpy as np

from taskzoo.datasets.messages import Message, mention_parameter

FILL_IN = "Fill it in or drop the row."
FILL_IN_OR_DROP = (
    "Fill it in, or pass " + mention_parameter("drop_missing", "drop_missing=True") + " to drop such rows."
)
PYARROW_REQUIRED = "Reading Parquet requires pyarrow. Install it, or taskzoo's extra [parquet]."


class DataError(ValueError):
    """Data that cannot be used. The message names the column, task or row, and the remedy."""


def format_value(value: object) -> str:
    """Return `value` as a Python literal: 7 or '7', never np.int64(7)."""
    return repr(value.item() if isinstance(value, np.generic) else value)


def format_row(label: object) -> Message:
    """Return "row <label>", in which an interface that reads a file can spell the word "row" as "line"."""
    return mention_parameter("row", "row") + f" {format_value(label)}"


def format_list(values: Iterable[object], limit: int = 8) -> str:
    """Return the first `limit` of `values` separated by commas, followed by the count of the others."""
    values = list(values)
    text = ", ".join(format_value(value) for value in values[:limit])
    return text if len(values) <= limit else f"{text} and {len(values) - limit:,} more"


def suggest_name(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match for `name` in `known`, or lists `known` if none is close."""
    candidates = list(known)
    by_lowercase = {candidate.lower(): candidate for candidate in candidates}
    matches = get_close_matches(name.lower(), by_lowercase, n=1)
    return f"Did you mean {by_lowercase[matches[0]]!r}?" if matches else f"Choose from {format_list(candidates, 12)}."
