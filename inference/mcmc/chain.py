"""One Markov chain: its initialization, its state and its adaptation between warm-up windows."""

from typing import Any

import numpy as np

from taskzoo.inference.density.initialization import estimate_singleton_means, initialize_partition
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.density.row_blocks import build_expansion
from taskzoo.inference.draws import Draws
from taskzoo.inference.mcmc.adaptation import (
    DualAveragingState,
    Preconditioner,
    estimate_preconditioner,
    update_inflation,
)
from taskzoo.inference.mcmc.kernel import ChainState, Kernel, TransitionInfo
from taskzoo.inference.mcmc.marginal_kernel import MarginalKernel
from taskzoo.inference.runtime.compilation import copy_to_device
from taskzoo.inference.runtime.random import make_keys

#: The largest number of coordinates in the dense block of the mass matrix.
_MAX_DENSE_COUNT = 400
_INITIAL_STEP_SIZE = 0.05
#: A window of this many transitions can estimate autocorrelations, and the next is long enough for fine tuning.
_LONG_WINDOW_LENGTH = 60


class Chain:
    """Chain number `index` of `kernel` on `problem`, with a random initial state from `rng`."""

    def __init__(self, problem: Problem, kernel: Kernel, index: int, rng: np.random.Generator) -> None:
        self.problem = problem
        self.index = index
        self._rng = rng
        self._reset(kernel)

    def _reset(self, kernel: Kernel) -> None:
        self.kernel = kernel
        problem = self.problem
        global_count = problem.structure.layout.global_count
        candidates = (kernel.count_latents(problem), global_count, 0)
        dense_count = next(count for count in candidates if count <= _MAX_DENSE_COUNT)
        diagonal_count = kernel.count_sampled_coordinates(problem) - dense_count
        self.preconditioner = Preconditioner(np.eye(dense_count), np.ones(diagonal_count))
        self._inflation = np.ones(min(dense_count, global_count))
        vector = np.zeros(kernel.count_state_entries(problem))
        vector[:global_count] = self._rng.uniform(-1, 1, global_count)
        row_shape = () if problem.is_conjugate else problem.rows.y.shape
        self.state = ChainState(
            key=make_keys(self._rng, 1)[0],
            vector=vector,
            labels=np.zeros(problem.n_tasks, int),
            dual_averaging=DualAveragingState.from_step_size(_INITIAL_STEP_SIZE),
            expansion_sums=np.zeros((4, *row_shape)),
            peak_cluster_count=np.zeros((), int),
        )

    def scale_step_size(self, factor: float, *, is_fine: bool = False) -> None:
        """Multiply the adapted step size by `factor`, and restart dual averaging, at a low gain if `is_fine`."""
        step_size = factor * float(np.exp(self.state.dual_averaging.average_log_step_size))
        self.state = self.state._replace(dual_averaging=DualAveragingState.from_step_size(step_size, is_fine=is_fine))

    def copy_state_from(self, other: Chain) -> None:
        """Take the state and the adaptation of `other`, except for its PRNG key."""
        self.problem = other.problem
        self.preconditioner = other.preconditioner
        self.state = other.state._replace(key=self.state.key)

    def marginalize_labels(self, draw: Draws) -> None:
        """Restart from `draw` with a `MarginalKernel`, which needs a new warm-up. The potentials are kept."""
        kernel = MarginalKernel(non_centered=self.kernel.non_centered)
        self._reset(kernel)
        self.state = self.state._replace(vector=kernel.encode_draw(self.problem, draw))

    def initialize_labels(self) -> None:
        """Replace the single cluster of the first warm-up windows by a k-means partition."""
        problem = self.problem
        vector = self.state.vector.copy()
        views: Any = self.kernel.unflatten_state(problem, vector)
        singleton_means = estimate_singleton_means(problem, views.global_latents, views.task_latents)
        # Every cluster starts from the latents of the one that has been occupied.
        latent_indices = problem.structure.layout.get_cluster_indices(problem.structure.max_clusters)
        views.global_latents[latent_indices] = views.global_latents[latent_indices[0]]
        labels = initialize_partition(self._rng, singleton_means, problem.has_rows, problem.structure, self.index)
        self.state = self.state._replace(vector=vector, labels=labels)

    def reset_accumulators(self) -> None:
        """Zero the sums and the peak cluster count, at the start of a warm-up window."""
        self.state = self.state._replace(
            expansion_sums=np.zeros(self.state.expansion_sums.shape), peak_cluster_count=np.zeros((), int)
        )

    def adapt_to_window(self, trace: TransitionInfo) -> None:
        """Update the mass matrix, the step size and the potentials from the `trace` of a warm-up window."""
        problem = self.problem
        window_length = len(trace.position_change)
        is_long = window_length >= _LONG_WINDOW_LENGTH
        preconditioner = estimate_preconditioner(self.preconditioner, trace.position_change, trace.gradient_change)
        if preconditioner is not None:
            # Longer steps do not reduce autocorrelation that is due to the partition, or to drift along a symmetry.
            is_identified = problem.structure.factor_symmetry is None and problem.model.hidden is None
            if is_long and is_identified and not self.kernel.conditions_on_labels(problem):
                latents = trace.draw.global_latents[:, : len(self._inflation)]
                self._inflation = update_inflation(self._inflation, latents)
                preconditioner = preconditioner.scale_rows(self._inflation)
            self.preconditioner = preconditioner
        self.scale_step_size(1.0, is_fine=is_long)
        if not (problem.is_conjugate or self.kernel.non_centered):
            self._update_potentials(window_length)

    def _update_potentials(self, window_length: int) -> None:
        """Expand each row's log likelihood with its mean gradient and Hessian over the window."""
        means = np.asarray(self.state.expansion_sums) / window_length
        if not np.isfinite(means).all():
            return
        self.problem = copy_to_device(self.problem.with_expansion(build_expansion(*means)))
        # The noise compensated for the errors of the previous potentials, so it is resampled.
        vector = self.state.vector.copy()
        latent_count = self.kernel.count_latents(self.problem)
        vector[latent_count:] = self._rng.standard_normal(len(vector) - latent_count)
        self.state = self.state._replace(vector=vector)
