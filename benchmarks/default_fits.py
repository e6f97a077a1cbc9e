"""Whether default NUTS converges, or else warns, on every data set under every applicable prior.

The library computes its diagnostics on a screened subset of the quantities. As an independent check, ArviZ here
computes them on every coefficient and every population-level variable.
"""

import argparse
import time
import warnings

import numpy as np
from arviz_stats.base import array_stats
from common import DATA_SET_LIKELIHOODS, ResultStore, parse_options

import taskzoo as tz
from taskzoo import priors

LABEL_INVARIANT_VARIABLES = [
    "coef",
    "shared",
    "noise",
    "population_mean",
    "population_sd",
    "population_corr",
    "feature_effect",
]
#: These need more coefficients than their rank.
FACTOR_PRIORS = [priors.Subspace(1), priors.SparseSources(1), priors.SparseLoadings(1)]


def build_neighbor_graph(data, neighbor_count=3):
    """Return the symmetric adjacency matrix that joins each task of `data` to its `neighbor_count` nearest tasks.

    The distance is Euclidean in the standardized task features.
    """
    features = data.features / data.features.std(0)
    distances = np.linalg.norm(features[:, None] - features, axis=-1)
    np.fill_diagonal(distances, np.inf)
    neighbors = distances.argsort(1, kind="stable")[:, :neighbor_count]
    adjacency = np.zeros(distances.shape)
    np.put_along_axis(adjacency, neighbors, 1.0, axis=1)
    return np.maximum(adjacency, adjacency.T)


def list_applicable_priors(data):
    """Return the priors that apply to `data`. No data set has tasks ordered in time, so `Evolving` never does."""
    applicable = [
        priors.Independent(),
        priors.Pooled(),
        priors.SharedMean(),
        priors.Clusters(2),
        priors.DirichletProcess(),
    ]
    if data.task_features:
        applicable += [priors.TaskFeatures(), priors.Gated(2), priors.Graph(build_neighbor_graph(data))]
    if len(data.inputs) > 2:
        applicable += FACTOR_PRIORS
    return applicable


def compute_arviz_diagnostics(posterior):
    """Return the largest R-hat and smallest ESS over the nonconstant `LABEL_INVARIANT_VARIABLES` in `posterior`."""
    arrays = [posterior[name].to_numpy() for name in LABEL_INVARIANT_VARIABLES if name in posterior]
    draws = np.concatenate([array.reshape(*array.shape[:2], -1) for array in arrays], axis=-1)
    is_varying = np.ptp(draws, axis=(0, 1)) > 1e-9 * np.abs(draws).max((0, 1))
    draws = draws[..., is_varying]
    return {"arviz_r_hat": array_stats.rhat(draws, 0, 1).max(), "arviz_ess": array_stats.ess(draws, 0, 1).min()}


def run_fit(store, key, model, data):
    """Fit `model` to `data` with default settings, and append its time and diagnostics to `store` under `key`."""
    start_time = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        fit = tz.fit(model, data)
    seconds = time.perf_counter() - start_time
    has_warned = any(warning.category is tz.ConvergenceWarning for warning in caught_warnings)
    diagnosis = fit.diagnose()
    record = key | {"seconds": seconds, "ok": diagnosis.ok, "warned": has_warned}
    store.append(record | diagnosis.figures | compute_arviz_diagnostics(fit.posterior))
    print(*key.values(), f"{seconds:.0f} s:", diagnosis.verdict, flush=True)


def print_report(results):
    """Print `results`, and how often the library's diagnosis disagrees with its warnings or with ArviZ."""
    ok = results["ok"]
    arviz_ok = (results["arviz_r_hat"] <= 1.01) & (results["arviz_ess"] >= 400) & (results["divergences"] == 0)
    print(results.round(3).to_string(index=False))
    print(f"\nConverged: {ok.sum()} of {len(results)}. Failed without a warning: {(~ok & ~results['warned']).sum()}.")
    print(f"Passed, but failed in ArviZ: {(ok & ~arviz_ok).sum()}. The reverse: {(~ok & arviz_ok).sum()}.")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", choices=DATA_SET_LIKELIHOODS, default=DATA_SET_LIKELIHOODS)
    parser.add_argument("--priors", nargs="+", help="class names; by default all")
    with parse_options(parser, arguments, data=["radon"], priors=["Graph"]) as options:
        store = ResultStore(options.results_directory, "default_fits")
        for name in options.data:
            data = tz.datasets.load(name)
            for prior in list_applicable_priors(data):
                key = {"data": name, "prior": type(prior).__name__}
                is_selected = options.priors is None or key["prior"] in options.priors
                if is_selected and not store.has_record(**key):
                    run_fit(store, key, tz.Model(prior, DATA_SET_LIKELIHOODS[name]), data)
        print_report(store.read_frame())


if __name__ == "__main__":
    main()
