"""Each task's rows with its fitted curve."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from taskzoo.datasets import DataError
from taskzoo.datasets.errors import format_list
from taskzoo.inference.draws import get_thinning_indices
from taskzoo.inference.fits.base import Fit
from taskzoo.models.likelihoods import Bernoulli
from taskzoo.plots.selection import get_task_clusters, resolve_name, summarize_coefficient
from taskzoo.plots.style import COLORS, add_legend, format_label, format_labels, get_color, prepare_axes

_DEFAULT_PANEL_COUNT = 20
_MAX_PANEL_COLUMNS = 5
_GRID_SIZE = 40
_MAX_POINTS_PER_TASK = 400
#: The half-width of the jitter of a binary variable, as a fraction of its range.
_JITTER_FRACTION = 0.04


def curves(
    fit: Fit, input: str | None = None, ax: Any = None, *, tasks: Iterable[Any] | None = None, prob: float = 0.9
) -> Any:
    """Plot the expected target of `fit` against `input` with its `prob` interval, and return the axes.

    The other inputs are at each task's means. Counts are shown per trial or per unit of exposure. Binary variables
    are jittered.

    Args:
        ax: one `Axes` to overlay the tasks on, or an array with one per task. By default, a new grid of panels.
        tasks: task labels. By default, up to 20 that span the range of the coefficient.
    """
    if not fit.has_rows:
        raise DataError("This needs the fitted rows, but the fit was saved without them, sharded or made from sums.")
    data = fit.data
    input_names = [*data.inputs[1:], *data.shared]
    if not input_names:
        raise ValueError("These data have no input to draw a curve over. Use tz.plots.coefficients.")
    input_name = resolve_name(input, input_names, "input")
    is_overlaid = isinstance(ax, Axes)
    capacity = len(COLORS) - 1 if is_overlaid else _DEFAULT_PANEL_COUNT if ax is None else np.size(ax)
    task_indices = _select_tasks(fit, input_name, tasks, capacity)
    if ax is None:
        ax = _create_panels(len(task_indices))
    elif not is_overlaid and len(task_indices) > capacity:
        raise ValueError(f"There are {len(task_indices)} tasks for {capacity} axes. Give one Axes for each task.")

    design = np.hstack([data.x, data.shared_x])
    column = input_names.index(input_name) + 1
    input_values = design[:, column]
    grid = np.linspace(input_values.min(), input_values.max(), _GRID_SIZE)
    x_jitter = _JITTER_FRACTION * np.ptp(grid) if len(np.unique(input_values)) == 2 else 0.0
    rng = np.random.default_rng(0)
    observed, y_label = _prepare_targets(fit, rng)
    task_labels = format_labels(data.tasks, 22)
    task_clusters = get_task_clusters(fit)

    for panel_index, task in enumerate(task_indices):
        rows = np.flatnonzero(data.task_index == task)
        grid_design = np.tile(design[rows if len(rows) else slice(None)].mean(0), (_GRID_SIZE, 1))
        grid_design[:, column] = grid
        curve = _predict_curve(fit, task, grid_design, prob)
        shown_rows = rows[get_thinning_indices(len(rows), _MAX_POINTS_PER_TASK)]
        x = input_values[shown_rows] + rng.uniform(-x_jitter, x_jitter, len(shown_rows))
        panel = prepare_axes(ax if is_overlaid else np.ravel(ax)[panel_index])
        color = get_color(panel_index if is_overlaid else task_clusters[task])
        panel.scatter(x, observed[shown_rows], s=9, c=color if is_overlaid else "#555555", alpha=0.45, lw=0)
        panel.fill_between(grid, curve["lower"], curve["upper"], color=color, alpha=0.25, lw=0)
        panel.plot(grid, curve["mean"].to_numpy(), color=color, lw=1.5, label=task_labels[task])
        if not is_overlaid:
            panel.set_title(task_labels[task], fontsize=8.5)

    x_label = format_label(input_name, 60)
    if is_overlaid:
        ax.set(xlabel=x_label, ylabel=y_label)
        add_legend(ax)
        return ax
    if len(task_indices) != data.n_tasks:
        x_label += f" ({len(task_indices)} of {data.n_tasks:,} tasks)"
    figure = np.ravel(ax)[0].figure
    figure.supxlabel(x_label, fontsize=10)
    figure.supylabel(y_label, fontsize=10)
    return ax


def _prepare_targets(fit: Fit, rng: np.random.Generator) -> tuple[np.ndarray, str]:
    """Return the y coordinate of each fitted row, and the label of the y axis."""
    data = fit.data
    likelihood = fit.likelihood
    targets = likelihood.read_target(data)
    if not likelihood.is_conjugate:
        row_parameter = likelihood.read_row_parameter(data)
        divisor = np.maximum(row_parameter, 1e-300)
        targets = targets / divisor
    if isinstance(likelihood, Bernoulli) and data.classes is not None:
        jitter = rng.uniform(-_JITTER_FRACTION, _JITTER_FRACTION, len(targets))
        return targets + jitter, f"P({format_label(data.target)} = {format_label(data.classes[1])})"
    return targets, format_label(data.target, 50)


def _select_tasks(fit: Fit, input_name: str, tasks: Iterable[Any] | None, capacity: int) -> np.ndarray:
    """Return the indices of `tasks`, or of at most `capacity` tasks at even quantiles of the input's coefficient."""
    if tasks is None:
        coefficient = input_name if input_name in fit.posterior["input"] else "intercept"
        order = np.argsort(summarize_coefficient(fit, coefficient)["mean"].to_numpy())
        return order[get_thinning_indices(fit.data.n_tasks, capacity)]
    labels = [tasks] if isinstance(tasks, str) or not isinstance(tasks, Iterable) else list(tasks)
    indices = fit.data.locate(labels)
    if not labels or (indices < 0).any():
        missing = format_list(label for label, index in zip(labels, indices, strict=True) if index < 0)
        raise DataError(
            f"tasks= must name tasks of the fit, such as {format_list(fit.data.tasks[:3])}, not [{missing}]."
        )
    return indices


def _create_panels(count: int) -> np.ndarray:
    """Return a grid of axes with shared limits, of which the first `count` are visible."""
    from matplotlib import pyplot

    column_count = count if count <= _MAX_PANEL_COLUMNS else min(_MAX_PANEL_COLUMNS, int(np.ceil(np.sqrt(2 * count))))
    row_count = -(-count // column_count)
    width = 0.8 + max(1.8 * column_count, 3.6)
    height = 0.9 + 1.6 * row_count + (0.6 if row_count == 1 else 0.0)
    _, panels = pyplot.subplots(
        row_count, column_count, sharex=True, sharey=True, squeeze=False, figsize=(width, height), layout="constrained"
    )
    for unused_index in range(count, panels.size):
        panels.flat[unused_index].set_axis_off()
        panels.flat[unused_index - column_count].xaxis.set_tick_params(labelbottom=True)
    return panels


def _predict_curve(fit: Fit, task: int, design: np.ndarray, prob: float) -> pd.DataFrame:
    """Return `predict(of="mean")` for `task`, where `design` holds the encoded per-task and shared inputs."""
    input_count = len(fit.data.inputs)
    rows = replace(
        fit.data,
        x=design[:, :input_count],
        shared_x=design[:, input_count:],
        y=np.zeros(len(design)),
        task_index=np.full(len(design), task),
    )
    return fit.predict_encoded(rows, prob=prob)
