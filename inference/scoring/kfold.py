"""K-fold cross-validation by row and by task.

Held-out rows are masked, not removed, so all folds share the compiled programs of the full fit.
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Array, Float
from scipy.special import logsumexp

from taskzoo.datasets import DataError, TaskData
from taskzoo.datasets.errors import format_list
from taskzoo.datasets.messages import METHOD_NUTS
from taskzoo.datasets.values import find_indices
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.density.task_likelihood import TaskLikelihood
from taskzoo.inference.draws import Draws
from taskzoo.inference.findings import ConvergenceWarning
from taskzoo.inference.result.method import Method, Result
from taskzoo.inference.runtime.parallel import map_draws
from taskzoo.inference.runtime.progress import Progress
from taskzoo.inference.runtime.random import make_keys
from taskzoo.inference.scoring.pointwise import (
    compute_log_jacobian,
    compute_pointwise_log_likelihood,
    get_draw_chunk_size,
)
from taskzoo.models.model import Model


def _get_unit_labels(data: TaskData, unit: str) -> pd.Index:
    return data.row_labels if unit == "row" else data.tasks


def _order_by_labels(folds: pd.Series, labels: pd.Index, unit: str) -> pd.Series:
    if folds.index.equals(labels):
        return folds
    indices = find_indices(pd.Series(labels.to_flat_index()), folds.index)
    if (indices < 0).any() or not folds.index.is_unique:
        raise DataError(f"folds must name each {unit} once, by labels such as {format_list(labels[:3])}.")
    return folds.iloc[indices]


def assign_folds(data: TaskData, unit: str, folds: Any, rng: np.random.Generator) -> np.ndarray:
    """Return the fold index of each `unit` ("row" or "task") of `data`, or -1 for a task without rows.

    `folds` is the fold of each unit, by label or by position, or a number of folds. Given a number, `rng` assigns
    the units at random, and rows are stratified by task.
    """
    has_data = np.ones(data.n_rows, bool) if unit == "row" else np.bincount(data.task_index, minlength=data.n_tasks) > 0
    if isinstance(folds, Mapping | pd.Series):
        folds = _order_by_labels(pd.Series(folds), _get_unit_labels(data, unit), unit)
    if np.ndim(folds):
        _, codes = np.unique(np.asarray(folds), return_inverse=True)
        if codes.shape != has_data.shape or len(np.unique(codes[has_data])) < 2:
            raise DataError(f"folds must give each of the {len(has_data):,} {unit}s one of two or more folds.")
        return np.where(has_data, codes, -1)
    if not isinstance(folds, int | np.integer) or not 2 <= folds <= has_data.sum():
        raise DataError(f"folds must be an integer from 2 to the {has_data.sum():,} {unit}s, not {folds!r}.")
    order = rng.permutation(np.flatnonzero(has_data))
    if unit == "row":
        shuffled_tasks = data.task_index[order]
        by_task = np.argsort(shuffled_tasks, kind="stable")
        order = order[by_task]
    fold_index = np.full(len(has_data), -1)
    fold_index[order] = np.arange(len(order)) % folds
    return fold_index


def _compute_draw_log_density(
    problems: tuple[Problem, Problem], draw_and_key: tuple[Draws, Array], *, unit: str
) -> Float[Array, " unit"]:
    """Return the log density of each `unit` of the full problem, under a draw from the training problem's posterior."""
    full_problem, training_problem = problems
    if unit == "task":
        return compute_pointwise_log_likelihood(
            full_problem, draw_and_key, unit=unit, training_problem=training_problem
        )
    draw, _ = draw_and_key
    population, _ = full_problem.constrain_population(draw.global_latents, draw.task_latents)
    likelihood = TaskLikelihood(full_problem, population)
    log_densities = likelihood.compute_row_log_likelihood(likelihood.compute_linear_predictor(draw.coef.T))
    return log_densities.ravel()[full_problem.rows.flat_row_index]


def _compute_log_predictive_density(
    full_problem: Problem, result: Result, unit: str, rng: np.random.Generator
) -> Float[np.ndarray, " unit"]:
    """Return the log of the mean density of each `unit` of `full_problem` over the draws of `result`."""
    draw_count = len(result.draws.coef)
    training_problem, draws = result.bind_constrained()
    full_problem = replace(
        training_problem, rows=full_problem.rows, expansion=full_problem.expansion, gram=full_problem.gram
    )
    chunk_log_sums = map_draws(
        _compute_draw_log_density,
        (full_problem, training_problem),
        (draws, make_keys(rng, draw_count)),
        chunk=get_draw_chunk_size(full_problem),
        out=lambda _, log_densities: logsumexp(log_densities, 0, keepdims=True),
        unit=unit,
    )
    return logsumexp(chunk_log_sums, 0) - np.log(draw_count)


def cross_validate(
    model: Model,
    result: Result,
    method: Method,
    data: TaskData,
    unit: str,
    folds: Any,
    log_scale: float,
    seed: int,
    show_progress: bool | None,
) -> Any:
    """Return ArviZ's `ELPDData` from one refit by `method` per fold. `result` is the fit of `model` to all of `data`.

    See `assign_folds` for `unit` and `folds`. `log_scale` is the log of the scale that standardized the target, and
    `seed` determines both the folds and the refits.
    `show_progress` is the `show` of `Progress`.
    """
    from arviz_stats.utils import ELPDDataLOOKFold

    rng = np.random.default_rng(seed)
    progress = Progress(show_progress)
    # The problem of a loaded fit has a stored prior, which cannot be refitted.
    full_problem = replace(result.problem, model=model.strip_metadata())
    fold_index = assign_folds(data, unit, folds, rng)
    is_scored = fold_index >= 0
    used_folds = np.unique(fold_index[is_scored])
    fold_count = len(used_folds)
    held_out_lpd = np.zeros(len(fold_index))
    failure_count = 0
    with progress.stage("Refitting", fold_count):
        for fold in used_folds:
            is_held_out = fold_index == fold
            row_mask = is_held_out if unit == "row" else is_held_out[data.task_index]
            refit = method.run(full_problem.mask_rows(row_mask), rng, Progress())
            held_out_lpd[is_held_out] = _compute_log_predictive_density(full_problem, refit, unit, rng)[is_held_out]
            failure_count += any(finding.kind == "failure" for finding in refit.findings)
            progress.advance()
    if failure_count:
        message = f"Inference failed its diagnostics in {failure_count} of {fold_count} folds, so their scores are "
        warnings.warn(
            message + "unreliable. Fit with more draws, or by " + METHOD_NUTS + ".", ConvergenceWarning, stacklevel=3
        )
    in_sample_lpd = _compute_log_predictive_density(full_problem, result, unit, rng)
    elpd = (held_out_lpd - compute_log_jacobian(full_problem, unit, log_scale))[is_scored]
    return ELPDDataLOOKFold(
        elpd=elpd.sum(),
        se=np.sqrt(len(elpd) * elpd.var()),
        p=(in_sample_lpd - held_out_lpd)[is_scored].sum(),
        n_samples=len(result.draws.coef),
        n_data_points=len(elpd),
        scale="log",
        warning=bool(failure_count),
        good_k=None,  # type: ignore[arg-type]
        elpd_i=xr.DataArray(elpd, {unit: _get_unit_labels(data, unit).to_numpy()[is_scored]}, unit),
        n_folds=fold_count,
    )
