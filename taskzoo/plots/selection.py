"""Selection of the names, draws and summaries of a fit that plots show."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from taskzoo.datasets import DataError
from taskzoo.datasets.errors import suggest_name
from taskzoo.inference.fits.base import Fit
from taskzoo.inference.posterior.summaries import summarize_columns


def resolve_name(name: str | None, names: Sequence[str], kind: str, default_index: int = 0) -> str:
    """Return `name`, which must be in `names`, or for None the one at `default_index`. Errors call it a `kind`."""
    if name is None:
        return names[min(default_index, len(names) - 1)]
    if name not in names:
        raise DataError(f"There is no {kind} {name!r}. {suggest_name(name, names)}")
    return name


def resolve_coefficient(fit: Fit, name: str | None) -> str:
    """Return the coefficient `name` of `fit`. The default is the first in the prior's `on`, or else the first slope."""
    names = fit.posterior["input"].to_numpy().tolist()
    on = getattr(fit.model.prior, "on", None) or ()
    clustered = (index for index, column in enumerate(names) if column in on or column.partition("[")[0] in on)
    return resolve_name(name, names, "per-task coefficient", next(clustered, 1))


def flatten_chains(values: xr.DataArray) -> np.ndarray:
    """Return `values` with the chain and draw dimensions merged into one."""
    return values.to_numpy().reshape(-1, *values.shape[2:])


def summarize_coefficient(fit: Fit, coefficient: str, prob: float = 0.9) -> pd.DataFrame:
    """Return the mean, sd and central `prob` interval of `coefficient` for each task of `fit`."""
    return summarize_columns(flatten_chains(fit.posterior["coef"].sel(input=coefficient)), prob, fit.data.tasks)


def get_task_clusters(fit: Fit) -> np.ndarray:
    """Return the cluster of each task of `fit`, which is 0 for all if the prior is not a mixture."""
    return fit.partition().to_numpy() if fit.has_clusters else np.zeros(fit.data.n_tasks, int)
