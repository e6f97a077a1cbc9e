"""Default settings give correct posteriors for ill-conditioned data, and are invariant to units, labels and order."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import assert_mean, assert_same_distribution, fit_without_warnings, get_sleepstudy_fit
from numpyro import handlers
from scipy import integrate, stats
from scipy.special import expit

import taskzoo as tz

P = tz.priors
SHARED_MEAN = tz.Model(P.SharedMean())
SAMPLE_DIMS = ["chain", "draw"]
SLEEP = tz.datasets.load_frame("sleepstudy")
TRUE_COEF = np.array([[250.0, 10.0]]) + np.random.default_rng(0).normal(size=(18, 2)) * [25, 6]
TRUE_MEANS = (TRUE_COEF[np.repeat(np.arange(18), 10)] * np.column_stack([np.ones(180), SLEEP["day"]])).sum(1)
#: Every test with two inputs uses these tasks, so that all of them share their compiled programs.
SIX_TASKS = SLEEP.head(60).assign(
    day_copy=SLEEP["day"],
    rescaled_day=2 * SLEEP["day"] + 1,
    is_late=SLEEP["day"] > 6,
    task_constant=SLEEP["task"] % 7,
    rare_level=np.where(np.arange(60) < 2, "b", "a"),
)


def read_sleep_data(frame, inputs="day", **roles):
    return tz.TaskData.from_frame(frame, task="task", target="reaction_ms", inputs=inputs, **roles)


def sample_means(fit):
    return fit.sample_predictions(of="mean").to_numpy()


@pytest.mark.parametrize(
    ("new_columns", "restore_units"),
    [
        ({"reaction_ms": SLEEP["reaction_ms"] / 25 + 1e9}, lambda y: (y - 1e9) * 25),
        ({"reaction_ms": SLEEP["reaction_ms"] * -1e-12}, lambda y: y / -1e-12),
        ({"day": pd.Timestamp("2031-05-01") + pd.to_timedelta(SLEEP["day"], "s")}, lambda y: y),
        ({"day": 1.9e18 + 8.64e13 * SLEEP["day"]}, lambda y: y),
        ({"task": (1000 - SLEEP["task"]).astype(str)}, lambda y: y),
    ],
    ids=["near 1e9", "tiny and negated", "timestamps a second apart", "nanoseconds", "tasks in reverse"],
)
def test_posterior_is_invariant_to_units_and_task_labels(new_columns, restore_units):
    fit = tz.fit(SHARED_MEAN, read_sleep_data(SLEEP.assign(**new_columns)))
    assert_same_distribution(restore_units(sample_means(fit))[..., ::7], sample_means(get_sleepstudy_fit())[..., ::7])


def test_posterior_is_invariant_to_row_order_and_frame_library():
    expected = get_sleepstudy_fit().posterior
    assert tz.fit(SHARED_MEAN, read_sleep_data(pl.from_pandas(SLEEP.iloc[:, ::-1]))).posterior.equals(expected)
    shuffled_fit = tz.fit(SHARED_MEAN, read_sleep_data(SLEEP.sample(frac=1, random_state=0)))
    assert_same_distribution(shuffled_fit.posterior["coef"], expected["coef"])


@pytest.mark.slow
def test_posterior_is_invariant_to_input_order():
    first = tz.fit(SHARED_MEAN, read_sleep_data(SIX_TASKS, ["day", "is_late"])).posterior
    second = tz.fit(SHARED_MEAN, read_sleep_data(SIX_TASKS, ["is_late", "day"])).posterior
    for name in ("coef", "population_sd"):
        assert_same_distribution(first[name], second[name].sel(input=first["input"]))


def test_noiseless_data_give_true_coefficients_and_a_finding():
    fit = tz.fit(SHARED_MEAN, read_sleep_data(SLEEP.assign(reaction_ms=TRUE_MEANS)))
    np.testing.assert_allclose(fit.posterior["coef"].mean(SAMPLE_DIMS), TRUE_COEF, atol=1e-4)
    assert [finding.name for finding in fit.diagnose().findings if finding.kind == "misfit"] == ["perfect fit"]


def test_constant_input_keeps_its_prior_and_does_not_affect_task_means():
    fit = tz.fit(SHARED_MEAN, read_sleep_data(SLEEP.assign(day=3.0)))
    assert_mean(fit.posterior["population_mean"].sel(input="day") ** 2, (2.5 * fit.scaling.scale) ** 2)
    task_means = SLEEP.groupby("task")["reaction_ms"].mean()
    assert np.corrcoef(sample_means(fit).mean((0, 1))[::10], task_means)[0, 1] > 0.999


def test_diagnosis_reports_an_extreme_outlier():
    frame = SLEEP.assign(reaction_ms=SLEEP["reaction_ms"].mask(SLEEP.index == 7, 1e6))
    assert "position 7 alone holds" in repr(tz.fit(SHARED_MEAN, read_sleep_data(frame)).diagnose())


def compute_dense_moments(posterior, data, row_indices):
    """Return the mean and sd of the expectation of the rows at `row_indices`, given each draw of the population."""
    means, sds, correlations, noises = (
        posterior[name].to_numpy() for name in ("population_mean", "population_sd", "population_corr", "noise")
    )
    is_same_task = data.task_index[:, None] == data.task_index
    upper_rows, upper_columns = np.triu_indices(len(data.inputs), 1)
    row_mean = np.empty((*noises.shape, len(row_indices)))
    row_variance = np.empty_like(row_mean)
    for draw in np.ndindex(noises.shape):
        correlation = np.eye(len(data.inputs))
        correlation[upper_rows, upper_columns] = correlation[upper_columns, upper_rows] = correlations[draw]
        prior_mean = data.x @ means[draw]
        covariance = is_same_task * (data.x @ (np.outer(sds[draw], sds[draw]) * correlation) @ data.x.T)
        cross_covariance = covariance[:, row_indices]
        gain = np.linalg.solve(covariance + noises[draw] ** 2 * np.eye(data.n_rows), cross_covariance).T
        row_mean[draw] = prior_mean[row_indices] + gain @ (data.y - prior_mean)
        row_variance[draw] = np.diag(cross_covariance[row_indices] - gain @ cross_covariance)
    return row_mean, np.sqrt(row_variance)


ILL_CONDITIONED_CASES = {
    "duplicated": (SIX_TASKS, ["day", "day_copy"]),
    "collinear": (SIX_TASKS, ["rescaled_day", "day"]),
    "constant within tasks": (SIX_TASKS, ["day", "task_constant"]),
    "level in one task": (SIX_TASKS, ["day", "rare_level"]),
    "extreme outliers": (SLEEP.assign(reaction_ms=SLEEP["reaction_ms"].mask(SLEEP.index % 25 == 7, 1e6)), ["day"]),
    "one task": (SLEEP.head(10), ["day"]),
    "one row per task": (SLEEP[::11], ["day"]),
}


@pytest.mark.parametrize("name", ILL_CONDITIONED_CASES)
@pytest.mark.slow
def test_ill_conditioned_design_matches_dense_gaussian(name):
    data = read_sleep_data(*ILL_CONDITIONED_CASES[name])
    fit = tz.fit(SHARED_MEAN, data)
    row_indices = np.arange(0, data.n_rows, 5)
    mean, sd = compute_dense_moments(fit.posterior.isel(draw=slice(None, None, 4)), data, row_indices)
    z_scores = (sample_means(fit)[:, ::4, row_indices] - mean) / sd
    assert_mean(z_scores, 0)
    assert_mean(z_scores**2, 1)


@pytest.mark.slow
def test_coefficients_are_recovered_if_one_task_has_1000_times_the_rows():
    rng = np.random.default_rng(0)
    true_coef = rng.normal([0.5, 1.0], 0.5, (18, 2))
    task = np.repeat(np.arange(18), [5000, *[5] * 17])
    x = rng.normal(size=len(task))
    data = tz.TaskData.from_arrays(x, rng.normal(true_coef[task, 0] + true_coef[task, 1] * x), task)
    coef = tz.fit(SHARED_MEAN, data).posterior["coef"]
    largest_task = data.take(data.task_index == 0)
    least_squares_coef, *_ = np.linalg.lstsq(largest_task.x, largest_task.y)
    np.testing.assert_allclose(coef.mean(SAMPLE_DIMS)[0], least_squares_coef, atol=0.003)
    assert (np.abs(coef.mean(SAMPLE_DIMS) - true_coef) < 4 * coef.std(SAMPLE_DIMS)).all()


def assert_slopes_match_unpooled_estimates(fit):
    slopes = fit.posterior["coef"].sel(input="day")
    assert (np.abs(slopes.mean(SAMPLE_DIMS) - fit.single_task()["day"].to_numpy()) < slopes.std(SAMPLE_DIMS)).all()
    assert np.isfinite(fit.summary()["mean"]).all()


@pytest.mark.slow
def test_fit_with_more_factors_than_tasks_and_inputs():
    assert_slopes_match_unpooled_estimates(tz.fit(tz.Model(P.Subspace(4)), read_sleep_data(SLEEP.head(30))))


@pytest.mark.slow
def test_fit_with_more_clusters_than_tasks():
    fit = tz.fit(tz.Model(P.Clusters(5, tied=True)), read_sleep_data(SLEEP.head(30)))
    assert_slopes_match_unpooled_estimates(fit)
    membership = fit.membership().to_numpy()
    total_variation = np.abs(membership[:, None] - membership).sum(-1) / 2
    # The least squares slopes of the three tasks are 22, 2 and 6 ms per day.
    assert total_variation[1, 2] < total_variation[0, 1:].min()


@pytest.mark.slow
def test_rare_positives_match_quadrature():
    data = tz.TaskData.from_arrays(None, np.arange(3000) == 0, np.arange(3000) // 1000)
    draws = tz.fit(tz.Model(P.Independent()), data).posterior["coef"][..., 0]

    def compute_posterior_mean(positive_count):
        def evaluate_density(eta):
            return stats.norm.pdf(eta, 0, 2.5) * stats.binom.pmf(positive_count, 1000, expit(eta))

        first_moment, _ = integrate.quad(lambda eta: eta * evaluate_density(eta), -25, 0)
        normalizer, _ = integrate.quad(evaluate_density, -25, 0)
        return first_moment / normalizer

    assert_mean(draws, [compute_posterior_mean(positive_count) for positive_count in (1, 0, 0)])


def test_correlation_factor_is_finite_if_a_partial_correlation_rounds_to_minus_one(float64):
    with handlers.substitute(data={"partial_correlation": jnp.array([1e-300, 0.5, 0.5])}):
        factor = P.SharedMean().sample_correlation(3)
    np.testing.assert_allclose(factor, [[1, 0, 0], [-1, 0, 0], [0, 0, 1]], atol=1e-12)


@pytest.mark.slow
def test_gradient_is_accurate_for_noiseless_data_with_clusters_and_a_shared_input():
    """Rounding error in the gradient would force small steps, and so long trajectories."""
    frame = SLEEP.assign(is_odd=SLEEP["day"] % 2, reaction_ms=TRUE_MEANS + SLEEP["day"] % 2)
    method = tz.NUTS(chains=2, draws=100, warmup=400, max_thin=1)
    fit = fit_without_warnings(tz.Model(P.Clusters(2, tied=True)), read_sleep_data(frame, shared="is_odd"), method)
    assert fit.sample_stats["n_steps"].mean() < 100
    np.testing.assert_allclose(fit.posterior["shared"], 1, atol=1e-3)
