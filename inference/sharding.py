"""One fit distributed over several processes, each of which stores the rows of its local tasks only."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from taskzoo.datasets import DataError, TaskData, TaskSums
from taskzoo.datasets.errors import format_list
from taskzoo.datasets.values import factorize
from taskzoo.inference.api import build_fit, build_problem, prepare_data
from taskzoo.inference.approximate.base import Approximation
from taskzoo.inference.approximate.process_group import ProcessGroup
from taskzoo.inference.approximate.svi import SVI
from taskzoo.inference.density.memory import require_draw_memory
from taskzoo.inference.density.problem import Parameterization, Problem
from taskzoo.inference.density.structure import infer_structure
from taskzoo.inference.fits.population import PopulationFit
from taskzoo.inference.runtime.compilation import get_default_device
from taskzoo.inference.runtime.progress import Progress
from taskzoo.inference.storage.codec import decode_value, encode_value
from taskzoo.models.model import Model
from taskzoo.models.scaling import ColumnScaler, Scaling
from taskzoo.models.standardized import StandardizedData

_SAME_CALL_REMEDY = "Make the same call in every process."
_SAME_ENCODING_REMEDY = (
    "If a process lacks a level or a class, build the same small TaskData with all of them in every process, "
    "and fit its encode(frame, target=True, features=True)."
)


def fit_sharded(
    model: Model,
    data: TaskData | TaskSums,
    method: Approximation | None = None,
    *,
    seed: int = 0,
    progress: bool | None = None,
) -> PopulationFit:
    """Return a fit of `model` computed on all devices of all processes that `jax.distributed.initialize` connected.

    Every process passes its local tasks as `data`, and gets the same fit of all tasks, without their rows.

    Args:
        method: `SVI()`, which is the default, or `EmpiricalBayes()`.
        seed: as in `fit`. It must be the same in every process.
        progress: as in `fit`.
    """
    method = SVI() if method is None else method
    if not isinstance(method, Approximation):
        raise TypeError(f"A sharded fit takes tz.SVI() or tz.EmpiricalBayes(), not {method!r}.")
    resolved, rows, local_data = prepare_data(model, data)
    if not model.prior.separable:
        raise ValueError(f"{type(model.prior).__name__} is not separable, so its tasks cannot be sharded. Use tz.fit.")
    devices = tuple(jax.local_devices(backend=get_default_device().platform))
    processes = ProcessGroup(count=jax.process_count(), index=jax.process_index(), devices=devices)
    if processes.count == 1:
        problem = build_problem(resolved, rows, method)
        result = method.run(problem, np.random.default_rng(seed), Progress(progress), processes)
        return build_fit(resolved, local_data, method, result, rows.n_rows, progress)

    if len({len(jax.local_devices(index)) for index in range(processes.count)}) > 1:
        raise ValueError("Every process must have the same number of devices.")
    encoding = {"columns": local_data.encodings, "classes": local_data.classes}
    _require_equal_settings(processes, encoding, _SAME_ENCODING_REMEDY)
    arguments = {
        "model": (replace(resolved, standardize=model.standardize), jax.tree.leaves(model)),
        "scaling": model.standardize,
        "method": method,
        "seed": np.random.SeedSequence(seed).entropy,
    }
    _require_equal_settings(processes, arguments, _SAME_CALL_REMEDY)
    if model.standardize is True:
        scaling = _compute_global_scaling(processes, resolved, rows, local_data)
        resolved, rows, _ = prepare_data(replace(resolved, standardize=scaling), data)
    global_data, task_order = _all_gather_tasks(processes, local_data)
    problem = build_problem(resolved, rows, method)
    row_count = int(processes.all_gather(rows.n_rows).sum())
    del rows
    problem, global_problem = _synchronize_parameterization(processes, problem, resolved, global_data)
    _require_equal_settings(processes, {"structure of the model": problem.structure}, _SAME_CALL_REMEDY)
    draw_count = method.count_draws(global_problem.tasks)
    require_draw_memory(global_problem.tasks, global_problem.structure, draw_count, global_problem.is_conjugate)
    processes = replace(processes, global_problem=global_problem, task_order=task_order)
    result = method.run(problem, np.random.default_rng(seed), Progress(progress), processes)
    return build_fit(resolved, global_data, method, result, row_count, progress)


def _all_gather_values(processes: ProcessGroup, value: Any) -> list[Any]:
    """Return `value` from every process, in process order. It is serialized with the codec of saved fits."""
    texts, blocks = (processes.all_gather_ragged(np.frombuffer(buffer, np.uint8)) for buffer in encode_value(value))
    return [decode_value(text.tobytes(), block.tobytes()) for text, block in zip(texts, blocks, strict=True)]


def _require_equal_settings(processes: ProcessGroup, settings: dict[str, Any], remedy: str) -> None:
    """Raise `DataError` with `remedy` in every process if the `repr` of a value in `settings` differs among them."""
    first, *others = _all_gather_values(processes, {name: repr(value) for name, value in settings.items()})
    for index, other in enumerate(others, 1):
        for name in settings:
            if other[name] != first[name]:
                raise DataError(
                    f"Processes 0 and {index} differ in the {name}:\n{first[name]}\n{other[name]}\n{remedy}"
                )


def _compute_global_scaling(
    processes: ProcessGroup, model: Model, rows: StandardizedData, local_data: TaskData
) -> Scaling:
    """Return the scaling of the rows of all processes. `model` and `rows` have the scaling of `local_data`."""
    local_scaling = model.scaling
    likelihood = model.resolved_likelihood
    if likelihood.is_conjugate:
        local_target = ColumnScaler((), (local_scaling.center,), (local_scaling.scale,))
        target = _pool_scalers(processes, local_target, rows.y[:, None], rows.n_rows)
        center = target.center[0]
        scale = target.scale[0]
    else:
        local_sums = [likelihood.read_target(local_data).sum(), likelihood.read_row_parameter(local_data).sum()]
        target_sums, row_parameter_sums = processes.all_gather(local_sums).T
        center, scale = likelihood.compute_link_scaling(target_sums, row_parameter_sums)
    return Scaling(
        inputs=_pool_scalers(processes, local_scaling.inputs, rows.x[:, 1:], rows.n_rows),
        shared=_pool_scalers(processes, local_scaling.shared, rows.shared_x, rows.n_rows),
        features=_pool_scalers(processes, local_scaling.features, np.asarray(rows.tasks.features), local_data.n_tasks),
        likelihood=local_scaling.likelihood,
        center=center,
        scale=scale,
    )


def _pool_scalers(
    processes: ProcessGroup, local_scaler: ColumnScaler, standardized: np.ndarray, row_count: int
) -> ColumnScaler:
    """Return the scaler for all processes' rows. `local_scaler` gave `standardized`, representing `row_count` rows."""
    # A locally constant column has a scale of 1 and a variance of 0, so the scale alone does not give the variance.
    sum_of_squares = (standardized**2).sum(0)
    variances = processes.all_gather(np.square(local_scaler.scale) * sum_of_squares / max(row_count, 1))
    means = processes.all_gather(local_scaler.center)
    row_counts = processes.all_gather(row_count)
    # Averaging differences keeps the mean of a globally constant column exact, and so its variance zero.
    mean = means[0] + row_counts @ (means - means[0]) / row_counts.sum()
    variance = row_counts @ (variances + (means - mean) ** 2) / row_counts.sum()
    return ColumnScaler.from_moments(local_scaler.names, mean, variance)


