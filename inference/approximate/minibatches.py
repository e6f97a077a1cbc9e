"""A random partition of the tasks into minibatches of one shape, and control variates for their log likelihoods.

A minibatch estimates the full log likelihood as its log likelihood times the number of minibatches, plus a quadratic
control variate that cancels the error at an expansion point. The estimator is unbiased, and has low variance near
that point (Quiroz, Kohn, Villani and Tran, 2019).
"""

from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np
from jaxtyping import Float

from taskzoo.inference.approximate.process_group import SINGLE_PROCESS, ProcessGroup
from taskzoo.inference.density.marginal import ObjectiveOptions, compute_value_and_gradient
from taskzoo.inference.density.padding import pad_problem, split_problem
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.runtime.compilation import copy_to_device
from taskzoo.inference.runtime.parallel import map_in_threads
from taskzoo.inference.runtime.progress import Progress
from taskzoo.models.model import Model

#: With fewer minibatches than this, a single batch of all tasks is as fast.
_MIN_BATCH_COUNT = 4
#: The Hessian is probed until its relative error is below the tolerance in this many consecutive directions.
_HESSIAN_TOLERANCE = 0.35
_ACCURATE_DIRECTION_COUNT = 4
_FINITE_DIFFERENCE_STEP = 1e-3
#: From this median number of rows per task, the Laplace approximation is accurate and quadrature dominates the time.
_LOW_ORDER_MIN_ROWS = 50


