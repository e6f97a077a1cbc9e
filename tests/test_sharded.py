"""Two processes, each with its local tasks only, give the result of one process with all tasks.

One test runs two operating system processes on loopback. The others simulate them with threads, which share
compiled programs.
"""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import fit_without_warnings
from scipy.special import expit

import taskzoo as tz
from taskzoo.inference.approximate import process_group

P = tz.priors
L = tz.likelihoods
PROCESS_COUNT = 2
TIMEOUT_SECONDS = 900
#: With this size, the minibatches of either process and of all tasks have the same padded number of tasks.
BATCH_SIZE = 20
SHARED_MEAN = tz.Model(P.SharedMean())
EMPIRICAL_BAYES = tz.EmpiricalBayes(batch=BATCH_SIZE)
CLUSTERS = tz.Model(P.Clusters(2, tied=True, shift=True))
#: Process 0 has enough tasks for minibatches of this size, and process 1 does not.
CLUSTERS_METHOD = tz.EmpiricalBayes(batch=40)


def make_frame(rows_per_task=None):
    """Return the rows of both processes. The column `process` is also a shared input that is constant in each.

    Process 1 has fewer tasks, most of one cluster, different inputs and task features and, by default, longer tasks.
    """
    rng = np.random.default_rng(0)
    process = (rng.random(300) < 0.3).astype(int)
    cluster = rng.random(300) < 0.1 + 0.8 * process
    size = rng.normal(2 * process)
    coef = np.column_stack([0.2 * size, 2.0 * cluster - 0.5]) + 0.3 * rng.normal(size=(300, 2))
    task = np.repeat(np.arange(300), rows_per_task or rng.integers(5, 12 + 20 * process))
    x = rng.normal(process[task], 1 + process[task])
    eta = coef[task, 0] + coef[task, 1] * x - process[task]
    columns = {
        "task": [f"t{index}" for index in task],
        "x": x,
        "process": process[task],
        "size": size[task],
        "gaussian": 50 + 9 * rng.normal(eta),
        "bernoulli": rng.random(len(x)) < expit(eta),
        "poisson": rng.poisson(1 + 3 * expit(eta)),
    }
    return pd.DataFrame(columns)


FRAME = make_frame()
#: Non-Gaussian likelihoods keep their rows, so their minibatches share programs only if the tasks are balanced.
BALANCED_FRAME = make_frame(rows_per_task=12)


def get_local_rows(frame, process_index):
    return frame[frame["process"] == process_index]


def read_data(frame, target="gaussian"):
    return tz.TaskData.from_frame(frame, task="task", target=target, inputs="x", shared="process", task_features="size")


@cache
def fit_shared_mean():
    return tz.fit(SHARED_MEAN, read_data(FRAME), EMPIRICAL_BAYES)


@pytest.fixture
def run_in_simulated_processes(monkeypatch):
    """Return a function that calls `job(process_index)` on two threads, which taskzoo sees as two JAX processes."""
    thread_state = threading.local()
    barrier = threading.Barrier(PROCESS_COUNT, timeout=TIMEOUT_SECONDS)
    send_buffers = [None] * PROCESS_COUNT
    devices = jax.local_devices()[:1]

    def all_gather(values):
        send_buffers[thread_state.index] = values
        barrier.wait()
        gathered = np.stack(send_buffers)
        barrier.wait()
        return gathered

    def run_jobs(job):
        def run_job(index):
            thread_state.index = index
            try:
                return job(index)
            except BaseException:
                barrier.abort()
                raise

        with monkeypatch.context() as patch, ThreadPoolExecutor(PROCESS_COUNT) as pool:
            patch.setattr(process_group, "process_allgather", all_gather)
            patch.setattr(jax, "process_count", lambda: PROCESS_COUNT)
            patch.setattr(jax, "process_index", lambda: thread_state.index)
            patch.setattr(jax, "local_devices", lambda process_index=None, backend=None: devices)
            futures = [pool.submit(run_job, index) for index in range(PROCESS_COUNT)]
        for future in futures:
            if not isinstance(future.exception(), threading.BrokenBarrierError):
                future.result()
        return [future.result() for future in futures]

    return run_jobs


def run_worker(process_index, port, output_directory):
    """Fit the local tasks in one of the processes that `run_worker_processes` starts, and save the fit."""
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, PROCESS_COUNT, process_index, coordinator_bind_address=address, shutdown_timeout_seconds=20
    )
    fit = tz.fit_sharded(CLUSTERS, read_data(get_local_rows(FRAME, process_index)), CLUSTERS_METHOD)
    fit.save(Path(output_directory, f"{process_index}.nc"))


def run_worker_processes(output_directory):
    """Return the fits of two processes on loopback with two devices each."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    processes = [
        subprocess.Popen(
            [
                sys.executable,
                "-c",
                f"from test_sharded import *; run_worker({index}, {port}, {str(output_directory)!r})",
            ],
            cwd=Path(__file__).parent,
            env=os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"},
        )
        for index in range(PROCESS_COUNT)
    ]
    try:
        exit_codes = [process.wait(TIMEOUT_SECONDS) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert exit_codes == [0] * PROCESS_COUNT
    return [tz.load(output_directory / f"{index}.nc") for index in range(PROCESS_COUNT)]


def assert_consistent_fits(fits, expected):
    """Assert that the processes' `fits` are equal and converged, and have the tasks and scaling of `expected`."""
    first, second = fits
    assert first.posterior.equals(second.posterior)
    assert first.data.tasks.equals(expected.data.tasks)
    assert first.diagnose().ok
    assert jax.tree.leaves(astuple(first.scaling)) == pytest.approx(jax.tree.leaves(astuple(expected.scaling)))


