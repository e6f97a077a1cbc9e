"""The Laplace approximation at a mode."""

from typing import NamedTuple

import numpy as np

from taskzoo.inference.approximate.objective import OVERFLOW_PENALTY, Objective

#: The curvature assigned to numerically flat directions, which gives them about the width of a default hyperprior.
_FLAT_CURVATURE = 0.1
_FINITE_DIFFERENCE_STEP = 1e-4
#: The number of draws that test the width of the approximation in all directions jointly.
_TEST_DRAW_COUNT = 24


class LaplaceApproximation(NamedTuple):
    mode: np.ndarray
    covariance_factor: np.ndarray
    #: Half the squared Newton decrement: the predicted further gain in log density. It is infinite at a saddle point.
    predicted_gain: float
    #: The factor by which all directions were shrunk jointly, so that draws stay on a curved ridge.
    shrinkage: float


def build_laplace_approximation(
    objective: Objective, mode: np.ndarray, rng: np.random.Generator
) -> LaplaceApproximation:
    """Return the Laplace approximation of `objective` at `mode`.

    It is shrunk wherever the density decays much faster than it predicts, which is tested with draws from `rng`.
    """
    min_value, gradient = objective(mode)
    dimension = len(mode)

    def compute_hessian_column(step: np.ndarray) -> np.ndarray:
        _, forward_gradient = objective(mode + step)
        _, backward_gradient = objective(mode - step)
        return (forward_gradient - backward_gradient) / (2 * _FINITE_DIFFERENCE_STEP)

    steps = list(_FINITE_DIFFERENCE_STEP * np.eye(dimension))
    columns = objective.map_jobs(compute_hessian_column, steps)
    hessian = np.array(columns)
    decomposition = np.linalg.eigh((hessian + hessian.T) / 2)
    # Eigenvectors of repeated eigenvalues can depend on the number of cores, so all processes use those of process 0.
    eigenvalues, eigenvectors = (objective.processes.all_gather(array)[0] for array in decomposition)
    tolerance = 1e-9 * abs(eigenvalues[-1])
    curvatures = np.where(eigenvalues > tolerance, eigenvalues, _FLAT_CURVATURE)
    factor = eigenvectors / np.sqrt(curvatures)
    is_saddle = eigenvalues[0] < -max(_FLAT_CURVATURE, tolerance)
    if is_saddle or min_value >= OVERFLOW_PENALTY:
        predicted_gain = np.inf
    else:
        predicted_gain = 0.5 * float(((gradient @ factor) ** 2).sum())

    def find_shrinkage(displacements: np.ndarray, max_increase: float) -> float:
        """Return a factor for `displacements` at which the objective increases by at most `max_increase` on average."""
        shrinkage = 1.0
        while shrinkage > 1e-8:
            values = [objective.compute_value(mode + shrinkage * displacement) for displacement in displacements]
            if np.mean(values) <= min_value + max_increase:
                break
            shrinkage *= 0.75
        return shrinkage

    # A Gaussian's log density decreases by 2 at two standard deviations, and by dimension / 2 at a typical draw.
    def find_axis_shrinkage(axis: np.ndarray) -> float:
        return find_shrinkage(np.array([2 * axis, -2 * axis]), max_increase=4)

    axis_shrinkages = objective.map_jobs(find_axis_shrinkage, list(factor.T))
    factor = factor * axis_shrinkages
    displacements, _ = sample_antithetic_gaussian(rng, np.zeros(dimension), factor, _TEST_DRAW_COUNT)
    shrinkage = find_shrinkage(displacements, max_increase=dimension + 2)
    return LaplaceApproximation(mode, factor * shrinkage, predicted_gain, shrinkage)


def sample_antithetic_gaussian(
    rng: np.random.Generator, mean: np.ndarray, covariance_factor: np.ndarray, draw_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return `draw_count` Gaussian draws with `mean` and `covariance_factor`, and their unnormalized log densities.

    The draws are antithetic pairs, so that their sample mean is `mean`.
    `rng` draws the first of each pair.
    """
    first_half = rng.standard_normal(((draw_count + 1) // 2, len(mean)))
    noise = np.vstack([first_half, -first_half])[:draw_count]
    return mean + noise @ covariance_factor.T, -0.5 * (noise**2).sum(1)
