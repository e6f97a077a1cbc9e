"""Linear regression with a penalty on differences between fitted values, so that tasks may have different inputs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from taskzoo.datasets import DataError, TaskData
from taskzoo.datasets.errors import FILL_IN, format_value
from taskzoo.datasets.frames import get_column, to_table
from taskzoo.datasets.schema import to_names
from taskzoo.datasets.values import factorize, require_complete
from taskzoo.models.averaging.cross_validation import Loss, make_training_mask, select_penalty, split_folds
from taskzoo.models.averaging.laplacian_penalty import LaplacianPenalty, build_block_diagonal
from taskzoo.models.averaging.linear import (
    FOLD_RIDGE,
    LinearFit,
    build_ridge_matrix,
    compute_cross_products,
    find_singularity,
)
from taskzoo.models.averaging.parsing import key_by_task_index, parse_penalty, require_nonnegative
from taskzoo.models.averaging.sparse_solver import IndefiniteError, solve_positive_definite
from taskzoo.models.scaling import ColumnScaler
from taskzoo.models.similarity import Similarity, build_laplacian

#: The maximum ratio of the penalty's Hessian to that of the squared error, which leaves about five correct digits.
_MAX_STIFFNESS = 1e9

#: Maps the design matrix of a subset of rows, and that subset's mask, to the matrix of the penalty's quadratic form.
#: Auxiliary variables may follow the coefficients.
type _PenaltyBuilder = Callable[[sparse.csr_array, np.ndarray], sparse.csr_array]


def output_regression(
    frame: Any,
    *,
    task: str,
    target: str,
    inputs: str | Iterable[str] | Mapping[Any, Any],
    similarity: Any,
    strength: float | str = "cv",
    ridge: float = 0.0,
    seed: int = 0,
) -> LinearFit:
    """Return the minimizer of sum_i (y_i - f_i)^2 + strength sum_ij A_ij (f_i - f_j)^2, for fitted values f_i.

    Args:
        frame: a pandas, polars or pyarrow table. A column may be missing in the rows of tasks that do not use it.
        task: the name of the column of task labels.
        target: the name of the target column.
        inputs: the input columns of all tasks, or a mapping from each task to its columns. An intercept is added.
        similarity: the matrix A between rows. A column name gives weight 1 to rows with equal values in that column.
            An unlabeled matrix is in row order. A labeled matrix or an edge list refers to the index of `frame`.
        strength: a number, or "cv" to minimize the cross-validation error. Zero gives least squares for each task.
        ridge: the weight of the additional penalty sum_t |slopes_t|^2, on standardized inputs.
        seed: the random seed of the folds for "cv".
    """
    selected_strength = parse_penalty(strength, "strength")
    ridge = require_nonnegative(ridge, "ridge")
    table = to_table(frame)
    data = TaskData.from_frame(table, task=task, target=target)
    groups = [
        _TaskGroup(TaskData.from_frame(table[row_mask], task=task, target=target, inputs=names), row_mask, ridge)
        for names, row_mask in _group_rows_by_inputs(inputs, data).items()
    ]
    row_order = np.argsort(np.concatenate([np.flatnonzero(group.row_mask) for group in groups]))
    design = sparse.csr_array(sparse.block_diag([group.build_design() for group in groups], format="csr"))[row_order]
    y = data.y - data.y.mean()
    build_penalty, indefinite_message = _parse_row_similarity(similarity, table)

    def build_system(mask: np.ndarray, jitter: float) -> _WhitenedSystem:
        blocks = [group.build_whitening_basis(mask, jitter) for group in groups]
        basis = sparse.csr_array(sparse.block_diag(blocks, format="csr"))
        whitened_design = design[mask] @ basis
        penalty = sparse.csr_array(build_penalty(whitened_design, mask))
        return _WhitenedSystem(basis, penalty, whitened_design.T @ y[mask], indefinite_message)

    def build_fold_loss(test_rows: np.ndarray) -> Loss:
        training_system = build_system(make_training_mask(test_rows, len(y)), FOLD_RIDGE)
        test_design = design[test_rows]
        test_y = y[test_rows]
        return lambda strength: np.square(test_design @ training_system.solve(strength) - test_y).sum()

    system = build_system(np.ones(len(y), bool), 0.0)
    if selected_strength is None:
        folds = split_folds(np.column_stack([data.y, design.sum(axis=1)]), data.task_index, seed)
        fold_losses = [build_fold_loss(test_rows) for test_rows in folds]
        selected_strength = select_penalty(fold_losses, 1 / (system.compute_stiffness().mean() or 1.0))
    boundaries = np.cumsum([group.coefficient_count for group in groups])[:-1]
    group_coefs = np.split(system.solve(selected_strength), boundaries)
    frames = [group.unstandardize_coefficients(values) for group, values in zip(groups, group_coefs, strict=True)]
    coef = pd.concat(frames).reindex(data.tasks)
    coef.iloc[:, 0] += data.y.mean()
    return LinearFit(
        coef=coef,
        shared=pd.Series(dtype=float),
        strength=selected_strength,
        _encoders=tuple(group.data.take([]) for group in groups),
    )


@dataclass(frozen=True, eq=False)
class _WhitenedSystem:
    """The objective |u - rhs|^2 + strength u' penalty u, where the coefficients are `basis` u.

    `penalty` may have auxiliary variables after u.
    """

    basis: sparse.csr_array
    penalty: sparse.csr_array
    rhs: np.ndarray
    indefinite_message: str | None

    def compute_stiffness(self) -> np.ndarray:
        """Return the absolute diagonal of `penalty` for u. That of the squared error is 1."""
        return np.abs(self.penalty.diagonal()[: len(self.rhs)])

    def solve(self, strength: float) -> np.ndarray:
        """Return the coefficients that minimize the objective for `strength`."""
        if strength == 0:
            return self.basis @ self.rhs
        stiffness = self.compute_stiffness().max()
        if strength * stiffness > _MAX_STIFFNESS:
            raise IndefiniteError(
                f"The penalized system is too ill-conditioned for float64. Keep the strength below "
                f"{_MAX_STIFFNESS / stiffness:.1e}, at which the fit has already reached its limit."
            )
        size = len(self.rhs)
        pad_width = (0, self.penalty.shape[0] - size)
        matrix = strength * self.penalty + sparse.diags_array(np.pad(np.ones(size), pad_width))
        solution = solve_positive_definite(matrix, np.pad(self.rhs, pad_width)[:, None], self.indefinite_message)
        return self.basis @ solution[:size, 0]


class _TaskGroup:
    """Tasks that have the same inputs. `row_mask` selects their rows from the full table."""

    def __init__(self, data: TaskData, row_mask: np.ndarray, ridge: float) -> None:
        self.data = data
        self.row_mask = row_mask
        self.coefficient_count = data.n_tasks * len(data.inputs)
        raw_inputs = data.x[:, 1:]
        self.scaler = ColumnScaler.from_values(data.inputs[1:], raw_inputs)
        standardized_inputs = self.scaler.standardize(raw_inputs)
        self.x = np.column_stack([data.x[:, 0], standardized_inputs])
        self.ridge_matrix = build_ridge_matrix(ridge, len(data.inputs))
        # The penalty depends only on fitted values, so it cannot identify a coefficient that the task's rows do not.
        if singularity := find_singularity(self._compute_gram(row_mask)):
            raise DataError(
                f"The rows of task {format_value(data.tasks[singularity.group_index])} do not determine the "
                f"coefficient of {data.inputs[singularity.input_index]!r}. Remove that input for this task, or pass a "
                "positive ridge=."
            )

    def _compute_gram(self, mask: np.ndarray) -> np.ndarray:
        group_mask = mask[self.row_mask]
        x = self.x[group_mask]
        task_index = self.data.task_index[group_mask]
        return compute_cross_products(x, x, task_index, self.data.n_tasks) + self.ridge_matrix

    def build_design(self) -> sparse.bsr_array:
        """Return the design matrix of standardized inputs, with a block of columns for each task."""
        row_count = len(self.x)
        return sparse.bsr_array(
            (self.x[:, None, :], self.data.task_index, np.arange(row_count + 1)),
            shape=(row_count, self.coefficient_count),
        )

    def build_whitening_basis(self, mask: np.ndarray, jitter: float) -> sparse.bsr_array:
        """Return a basis in which the Gram matrix of the table rows in `mask`, plus the ridge, is the identity.

        This preconditions the iterative solver. `jitter` is added relative to the diagonal.
        """
        gram = self._compute_gram(mask)
        gram += jitter * np.maximum(gram, 1) * np.eye(gram.shape[1])
        return build_block_diagonal(np.linalg.inv(np.linalg.cholesky(gram)).mT)

    def unstandardize_coefficients(self, coef: np.ndarray) -> pd.DataFrame:
        """Return the flat standardized `coef` in raw units, as [task, input]."""
        raw_coef = coef.reshape(self.data.n_tasks, -1) @ self.scaler.build_raw_matrix().T
        return pd.DataFrame(raw_coef, self.data.tasks, list(self.data.inputs))


def _group_rows_by_inputs(inputs: Any, data: TaskData) -> dict[tuple[str, ...], np.ndarray]:
    """Return a row mask for each distinct tuple of input names."""
    if not isinstance(inputs, Mapping):
        return {tuple(to_names(inputs)): np.ones(data.n_rows, bool)}
    tasks_by_inputs: dict[tuple[str, ...], list[int]] = {}
    for task, names in key_by_task_index(inputs, "inputs", data.tasks, np.ones(data.n_tasks, bool)).items():
        tasks_by_inputs.setdefault(tuple(to_names(names)), []).append(task)
    return {names: np.isin(data.task_index, tasks) for names, tasks in tasks_by_inputs.items()}


def _parse_row_similarity(similarity: Any, table: pd.DataFrame) -> tuple[_PenaltyBuilder, str | None]:
    """Return the function that builds the penalty, and the error message for an indefinite system."""
    if isinstance(similarity, str):
        column = get_column(table, similarity)
        require_complete(column, FILL_IN)
        codes, _ = factorize(column)

        def build_group_penalty(design: sparse.csr_array, mask: np.ndarray) -> sparse.csr_array:
            # Over a group of n rows, sum_ij (f_i - f_j)^2 = min_c 2 sum_i (sqrt(n) f_i - c / sqrt(n))^2.
            _, group_index, sizes = np.unique(codes[mask], return_inverse=True, return_counts=True)
            row_sizes = sizes[group_index]
            indicator = sparse.csr_array((row_sizes**-0.5, group_index, np.arange(len(group_index) + 1)))
            scaled_design = sparse.diags_array(row_sizes**0.5) @ design
            gram = scaled_design.T @ scaled_design
            sums = indicator.T @ scaled_design
            if design.shape[1] ** 2 <= design.nnz:
                return 2 * (gram - sums.T @ sums)
            # With many tasks, eliminating each group's c would cause fill-in, so it stays as an auxiliary variable.
            return 2 * sparse.block_array([[gram, -sums.T], [-sums, sparse.eye_array(len(sizes))]])

        return build_group_penalty, None
    weights = Similarity.from_value(similarity).get_matrix(table.index, "row")

    def build_pair_penalty(design: sparse.csr_array, mask: np.ndarray) -> sparse.csr_array:
        return 2 * (design.T @ build_laplacian(weights[mask][:, mask]) @ design)

    penalty = LaplacianPenalty.from_similarity(Similarity(None, weights), table.index, "row")
    return build_pair_penalty, penalty.indefinite_message
