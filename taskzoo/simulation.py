"""Data simulated from a model's generative program, with the true parameter values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from numpyro import handlers
from numpyro.infer import Predictive

from taskzoo.datasets import DataError, TaskData
from taskzoo.datasets.errors import suggest_name
from taskzoo.datasets.limits import require_memory
from taskzoo.inference.runtime.compilation import tracing_context
from taskzoo.models.likelihoods import Binomial, Gaussian, Poisson
from taskzoo.models.model import Model


class Simulation(NamedTuple):
    data: TaskData
    #: "coef", "cluster", "shared" and each row's "mean", in raw units. With a hidden layer, "coef" refers to the
    #: hidden units as sampled, whereas a fit rotates and shifts them to its own convention.
    truth: xr.Dataset
    #: The value of every NumPyro site of the program by name, on the standardized scale.
    sites: dict[str, np.ndarray]


def simulate(
    model: Model,
    like: TaskData | None = None,
    *,
    tasks: int = 30,
    rows: int | Sequence[int] = 20,
    inputs: int = 1,
    shared: int = 0,
    task_features: int = 0,
    given: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Simulation:
    """Return a population, its tasks and their targets, sampled from the prior of `model`.

    Args:
        like: the data whose rows and scaling to use. Without it, inputs and task features are standard
            normal and unscaled, rows have 10 trials or unit exposure, and the likelihood defaults to Gaussian.
        tasks, inputs, shared, task_features: the number of each, if `like` is None.
        rows: the number of rows per task if `like` is None, as one number or one per task.
        given: fixed values for sites of the program, such as {"noise": 0.5}.
        seed: the same seed gives the same simulation.
    """
    if like is None:
        model = replace(model, likelihood=model.likelihood or Gaussian())
        row_count = int(np.sum(rows)) * (1 if np.ndim(rows) else tasks)
        require_memory(row_count * (2 + inputs + shared + task_features), "The table", "Simulate fewer tasks or rows.")
        like = _sample_design(
            model,
            row_counts=np.broadcast_to(rows, tasks),
            input_count=inputs,
            shared_count=shared,
            feature_count=task_features,
            seed=seed,
        )
        if model.standardize is True:
            model = replace(model, standardize=False)
    if like.n_rows == 0:
        raise DataError("There are no rows to simulate targets for.")
    model = model.resolve(like)
    with tracing_context():
        fixed_values = {name: jnp.asarray(value) for name, value in (given or {}).items()}
        program = handlers.substitute(handlers.seed(model.program(like), seed), fixed_values)
        trace = handlers.trace(program).get_trace()
    sites = {name: np.asarray(site["value"]) for name, site in trace.items() if site["type"] != "plate"}
    for name in fixed_values.keys() - sites.keys():
        raise ValueError(f"given= names {name!r}, which is not a site of this model. {suggest_name(name, sites)}")

    truth, y = _unstandardize_sites(model, like, sites, sample_dims=())
    return Simulation(data=like.with_target(y), truth=truth, sites=sites)


def prior_predictive(model: Model, data: TaskData, *, draws: int = 200, seed: int = 0) -> xr.DataTree:
    """Return ArviZ's "prior", "prior_predictive" and "observed_data" groups for `model` at the rows of `data`.

    Args:
        draws: the number of draws from the prior.
        seed: the same seed gives the same draws.
    """
    model = model.resolve(data)
    if data.n_rows == 0:
        raise DataError("There are no rows to simulate targets for.")
    require_memory(draws * data.n_rows * len(data.inputs), "Draws by rows", "Pass a smaller draws=.")
    with tracing_context():
        samples = jax.jit(Predictive(model.program(data), num_samples=draws))(jax.random.key(seed))
    sites = {name: np.asarray(values)[None] for name, values in samples.items()}
    sample_coords = {"chain": [0], "draw": np.arange(draws)}
    row_coords = {"row": data.row_labels.to_numpy()}
    truth, y = _unstandardize_sites(model, data, sites, sample_dims=tuple(sample_coords))
    observed_y = model.resolved_likelihood.read_target(data)
    groups = {
        "prior": truth.assign_coords(sample_coords | row_coords),
        "prior_predictive": xr.Dataset({data.variable: ((*sample_coords, "row"), y)}, sample_coords | row_coords),
        "observed_data": xr.Dataset({data.variable: ("row", observed_y)}, row_coords),
    }
    return xr.DataTree.from_dict(groups)


def _unstandardize_sites(
    model: Model, data: TaskData, sites: dict[str, np.ndarray], sample_dims: tuple[str, ...]
) -> tuple[xr.Dataset, np.ndarray]:
    """Return the true values and the targets in raw units, for `sites` whose leading axes are `sample_dims`."""
    likelihood = model.resolved_likelihood
    scaling = model.scaling
    standardized = model.standardized(data)
    standardized_mean, _ = likelihood.compute_moments(sites["eta"], standardized.row_parameter, np.ones(1))
    mean = likelihood.unstandardize_target(standardized_mean, scaling.center, scaling.scale)
    intercept_offset, shared = scaling.unstandardize_shared(sites.get("shared", mean[..., :0]))
    coef = sites["coef"] @ scaling.inputs.build_raw_matrix().T if model.hidden is None else sites["coef"]
    coef = scaling.scale * coef
    coef[..., 0] += intercept_offset
    truth = xr.Dataset(
        {
            "coef": ((*sample_dims, "task", "input"), coef),
            "cluster": ((*sample_dims, "task"), sites["cluster"]),
            "shared": ((*sample_dims, "shared_input"), shared),
            "mean": ((*sample_dims, "row"), mean),
        },
        coords={
            "task": data.tasks.to_numpy(),
            "input": list(standardized.tasks.inputs),
            "shared_input": list(data.shared),
        },
    )
    return truth, likelihood.unstandardize_target(sites["y"].astype(float), scaling.center, scaling.scale)


def _sample_design(
    model: Model, *, row_counts: np.ndarray, input_count: int, shared_count: int, feature_count: int, seed: int
) -> TaskData:
    """Return data with standard normal inputs and task features, zero targets, and the columns that `model` needs."""
    rng = np.random.default_rng(seed)
    task_count = len(row_counts)
    task_index = np.repeat(np.arange(task_count), row_counts)
    row_count = len(task_index)
    likelihood = model.likelihood
    columns = {}
    if isinstance(likelihood, Binomial):
        columns[likelihood.trials] = np.full(row_count, 10)
    if isinstance(likelihood, Poisson) and likelihood.exposure is not None:
        columns[likelihood.exposure] = np.ones(row_count, int)
    return TaskData.from_arrays(
        rng.standard_normal((row_count, input_count)),
        np.zeros(row_count),
        task_index,
        shared=rng.standard_normal((row_count, shared_count)),
        task_features=rng.standard_normal((task_count, feature_count))[task_index],
        columns=columns,
    )
