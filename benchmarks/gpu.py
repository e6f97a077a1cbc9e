"""Compare a GPU with the CPU: whether fits agree, and the time of a NUTS transition with very many tasks.

`steps` runs on JAX's default device, so run it once on each machine. scale.py times entire fits in the same way.
"""

import argparse
import time
import warnings
from functools import partial

import jax
import numpy as np
import pandas as pd
import workloads
from arviz_stats.base import array_stats
from common import DATA_SET_LIKELIHOODS, parse_options
from scale import simulate_clusters

import taskzoo as tz
from taskzoo.inference.api import build_problem, prepare_data
from taskzoo.inference.density.padding import pad_problem
from taskzoo.inference.mcmc.chain_group import ChainGroup
from taskzoo.inference.runtime.compilation import copy_to_device
from taskzoo.inference.runtime.parallel import map_in_threads
from taskzoo.inference.runtime.progress import Progress

P = tz.priors
#: The data set, prior and method of each fit.
FITS = {
    "gaussian": ("radon", P.TaskFeatures(), tz.NUTS()),
    "clusters": ("sleepstudy", P.Clusters(2), tz.NUTS()),
    "bernoulli": ("contraception", P.SharedMean(), tz.NUTS()),
    "process": ("baseball_1970", P.DirichletProcess(), tz.NUTS()),
    "evolving": ("sleepstudy", P.Evolving(), tz.NUTS()),
    "svi": ("contraception", P.SharedMean(), tz.SVI()),
    "empirical-bayes": ("cheese", P.Clusters(2), tz.EmpiricalBayes()),
}


def compare_devices(options):
    """Print the largest difference between the GPU's and the CPU's posterior means, for each of `options.fits`.

    The seeds differ, so that the differences can be compared with their Monte Carlo standard errors.
    """
    platforms = ("cpu", "cpu") if options.dry_run else ("gpu", "cpu")
    for name in options.fits:
        data_name, prior, method = FITS[name]
        model = tz.Model(prior, DATA_SET_LIKELIHOODS[data_name])
        draws = []
        summaries = []
        for seed, platform in enumerate(platforms):
            start_time = time.perf_counter()
            with jax.default_device(jax.devices(platform)[0]), warnings.catch_warnings():
                warnings.simplefilter("ignore", tz.ConvergenceWarning)
                fit = tz.fit(model, tz.datasets.load(data_name), method, seed=seed)
            seconds = time.perf_counter() - start_time
            summaries.append(f"{platform} {seconds:.0f} s, {'ok' if fit.diagnose().ok else 'FAILED'}")
            draws.append(fit.posterior["coef"].to_numpy())
        gpu_draws, cpu_draws = draws
        differences = np.abs(gpu_draws.mean((0, 1)) - cpu_draws.mean((0, 1)))
        standard_errors = np.hypot(array_stats.mcse(gpu_draws, 0, 1), array_stats.mcse(cpu_draws, 0, 1))
        max_z_score = (differences / standard_errors).max()
        max_sd_ratio = (differences / cpu_draws.std((0, 1))).max()
        comparison = f"means differ by at most {max_z_score:.1f} standard errors or {max_sd_ratio:.2f} sd"
        print(f"{name}: {'; '.join(summaries)}; {comparison}", flush=True)


def replicate_school(task_count):
    """Return copies of the School table, with about `task_count` tasks in total."""
    table = workloads.load_school_table()
    school_count = table["task"].nunique()
    copy_count = max(round(task_count / school_count), 1)
    return pd.concat(table.assign(task=table["task"] + school_count * index) for index in range(copy_count))


def build_chain_groups(table):
    """Return four chains of `SharedMean` on `table`, with steps so short that each trajectory takes 15 gradients."""
    data = tz.TaskData.from_frame(table, task="task", target="y", inputs=table.columns[2:])
    method = tz.NUTS(draws=8, max_depth=4)
    problem = build_problem(*prepare_data(tz.Model(P.SharedMean()), data)[:2], method)
    groups = method.build_chain_groups(copy_to_device(pad_problem(problem)), np.random.default_rng(0), Progress())
    for group in groups:
        for chain in group.chains:
            chain.scale_step_size(1e-5)
    return groups


def time_transitions(options):
    """Print the mean time of `options.steps` transitions with `options.tasks` tasks, for two likelihoods."""
    table_builders = {
        "Gaussian, 9 coefficients": lambda: replicate_school(options.tasks),
        "Bernoulli, 3 coefficients": lambda: simulate_clusters(options.tasks, 100, True)[0],
    }
    for name, build_table in table_builders.items():
        groups = build_chain_groups(build_table())
        if options.dry_run:
            print(f"{name}: {len(groups)} groups of chains, which a dry run does not compile")
            continue
        # The first call compiles the program.
        map_in_threads(partial(ChainGroup.sample, draw_count=1), groups)
        start_time = time.perf_counter()
        traces = map_in_threads(partial(ChainGroup.sample, draw_count=options.steps), groups)
        seconds = (time.perf_counter() - start_time) / options.steps
        gradient_count = np.mean([trace.stats["n_steps"] for group_traces in traces for trace in group_traces])
        print(f"{name}: {seconds:.3f} s per transition of four chains, {gradient_count:.1f} gradients each", flush=True)


def main(arguments=None):
    """Run the benchmark that the command-line `arguments` select. A dry run defaults to both."""
    benchmarks = {"agree": compare_devices, "steps": time_transitions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", nargs="?", choices=benchmarks)
    parser.add_argument("--fits", nargs="+", choices=FITS, default=FITS)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=3)
    with parse_options(parser, arguments, required=["benchmark"], fits=["clusters", "process"], tasks=8) as options:
        for name in [options.benchmark] if options.benchmark else benchmarks:
            benchmarks[name](options)


if __name__ == "__main__":
    main()
