"""Every benchmark script imports and completes a dry run, so a rename in the library cannot break one unnoticed."""

import importlib
import os
from pathlib import Path

import pytest

from taskzoo.datasets.downloads import Download

BENCHMARK_DIRECTORY = Path(__file__).parents[1] / "benchmarks"
#: The modules that scripts import. Every other file is a script.
LIBRARY_MODULES = {"common", "dry_run", "landmine_protocol", "processes", "workloads"}
SCRIPTS = sorted({path.stem for path in BENCHMARK_DIRECTORY.glob("*.py")} - LIBRARY_MODULES)
PEER_SCRIPTS = sorted(BENCHMARK_DIRECTORY.glob("peers/*.py"))

# A dry run has too few draws and replicates for standard errors and Pareto k estimates.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Estimated shape parameter")


@pytest.fixture(autouse=True)
def benchmark_environment(monkeypatch, tmp_path):
    """Make the scripts importable, and skip a test when it reads a download that TASKZOO_DATA does not provide."""
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
    monkeypatch.chdir(tmp_path)
    if not os.environ.get("TASKZOO_DATA"):
        monkeypatch.setattr(
            Download, "read", lambda download: pytest.skip(f"needs {download.filename} in TASKZOO_DATA")
        )


def get_result_timestamps():
    return {path: path.stat().st_mtime_ns for path in BENCHMARK_DIRECTORY.glob("results/*")}


@pytest.mark.parametrize("name", SCRIPTS)
def test_script_completes_dry_run_without_storing_results(name):
    timestamps = get_result_timestamps()
    importlib.import_module(name).main(["--dry-run"])
    assert get_result_timestamps() == timestamps


@pytest.mark.parametrize("name", ["calls", "real_priors", "scale", "school_accuracy", "taskzoo_fit"])
def test_real_run_requires_positional_arguments(name, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module(name).main([])
    assert "the following arguments are required" in capsys.readouterr().err


@pytest.mark.parametrize("path", PEER_SCRIPTS, ids=lambda path: path.stem)
def test_peer_script_compiles(path):
    compile(path.read_text("utf-8"), path, "exec")
