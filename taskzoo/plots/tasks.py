"""Plots of the task coefficients: intervals, shrinkage, change over time, and factor loadings."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import LogFormatter

from taskzoo.inference.draws import get_thinning_indices
from taskzoo.inference.fits.base import Fit
from taskzoo.inference.fits.population import PopulationFit
from taskzoo.models.priors import Evolving
from taskzoo.plots.selection import get_task_clusters, resolve_coefficient, summarize_coefficient
from taskzoo.plots.style import (
    add_legend,
    format_cluster_name,
    format_label,
    format_labels,
    get_color,
    prepare_axes,
    set_tick_labels,
)

_MAX_LOADING_INPUTS = 30
_MAX_FACTOR_TICKS = 10
_MAX_TIME_TICKS = 13


def coefficients(fit: Fit, coefficient: str | None = None, ax: Axes | None = None, *, prob: float = 0.9) -> Axes:
    """Plot `coefficient` for every task of `fit` with its `prob` interval, and return the axes `ax`.

    Tasks are sorted by posterior mean and colored by cluster.
    """
    coefficient = resolve_coefficient(fit, coefficient)
    table = summarize_coefficient(fit, coefficient, prob).assign(cluster=get_task_clusters(fit))
    table = table.sort_values("mean").assign(y=np.arange(len(table)))
    ax = prepare_axes(ax, 6.4, 1.5 + 0.13 * max(len(table), 8) if len(table) <= 90 else 5.0)
    line_width = float(np.clip(150 / len(table), 0.3, 1.5))
    for cluster, members in table.groupby("cluster"):
        color = get_color(cluster)
        label = format_cluster_name(cluster)
        ax.hlines(members["y"], members["lower"], members["upper"], color, lw=line_width, alpha=0.5)
        ax.plot(members["mean"], members["y"], "o", color=color, ms=1 + 2 * line_width, label=label)
    ax.set(xlabel=f"{format_label(coefficient)}: mean and {prob:.0%} interval", ylim=(-1, len(table)))
    set_tick_labels(ax, "y", table.index, fit.data.task)
    add_legend(ax)
    return ax


def shrinkage(fit: Fit, coefficient: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot each task's posterior mean of `coefficient` against its no-pooling estimate, and return the axes `ax`.

    The distance from the diagonal is the shrinkage under `fit`.
    """
    coefficient = resolve_coefficient(fit, coefficient)
    unpooled = fit.single_task()[coefficient]
    posterior_means = summarize_coefficient(fit, coefficient)["mean"]
    row_counts = np.maximum(np.bincount(fit.data.task_index, minlength=len(unpooled)), 1)
    marker_size = float(np.clip(3000 / len(unpooled), 8, 36))
    ax = prepare_axes(ax, 6.0, 4.6)
    if np.ptp(row_counts):
        points = ax.scatter(
            unpooled, posterior_means, s=marker_size, c=row_counts, norm=LogNorm(), cmap="viridis", lw=0, alpha=0.85
        )
        formatter = LogFormatter(minor_thresholds=(2, 0.5))
        colorbar = ax.figure.colorbar(points, ax=ax, label="rows in the task", format=formatter)
        colorbar.ax.yaxis.set_minor_formatter(formatter)
    else:
        ax.scatter(unpooled, posterior_means, s=marker_size, c=get_color(0), lw=0, alpha=0.85)
    limits = [min(unpooled.min(), posterior_means.min()), max(unpooled.max(), posterior_means.max())]
    ax.plot(limits, limits, color="gray", lw=1, label="no pooling", zorder=0)
    ax.plot(limits, [posterior_means.mean()] * 2, color="gray", lw=1, ls="--", label="complete pooling", zorder=0)
    ax.set(xlabel=f"{format_label(coefficient)}, from the task's rows alone", ylabel="posterior mean")
    ax.legend(frameon=False, fontsize=9, loc="upper left")
    return ax


def evolution(fit: Fit, coefficient: str | None = None, ax: Axes | None = None, *, prob: float = 0.9) -> Axes:
    """Plot `coefficient` against time with its `prob` interval, and return the axes `ax`.

    The prior of `fit` must be `Evolving`.
    """
    if not isinstance(fit, PopulationFit):
        raise ValueError("An adapted fit holds only its new tasks. Plot fit.parent, or refit with all the rows.")
    if not isinstance(fit.model.prior, Evolving) or fit.links is None:
        raise ValueError("These tasks have no times. Fit them with tz.priors.Evolving.")
    coefficient = resolve_coefficient(fit, coefficient)
    order = np.argsort(fit.links.node_id)
    times = fit.links.node_id[order]
    table = summarize_coefficient(fit, coefficient, prob).iloc[order]
    ax = prepare_axes(ax, 6.4, 3.6)
    ax.fill_between(times, table["lower"], table["upper"], color=get_color(0), alpha=0.2, lw=0)
    ax.plot(times, table["mean"], color=get_color(0), marker="o" if len(times) <= 60 else "", ms=4, lw=1.2)
    tick_indices = _select_time_ticks(times)
    tick_labels = format_labels(table.index[tick_indices])
    rotation: dict[str, Any] = {"rotation": 40, "ha": "right"} if max(map(len, tick_labels)) > 5 else {}
    ax.set_xticks(times[tick_indices], tick_labels, fontsize=9, **rotation)
    ax.set(xlabel=format_label(fit.data.task), ylabel=f"{format_label(coefficient)}, {prob:.0%} interval")
    return ax


def _select_time_ticks(times: np.ndarray) -> np.ndarray:
    """Return the indices of the sorted `times` nearest to an even grid, so that uneven gaps cause no overlap."""
    tick_count = min(_MAX_TIME_TICKS, len(times))
    grid = np.linspace(float(times[0]), float(times[-1]), tick_count)
    distances = np.abs(times[:, None] - grid)
    nearest = np.unique(distances.argmin(0))
    min_spacing = np.ptp(times) / (3 * _MAX_TIME_TICKS)
    spacings = np.diff(times[nearest], prepend=-np.inf)
    return nearest[spacings > min_spacing]


def loadings(fit: Fit, ax: Axes | None = None) -> Axes:
    """Plot the factor loadings of `fit` per standard deviation of each input, and return the axes `ax`.

    With more than 30 inputs, those with the largest loadings are shown.
    """
    table = fit.loadings()
    explained = fit.explained()["mean"]
    if fit.model.hidden is None:
        to_standardized = np.linalg.inv(fit.scaling.inputs.build_raw_matrix())
        table = table.T.dot(to_standardized.T).set_axis(table.index, axis=1).T
    input_count = len(table)
    squared_norms = (table**2).sum(axis=1).to_numpy()
    largest = np.argsort(-squared_norms)[:_MAX_LOADING_INPUTS]
    table = table.iloc[np.sort(largest)]
    ax = prepare_axes(ax, min(3.6 + 0.8 * table.shape[1], 10), 1.6 + 0.22 * max(len(table), 5))
    color_limit = np.abs(table.to_numpy()).max()
    image = ax.imshow(table, cmap="RdBu_r", vmin=-color_limit, vmax=color_limit, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="loading, on standardized inputs")
    y_label = "" if len(table) == input_count else f"the {len(table)} largest of {input_count:,}"
    set_tick_labels(ax, "y", table.index, y_label)
    factors = get_thinning_indices(len(explained), _MAX_FACTOR_TICKS)
    ax.set_xticks(factors, [f"{factor}\n{explained.iloc[factor]:.0%}" for factor in factors], fontsize=9)
    ax.set_xlabel("source, and its share of variance")
    return ax
