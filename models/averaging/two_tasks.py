"""Exact mean squared errors and optimal similarities for two tasks."""

from dataclasses import dataclass
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from taskzoo.datasets import DataError
from taskzoo.models.checks import check_choice


@dataclass(frozen=True)
class TwoTasks:
    """Two tasks whose true means differ by `gap`, with the true `variances` of their rows and the row `counts` N.

    The estimator is `means(..., [[0, A], [A, 0]], weighted=False, strength=0.5)`. It shrinks each sample mean toward
    the other with the weight w_1 = A N_2 / (N_1 N_2 + A (N_1 + N_2)), and likewise w_2.
    """

    gap: float
    variances: tuple[float, float]
    counts: tuple[float, float]

    def __post_init__(self) -> None:
        if not isinstance(self.gap, Real) or not np.isfinite(self.gap):
            raise DataError(f"gap must be a finite number, not {self.gap!r}.")
        for name, pair in (("variances", self.variances), ("counts", self.counts)):
            if np.shape(pair) != (2,) or not all(isinstance(item, Real) and 0 < float(item) < np.inf for item in pair):
                raise DataError(f"{name} must be two positive numbers, one for each task, not {pair!r}.")

    def errors(self, similarity: ArrayLike) -> np.ndarray:
        """Return the mean squared errors [..., task] for each A in `similarity`.

        That of the first task is (1 - w_1)^2 S_1 + w_1^2 (S_2 + gap^2), with S = variance / count.
        """
        weights = self._compute_shrinkage_weights(similarity)
        sampling_variance = np.divide(self.variances, self.counts)
        return (1 - weights) ** 2 * sampling_variance + weights**2 * (sampling_variance[::-1] + self.gap**2)

    def break_even_gap(self, similarity: ArrayLike) -> np.ndarray:
        """Return the gaps [..., task] below which each estimate has a smaller error than its sample mean.

        There is one pair for each A in `similarity`. A gap is zero if the error is never smaller.
        """
        weights = self._compute_shrinkage_weights(similarity)
        sampling_variance = np.divide(self.variances, self.counts)
        divisor = np.where(weights == 0, np.inf, weights)
        squared_gap = 2 * sampling_variance / divisor - sampling_variance.sum()
        clipped = np.maximum(squared_gap, 0)
        return np.sqrt(clipped)

    def best_similarity(self, of: str = "both") -> float:
        """Return the A that minimizes the error `of` the "first" task, the "second", or the sum over "both".

        A negative A corresponds to more than complete pooling. The estimate is then a saddle point of the objective,
        which `means` rejects. The best feasible choice is then complete pooling, with a very large A.
        """
        check_choice("of", of, "both", "first", "second")
        is_included = np.array([of != "second", of != "first"])
        variance = np.asarray(self.variances, float)
        count = np.asarray(self.counts, float)
        # For the first task alone, A = variance_1 / (gap^2 - (variance_1 - variance_2) / N_2).
        weights = is_included * count[::-1] ** 2
        denominator = weights @ (self.gap**2 - (variance - variance[::-1]) / count[::-1])
        return float(weights @ variance / denominator) if denominator else np.inf

    def _compute_shrinkage_weights(self, similarity: ArrayLike) -> np.ndarray:
        count = np.asarray(self.counts, float)
        edge_weight = np.asarray(similarity, float)[..., None]
        with np.errstate(divide="ignore"):
            return count[::-1] / (count.prod() / edge_weight + count.sum())