def assert_close_estimates(actual, expected):
    assert actual.estimate["log_likelihood"] == pytest.approx(expected.estimate["log_likelihood"].item(), abs=0.01)
    error = np.abs(actual.estimate["coef"] - expected.estimate["coef"]) / expected.posterior["coef"].std("draw")
    assert error.max() < 0.1


def assert_close_posteriors(actual, expected, names):
    for name in names:
        actual_draws, expected_draws = (fit.posterior[name].to_numpy()[0] for fit in (actual, expected))
        mean_error = np.abs(actual_draws.mean(0) - expected_draws.mean(0)) / expected_draws.std(0)
        log_sd_error = np.abs(np.log(actual_draws.std(0) / expected_draws.std(0)))
        assert np.quantile(mean_error, 0.99) < 0.3, name
        assert np.quantile(log_sd_error, 0.9) < 0.2, name


def test_sharded_gaussian_fit_matches_unsharded_fit(run_in_simulated_processes):
    fits = run_in_simulated_processes(
        lambda index: tz.fit_sharded(SHARED_MEAN, read_data(get_local_rows(FRAME, index)), EMPIRICAL_BAYES)
    )
    expected = fit_shared_mean()
    assert_consistent_fits(fits, expected)
    assert_close_estimates(fits[0], expected)
    assert_close_posteriors(fits[0], expected, ["coef", "population_mean", "population_sd", "shared"])


@pytest.mark.slow
def test_sharded_poisson_fit_matches_unsharded_fit(run_in_simulated_processes):
    model = tz.Model(P.Pooled(), L.Poisson())
    fits = run_in_simulated_processes(
        lambda index: tz.fit_sharded(
            model, read_data(get_local_rows(BALANCED_FRAME, index), "poisson"), EMPIRICAL_BAYES
        )
    )
    expected = fit_without_warnings(model, read_data(BALANCED_FRAME, "poisson"), EMPIRICAL_BAYES)
    assert_consistent_fits(fits, expected)
    assert_close_estimates(fits[0], expected)


@pytest.mark.slow
def test_sharded_bernoulli_svi_matches_unsharded_svi(run_in_simulated_processes):
    model = tz.Model(P.SharedMean(covariance="diagonal"))
    method = tz.SVI(draws=1000, batch=BATCH_SIZE)
    fits = run_in_simulated_processes(
        lambda index: tz.fit_sharded(model, read_data(get_local_rows(BALANCED_FRAME, index), "bernoulli"), method)
    )
    expected = fit_without_warnings(model, read_data(BALANCED_FRAME, "bernoulli"), method)
    assert_consistent_fits(fits, expected)
    assert_close_posteriors(fits[0], expected, ["coef", "population_mean", "population_sd", "shared"])


@pytest.mark.slow
def test_mixture_fit_on_two_loopback_processes_matches_unsharded_fit(tmp_path):
    fits = run_worker_processes(tmp_path)
    expected = fit_without_warnings(CLUSTERS, read_data(FRAME), CLUSTERS_METHOD)
    assert_consistent_fits(fits, expected)
    actual = fits[0]
    assert_close_estimates(actual, expected)
    assert_close_posteriors(actual, expected, ["coef", "cluster_mean", "population_sd", "feature_effect"])
    assert np.abs(actual.membership() - expected.membership()).to_numpy().max() < 0.1
    new_rows = FRAME.head(3).assign(task="new")
    predictions = [fit.predict(new_rows, new_tasks=True)[["mean", "sd"]] for fit in (actual, expected)]
    pd.testing.assert_frame_equal(*predictions, rtol=0.1)


SHARDS = [get_local_rows(FRAME, index) for index in range(PROCESS_COUNT)]
SHARDS_WITH_DIFFERENT_LEVELS = [
    shard.assign(process=np.where(shard["x"] > 0, "a", level)) for shard, level in zip(SHARDS, "bc", strict=True)
]


@pytest.mark.parametrize(
    ("frames", "seeds", "message"),
    [
        ([FRAME, FRAME], [0, 0], "More than one process has the task 't0'"),
        (SHARDS, [0, 1], "Processes 0 and 1 differ in the seed:\n0\n1\n"),
        (SHARDS, [None, None], "Processes 0 and 1 differ in the seed"),
        (SHARDS_WITH_DIFFERENT_LEVELS, [0, 0], "Processes 0 and 1 differ in the columns"),
    ],
    ids=["duplicate tasks", "different seeds", "no seed", "different levels"],
)
def test_inconsistent_arguments_raise_in_every_process(run_in_simulated_processes, frames, seeds, message):
    def assert_raises(index):
        with pytest.raises(tz.DataError, match=message):
            tz.fit_sharded(SHARED_MEAN, read_data(frames[index]), seed=seeds[index])

    run_in_simulated_processes(assert_raises)


def test_sharded_fit_in_one_process_equals_unsharded_fit():
    fit = tz.fit_sharded(SHARED_MEAN, read_data(FRAME), EMPIRICAL_BAYES)
    assert fit.posterior.equals(fit_shared_mean().posterior)


def test_nuts_and_non_separable_priors_are_rejected():
    data = tz.datasets.load("sleepstudy")
    with pytest.raises(TypeError, match=r"takes tz\.SVI"):
        tz.fit_sharded(SHARED_MEAN, data, tz.NUTS())
    with pytest.raises(ValueError, match="Evolving is not separable"):
        tz.fit_sharded(tz.Model(P.Evolving()), data)
