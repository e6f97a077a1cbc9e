"""The replacements for `tz.fit`, `tz.simulate` and `tz.compare` in a dry run. None of them compiles a program.

Compiling one model takes about ten seconds, and the scripts fit hundreds. A dry run instead validates each model on
its data, and takes the results from a small saved fit. That is a real `tz.Fit`, so a wrong method name, keyword or
posterior variable in a script raises an error as in a real run.
"""

import inspect
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd
import xarray as xr
from numpyro import handlers

import taskzoo as tz
from taskzoo.inference.api import prepare_data

_SAVED_DIRECTORY = Path(__file__).parents[1] / "tests/saved"


def _make_placeholder_fit(model, data, method=None, **_):
    model, _, data = prepare_data(model, data)
    # Both are mixtures. Only a NUTS fit has sampler statistics, and only an empirical Bayes fit has `estimate`.
    name = "clusters" if method is None or isinstance(method, tz.NUTS) else "clusters-on"
    return PlaceholderFit(_load_saved_fit(name), model, data)


@cache
def _load_saved_fit(name):
    return tz.load(_SAVED_DIRECTORY / f"format-1-{name}.nc")


def _make_placeholder_simulation(model, *, tasks, rows, inputs=1, shared=0, task_features=0, given=(), **_):
    """Return random data, with zeros for the sites. The generative program is traced abstractly for their shapes."""
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(tasks), rows)
    data = tz.TaskData.from_arrays(
        rng.normal(size=(len(task), inputs)),
        rng.integers(2, size=len(task)),
        task,
        shared=rng.normal(size=(len(task), shared)),
        task_features=rng.normal(size=(tasks, task_features))[task],
    )
    program = replace(model, likelihood=model.likelihood or tz.likelihoods.Gaussian()).program(data)

    def sample_sites():
        trace = handlers.trace(handlers.seed(program, 0)).get_trace()
        return {name: site["value"] for name, site in trace.items() if site["type"] != "plate"}

    sites = {name: np.zeros(value.shape, value.dtype) for name, value in jax.eval_shape(sample_sites).items()}
    if unknown_names := set(given) - sites.keys():
        raise ValueError(f"given= names {sorted(unknown_names)}, which are not sites of the model.")
    truth = {"coef": (("task", "input"), sites["coef"]), "cluster": ("task", sites["cluster"]), "mean": ("row", data.y)}
    return tz.Simulation(data, xr.Dataset(truth), sites)


def _make_placeholder_comparison(fits, *_, **__):
    return pd.DataFrame({"weight": 1 / len(fits)}, index=list(fits))


class PlaceholderFit:
    """A proxy for `saved_fit` whose results are tiled to the tasks, inputs and rows of `data`."""

    def __init__(self, saved_fit, model, data):
        self._saved_fit = saved_fit
        self.model = model
        self.data = data
        self.likelihood = model.resolved_likelihood

    def __getattr__(self, name):
        return getattr(self._saved_fit, name)

    def __repr__(self):
        return repr(self._saved_fit)

    @property
    def posterior(self):
        posterior = _tile_dimension(self._saved_fit.posterior, "task", self.data.tasks)
        return _tile_dimension(posterior, "input", self.data.inputs)

    def partition(self, **keywords):
        return _tile_rows(self._saved_fit.partition(**keywords), self.data.tasks)

    def predict(self, new=None, **keywords):
        return _tile_rows(self._saved_fit.predict(**keywords), self._get_row_labels(new))

    def sample_predictions(self, new=None, **keywords):
        return _tile_dimension(self._saved_fit.sample_predictions(**keywords), "row", self._get_row_labels(new))

    # The real versions of the next three methods compile programs.

    def adapt(self, new, **keywords):
        inspect.signature(self._saved_fit.adapt).bind(new, **keywords)
        return PlaceholderFit(self._saved_fit, self.model, self.data.encode(new, target=True))

    def loo(self, *arguments, **keywords):
        inspect.signature(self._saved_fit.loo).bind(*arguments, **keywords)

    def to_arviz(self, *arguments, **keywords):
        inspect.signature(self._saved_fit.to_arviz).bind(*arguments, **keywords)
        draws = self._saved_fit.posterior[["coef"]].isel(input=0, drop=True)
        return xr.DataTree.from_dict({"posterior": draws, "log_likelihood": draws})

    def _get_row_labels(self, new):
        return (self.data if new is None else self.data.encode(new)).row_labels


def _tile_rows(table, labels):
    return table.iloc[np.arange(len(labels)) % len(table)].set_axis(labels)


def _tile_dimension(array, dimension, labels):
    indices = np.arange(len(labels)) % array.sizes[dimension]
    return array.isel({dimension: indices}).assign_coords({dimension: np.asarray(labels)})


# `create_autospec` checks each call against the signature of the real function.
_REPLACEMENTS = {
    "fit": mock.create_autospec(tz.fit, side_effect=_make_placeholder_fit),
    "simulate": mock.create_autospec(tz.simulate, side_effect=_make_placeholder_simulation),
    "compare": mock.create_autospec(tz.compare, side_effect=_make_placeholder_comparison),
}


def disable_inference():
    """Return a context manager within which `taskzoo` has the replacements. It may be nested."""
    return mock.patch.multiple(tz, **_REPLACEMENTS)
