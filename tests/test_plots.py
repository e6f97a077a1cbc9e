"""Plots show the values of the fit, and their labels do not overlap."""

import itertools
from functools import cache

import matplotlib
import numpy as np
import pandas as pd
import pytest
from helpers import fit_without_warnings, get_sleepstudy_fit, replace_in_fit, simulate_two_groups
from matplotlib import pyplot

import taskzoo as tz
from taskzoo.plots.style import format_labels

matplotlib.use("Agg")
P = tz.priors


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def assert_legible(ax):
    ax.figure.canvas.draw()
    for labels in (ax.get_xticklabels(), ax.get_yticklabels()):
        boxes = [label.get_window_extent().padded(-0.5) for label in labels if label.get_text()]
        assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))
    assert ax.get_position().width > 0.1


@cache
def fit_gated(task_count):
    data, _ = simulate_two_groups(gap=2.0, tasks=task_count)
    frame = data.to_frame().assign(
        task=[f"{task} costs $1^ or $2 in the long name of a shop" for task in data.task_index]
    )
    data = tz.TaskData.from_frame(frame, task="task", target="y", inputs="x", task_features="size")
    return fit_without_warnings(tz.Model(P.Gated(2, on="x", tied=True)), data, tz.EmpiricalBayes(starts=1, draws=100))


@pytest.mark.parametrize("task_count", [8, 60, 1000])
@pytest.mark.slow
def test_tick_labels_do_not_overlap(task_count):
    for name in set(tz.plots.__all__) - {"evolution", "loadings"}:
        assert_legible(np.ravel(getattr(tz.plots, name)(fit_gated(task_count)))[0])
        _, ax = pyplot.subplots(layout="constrained")
        assert getattr(tz.plots, name)(fit_gated(task_count), ax=ax) is ax
        assert_legible(ax)


@pytest.mark.slow
def test_cluster_plots_match_the_fit(monkeypatch):
    fit = fit_gated(60)
    sizes = fit.partition().value_counts()
    matrix = tz.plots.coclustering(fit).images[0].get_array()
    assert matrix[: sizes[0], : sizes[0]].mean() > 0.95 > 0.05 > matrix[: sizes[0], sizes[0] :].mean()
    monkeypatch.setattr("taskzoo.plots.clustering._MAX_MATRIX_TASKS", 20)
    ax = tz.plots.coclustering(fit)
    subsample_size = sizes[0] // 3
    assert ax.get_title() in ("20 of the 60 tasks", "21 of the 60 tasks")
    assert (
        ax.images[0].get_array()[:subsample_size, :subsample_size].mean()
        > 0.95
        > 0.05
        > ax.images[0].get_array()[0, -1]
    )
    assert [bar.get_height() for bar in tz.plots.cluster_count(fit).patches] == fit.cluster_count().tolist()
    means = [line.get_xdata()[0] for line in tz.plots.clusters(fit).lines[1::2]]
    np.testing.assert_allclose(means, fit.clusters().xs("x", level="input")["mean"])
    # The gate's curve, averaged over the tasks, gives the fraction of tasks in the cluster.
    x, probability = tz.plots.gates(fit).lines[1].get_data()
    assert np.interp(fit.data.features[:, 0], x, probability).mean() == pytest.approx(sizes[1] / 60, abs=0.05)


def test_coefficient_and_curve_plots_match_the_fit():
    fit = get_sleepstudy_fit()
    ax = tz.plots.coefficients(fit)
    means = fit.posterior["coef"].sel(input="day").mean(["chain", "draw"]).to_series()
    np.testing.assert_allclose(ax.lines[0].get_xdata(), means.sort_values())
    assert [label.get_text() for label in ax.get_yticklabels()] == list(map(str, means.sort_values().index))
    assert_legible(ax)
    day, curve = tz.plots.curves(fit, tasks=[309, 308])[0, 0].lines[0].get_data()
    np.testing.assert_allclose(curve, fit.predict(pd.DataFrame({"task": 309, "day": day}))["mean"])


def test_shrinkage_plot_compares_with_least_squares():
    fit = get_sleepstudy_fit()
    slopes = [np.polyfit(rows["day"], rows["reaction_ms"], 1)[0] for _, rows in fit.data.to_frame().groupby("task")]
    unpooled, posterior_means = tz.plots.shrinkage(fit).collections[0].get_offsets().T
    np.testing.assert_allclose(unpooled, slopes, rtol=0.01)
    assert posterior_means.std() < 0.9 * unpooled.std()


@pytest.mark.slow
def test_evolution_and_loading_plots_match_the_fit():
    data = tz.simulate(tz.Model(P.Evolving(rank=1)), tasks=200, rows=3, inputs=2, given={"noise": 1.0}).data
    months = pd.date_range("2000-01-01", periods=200, freq="MS")
    frame = data.to_frame().assign(task=months[data.task_index].strftime("%B %Y"), start=months[data.task_index])
    data = tz.TaskData.from_frame(frame, task="task", target="y", inputs=["x0", "x1"])
    fit = fit_without_warnings(tz.Model(P.Evolving("start", rank=1)), data, tz.EmpiricalBayes(starts=1, draws=100))
    ax = tz.plots.evolution(fit, "x1")
    means = fit.posterior["coef"].sel(input="x1").mean(["chain", "draw"])
    np.testing.assert_allclose(ax.lines[0].get_ydata(), means.sel(task=list(months.strftime("%B %Y"))))
    assert ax.get_xticklabels()[0].get_text() == "January 2000"
    plotted_loadings = tz.plots.loadings(fit).images[0].get_array()
    np.testing.assert_allclose(plotted_loadings[1:, 0], fit.loadings()[0].iloc[1:] * data.x[:, 1:].std(0))


def test_long_labels_elide_their_common_words():
    labels = [f"Royal University Teaching Hospital {number} of the Northern Regional Trust" for number in (3, 14)]
    assert format_labels(labels) == ["… 3 …", "… 14 …"]
    assert format_labels(["shop 1", "shop 2"]) == ["shop 1", "shop 2"]


def test_inapplicable_plots_raise_with_an_explanation():
    for plot, message in [
        (tz.plots.coclustering, "no clusters"),
        (tz.plots.gates, "no gate"),
        (tz.plots.loadings, "no sources"),
        (tz.plots.evolution, "no times"),
        (lambda fit: tz.plots.coefficients(fit, "days"), "Did you mean 'day'"),
        (lambda fit: tz.plots.curves(fit, tasks=["308"]), r"not \['308'\]"),
        (lambda fit: tz.plots.curves(replace_in_fit(fit, data=fit.data.take([]))), "needs the fitted rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            plot(get_sleepstudy_fit())
