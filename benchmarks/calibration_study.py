"""Simulation-based calibration of default NUTS. The models and the uniformity test are in tests/calibration.py.

Runs resume from benchmarks/results/. Run `--part 1 2` and `--part 2 2` concurrently to use two processes.
"""

import argparse
import sys

import numpy as np
from common import BENCHMARK_DIRECTORY, ResultStore, parse_options

import taskzoo as tz

sys.path.append(str(BENCHMARK_DIRECTORY.parent / "tests"))
import calibration

#: The family-wise error rate of the study.
SIGNIFICANCE_LEVEL = 0.05
#: The model that is fitted under each injected bug.
INJECTED_BUGS = {"dropped Jacobian": "SharedMean, Gaussian", "narrow scatter": "SharedMean, Bernoulli"}
INJECTED_BUG_METHOD = tz.NUTS(max_depth=5, max_thin=1)


def run_replicates(store, label, model_name, replicate_count, method=None):
    """Fit `model_name` by `method` for those of `replicate_count` replicates that `store` lacks under `label`."""
    completed = {record["replicate"] for record in store.read_records() if record["model"] == label}
    # The models' seed ranges are disjoint, so that their ranks are independent.
    first_seed = 10**6 * list(calibration.MODELS).index(model_name)
    for replicate in sorted(set(range(replicate_count)) - completed):
        ranks, diagnosis = calibration.run_replicate(calibration.MODELS[model_name], first_seed + replicate, method)
        has_misfit = any(finding.kind == "misfit" for finding in diagnosis.findings)
        store.append({"model": label, "replicate": replicate, "ok": diagnosis.ok, "misfit": has_misfit} | ranks)
    print(label, "done", flush=True)


def compute_p_values(results):
    """Return the p-value of the uniformity test for each quantity that has ranks in `results`."""
    ranks = results.drop(columns=["model", "replicate", "ok", "misfit"]).dropna(axis=1, how="all")
    return {quantity: calibration.compute_p_value(column.dropna().to_numpy(int)) for quantity, column in ranks.items()}


def print_report(results):
    """Print the smallest p-value of each model in `results`, failed fits included.

    Ranks are also pooled over the models, which has more power against a small error that they share.
    """
    groups = dict(list(results.groupby("model", sort=False)))
    groups["all models pooled"] = results[~results["model"].isin(INJECTED_BUGS)]
    p_values = {label: compute_p_values(group) for label, group in groups.items()}
    null_p_values = np.array([p for label in groups if label not in INJECTED_BUGS for p in p_values[label].values()])
    threshold = SIGNIFICANCE_LEVEL / len(null_p_values)
    print(f"\n{len(null_p_values)} tests, so the Bonferroni threshold is {threshold:.5f}")
    for label, group in groups.items():
        quantity = min(p_values[label], key=p_values[label].get)
        min_p_value = p_values[label][quantity]
        print(
            f"{label:30} {len(group):5} fits, {(~group['ok']).sum():3} failed, {group['misfit'].sum():3} misfits; "
            f"smallest p {min_p_value:.5f} ({quantity}){' REJECTED' if min_p_value < threshold else ''}"
        )
    print(f"{(null_p_values < 0.05).mean():.1%} of the p-values are below 0.05")


def main(arguments=None):
    labels = [*calibration.MODELS, *INJECTED_BUGS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=200)
    parser.add_argument("--models", nargs="+", choices=labels, default=labels)
    parser.add_argument("--part", nargs=2, type=int, default=(1, 1), metavar=("NUMBER", "COUNT"))
    with parse_options(parser, arguments, replicates=1, models=["Clusters, Bernoulli"]) as options:
        store = ResultStore(options.results_directory, "calibration")
        shard_number, shard_count = options.part
        for label in options.models[shard_number - 1 :: shard_count]:
            if label in INJECTED_BUGS:
                with calibration.inject_bug(label):
                    run_replicates(store, label, INJECTED_BUGS[label], options.replicates, INJECTED_BUG_METHOD)
            else:
                run_replicates(store, label, label, options.replicates)
        print_report(store.read_frame())


if __name__ == "__main__":
    main()
