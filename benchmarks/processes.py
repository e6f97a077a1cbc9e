"""Running taskzoo or a peer on a table in a new process, and computing diagnostics of the draws that it writes."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import taskzoo_fit
from arviz_stats.base import array_stats
from common import BENCHMARK_DIRECTORY, RESULTS_DIRECTORY

MAX_R_HAT = 1.01
MIN_ESS = 400

_PEER_DIRECTORY = BENCHMARK_DIRECTORY / "peers"
_UV_RUN_SCRIPT = ["uv", "run", "--quiet", "--compile-bytecode", "--script"]
#: Like the peers, taskzoo runs without development tools: NumPy and pandas import some of them if they are installed.
_RUNTIME_ENVIRONMENT = RESULTS_DIRECTORY / ".venv"
_RUNTIME_PYTHON = _RUNTIME_ENVIRONMENT / "bin/python"
COMMANDS = {
    "taskzoo": [_RUNTIME_PYTHON, BENCHMARK_DIRECTORY / "taskzoo_fit.py"],
    "nutpie": [*_UV_RUN_SCRIPT, _PEER_DIRECTORY / "pymc_nutpie.py"],
    "Bambi": [*_UV_RUN_SCRIPT, _PEER_DIRECTORY / "bambi_nutpie.py"],
    "NumPyro": [_RUNTIME_PYTHON, _PEER_DIRECTORY / "numpyro_smtl.py"],
    "bayesm": ["Rscript", _PEER_DIRECTORY / "bayesm.R", 1],
    # On standardized data, the default prior excludes the small random-effect variances that the data favor.
    "bayesm-rescaled": ["Rscript", _PEER_DIRECTORY / "bayesm.R", 0.01],
    "lme4": ["Rscript", _PEER_DIRECTORY / "maximum_likelihood.R"],
    "flexmix": ["Rscript", _PEER_DIRECTORY / "maximum_likelihood.R"],
}
#: Co-clustering is monitored for all pairs among this many leading tasks.
_COCLUSTERING_TASK_COUNT = 60
_DRY_RUN_TASK_COUNT = 10
#: The exit status of `timeout` when the command times out.
_TIMEOUT_STATUS = 124
#: A child inherits its parent's peak memory, so a small intermediate process launches the command.
_LAUNCHER_SOURCE = """
import resource, subprocess, sys
print(subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run_tool(tool, table, directory, *, seed, model, cluster_count=1, length=1, timeout=0, dry_run=False):
    """Return the time, peak memory and diagnostics of one run of `tool`, a key of `COMMANDS`.

    Args:
        table: has the columns task (from 0), y and the inputs.
        directory: holds the input file, the output file and the compilation caches.
        seed, model, cluster_count: the tool's arguments SEED, MODEL and CLUSTERS. See taskzoo_fit.py.
        length: multiplies a peer's default number of iterations.
        timeout: in seconds, or 0 for none.
        dry_run: replace the tool by a dry run of taskzoo_fit.py in this process, on the first tasks.
    """
    input_path = Path(directory, "input.csv")
    output_path = Path(directory, "output.csv")
    arguments = [str(argument) for argument in (input_path, output_path, seed, model, cluster_count, length)]
    if dry_run:
        table[table["task"] < _DRY_RUN_TASK_COUNT].to_csv(input_path, index=False)
        taskzoo_fit.main([*arguments, "--dry-run"])
        record = {"seconds": 1.0, "GiB": 0.0, "stopped": False}
    else:
        table.to_csv(input_path, index=False)
        _install_dependencies(COMMANDS[tool])
        record = _measure_command(["timeout", timeout, *COMMANDS[tool], *arguments], directory)
    return record | ({"converged": False} if record["stopped"] else compute_diagnostics(pd.read_csv(output_path)))


def _install_dependencies(command):
    if command[0] == "uv":
        subprocess.run(["uv", "sync", *command[2:]], check=True, capture_output=True)
    elif command[0] == _RUNTIME_PYTHON:
        environment = os.environ | {"UV_PROJECT_ENVIRONMENT": str(_RUNTIME_ENVIRONMENT)}
        subprocess.run(
            ["uv", "sync", "--no-dev"], check=True, capture_output=True, cwd=BENCHMARK_DIRECTORY, env=environment
        )


def _measure_command(command, cache_directory):
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": f"{cache_directory}/jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "PYTENSOR_FLAGS": f"base_compiledir={cache_directory}/pytensor",
        "NUMBA_CACHE_DIR": f"{cache_directory}/numba",
    }
    start_time = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-Sc", _LAUNCHER_SOURCE, *map(str, command)], env=environment)
    seconds = time.perf_counter() - start_time
    status, peak_kib = map(int, output.split())
    if status not in (0, _TIMEOUT_STATUS):
        raise SystemExit(f"The command failed with exit status {status}: {command}")
    return {"seconds": seconds, "GiB": peak_kib / 2**20, "stopped": status == _TIMEOUT_STATUS}