def _all_gather_tasks(processes: ProcessGroup, local_data: TaskData) -> tuple[TaskData, np.ndarray]:
    """Return data with the tasks of all processes and no rows, and the indices that sort the concatenated tasks."""
    first, *others = _all_gather_values(processes, local_data.tasks)
    labels = first.append(others)
    if not labels.is_unique:
        raise DataError(
            f"More than one process has the task {format_list(labels[labels.duplicated()].unique())}. "
            "Give all the rows of a task to one process."
        )
    task_indices, tasks = factorize(pd.Series(labels, name=local_data.task))
    task_order = np.argsort(task_indices)
    dropped_row_count = int(processes.all_gather(local_data.n_dropped).sum())
    features = processes.all_concatenate(local_data.features)[task_order]
    return replace(local_data.take([]), tasks=tasks, features=features, n_dropped=dropped_row_count), task_order


def _synchronize_parameterization(
    processes: ProcessGroup, problem: Problem, model: Model, global_data: TaskData
) -> tuple[Problem, Problem]:
    """Return the local `problem`, and that of `model` for `global_data`, in one parameterization for all processes."""
    task_counts = processes.all_gather(problem.n_tasks)
    precisions = processes.all_gather(problem.typical_standard_error**-2)
    standard_error = float(task_counts @ precisions / task_counts.sum()) ** -0.5
    axes: Any = problem.tasks.axes
    if axes is not None:
        axes = max(processes.all_gather_ragged(np.asarray(axes).T), key=len).T
    common_fields: Any = {
        "typical_standard_error": standard_error,
        "min_noise_variance": float(processes.all_gather(problem.min_noise_variance).max()),
    }
    parameterization = Parameterization(typical_standard_error=standard_error, axes=axes, max_clusters=None)
    global_problem = Problem.build(model, model.standardized(global_data), parameterization)
    tasks = replace(problem.tasks, axes=axes)
    local_problem = replace(problem, tasks=tasks, structure=infer_structure(problem.model, tasks), **common_fields)
    return local_problem, replace(global_problem, **common_fields)
