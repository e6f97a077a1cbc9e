"""The run time and memory of tz.averaging on large inputs. Peak memory is that of a new process, imports included."""

import argparse
import math
import os
import sys
import time
from functools import partial, reduce

import numpy as np
import pandas as pd
from common import parse_options
from scipy import sparse

import taskzoo as tz


def measure_seconds(function, repeat_count=1):
    """Return the median wall time of `repeat_count` calls of `function`."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return np.median(durations)


def benchmark_means(rng, dry_run):
    """Print the time of `means` and of a pandas groupby on data from `rng`, which are tiny if `dry_run`."""
    task_count = 10 if dry_run else 10**6
    task = rng.permutation(np.repeat(np.arange(task_count), 5))
    y = rng.normal(size=task_count)[task] + rng.normal(size=len(task))
    for label_type, labels in {"integer": task, "text": pd.Series(task).astype(str)}.items():
        frame = pd.DataFrame({"task": labels, "y": y})
        seconds = measure_seconds(partial(tz.averaging.means, frame["y"], frame["task"]), 3)
        pandas_seconds = measure_seconds(lambda frame=frame: frame.groupby("task")["y"].agg(["mean", "var"]), 3)
        print(
            f"{task_count:,} tasks, {label_type} labels: {seconds:.2f} s, pandas {pandas_seconds:.2f} s, "
            f"ratio {seconds / pandas_seconds:.2f}"
        )


def build_grid_graph(*shape):
    """Return the upper triangle of the adjacency matrix of a grid with `shape`."""
    return reduce(sparse.kronsum, [sparse.eye_array(length, k=1) for length in shape])


def benchmark_graphs(rng, dry_run):
    """Print the time of `means` on sparse graphs, with data from `rng`, which are tiny if `dry_run`."""
    shape_2d = (3, 4) if dry_run else (250, 400)
    shape_3d = (2, 2, 3) if dry_run else (40, 50, 50)
    task_count = math.prod(shape_2d)
    nodes = np.arange(task_count)
    task = np.repeat(nodes, 5)
    y = rng.normal(size=task_count)[task] + rng.normal(size=len(task))
    parents = rng.integers(nodes + 1)
    random_neighbors = rng.integers(task_count, size=len(task))
    graphs = {
        "chain": build_grid_graph(task_count),
        "2-D grid": build_grid_graph(*shape_2d),
        "3-D grid": build_grid_graph(*shape_3d),
        "tree": sparse.coo_array((np.ones(task_count), (nodes, parents)), (task_count, task_count)),
        "random": sparse.coo_array((np.ones(len(task)), (task, random_neighbors)), (task_count, task_count)),
    }
    for name, graph in graphs.items():
        fit = partial(tz.averaging.means, y, task, graph, weighted=False)
        results = [f"{measure_seconds(partial(fit, strength=strength)):.2f} s at {strength:g}" for strength in (1, 1e4)]
        print(f"{task_count:,} tasks, {name}:", ", ".join(results), flush=True)


def benchmark_local_linear(rng, dry_run):
    """Print the time of `local_linear` on a lattice, with data from `rng`, which are tiny if `dry_run`."""
    grid_size = 2 if dry_run else 17
    x = rng.uniform(size=(8 if dry_run else 2000, 3))
    fit = partial(tz.averaging.local_linear, x, np.sin(3 * x) + 0.05 * rng.normal(size=x.shape), grid=grid_size)
    fixed_seconds = measure_seconds(partial(fit, neighbours=30, tikhonov=1, strength=1))
    print(
        f"{grid_size} x {grid_size} x {grid_size} lattice: {fixed_seconds:.2f} s with given settings, "
        f"{measure_seconds(fit):.2f} s with cross-validation"
    )


def benchmark_regressions(rng, dry_run):
    """Print the time of both linear regressions on data from `rng`, which are tiny if `dry_run`."""
    task_count = 2 if dry_run else 10_000
    frame = pd.DataFrame(rng.normal(size=(20 * task_count, 5)), columns=list("abcdy"))
    frame = frame.assign(task=np.repeat(np.arange(task_count), 20), item=np.tile(np.arange(20), task_count))
    frame["y"] += frame["a"] * rng.normal(size=task_count)[frame["task"]]
    frame["item"] += 20 * (frame["task"] // 10)
    roles = {"task": "task", "target": "y", "inputs": list("abcd")}
    fits = {
        "regression": partial(tz.averaging.regression, tz.TaskData.from_frame(frame, **roles)),
        "output_regression": partial(tz.averaging.output_regression, frame, **roles, similarity="item"),
    }
    for name, fit in fits.items():
        fixed_seconds = measure_seconds(partial(fit, strength=1))
        print(
            f"{name}, {task_count:,} tasks: {fixed_seconds:.2f} s with a given strength, "
            f"{measure_seconds(fit):.2f} s with cross-validation"
        )


def estimate_density(rng, row_count, query_count=40_000):
    """Return seven tasks' densities in 74 dimensions, for `row_count` rows and `query_count` queries from `rng`."""
    points = rng.normal(size=(row_count, 74))
    queries = rng.normal(size=(query_count, 74))
    return tz.averaging.density(points, rng.integers(7, size=row_count), queries)


def benchmark_densities(rng, dry_run):
    """Print the time and peak memory of `estimate_density` in a new process.

    With `dry_run`, it runs in this process on tiny data from `rng`, and the new process exits immediately, because
    importing taskzoo takes seconds.
    """
    for row_count in (30,) if dry_run else (1000, 40_000):
        arguments = [__file__, "--density", str(row_count)]
        if dry_run:
            estimate_density(rng, row_count, query_count=2)
            arguments = ["-Sc", "pass"]
        start_time = time.perf_counter()
        process_id = os.posix_spawn(sys.executable, [sys.executable, *arguments], os.environ)
        _, status, usage = os.wait4(process_id, 0)
        seconds = time.perf_counter() - start_time
        if status:
            raise SystemExit(f"--density {row_count} failed with exit status {os.waitstatus_to_exitcode(status)}.")
        peak_gib = usage.ru_maxrss / 2**20
        print(f"Density of {row_count:,} rows at 40,000 points in 74 dimensions: {seconds:.1f} s, {peak_gib:.2f} GiB")


#: Linux includes the parent's memory in a child's peak, so "densities" runs before the large tables are allocated.
BENCHMARKS = {
    "densities": benchmark_densities,
    "million_tasks": benchmark_means,
    "graphs": benchmark_graphs,
    "lattice": benchmark_local_linear,
    "regressions": benchmark_regressions,
}


def main(arguments=None):
    """Run the benchmarks that the command-line `arguments` select."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--density", type=int, metavar="ROWS", help="estimate one density, and exit")
    with parse_options(parser, arguments) as options:
        if options.density:
            estimate_density(np.random.default_rng(0), options.density)
            return
        for name in options.only:
            BENCHMARKS[name](np.random.default_rng(0), options.dry_run)


if __name__ == "__main__":
    main()
