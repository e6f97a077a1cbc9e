"""Leave-one-out cross-validation by Pareto-smoothed importance sampling (PSIS-LOO)."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float

from taskzoo.datasets.messages import METHOD_NUTS, mention_parameter
from taskzoo.inference.diagnostics.psis import MAX_PARETO_K, estimate_pareto_k, smooth_weights
from taskzoo.inference.runtime.parallel import map_in_threads

#: A tile of this many log likelihoods fits in the CPU cache.
_ELEMENTS_PER_TILE = 2**18


def _logsumexp_draws(log_values: Float[np.ndarray, "unit draw"]) -> Float[np.ndarray, " unit"]:
    """Return `logsumexp(log_values, 1)`. SciPy's makes several more passes, for cases that do not arise here."""
    maximum = np.nan_to_num(log_values.max(1))
    scaled = np.exp(log_values - maximum[:, None])
    with np.errstate(divide="ignore"):
        return maximum + np.log(scaled.sum(1))


def compute_psis_loo(
    blocks: Iterator[np.ndarray],
    log_ratio: np.ndarray | None,
    draw_indices: np.ndarray,
    unit: str,
    labels: np.ndarray,
    unit_mask: Any,
) -> tuple[Any, list[str]]:
    """Return ArviZ's `ELPDData`, and the warnings about its reliability.

    Args:
        blocks: the pointwise log likelihood, as (draw, unit) arrays for consecutive units.
        log_ratio: for an approximate posterior, the log importance ratio of every draw. It reweights the draws
            unless its Pareto k is too large, in which case a few draws would determine the whole score.
        draw_indices: the draws that `blocks` holds.
        unit: "row" or "task".
        labels: the label of each unit.
        unit_mask: a mask or slice that selects the units to score.
    """
    from arviz_stats.utils import ELPDDataLOO

    draw_count = len(draw_indices)
    is_corrected = False
    log_correction = np.zeros(draw_count)
    log_posterior_weights = -np.log(draw_count)
    if log_ratio is not None:
        subset_weights, subset_k = smooth_weights(log_ratio[None, draw_indices])
        # All draws are checked too, since a subset could pass by missing the largest weights.
        if max(estimate_pareto_k(log_ratio), subset_k[0]) <= MAX_PARETO_K:
            is_corrected = True
            log_correction = log_ratio[draw_indices]
            log_posterior_weights = subset_weights[0]

    def score_tile(tile: Float[np.ndarray, "draw unit"]) -> Float[np.ndarray, "unit 3"]:
        log_likelihood = np.ascontiguousarray(tile.T)
        log_loo_weights, pareto_k = smooth_weights(log_correction - log_likelihood)
        elpd = _logsumexp_draws(log_likelihood + log_loo_weights)
        in_sample_lpd = _logsumexp_draws(log_likelihood + log_posterior_weights)
        return np.column_stack([elpd, in_sample_lpd, pareto_k])

    tile_scores = []
    for block in blocks:
        tile_count = -(-block.size // _ELEMENTS_PER_TILE)
        tile_scores += map_in_threads(score_tile, np.array_split(block, tile_count, 1))
    elpd, in_sample_lpd, pareto_k = np.vstack(tile_scores)[unit_mask].T
    good_k = min(1 - 1 / np.log10(draw_count), MAX_PARETO_K)
    messages: list[str] = []
    if unreliable_count := int((pareto_k > good_k).sum()):
        messages.append(
            f"The scores of {unreliable_count} of {len(elpd)} {unit}s are unreliable (Pareto k above {good_k:.2f}): "
            "leaving one out changes the posterior too much. Use "
            + mention_parameter("folds", "fit.kfold, or folds= in tz.compare")
            + "."
        )
    if log_ratio is not None and not is_corrected:
        messages.append(
            "The approximate posterior is too far from the exact one to be corrected, so these scores "
            "are inaccurate. Fit with " + METHOD_NUTS + " to compare close models."
        )
    coords = {unit: labels[unit_mask]}
    scores = ELPDDataLOO(
        elpd=elpd.sum(),
        se=np.sqrt(len(elpd) * elpd.var()),
        p=(in_sample_lpd - elpd).sum(),
        n_samples=draw_count,
        n_data_points=len(elpd),
        scale="log",
        warning=bool(messages),
        good_k=good_k,
        elpd_i=xr.DataArray(elpd, coords, unit),
        pareto_k=xr.DataArray(pareto_k, coords, unit),
        approx_posterior=is_corrected,
    )
    return scores, messages
