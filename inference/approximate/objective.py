"""The negative marginal log posterior as a function of NumPy arrays, and its local minimization."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from taskzoo.inference.approximate.minibatches import Minibatches
from taskzoo.inference.density.marginal import ObjectiveOptions, compute_value_and_gradient
from taskzoo.inference.runtime.parallel import map_in_threads
from taskzoo.inference.runtime.progress import Progress

#: Replaces an objective value that is not finite, so that line searches backtrack.
OVERFLOW_PENALTY = 1e20
#: The largest dimension for which BFGS, with its dense inverse Hessian, runs before L-BFGS.
_MAX_BFGS_DIMENSION = 200
_MAX_STEP_LENGTH = 2.0
_MAX_BACKTRACKS = 20
_GRADIENT_TOLERANCE = 1e-3


def minimize_bfgs(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]], vector: np.ndarray, max_steps: int
) -> tuple[np.ndarray, int]:
    """Return the last iterate of BFGS from `vector`, and how many of `max_steps` remain.

    `objective` returns a value and its gradient. The steps are bounded, with a backtracking line search. SciPy's BFGS
    changes the warning filters, which is not thread-safe, and can terminate where the objective overflows.
    """
    value, gradient = objective(vector)
    inverse_hessian = np.eye(len(vector))
    remaining_steps = max_steps
    while remaining_steps and np.abs(gradient).max() > _GRADIENT_TOLERANCE:
        remaining_steps -= 1
        step = -inverse_hessian @ gradient
        step /= max(1.0, np.abs(step).max() / _MAX_STEP_LENGTH)
        for _ in range(_MAX_BACKTRACKS):
            new_value, new_gradient = objective(vector + step)
            if new_value < min(value, value + 1e-4 * gradient @ step):
                break
            step /= 3
        else:
            break
        gradient_change = new_gradient - gradient
        curvature = step @ gradient_change
        if curvature > 1e-10 * np.linalg.norm(step) * np.linalg.norm(gradient_change):
            step_weight = (1 + gradient_change @ inverse_hessian @ gradient_change / curvature) / 2
            half_update = np.outer((step_weight * step - inverse_hessian @ gradient_change) / curvature, step)
            inverse_hessian += half_update + half_update.T
        vector = vector + step
        value = new_value
        gradient = new_gradient
    return vector, remaining_steps


class Objective:
    """The negative log density of the first minibatch under `options`, averaged over the processes."""

    def __init__(
        self, batches: Minibatches, options: ObjectiveOptions, progress: Progress, *, low_precision: bool = False
    ) -> None:
        """With `low_precision`, `minimize` may stop within a fraction of a standard error of the minimum."""
        self.problem = batches.problems[0]
        self.processes = batches.processes
        self.options = options
        self.progress = progress
        self.low_precision = low_precision

    def __call__(self, vector: np.ndarray, options: ObjectiveOptions | None = None) -> tuple[float, np.ndarray]:
        """Return the value and the gradient at `vector`. `options` overrides `self.options`."""
        self.progress.advance(0)
        options = self.options if options is None else options
        value, gradient = self.processes.all_mean(compute_value_and_gradient(self.problem, vector, options))
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            return OVERFLOW_PENALTY, np.zeros_like(vector)
        return -float(value), -gradient

    def compute_value(self, vector: np.ndarray) -> float:
        """Return the value at `vector`."""
        value, _ = self(vector)
        return value

    def compute_log_likelihood(self, vector: np.ndarray, options: ObjectiveOptions) -> float:
        """Return the marginal log likelihood at `vector` under `options`."""
        value, _ = self(vector, replace(options, include_hyperprior=False))
        return -value

    def map_jobs[T, R](self, job: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Return `job(item)` for each of `items`: on threads, unless evaluations are collectives that need an order."""
        return map_in_threads(job, items) if self.processes.count == 1 else [job(item) for item in items]

    def minimize(self, vector: np.ndarray, max_steps: int, options: ObjectiveOptions) -> np.ndarray:
        """Return a local minimizer under `options`, found from `vector` in at most `max_steps` steps."""
        from scipy.optimize import minimize

        if not self.low_precision and len(vector) <= _MAX_BFGS_DIMENSION:
            # Near a singular covariance L-BFGS takes ten times as many steps, so it only polishes the result of BFGS.
            vector, max_steps = minimize_bfgs(partial(self, options=options), vector, max_steps)
        settings = {"ftol": 1e-8, "gtol": 0.1} if self.low_precision else {"ftol": 1e-13, "gtol": 1e-5}
        settings |= {"maxiter": max_steps, "maxfun": 3 * max_steps, "maxcor": 30}
        return minimize(self, vector, args=(options,), method="L-BFGS-B", jac=True, options=settings).x
