"""The points at which a local regression is evaluated: a grid or arbitrary points."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial import KDTree

from taskzoo.datasets import DataError
from taskzoo.datasets.errors import format_list, format_value
from taskzoo.models.averaging.parsing import LabeledArray, argsort_rows
from taskzoo.models.checks import require_integer

#: The size of a grid is exponential in the number of inputs, so without a limit a mistake could exhaust memory.
MAX_GRID_POINTS = 5_000_000


@dataclass(frozen=True, eq=False)
class QueryPoints:
    """`values` is [query, input], labeled by `index`. A grid also has `axes`, and its points are in row-major order."""

    values: np.ndarray
    index: pd.Index
    axes: tuple[np.ndarray, ...] | None = None

    @classmethod
    def from_arguments(cls, at: Any, grid: Any, inputs: LabeledArray) -> Self:
        """Return the points that `at` or `grid` specifies, in the columns of `inputs`. Exactly one must be None."""
        if (at is None) == (grid is None):
            raise DataError("Give query points either as at= or as grid=.")
        if grid is None:
            points = inputs.parse_like(at, "at")
            return cls(points.values, points.index)
        axes = _parse_axes(grid, inputs)
        point_count = np.prod([len(axis) for axis in axes], dtype=float)
        if point_count > MAX_GRID_POINTS:
            raise DataError(
                f"The grid has {point_count:,.0f} points, above {MAX_GRID_POINTS:,}. Use fewer, or give at=."
            )
        index = pd.MultiIndex.from_product(axes, names=inputs.columns)
        return cls(index.to_frame().to_numpy(), index if len(axes) > 1 else index.get_level_values(0), axes)

    def build_adjacency(self, input_scale: np.ndarray) -> sparse.csr_array:
        """Return the adjacency matrix of the grid, or otherwise of each point's 2 x inputs nearest neighbors.

        Distances are measured after division by `input_scale`.
        """
        if self.axes is not None:
            chains = [sparse.eye_array(len(axis), k=1) + sparse.eye_array(len(axis), k=-1) for axis in self.axes]
            return sparse.csr_array(reduce(sparse.kronsum, chains[::-1]))
        point_count = len(self.values)
        order = argsort_rows(self.values)
        points = self.values[order] / input_scale
        # The query also returns each point itself.
        neighbor_count = min(2 * len(input_scale) + 1, point_count)
        _, nearest = KDTree(points).query(points, neighbor_count)
        sources = np.repeat(order, neighbor_count)
        targets = order[nearest].ravel()
        return sparse.csr_array((np.ones(len(targets)), (sources, targets)), shape=(point_count, point_count))


def _parse_axes(grid: Any, inputs: LabeledArray) -> tuple[np.ndarray, ...]:
    names = list(inputs.columns)
    if isinstance(grid, Mapping):
        axes_by_name = {str(name): axis for name, axis in grid.items()}
        if set(axes_by_name) != set(names):
            raise DataError(
                f"The grid has the axes {format_list(axes_by_name)}, but the inputs are {format_list(names)}."
            )
        grid = [axes_by_name[name] for name in names]
    elif not isinstance(grid, list | tuple) or (len(names) == 1 < len(grid) and all(map(np.isscalar, grid))):
        grid = [grid] * len(names)
    if len(grid) != len(names):
        raise DataError(f"The grid has {len(grid)} axes for the inputs {format_list(names)}. Give one for each.")
    axes = []
    for name, axis, column in zip(names, grid, inputs.values.T, strict=True):
        if np.ndim(axis) == 0:
            if column.min() == column.max():
                raise DataError(f"The input {format_value(name)} is constant, so no grid spans it. Remove it.")
            axis = np.linspace(column.min(), column.max(), require_integer("A number of grid points", axis, 2))
        values = LabeledArray.from_value(axis, f"grid[{name!r}]").values
        coordinates = values[:, 0]
        spacings = np.diff(coordinates)
        if values.shape[1] > 1 or len(coordinates) < 2 or (spacings <= 0).any():
            raise DataError(f"The grid's axis for {format_value(name)} must be two or more increasing numbers.")
        axes.append(coordinates)
    return tuple(axes)
