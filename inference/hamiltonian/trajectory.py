"""One No-U-Turn trajectory (Hoffman and Gelman, 2014), with multinomial sampling (Betancourt, 2017).

It is a single loop over the leaves of the tree, of which the start is leaf 0. So the gradient appears in the
compiled program once, which halves the compilation time compared with nested loops.
Doubling d holds the leaves 2^d to 2^(d+1) - 1, and leaf n ends one subtree for each trailing one of its binary digits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from taskzoo.inference.hamiltonian.integrator import IntegratorState, take_adaptive_step
from taskzoo.inference.runtime.control_flow import index_tree, select_tree
from taskzoo.inference.runtime.uniforms import count_uniforms, split_uniforms

#: A larger energy error is a divergence.
_MAX_ENERGY_ERROR = 1000.0


class TrajectoryStats(NamedTuple):
    """The sampler statistics of a trajectory, under ArviZ's names."""

    diverging: Any
    acceptance_rate: Any
    #: The number of gradient evaluations, excluding the one at the start.
    n_steps: Any
    tree_depth: Any
    energy: Any


class Trajectory(NamedTuple):
    position: Float[Array, " x"]
    #: The gradient of the potential energy at `position`, minus the gradient at the start.
    gradient_change: Float[Array, " x"]
    stats: TrajectoryStats


class _TrajectoryUniforms(NamedTuple):
    leaf_selection: Float[Any, " leaf"]
    direction: Float[Any, " doubling"]
    subtree_selection: Float[Any, " doubling"]


class _Tree(NamedTuple):
    #: The index of the next leaf.
    leaf: Any
    gradient_count: Any
    #: The end that is being extended, stacked on the opposite end.
    ends: IntegratorState
    #: Negative while the trajectory is extended backward in time.
    step_size: Any
    momentum_sum: Float[Array, " x"]
    #: For each incomplete subtree, the momentum at its first leaf, and `momentum_sum` including half of that momentum.
    checkpoints: Float[Array, "depth 2 x"]
    #: The concatenated position, gradient and energy of leaf 0, of the leaf sampled from the current doubling, and of
    #: the leaf sampled from the completed doublings.
    start: Float[Array, " 2*x+1"]
    candidate: Float[Array, " 2*x+1"]
    sample: Float[Array, " 2*x+1"]
    #: The log of the summed weights of the leaves in the current doubling, and in the completed doublings.
    log_new_weight: Any
    log_old_weight: Any
    acceptance_sum: Any
    is_diverging: Any
    is_done: Any


def _get_uniform_layout(max_depth: int) -> _TrajectoryUniforms:
    return _TrajectoryUniforms(
        leaf_selection=(2**max_depth,), direction=(max_depth + 1,), subtree_selection=(max_depth + 1,)
    )


def count_trajectory_uniforms(max_depth: int) -> int:
    """Return the number of uniform variates that `sample_trajectory` takes for `max_depth`."""
    return count_uniforms(_get_uniform_layout(max_depth))


