"""A solver for sparse symmetric positive definite systems that selects its method from the sparsity pattern."""

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import LinearOperator, cg, splu

from taskzoo.datasets import DataError

#: For a matrix with unit diagonal, a pivot or eigenvalue below this is zero up to rounding.
SINGULAR_TOLERANCE = 1e-12
#: Added to a unit diagonal, so that rounding cannot make a positive definite matrix indefinite.
_JITTER = 4e-15


class IndefiniteError(DataError):
    """The objective has no unique minimum, because its system is not positive definite."""


def solve_positive_definite(matrix: sparse.csr_array, rhs: np.ndarray, indefinite_message: str | None) -> np.ndarray:
    """Return matrix^-1 rhs for `rhs` [row, column], or raise `IndefiniteError` with `indefinite_message`.

    `indefinite_message` is None if `matrix` is positive definite by construction, and only rounding can fail.
    """
    try:
        diagonal = matrix.diagonal()
        if (diagonal <= 0).any():
            raise linalg.LinAlgError
        scale = diagonal**-0.5
        entries = np.repeat(scale, np.diff(matrix.indptr)) * matrix.data * scale[matrix.indices]
        scaled = sparse.csr_array((entries, matrix.indices, matrix.indptr), shape=matrix.shape)
        scaled = scaled + _JITTER * sparse.eye_array(len(scale), format="csr")
        min_pivot = SINGULAR_TOLERANCE if indefinite_message else 0.0
        return scale[:, None] * _solve_scaled(scaled, scale[:, None] * rhs, min_pivot)
    except linalg.LinAlgError:
        raise IndefiniteError(
            indefinite_message or "The penalized system is numerically singular. Lower the strength."
        ) from None


def _solve_scaled(matrix: sparse.csr_array, rhs: np.ndarray, min_pivot: float) -> np.ndarray:
    size = len(rhs)
    if size <= 200 or matrix.nnz > size**2 / 4:
        cholesky, is_lower = linalg.cho_factor(matrix.toarray(), overwrite_a=True)
        if cholesky.diagonal().min() ** 2 <= min_pivot:
            raise linalg.LinAlgError
        return linalg.cho_solve((cholesky, is_lower), rhs)
    # Chains and planar graphs factorize cheaply but can need many iterations. Well-connected graphs cause fill-in
    # and converge quickly. So iterate for about the cost of a factorization, and then fall back on it.
    iteration_cost = 20 * matrix.nnz * max(rhs.shape[1], 1)
    max_iterations = int(min(_estimate_factorization_cost(matrix) / iteration_cost, 10 * size))
    solution = _solve_conjugate_gradient(matrix, rhs, min_pivot, max_iterations) if max_iterations >= 20 else None
    return _solve_sparse_lu(matrix, rhs, min_pivot) if solution is None else solution


def _estimate_factorization_cost(matrix: sparse.csr_array) -> float:
    """Return the operation count of an envelope factorization, plus that of ordering, which is quadratic in degrees."""
    position = np.argsort(reverse_cuthill_mckee(matrix, symmetric_mode=True))
    first_nonzero = np.minimum.reduceat(position[matrix.indices], matrix.indptr[:-1])
    front_widths = np.cumsum(np.bincount(first_nonzero, minlength=len(position))) - np.arange(len(position))
    return float(np.square([front_widths, np.diff(matrix.indptr)], dtype=float).sum())


def _solve_conjugate_gradient(
    matrix: sparse.csr_array, rhs: np.ndarray, min_curvature: float, max_iterations: int
) -> np.ndarray | None:
    """Return matrix^-1 rhs, or None if conjugate gradients do not converge in `max_iterations`."""

    def multiply_matrix(direction: np.ndarray) -> np.ndarray:
        product = matrix @ direction
        if min_curvature and direction @ product < min_curvature * (direction @ direction):
            raise linalg.LinAlgError
        return product

    operator = LinearOperator(matrix.shape, multiply_matrix, dtype=float)
    if min_curvature:
        # A random right-hand side has a component along every eigenvector, so on an indefinite system the iteration
        # reaches a direction of negative curvature before it converges.
        random_rhs = np.random.default_rng(0).standard_normal(len(rhs))
        _, has_failed = cg(operator, random_rhs, rtol=1e-10, maxiter=max_iterations)
        if has_failed:
            return None
    solution = np.zeros_like(rhs)
    for column, rhs_column in zip(solution.T, rhs.T, strict=True):
        # One step of iterative refinement resolves rows whose scale is far below the maximum.
        for _ in range(2):
            correction, has_failed = cg(operator, rhs_column - matrix @ column, rtol=1e-7, maxiter=max_iterations)
            if has_failed:
                return None
            column += correction
    return solution


def _solve_sparse_lu(matrix: sparse.csr_array, rhs: np.ndarray, min_pivot: float) -> np.ndarray:
    """Without pivoting, LU is the LDL' factorization, whose pivots are positive iff `matrix` is positive definite."""
    try:
        factor = splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options={"SymmetricMode": True})
    except RuntimeError as error:
        raise linalg.LinAlgError from error
    if (factor.perm_r != factor.perm_c).any() or factor.U.diagonal().min() <= min_pivot:
        raise linalg.LinAlgError
    return factor.solve(rhs)
