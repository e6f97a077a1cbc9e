"""Formatting of the equations that priors, likelihoods and models print."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np


def format_number(value: Any) -> str:
    """Return the hyperparameter `value`, a scalar or one number per coefficient, with four significant digits."""
    return f"{value:.4g}" if np.ndim(value) == 0 else f"({', '.join(map(format_number, value))})"


def format_normal(name: str, scale: Any, mean: Any = 0) -> str:
    """Return the equation `name` ~ N(`mean`, `scale`^2). `mean` is numeric or the name of a variable."""
    return f"{name} ~ N({mean if isinstance(mean, str) else format_number(mean)}, {format_number(scale)}^2)"


def format_half_normal(name: str, scale: Any) -> str:
    """Return the equation `name` ~ HalfNormal(`scale`)."""
    return f"{name} ~ HalfNormal({format_number(scale)})"


def align_equations(lines: Iterable[str]) -> list[str]:
    """Return `lines`, indented so that the first ~ or = of every line is in the same column."""
    equations = [re.split(r" (?=[~=] )", line, maxsplit=1) for line in lines]
    width = max(len(sides[0]) for sides in equations if len(sides) == 2)
    return [f"{sides[0]:>{width}} {sides[1]}" if len(sides) == 2 else sides[0] for sides in equations]
