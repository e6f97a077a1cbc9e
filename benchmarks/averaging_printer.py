"""Printer tables: the cyan, magenta and yellow inks that produce a CIELAB color, on a 17 x 17 x 17 lattice.

Each table's patches without black ink are used, one for each combination of inks, and a fifth are held out. Every
penalty is selected by cross-validation on the training patches. Error is the mean distance, in percent of ink, between
a held-out patch's inks and the lattice's interpolation at its color. Roughness is the mean distance between the inks of
adjacent lattice points. Clipped roughness first clips the inks to 0-100. Inner roughness includes only the points
inside the convex hull of the training colors.
"""

import argparse

import numpy as np
import pandas as pd
from common import format_mean_and_error, parse_options
from scipy.spatial import Delaunay

import taskzoo as tz

LAB = ["lab_l", "lab_a", "lab_b"]
INKS = ["cyan", "magenta", "yellow"]


def fit_lattice(patches, grid, **settings):
    """Return the local linear regression of the inks of `patches` on their colors, with `grid` and `settings`."""
    return tz.averaging.local_linear(patches[LAB], patches[INKS], grid=grid, standardize=False, **settings)


def compute_error(fit, patches):
    """Return the mean distance between the inks of `patches` and the predictions of `fit`."""
    return np.linalg.norm(fit.predict(patches) - patches[INKS], axis=1).mean()


def compute_roughness(inks, grid_size):
    """Return the mean distance between adjacent `inks` on a lattice with `grid_size` points per axis, ignoring NaN."""
    lattice = np.reshape(np.asarray(inks), (grid_size, grid_size, grid_size, 3))
    return np.nanmean([np.linalg.norm(np.diff(lattice, axis=axis), axis=-1).ravel() for axis in range(3)])


def fit_retuned_baseline(train, multi_task, options):
    """Return the fit to `train` without an output penalty whose lattice has the minimum cross-validation error.

    The candidates are once and twice the neighbor count of `multi_task`, with each of `options.tikhonov_candidates`.
    """
    fold_index = np.random.default_rng(0).permutation(len(train)) % options.fold_count
    axes = list(multi_task.values.index.levels)

    def compute_loss(settings):
        return sum(
            compute_error(fit_lattice(train[fold_index != fold], axes, **settings), train[fold_index == fold])
            for fold in range(options.fold_count)
        )

    candidates = [
        {"neighbours": neighbor_count, "tikhonov": tikhonov, "strength": 0}
        for neighbor_count in (multi_task.neighbours, 2 * multi_task.neighbours)
        for tikhonov in options.tikhonov_candidates
    ]
    return fit_lattice(train, options.grid_size, **min(candidates, key=compute_loss))


def compute_scores(patches, seed, options):
    """Return a score for each (metric, method) on the split of `patches` drawn from `seed`, at `options.grid_size`."""
    test = patches.sample(frac=0.2, random_state=seed)
    train = patches.drop(test.index)
    grid_size = options.grid_size
    multi_task = fit_lattice(train, grid_size)
    fits = {
        "multi-task": multi_task,
        "single-task": fit_lattice(
            train, grid_size, neighbours=multi_task.neighbours, tikhonov=multi_task.tikhonov, strength=0
        ),
        "retuned": fit_retuned_baseline(train, multi_task, options),
    }
    is_inside = Delaunay(train[LAB]).find_simplex(multi_task.values.index.to_frame()) >= 0
    scores = {}
    for name, fit in fits.items():
        scores["error", name] = compute_error(fit, test)
        scores["roughness", name] = fit.roughness
        scores["clipped roughness", name] = compute_roughness(fit.values.clip(0, 100), grid_size)
        scores["inner roughness", name] = compute_roughness(np.where(is_inside[:, None], fit.values, np.nan), grid_size)
    return scores


def print_comparison(options):
    """Print each table's scores, and the changes from the baselines, averaged over `options.splits` splits."""
    frame = tz.datasets.load_frame("printer_cmyk_lab").query("black == 0").drop_duplicates(["task", *INKS])
    if options.dry_run:
        frame = frame.query("task == 'FOGRA39L'").sample(20, random_state=0)
    scores_by_split = {
        (name, seed): compute_scores(patches, seed, options)
        for name, patches in frame.groupby("task")
        for seed in range(options.splits)
    }
    table = pd.DataFrame(scores_by_split).T.sort_index(axis=1)
    print(table.groupby(level=0).mean().round(3).to_string())
    split_means = table.groupby(level=1).mean()
    for metric in ("error", "roughness", "clipped roughness", "inner roughness"):
        scores = split_means[metric]
        multi_task = scores["multi-task"]
        for name in ("single-task", "retuned"):
            change = format_mean_and_error(100 * (multi_task / scores[name] - 1), 1)
            print(f"{metric}: {name} {scores[name].mean():.3f}, multi-task {multi_task.mean():.3f}, {change}%")


def main(arguments=None):
    """Run the benchmark with the command-line `arguments`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=4)
    parser.set_defaults(grid_size=17, fold_count=5, tikhonov_candidates=(0.01, 0.1, 1, 10))
    with parse_options(parser, arguments, splits=2, grid_size=4, fold_count=2, tikhonov_candidates=(1,)) as options:
        print_comparison(options)


if __name__ == "__main__":
    main()
