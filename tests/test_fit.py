"""What a fit reports: units, predictions, ranks, new tasks and diagnoses."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from helpers import assert_mean, assert_same_distribution, fit_without_warnings, get_sleepstudy_fit
from scipy import stats

import taskzoo as tz

P = tz.priors
L = tz.likelihoods
FRAME = tz.datasets.load_frame("sleepstudy")
DATA = tz.datasets.load("sleepstudy")
HELD_OUT_ROWS = FRAME[FRAME["task"] == 335]


@pytest.fixture(scope="module")
def fit():
    return get_sleepstudy_fit()


@pytest.fixture(scope="module")
def parent(fit):
    """A fit without `HELD_OUT_ROWS`. Tests adapt it to one task of ten rows, so that they share one program."""
    data = tz.TaskData.from_frame(FRAME.drop(HELD_OUT_ROWS.index), task="task", target="reaction_ms", inputs="day")
    return tz.fit(tz.Model(P.SharedMean(), standardize=fit.scaling), data)


def test_estimates_and_predictions_are_in_raw_units():
    """With flat hyperpriors, pooling is least squares on the raw columns."""
    frame = tz.datasets.load_frame("cheese").assign(price=lambda table: 1e4 + 100 * table["price"])
    data = tz.TaskData.from_frame(frame, task="task", target="volume", inputs="price", shared="display")
    fit = tz.fit(tz.Model(P.Pooled()), data, tz.EmpiricalBayes(hyperprior=False))
    design = np.column_stack([data.x, data.shared_x])
    coef, (squares,), *_ = np.linalg.lstsq(design, data.y)
    noise = np.sqrt(squares / data.n_rows)
    np.testing.assert_allclose(fit.summary()["estimate"], [*coef, noise], rtol=1e-5)
    np.testing.assert_allclose(fit.predict(of="mean")["mean"], design @ coef, rtol=1e-5, atol=0.01)
    assert fit.estimate["log_likelihood"] == pytest.approx(stats.norm.logpdf(data.y, design @ coef, noise).sum())


@pytest.mark.slow
def test_feature_effects_are_in_raw_units():
    rng = np.random.default_rng(0)
    size = rng.normal(500, 50, 30)
    task = np.repeat(np.arange(30), 10)
    x = rng.normal(20, 3, 300)
    y = (7 + 0.2 * size[task]) + (1 - 0.01 * size[task]) * x + rng.normal(size=300)
    data = tz.TaskData.from_arrays(x, y, task, task_features=size[task])
    table = tz.fit(tz.Model(P.TaskFeatures()), data, tz.EmpiricalBayes()).summary(["population_mean", "feature_effect"])
    np.testing.assert_array_less(abs(table["mean"] - [7, 1, 0.2, -0.01]), 4 * table["sd"])
    np.testing.assert_array_less(table["sd"], [8, 0.4, 0.02, 0.001])


@pytest.mark.parametrize("activation", ["linear", "tanh"])
@pytest.mark.slow
def test_hidden_units_are_aligned_and_reproduce_the_predictions(activation):
    model = tz.zoo.bakker_heskes(activation=activation)
    given = {"noise": 0.3, "mean": [0, 2, 1], "sd": [0.5, 0.5, 0.5]}
    weights = {"hidden_weights": [[1, 0, 0], [0, 1, -1.0]], "hidden_bias": [[0.0], [0.5]]}
    simulated = tz.simulate(model, inputs=3, given=given | (weights if activation == "tanh" else {})).data
    data = tz.TaskData.from_arrays(3 + 2 * simulated.x[:, 1:], 10 * simulated.y, simulated.task_index)
    fit = fit_without_warnings(model, data, tz.NUTS(draws=200, max_thin=1))
    weights = fit.posterior["hidden_weights"].to_numpy()
    coef = fit.posterior["coef"].to_numpy()[:, :, 0]
    units = weights @ data.x[0] if activation == "linear" else np.tanh(weights @ data.x[0])
    expected = coef[..., 0] + (coef[..., 1:] * units).sum(-1)
    np.testing.assert_allclose(fit.sample_predictions(data.take([0]), of="mean")[..., 0], expected)
    assert np.ptp(weights[..., 1:].mean(1), axis=0).max() < 0.1 * np.abs(weights[..., 1:]).max()


def test_predictions_preserve_row_order_and_index(fit):
    new = FRAME.sample(30, random_state=0).drop(columns="reaction_ms")
    table = fit.predict(new)
    pd.testing.assert_frame_equal(table, fit.predict().loc[new.index])
    np.testing.assert_allclose(fit.predict(pl.DataFrame(new.to_dict("list"))), table)
    assert fit.predict(new.head(0)).shape == (0, 4)


def test_predictions_average_over_draws(fit):
    new = pd.DataFrame({"task": [309], "day": [12.0]})
    mean = fit.posterior["coef"].sel(task=309).to_numpy().reshape(-1, 2) @ [1, 12]
    noise = fit.posterior["noise"].to_numpy().ravel()
    np.testing.assert_allclose(
        fit.predict(new, of="mean", prob=0.5).iloc[0], [mean.mean(), mean.std(), *np.quantile(mean, [0.25, 0.75])]
    )
    target = fit.predict(new).iloc[0]
    assert target["sd"] == pytest.approx(np.sqrt(mean.var() + (noise**2).mean()))
    levels = [stats.norm.cdf(target[side], mean, noise).mean() for side in ("lower", "upper")]
    np.testing.assert_allclose(levels, [0.05, 0.95], atol=4.5 * np.sqrt(0.05 * 0.95 / 4000))
    assert_mean((fit.sample_predictions(new)[..., 0] - target["mean"]) ** 2, target["sd"] ** 2)


def test_predicting_an_unseen_task_requires_new_tasks(fit):
    with pytest.raises(tz.DataError, match=r"task 3080.*new_tasks=True"):
        fit.predict(pd.DataFrame({"task": [3080], "day": [0]}))
    new = pd.DataFrame({"task": [1, 308, 2], "day": [0, 0, 0]})
    draws = fit.sample_predictions(new, of="mean", new_tasks=True)
    posterior = fit.posterior.sel(input="intercept")
    np.testing.assert_allclose(draws[..., 1], posterior["coef"].sel(task=308))
    first, second = ((draws[..., row] - posterior["population_mean"]) / posterior["population_sd"] for row in (0, 2))
    assert_mean(np.stack([first, first**2, first * second], -1), [0, 1, 0])


def test_adapted_fit_also_predicts_the_tasks_of_its_parent(parent):
    known_rows = FRAME.head(10)
    new_rows = known_rows.assign(task=1)
    adapted = parent.adapt(new_rows)
    combined = adapted.predict(pd.concat([known_rows, new_rows]))
    np.testing.assert_allclose(combined, pd.concat([parent.predict(known_rows), adapted.predict(new_rows)]))
    with pytest.raises(tz.DataError, match="under another type"):
        parent.predict(known_rows.astype({"task": str}), new_tasks=True)


def test_ranks_match_the_posterior_draws(fit):
    table = fit.rank("day")
    slopes = fit.posterior["coef"].sel(input="day")
    assert table.index[0] == 308
    assert table.loc[335, "rank"] == pytest.approx((slopes >= slopes.sel(task=335)).sum("task").mean())
    assert ((table["lower"] <= table["rank"]) & (table["rank"] <= table["upper"])).all()
    with pytest.raises(tz.DataError, match="Did you mean 'day'"):
        fit.rank("days")


def test_adapt_matches_a_refit(fit, parent):
    adapted = parent.adapt(HELD_OUT_ROWS)
    assert_same_distribution(adapted.posterior["coef"].sel(task=335), fit.posterior["coef"].sel(task=335))
    assert_same_distribution(adapted.sample_predictions(), fit.sample_predictions(HELD_OUT_ROWS, seed=1))
    assert (adapted.summary()["sd"] < adapted.summary()["population_sd"]).all()
    assert adapted.to_arviz()["observed_data"]["reaction_ms"].size == 10
    with pytest.raises(tz.DataError, match="already has the task 308"):
        fit.adapt(FRAME.head(3))


def test_adapt_warns_about_an_outlying_task(parent):
    with pytest.warns(tz.ConvergenceWarning, match="moves the population"):
        assert not parent.adapt(FRAME.head(10).assign(task=1, reaction_ms=5000 * FRAME["day"])).diagnose().ok


def test_frozen_scaling_rejects_other_columns(fit):
    with pytest.raises(tz.DataError, match="frozen scaling"):
        tz.fit(tz.Model(P.Pooled(), standardize=fit.scaling), tz.datasets.load("cheese"))


def test_short_chains_warn_and_fail(fit):
    with pytest.warns(tz.ConvergenceWarning, match="effective draws"):
        short = tz.fit(fit.model, DATA, tz.NUTS(chains=1, draws=50))
    assert not short.diagnose().ok
    assert "FAILED" in repr(short)


def test_divergences_warn_and_fail():
    class DiscontinuousPrior(tz.priors.Prior):
        def __call__(self, tasks):
            mean = numpyro.sample("mean", dist.Normal(jnp.zeros(tasks.n_inputs)).to_event(1))
            numpyro.factor("barrier", jnp.where(numpyro.sample("free", dist.Normal()) > 1.5, -1e6, 0.0))
            return tz.priors.Law(mean)

    with pytest.warns(tz.ConvergenceWarning, match="diverged"):
        assert not tz.fit(tz.Model(DiscontinuousPrior()), DATA).diagnose().ok


@pytest.mark.parametrize(
    ("sample_errors", "expected"),
    [
        (lambda rng, task: rng.normal(size=len(task)), set()),
        (lambda rng, task: rng.normal(size=len(task)) * rng.lognormal(0, 0.4, 40)[task], {"unequal noise"}),
        (lambda rng, task: rng.standard_t(4, len(task)), {"heavy tails"}),
    ],
    ids=["gaussian", "unequal_noise", "heavy_tails"],
)
def test_residual_checks_report_the_simulated_misfit(sample_errors, expected):
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(40), 50)
    data = tz.TaskData.from_arrays(None, rng.normal(size=40)[task] + sample_errors(rng, task), task)
    diagnosis = tz.fit(tz.Model(P.SharedMean()), data, tz.EmpiricalBayes()).diagnose()
    assert diagnosis.ok
    assert {finding.name for finding in diagnosis.findings} == expected


def test_count_predictions_scale_with_exposure_and_overdispersion_is_reported():
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(10), 30)
    people = rng.uniform(1e6, 5e6, 300)
    y = rng.poisson(2e-5 * people * rng.gamma(10, 0.1, 300))
    data = tz.TaskData.from_arrays(None, y, task, columns={"people": people})
    fit = tz.fit(tz.Model(P.Pooled(), L.Poisson("people")), data)
    rate = y.sum() / people.sum()
    assert_mean(np.exp(fit.posterior["population_mean"]), rate)
    table = fit.predict(pd.DataFrame({"task": [0], "people": [1e7]})).iloc[0]
    np.testing.assert_allclose(
        table[["mean", "lower", "upper"]], [1e7 * rate, *stats.poisson.interval(0.9, 1e7 * rate)], rtol=0.015
    )
    assert [finding.name for finding in fit.diagnose().findings] == ["overdispersion"]


def test_draws_that_exceed_memory_are_rejected(fit):
    with pytest.raises(MemoryError, match="fewer draws"):
        tz.fit(fit.model, DATA, tz.NUTS(draws=10**8))
