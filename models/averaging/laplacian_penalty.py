"""The graph Laplacian penalty that the estimators share, and the solver of the penalized quadratic objective."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from taskzoo.datasets import DataError
from taskzoo.datasets.errors import format_value, suggest_name
from taskzoo.models.averaging.sparse_solver import solve_positive_definite
from taskzoo.models.similarity import Similarity, build_laplacian


def parse_similarity(value: Any, *valid_names: str) -> Similarity | str:
    """Return `value` if it is one of `valid_names`, or as a `Similarity` if it is not a string."""
    if not isinstance(value, str):
        return Similarity.from_value(value)
    if value not in valid_names:
        raise DataError(f"There is no similarity named {value!r}. {suggest_name(value, valid_names)}")
    return value


def sum_by_group(group_index: np.ndarray, values: np.ndarray, group_count: int) -> np.ndarray:
    """Return the sums of `values` [row, ...] over rows with equal `group_index`, as [group_count, ...]."""
    row_count = len(group_index)
    indicator = sparse.csc_array(
        (np.ones(row_count), group_index, np.arange(row_count + 1)), shape=(group_count, row_count)
    )
    column_count = np.prod(values.shape[1:], dtype=int)
    sums = indicator @ values.reshape(row_count, column_count)
    return sums.reshape(group_count, *values.shape[1:])


def build_block_diagonal(blocks: np.ndarray) -> sparse.bsr_array:
    """Return the sparse block-diagonal matrix of `blocks` [task, input, input]."""
    return sparse.bsr_array((blocks, np.arange(len(blocks)), np.arange(len(blocks) + 1)))


@dataclass(frozen=True, eq=False)
class LaplacianPenalty:
    """The penalty m' Q m = sum_rs A_rs (m_r - m_s)^2, so that Q = 2 L for the Laplacian L of the similarity A.

    Attributes:
        matrix: Q, or None for the penalty sum_t (m_t - mean m)^2, which has A = 1 / (2 T) for all pairs.
        component: [task], the index of each task's connected component.
        mean_degree: the mean over tasks of 2 sum_s |A_rs|, which sets the scale of strengths.
        negative_edge: a description of the most negative similarity for error messages, or None if there is none.
    """

    matrix: sparse.csr_array | None
    component: np.ndarray
    mean_degree: float = 1.0
    negative_edge: str | None = None

    @classmethod
    def from_similarity(cls, similarity: Similarity | str, tasks: pd.Index, node_kind: str = "task") -> Self:
        """Return the penalty of `similarity` in the order of `tasks`, which error messages call `node_kind`.

        A named similarity has the same value for all pairs.
        """
        if isinstance(similarity, str):
            return cls(matrix=None, component=np.zeros(len(tasks), np.intp))
        weights = similarity.get_matrix(tasks, node_kind)
        negative_edge = None
        if (weights.data < 0).any():
            edge = np.argmin(weights.data)
            source, target = (format_value(tasks[nodes[edge]]) for nodes in weights.tocoo().coords)
            negative_edge = f"negative similarity {weights.data[edge]:g} between {node_kind}s {source} and {target}"
        mean_degree = 2 * np.abs(weights.data).sum() / len(tasks)
        _, component = connected_components(weights, directed=False)
        return cls(2 * build_laplacian(weights), component, mean_degree or 1.0, negative_edge)

    @property
    def indefinite_message(self) -> str | None:
        """The error message for an indefinite penalized system, or None if no similarity is negative."""
        return self.negative_edge and (
            f"The {self.negative_edge} outweighs the data, so the objective has no minimum: its system is not positive "
            "definite. Lower the strength, or move the negative similarities toward zero."
        )

    def solve(self, precision: np.ndarray, information: np.ndarray, strength: float) -> np.ndarray:
        """Return the minimizer of sum_t (m_t' J_t m_t - 2 h_t' m_t) + strength m' (Q x I) m for each column of h.

        `precision` is J as [task, input, input]. `information` is h as [task, input, column], like the result.
        The sum of J over each connected component must be positive definite.
        """
        task_count, input_count, _ = information.shape
        if self.matrix is None:
            # m_t = (J_t + strength)^-1 (h_t + strength c), where c is the mean of the m_t.
            regularized = precision + strength * np.eye(input_count)
            inverse = 1 / regularized if input_count == 1 else np.linalg.inv(regularized)
            multiply = np.multiply if input_count == 1 else np.matmul
            data_term = multiply(inverse, information)
            grand_mean = np.linalg.solve(multiply(inverse, precision).sum(0), data_term.sum(0))
            return data_term + multiply(inverse, strength * grand_mean)
        offset = self._pool_stiff_components(precision, information, strength)
        penalty = self.matrix
        if input_count > 1:
            penalty = sparse.kron(penalty, sparse.eye_array(input_count), format="csr")
        system = build_block_diagonal(precision).tocsr() + strength * penalty
        rhs = (information - precision @ offset).reshape(task_count * input_count, -1)
        return offset + solve_positive_definite(system, rhs, self.indefinite_message).reshape(information.shape)

    def _pool_stiff_components(self, precision: np.ndarray, information: np.ndarray, strength: float) -> np.ndarray:
        """Return the pooled estimate for tasks in components where the penalty dominates, and zero elsewhere.

        A component's mean is in the null space of the penalty, so it is lost to rounding unless it is subtracted first.
        Elsewhere it is not subtracted, which preserves the relative accuracy of small positive solutions.
        """
        assert self.matrix is not None
        component_count = self.component.max() + 1
        pooled_precision = sum_by_group(self.component, precision, component_count)
        pooled_information = sum_by_group(self.component, information, component_count)
        penalty_trace = strength * np.bincount(self.component, self.matrix.diagonal())
        is_stiff = penalty_trace > 1e3 * pooled_precision.diagonal(axis1=1, axis2=2).min(1)
        stiff_precision = pooled_precision[is_stiff]
        stiff_information = pooled_information[is_stiff]
        estimates = np.zeros((component_count, *information.shape[1:]))
        estimates[is_stiff] = np.linalg.solve(stiff_precision, stiff_information)
        return estimates[self.component]

    def shrink_values(self, precision: np.ndarray, values: np.ndarray, strength: float) -> np.ndarray:
        """Return the minimizer of sum_t precision_t (m_t - values_t)^2 + strength m' Q m for each column of `values`.

        `values` is [task, column]. A task with zero `precision` gets the weighted mean of its neighbors' estimates,
        as a limit if `strength` is zero. If its component has no data, it gets the mean of the observed `values`.
        """
        has_data = precision > 0
        if strength == 0:
            if has_data.all():
                return values
            limit_strength = 1e-14 * precision[has_data].min() / self.mean_degree
            limit_values = self.shrink_values(precision, values, limit_strength)
            return np.where(has_data[:, None], values, limit_values)
        if not has_data.all():
            observed_mean = values[has_data].mean(0)
            values = np.where(has_data[:, None], values, observed_mean)
            precision = np.where(self.find_unreachable(has_data), precision.max(), precision)
        information = precision[:, None] * values
        return self.solve(precision[:, None, None], information[:, None], strength)[:, 0]

    def find_unreachable(self, has_data: np.ndarray) -> np.ndarray:
        """Return a mask of the tasks whose connected component has no task for which `has_data` is true."""
        return (np.bincount(self.component, has_data) == 0)[self.component]
