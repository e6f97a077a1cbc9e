"""Alignment of draws under the model's symmetries (rotation, permutation and sign), so that they can be averaged."""

import numpy as np
from jaxtyping import Float

from taskzoo.inference.draws import get_thinning_indices
from taskzoo.inference.gaussian.signs import make_largest_entry_positive
from taskzoo.inference.result.population import PopulationParameters

#: The maximum number of draws that define the reference orientation.
_MAX_REFERENCE_DRAWS = 200
_START_COUNT = 8
_ITERATION_COUNT = 4


def _compute_polar_factor(matrices: np.ndarray) -> np.ndarray:
    """Return the nearest matrices with orthonormal rows or columns, which solve the orthogonal Procrustes problem."""
    left, _, right = np.linalg.svd(matrices, full_matrices=False)
    return left @ right


def _find_signed_permutations(
    rows: Float[np.ndarray, "draw row input"], reference: Float[np.ndarray, "row input"]
) -> Float[np.ndarray, "draw row row"]:
    """Return the signed permutation matrices that bring each draw's `rows` nearest to `reference`."""
    from scipy.optimize import linear_sum_assignment

    inner_products = reference @ rows.mT
    permutations = [linear_sum_assignment(np.abs(matrix), maximize=True)[1] for matrix in inner_products]
    signs = np.where(inner_products < 0, -1, 1)
    return np.eye(len(reference))[np.array(permutations)] * signs


def _compute_aligned_mean(rows: Float[np.ndarray, "draw row input"]) -> Float[np.ndarray, "row input"]:
    """Return the mean of `rows` after alignment by signed permutations (generalized Procrustes analysis).

    An atypical start can converge to a mean that mixes different rows, so the largest norm of several starts wins.
    """
    rows = rows[get_thinning_indices(len(rows), _MAX_REFERENCE_DRAWS)]

    def refine_mean(mean: np.ndarray) -> np.ndarray:
        for _ in range(_ITERATION_COUNT):
            mean = (_find_signed_permutations(rows, mean) @ rows).mean(0)
        return mean

    starts = rows[get_thinning_indices(len(rows), _START_COUNT)]
    return max(map(refine_mean, starts), key=lambda mean: float((mean**2).sum()))


def align_linear(weights: np.ndarray, reference: PopulationParameters) -> tuple[np.ndarray, np.ndarray]:
    """Return the aligned `weights` of a linear hidden layer, and the matrices that align the units' coefficients.

    Only the span of the units is identified. It gets the basis nearest to the tasks' principal axes in `reference`.
    """
    assert reference.hidden is not None
    second_moment = reference.total_covariance.to_dense() + reference.mean[:, None] * reference.mean[..., None]
    input_moment = (reference.hidden.mT @ second_moment[:, 1:, 1:] @ reference.hidden).mean(0)
    principal_axes = make_largest_entry_positive(np.linalg.eigh(input_moment).eigenvectors.T[::-1])
    leading_selection = np.eye(weights.shape[1], len(principal_axes))
    target = leading_selection @ principal_axes[:, 1:]
    span = _compute_polar_factor(weights[..., 1:])
    basis = _compute_polar_factor(target @ span.mT) @ span
    basis = np.concatenate([np.zeros_like(basis[..., :1]), basis], -1)
    return basis, basis @ weights.mT


def align_tanh(weights: np.ndarray, reference: PopulationParameters) -> tuple[np.ndarray, np.ndarray]:
    """Return the `weights` of a tanh layer aligned with their mean in `reference`, and the signed permutations used."""
    assert reference.hidden is not None
    permutations = _find_signed_permutations(weights, _compute_aligned_mean(reference.hidden))
    return permutations @ weights, permutations


def align_factors(
    loadings: Float[np.ndarray, "draw factor input"],
    reference_loadings: Float[np.ndarray, "reference_draw factor input"],
    reference_scores: Float[np.ndarray, "reference_draw task factor"],
    rotate: bool,
) -> Float[np.ndarray, "draw factor factor"]:
    """Return orthogonal matrices that align `loadings` with the draws `reference_loadings` and `reference_scores`.

    Factors are sorted by explained variance, and the largest loading of each is positive. If `rotate` is true, they
    are rotated to the principal axes of the variation between tasks. Otherwise only their order and signs change.
    """
    draw_indices = get_thinning_indices(len(reference_loadings), _MAX_REFERENCE_DRAWS)
    reference_loadings = reference_loadings[draw_indices]
    scores = reference_scores[draw_indices]
    centered_scores = scores - scores.mean(1, keepdims=True)
    if rotate:
        # The ridge keeps the axes defined when all tasks have the same factor scores.
        score_gram = centered_scores.mT @ centered_scores + 1e-6 * np.eye(centered_scores.shape[-1])
        covariance_factors = np.linalg.cholesky(score_gram).mT @ reference_loadings
        _, singular_values, principal_axes = np.linalg.svd(np.vstack(covariance_factors), full_matrices=False)
        scaled_axes = make_largest_entry_positive(singular_values[:, None] * principal_axes)
        target = np.eye(loadings.shape[1], len(principal_axes)) @ scaled_axes
        return _compute_polar_factor(target @ loadings.mT)
    mean_loadings = _compute_aligned_mean(reference_loadings)
    permutations = _find_signed_permutations(reference_loadings, mean_loadings)
    squared_norms = ((permutations @ reference_loadings) ** 2).sum(-1)
    explained_variance = (squared_norms * (centered_scores @ permutations.mT).var(1)).mean(0)
    target = make_largest_entry_positive(mean_loadings[np.argsort(-explained_variance)])
    return _find_signed_permutations(loadings, target)
