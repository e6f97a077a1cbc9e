"""Converters and validators for the parameters of models, priors and methods."""

from numbers import Integral
from typing import Any

import numpy as np
from jax.core import Tracer

from taskzoo.datasets import DataError


def to_float(value: Any) -> Any:
    """Return `value` as a float or a float array, so that 1 and 1.0 share a compiled program. Tracers are unchanged."""
    if isinstance(value, Tracer):
        return value
    return float(value) if np.ndim(value) == 0 else np.array(value, dtype=float)


def check_positive(instance: object, *fields: str) -> None:
    """Raise `ValueError` unless each attribute of `instance` in `fields` is positive and finite, or a tracer."""
    for field in fields:
        value = getattr(instance, field)
        if not isinstance(value, Tracer) and not np.all(np.isfinite(value) & (np.asarray(value) > 0)):
            raise ValueError(f"{type(instance).__name__}: {field} must be positive and finite, not {value!r}.")


def require_integer(name: str, value: Any, minimum: int) -> int:
    """Return `value` as an int. Raise `DataError` about the parameter `name` unless it is an integer >= `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise DataError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def check_count(instance: object, field: str, minimum: int = 1) -> None:
    """Raise `DataError` unless the attribute `field` of `instance` is an integer of at least `minimum`."""
    require_integer(f"{type(instance).__name__}: {field}", getattr(instance, field), minimum)


def check_choice(name: str, value: object, *choices: object) -> None:
    """Raise `ValueError` about the parameter `name` unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
