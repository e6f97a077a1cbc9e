"""Plots of the partition, the cluster means and the gates."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from scipy.special import softmax

from taskzoo.inference.draws import get_thinning_indices
from taskzoo.inference.fits.base import Fit
from taskzoo.inference.fits.population import PopulationFit
from taskzoo.inference.posterior.summaries import get_interval_quantiles
from taskzoo.plots.selection import flatten_chains, resolve_coefficient, resolve_name, summarize_coefficient
from taskzoo.plots.style import (
    COLORS,
    add_legend,
    format_cluster_name,
    format_label,
    get_color,
    prepare_axes,
    set_tick_labels,
)

_MAX_GATE_DRAWS = 500
_GATE_GRID_SIZE = 60
#: More tasks would exceed the figure's size in pixels.
_MAX_MATRIX_TASKS = 1000


def coclustering(fit: Fit, ax: Axes | None = None) -> Axes:
    """Plot the probability that two tasks of `fit` share a cluster, and return the axes `ax`.

    Tasks are sorted by `fit.partition()`, whose clusters are outlined. More than 1,000 tasks are subsampled to about
    that many, stratified by cluster.
    """
    _require_clusters(fit)
    partition = fit.partition().to_numpy()
    subsample = np.argsort(partition, kind="stable")[get_thinning_indices(len(partition), _MAX_MATRIX_TASKS)]
    _, first_members = np.unique(partition, return_index=True)
    task_indices = np.union1d(subsample, first_members)
    partition = partition[task_indices]
    probabilities = fit.coclustering(fit.data.tasks[task_indices]).to_numpy()
    same_cluster = partition[:, None] == partition
    cohesion = np.nansum(probabilities * same_cluster, 1)
    order = np.lexsort((-cohesion, partition))
    ax = prepare_axes(ax, 7.0, 6.0)
    image = ax.imshow(probabilities[np.ix_(order, order)], cmap="Blues", vmin=0, vmax=1)
    _, starts, sizes = np.unique(partition[order], return_index=True, return_counts=True)
    for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
        ax.add_patch(Rectangle((start - 0.5,) * 2, size, size, fill=False, ec=COLORS[1], lw=1.2, clip_on=False))
    ax.figure.colorbar(image, ax=ax, shrink=0.7, label="probability of sharing a cluster")
    for axis_name in "xy":
        set_tick_labels(ax, axis_name, fit.data.tasks[task_indices[order]], fit.data.task)
    if len(task_indices) < fit.data.n_tasks:
        ax.set_title(f"{len(task_indices):,} of the {fit.data.n_tasks:,} tasks")
    return ax


def cluster_count(fit: Fit, ax: Axes | None = None) -> Axes:
    """Plot the posterior of the number of occupied clusters in `fit`, and return the axes `ax`."""
    _require_clusters(fit)
    probabilities = _get_population_fit(fit).cluster_count()
    counts = probabilities.index
    ax = prepare_axes(ax, 5.0, 3.0)
    ax.bar(counts, probabilities, color=get_color(0))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="occupied clusters", ylabel="probability", xlim=(max(counts[0] - 1.5, 0.4), counts[-1] + 0.6))
    return ax


def clusters(fit: Fit, coefficient: str | None = None, ax: Axes | None = None, *, prob: float = 0.9) -> Axes:
    """Plot each cluster's mean of `coefficient` with its `prob` interval, and return the axes `ax`.

    Points are the posterior means of the tasks of `fit`.
    """
    coefficient = resolve_coefficient(fit, coefficient)
    table = fit.clusters(prob=prob).xs(coefficient, level="input")
    task_means = summarize_coefficient(fit, coefficient)["mean"].to_numpy()
    partition = fit.partition().to_numpy()
    parent = _get_population_fit(fit)
    title = f"Evidence for clusters: {table['evidence'].iloc[0]}"
    if "feature_effect" in parent.posterior:
        effect = flatten_chains(parent.posterior["feature_effect"].sel(input=coefficient)).mean(0)
        task_means = task_means - (fit.data.features - parent.data.features.mean(0)) @ effect
        title += ". All at average task features"
    ax = prepare_axes(ax, 6.4, float(np.clip(1.2 + 0.5 * len(table), 2.4, 8)))
    rng = np.random.default_rng(0)
    for y, (cluster, summary) in enumerate(zip(table.index, table.itertuples(), strict=True)):
        color = get_color(cluster)
        member_means = task_means[partition == cluster]
        jitter = rng.uniform(0.12, 0.4, len(member_means))
        ax.scatter(member_means, y + jitter, s=10, c=color, alpha=0.6 if len(task_means) < 300 else 0.25, lw=0)
        ax.plot([summary.lower, summary.upper], [y, y], color=color, lw=2.5)
        ax.plot(summary.mean, y, "o", color=color, ms=7)
    ax.set_ylim(len(table) - 0.4, -0.5)
    set_tick_labels(ax, "y", (f"{format_cluster_name(name)} ({size:,})" for name, size in table["n_tasks"].items()))
    ax.set_xlabel(f"{format_label(coefficient)}: cluster mean with {prob:.0%} interval, and its tasks")
    ax.set_title(title, loc="left", fontsize=10)
    return ax


def gates(fit: Fit, feature: str | None = None, ax: Axes | None = None, *, prob: float = 0.9) -> Axes:
    """Plot each cluster's probability against the task `feature` with its `prob` interval, and return the axes `ax`.

    The other features are at their means. Points are the posterior probabilities of the tasks of `fit`, given their
    rows, for their assigned clusters.
    """
    # This raises if the prior has no gate.
    fit.gates()
    fit = _get_population_fit(fit)
    feature = resolve_name(feature, fit.data.task_features, "task feature")
    column = fit.data.task_features.index(feature)
    feature_values = fit.data.features[:, column]
    grid = np.tile(fit.data.features.mean(0), (_GATE_GRID_SIZE, 1))
    grid[:, column] = np.linspace(feature_values.min(), feature_values.max(), _GATE_GRID_SIZE)
    slopes = flatten_chains(fit.posterior["gate"])
    intercepts = flatten_chains(fit.posterior["gate_intercept"])
    draw_indices = get_thinning_indices(len(slopes), _MAX_GATE_DRAWS)
    logits = intercepts[draw_indices, :, None] + slopes[draw_indices] @ grid.T
    probabilities = softmax(logits, axis=1)
    lower, upper = np.quantile(probabilities, get_interval_quantiles(prob), axis=0)
    assignments = fit.partition(confidence=True)
    ax = prepare_axes(ax)
    for cluster in range(slopes.shape[1]):
        color = get_color(cluster)
        is_member = (assignments["cluster"] == cluster).to_numpy()
        ax.fill_between(grid[:, column], lower[cluster], upper[cluster], color=color, alpha=0.15, lw=0)
        ax.plot(grid[:, column], probabilities[:, cluster].mean(0), color=color, label=format_cluster_name(cluster))
        ax.scatter(feature_values[is_member], assignments["confidence"][is_member], s=10, c=color, alpha=0.5, lw=0)
    ax.set(
        xlabel=format_label(feature, 60), ylabel=f"probability of the cluster, {prob:.0%} interval", ylim=(-0.03, 1.03)
    )
    add_legend(ax)
    return ax


def _require_clusters(fit: Fit) -> None:
    if not fit.has_clusters:
        raise ValueError("This prior has no clusters. Use tz.priors.Clusters, Gated or DirichletProcess.")


def _get_population_fit(fit: Fit) -> PopulationFit:
    """Return the parent of an adapted `fit`, and otherwise `fit` itself."""
    return getattr(fit, "parent", fit)  # type: ignore[arg-type]
