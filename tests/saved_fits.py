"""The models behind the files in tests/saved, and the answers that are recorded beside each file.

`python tests/saved_fits.py [NAME ...]` writes the missing files in the current format. It never overwrites one.
"""

import json
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import taskzoo as tz
from taskzoo import likelihoods, priors

SAVED_DIRECTORY = Path(__file__).parent / "saved"
TASK_COUNT = 8
ROWS_PER_TASK = 6


class HeavyTailed(priors.Prior):
    """A custom prior with a scalar latent, vector latents and a Gamma latent in the task plate."""

    freedom: float = 4.0

    def __call__(self, tasks):
        ones = jnp.ones(tasks.n_inputs)
        mean = numpyro.sample("mean", dist.Normal(0, 2.5 * ones).to_event(1))
        sd = numpyro.sample("spread", dist.HalfNormal(1.0))
        with numpyro.plate(priors.TASK_PLATE, tasks.n_tasks):
            precision = numpyro.sample("precision", dist.Gamma(self.freedom / 2, self.freedom / 2))
        return priors.Law(mean, jnp.diag(sd * ones), source_scale=precision[:, None] ** -0.5 * ones)


class SubclassedClusters(priors.Clusters):
    """A custom prior with a mixture and latents in the cluster plate."""


class Case(NamedTuple):
    model: tz.Model
    method: Any
    #: "rows", "no_rows" for `save(rows=False)`, "sums" for `TaskSums`, or "adapted" for the result of `adapt`.
    content: str = "rows"


NUTS = tz.NUTS(chains=2, draws=20, warmup=60, max_thin=1)
SVI = tz.SVI(starts=1, draws=40)
EMPIRICAL_BAYES = tz.EmpiricalBayes(starts=1, draws=40)
MAXIMUM_LIKELIHOOD = tz.EmpiricalBayes(hyperprior=False, starts=1, draws=40)
EDGES = [(task, task + 1, 1.0 + task % 2) for task in range(TASK_COUNT)]
NOISE_BY_TASK = {task: 0.4 + 0.05 * task for task in range(TASK_COUNT + 1)}
TIME_BY_TASK = {task: pd.Timestamp("2024-01-01") + pd.Timedelta(days=task**2) for task in range(TASK_COUNT + 1)}

CASES = {
    "independent": Case(tz.Model(priors.Independent(2.0), likelihoods.Binomial("trials")), NUTS),
    "pooled": Case(tz.Model(priors.Pooled([2.0, 1.0, 1.5]), likelihoods.Poisson("hours")), SVI),
    "shared-mean": Case(tz.Model(priors.SharedMean()), MAXIMUM_LIKELIHOOD),
    "task-features": Case(tz.Model(priors.TaskFeatures(covariance="diagonal"), likelihoods.Bernoulli()), NUTS),
    "clusters": Case(tz.Model(priors.Clusters(2, separation=1.5), likelihoods.Gaussian("sd")), NUTS),
    "clusters-on": Case(tz.Model(priors.Clusters(2, on="x", shift=True), likelihoods.Gaussian(0.5)), EMPIRICAL_BAYES),
    "gated-tied": Case(tz.Model(priors.Gated(2, tied=True), likelihoods.Gaussian(NOISE_BY_TASK)), NUTS),
    "process-on": Case(tz.Model(priors.DirichletProcess(1.0, priors.Normal(0.5, 2.0), on="x")), NUTS),
    "process-rank": Case(tz.Model(priors.DirichletProcess(rank=1, scatter=True, truncation=4)), EMPIRICAL_BAYES),
    "subspace": Case(tz.Model(priors.Subspace(2), standardize=False), NUTS),
    "sparse-sources": Case(tz.Model(priors.SparseSources(1)), NUTS),
    "sparse-loadings": Case(tz.Model(priors.SparseLoadings(2)), EMPIRICAL_BAYES),
    "autoregression": Case(tz.Model(priors.Evolving(TIME_BY_TASK, stationary=True, rank=2, scatter=False)), NUTS),
    "graph": Case(tz.Model(priors.Graph(EDGES, scatter=True)), EMPIRICAL_BAYES),
    "graph-strength": Case(tz.Model(priors.Graph(EDGES, 2.0)), NUTS),
    "tanh": Case(tz.Model(priors.SharedMean(), likelihoods.Gaussian("per_task"), tz.HiddenLayer(2)), NUTS),
    "linear": Case(tz.Model(priors.SharedMean(), hidden=tz.HiddenLayer(1, "linear")), EMPIRICAL_BAYES),
    "custom": Case(tz.Model(HeavyTailed()), NUTS),
    "custom-mixture": Case(tz.Model(SubclassedClusters(2, separation=1.5), likelihoods.Gaussian("sd")), NUTS),
    "adapted": Case(tz.Model(priors.DirichletProcess(scatter=True)), NUTS, "adapted"),
    "sums": Case(tz.Model(priors.SharedMean()), EMPIRICAL_BAYES, "sums"),
    "no-rows": Case(tz.Model(priors.SharedMean()), NUTS, "no_rows"),
}
CUSTOM_PRIORS = {name: CASES[name].model.prior for name in ("custom", "custom-mixture")}


