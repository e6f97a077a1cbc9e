"""Invalid input, memory limits, damaged caches, many processes and long runs."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import taskzoo as tz
from taskzoo import priors
from taskzoo.inference.runtime import compilation

SLEEP = tz.datasets.load_frame("sleepstudy")
#: It prints whether the fit worked, a checksum of its draws, and how many programs it read from JAX's cache.
FIT_SCRIPT = """
import jax, taskzoo as tz
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
fit = tz.fit(tz.Model(tz.priors.Pooled()), tz.datasets.load("sleepstudy"))
print(fit.diagnose().ok, fit.posterior["coef"].sum().item(), events.count("/jax/compilation_cache/cache_hits"))
"""


def start_process(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)


def read_output(process):
    text = process.communicate()[0]
    assert process.returncode == 0
    return text


def fit_sleepstudy(model=None, frame=SLEEP, **roles):
    roles = {"task": "task", "target": "reaction_ms", "inputs": "day"} | roles
    return tz.fit(model or tz.Model(priors.SharedMean()), tz.TaskData.from_frame(frame, **roles))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"frame": SLEEP.assign(day=SLEEP["day"].mask(SLEEP.index == 5))}, "'day'.*row 5.*drop_missing"),
        ({"frame": SLEEP.assign(day=SLEEP["day"].replace(3, np.inf))}, "'day'.*row 3.*drop_missing"),
        ({"inputs": "dya"}, "'dya'.*'day'"),
        ({"inputs": ["day", "day"]}, "'day' is repeated.*once"),
        ({"inputs": "reaction_ms"}, "'reaction_ms' is also in inputs.*Remove"),
        ({"frame": SLEEP.head(0)}, "empty"),
        (
            {"model": tz.Model(priors.Pooled(), tz.likelihoods.Bernoulli()), "target": "day", "inputs": ()},
            "'day' has a third value.*row.*Recode",
        ),
        ({"task_features": "day", "inputs": ()}, "'day' varies within task 308.*Give"),
        ({"frame": SLEEP.assign(name=[f"r{row}" for row in range(180)]), "inputs": "name"}, "'name'.*identifier"),
        ({"model": tz.Model(priors.Graph(pd.DataFrame(1.0, ["a", "b"], ["a", "b"])))}, "308"),
    ],
)
def test_bad_input_is_refused_before_anything_compiles(arguments, message, monkeypatch):
    monkeypatch.setattr(compilation, "_programs", compilation.OrderedDict())
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *_: pytest.fail("compiled"))
    with pytest.raises(tz.DataError, match=message):
        fit_sleepstudy(**arguments)


@pytest.mark.slow
def test_under_a_memory_cap_large_requests_are_refused_and_the_largest_allowed_works():
    code = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30, 3 * 2**30))
import numpy as np, pytest, taskzoo as tz

def simulate_data(tasks, rows, inputs):
    x = np.random.default_rng(0).normal(size=(tasks * rows, inputs + 1))
    return tz.TaskData.from_arrays(x[:, 1:], x[:, 0], np.arange(len(x)) % tasks)

model = tz.Model(tz.priors.SharedMean())
pooled = tz.Model(tz.priors.Pooled())
fit = tz.fit(pooled, simulate_data(3700, 4, 1))
assert len(fit.predict()) == 14_800 and np.isfinite(fit.summary()["mean"]).all()
for request in [
    lambda: tz.fit(pooled, simulate_data(3800, 4, 1)),
    lambda: tz.fit(model, simulate_data(3, 10, 300)),
    lambda: tz.fit(model, simulate_data(3, 10, 150), tz.SVI(draws=30)),
    lambda: tz.fit(tz.Model(tz.priors.Clusters(500)), simulate_data(2000, 12, 10), tz.NUTS(draws=10)),
    lambda: fit.sample_predictions(),
    lambda: fit.to_arviz(),
    lambda: fit.sample_assignments(10**6),
    lambda: tz.simulate(model, tasks=10**6, rows=1000),
    lambda: tz.prior_predictive(model, fit.data, draws=10**5),
]:
    with pytest.raises(MemoryError, match=r"would take [0-9,.]+ GiB, above the limit of 0.33 GiB.*memory. [A-Z]"):
        request()
"""
    read_output(start_process(code))


@pytest.mark.slow
def test_processes_share_a_compile_cache_and_survive_its_damage_and_an_unwritable_home(tmp_path):
    cache_directory = tmp_path / "cache"
    with_cache = {"JAX_COMPILATION_CACHE_DIR": str(cache_directory), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    concurrent_processes = [start_process(FIT_SCRIPT, **with_cache) for _ in range(2)]
    outputs = [read_output(process).split() for process in concurrent_processes]
    outputs.append(read_output(start_process(FIT_SCRIPT, **with_cache)).split())
    entries = list(cache_directory.iterdir())
    assert int(outputs[-1][2]) == len(entries) > 0

    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-100] + bytes(50))
    (tmp_path / "file").touch()
    unwritable = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR"), str(tmp_path / "file/child"))
    processes = [start_process(FIT_SCRIPT, **with_cache), start_process(FIT_SCRIPT, **unwritable)]
    outputs += [read_output(process).split() for process in processes]
    assert {(ok, checksum) for ok, checksum, _ in outputs} == {("True", outputs[0][1])}


@pytest.mark.slow
def test_memory_is_flat_over_200_fits_and_along_a_million_steps():
    code = """
import resource, warnings, numpy as np, taskzoo as tz
from taskzoo.inference.runtime.parallel import map_in_threads
from taskzoo.inference.runtime.progress import Progress
warnings.simplefilter("ignore")
data = tz.datasets.load("sleepstudy")

def print_peak_memory():
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)

for seed in range(220):
    fit = tz.fit(tz.Model(tz.priors.SharedMean(sd_scale=1 + seed / 100)), data, tz.NUTS(2, 300, 100), seed=seed)
    fit.posterior
    if seed in (19, 219):
        print_peak_memory()
method = tz.NUTS(chains=2, max_depth=2, sweeps=1)
groups = method.build_chain_groups(fit._result.problem, np.random.default_rng(0), Progress())
for thin in (10, 10_000):
    map_in_threads(lambda group: group.sample(100, thin), groups)
    print_peak_memory()
"""
    after_20_fits, after_220_fits, after_short_run, after_long_run = map(
        float, read_output(start_process(code)).split()
    )
    assert after_220_fits - after_20_fits < 15
    assert after_long_run - after_short_run < 15


def get_dotted_name(node):
    if isinstance(node, ast.Attribute):
        return [*get_dotted_name(node.value), node.attr]
    return [getattr(node, "id", "")]


def list_external_names(source):
    """Return, as lists of components, the dotted names of other libraries that `source` imports or accesses."""
    nodes = list(ast.walk(ast.parse(source)))
    names = []
    bound_names = set()
    for node in (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)):
        for alias in node.names:
            name = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
            if name[0] != "taskzoo":
                names.append(name)
                bound_names.add(alias.asname or alias.name.split(".")[0])
    return names + [name for name in map(get_dotted_name, nodes) if name[0] in bound_names]


def test_no_private_name_of_another_library_is_used():
    paths = Path(tz.__file__).parent.rglob("*.py", recurse_symlinks=True)
    names = [name for path in paths for name in list_external_names(path.read_text())]
    assert ["jax", "lax", "map"] in names
    assert [name for name in names if any(part.startswith("_") and not part.endswith("__") for part in name)] == []
