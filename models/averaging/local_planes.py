"""Single-task local linear regression, reduced to an estimate and its precision at each query point."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial import KDTree

#: The maximum number of elements in a block of neighbors' inputs and targets.
_BLOCK_ELEMENTS = 2**20


@dataclass(frozen=True, eq=False)
class LocalPlanes:
    """A plane at each query point, and its least-squares objective as a function of its value, profiled over slopes.

    Attributes:
        values: [query, output].
        slopes: [query, input, output].
        precision: [query]. Changing a value by e increases the profiled objective by precision e^2.
        slope_sensitivity: [query, input]. The optimal slopes then change by slope_sensitivity e.
    """

    values: np.ndarray
    slopes: np.ndarray
    precision: np.ndarray
    slope_sensitivity: np.ndarray

    def compute_slopes(self, values: np.ndarray) -> np.ndarray:
        """Return the optimal slopes of planes that are constrained to have `values` [query, output]."""
        return self.slopes + self.slope_sensitivity[:, :, None] * (values - self.values)[:, None, :]


@dataclass(frozen=True, eq=False)
class Neighborhoods:
    """The central moments of the `neighbor_count` rows nearest to each query point.

    Attributes:
        global_slopes: [input, output], the least-squares slopes over all rows.
        query_offset: [query, input], the query point minus the neighbors' mean input.
        target_mean: [query, output], the neighbors' mean target.
        eigenvalues, eigenvectors: those of the neighbors' centered x'x.
        cross_products: [query, input, output], x' times the residuals under `global_slopes`.
        radius: [query], the distance to the farthest neighbor.
    """

    neighbor_count: int
    global_slopes: np.ndarray
    query_offset: np.ndarray
    target_mean: np.ndarray
    eigenvalues: np.ndarray
    eigenvectors: np.ndarray
    cross_products: np.ndarray
    radius: np.ndarray

    @classmethod
    def from_rows(cls, x: np.ndarray, y: np.ndarray, queries: np.ndarray, neighbor_count: int) -> Self:
        """Return the moments of the `neighbor_count` rows of `x` and `y` nearest to each of `queries`."""
        neighbor_count = min(neighbor_count, len(x))
        tree = KDTree(x)
        global_slopes = np.linalg.lstsq(x - x.mean(0), y - y.mean(0))[0]
        block_size = max(1, _BLOCK_ELEMENTS // (neighbor_count * (x.shape[1] + y.shape[1])))
        blocks = []
        for start in range(0, len(queries), block_size):
            block = queries[start : start + block_size]
            distances, rows = (array.reshape(len(block), neighbor_count) for array in tree.query(block, neighbor_count))
            inputs = x[rows]
            targets = y[rows]
            input_mean = inputs.mean(1)
            target_mean = targets.mean(1)
            inputs -= input_mean[:, None]
            cross_products = inputs.mT @ (targets - target_mean[:, None] - inputs @ global_slopes)
            eigenvalues, eigenvectors = np.linalg.eigh(inputs.mT @ inputs)
            radius = distances[:, -1].copy()
            blocks.append((block - input_mean, target_mean, eigenvalues, eigenvectors, cross_products, radius))
        return cls(neighbor_count, global_slopes, *map(np.concatenate, zip(*blocks, strict=True)))

    def fit_planes(self, tikhonov: float) -> LocalPlanes:
        """Return the plane at each query point z that minimizes

        sum_i (y_i - value - slopes . (x_i - z))^2 + tikhonov |slopes - global slopes|^2.
        """
        # In a direction in which the neighbors do not vary, the slope is global and the value has almost no precision.
        max_eigenvalue = self.eigenvalues[:, -1:]
        squared_radius = np.square(self.radius)[:, None]
        tolerance = 1e-12 * np.maximum(max_eigenvalue, squared_radius)
        eigenvalues = np.where(self.eigenvalues > tolerance, self.eigenvalues, 0.0)
        min_eigenvalue = np.where(tolerance > 0, tolerance, 1.0 if tikhonov == 0 else 0.0)
        inverse = 1 / np.maximum(eigenvalues + tikhonov, min_eigenvalue)
        pseudoinverse = inverse * (eigenvalues > 0)
        rotated_products = self.eigenvectors.mT @ self.cross_products
        slopes = self.global_slopes + self.eigenvectors @ (pseudoinverse[..., None] * rotated_products)
        rotated_offset = self.eigenvectors.mT @ self.query_offset[..., None]
        solved_offset = (self.eigenvectors @ (inverse[..., None] * rotated_offset))[..., 0]
        leverage = 1 / self.neighbor_count + (solved_offset * self.query_offset).sum(1)
        precision = 1 / leverage
        values = self.target_mean + (self.query_offset[:, None] @ slopes)[:, 0]
        return LocalPlanes(values, slopes, precision, slope_sensitivity=solved_offset * precision[:, None])
