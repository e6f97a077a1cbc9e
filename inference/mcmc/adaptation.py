"""Warm-up adaptation of the step size and the mass matrix."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

#: The gain (1 / gamma in Hoffman and Gelman), and the ratio of the shrinkage target to the initial step size.
_COARSE_TUNING = (20.0, 2.0)
#: At the coarse gain the step size oscillates so widely that its average has an acceptance rate far above the target.
_FINE_TUNING = (5.0, 1.15)
#: The lower bound on the curvature. Along a flat direction, as under an improper prior, the scale would overflow.
_MIN_CURVATURE = 1e-12
#: The number of nonzero changes that are needed to estimate a coordinate's scale.
_MIN_SAMPLE_COUNT = 3
_MAX_INFLATION = 3.0


class DualAveragingState(NamedTuple):
    """The state of the step size adaptation of Hoffman and Gelman (2014, algorithm 5)."""

    #: Used during warm-up.
    log_step_size: Any
    #: Used after warm-up.
    average_log_step_size: Any
    #: The running mean of the target acceptance rate minus the observed one.
    mean_error: Any
    iteration: Any
    #: mu, toward which `log_step_size` is shrunk.
    shrinkage_target: Any
    gain: Any

    @classmethod
    def from_step_size(cls, step_size: float, *, is_fine: bool = False) -> DualAveragingState:
        """Return the initial state at `step_size`, with a quarter of the usual gain if `is_fine`."""
        gain, target_ratio = _FINE_TUNING if is_fine else _COARSE_TUNING
        return cls(
            log_step_size=np.log(step_size),
            average_log_step_size=np.log(step_size),
            mean_error=0.0,
            iteration=0.0,
            shrinkage_target=np.log(target_ratio * step_size),
            gain=gain,
        )

    def update(self, error: Array) -> DualAveragingState:
        """Return the state after a trajectory whose acceptance rate was `error` below the target."""
        iteration = self.iteration + 1
        mean_error = self.mean_error + (error - self.mean_error) / (self.iteration + 11)
        log_step_size = self.shrinkage_target - self.gain * jnp.sqrt(iteration) * mean_error
        average = self.average_log_step_size + iteration**-0.75 * (log_step_size - self.average_log_step_size)
        return self._replace(
            log_step_size=log_step_size, average_log_step_size=average, mean_error=mean_error, iteration=iteration
        )


class Preconditioner(NamedTuple):
    """A factor L of the inverse mass matrix L L': dense in the leading coordinates, and diagonal in the others."""

    dense: Float[Any, "dense dense"]
    diagonal: Float[Any, " diagonal"]

    def multiply(self, vector: Array) -> Array:
        """Return L `vector`."""
        dense_count = len(self.dense)
        return jnp.concatenate([self.dense @ vector[:dense_count], self.diagonal * vector[dense_count:]])

    def scale_rows(self, factors: np.ndarray) -> Preconditioner:
        """Return L with its first rows multiplied by `factors`."""
        dense = self.dense.copy()
        dense[: len(factors)] *= factors[:, None]
        return self._replace(dense=dense)


def estimate_preconditioner(
    current: Preconditioner, position_changes: np.ndarray, gradient_changes: np.ndarray
) -> Preconditioner | None:
    """Return the preconditioner under which position changes and gradient changes have the same covariance.

    The inverse mass matrix is the geometric mean of the first covariance and the inverse of the second, which for a
    Gaussian is exact after as many trajectories as dimensions. nutpie does this with draws and gradients. Changes
    within trajectories also exclude the variation that is due to the partition.

    `position_changes` and `gradient_changes` have one row for each trajectory, in the coordinates of `current`.
    Return None if too few of them are nonzero.
    """
    dense_count = len(current.dense)
    is_usable = position_changes.any(1) & np.isfinite(gradient_changes).all(1)
    position_changes = position_changes[is_usable]
    gradient_changes = gradient_changes[is_usable]
    sample_count = len(position_changes)
    nonzero_counts = np.count_nonzero(gradient_changes[:, :dense_count], 0)
    if sample_count < _MIN_SAMPLE_COUNT or (nonzero_counts < _MIN_SAMPLE_COUNT).any():
        return None
    dense_positions = position_changes[:, :dense_count] @ current.dense.T
    dense_gradients = np.linalg.solve(current.dense.T, gradient_changes[:, :dense_count].T).T
    position_changes = np.hstack([dense_positions, position_changes[:, dense_count:] * current.diagonal])
    gradient_changes = np.hstack([dense_gradients, gradient_changes[:, dense_count:] / current.diagonal])

    # The means of clusters that were nearly always empty keep the unit scale of their noise.
    is_estimable = np.count_nonzero(gradient_changes, 0) >= _MIN_SAMPLE_COUNT
    position_norms = np.linalg.norm(position_changes, axis=0)
    gradient_norms = np.linalg.norm(gradient_changes, axis=0)
    gradient_norms = np.maximum(gradient_norms, _MIN_CURVATURE * position_norms)
    variance = np.ones(len(is_estimable))
    np.divide(position_norms, gradient_norms, out=variance, where=is_estimable)
    scale = np.sqrt(variance)

    ridge = np.eye(dense_count) * 0.2 * dense_count / sample_count**1.5
    position_covariance, gradient_covariance = (
        changes[:, :dense_count].T @ changes[:, :dense_count] / sample_count + ridge
        for changes in (position_changes / scale, gradient_changes * scale)
    )
    root = _compute_matrix_power(gradient_covariance, 0.5)
    inverse_root = _compute_matrix_power(gradient_covariance, -0.5)
    dense = inverse_root @ _compute_matrix_power(root @ position_covariance @ root, 0.25)
    return Preconditioner(scale[:dense_count, None] * dense, scale[dense_count:])


def update_inflation(inflation: np.ndarray, draws: Float[np.ndarray, "draw latent"]) -> np.ndarray:
    """Return the factors by which to lengthen the latents' steps, given `draws` sampled with the factors `inflation`.

    A latent on a curved ridge has a wider range than its curvature suggests, which shows as autocorrelation. Longer
    steps in a few directions among many reduce the step size only slightly.
    """
    squared_jumps = np.diff(draws, axis=0) ** 2
    mean_squared_jump = np.maximum(squared_jumps.mean(0), 1e-300)
    # This is 1 / (1 - r) for a lag-one autocorrelation r.
    variance_ratio = 2 * draws.var(0) / mean_squared_jump
    updated = inflation * np.sqrt(variance_ratio)
    return np.clip(updated, 1.0, _MAX_INFLATION)


def _compute_matrix_power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    powers = np.maximum(eigenvalues, 1e-12) ** exponent
    return eigenvectors * powers @ eigenvectors.T
