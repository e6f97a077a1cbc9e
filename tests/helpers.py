"""Small data sets, and comparison within Monte Carlo error."""

import warnings
from dataclasses import replace
from functools import cache

import numpy as np
from arviz_stats.base import array_stats

import taskzoo as tz


def fit_without_warnings(model, data, method=None, **keywords):
    """Return a fit that need not converge, by default from short chains, for tests that are not about convergence."""
    with warnings.catch_warnings(action="ignore", category=tz.ConvergenceWarning):
        return tz.fit(model, data, method or tz.NUTS(chains=2, draws=150, warmup=150, max_thin=1), **keywords)


def replace_in_fit(fit, **changes):
    """Return `fit` with other values for the `data`, `method` or `result` in `changes`, without fitting again."""
    return type(fit)(replace(fit._fitted, **changes))


def estimate_mean_and_mcse(draws):
    """Return the mean of `draws` over (chain, draw), and its Monte Carlo standard error."""
    draws = np.asarray(draws, float)
    flat = draws.reshape(*draws.shape[:2], -1)
    is_varying = np.ptp(flat, axis=(0, 1)) > 0
    mcse = np.zeros(flat.shape[-1])
    mcse[is_varying] = array_stats.mcse(flat[..., is_varying], 0, 1)
    return draws.mean((0, 1)), mcse.reshape(draws.shape[2:])


def assert_mean(draws, expected, expected_error=0.0):
    """Allow 4.5 standard errors, which a correct sampler exceeds once in 150,000 comparisons."""
    mean, mcse = estimate_mean_and_mcse(draws)
    np.testing.assert_array_less(np.abs(mean - expected), 4.5 * np.hypot(mcse, expected_error) + 1e-12)


def assert_probability(indicators, expected):
    """As `assert_mean`, with at least the standard error of independent draws, since a rare event may never occur."""
    count = indicators.shape[0] * indicators.shape[1]
    assert_mean(indicators, expected, np.sqrt((np.abs(expected * (1 - expected)) + 1 / count) / count))


def assert_same_distribution(draws, expected_draws):
    """Compare the means and the variances."""
    draws = np.asarray(draws)
    expected_draws = np.asarray(expected_draws)
    assert_mean(draws, *estimate_mean_and_mcse(expected_draws))
    center = expected_draws.mean((0, 1))
    assert_mean((draws - center) ** 2, *estimate_mean_and_mcse((expected_draws - center) ** 2))


def assert_score(score, densities):
    """Compare `score` with the log mean of a refit's `densities`. Both have about the same Monte Carlo error."""
    mean, mcse = estimate_mean_and_mcse(densities)
    assert abs(score - np.log(mean)) < 4.5 * np.sqrt(2) * mcse / mean


def simulate_two_groups(seed=0, *, gap=0.0, trend=0.0, tasks=60, rows=15):
    """Return data and each task's group, which a task feature gates.

    The groups' slopes differ by `gap`, and the intercepts have the slope `trend` on that feature.
    """
    rng = np.random.default_rng(seed)
    feature = rng.normal(size=tasks)
    group = rng.random(tasks) < 1 / (1 + np.exp(-2 * feature))
    coef = 0.3 * rng.normal(size=(tasks, 2)) + np.column_stack([trend * feature, gap * group])
    task = np.repeat(np.arange(tasks), rows)
    x = rng.normal(size=tasks * rows)
    y = coef[task, 0] + coef[task, 1] * x + 0.5 * rng.normal(size=len(x))
    return tz.TaskData.from_arrays(x, y, task, inputs=["x"], task_features={"size": feature[task]}), group


@cache
def get_sleepstudy_fit(prior=None):
    """Return a default fit under `prior`, which several test files share."""
    return tz.fit(tz.Model(prior or tz.priors.SharedMean()), tz.datasets.load("sleepstudy"))
