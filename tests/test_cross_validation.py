"""K-fold scores, stacks and prior sensitivity."""

import arviz as az
import numpy as np
import pandas as pd
import pytest
from helpers import assert_mean, get_sleepstudy_fit, replace_in_fit
from scipy import stats

import taskzoo as tz
from taskzoo.inference.runtime import compilation
from taskzoo.inference.scoring.kfold import assign_folds

P = tz.priors
L = tz.likelihoods
pytestmark = pytest.mark.filterwarnings("ignore:The scores of")


def compute_conditional_log_density(covariance, y, rows, given):
    joint = rows | given
    log_marginal = stats.multivariate_normal(cov=covariance[np.ix_(given, given)]).logpdf(y[given])
    return stats.multivariate_normal(cov=covariance[np.ix_(joint, joint)]).logpdf(y[joint]) - log_marginal


def shorten_refits(fit):
    """Return `fit` with a method whose chains are too short to pass the diagnostics."""
    return replace_in_fit(fit, method=tz.NUTS(draws=20, warmup=50))


def compute_graph_covariance(task_index):
    """Return the marginal covariance of the targets under the model of `graph_fit`."""
    laplacian = np.diag([1, 2, 2, 1]) - np.eye(4, k=1) - np.eye(4, k=-1)
    return np.linalg.inv(4 * laplacian + np.eye(4) / 4)[np.ix_(task_index, task_index)] + np.eye(len(task_index))


@pytest.fixture(scope="module")
def graph_fit():
    model = tz.Model(P.Graph([(0, 1), (1, 2), (2, 3)], 4.0, level_scale=1.0), L.Gaussian(1.0), standardize=False)
    task_index = np.repeat(np.arange(4), [2, 3, 4, 5])
    y = np.linalg.cholesky(compute_graph_covariance(task_index)) @ np.random.default_rng(0).standard_normal(14)
    return tz.fit(model, tz.TaskData.from_arrays(None, y, task_index))


