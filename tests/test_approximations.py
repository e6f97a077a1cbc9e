"""Empirical Bayes against lme4, SVI against NUTS, and the failures that they report."""

import numpy as np
import pytest
from helpers import fit_without_warnings, get_sleepstudy_fit

import taskzoo as tz
from taskzoo.inference.approximate import corrections, svi
from taskzoo.inference.approximate.mode_search import find_optimum
from taskzoo.inference.runtime.compilation import JitFunction

MODEL = tz.Model(tz.priors.SharedMean())
MAXIMUM_LIKELIHOOD = tz.EmpiricalBayes(hyperprior=False)
SLEEP = tz.datasets.load("sleepstudy")


@pytest.fixture
def without_nuts_correction(monkeypatch):
    """Disable the NUTS correction, which would otherwise repair a poor approximation in a fit with few tasks."""
    monkeypatch.setattr(corrections, "_MAX_NUTS_TASKS", 0)


def get_failure_names(fit):
    return [finding.name for finding in fit.diagnose().findings if finding.kind == "failure"]


def make_rare_input_data(task_count):
    """Return data whose input varies in two tasks. It has sleepstudy's name, so that compiled programs are shared."""
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(task_count), 40)
    x = (task < 2) & (rng.random(len(task)) < 0.25)
    y = rng.normal(0, 0.5, task_count)[task] + x + rng.normal(size=len(task))
    return tz.TaskData.from_arrays(x, y, task, inputs=["day"])


def test_sleepstudy_matches_lme4():
    estimate = tz.fit(MODEL, SLEEP, MAXIMUM_LIKELIHOOD).estimate
    assert estimate["log_likelihood"] == pytest.approx(-875.9697, abs=1e-4)
    np.testing.assert_allclose(estimate["population_mean"], [251.405, 10.467], atol=1e-3)
    np.testing.assert_allclose(estimate["population_sd"], [23.780, 5.717], atol=1e-3)
    np.testing.assert_allclose(estimate["population_corr"], [0.081], atol=1e-3)
    assert estimate["noise"] == pytest.approx(25.592, abs=1e-3)

    sd, correlation, mean = (estimate[f"population_{name}"].to_numpy() for name in ("sd", "corr", "mean"))
    precision = np.linalg.inv(np.outer(sd, sd) * np.where(np.eye(2), 1, correlation))
    x, y = (array[SLEEP.task_index == 0] / estimate["noise"].item() for array in (SLEEP.x, SLEEP.y))
    expected_mode = np.linalg.solve(x.T @ x + precision, x.T @ y + precision @ mean)
    np.testing.assert_allclose(estimate["coef"].sel(task=308), expected_mode)


def test_standard_errors_do_not_depend_on_standardization():
    summaries = [
        tz.fit(tz.Model(tz.priors.Pooled(), standardize=standardize), SLEEP, MAXIMUM_LIKELIHOOD).summary()
        for standardize in (True, False)
    ]
    expected = summaries[0].loc["noise", "estimate"] * np.sqrt(np.diag(np.linalg.inv(SLEEP.x.T @ SLEEP.x)))
    for summary in summaries:
        np.testing.assert_allclose(summary["sd"][:2], expected, rtol=4.5 / np.sqrt(1000))


def test_contraception_matches_lme4():
    frame = tz.datasets.load_frame("contraception")
    data = tz.TaskData.from_frame(frame, task="task", target="uses_contraception", shared=["age_centered", "urban"])
    fit = tz.fit(MODEL, data, MAXIMUM_LIKELIHOOD)
    assert fit.estimate["log_likelihood"] == pytest.approx(-1250.063, abs=1e-3)
    np.testing.assert_allclose(fit.summary()["estimate"], [-0.7035, 0.4411, 0.009024, 0.6527], rtol=2e-4)
    assert "Bernoulli for P(uses_contraception = 1)" in repr(fit)


def test_svi_is_close_to_nuts():
    exact = get_sleepstudy_fit().summary()
    approximate = fit_without_warnings(MODEL, SLEEP, tz.SVI()).summary()
    np.testing.assert_array_less(abs(approximate["mean"] - exact["mean"]), 0.2 * exact["sd"])
    np.testing.assert_allclose(approximate["sd"], exact["sd"], rtol=0.2)
    assert "r_hat" not in approximate


