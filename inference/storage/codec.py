"""Values as a JSON document and a block of array bytes, and back.

Decoding calls only the constructors that are listed here, so a file can run no code. The type tags and the order of
their parts belong to every saved format, and must not change.
"""

import datetime
import decimal
import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from taskzoo.datasets.messages import Message, Segment

_ARRAY_KINDS = "biufmM"


@dataclass(frozen=True)
class Record:
    """An object of the saved format, before it is built: its type name and its values by key."""

    name: str
    fields: dict[str, Any]


def _split_column(column: pd.Index | pd.Series) -> Any:
    """Return a NumPy array or a categorical, or else the tuple (codes, levels, whether the dtype is object)."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.array
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in _ARRAY_KINDS:
        return column.to_numpy()
    codes, levels = pd.factorize(column, use_na_sentinel=False)
    return codes, tuple(levels.tolist()), column.dtype == object


def _build_column(values: Any) -> Any:
    if not isinstance(values, tuple):
        return values
    codes, levels, is_object = values
    return pd.Index(list(levels), dtype=object if is_object else None, tupleize_cols=False)[codes]


def _build_frame(index: pd.Index, columns: dict[str, Any]) -> pd.DataFrame:
    return pd.DataFrame({name: _build_column(values) for name, values in columns.items()}).set_axis(index)


def _build_timestamp(text: str, time_zone: str | None, unit: Any) -> pd.Timestamp:
    timestamp = pd.Timestamp(text).as_unit(unit)
    return timestamp.tz_convert(time_zone) if time_zone else timestamp


class _ValueType(NamedTuple):
    python_type: Any
    split: Callable[[Any], Any]
    build: Callable[..., Any]


#: By tag. Subclasses precede their base classes.
_VALUE_TYPES = {
    "missing": _ValueType(type(pd.NA) | type(pd.NaT), lambda _: (), lambda: None),
    "Message": _ValueType(
        Message, lambda x: x.segments, lambda *segments: Message(Segment(*segment) for segment in segments)
    ),
    "Timestamp": _ValueType(
        pd.Timestamp, lambda x: (x.isoformat(), getattr(x.tz, "key", None), x.unit), _build_timestamp
    ),
    "datetime": _ValueType(datetime.datetime, lambda x: (x.isoformat(),), datetime.datetime.fromisoformat),
    "date": _ValueType(datetime.date, lambda x: (x.isoformat(),), datetime.date.fromisoformat),
    "time": _ValueType(datetime.time, lambda x: (x.isoformat(),), datetime.time.fromisoformat),
    "Timedelta": _ValueType(
        datetime.timedelta, lambda x: (np.array([pd.Timedelta(x).asm8]),), lambda x: pd.Timedelta(x[0])
    ),
    "Period": _ValueType(
        pd.Period, lambda x: (x.ordinal, x.freqstr), lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq)
    ),
    "Interval": _ValueType(pd.Interval, lambda x: (x.left, x.right, x.closed), pd.Interval),
    "Decimal": _ValueType(decimal.Decimal, lambda x: (str(x),), decimal.Decimal),
    "UUID": _ValueType(uuid.UUID, lambda x: (x.hex,), uuid.UUID),
    "bytes": _ValueType(bytes, lambda x: (x.hex(),), bytes.fromhex),
    "tuple": _ValueType(tuple | list, lambda x: x, lambda *items: items),
    "dict": _ValueType(dict, lambda x: x.items(), lambda *pairs: dict(pairs)),
    "Categorical": _ValueType(pd.Categorical, lambda x: (x.codes, x.categories, x.ordered), pd.Categorical.from_codes),
    "MultiIndex": _ValueType(
        pd.MultiIndex,
        lambda x: map(x.get_level_values, range(x.nlevels)),
        lambda *levels: pd.MultiIndex.from_arrays(levels),
    ),
    "Index": _ValueType(
        pd.Index,
        lambda x: (_split_column(x), x.name),
        lambda values, name: pd.Index(_build_column(values), name=name),
    ),
    "DataFrame": _ValueType(
        pd.DataFrame, lambda x: (x.index, {name: _split_column(x[name]) for name in x}), _build_frame
    ),
    "csr_array": _ValueType(
        sparse.csr_array,
        lambda x: ((x.data, x.indices, x.indptr), x.shape),
        lambda arrays, shape: sparse.csr_array(arrays, shape),
    ),
}


def encode_value(value: Any) -> tuple[bytes, bytearray]:
    """Return `value` as JSON text, and the bytes of the arrays that the text points to."""
    block = bytearray()

    def encode_node(node: Any) -> Any:
        if isinstance(node, np.generic):
            node = node.item() if node.dtype.kind not in "mM" else pd.Index([node])[0]
        if node is None or type(node) in (bool, int, float, str):
            return node
        if isinstance(node, np.ndarray) and node.dtype.kind in _ARRAY_KINDS:
            start = len(block)
            order: Any = "F" if node.flags.fnc else "C"
            block.extend(node.tobytes(order))
            return {"array": node.dtype.str, "shape": node.shape, "order": order, "start": start}
        if isinstance(node, Record):
            return {"record": node.name, "fields": {key: encode_node(child) for key, child in node.fields.items()}}
        for tag, value_type in _VALUE_TYPES.items():
            if isinstance(node, value_type.python_type):
                return {"value": tag, "parts": [encode_node(child) for child in value_type.split(node)]}
        raise TypeError(
            f"A fit that holds {node!r}, of type {type(node).__name__}, cannot be saved. "
            "Use text, numbers or dates as labels, and a built-in likelihood and method."
        )

    return json.dumps(encode_node(value)).encode(), block


def decode_value(json_text: bytes, block: Any) -> Any:
    """Return the value for which `encode_value` gave `json_text` and the buffer `block`."""

    def decode_node(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if "array" in node:
            flat = np.frombuffer(block, node["array"], int(np.prod(node["shape"])), node["start"])
            return flat.copy().reshape(node["shape"], order=node["order"])
        if "record" in node:
            return Record(node["record"], {key: decode_node(child) for key, child in node["fields"].items()})
        return _VALUE_TYPES[node["value"]].build(*map(decode_node, node["parts"]))

    return decode_node(json.loads(json_text))