# Task scores marginalize the whole field, so they have no Monte Carlo error and need few draws.
@pytest.mark.parametrize(
    ("unit", "folds", "draws", "tolerance"),
    [("row", np.arange(14) // 5, 4000, 0.04), ("task", np.array([0, 0, 1, 1]), 500, 1e-8)],
    ids=["row", "task"],
)
@pytest.mark.slow
def test_kfold_under_a_fixed_graph_matches_the_closed_form(graph_fit, unit, folds, draws, tolerance):
    """Neighbors share folds, so their rows would leak into each other's scores if they were not masked."""
    data = graph_fit.data
    covariance = compute_graph_covariance(data.task_index)
    unit_of_row = np.arange(14) if unit == "row" else data.task_index
    expected = [
        compute_conditional_log_density(covariance, data.y, rows=unit_of_row == index, given=folds[unit_of_row] != fold)
        for index, fold in enumerate(folds)
    ]
    scores = replace_in_fit(graph_fit, method=tz.NUTS(draws=draws)).kfold(unit, folds)
    np.testing.assert_allclose(scores.elpd_i, expected, atol=tolerance)


def test_single_task_fold_matches_loo_and_other_folds_reuse_its_programs():
    fit = get_sleepstudy_fit()
    scores = fit.kfold("task", np.arange(18).clip(max=2).tolist())
    programs = set(compilation._programs)
    with pytest.warns(tz.ConvergenceWarning, match="in 2 of 2 folds"):
        shorten_refits(fit).kfold("task", 2)
    assert set(compilation._programs) == programs
    np.testing.assert_allclose(scores.elpd_i[1], fit.loo("task").elpd_i[1], atol=0.25)
    assert scores.n_folds == 3
    assert not scores.warning


@pytest.mark.slow
@pytest.mark.parametrize("prior", [P.DirichletProcess(), P.Evolving()], ids=["process", "evolving"])
def test_logistic_kfold_matches_loo(prior):
    data = tz.simulate(tz.Model(P.SharedMean(), L.Bernoulli()), tasks=5, rows=6, given={"sd": [0.5, 0.5]}).data
    fit = tz.fit(tz.Model(prior), data)
    np.testing.assert_allclose(fit.kfold("task", 5).elpd_i, fit.loo("task", draws=4000).elpd_i, atol=0.3)
    np.testing.assert_allclose(fit.kfold("row", np.arange(30).clip(max=1)).elpd_i[0], fit.loo().elpd_i[0], atol=0.06)


def test_folds_are_stratified_by_task_and_invalid_folds_are_rejected():
    data = get_sleepstudy_fit().data
    rng = np.random.default_rng(0)
    assert (pd.crosstab(data.task_index, assign_folds(data, "row", 5, rng)) == 2).all(axis=None)
    by_task = pd.Series(np.arange(18) // 6, data.tasks)
    np.testing.assert_array_equal(assign_folds(data, "task", by_task[::-1], rng), by_task)
    for unit, folds in [
        ("task", by_task[1:]),
        ("task", 19),
        ("row", 1),
        ("row", 2.5),
        ("row", [0, 1]),
        ("task", np.zeros(18)),
    ]:
        with pytest.raises(tz.DataError, match="folds must"):
            get_sleepstudy_fit().kfold(unit, folds)


@pytest.mark.slow
def test_compare_by_folds_reports_failed_refits():
    fits = {"shared": get_sleepstudy_fit(), "pooled": get_sleepstudy_fit(P.Pooled())}
    table = tz.compare(fits, folds=2)
    assert table.index.tolist() == ["shared", "pooled"]
    assert table["ok"].all()
    short_fits = {name: shorten_refits(fit) for name, fit in fits.items()}
    with pytest.warns(tz.ConvergenceWarning):
        assert not tz.compare(short_fits, folds=2)["ok"].any()


def test_stack_predictions_match_the_weighted_mixture():
    fits = {"shared": get_sleepstudy_fit(), "pooled": get_sleepstudy_fit(P.Pooled())}
    rows = get_sleepstudy_fit().data.to_frame()[9::40]
    stack = tz.Stack(fits, {"shared": 1, "pooled": 3})
    shared, pooled = (np.vstack(fit.sample_predictions(rows).to_numpy()) for fit in fits.values())
    mixed = np.vstack([shared, pooled, pooled, pooled])
    table = stack.predict(rows)
    assert table.index.equals(rows.index)
    np.testing.assert_allclose(table[["mean", "sd"]].T, [mixed.mean(0), mixed.std(0)], atol=3)
    np.testing.assert_allclose((mixed < table["upper"].to_numpy()).mean(0), 0.95, atol=0.02)
    assert_mean(stack.sample_predictions(rows).to_numpy().reshape(2, 2000, -1), table["mean"])
    np.testing.assert_allclose(tz.Stack(fits).weights, tz.compare(fits)["weight"], atol=1e-8)
    with pytest.raises(tz.DataError, match="each of 'shared', 'pooled'"):
        tz.Stack(fits, {"shared": 1})


@pytest.mark.filterwarnings("ignore::taskzoo.ConvergenceWarning")
def test_power_scaling_detects_an_informative_hyperprior():
    def compute_sensitivity(tree):
        return az.psense(tree, var_names="population_sd")["population_sd"].max()

    tree = get_sleepstudy_fit().to_arviz("task")
    tight_tree = get_sleepstudy_fit(P.SharedMean(sd_scale=0.1)).to_arviz("task")
    # ArviZ reports a sensitivity above 0.05.
    assert compute_sensitivity(tight_tree) > 0.05 > compute_sensitivity(tree)
    noise = tree["posterior"]["noise"] / get_sleepstudy_fit().scaling.scale
    np.testing.assert_allclose(tree["log_prior"]["noise"], stats.halfnorm.logpdf(noise))
    assert "noise" in az.psense_summary(tree).index
