"""The result class and the linear algebra that the penalized linear regressions share."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from taskzoo.datasets import DataError, TaskData
from taskzoo.datasets.errors import format_list, format_value
from taskzoo.datasets.frames import get_column, to_table
from taskzoo.datasets.values import find_indices
from taskzoo.models.averaging.laplacian_penalty import sum_by_group
from taskzoo.models.averaging.sparse_solver import SINGULAR_TOLERANCE

#: A fold's training rows may not identify a coefficient. This ridge, relative to the diagonal, keeps it near zero.
FOLD_RIDGE = 1e-9


@dataclass(frozen=True, eq=False)
class LinearFit:
    """A linear model for each task, in the user's units.

    Attributes:
        coef: [task, input], with NaN for an input that a task does not have.
        shared: the coefficients of shared inputs.
        strength: the strength used.
    """

    coef: pd.DataFrame
    shared: pd.Series
    strength: float
    _encoders: tuple[TaskData, ...] = field(repr=False)

    def predict(self, frame: Any) -> pd.Series:
        """Return the fitted value of each row of `frame`, a table or TaskData, in row order."""
        table = frame.to_frame() if isinstance(frame, TaskData) else to_table(frame)
        labels = get_column(table, self._encoders[0].task)
        task_index = find_indices(labels, self.coef.index)
        if (task_index < 0).any():
            row = np.argmin(task_index)
            raise DataError(
                f"Row {format_value(table.index[row])} has the task {format_value(labels.iloc[row])}, which is not "
                f"among the fitted tasks {format_list(self.coef.index)}."
            )
        fitted = np.empty(len(table))
        for encoder in self._encoders:
            row_mask = (encoder.locate(self.coef.index) >= 0)[task_index]
            if row_mask.any():
                encoded = encoder.encode(table[row_mask])
                coef = self.coef[list(encoder.inputs)].to_numpy()[task_index[row_mask]]
                fitted[row_mask] = (encoded.x * coef).sum(1) + encoded.shared_x @ self.shared.to_numpy()
        return pd.Series(fitted, table.index, name=self._encoders[0].target)


def compute_cross_products(x: np.ndarray, columns: np.ndarray, task_index: np.ndarray, task_count: int) -> np.ndarray:
    """Return x' columns over the rows of each task in `task_index`, as [task_count, input, column]."""
    return np.stack([sum_by_group(task_index, values[:, None] * columns, task_count) for values in x.T], axis=1)


def build_ridge_matrix(ridge: float, input_count: int) -> np.ndarray:
    """Return `ridge` times the identity of size `input_count`, with zero for the intercept."""
    return np.diag(ridge * (np.arange(input_count) > 0))


class Singularity(NamedTuple):
    """The index of a singular matrix in a batch, and the last input with a large weight in its null vector."""

    group_index: int
    input_index: int


def find_singularity(gram: np.ndarray, diagonal: np.ndarray | None = None) -> Singularity | None:
    """Return the first singular matrix of `gram` [group, input, input], or None if there is none.

    The tolerance is relative to `diagonal` [group, input], which defaults to the diagonal of `gram`.
    """
    diagonal = gram.diagonal(axis1=1, axis2=2) if diagonal is None else diagonal
    scale = np.where(diagonal > 0, diagonal, 1.0) ** -0.5
    scaled = scale[:, :, None] * gram * scale[:, None, :]
    is_singular = (np.linalg.eigvalsh(scaled) < SINGULAR_TOLERANCE).any(1)
    if not is_singular.any():
        return None
    group_index = int(np.argmax(is_singular))
    null_weights = np.abs(np.linalg.eigh(scaled[group_index]).eigenvectors[:, 0])
    return Singularity(group_index, int(np.flatnonzero(null_weights > null_weights.max() / 2)[-1]))