def compute_diagnostics(output):
    """Return the convergence diagnostics for a tool's `output` table, or its log likelihood if it is an optimizer."""
    # Only taskzoo reports a diagnosis.
    diagnostics = {"ok": output["ok"][0]} if "ok" in output else {}
    ok = diagnostics.get("ok", True)
    if "log_likelihood" in output:
        return diagnostics | {"log_likelihood": output["log_likelihood"][0], "converged": ok}

    if "label_0" in output:
        diagnostics |= _diagnose_partitions(_select_draws(output, "label")[..., :_COCLUSTERING_TASK_COUNT])
    else:
        diagnostics |= {"r_hat": 0, "ess": np.inf}
    if "mean_0" in output:
        moments = _select_draws(output, "mean|sd")
        diagnostics["r_hat"] = max(diagnostics["r_hat"], array_stats.rhat(moments, 0, 1).max())
        diagnostics["ess"] = min(diagnostics["ess"], array_stats.ess(moments, 0, 1).min())
    converged = diagnostics["r_hat"] <= MAX_R_HAT and diagnostics["ess"] >= MIN_ESS and ok
    return diagnostics | {"divergences": output["divergent"].sum(), "converged": converged}


def _select_draws(output, prefix_pattern):
    """Return the columns of `output` whose prefix matches `prefix_pattern`, with axes (chain, draw, column)."""
    draws = output.filter(regex=f"^({prefix_pattern})_").to_numpy()
    return draws.reshape(output["chain"].nunique(), -1, draws.shape[1])


def _diagnose_partitions(labels):
    """Return the worst R-hat and ESS over the partition events that have a probability between 5% and 95%.

    The events are that a pair of tasks shares a cluster, and that the number of clusters exceeds a threshold. "gap" is
    the largest difference between two chains in the probability of any event, rare events included.
    """
    first_task, second_task = np.triu_indices(labels.shape[-1], 1)
    is_coclustered = labels[..., first_task] == labels[..., second_task]
    label_increments = np.diff(np.sort(labels), axis=-1)
    cluster_count = (label_increments > 0).sum(-1, keepdims=True) + 1
    events = np.concatenate([is_coclustered, cluster_count > np.arange(1, 19)], axis=-1).astype(float)
    probabilities = events.mean((0, 1))
    uncertain_events = events[..., np.abs(probabilities - 0.5) < 0.45]
    diagnostics = {"gap": np.ptp(events.mean(1), axis=0).max(), "r_hat": 1.0, "ess": labels[..., 0].size}
    if uncertain_events.size:
        with np.errstate(divide="ignore", invalid="ignore"):
            diagnostics["r_hat"] = array_stats.rhat(uncertain_events, 0, 1, method="split").max()
            diagnostics["ess"] = array_stats.ess(uncertain_events, 0, 1, method="mean").min()
    return diagnostics
