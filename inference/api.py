"""The entry points `fit` and `load`."""

import os
from pathlib import Path

import numpy as np

from taskzoo.datasets import DataError, TaskData, TaskSums
from taskzoo.inference.density.memory import require_fit_memory
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.density.structure import infer_structure
from taskzoo.inference.density.sufficient_statistics import build_pseudo_observations
from taskzoo.inference.findings import warn_of_failures
from taskzoo.inference.fits.adapted import AdaptedFit
from taskzoo.inference.fits.base import Fit
from taskzoo.inference.fits.fitted_model import FittedModel
from taskzoo.inference.fits.population import PopulationFit
from taskzoo.inference.mcmc.nuts import NUTS
from taskzoo.inference.result.method import Method, Result
from taskzoo.inference.runtime.progress import Progress
from taskzoo.inference.storage.serialization import read_fit
from taskzoo.models.model import Model
from taskzoo.models.priors import Prior
from taskzoo.models.standardized import StandardizedData


def fit(
    model: Model,
    data: TaskData | TaskSums,
    method: Method | None = None,
    *,
    seed: int = 0,
    progress: bool | None = None,
) -> PopulationFit:
    """Return the fit of `model` to `data`, and warn with `ConvergenceWarning` if inference may have failed.

    Args:
        method: `NUTS()`, which is the default, `SVI()` or `EmpiricalBayes()`.
        seed: equal seeds give equal draws.
        progress: whether to show a progress bar. By default it is shown in terminals and notebooks.
    """
    method = NUTS() if method is None else method
    if not isinstance(method, Method):
        raise TypeError(f"method must be tz.NUTS(), tz.SVI() or tz.EmpiricalBayes(), not {method!r}.")
    model, rows, data = prepare_data(model, data)
    problem = build_problem(model, rows, method)
    row_count = rows.n_rows
    # The problem has its own copy, so this frees the rows' memory during inference.
    del rows
    result = method.run(problem, np.random.default_rng(seed), Progress(progress))
    return build_fit(model, data, method, result, row_count, progress)


def load(path: str | os.PathLike[str], *, prior: Prior | None = None, progress: bool | None = None) -> Fit:
    """Return the fit that `fit.save` wrote to `path`.

    Args:
        prior: the fit's prior, if it was a custom one.
        progress: whether scoring and adapting show a progress bar, as in `fit`.
    """
    saved = read_fit(Path(path), prior)
    fitted = FittedModel(
        saved.model,
        saved.data,
        saved.method,
        saved.result,
        saved.row_count,
        show_progress=progress,
        stored_diagnosis=saved.diagnosis,
        stored_cluster_evidence=saved.cluster_evidence,
    )
    parent = PopulationFit(fitted)
    if (new_tasks := saved.new_tasks) is None:
        return parent
    return AdaptedFit(parent, fitted, new_tasks.data, new_tasks.row_count, new_tasks.posterior)


def prepare_data(model: Model, data: TaskData | TaskSums) -> tuple[Model, StandardizedData, TaskData]:
    """Return `model` resolved on `data`, the standardized rows, and the `TaskData` that the fit keeps."""
    if not isinstance(model, Model):
        raise TypeError(f"Expected a Model, such as tz.Model(tz.priors.SharedMean()), not {model!r}.")
    if isinstance(data, TaskSums):
        model, rows = build_pseudo_observations(model, data)
        data = data.data
    else:
        model = model.resolve(data)
        rows = model.standardized(data)
    if not (np.isfinite(rows.y).all() and np.isfinite(data.features).all()):
        raise DataError("These rows were encoded without their target or task features, so they cannot be fitted.")
    return model, rows.with_graph(model.prior.link(data, None)), data


def build_problem(model: Model, rows: StandardizedData, method: Method) -> Problem:
    """Return the `Problem` of `model` on `rows`, after checking that `method` and the memory allow it."""
    structure = infer_structure(model.strip_metadata(), rows.tasks)
    method.check_supported(model, rows.tasks, structure)
    require_fit_memory(
        rows,
        structure,
        method.count_draws(rows.tasks),
        method.count_tasks_per_gradient(model, rows.tasks),
        model.resolved_likelihood.is_conjugate,
    )
    return Problem.build(model, rows)


def build_fit(
    model: Model, data: TaskData, method: Method, result: Result, row_count: int, progress: bool | None
) -> PopulationFit:
    """Return the fit for the `result` of `method` on `model` and `row_count` rows of `data`, and warn of failures.

    `progress` is as in `fit`.
    """
    warn_of_failures(result.findings, stacklevel=4)
    return PopulationFit(FittedModel(model, data, method, result, row_count, progress))
