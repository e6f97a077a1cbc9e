"""Residual checks of the likelihood, for misspecification that distorts intervals or creates spurious clusters.

Given a posterior draw, the Pearson residuals of a correct model have mean zero and variance one, and for Gaussian
targets they are independent standard normals. Each statistic is a median over draws. A misfit is reported when it is
both statistically significant and large enough to matter.
"""

import numpy as np
from jaxtyping import Float

from taskzoo.datasets import TaskData
from taskzoo.datasets.messages import mention_parameter
from taskzoo.inference.draws import get_thinning_indices
from taskzoo.inference.findings import Finding
from taskzoo.inference.posterior.prediction import Predictor

_DRAW_COUNT = 20
#: Residuals of fewer rows are not checked.
_MIN_ROW_COUNT = 20
#: Larger data sets are subsampled by task to about this many rows, and never more than twice as many.
_SUBSAMPLE_ROW_COUNT = 500_000
#: A statistic is significant if it exceeds its expected value by this many standard errors.
_SIGNIFICANT_Z_SCORE = 4.0
#: Noise below this multiple of the smallest representable noise is a "perfect fit".
_PERFECT_FIT_NOISE_RATIO = 3
#: An "outlier" must exceed both this absolute residual and this fraction of the sum of squares.
_MIN_OUTLIER_Z_SCORE = 6.0
_MIN_OUTLIER_FRACTION = 0.2
#: The minimum ratio of observed to expected variance that is reported as "overdispersion".
_MIN_DISPERSION = 1.3
_GAUSSIAN_KURTOSIS = 3
#: The minimum excess kurtosis that is reported as "heavy tails".
_MIN_EXCESS_KURTOSIS = 1.0
#: The kurtosis is computed within tasks if the median task has at least this many rows.
_MIN_ROWS_FOR_TASK_KURTOSIS = 5
#: The minimum coefficient of variation of the tasks' noise that is reported as "unequal noise".
_MIN_NOISE_VARIATION = 0.1

NO_RESIDUALS = Finding(
    "note",
    "no residuals",
    "Sums cannot show outliers, heavy tails or unequal noise.",
    "To check for them, fit a sample of the tasks as TaskData.",
)

_PERFECT_FIT = Finding(
    "misfit",
    "perfect fit",
    "The model fits the target so closely that the noise is below rounding error. Estimates are valid, but "
    "intervals are too wide and the reported noise is only approximately zero.",
    "Check that no input is computed from the target. Under standardize=False, center the target.",
)

SquaredResiduals = Float[np.ndarray, "row draw"]


def check_residuals(predictor: Predictor, data: TaskData, min_noise_variance: float) -> list[Finding]:
    """Return the misfits of `predictor` to the fitted `data`.

    `min_noise_variance` is the smallest standardized noise variance that the likelihood resolves.
    """
    likelihood = predictor.model.resolved_likelihood
    predictor = predictor.take(get_thinning_indices(len(predictor.coef), _DRAW_COUNT))
    if likelihood.learns_noise and np.median(predictor.noise) < _PERFECT_FIT_NOISE_RATIO * min_noise_variance**0.5:
        return [_PERFECT_FIT]
    if data.n_rows < _MIN_ROW_COUNT:
        return []
    row_indices = _subsample_rows(data.task_index)
    standardized = predictor.model.standardized(data.take(row_indices))
    squares = np.empty((len(standardized.y), len(predictor.coef)))
    for batch in predictor.iterate_batches(standardized, standardized.task_index):
        mean, variance = likelihood.compute_moments(*batch.likelihood_arguments)
        residuals = standardized.y[batch.rows, None] - mean
        squares[batch.rows] = residuals**2 / np.maximum(variance, 1e-300)
    if likelihood.is_conjugate:
        return _check_outlier(squares, row_indices) or _check_gaussian_noise(squares, standardized.task_index)
    # The mean of a binary target determines its variance.
    return _check_dispersion(squares) if standardized.y.max() > 1 else []


