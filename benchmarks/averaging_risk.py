"""The Gaussian simulation of Feldman, Gupta and Frigyik (2014), and the 1970 baseball season.

25 tasks have means from N(0, v), variances from Gamma(0.9, 1) + 0.1, and 2 to 100 rows. Risk is the squared error of
the estimated means, as a percentage change from that of the sample means. The Bayesian models are fitted to each task's
sample mean, with its standard error as known noise, and only on the first replicates.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from common import parse_options

import taskzoo as tz

TASK_COUNT = 25
PRIORS = {"SharedMean": tz.priors.SharedMean(), "DirichletProcess": tz.priors.DirichletProcess()}


def estimate_james_stein(mean, sampling_variance):
    """Return the positive-part James-Stein estimate from the sample means `mean`, shrunk toward their average.

    Each has its own `sampling_variance`.
    """
    deviations = mean - mean.mean()
    return mean.mean() + max(0, 1 - (len(mean) - 3) / (deviations**2 / sampling_variance).sum()) * deviations


def estimate_closed_forms(mean, variance, count):
    """Return each closed-form method's estimates from the tasks' sample `mean`, sample `variance` and row `count`."""
    estimates = {"sample means": mean, "James-Stein": estimate_james_stein(mean, variance / count)}
    for name in ("constant", "minimax"):
        estimates[name] = tz.averaging.means_from_summaries(mean, variance, count, similarity=name).to_numpy()
    return estimates


def estimate_posterior_means(mean, variance, count, seed):
    """Return each prior's posterior means given the tasks' `mean`, `variance` and `count`, sampled with `seed`."""
    data = tz.TaskData.from_arrays(None, mean, np.arange(len(mean)), columns={"se": np.sqrt(variance / count)})
    estimates = {}
    for name, prior in PRIORS.items():
        model = tz.Model(prior, tz.likelihoods.Gaussian(noise="se"))
        with warnings.catch_warnings():
            # These chains are too short to pass the diagnostics. Their Monte Carlo error is included in their risk.
            warnings.simplefilter("ignore", tz.ConvergenceWarning)
            fit = tz.fit(model, data, tz.NUTS(chains=2, draws=250, warmup=150, max_thin=1), seed=seed)
        estimates[name] = fit.posterior["coef"].mean(("chain", "draw")).to_numpy()[:, 0]
    return estimates


def simulate_errors(between_variance, seed, *, include_bayesian, include_cv):
    """Return each method's mean squared error on the replicate `seed`, whose true means have `between_variance`.

    `include_bayesian` adds the Bayesian models, and `include_cv` the cross-validated strength.
    """
    rng = np.random.default_rng(seed)
    true_mean = rng.normal(0, between_variance**0.5, TASK_COUNT)
    true_sd = np.sqrt(rng.gamma(0.9, 1, TASK_COUNT) + 0.1)
    count = rng.integers(2, 101, TASK_COUNT)
    task = np.repeat(np.arange(TASK_COUNT), count)
    y = rng.normal(true_mean[task], true_sd[task])
    mean = np.bincount(task, y) / count
    variance = np.bincount(task, (y - mean[task]) ** 2) / (count - 1)
    estimates = estimate_closed_forms(mean, variance, count)
    if include_cv:
        estimates["constant, cv"] = tz.averaging.means(y, task, strength="cv").to_numpy()
    if include_bayesian:
        estimates |= estimate_posterior_means(mean, variance, count, seed)
    return {name: np.square(estimate - true_mean).mean() for name, estimate in estimates.items()}


def format_risk_change(errors, method, baseline="sample means"):
    """Return the mean of `errors` for `method` minus that for `baseline`, with a paired standard error.

    Both are in percent of the risk of the sample means.
    """
    replicates = errors.dropna(subset=method)
    difference = replicates[method] - replicates[baseline]
    reference = replicates["sample means"]
    ratio = difference.mean() / reference.mean()
    return f"{100 * ratio:.1f} ± {100 * (difference - ratio * reference).sem() / reference.mean():.1f}"


def compute_baseball_errors():
    """Return each method's squared error in predicting the batting averages of the remainder of the season."""
    frame = tz.datasets.load_frame("baseball_1970")
    count = frame["at_bats"].to_numpy()
    mean = (frame["hits"] / frame["at_bats"]).to_numpy()
    variance = mean * (1 - mean) * count / (count - 1)
    test_mean = (frame["remaining_hits"] / frame["remaining_at_bats"]).to_numpy()
    estimates = estimate_closed_forms(mean, variance, count) | estimate_posterior_means(mean, variance, count, seed=0)
    errors = pd.Series({name: np.square(estimate - test_mean).sum() for name, estimate in estimates.items()})
    return pd.DataFrame({"squared error": errors, "change, %": 100 * (errors / errors["sample means"] - 1)}).round(4)


def print_simulation(between_variance, options):
    """Print each method's change in risk at `between_variance`, with the replicate counts in `options`."""
    errors = pd.DataFrame(
        simulate_errors(between_variance, seed, include_bayesian=seed < options.bayesian, include_cv=seed < options.cv)
        for seed in range(options.replicates)
    )
    table = {
        method: {
            "replicates": errors[method].count(),
            "change in risk, %": format_risk_change(errors, method),
            "against constant": format_risk_change(errors, method, "constant"),
        }
        for method in errors.columns[1:]
    }
    print(f"v = {between_variance}", pd.DataFrame(table).T, sep="\n", flush=True)


def main(arguments=None):
    """Run the benchmark with the command-line `arguments`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=5000)
    parser.add_argument("--cv", type=int, default=1000, help="replicates with a cross-validated strength")
    parser.add_argument("--bayesian", type=int, default=100, help="replicates with the Bayesian models")
    with parse_options(parser, arguments, replicates=2, cv=1, bayesian=1) as options:
        for between_variance in (0.1, 1.0):
            print_simulation(between_variance, options)
        print("Baseball, against the rest of the season", compute_baseball_errors(), sep="\n")


if __name__ == "__main__":
    main()