@pytest.mark.slow
def test_svi_reports_a_posterior_that_is_not_gaussian():
    """The likelihood is invariant to rotations of two linear hidden units, so the posterior is a ring."""
    model = tz.zoo.bakker_heskes(activation="linear")
    data = tz.simulate(model, inputs=5, given={"noise": 0.1}).data
    with pytest.warns(tz.ConvergenceWarning, match="Pareto k"):
        assert not tz.fit(model, data, tz.SVI()).diagnose().ok


def test_empirical_bayes_reports_an_optimizer_that_did_not_converge():
    with pytest.warns(tz.ConvergenceWarning, match="did not converge"):
        fit = tz.fit(MODEL, SLEEP, tz.EmpiricalBayes(max_steps=1))
    assert "optimiser" in get_failure_names(fit)


@pytest.mark.usefixtures("without_nuts_correction")
def test_svi_fails_if_max_steps_is_too_small_to_compare_two_windows():
    with pytest.warns(tz.ConvergenceWarning, match="still rising"):
        assert "elbo" in get_failure_names(tz.fit(MODEL, SLEEP, tz.SVI(starts=1, draws=100, max_steps=1)))


@pytest.mark.usefixtures("without_nuts_correction")
def test_svi_reports_an_elbo_that_is_still_rising(monkeypatch):
    """With the same `max_steps`, SVI converges from the Laplace approximation but not from a far narrower guide."""
    method = tz.SVI(starts=1, draws=100, max_steps=1000)
    assert "elbo" not in get_failure_names(fit_without_warnings(MODEL, SLEEP, method))

    def find_narrow_optimum(*arguments, **keywords):
        # Adam raises each log sd by about 0.05 per step, so it needs about 1,400 steps to undo the factor.
        optimum = find_optimum(*arguments, **keywords)
        laplace = optimum.laplace._replace(covariance_factor=1e-30 * optimum.laplace.covariance_factor)
        return optimum._replace(laplace=laplace)

    monkeypatch.setattr(svi, "find_optimum", find_narrow_optimum)
    with pytest.warns(tz.ConvergenceWarning, match="still rising after 1000 steps"):
        fit = tz.fit(MODEL, SLEEP, method)
    assert "elbo" in get_failure_names(fit)


@pytest.mark.usefixtures("without_nuts_correction")
def test_every_precompiled_program_is_run(monkeypatch):
    precompiled = set()
    executed = set()
    call = JitFunction.__call__

    def record_precompile(function, /, *arguments, **static):
        precompiled.add(function.compile(*arguments, **static))

    def record_call(function, /, *arguments, **static):
        executed.add(function.compile(*arguments, **static))
        return call(function, *arguments, **static)

    monkeypatch.setattr(JitFunction, "precompile", record_precompile)
    monkeypatch.setattr(JitFunction, "__call__", record_call)
    fit_without_warnings(MODEL, SLEEP, tz.SVI(starts=1, draws=30, max_steps=1))
    # The gradient, Adam's steps, the task sampler and the population parameters.
    assert len(precompiled) == 4
    assert precompiled <= executed


@pytest.mark.filterwarnings("ignore::taskzoo.ConvergenceWarning")
@pytest.mark.usefixtures("without_nuts_correction")
def test_intervals_of_a_rare_input_are_corrected():
    data = make_rare_input_data(18)
    exact = tz.fit(MODEL, data).posterior.sel(input="day")
    approximate = tz.fit(MODEL, data, tz.EmpiricalBayes()).posterior.sel(input="day")
    for name in ("population_mean", "population_sd"):
        assert 0.5 < approximate[name].std() / exact[name].std() < 2


def test_a_rare_input_is_reported_in_a_minibatch_fit():
    with pytest.warns(tz.ConvergenceWarning, match="the standard deviation of 'day'"):
        fit = tz.fit(MODEL, make_rare_input_data(4 * 18), tz.EmpiricalBayes(draws=100, batch=18))
    assert "scarce input" in get_failure_names(fit)
