"""Predictions from a weighted mixture of fits."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from taskzoo.datasets import DataError
from taskzoo.datasets.errors import format_list
from taskzoo.inference.fits.base import Fit
from taskzoo.inference.fits.comparison import check_comparable, compare
from taskzoo.inference.posterior.summaries import get_interval_quantiles

_DRAW_COUNT = 4000
_ROWS_PER_BATCH = 2000


class Stack:
    """Predicts with a weighted mixture of fits to the same rows.

    Args:
        fits: the fits by name.
        weights: by the fits' names, such as the "weight" column of `tz.compare`. By default those of
            `tz.compare(fits)`, which suit further rows of known tasks.
    """

    def __init__(self, fits: Mapping[Any, Fit], weights: Mapping[Any, float] | pd.Series | None = None) -> None:
        check_comparable(fits)
        if not isinstance(weights, Mapping | pd.Series | None):
            raise TypeError('Give the weights by the fits\' names: a dict, or tz.compare(fits)["weight"].')
        values = compare(fits)["weight"] if weights is None else pd.Series(weights, dtype=float)
        is_valid = np.isfinite(values).all() and values.min() > -1e-9 and values.sum() > 0
        if set(values.index) != set(fits) or not is_valid:
            raise DataError(f"weights must give each of {format_list(fits)} a number of 0 or more, not all zero.")
        values = values.clip(lower=0)
        self.fits = dict(fits)
        self.weights = (values / values.sum()).rename("weight")

    def sample_predictions(
        self, new: Any = None, *, of: str = "target", new_tasks: bool = False, draws: int = _DRAW_COUNT, seed: int = 0
    ) -> xr.DataArray:
        """Return `draws` joint draws with dimensions (sample, row), from each fit in proportion to its weight.

        `new`, `of`, `new_tasks` and `seed` are as in `Fit.sample_predictions`.
        """
        return self._sample_mixture(dict.fromkeys(self.fits, new), draws, seed, of=of, new_tasks=new_tasks)

    def predict(
        self, new: Any = None, *, of: str = "target", prob: float = 0.9, new_tasks: bool = False
    ) -> pd.DataFrame:
        """Return the table of `Fit.predict` for `new`, `of`, `prob` and `new_tasks`.

        The mean and sd are exact for the mixture, and the interval is estimated from its draws.
        """
        weights = self.weights[self.weights > 0]
        quantiles = get_interval_quantiles(prob)
        tables = [self.fits[name].predict(new, of=of, new_tasks=new_tasks) for name in weights.index]
        means = np.column_stack([table["mean"] for table in tables])
        sds = np.column_stack([table["sd"] for table in tables])
        mean = means @ weights.to_numpy()
        sd = np.sqrt((sds**2 + (means - mean[:, None]) ** 2) @ weights.to_numpy())
        bounds = np.empty((2, len(mean)))
        encoded = {name: fit.data if new is None else fit.data.encode(new) for name, fit in self.fits.items()}
        for start in range(0, len(mean), _ROWS_PER_BATCH):
            rows = np.arange(start, min(start + _ROWS_PER_BATCH, len(mean)))
            batch = {name: data.take(rows) for name, data in encoded.items()}
            draws = self._sample_mixture(batch, _DRAW_COUNT, 0, of=of, new_tasks=new_tasks).to_numpy()
            bounds[:, rows] = np.quantile(draws, quantiles, axis=0, method="inverted_cdf")
        return pd.DataFrame({"mean": mean, "sd": sd, "lower": bounds[0], "upper": bounds[1]}, tables[0].index)

    def __repr__(self) -> str:
        return "Stack: " + ", ".join(f"{weight:.0%} {name}" for name, weight in self.weights.items())

    def _sample_mixture(self, rows_by_fit: dict[Any, Any], draws: int, seed: int, **keywords: Any) -> xr.DataArray:
        rng = np.random.default_rng(seed)
        components = []
        counts = np.diff(np.round(self.weights.cumsum() * draws).astype(int), prepend=0)
        for name, count in zip(self.weights.index, counts, strict=True):
            if count:
                fit = self.fits[name]
                # Thinning rounds down to a multiple of the number of chains.
                max_draws = count + fit._result.chains
                fit_seed = int(rng.integers(2**32))
                predictions = fit.sample_predictions(rows_by_fit[name], draws=max_draws, seed=fit_seed, **keywords)
                values = predictions.to_numpy().reshape(-1, predictions.shape[-1])
                components.append(values[rng.choice(len(values), count, replace=count > len(values))])
        coords = {"sample": np.arange(draws), "row": predictions["row"].to_numpy()}
        return xr.DataArray(rng.permutation(np.vstack(components)), coords, tuple(coords), name=predictions.name)
