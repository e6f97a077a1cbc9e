"""The coverage of predictive intervals on held-out rows and held-out tasks of the real data, for each method.

Each fold holds out a fifth of the tasks, and a fifth of the other tasks' rows. A discrete target has no interval of
exactly 50% or 90%, so its randomized probability integral transform (PIT) is used.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from common import DATA_SET_LIKELIHOODS, ResultStore, parse_options

import taskzoo as tz

FOLD_COUNT = 5
INTERVAL_LEVELS = (0.5, 0.9)
METHODS = {"NUTS": tz.NUTS(), "SVI": tz.SVI(), "EB": tz.EmpiricalBayes()}
#: The posterior variables on which an approximation is compared with NUTS.
VARIABLE_GROUPS = {"coef": ["coef"], "population": ["population_mean", "population_sd", "shared"]}
#: The worst coverage is taken over the tasks with at least this many held-out rows.
MIN_HELD_OUT_ROWS = 20


def find_covered_rows(fit, test, rng):
    """Return, for each of `INTERVAL_LEVELS`, the mask of the rows of `test` that the intervals of `fit` cover.

    `rng` breaks ties for discrete targets.
    """
    y = fit.likelihood.read_target(test)
    if isinstance(fit.likelihood, tz.likelihoods.Gaussian):
        intervals = (fit.predict(test, prob=level, new_tasks=True) for level in INTERVAL_LEVELS)
        return [((interval["lower"] <= y) & (y <= interval["upper"])).to_numpy() for interval in intervals]
    draws = fit.sample_predictions(test, new_tasks=True, draws=1000).to_numpy().reshape(-1, len(y))
    below_count = (draws < y).sum(0)
    tie_count = (draws == y).sum(0)
    pit = (below_count + rng.random(len(y)) * tie_count) / len(draws)
    return [np.abs(pit - 0.5) < level / 2 for level in INTERVAL_LEVELS]


def count_covered_rows(fit, data, is_held_out, rng):
    """Return lists by task: the number of rows of `data` in `is_held_out`, then the number covered at each level.

    `fit` and `rng` are those of `find_covered_rows`.
    """
    if not is_held_out.any():
        return np.zeros((1 + len(INTERVAL_LEVELS), data.n_tasks)).tolist()
    test = data.take(is_held_out)
    masks = [np.ones(test.n_rows), *find_covered_rows(fit, test, rng)]
    return [np.bincount(test.task_index, weights=mask, minlength=data.n_tasks).tolist() for mask in masks]


def flatten_draws(posterior, names):
    """Return the variables `names` of `posterior` as a matrix with one row per draw."""
    draw_count = posterior.sizes["chain"] * posterior.sizes["draw"]
    return np.hstack([posterior[name].to_numpy().reshape(draw_count, -1) for name in names])


def compare_posteriors(approximate, exact):
    """Return how the posterior `approximate` differs from `exact` in each of `VARIABLE_GROUPS`.

    "shift" is the largest difference of means, in exact standard deviations, and "sd ratio" is the smallest ratio of
    standard deviations.
    """
    metrics = {}
    for group, names in VARIABLE_GROUPS.items():
        available_names = [name for name in names if name in approximate]
        approximate_draws = flatten_draws(approximate, available_names)
        exact_draws = flatten_draws(exact, available_names)
        exact_sd = exact_draws.std(0)
        mean_difference = np.abs(approximate_draws.mean(0) - exact_draws.mean(0))
        metrics[f"{group} shift"] = (mean_difference / exact_sd).max()
        metrics[f"{group} sd ratio"] = (approximate_draws.std(0) / exact_sd).min()
    return metrics


def run_fold(name, fold):
    """Return one record for each method, for fold number `fold` of the data set `name`."""
    data = tz.datasets.load(name)
    rng = np.random.default_rng(0)
    task_folds = rng.permutation(data.n_tasks) % FOLD_COUNT
    row_folds = rng.permutation(data.n_rows) % FOLD_COUNT
    is_new_task = (task_folds == fold)[data.task_index]
    has_other_rows = (np.bincount(data.task_index) > 1)[data.task_index]
    is_new_row = (row_folds == fold) & ~is_new_task & has_other_rows
    train = data.encode(data.take(~is_new_task & ~is_new_row), target=True, features=True)

    model = tz.Model(tz.priors.SharedMean(), DATA_SET_LIKELIHOODS[name])
    fits = {label: tz.fit(model, train, method, seed=fold) for label, method in METHODS.items()}
    if isinstance(fits["NUTS"].likelihood, tz.likelihoods.Gaussian):
        heteroscedastic_model = tz.Model(model.prior, tz.likelihoods.Gaussian("per_task"))
        fits["NUTS, noise by task"] = tz.fit(heteroscedastic_model, train, seed=fold)

    records = []
    for label, fit in fits.items():
        record = {"data": name, "fold": fold, "method": label, "ok": fit.diagnose().ok}
        record["rows"] = count_covered_rows(fit, data, is_new_row, rng)
        record["tasks"] = count_covered_rows(fit, data, is_new_task, rng)
        if label in ("SVI", "EB"):
            record |= compare_posteriors(fit.posterior, fits["NUTS"].posterior)
        records.append(record)
    return records


def summarize_folds(folds):
    """Return the overall and worst-task coverage in the records `folds`, and their median differences from NUTS."""
    summary = {"folds": len(folds), "ok": folds["ok"].sum()}
    for unit in ("rows", "tasks"):
        row_counts, *covered_counts = np.sum(folds[unit].tolist(), axis=0)
        counts_by_level = dict(zip(INTERVAL_LEVELS, covered_counts, strict=True))
        if row_counts.any():
            for level, counts in counts_by_level.items():
                summary[f"{unit} {level:.0%}"] = counts.sum() / row_counts.sum()
        has_enough_rows = row_counts >= MIN_HELD_OUT_ROWS
        if has_enough_rows.any():
            for level, counts in counts_by_level.items():
                summary[f"{unit} worst {level:.0%}"] = (counts[has_enough_rows] / row_counts[has_enough_rows]).min()
    return pd.concat([pd.Series(summary), folds.filter(regex="shift|ratio").median()])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", choices=DATA_SET_LIKELIHOODS, default=DATA_SET_LIKELIHOODS)
    parser.add_argument("--folds", type=int, default=FOLD_COUNT, help=f"how many of the {FOLD_COUNT} folds to run")
    with parse_options(parser, arguments, data=["baseball_1970", "radon"], folds=1) as options:
        warnings.simplefilter("ignore", tz.ConvergenceWarning)
        store = ResultStore(options.results_directory, "coverage")
        for name in options.data:
            for fold in range(options.folds):
                if not store.has_record(data=name, fold=fold):
                    store.append(*run_fold(name, fold))
        groups = store.read_frame().groupby(["data", "method"], sort=False)
        table = pd.DataFrame({key: summarize_folds(folds) for key, folds in groups})
        print(table.T.astype(float).round(2).to_string())


if __name__ == "__main__":
    main()
