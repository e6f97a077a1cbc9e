"""One transition of a Markov chain: a NUTS trajectory, then moves between partitions."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from taskzoo.inference.density.joint import ConditionalGaussianModel, LatentState, flatten_state
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.density.row_blocks import differentiate_log_kernel
from taskzoo.inference.draws import Draws
from taskzoo.inference.hamiltonian.trajectory import (
    Trajectory,
    TrajectoryStats,
    count_trajectory_uniforms,
    sample_trajectory,
)
from taskzoo.inference.mcmc.adaptation import DualAveragingState, Preconditioner
from taskzoo.inference.mcmc.conditionals import Conditionals
from taskzoo.inference.mcmc.moves.reversible_jump import SplitProposal
from taskzoo.inference.runtime.random import transform_to_normal
from taskzoo.inference.runtime.uniforms import sample_uniforms

#: How often a step may be halved after warm-up. Warm-up tunes the undivided step.
_MAX_HALVINGS = 5


class ChainState(NamedTuple):
    #: PRNG key data, whose second word is incremented by each transition.
    key: Any
    #: A flattened `LatentState`.
    vector: Float[Any, " state"]
    labels: Int[Any, " task"]
    dual_averaging: DualAveragingState
    #: The sums over transitions of the arguments of `build_expansion`. Unused for conjugate likelihoods.
    expansion_sums: Float[Any, "4 ..."]
    #: The largest number of occupied clusters since this was last reset.
    peak_cluster_count: Any


class KernelParameters(NamedTuple):
    """The settings that can change without recompilation."""

    depth_limit: int
    target_accept: float
    thinning: int = 1
    is_warmup: bool = False
    #: Whether the blocked Gibbs update and the sweeps run.
    updates_labels: bool = True
    #: The probability of attempting the Laplace split-merge move.
    laplace_probability: float = 1.0
    #: For the reversible-jump move. None if that does not apply.
    split_proposal: SplitProposal | None = None


class BufferSizes(NamedTuple):
    """The settings that determine array shapes in the compiled program."""

    draw_count: int
    sweep_count: int
    max_depth: int


class TransitionInfo(NamedTuple):
    draw: Draws
    #: The fields of `TrajectoryStats`, "lp" and "step_size".
    stats: dict[str, Any]
    #: The changes over the trajectory, in preconditioned coordinates. None after warm-up.
    position_change: Any
    gradient_change: Any


class LabelUpdate(NamedTuple):
    """The result of the moves that follow a trajectory."""

    #: `latents` and `labels` are the start of the next transition.
    latents: LatentState
    labels: Int[Array, " task"]
    draw: Draws
    #: The log likelihood of `draw` plus the log prior of its labels.
    log_density: Array
    peak_cluster_count: Array


class _TransitionUniforms(NamedTuple):
    normal: Float[Any, " state"]
    trajectory: Float[Any, " variate"]
    moves: Any


@dataclass(frozen=True)
class Kernel(ABC):
    """A transition kernel. Subclasses define the density of the trajectory and the moves that follow it."""

    #: Whether the tasks' potentials are constant. See `TaskLikelihood`.
    non_centered: bool = False

    @abstractmethod
    def conditions_on_labels(self, problem: Problem) -> bool:
        """Return whether the trajectories for `problem` depend on labels that can change."""

    @abstractmethod
    def get_state_shapes(self, problem: Problem) -> list[tuple[int, ...]]:
        """Return the shapes of the fields of this kernel's `LatentState` for `problem`."""

    @abstractmethod
    def count_latents(self, problem: Problem) -> int:
        """Return the number of leading entries of the state vector for `problem` that are not noise."""

    @abstractmethod
    def compute_log_density(self, problem: Problem, latents: LatentState, labels: Array) -> Array:
        """Return the log density that trajectories sample for `problem`, at `latents` and `labels`."""

    @abstractmethod
    def get_uniform_layout(self, problem: Problem, parameters: KernelParameters, sweep_count: int) -> Any:
        """Return the layout of the variates of `update_labels`, for `problem`, `parameters` and `sweep_count`."""

    @abstractmethod
    def update_labels(
        self, uniforms: Any, conditionals: Conditionals, labels: Array, parameters: KernelParameters
    ) -> LabelUpdate:
        """Return the result of the moves from `labels` under `conditionals`, with `uniforms` and `parameters`."""

    def get_sampled_mask(self, problem: Problem, labels: Array) -> Bool[Array, " state"]:
        """Return which entries of the state vector a trajectory moves, for `problem` given `labels`.

        The other entries are resampled from the standard normal distribution.
        """
        return jnp.arange(self.count_state_entries(problem)) < self.count_sampled_coordinates(problem)

    def get_step_scales(self, problem: Problem, labels: Array) -> Float[Array, " sampled"]:
        """Return a factor on the steps of each sampled coordinate of `problem`, given `labels`."""
        return jnp.ones(self.count_sampled_coordinates(problem))

    def count_state_entries(self, problem: Problem) -> int:
        """Return the length of the state vector for `problem`."""
        return sum(map(prod, self.get_state_shapes(problem)))

    def count_sampled_coordinates(self, problem: Problem) -> int:
        """Return the dimension of a trajectory for `problem`. It covers the leading entries of the state vector."""
        return self.count_latents(problem) if problem.is_conjugate else self.count_state_entries(problem)

    def unflatten_state(self, problem: Problem, vector: Any) -> LatentState:
        """Return the `LatentState` for `problem` that is stored in `vector`."""
        return LatentState.from_vector(vector, self.get_state_shapes(problem))

    def build_model(self, problem: Problem, latents: LatentState) -> ConditionalGaussianModel:
        """Return the Gaussian model of `problem` given `latents`."""
        return ConditionalGaussianModel(
            problem, latents.global_latents, latents.task_latents, non_centered=self.non_centered
        )

    def run_transition(
        self,
        problem: Problem,
        preconditioner: Preconditioner,
        state: ChainState,
        parameters: KernelParameters,
        sizes: BufferSizes,
    ) -> tuple[ChainState, TransitionInfo]:
        """Return the successor of `state` and its info, for `problem`, `preconditioner`, `parameters` and `sizes`."""
        layout = _TransitionUniforms(
            normal=state.vector.shape,
            trajectory=(count_trajectory_uniforms(sizes.max_depth),),
            moves=self.get_uniform_layout(problem, parameters, sizes.sweep_count),
        )
        uniforms: _TransitionUniforms = sample_uniforms(state.key, layout)
        # The momentum of the sampled coordinates, and the new value of the others.
        normal = transform_to_normal(uniforms.normal)
        dimension = self.count_sampled_coordinates(problem)
        is_sampled = self.get_sampled_mask(problem, state.labels)
        step_scales = self.get_step_scales(problem, state.labels)

        def get_latents(position: Array) -> LatentState:
            sampled = state.vector[:dimension] + step_scales * preconditioner.multiply(position)
            vector = jnp.where(is_sampled, jnp.pad(sampled, (0, len(normal) - dimension)), normal)
            return self.unflatten_state(problem, vector)

        adaptation = state.dual_averaging
        step_size = jnp.exp(jnp.where(parameters.is_warmup, adaptation.log_step_size, adaptation.average_log_step_size))
        momentum = jnp.where(is_sampled, normal, 0.0)[:dimension]
        if dimension:
            trajectory = sample_trajectory(
                lambda position: -self.compute_log_density(problem, get_latents(position), state.labels),
                momentum,
                step_size,
                uniforms.trajectory,
                max_depth=sizes.max_depth,
                depth_limit=parameters.depth_limit,
                max_halvings=jnp.where(parameters.is_warmup, 0, _MAX_HALVINGS),
            )
        else:
            stats = TrajectoryStats(False, parameters.target_accept, n_steps=0, tree_depth=0, energy=0.0)
            trajectory = Trajectory(momentum, momentum, stats)
        adapted = adaptation.update(parameters.target_accept - trajectory.stats.acceptance_rate)

        latents = get_latents(trajectory.position)
        model = self.build_model(problem, latents)
        update = self.update_labels(uniforms.moves, Conditionals(problem, model, latents), state.labels, parameters)
        expansion_sums = state.expansion_sums
        if not problem.is_conjugate:
            eta = model.likelihood.compute_linear_predictor(update.draw.coef.T)
            derivatives = differentiate_log_kernel(problem.model.resolved_likelihood, problem.rows, eta)
            expansion_sums += jnp.stack([eta, *derivatives])

        next_state = ChainState(
            key=state.key + np.array([0, 1], np.uint32),
            vector=flatten_state(update.latents),
            labels=update.labels,
            dual_averaging=jax.tree.map(lambda *pair: jnp.where(parameters.is_warmup, *pair), adapted, adaptation),
            expansion_sums=expansion_sums,
            peak_cluster_count=jnp.maximum(update.peak_cluster_count, state.peak_cluster_count),
        )
        all_stats = trajectory.stats._asdict() | {"lp": update.log_density, "step_size": step_size}
        return next_state, TransitionInfo(update.draw, all_stats, trajectory.position, trajectory.gradient_change)