def simulate_frame(likelihood):
    """Return rows for `TASK_COUNT` fitted tasks and one new task, with a target that suits `likelihood`."""
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(TASK_COUNT + 1), ROWS_PER_TASK)
    x, w, z = rng.normal([1.0, -2.0, 0.0], [1.0, 2.0, 1.0], (len(task), 3)).T
    feature = rng.normal(3.0, 2.0, TASK_COUNT + 1)[task]
    eta = 0.3 * rng.normal(size=TASK_COUNT + 1)[task] + np.where(task % 2, 1.0, -0.5) * x + 0.2 * w + 0.3 * z
    frame = pd.DataFrame({"task": task, "x": x, "w": w, "z": z, "feature": feature})
    frame["trials"] = rng.integers(2, 9, len(task))
    frame["hours"] = rng.uniform(1.0, 3.0, len(task))
    frame["sd"] = rng.uniform(0.4, 0.7, len(task))
    match likelihood:
        case likelihoods.Bernoulli():
            return frame.assign(y=np.where(rng.logistic(size=len(task)) < eta, "yes", "no"))
        case likelihoods.Binomial():
            return frame.assign(y=rng.binomial(frame["trials"], 1 / (1 + np.exp(-eta))))
        case likelihoods.Poisson():
            return frame.assign(y=rng.poisson(frame["hours"] * np.exp(eta)))
    return frame.assign(y=eta + 0.5 * rng.normal(size=len(task)))


def fit_case(case):
    """Return the fit that `case` describes, and the rows of a task that it has not seen."""
    frame = simulate_frame(case.model.likelihood)
    training_rows = frame[frame["task"] < TASK_COUNT]
    new_rows = frame[frame["task"] == TASK_COUNT]
    roles = {"task": "task", "target": "y", "inputs": ["x", "w"], "shared": "z", "task_features": "feature"}
    data = tz.TaskData.from_frame(training_rows, **roles)
    if case.content == "sums":
        with tempfile.TemporaryDirectory() as directory:
            training_rows.to_parquet(Path(directory, "rows.parquet"))
            data = tz.TaskSums.from_parquet(Path(directory, "rows.parquet"), **roles)
    fit = tz.fit(case.model, data, case.method)
    if case.content == "adapted":
        return fit.adapt(new_rows), new_rows.assign(task=TASK_COUNT + 1)
    return fit, new_rows


def compute_stored_answers(fit, new_rows):
    """Return, by name, the results that need no compiled program."""
    answers = {f"posterior.{name}": draws.mean(["chain", "draw"]) for name, draws in fit.posterior.items()}
    answers["ok"] = fit.diagnose().ok
    answers["figures"] = list(fit.diagnose().figures.values())
    answers["predict_known_task"] = fit.predict(new_rows.assign(task=fit.data.tasks[0]), of="mean")
    if isinstance(fit.method, tz.EmpiricalBayes):
        answers |= {f"estimate.{name}": values for name, values in fit.estimate.items()}
    if fit.data.n_rows:
        answers["predict"] = fit.predict()
    return answers


def compute_integrated_answers(fit, new_rows):
    """Return, by name, the results that integrate over the distribution of a task's coefficients."""
    answers = {"adapt": fit.adapt(new_rows).summary()}
    answers["predict_new_task"] = fit.predict(new_rows, new_tasks=True)
    if fit.data.n_rows and not hasattr(fit, "parent"):
        answers |= {f"loo.{unit}": fit.loo(unit).elpd_i for unit in ("row", "task")}
        answers |= {f"log_prior.{name}": values for name, values in fit.to_arviz()["log_prior"].items()}
    return answers


def write_case(name):
    """Write the fit and the answers of `CASES[name]`, unless the current format has them already."""
    fit, new_rows = fit_case(CASES[name])
    with tempfile.TemporaryDirectory() as directory:
        temporary_path = Path(directory, "fit.nc")
        fit.save(temporary_path, rows=CASES[name].content != "no_rows")
        with h5py.File(temporary_path) as file:
            version = np.asarray(file.attrs["taskzoo_format_version"]).item()
        path = SAVED_DIRECTORY / f"format-{version}-{name}.nc"
        if path.exists():
            return
        path.write_bytes(temporary_path.read_bytes())
    loaded = tz.load(path, prior=CUSTOM_PRIORS.get(name))
    answers = compute_stored_answers(loaded, new_rows) | compute_integrated_answers(loaded, new_rows)
    document = {key: np.asarray(values, float).tolist() for key, values in answers.items()}
    path.with_suffix(".json").write_text(json.dumps(document | {"new": new_rows.to_dict("list")}))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for case_name in sys.argv[1:] or CASES:
        write_case(case_name)
