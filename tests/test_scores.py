"""Scores against brute-force refits, and ArviZ on what `to_arviz` returns."""

import arviz as az
import matplotlib
import numpy as np
import pytest
from helpers import assert_score, fit_without_warnings, get_sleepstudy_fit, replace_in_fit
from scipy import stats
from scipy.special import logsumexp

import taskzoo as tz

pytestmark = pytest.mark.filterwarnings("ignore:The scores of", "ignore:Estimated shape parameter")

P = tz.priors
DATA = tz.datasets.load("sleepstudy")


@pytest.fixture(scope="module")
def fit():
    return get_sleepstudy_fit()


@pytest.fixture(scope="module")
def pooled():
    return get_sleepstudy_fit(P.Pooled())


@pytest.fixture(scope="module")
def loo(fit):
    return {unit: fit.loo(unit) for unit in ("row", "task")}


def test_row_loo_matches_refits(fit, loo):
    scores = loo["row"].elpd_i
    for row in (0, 9, 104):
        refit = tz.fit(fit.model, DATA.take(np.arange(180) != row))
        mean = refit.sample_predictions(DATA.take([row]), of="mean")[..., 0]
        assert_score(scores[row], stats.norm.pdf(DATA.y[row], mean, refit.posterior["noise"]))


def test_task_loo_matches_a_refit(fit, loo):
    is_held_out = DATA.task_index == 4
    x = DATA.x[is_held_out]
    refit = tz.fit(fit.model, DATA.take(~is_held_out))
    posterior = refit.posterior.stack(sample=("chain", "draw")).transpose("sample", ...)
    densities = []
    for mean, sd, (correlation,), noise in zip(
        *(posterior[name].to_numpy() for name in ("population_mean", "population_sd", "population_corr", "noise")),
        strict=True,
    ):
        covariance = x @ (np.outer(sd, sd) * np.where(np.eye(2), 1, correlation)) @ x.T + noise**2 * np.eye(10)
        densities.append(stats.multivariate_normal.pdf(DATA.y[is_held_out], x @ mean, covariance))
    assert_score(loo["task"].elpd_i[4], np.reshape(densities, (4, -1)))


@pytest.mark.parametrize("method", [tz.NUTS(), tz.SVI(), tz.EmpiricalBayes()], ids=["nuts", "svi", "empirical_bayes"])
def test_loo_of_independent_tasks_matches_the_closed_form(method):
    data = tz.TaskData.from_arrays(DATA.x[:30, 1:], DATA.y[:30], DATA.task_index[:30])
    fit = tz.fit(tz.Model(P.Independent(100), tz.likelihoods.Gaussian(30), standardize=False), data, method)

    def compute_log_evidence(rows):
        covariance = 1e4 * data.x[rows] @ data.x[rows].T + 900 * np.eye(len(rows))
        return stats.multivariate_normal.logpdf(data.y[rows], cov=covariance)

    task_evidence = compute_log_evidence(np.arange(10))
    assert fit.loo("task").elpd_i[0] == pytest.approx(task_evidence)
    row_scores = fit.loo("row")
    assert row_scores.elpd_i[0] == pytest.approx(task_evidence - compute_log_evidence(np.arange(1, 10)))
    assert az.loo(fit.to_arviz()).elpd == pytest.approx(row_scores.elpd)


def test_loo_warns_when_one_draw_dominates():
    fit = tz.fit(tz.Model(P.Pooled(), tz.likelihoods.Gaussian(0.01)), DATA, tz.EmpiricalBayes(starts=1))
    with pytest.warns(UserWarning, match="18 of 18 tasks are unreliable"):
        assert fit.loo("task").warning


@pytest.mark.slow
def test_task_log_likelihood_marginalizes_per_task_noise():
    fit = fit_without_warnings(tz.Model(P.Pooled(), tz.likelihoods.Gaussian("per_task")), DATA)
    draw = fit.posterior.isel(chain=0, draw=0)
    offsets = np.linspace(-8, 8, 2001)
    weights = stats.norm.pdf(offsets) * 0.008
    noise = draw["noise"].item() * np.exp(draw["noise_spread"].item() * offsets)
    log_densities = stats.norm.logpdf(DATA.y[:10], DATA.x[:10] @ draw["population_mean"].to_numpy(), noise[:, None])
    actual = fit.to_arviz("task")["log_likelihood"]["reaction_ms"][0, 0, 0]
    assert actual == pytest.approx(logsumexp(log_densities.sum(1), b=weights), abs=1e-3)


@pytest.mark.parametrize("method", [tz.SVI(), tz.EmpiricalBayes()], ids=["svi", "empirical_bayes"])
@pytest.mark.filterwarnings("ignore:The approximate posterior")
def test_loo_of_approximate_methods_matches_nuts(fit, loo, method):
    """Scoring a point estimate would be too high by the number of the population's parameters, six."""
    approximate = fit_without_warnings(fit.model, DATA, method)
    for unit in ("row", "task"):
        assert approximate.loo(unit).elpd == pytest.approx(loo[unit].elpd, abs=2)


def test_loo_is_unchanged_by_blocks_and_a_temporary_file(fit, loo, monkeypatch):
    monkeypatch.setattr("taskzoo.inference.scoring.pointwise._MAX_BLOCK_ELEMENTS", 4000 * 7)
    monkeypatch.setattr("taskzoo.inference.scoring.pointwise._MAX_BYTES_IN_MEMORY", 1000)
    np.testing.assert_array_equal(fit.loo().elpd_i, loo["row"].elpd_i)


def test_arviz_summarizes_scores_and_plots_the_exported_tree(fit, pooled, loo):
    matplotlib.use("agg")
    tree = fit.to_arviz()
    task_tree = fit.to_arviz("task")
    assert az.summary(tree, round_to="none").loc["noise", "mean"] == pytest.approx(fit.summary().loc["noise", "mean"])
    assert az.loo(tree).elpd == pytest.approx(loo["row"].elpd, abs=0.2)
    assert az.loo(task_tree).elpd == pytest.approx(loo["task"].elpd, abs=0.2)
    assert az.compare({"pooled": pooled.to_arviz("task"), "shared": task_tree}).index[0] == "shared"

    trace = az.plot_trace(tree, var_names=["noise"], backend="matplotlib").viz["figure"].item()
    np.testing.assert_array_equal(trace.axes[0].lines[0].get_ydata(), fit.posterior["noise"][0])
    check = az.plot_ppc_dist(tree, num_samples=10, backend="matplotlib").viz["figure"].item()
    assert len(check.axes[0].lines) == 11


def test_compare_ranks_fits_and_gives_stacking_weights(fit, pooled, loo):
    table = tz.compare({"pooled": pooled, "shared": fit}, unit="task")
    assert table.index.tolist() == ["shared", "pooled"]
    assert table.loc["shared", "elpd"] == pytest.approx(loo["task"].elpd)
    assert table.loc["shared", "weight"] > 0.5
    assert table["ok"].all()


def test_compare_gives_weights_when_task_densities_underflow():
    data = DATA.with_target(DATA.y * 1e40)
    fits = {name: tz.fit(tz.Model(prior), data) for name, prior in {"a": P.Pooled(), "b": P.SharedMean()}.items()}
    table = tz.compare(fits, unit="task")
    assert table["elpd"].max() < -18 * 800
    assert table.loc["b", "weight"] > 0.6


def test_compare_rejects_fits_to_different_targets(fit):
    other = replace_in_fit(fit, data=DATA.with_target(np.log(DATA.y)))
    with pytest.raises(tz.DataError, match="different rows"):
        tz.compare({"a": fit, "b": other})
