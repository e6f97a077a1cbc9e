"""The time and working memory of one gradient of the NUTS log density, by the number of time steps and of inputs."""

import argparse
import time
from math import prod
from typing import NamedTuple

import jax
import numpy as np
from common import parse_options

import taskzoo as tz
from taskzoo.inference.api import prepare_data
from taskzoo.inference.density import joint
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.runtime import compilation


class Case(NamedTuple):
    prior: tz.priors.Prior
    task_count: int
    rows_per_task: int
    input_count: int


CASES = [
    *(Case(tz.priors.Evolving(), count, rows_per_task=5, input_count=2) for count in (1_000, 10_000, 100_000)),
    *(Case(tz.priors.Subspace(3), task_count=50, rows_per_task=30, input_count=count) for count in (100, 400, 1_600)),
]
#: Each case compiles a program, and this one compiles fastest.
DRY_RUN_CASE = Case(tz.priors.Independent(), task_count=4, rows_per_task=5, input_count=1)
REPEAT_COUNT = 6


@compilation.jit_to_numpy
def compute_gradient(problem, position, labels):
    """Return the gradient of the joint log density of `problem` at the flat `position`, given the cluster `labels`."""

    def compute_log_density(position):
        return joint.compute_joint_log_density(problem, joint.unflatten_state(problem, position), labels)

    return jax.grad(compute_log_density)(position)


def measure_gradient(case):
    """Print the minimum time and the temporary memory of one gradient, on random data of the size of `case`."""
    prior, task_count, rows_per_task, input_count = case
    rng = np.random.default_rng(0)
    x = rng.normal(size=(task_count * rows_per_task, input_count))
    y = rng.integers(2, size=task_count * rows_per_task)
    data = tz.TaskData.from_arrays(x, y, np.repeat(np.arange(task_count), rows_per_task))
    model, standardized_data, _ = prepare_data(tz.Model(prior, tz.likelihoods.Gaussian()), data)
    problem = compilation.copy_to_device(Problem.build(model, standardized_data))
    position = np.zeros(sum(map(prod, joint.get_state_shapes(problem))))
    labels = np.zeros(task_count, int)

    temporary_bytes = compute_gradient.compile(problem, position, labels).memory_analysis().temp_size_in_bytes
    durations = []
    for _ in range(REPEAT_COUNT):
        start_time = time.perf_counter()
        compute_gradient(problem, position, labels)
        durations.append(time.perf_counter() - start_time)
    print(
        f"{type(prior).__name__}, {task_count:,} tasks of {rows_per_task} rows, {input_count} inputs: "
        f"{1e3 * min(durations):.1f} ms, {temporary_bytes / 2**20:.1f} MiB"
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    with parse_options(parser, arguments) as options:
        for case in [DRY_RUN_CASE] if options.dry_run else CASES:
            measure_gradient(case)


if __name__ == "__main__":
    main()
