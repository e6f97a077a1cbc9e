import os

import jax
import pytest


def pytest_configure(config):
    """Share compiled programs between workers, subprocesses and runs. `--cache-clear` empties the cache."""
    if hasattr(config, "cache"):
        directory = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.cache.mkdir("jax")))
        min_seconds = os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        jax.config.update("jax_compilation_cache_dir", directory)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", float(min_seconds))


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Turn a skip into a failure if TASKZOO_DATA provides the downloadable data sets."""
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("TASKZOO_DATA"):
        report.outcome = "failed"
        report.longrepr = f"Skipped although TASKZOO_DATA is set: {report.longrepr}"
    return report
