"""Linear regression with a penalty on the differences between tasks' coefficients."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from taskzoo.datasets import DataError, TaskData
from taskzoo.datasets.errors import format_list, format_value
from taskzoo.models.averaging.cross_validation import Loss, make_training_mask, select_penalty, split_folds
from taskzoo.models.averaging.laplacian_penalty import LaplacianPenalty, parse_similarity, sum_by_group
from taskzoo.models.averaging.linear import (
    FOLD_RIDGE,
    LinearFit,
    build_ridge_matrix,
    compute_cross_products,
    find_singularity,
)
from taskzoo.models.averaging.parsing import parse_penalty, require_nonnegative
from taskzoo.models.scaling import ColumnScaler


def regression(
    data: TaskData,
    similarity: Any = "constant",
    *,
    strength: float | str = "cv",
    ridge: float = 0.0,
    standardize: bool = True,
    seed: int = 0,
) -> LinearFit:
    """Return the minimizer of sum_ti (y_ti - coef_t . x_ti)^2 + strength sum_rs A_rs |coef_r - coef_s|^2.

    Args:
        data: the training data. Each shared input has one unpenalized coefficient for all tasks.
        similarity: the matrix A, or "constant" for the penalty strength sum_t |coef_t - mean coef|^2.
        strength: a number, or "cv" to minimize the cross-validation error. Zero gives least squares for each task.
        ridge: the weight of the additional penalty sum_t |slopes_t|^2.
        standardize: whether the penalties apply to standardized inputs, which makes them independent of units.
        seed: the random seed of the folds for "cv".
    """
    if not isinstance(data, TaskData):
        raise DataError(f"Expected a TaskData, not {type(data).__name__}. Build one with TaskData.from_frame.")
    if data.n_rows == 0 or np.isnan(data.y).any():
        raise DataError(f"The data has no values of the target {data.target!r}. Give it rows with targets.")
    if data.task_features:
        warnings.warn(f"regression does not use the task features {format_list(data.task_features)}.", stacklevel=2)
    penalty = LaplacianPenalty.from_similarity(parse_similarity(similarity, "constant"), data.tasks)
    selected_strength = parse_penalty(strength, "strength")
    ridge_matrix = build_ridge_matrix(require_nonnegative(ridge, "ridge"), len(data.inputs))
    raw_inputs = data.x[:, 1:]
    # A scaler that is fitted to zero rows is the identity.
    input_scaler = ColumnScaler.from_values(data.inputs[1:], raw_inputs if standardize else raw_inputs[:0])
    shared_scaler = ColumnScaler.from_values(data.shared, data.shared_x)
    standardized_inputs = input_scaler.standardize(raw_inputs)
    x = np.column_stack([data.x[:, 0], standardized_inputs])
    shared_and_target = np.column_stack([shared_scaler.standardize(data.shared_x), data.y - data.y.mean()])
    equations = _NormalEquations.from_rows(x, shared_and_target, data.task_index, data.n_tasks, ridge_matrix)
    _require_identified(equations.gram, np.arange(data.n_tasks) if selected_strength == 0 else penalty.component, data)
    if selected_strength is None:
        diagonal = equations.gram.diagonal(axis1=1, axis2=2).mean(0)
        fold_ridge = ridge_matrix + np.diag(FOLD_RIDGE * diagonal)

        def build_fold_loss(test_rows: np.ndarray) -> Loss:
            mask = make_training_mask(test_rows, data.n_rows)
            training_equations = _NormalEquations.from_rows(
                x[mask], shared_and_target[mask], data.task_index[mask], data.n_tasks, fold_ridge
            )
            test_x = x[test_rows]
            test_tasks = data.task_index[test_rows]
            test_shared = shared_and_target[test_rows, :-1]
            test_y = shared_and_target[test_rows, -1]

            def compute_loss(strength: float) -> float:
                solution = training_equations.solve(penalty, strength)
                task_terms = test_x * solution.task_coef[test_tasks]
                residuals = task_terms.sum(1) + test_shared @ solution.shared_coef - test_y
                return np.square(residuals).sum()

            return compute_loss

        folds = split_folds(np.column_stack([data.y, data.x, data.shared_x]), data.task_index, seed)
        fold_losses = [build_fold_loss(test_rows) for test_rows in folds]
        selected_strength = select_penalty(fold_losses, np.median(diagonal) / penalty.mean_degree)
    solution = equations.solve(penalty, selected_strength)
    shared_diagonal = equations.shared_gram.diagonal()[None, :-1]
    if singularity := find_singularity(solution.shared_precision[None], shared_diagonal):
        name = data.shared[singularity.input_index]
        raise DataError(f"The shared input {name!r} is a linear combination of other inputs. Remove it.")
    coef = solution.task_coef @ input_scaler.build_raw_matrix().T
    shared_coef = shared_scaler.build_raw_matrix()[:, 1:] @ solution.shared_coef
    coef[:, 0] += data.y.mean() + shared_coef[0]
    return LinearFit(
        coef=pd.DataFrame(coef, data.tasks, list(data.inputs)),
        shared=pd.Series(shared_coef[1:], list(data.shared)),
        strength=selected_strength,
        _encoders=(data.take([]),),
    )


class _Solution(NamedTuple):
    task_coef: np.ndarray
    shared_coef: np.ndarray
    #: The precision of `shared_coef` after `task_coef` is eliminated.
    shared_precision: np.ndarray


@dataclass(frozen=True, eq=False)
class _NormalEquations:
    """The blocks of the normal equations, where w holds the shared inputs and then the target.

    Attributes:
        gram: [task, input, input], each task's x'x plus the ridge.
        cross_products: [task, input, column], each task's x'w.
        shared_gram: [column, column], w'w over all rows.
    """

    gram: np.ndarray
    cross_products: np.ndarray
    shared_gram: np.ndarray

    @classmethod
    def from_rows(
        cls, x: np.ndarray, w: np.ndarray, task_index: np.ndarray, task_count: int, ridge_matrix: np.ndarray
    ) -> Self:
        return cls(
            gram=compute_cross_products(x, x, task_index, task_count) + ridge_matrix,
            cross_products=compute_cross_products(x, w, task_index, task_count),
            shared_gram=w.T @ w,
        )

    def solve(self, penalty: LaplacianPenalty, strength: float) -> _Solution:
        """Return the coefficients under `strength` times `penalty`, by block elimination of the task coefficients."""
        projections = penalty.solve(self.gram, self.cross_products, strength)
        explained = np.tensordot(self.cross_products, projections, ([0, 1], [0, 1]))
        schur_complement = self.shared_gram - explained
        shared_precision = schur_complement[:-1, :-1]
        shared_coef = np.linalg.lstsq(shared_precision, schur_complement[:-1, -1])[0]
        task_coef = projections[..., -1] - projections[..., :-1] @ shared_coef
        return _Solution(task_coef, shared_coef, shared_precision)


def _require_identified(gram: np.ndarray, component: np.ndarray, data: TaskData) -> None:
    """The penalty is invariant to a common shift of a connected component, so its pooled `gram` must be nonsingular."""
    if singularity := find_singularity(sum_by_group(component, gram, component.max() + 1)):
        members = data.tasks[component == singularity.group_index]
        subject = f"task {format_value(members[0])}" if len(members) == 1 else f"tasks {format_list(members)}"
        suggestion = "connect the task to others with a positive strength, " if len(members) == 1 else ""
        raise DataError(
            f"The rows of {subject} do not determine the coefficient of {data.inputs[singularity.input_index]!r}. "
            f"Remove that input, {suggestion}or pass a positive ridge=."
        )
