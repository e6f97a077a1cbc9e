"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry, 2024).

The results equal ArviZ's, but are vectorized over sets of weights. ArviZ smooths one set at a time, which for the
rows of a large data set takes longer than the fit.
"""

import numpy as np
from jaxtyping import Float
from scipy.special import boxcox, softmax

#: Importance weights with a larger Pareto k are unreliable.
MAX_PARETO_K = 0.7
_MIN_TAIL_LENGTH = 5
#: A set in which one draw has more than this normalized weight is unreliable, whatever its fitted Pareto k.
_MAX_SINGLE_WEIGHT = 0.9
_FACTORS_PER_LOG = 8


def make_tie_breakers(count: int) -> np.ndarray:
    """Return `count` distinct, negligible offsets for log weights. The Pareto fit is undefined for tied weights."""
    return np.linspace(0, 1e-9, count)


def smooth_weights(
    log_ratios: Float[np.ndarray, "set draw"],
) -> tuple[Float[np.ndarray, "set draw"], Float[np.ndarray, " set"]]:
    """Return the normalized smoothed log weights and the Pareto k of each row of `log_ratios`.

    A row with a non-finite value gets uniform weights and an infinite k.
    """
    draw_count = log_ratios.shape[1]
    tail_length = int(3 * draw_count**0.5 if draw_count > 225 else draw_count / 5)
    if tail_length < _MIN_TAIL_LENGTH:
        raise ValueError(f"Importance sampling needs at least 25 draws, not {draw_count}.")
    is_finite = np.isfinite(log_ratios).all(1)
    log_weights = np.where(is_finite[:, None], log_ratios, 0.0) - make_tie_breakers(draw_count)
    log_weights -= log_weights.max(1, keepdims=True)
    weights = np.exp(log_weights)
    is_degenerate = weights.sum(1) < 1 / _MAX_SINGLE_WEIGHT
    is_flat = weights.min(1) > np.exp(-1)

    set_index = np.arange(len(weights))[:, None]
    largest = np.argpartition(log_weights, -tail_length - 1)[:, -tail_length - 1 :]
    largest = largest[set_index, log_weights[set_index, largest].argsort()]
    cutoff = weights[set_index, largest[:, :1]]
    tail = (set_index, largest[:, 1:])
    inverse_survival = tail_length / (tail_length - 0.5 - np.arange(tail_length))
    with np.errstate(all="ignore"):
        pareto_k, scale = _fit_generalized_pareto(weights[tail] - cutoff)
        quantiles = cutoff + scale[:, None] * boxcox(inverse_survival, pareto_k[:, None])
        truncated = np.minimum(quantiles, 1.0)
        log_smoothed = np.log(truncated)
    log_weights[tail] = np.where(np.isfinite(quantiles), log_smoothed, log_weights[tail])
    weights[tail] = np.exp(log_weights[tail])
    # The fitted k is NaN for a flat tail, and NaN or meaningless for one so steep that it underflows.
    fallback_k = np.where(is_flat, 0.0, np.inf)
    pareto_k = np.where(np.isnan(pareto_k), fallback_k, pareto_k)
    pareto_k[~is_finite | (is_degenerate & (pareto_k <= MAX_PARETO_K))] = np.inf
    return log_weights - np.log(weights.sum(1, keepdims=True)), pareto_k


def estimate_pareto_k(log_ratios: Float[np.ndarray, " draw"]) -> float:
    """Return the Pareto k of the importance weights exp(`log_ratios`)."""
    _, pareto_k = smooth_weights(log_ratios[None])
    return float(pareto_k[0])


def _sum_logs(factors: Float[np.ndarray, "factor set"]) -> Float[np.ndarray, " set"]:
    """Return `log(factors).sum(0)`.

    Logarithms dominate the cost, so each is applied to a product of `_FACTORS_PER_LOG` factors. Such a product
    overflows only in a tail that is unreliable anyway.
    """
    grouped_count = len(factors) // _FACTORS_PER_LOG * _FACTORS_PER_LOG
    products = factors[:grouped_count].reshape(_FACTORS_PER_LOG, -1, factors.shape[1]).prod(0)
    remainder = factors[grouped_count:].prod(0)
    return np.log(products).sum(0) + np.log(remainder)


def _fit_generalized_pareto(exceedances: Float[np.ndarray, "set sorted"]) -> tuple[np.ndarray, np.ndarray]:
    """Return the shape k and the scale, by Zhang and Stephens (2009), with k shrunk toward 1/2."""
    tail_length = exceedances.shape[1]
    grid_size = 30 + int(tail_length**0.5)
    first_quartile = exceedances[:, int(tail_length / 4 - 0.5), None]
    # The rate is k / scale. Given the rate, the maximum likelihood estimate of k has a closed form.
    midpoints = np.arange(grid_size) + 0.5
    unit_grid = np.sqrt(grid_size / midpoints) - 1
    grid_rates = unit_grid / (3 * first_quartile) - 1 / exceedances[:, -1:]
    transposed = np.ascontiguousarray(exceedances.T)
    grid_shapes = np.stack([_sum_logs(1 + rate * transposed) / tail_length for rate in grid_rates.T], 1)
    log_inverse_scales = np.log(grid_rates / grid_shapes)
    profile_log_likelihood = tail_length * (log_inverse_scales - grid_shapes)
    rate = (softmax(profile_log_likelihood, 1) * grid_rates).sum(1)
    log_terms = np.log1p(rate[:, None] * exceedances)
    shape = log_terms.mean(1)
    has_spread = first_quartile[:, 0] > exceedances[:, 0]
    shape = np.where(has_spread, shape, np.nan)
    return (tail_length * shape + 5) / (tail_length + 10), shape / rate
