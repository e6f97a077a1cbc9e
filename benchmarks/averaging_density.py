"""Lansing Woods: the spatial density of each of six species, estimated from a small sample of its trees.

The remaining trees are held out. A tree's rank is the percentage of a 50 x 50 grid over the plot where its species has
a higher estimated density, so lower is better and a random ordering gives 50. Scores are averaged within species and
then over species.

The "informed" similarity is the positive part of the correlation between the species' densities, estimated from all
trees. It uses the held-out trees, so it only shows the value of good side information.
"""

import argparse
from itertools import combinations

import numpy as np
import pandas as pd
from common import format_mean_and_error, parse_options

import taskzoo as tz

COORDINATES = ["x", "y"]
METHODS = {
    "single-task": {"strength": 0},
    "multi-task": {},
    "oaks tied": {"similarity": list(combinations(["blackoak", "redoak", "whiteoak"], 2))},
    "pooled": {"strength": 1e9},
}


def build_grid(size):
    """Return the cell centers of a `size` by `size` grid on the unit square, as [point, coordinate]."""
    axis = (np.arange(size) + 0.5) / size
    return np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)


def compute_scores(train, test, grid, settings):
    """Return the mean rank on `grid` and the mean log density of `test`, fitted to `train` with `settings`."""
    queries = np.vstack([grid, test[COORDINATES]])
    log_densities = tz.averaging.density(train[COORDINATES], train["task"], queries, log=True, **settings)
    scores = []
    for species, column in log_densities.items():
        grid_values, test_values = np.split(column.to_numpy(), [len(grid)])
        species_values = test_values[test["task"] == species]
        mean_quantile = np.searchsorted(np.sort(grid_values), species_values).mean() / len(grid)
        scores.append([100 * (1 - mean_quantile), species_values.mean()])
    return np.mean(scores, axis=0)


def compute_informed_similarity(frame, grid):
    """Return the positive part of the correlations over `grid` between the species' densities in `frame`."""
    return tz.averaging.density(frame[COORDINATES], frame["task"], grid, strength=0).corr().clip(lower=0)


def print_comparison(options):
    """Print the single-task scores, and each other method's paired change, at the sizes in `options`."""
    frame = tz.datasets.load_frame("lansing_woods")
    if options.dry_run:
        frame = frame.groupby("task").head(4)
    grid = build_grid(options.grid_size)
    methods = METHODS | {"informed": {"similarity": compute_informed_similarity(frame, grid)}}
    table = {}
    for sample_size in options.sample_sizes:
        scores = []
        for seed in range(options.splits):
            train = frame.groupby("task").sample(sample_size, random_state=np.random.default_rng([seed, sample_size]))
            test = frame.drop(train.index)
            scores.append([compute_scores(train, test, grid, settings) for settings in methods.values()])
        scores_by_method = dict(zip(methods, np.transpose(scores, (1, 2, 0)), strict=True))
        baseline = scores_by_method.pop("single-task")
        rows = {"single-task": baseline}
        rows |= {f"{name}, change": values - baseline for name, values in scores_by_method.items()}
        table[sample_size] = {
            (metric, name): format_mean_and_error(values[index], digits)
            for index, (metric, digits) in enumerate([("rank", 2), ("log density", 3)])
            for name, values in rows.items()
        }
    print(pd.DataFrame(table).rename_axis(columns="trees per species").to_string())


def main(arguments=None):
    """Run the benchmark with the command-line `arguments`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=50)
    parser.set_defaults(grid_size=50, sample_sizes=(5, 10, 20, 50))
    with parse_options(parser, arguments, splits=2, grid_size=3, sample_sizes=(3,)) as options:
        print_comparison(options)


if __name__ == "__main__":
    main()
