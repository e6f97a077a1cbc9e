"""The convergence of default SMTL-1 and SMTL-2 fits on landmine, compared with plain NumPyro NUTS.

The parts are: "splits", one new process for each fit of 19 fields of 100 rows; "whole", the partitions of all 29
fields with all rows; and "compare", `az.compare` on the first split.
"""

import argparse
import tempfile

import arviz as az
import numpy as np
import pandas as pd
from common import parse_options
from landmine_protocol import FITTED_FIELDS, MODELS, build_landmine_data, split_fields
from processes import run_tool
from workloads import load_landmine_split

import taskzoo as tz

STUDIES = ["splits", "whole", "compare"]


def run_splits(options):
    """Print the time and diagnostics of taskzoo on `options.splits` splits, and NumPyro on `options.numpyro_splits`."""
    records = []
    for split in range(options.splits):
        table = load_landmine_split(split)
        samplers = ["taskzoo", "NumPyro"] if split < options.numpyro_splits else ["taskzoo"]
        for model in ("smtl1", "smtl2"):
            for sampler in samplers:
                with tempfile.TemporaryDirectory() as directory:
                    record = run_tool(sampler, table, directory, seed=split, model=model, dry_run=options.dry_run)
                records.append({"sampler": sampler, "model": model, "split": split} | record)
                print(f"split {split}, {model}, {sampler}: {record['seconds']:.1f} s", flush=True)
    results = pd.DataFrame(records).sort_values(["sampler", "model"])
    print(results.round(3).to_string(index=False))
    print("\nMedian seconds:", results.groupby(["sampler", "model"])["seconds"].median().round(1), sep="\n")


def list_clusters(labels):
    """Return the tasks of each cluster, for a Series `labels` by task."""
    return [cluster.index.tolist() for _, cluster in labels.groupby(labels)]


def print_partitions(frame):
    """Fit all rows of `frame`, and print the best partition and each chain's modal labels.

    The chains start from different partitions, of 4, 8, 2 and 12 clusters.
    """
    for name in ("SMTL-1", "SMTL-2"):
        fit = tz.fit(MODELS[name], build_landmine_data(frame))
        print(f"\n{name} on all of landmine: {fit.diagnose()!r}")
        print("best partition:", list_clusters(fit.partition()))
        for chain, labels in enumerate(fit.posterior["assignment"].to_numpy()):
            modal_labels = [np.bincount(task_labels).argmax() for task_labels in labels.T]
            print(f"chain {chain}:", list_clusters(pd.Series(modal_labels, fit.data.tasks)))


def print_comparison(frame):
    """Print `az.compare` of four models, by row and by task, on the first split of `frame`."""
    train, _ = split_fields(frame, FITTED_FIELDS, row_count=100, seed=0)
    data = build_landmine_data(train)
    fits = {name: tz.fit(MODELS[name], data) for name in ("SMTL-1", "SMTL-2", "pooling", "single-task")}
    for unit in ("row", "task"):
        table = az.compare({name: fit.to_arviz(unit) for name, fit in fits.items()})
        print(f"\naz.compare by {unit}, first split:", table[["elpd", "elpd_diff", "dse", "diag_elpd"]], sep="\n")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=8)
    parser.add_argument("--numpyro-splits", type=int, default=1, help="plain NumPyro takes minutes per split")
    parser.add_argument("--parts", nargs="+", choices=STUDIES, default=STUDIES)
    with parse_options(parser, arguments, splits=1) as options:
        frame = tz.datasets.load_frame("landmine")
        if "splits" in options.parts:
            run_splits(options)
        if "whole" in options.parts:
            print_partitions(frame)
        if "compare" in options.parts:
            print_comparison(frame)


if __name__ == "__main__":
    main()
