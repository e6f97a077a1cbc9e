"""Summary statistics of draws, as data frames."""

import itertools
from collections.abc import Iterable

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float

from taskzoo.datasets.errors import suggest_name
from taskzoo.inference.diagnostics.convergence import compute_r_hat_and_ess, find_varying


def get_interval_quantiles(prob: float) -> list[float]:
    """Return the quantile levels that bound the central interval of probability `prob`."""
    if not 0 < prob < 1:
        raise ValueError(f"prob must lie between 0 and 1, such as 0.9, not {prob!r}.")
    return [(1 - prob) / 2, (1 + prob) / 2]


def summarize_columns(draws: Float[np.ndarray, "draw quantity"], prob: float, index: pd.Index) -> pd.DataFrame:
    """Return the mean, sd and central `prob` interval of each column of `draws`, in rows labeled by `index`."""
    lower, upper = np.quantile(draws, get_interval_quantiles(prob), axis=0)
    return pd.DataFrame({"mean": draws.mean(0), "sd": draws.std(0), "lower": lower, "upper": upper}, index)


def flatten_variables(
    posterior: xr.Dataset, variables: Iterable[str]
) -> tuple[Float[np.ndarray, "chain draw quantity"], pd.Index]:
    """Return the draws of every element of `variables` in `posterior`, and the elements' names in ArviZ's format."""
    columns = []
    names = []
    for name in variables:
        if name not in posterior:
            raise KeyError(f"The posterior has no {name!r}. {suggest_name(name, map(str, posterior.data_vars))}")
        values = posterior[name]
        columns.append(values.to_numpy().reshape(*values.shape[:2], -1))
        labels = itertools.product(*(values[dim].to_index().astype(str) for dim in values.dims[2:]))
        names += [f"{name}[{', '.join(label)}]" if label else name for label in labels]
    return np.concatenate(columns, -1, dtype=float), pd.Index(names)


def summarize_posterior(posterior: xr.Dataset, variables: Iterable[str], prob: float, is_mcmc: bool) -> pd.DataFrame:
    """Return the mean, sd and central `prob` interval of every element of `variables` in `posterior`.

    If `is_mcmc` is true, the draws are Markov chains and the table also has ESS and R-hat, or NaN for constants.
    """
    values, names = flatten_variables(posterior, variables)
    draws = values.reshape(-1, len(names))
    table = summarize_columns(draws, prob, names)
    if not is_mcmc:
        return table
    table = table.assign(ess=np.nan, r_hat=np.nan)
    is_varying = find_varying(draws)
    if is_varying.any():
        table.loc[is_varying, "r_hat"], table.loc[is_varying, "ess"] = compute_r_hat_and_ess(values[..., is_varying])
    return table


def summarize_ranks(draws: Float[np.ndarray, "draw task"], prob: float, tasks: pd.Index) -> pd.DataFrame:
    """Return the mean rank of each of `tasks` in `draws`, with its central `prob` interval.

    Rank 1 is the largest value. Tied tasks get the average of their ranks.
    """
    ranks = pd.DataFrame(draws).rank(axis=1, ascending=False).to_numpy()
    lower, upper = np.quantile(ranks, get_interval_quantiles(prob), axis=0, method="inverted_cdf")
    columns = {"rank": ranks.mean(0), "lower": lower, "upper": upper, "coef": draws.mean(0)}
    return pd.DataFrame(columns, tasks).sort_values("rank", kind="stable")
