"""Gaussian models of tasks for which only the sums of squares and cross products are available.

A square root of each task's Gram matrix gives pseudo-observations with the same sums. They differ from the original
rows in their count only.
"""

from dataclasses import replace

import numpy as np

from taskzoo.datasets import DataError, TaskSums
from taskzoo.models.likelihoods import Gaussian
from taskzoo.models.model import Model
from taskzoo.models.scaling import ColumnScaler
from taskzoo.models.standardized import StandardizedData


def _resolve_model(model: Model, sums: TaskSums) -> Model:
    """Return `model` resolved for `sums`, with the scaling that the original rows would give."""
    data = sums.data
    resolved = model.resolve(data)
    likelihood = resolved.resolved_likelihood
    is_linear = model.hidden is None or model.hidden.is_linear
    if not (isinstance(likelihood, Gaussian) and likelihood.learns_noise and is_linear):
        raise DataError(
            "TaskSums suffice only for a Gaussian likelihood with learned noise and no tanh layer. Read the rows into "
            "TaskData or, to treat two values as numbers, pass likelihood=tz.likelihoods.Gaussian()."
        )
    if model.standardize is not True:
        return resolved
    # The columns are the intercept, the inputs, the shared inputs and the target, each minus `sums.origin`.
    second_moments = sums.products.sum(0) / sums.n_rows
    mean = sums.origin + second_moments[0]
    variance = np.diag(second_moments) - second_moments[0] ** 2
    input_count = len(data.inputs)

    def build_scaler(names: tuple[str, ...], columns: slice) -> ColumnScaler:
        return ColumnScaler.from_moments(names, mean[columns], variance[columns])

    target = build_scaler((), slice(-1, None))
    scaling = replace(
        resolved.scaling,
        inputs=build_scaler(data.inputs[1:], slice(1, input_count)),
        shared=build_scaler(data.shared, slice(input_count, -1)),
        center=target.center[0],
        scale=target.scale[0],
    )
    return replace(resolved, standardize=scaling)


def build_pseudo_observations(model: Model, sums: TaskSums) -> tuple[Model, StandardizedData]:
    """Return `model` resolved for `sums`, and standardized pseudo-observations that reproduce `sums`."""
    model = _resolve_model(model, sums)
    data = sums.data
    scaling = model.scaling
    input_count = len(data.inputs)
    column_count = len(sums.origin)
    center = np.r_[0.0, scaling.inputs.center, scaling.shared.center, scaling.center]
    scale = np.r_[1.0, scaling.inputs.scale, scaling.shared.scale, scaling.scale]
    # Scaling the columns to unit norm keeps the small eigenvalues accurate.
    squared_norms = np.diagonal(sums.products, axis1=1, axis2=2)
    norms = np.sqrt(squared_norms)[:, None] + 1e-150
    eigenvalues, eigenvectors = np.linalg.eigh(sums.products / norms / norms.mT)
    singular_values = np.sqrt(np.maximum(eigenvalues, 0))
    square_roots = singular_values[..., None] * eigenvectors.mT * norms
    rows = square_roots.reshape(-1, column_count)
    rows = (rows + rows[:, :1] * (sums.origin - center)) / scale
    return model, StandardizedData(
        x=rows[:, :input_count],
        shared_x=rows[:, input_count:-1],
        y=rows[:, -1],
        row_parameter=np.ones(len(rows)),
        task_index=np.repeat(np.arange(data.n_tasks), column_count),
        tasks=model.standardized(data).tasks,
        row_counts=sums.products[:, 0, 0],
    )
