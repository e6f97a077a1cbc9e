"""Time and peak memory on large inputs. Peak memory is per process, so each command runs one study."""

import argparse
import resource
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import workloads
from common import parse_options
from scipy.optimize import linear_sum_assignment
from scipy.special import expit

import taskzoo as tz

CLUSTER_MEANS = np.array([[-1.0, 1.0, 0.0], [1.0, 1.0, 0.0], [0.0, -1.0, 1.0], [0.0, -1.0, -1.0]])
CLUSTER_WEIGHTS = [0.4, 0.3, 0.2, 0.1]
RANDOM_EFFECT_SD = 0.25
COLUMN_ROLES = {"task": "task", "target": "y", "inputs": ["a", "b"]}
#: Interval coverage is computed on this many leading tasks.
COVERAGE_TASK_COUNT = 10_000


class SimulatedClusters(NamedTuple):
    table: pd.DataFrame
    #: The true cluster of each task.
    labels: np.ndarray
    #: The true intercept and two slopes of each task.
    coef: np.ndarray


@contextmanager
def measure_block(name):
    """Print the time of the `with` block under `name`, and the peak memory of the process so far."""
    start_time = time.perf_counter()
    yield
    seconds = time.perf_counter() - start_time
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{name}: {seconds:.1f} s, peak {peak_gib:.2f} GiB", flush=True)


def simulate_clusters(task_count, rows_per_task, is_binary, seed=0):
    """Return `task_count` tasks of `rows_per_task` rows in four clusters of unequal size, simulated from `seed`.

    The target is Bernoulli if `is_binary`, and otherwise Gaussian with unit noise.
    """
    rng = np.random.default_rng(seed)
    labels = rng.choice(len(CLUSTER_MEANS), task_count, p=CLUSTER_WEIGHTS)
    coef = CLUSTER_MEANS[labels] + RANDOM_EFFECT_SD * rng.standard_normal((task_count, 3))
    a, b = rng.standard_normal((2, task_count, rows_per_task))
    eta = coef[:, :1] + coef[:, 1:2] * a + coef[:, 2:] * b
    y = rng.random(eta.shape) < expit(eta) if is_binary else eta + rng.standard_normal(eta.shape)
    task = np.repeat(np.arange(task_count), rows_per_task)
    return SimulatedClusters(pd.DataFrame({"task": task, "y": y.ravel(), "a": a.ravel(), "b": b.ravel()}), labels, coef)


def print_accuracy(fit, simulation):
    """Print the diagnosis of `fit`, and how well it recovers the clusters and coefficients of `simulation`."""
    print(repr(fit.diagnose()))
    confusion = pd.crosstab(fit.partition().to_numpy(), simulation.labels).to_numpy()
    matching = linear_sum_assignment(confusion, maximize=True)
    print(f"{confusion[matching].sum() / len(simulation.labels):.2%} of the tasks are assigned to their true cluster")
    draws = fit.posterior["coef"][0, :, :COVERAGE_TASK_COUNT]
    lower, upper = np.quantile(draws, [0.05, 0.95], axis=0, method="weibull")
    true_coef = simulation.coef[:COVERAGE_TASK_COUNT]
    print(f"90% intervals cover {((lower < true_coef) & (true_coef < upper)).mean():.1%} of the coefficients")


def run_clusters(options, *, is_binary):
    """Fit `Clusters(4)` by SVI to `options.tasks` tasks of 100 rows, with a Bernoulli target if `is_binary`."""
    simulation = simulate_clusters(options.tasks, 100, is_binary)
    with measure_block("TaskData"):
        data = tz.TaskData.from_frame(simulation.table, **COLUMN_ROLES)
    with measure_block("fit"):
        fit = tz.fit(tz.Model(tz.priors.Clusters(4)), data, tz.SVI())
    with measure_block("partition"):
        fit.partition()
    with measure_block("posterior"):
        _ = fit.posterior
    with measure_block("diagnose"):
        fit.diagnose()
    with measure_block("predict, 100,000 rows"):
        fit.predict(simulation.table.head(100_000))
    print_accuracy(fit, simulation)


def run_parquet(options):
    """Fit sufficient statistics streamed from `options.files` files, each with 1,000 rows for each of 1,000 tasks."""
    simulation = simulate_clusters(1000, 10 if options.dry_run else 1000, is_binary=False)
    table = simulation.table
    rng = np.random.default_rng(1)
    design = np.column_stack([np.ones(len(table)), table[["a", "b"]]])
    eta = (simulation.coef[table["task"]] * design).sum(1)
    del design  # It would count toward the peak memory.
    row_count = options.files * len(table)
    with tempfile.TemporaryDirectory() as directory:
        for index in range(options.files):
            y = eta + rng.standard_normal(len(eta))
            table.assign(y=y).to_parquet(f"{directory}/{index}.parquet", use_dictionary=False)
        # A row has four columns of eight bytes.
        with measure_block(f"TaskSums of {row_count:,} rows, which take {32 * row_count / 2**30:.1f} GiB"):
            sums = tz.TaskSums.from_parquet(directory, **COLUMN_ROLES)
    with measure_block("fit"):
        fit = tz.fit(tz.Model(tz.priors.Clusters(4)), sums, tz.EmpiricalBayes())
    print_accuracy(fit, simulation)


def run_school(options):
    """Run a fixed number of NUTS iterations on `options.copies` copies of School, as more rows or as more tasks."""
    school = workloads.load_school_table()
    task_offset = school["task"].nunique() if options.as_tasks else 0
    table = pd.concat(school.assign(task=school["task"] + task_offset * index) for index in range(options.copies))
    with measure_block("TaskData"):
        data = tz.TaskData.from_frame(table, task="task", target="y", inputs=school.columns[2:])
    method = tz.NUTS(chains=2, draws=50, warmup=50, max_depth=3, max_thin=1)
    for name in ("first fit", "second fit"):
        with measure_block(name):
            fit = tz.fit(tz.Model(tz.priors.SharedMean()), data, method)
    print(f"{fit.sample_stats['n_steps'].mean().item():.1f} gradients per draw")


STUDIES = {
    "gaussian": partial(run_clusters, is_binary=False),
    "bernoulli": partial(run_clusters, is_binary=True),
    "parquet": run_parquet,
    "school": run_school,
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", nargs="?", choices=STUDIES, help="a dry run without it runs every study")
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--files", type=int, default=100)
    parser.add_argument("--copies", type=int, default=1)
    parser.add_argument("--as-tasks", action="store_true")
    with parse_options(parser, arguments, required=["study"], tasks=20, files=1) as options:
        for study in [options.study] if options.study else STUDIES:
            STUDIES[study](options)


if __name__ == "__main__":
    main()
