"""Selection and branching over pytrees, inside compiled programs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array


def select_tree[T](condition: Any, if_true: T, if_false: T) -> T:
    """Return `jnp.where(condition, a, b)` for each pair of leaves of `if_true` and `if_false`."""
    condition = jax.lax.optimization_barrier(condition)
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def index_tree[T](stacked: T, index: Array | int) -> T:
    """Return entry `index` of each array in `stacked`. A first axis of length one is broadcast."""
    return jax.tree.map(lambda leaf: leaf[index if len(leaf) > 1 else 0], stacked)


def apply_proposal_if[T](condition: Array, propose: Callable[[], tuple[Array, T]], state: T) -> T:
    """Return the proposal if `condition` is true and it is accepted, and `state` otherwise.

    `propose()` returns `(is_accepted, proposal)`. Under `vmap`, `lax.cond` evaluates both branches, so
    `condition` is reduced over the batch axis: `propose` is skipped when it is false in every chain.
    """

    def evaluate_proposal() -> T:
        is_accepted, proposal = propose()
        return select_tree(condition & is_accepted, proposal, state)

    return jax.lax.cond(_reduce_any_over_batch(condition), evaluate_proposal, lambda: state)


_reduce_any_over_batch = custom_vmap(lambda condition: condition)
_reduce_any_over_batch.def_vmap(lambda _size, _batched, condition: (condition.any(), False))