def count_batches(model: Model, n_tasks: int, batch_size: int) -> int:
    """Return the number of minibatches of at most `batch_size` tasks, or 1 if `n_tasks` tasks are not to be split.

    They are split only if the prior of `model` is separable.
    """
    batch_count = -(-n_tasks // batch_size)
    return batch_count if batch_count >= _MIN_BATCH_COUNT and model.prior.separable else 1


@dataclass(frozen=True, eq=False)
class Minibatches:
    """This process's minibatches. A small problem is a single batch."""

    full_problem: Problem
    #: For each minibatch, the indices of its tasks and its padded problem.
    task_indices: list[np.ndarray]
    problems: list[Problem]
    processes: ProcessGroup
    #: The value of `ObjectiveOptions.low_order_quadrature` for all minibatches.
    low_order_quadrature: bool = False

    @classmethod
    def from_problem(
        cls, problem: Problem, batch_size: int, rng: np.random.Generator, processes: ProcessGroup = SINGLE_PROCESS
    ) -> Minibatches:
        """Return the tasks of `problem`, shuffled by `rng`, in batches of `batch_size` on `processes.devices`."""
        batch_count = count_batches(problem.model, problem.n_tasks, batch_size)
        rng = processes.spawn_local_rng(rng)
        full_problem = problem if processes.global_problem is None else processes.global_problem
        if batch_count == 1:
            return cls(full_problem, [np.arange(problem.n_tasks)], [copy_to_device(pad_problem(problem))], processes)
        low_order_quadrature = bool(np.median(problem.rows.row_counts) >= _LOW_ORDER_MIN_ROWS)
        permutation = rng.permutation(problem.n_tasks)
        task_indices = [np.sort(indices) for indices in np.array_split(permutation, batch_count)]
        problems = list(map(copy_to_device, split_problem(problem, task_indices), cycle(processes.devices)))
        return cls(full_problem, task_indices, problems, processes, low_order_quadrature)

    @property
    def is_split(self) -> bool:
        """Whether this process has more than one minibatch."""
        return len(self.problems) > 1

    @property
    def is_subsampled(self) -> bool:
        """Whether a minibatch holds only a subset of the tasks of `full_problem`."""
        return self.is_split or self.processes.count > 1

    @property
    def likelihood_scale(self) -> float:
        """The factor that makes the mean log likelihood over minibatches and processes equal to the full one."""
        return float(len(self.problems) * self.processes.count)

    def build_options(self, include_hyperprior: bool, likelihood_scale: float = 1.0) -> ObjectiveOptions:
        """Return options with `include_hyperprior` and `likelihood_scale`, no label mask and no control variate."""
        structure = self.full_problem.structure
        return ObjectiveOptions(
            include_hyperprior=include_hyperprior,
            log_weight_mask=np.zeros((self.problems[0].n_tasks, structure.max_clusters)),
            likelihood_scale=float(likelihood_scale),
            control_variate=np.zeros((1 + structure.marginal_latent_count,) * 2),
            low_order_quadrature=self.low_order_quadrature,
        )

    def build_estimator_options(
        self,
        expansion_point: np.ndarray,
        include_hyperprior: bool,
        progress: Progress,
        covariance_factor: np.ndarray | None = None,
    ) -> list[ObjectiveOptions]:
        """Return, for each minibatch, the options under which its density is an estimator of the full density.

        The control variates match the value and the gradient at `expansion_point`. Given the `covariance_factor` of an
        approximate posterior, they correct the Hessian too.
        """
        options = self.build_options(include_hyperprior, self.likelihood_scale)
        if not self.is_subsampled:
            return [options]
        dimension = len(expansion_point)
        errors = self._compute_errors(expansion_point, progress)
        if covariance_factor is None:
            hessians = np.zeros((len(self.problems), dimension, dimension))
        else:
            hessians = self._estimate_error_hessians(expansion_point, covariance_factor, errors[:, 1:], progress)
        # `forms` are quadratic forms in (1, vector - expansion_point), and `translation` maps (1, vector) to that.
        forms = np.pad(hessians / 2, ((0, 0), (1, 0), (1, 0)))
        forms[:, 0] = errors
        translation = np.eye(1 + dimension)
        translation[1:, 0] = -expansion_point
        return [replace(options, control_variate=translation.T @ form @ translation) for form in forms]

    def _compute_errors(self, vector: np.ndarray, progress: Progress) -> Float[np.ndarray, "batch 1+parameter"]:
        """Return the full log likelihood and gradient minus each minibatch's scaled ones, in one pass over the data."""
        options = self.build_options(include_hyperprior=False)

        def evaluate_batch(problem: Problem) -> np.ndarray:
            progress.advance(0)
            return np.r_[compute_value_and_gradient(problem, vector, options)]

        by_batch = np.array(map_in_threads(evaluate_batch, self.problems))
        total = self.processes.all_gather(by_batch.sum(0)).sum(0)
        return total - self.likelihood_scale * by_batch

    def _estimate_error_hessians(
        self, point: np.ndarray, covariance_factor: np.ndarray, gradient_errors: np.ndarray, progress: Progress
    ) -> Float[np.ndarray, "batch parameter parameter"]:
        """Return the Hessians of the errors at `point`, exact in a subspace. Each dimension costs a pass over the data.

        As in the Lanczos method, the subspace is a Krylov space of the first minibatch's error Hessian. That finds the
        few directions where the error is large, such as the coefficient of a category that few tasks have. Processes
        can differ in any direction, so a sharded fit probes all of them.
        """
        dimension = len(point)
        is_single_process = self.processes.count == 1
        can_stop_early = is_single_process and not self.full_problem.is_conjugate
        directions = np.zeros((dimension, 0))
        # Products of each minibatch's whitened error Hessian with `directions`.
        products = np.zeros((len(gradient_errors), dimension, 0))
        perturbations = np.random.default_rng(0).standard_normal((dimension, dimension))
        accurate_count = 0
        for index in range(dimension):
            if can_stop_early and accurate_count >= _ACCURATE_DIRECTION_COUNT:
                break
            candidate = 1e-3 * perturbations[index]
            if index and is_single_process:
                candidate += products[0, :, -1]
            orthonormal = np.linalg.qr(np.column_stack([directions, candidate])).Q
            directions = np.column_stack([directions, orthonormal[:, -1]])
            step = _FINITE_DIFFERENCE_STEP * covariance_factor @ directions[:, -1]
            difference = self._compute_errors(point + step, progress)[:, 1:] - gradient_errors
            products = np.dstack([products, difference @ covariance_factor / _FINITE_DIFFERENCE_STEP])
            is_accurate = np.linalg.norm(products[0, :, -1]) < _HESSIAN_TOLERANCE
            accurate_count = accurate_count + 1 if is_accurate else 0
        # The symmetric matrix with these products, and zero on the orthogonal complement, is half + half'.
        projected = directions @ (directions.T @ products)
        half = (products - projected / 2) @ directions.T
        inverse_factor = np.linalg.inv(covariance_factor)
        return inverse_factor.T @ (half + half.mT) @ inverse_factor
