"""Seeds, compilation, progress bars, Ctrl-C and global settings."""

import _thread
import os
import signal
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same_distribution

import taskzoo as tz
from taskzoo.inference.runtime import compilation
from taskzoo.inference.runtime.parallel import map_in_threads

DATA = tz.datasets.load("sleepstudy")
MODEL = tz.Model(tz.priors.SharedMean())
METHODS = [tz.NUTS(draws=100), tz.SVI(), tz.EmpiricalBayes()]

pytestmark = pytest.mark.filterwarnings("ignore::taskzoo.ConvergenceWarning")
parametrize_by_method = pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)


@parametrize_by_method
def test_draws_depend_on_the_seed_alone(method, monkeypatch):
    expected = tz.fit(MODEL, DATA, method, seed=1).posterior
    assert not expected.equals(tz.fit(MODEL, DATA, method, seed=2).posterior)
    monkeypatch.setattr("taskzoo.inference.mcmc.chain_group._SECONDS_PER_CALL", 0.0)
    assert expected.equals(tz.fit(MODEL, DATA, method, seed=1).posterior)


def test_new_numbers_do_not_recompile():
    tz.fit(MODEL, DATA)
    programs = set(compilation._programs)
    model = tz.Model(tz.priors.SharedMean(sd_scale=2, correlation=1), shared_scale=1)
    tz.fit(model, DATA.with_target(np.log(DATA.y)), tz.NUTS(draws=600, target_accept=0.9), seed=3)
    assert set(compilation._programs) == programs


@pytest.mark.slow
def test_a_new_process_keeps_its_global_settings_and_uses_its_default_device():
    code = """
import jax, numpy as np
from numpyro.distributions import distribution
def get_settings():
    return dict(jax.config.values), distribution._VALIDATION_ENABLED, np.geterr()
before = get_settings()
import taskzoo as tz
from taskzoo.inference.runtime import compilation
model, data = tz.Model(tz.priors.SharedMean()), tz.datasets.load("sleepstudy")
with jax.default_device(jax.devices()[1]):
    fit = tz.fit(model, data, tz.NUTS(draws=50, warmup=50))
assert {key[1] for key in compilation._programs} == {jax.devices()[1]}
after = get_settings()
# Importing a part of JAX registers its options, so there may be more of them.
assert {name: after[0][name] for name in before[0]} == before[0] and after[1:] == before[1:]
assert jax.numpy.ones(1).dtype == np.float32
assert type(fit.posterior["coef"].data) is np.ndarray and fit.posterior["coef"].dtype == np.float64
"""
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"})


@pytest.mark.slow
def test_arviz_may_be_imported_first():
    code = "import arviz, taskzoo, numpyro; numpyro.factor('site', 0.0)"
    subprocess.run([sys.executable, "-c", code], check=True)


@parametrize_by_method
def test_progress_is_shown_in_notebooks_and_not_in_logs(method, capsys, monkeypatch):
    tz.fit(MODEL, DATA, method)
    assert capsys.readouterr().err == ""
    monkeypatch.setitem(sys.modules, "ipykernel", object())
    tz.fit(MODEL, DATA, method)
    assert "100%" in capsys.readouterr().err


def test_threaded_map_keeps_the_order_and_raises_a_jobs_error():
    assert map_in_threads(lambda item: 2 * item, range(100)) == list(range(0, 200, 2))
    assert map_in_threads(abs, []) == []
    with pytest.raises(ZeroDivisionError):
        map_in_threads(lambda item: 1 / item, [3, 2, 1, 0, 1])


@pytest.mark.parametrize("method", [tz.NUTS(draws=10**6), tz.SVI(starts=10**4), tz.EmpiricalBayes(starts=10**4)])
def test_ctrl_c_stops_all_threads_and_leaves_the_process_usable(method, monkeypatch):
    """Each of these fits would run for minutes."""
    # A shell's background jobs start with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    initial_threads = set(threading.enumerate())

    def interrupt_again(unraisable):
        """Python discards an exception raised inside a callback of the garbage collector, and JAX registers one."""
        if unraisable.exc_type is KeyboardInterrupt:
            threading.Timer(0.1, _thread.interrupt_main).start()

    monkeypatch.setattr(sys, "unraisablehook", interrupt_again)
    threading.Timer(1.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        tz.fit(MODEL, DATA, method)
    deadline = time.monotonic() + 30
    while set(threading.enumerate()) - initial_threads and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not set(threading.enumerate()) - initial_threads
    assert tz.fit(MODEL, DATA).diagnose().ok


def test_concurrent_fits_equal_sequential_ones():
    def fit_with_seed(seed):
        return tz.fit(MODEL, DATA, METHODS[0], seed=seed).posterior

    with ThreadPoolExecutor(2) as pool:
        posteriors = list(pool.map(fit_with_seed, (1, 2)))
    assert all(posterior.equals(fit_with_seed(seed)) for seed, posterior in enumerate(posteriors, 1))


@pytest.mark.parametrize(
    ("prior", "likelihood"),
    [(MODEL.prior, None), (tz.priors.Clusters(2), tz.likelihoods.Bernoulli())],
)
@pytest.mark.slow
def test_vectorized_chains_as_on_a_gpu_give_the_same_posterior(prior, likelihood, monkeypatch):
    model = tz.Model(prior, likelihood)
    data = DATA if likelihood is None else DATA.with_target(DATA.y > 300)
    threaded = tz.fit(model, data, seed=1)
    monkeypatch.setattr("taskzoo.inference.mcmc.nuts.has_accelerator", lambda: True)
    vectorized = tz.fit(model, data)
    assert vectorized.diagnose().ok
    assert len(np.unique(vectorized.sample_stats["step_size"])) == 4
    assert_same_distribution(vectorized.posterior["coef"], threaded.posterior["coef"])


@pytest.mark.slow
def test_the_precompiled_programs_are_those_that_run(monkeypatch):
    monkeypatch.setattr(compilation, "_programs", OrderedDict())
    tz.fit(tz.Model(tz.priors.Clusters(3), tz.likelihoods.Gaussian("per_task")), DATA, tz.NUTS(draws=50, warmup=50))
    functions = [(key[0], key[-1]) if key[0].__name__ == "_map_chunk" else key[0] for key in compilation._programs]
    assert len(functions) == len(set(functions)) > 2