def sample_trajectory(
    potential_energy: Callable[[Array], Array],
    momentum: Array,
    step_size: Array,
    uniform: Array,
    max_depth: int,
    depth_limit: Any,
    max_halvings: Any,
) -> Trajectory:
    """Return a draw from the trajectory of `potential_energy` from the origin, under the identity mass matrix.

    Args:
        momentum: the initial momentum, which is standard normal.
        step_size: the integration time between two leaves.
        uniform: `count_trajectory_uniforms(max_depth)` independent uniform variates.
        max_depth: the static upper bound of `depth_limit`, which sets the sizes of buffers.
        depth_limit: the tree has at most 2^`depth_limit` leaves.
        max_halvings: see `take_adaptive_step`.
    """
    dimension = len(momentum)
    uniforms: _TrajectoryUniforms = split_uniforms(uniform, _get_uniform_layout(max_depth))

    def add_leaf(tree: _Tree) -> _Tree:
        leaf = tree.leaf
        depth = 32 - lax.clz(leaf)
        starts_doubling = leaf & (leaf - 1) == 0
        ends_doubling = leaf & (leaf + 1) == 0
        is_reversed = starts_doubling & (uniforms.direction[depth] < 0.5)
        ends = jax.tree.map(lambda pair: jnp.where(is_reversed, pair[::-1], pair), tree.ends)
        front = index_tree(ends, 0)
        rear = index_tree(ends, 1)
        step_size = jnp.where(is_reversed, -tree.step_size, tree.step_size)
        # Under `vmap`, a finished chain keeps iterating with the others, and must not cause steps to be subdivided.
        is_active = (leaf > 0) & ~tree.is_done
        step = take_adaptive_step(potential_energy, front, jnp.where(is_active, step_size, 0.0), max_halvings)
        position, momentum, gradient = step.end.vectors
        current = jnp.concatenate([position, gradient, step.end.energy[None]])
        start = jnp.where(leaf > 0, tree.start, current)
        energy_error = jnp.where(leaf > 0, jnp.nan_to_num(current[-1] - start[-1], nan=jnp.inf, neginf=jnp.inf), 0.0)

        # The checkpoints form a stack, whose height is the number of ones in `leaf`. Entry 0 is for the entire tree.
        midpoint_sum = tree.momentum_sum + momentum / 2
        height = lax.population_count(leaf)
        checkpoints = tree.checkpoints.at[0].set(jnp.stack([rear.momentum, rear.momentum / 2]))
        checkpoint_index = jnp.where(leaf & 1, max_depth + 1, height)
        checkpoints = checkpoints.at[checkpoint_index].set(jnp.stack([momentum, midpoint_sum]))
        lowest_level = height - lax.population_count(leaf & ~(leaf + 1))

        def has_no_u_turn(level: Array) -> Array:
            first_momentum, previous_sum = checkpoints[level]
            subtree_sum = midpoint_sum - previous_sum
            return (level >= lowest_level) & (subtree_sum @ first_momentum > 0) & (subtree_sum @ momentum > 0)

        u_turn_level = lax.while_loop(has_no_u_turn, lambda level: level - 1, height - 1)
        has_u_turn = u_turn_level >= lowest_level
        is_diverging = energy_error > _MAX_ENERGY_ERROR
        is_invalid = is_diverging | ~step.is_reversible | (has_u_turn & (u_turn_level > 0))

        log_new_weight = jnp.logaddexp(jnp.where(starts_doubling, -jnp.inf, tree.log_new_weight), -energy_error)
        is_leaf_selected = jnp.log(uniforms.leaf_selection[leaf]) < -energy_error - log_new_weight
        candidate = jnp.where(is_leaf_selected, current, tree.candidate)
        is_subtree_selected = jnp.log(uniforms.subtree_selection[depth]) < log_new_weight - tree.log_old_weight
        log_total_weight = jnp.logaddexp(tree.log_old_weight, log_new_weight)
        return _Tree(
            leaf=leaf + 1,
            gradient_count=tree.gradient_count + step.gradient_count,
            ends=jax.tree.map(lambda *pair: jnp.stack(pair), step.end, select_tree(leaf > 0, rear, step.end)),
            step_size=step_size,
            momentum_sum=midpoint_sum + momentum / 2,
            checkpoints=checkpoints,
            start=start,
            candidate=candidate,
            sample=jnp.where(ends_doubling & ~is_invalid & is_subtree_selected, candidate, tree.sample),
            log_new_weight=log_new_weight,
            log_old_weight=jnp.where(ends_doubling, log_total_weight, tree.log_old_weight),
            acceptance_sum=tree.acceptance_sum + jnp.exp(jnp.minimum(-energy_error, 0.0)),
            is_diverging=is_diverging,
            is_done=is_invalid | has_u_turn | (ends_doubling & (depth >= depth_limit)),
        )

    zeros = jnp.zeros(dimension)
    empty_leaf = jnp.zeros(2 * dimension + 1)
    # `gradient_count` and `acceptance_sum` start at -1 to exclude leaf 0.
    initial = _Tree(
        leaf=jnp.int32(0),
        gradient_count=-1,
        ends=IntegratorState(jnp.tile(jnp.stack([zeros, momentum, zeros]), (2, 1, 1)), jnp.zeros(2)),
        step_size=step_size,
        momentum_sum=zeros,
        checkpoints=jnp.zeros((max_depth + 2, 2, dimension)),
        start=empty_leaf,
        candidate=empty_leaf,
        sample=empty_leaf,
        log_new_weight=0.0,
        log_old_weight=-jnp.inf,
        acceptance_sum=-1.0,
        is_diverging=False,
        is_done=False,
    )
    tree = lax.while_loop(lambda tree: ~tree.is_done, add_leaf, initial)
    step_count = tree.leaf - 1
    stats = TrajectoryStats(
        diverging=tree.is_diverging,
        acceptance_rate=tree.acceptance_sum / step_count,
        n_steps=tree.gradient_count,
        tree_depth=(32 - lax.clz(step_count)).astype(int),
        energy=tree.sample[-1],
    )
    return Trajectory(tree.sample[:dimension], (tree.sample - tree.start)[dimension:-1], stats)
