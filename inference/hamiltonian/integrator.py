"""A step of Hamiltonian dynamics that is subdivided where the curvature is too large for the step size.

This is the within-orbit adaptation of Bou-Rabee, Carpenter, Kleppe and Liu (2025). A step takes 1, 2, 4, ... leapfrog
steps: the fewest that keep the energy error within a tolerance. It is valid only if the reverse step would take as
many, which makes it reversible. So one step size serves both the wide and the narrow end of a funnel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from taskzoo.inference.runtime.control_flow import select_tree

#: A step with a larger absolute energy error is subdivided.
_ENERGY_TOLERANCE = 2.0


class IntegratorState(NamedTuple):
    #: The position, the momentum and the gradient of the potential energy, stacked so that one operation copies them.
    vectors: Float[Array, "3 x"]
    energy: Any

    @property
    def momentum(self) -> Float[Array, " x"]:
        return self.vectors[1]


class IntegratorStep(NamedTuple):
    end: IntegratorState
    is_reversible: Any
    gradient_count: Any


class _Search(NamedTuple):
    #: The next attempt takes 2^halvings leapfrog steps.
    halvings: Any
    is_backward: Any
    step: IntegratorStep


def take_adaptive_step(
    potential_energy: Callable[[Array], Array], start: IntegratorState, step_size: Array, max_halvings: Any
) -> IntegratorStep:
    """Return the step of total length `step_size` from `start`, in at most 2^`max_halvings` leapfrog steps.

    A `step_size` of zero only evaluates `potential_energy` and its gradient at `start`.
    """

    def take_leapfrog_step(state: IntegratorState, size: Array) -> IntegratorState:
        position, momentum, gradient = state.vectors
        momentum = momentum - size / 2 * gradient
        position = position + size * momentum
        value, gradient = jax.value_and_grad(potential_energy)(position)
        momentum = momentum - size / 2 * gradient
        return IntegratorState(jnp.stack([position, momentum, gradient]), value + momentum @ momentum / 2)

    # Forward attempts increase `halvings` until one is accurate. Backward attempts then decrease it, and the step is
    # reversible if none of them is accurate.
    def attempt_step(search: _Search) -> _Search:
        halvings, is_backward, step = search
        origin = select_tree(is_backward, step.end, start)
        leapfrog_count = 1 << halvings

        def iterate(_: Array, state: IntegratorState) -> IntegratorState:
            return take_leapfrog_step(state, jnp.where(is_backward, -step_size, step_size) / leapfrog_count)

        end = lax.fori_loop(0, leapfrog_count, iterate, origin)
        energy_error = jnp.abs(end.energy - origin.energy)
        is_accurate = (energy_error < _ENERGY_TOLERANCE) | (halvings == max_halvings) | (step_size == 0)
        step = IntegratorStep(
            end=select_tree(is_backward, step.end, end),
            is_reversible=~(is_backward & is_accurate),
            gradient_count=step.gradient_count + leapfrog_count,
        )
        is_backward = is_backward | is_accurate
        return _Search(jnp.where(is_backward, halvings - 1, halvings + 1), is_backward, step)

    initial = _Search(halvings=0, is_backward=False, step=IntegratorStep(start, is_reversible=True, gradient_count=0))
    return lax.while_loop(lambda search: (search.halvings >= 0) & search.step.is_reversible, attempt_step, initial).step