def _subsample_rows(task_index: np.ndarray) -> np.ndarray:
    """Return the indices of all rows or, beyond `_SUBSAMPLE_ROW_COUNT`, of the rows of evenly spaced tasks."""
    stride = -(-len(task_index) // _SUBSAMPLE_ROW_COUNT)
    rows = np.flatnonzero(task_index % stride == task_index[0] % stride)
    return rows[get_thinning_indices(len(rows), 2 * _SUBSAMPLE_ROW_COUNT)]


def _check_outlier(squares: SquaredResiduals, row_indices: np.ndarray) -> list[Finding]:
    fractions = np.median(squares / squares.sum(0), axis=1)
    if fractions.max() > max(_MIN_OUTLIER_FRACTION, _MIN_OUTLIER_Z_SCORE**2 / len(fractions)):
        # A fit saved without its rows keeps its findings, so the message must not contain a row label.
        position = row_indices[fractions.argmax()]
        message = f"The row at position {position} alone holds {fractions.max():.0%} of the squared error."
        return [Finding("misfit", "outlier", message, "It sets the noise for all rows, so check it first.")]
    return []


def _check_dispersion(squares: SquaredResiduals) -> list[Finding]:
    dispersion = np.median(squares.mean(0))
    standard_error = np.median(squares.std(0)) / np.sqrt(len(squares))
    if dispersion > max(_MIN_DISPERSION, 1 + _SIGNIFICANT_Z_SCORE * standard_error):
        message = f"Counts vary {dispersion:.1f} times as much as the likelihood allows, so intervals are too narrow."
        remedy = "Add the missing inputs, or model a transformed count as Gaussian."
        return [Finding("misfit", "overdispersion", message, remedy)]
    return []


def _check_gaussian_noise(squares: SquaredResiduals, task_index: np.ndarray) -> list[Finding]:
    squares = squares / squares.mean(0)
    row_counts = np.bincount(task_index)
    has_rows = row_counts > 0
    task_sums = np.array([np.bincount(task_index, column) for column in squares.T]).T
    task_variances = task_sums / np.maximum(row_counts, 1)[:, None]
    if np.median(row_counts[has_rows]) < _MIN_ROWS_FOR_TASK_KURTOSIS:
        kurtosis = np.median((squares**2).mean(0))
    else:
        # In a task of n rows, (square / the task's mean square)^2 has mean 3n / (n + 2) for any noise.
        n = row_counts[task_index, None]
        fourth_powers = (squares / np.maximum(task_variances[task_index], 1e-300)) ** 2
        unbiased_powers = fourth_powers * (n + 2) / n
        kurtosis = np.median(unbiased_powers.mean(0))
    return [
        *_check_tails(kurtosis, len(squares)),
        *_check_equal_noise(task_variances[has_rows], row_counts[has_rows], kurtosis),
    ]


def _check_tails(kurtosis: float, row_count: int) -> list[Finding]:
    standard_error = np.sqrt(24 / row_count)
    if kurtosis > _GAUSSIAN_KURTOSIS + max(_MIN_EXCESS_KURTOSIS, _SIGNIFICANT_Z_SCORE * standard_error):
        message = (
            f"Residuals have heavy tails (kurtosis {kurtosis:.1f}, against 3 for a Gaussian). "
            "Outliers distort intervals and can create spurious clusters."
        )
        return [Finding("misfit", "heavy tails", message, "Check the extreme rows, or transform the target.")]
    return []


def _check_equal_noise(
    task_variances: Float[np.ndarray, "task draw"], row_counts: np.ndarray, kurtosis: float
) -> list[Finding]:
    n = row_counts[:, None]
    variance_of_square = max(kurtosis, _GAUSSIAN_KURTOSIS) - 1
    # Under equal noise, each task's term has mean one and variance 2 + 12 / n.
    terms = n * (task_variances - 1) ** 2 / variance_of_square
    excess = np.median((terms - 1).sum(0))
    standard_error = np.sqrt((2 + 12 / n).sum())
    # The coefficient of variation of a standard deviation is about half that of the variance.
    variation = np.sqrt(max(excess, 0) * variance_of_square / row_counts.sum()) / 2
    if excess > _SIGNIFICANT_Z_SCORE * standard_error and variation > _MIN_NOISE_VARIATION:
        message = (
            f"Noise differs between tasks by about {variation:.0%} more than the model allows. "
            "Intervals are too narrow for noisy tasks, which can also form a spurious cluster."
        )
        remedy = "Use " + mention_parameter("noise=per_task", 'tz.likelihoods.Gaussian(noise="per_task")') + "."
        return [Finding("misfit", "unequal noise", message, remedy)]
    return []
