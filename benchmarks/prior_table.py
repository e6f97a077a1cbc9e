"""The predictive accuracy of every prior on data simulated from each prior.

Each replicate draws six coefficients for each of 48 tasks from one prior's generative program, with unit noise.
Priors with clusters, latent factors or time have a quarter of their default random-effect scale. Every prior is
fitted to 6 rows per task and scored by its mean log predictive density on 30 more. Differences are paired by replicate.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from common import ResultStore, format_mean_and_error, parse_options
from scipy import stats
from scipy.special import logsumexp

import taskzoo as tz
from taskzoo import priors

TASK_COUNT = 48
INPUT_COUNT = 5
TRAIN_ROWS_PER_TASK = 6
ROWS_PER_TASK = TRAIN_ROWS_PER_TASK + 30
SHORT_NUTS = tz.NUTS(chains=2, draws=150, warmup=150, sweeps=2, max_thin=1)
# The nodes are permuted so that the task order, which `Evolving` uses as time, is unrelated to the lattice.
LATTICE_NODES = np.random.default_rng(0).permutation(TASK_COUNT).reshape(6, 8)
LATTICE_EDGES = [
    (int(source), int(target))
    for grid in (LATTICE_NODES, LATTICE_NODES.T)
    for source, target in zip(grid[:-1].ravel(), grid[1:].ravel(), strict=True)
]
PRIORS = {
    "Independent": priors.Independent(1.0),
    "Pooled": priors.Pooled(),
    "SharedMean": priors.SharedMean(),
    "Clusters": priors.Clusters(3, tied=True, covariance="diagonal", sd_scale=0.25),
    "DP": priors.DirichletProcess(),
    "DP, rank 2": priors.DirichletProcess(rank=2),
    "Subspace": priors.Subspace(2, sd_scale=0.25),
    "SparseSources": priors.SparseSources(2, sd_scale=0.25),
    "SparseLoadings": priors.SparseLoadings(2, sd_scale=0.25),
    "Evolving": priors.Evolving(covariance="diagonal", sd_scale=0.25),
    "Graph": priors.Graph(LATTICE_EDGES),
}
MODELS = {name: tz.Model(prior, tz.likelihoods.Gaussian(1.0), standardize=False) for name, prior in PRIORS.items()}


def compute_log_predictive_density(fit, test):
    """Return the mean log predictive density of the rows of `test` under `fit`, for unit noise."""
    means = np.vstack(fit.sample_predictions(test, of="mean").to_numpy())
    log_densities = stats.norm.logpdf(test.y, means)
    return (logsumexp(log_densities, axis=0) - np.log(len(means))).mean()


def run_replicate(store, source, seed):
    """Simulate from the prior named `source` with `seed`, and append each prior's score that `store` lacks."""
    key = {"seed": seed, "source": source}
    missing_names = [name for name in MODELS if not store.has_record(**key, fitted=name)]
    if not missing_names:
        return
    data = tz.simulate(MODELS[source], tasks=TASK_COUNT, rows=ROWS_PER_TASK, inputs=INPUT_COUNT, seed=seed).data
    is_train = np.arange(data.n_rows) % ROWS_PER_TASK < TRAIN_ROWS_PER_TASK
    for name in missing_names:
        fit = tz.fit(MODELS[name], data.take(is_train), SHORT_NUTS, seed=seed)
        store.append(key | {"fitted": name, "score": compute_log_predictive_density(fit, data.take(~is_train))})


def print_report(results, sources):
    """Print each prior's score in `results` relative to each generating prior in `sources`, and the best of them."""
    scores = results.pivot_table("score", index=["source", "seed"], columns="fitted")
    mean_gains = {}
    summaries = {}
    for source in sources:
        gains = scores.loc[source].sub(scores.loc[source][source], axis=0)
        mean_gains[source] = gains.mean()
        alternative_gains = gains.drop(columns=source)
        best_alternative = alternative_gains.mean().idxmax()
        summaries[source] = {
            "best alternative": best_alternative,
            "its gain": format_mean_and_error(gains[best_alternative], 4),
            "outperformed": (alternative_gains.mean() > 2 * alternative_gains.sem()).any(),
        }
    print("Log predictive density per row, minus that of the generating prior (table rows):")
    print(pd.DataFrame(mean_gains).T[list(PRIORS)].round(3).to_string(), end="\n\n")
    print(pd.DataFrame(summaries).T.to_string())


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=5)
    parser.add_argument("--sources", nargs="+", choices=PRIORS, default=PRIORS, help="the generating priors")
    with parse_options(parser, arguments, replicates=1, sources=["Independent"]) as options:
        warnings.simplefilter("ignore", tz.ConvergenceWarning)
        store = ResultStore(options.results_directory, "prior_table")
        for seed in range(options.replicates):
            for source in options.sources:
                run_replicate(store, source, seed)
        results = store.read_frame()
        print_report(results[results["seed"] < options.replicates], options.sources)


if __name__ == "__main__":
    main()
