"""The speed of taskzoo and its peers, each in a new process on the same cores.

A peer's run is lengthened until it converges, and the speedup is then the ratio of effective draws per second. A peer
is abandoned if it has not converged within taskzoo's time multiplied by the target speedup. The speedup is then the
ratio of times, which is a lower bound. Optimizers and Bambi are compared by time.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from math import ceil
from typing import NamedTuple

import pandas as pd
import workloads
from common import ResultStore, parse_options
from processes import COMMANDS, MIN_ESS, run_tool


class Workload(NamedTuple):
    load_table: Callable[[], pd.DataFrame]
    model: str
    cluster_count: int
    #: By peer.
    target_speedups: dict[str, float]


load_radon = partial(workloads.load_default_table, "radon")
load_cheese = partial(workloads.load_default_table, "cheese")
load_landmine = partial(workloads.load_default_table, "landmine")
load_verbal = partial(workloads.load_default_table, "verbal_aggression")
load_first_split = partial(workloads.load_landmine_split, seed=0)
WORKLOADS = {
    "radon": Workload(load_radon, "gaussian", 1, {"Bambi": 2}),
    "school": Workload(workloads.load_school_table, "gaussian", 1, {"bayesm": 2, "bayesm-rescaled": 2, "nutpie": 10}),
    "school-clusters": Workload(workloads.load_school_table, "gaussian", 3, {"bayesm": 2}),
    "cheese-clusters": Workload(load_cheese, "gaussian", 3, {"bayesm": 2, "bayesm-rescaled": 2}),
    "landmine": Workload(load_landmine, "bernoulli", 1, {"bayesm": 20, "nutpie": 20}),
    "verbal": Workload(load_verbal, "bernoulli", 1, {"bayesm": 2, "nutpie": 2}),
    "verbal-clusters": Workload(load_verbal, "bernoulli", 2, {"bayesm": 2, "nutpie": 2}),
    "smtl1": Workload(load_first_split, "smtl1", 1, {"NumPyro": 30}),
    "smtl2": Workload(load_first_split, "smtl2", 1, {"NumPyro": 30}),
    "school-likelihood": Workload(workloads.load_school_table, "likelihood", 1, {"lme4": 10}),
    "gated-likelihood": Workload(workloads.simulate_gated_table, "likelihood", 3, {"flexmix": 5}),
}
#: The smallest time budget of a peer, in seconds, so that most peers finish a run of their default length.
MIN_TIME_BUDGET = 60
#: By workload and peer. Shorter runs are known not to converge.
INITIAL_LENGTHS = {
    "school": {"nutpie": 2},
    "school-clusters": {"bayesm": 16},
    "cheese-clusters": {"bayesm": 30, "bayesm-rescaled": 56},
    "landmine": {"bayesm": 5, "nutpie": 4},
    "verbal": {"nutpie": 2},
    "verbal-clusters": {"bayesm": 6, "nutpie": 6},
    "smtl1": {"NumPyro": 5},
    "smtl2": {"NumPyro": 4},
}


def run_workload(store, name, seed, options):
    """Run taskzoo and `options.peers` on the workload `name` with `seed`, and append the runs that `store` lacks.

    Every run starts with an empty compilation cache, except taskzoo's second run.
    """
    workload = WORKLOADS[name]
    key = {"workload": name, "seed": seed}
    table = workload.load_table()
    run = partial(
        run_tool, seed=seed, model=workload.model, cluster_count=workload.cluster_count, dry_run=options.dry_run
    )
    if not store.has_record(**key, tool="taskzoo"):
        with tempfile.TemporaryDirectory() as directory:
            cold_run = run("taskzoo", table, directory)
            warm_run = run("taskzoo", table, directory)
        store.append(key | {"tool": "taskzoo"} | cold_run | {"warm": warm_run["seconds"]})
    taskzoo_seconds = store.find_record(**key, tool="taskzoo")["seconds"]

    for peer, target_speedup in workload.target_speedups.items():
        if peer not in options.peers:
            continue
        time_budget = max(target_speedup * taskzoo_seconds, MIN_TIME_BUDGET)
        length = INITIAL_LENGTHS.get(name, {}).get(peer, 1)
        last_run = store.find_record(**key, tool=peer)
        while last_run is None or not (last_run["converged"] or peer == "Bambi" or last_run["seconds"] >= time_budget):
            if last_run is not None:
                length = choose_next_length(last_run, time_budget)
            if length > options.longest:
                break
            # A timeout of a lengthened run is uninformative unless a shorter run has failed to converge.
            timeout = 0 if last_run is None and length > 1 else round(1.5 * time_budget)
            with tempfile.TemporaryDirectory() as directory:
                last_run = {"length": length} | run(peer, table, directory, length=length, timeout=timeout)
            store.append(key | {"tool": peer} | last_run)


def choose_next_length(last_run, time_budget):
    """Return the length at which `last_run` would reach `MIN_ESS` or `time_budget`, and at least twice its length."""
    ess_factor = int(MIN_ESS / max(last_run["ess"], 1))
    time_factor = ceil(time_budget / last_run["seconds"])
    return last_run["length"] * max(2, min(ess_factor, time_factor))


def compute_speedups(runs):
    """Return taskzoo's speedup over each peer run in `runs`. It is NaN where taskzoo did not converge."""
    taskzoo_runs = runs[runs["tool"] == "taskzoo"].set_index(["workload", "seed"])
    keys = list(zip(runs["workload"], runs["seed"], strict=True))
    taskzoo_runs = taskzoo_runs.loc[keys].set_axis(runs.index)
    is_compared_by_ess = runs["converged"] & runs["ess"].notna() & (runs["tool"] != "Bambi")
    ess_ratio = (taskzoo_runs["ess"] / runs["ess"]).where(is_compared_by_ess, 1.0)
    speedup = runs["seconds"] / taskzoo_runs["seconds"] * ess_ratio
    return speedup.where(taskzoo_runs["converged"] & (runs["tool"] != "taskzoo"))


def print_report(results):
    """Print the medians over seeds of the last run of each tool in `results`."""
    runs = results.drop_duplicates(["workload", "seed", "tool"], keep="last")
    runs = runs.reindex(columns=runs.columns.union(["length", "ess"], sort=False))
    groups = runs.assign(Speedup=compute_speedups(runs)).groupby(["workload", "tool"], sort=False)
    table = groups.median(numeric_only=True).drop(columns=["seed", "ok", "gap"], errors="ignore")
    targets = [WORKLOADS[name].target_speedups.get(tool, float("nan")) for name, tool in table.index]
    table = table.assign(Target=targets, seeds=groups.size(), converged=groups["converged"].sum())
    print(table.round(3).to_string(na_rep=""))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--peers", nargs="*", choices=COMMANDS, default=COMMANDS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--longest", type=int, default=1024, help="the maximum multiplier of a peer's default length")
    dry_run_workloads = ["radon", "smtl2", "gated-likelihood"]
    with parse_options(parser, arguments, workloads=dry_run_workloads, seeds=1, longest=4) as options:
        store = ResultStore(options.results_directory, "speed")
        for seed in range(options.seeds):
            for name in options.workloads:
                run_workload(store, name, seed, options)
        print_report(store.read_frame())


if __name__ == "__main__":
    main()
