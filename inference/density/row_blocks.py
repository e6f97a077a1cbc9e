"""Rows packed into blocks of equal size, each within one task, so that unbalanced tasks need little padding.

The axis "block_row" indexes the rows within a block.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from jaxtyping import Array, Bool, Float, Int

from taskzoo.inference.gaussian.batched_linalg import LAPACK_MIN_SIZE, batched_matmul, sum_if_broadcast, transpose_batch
from taskzoo.inference.gaussian.low_rank_potential import AnyPotential, LowRankPotential
from taskzoo.inference.gaussian.potential import GaussianPotential
from taskzoo.models.likelihoods import Likelihood
from taskzoo.models.standardized import StandardizedData

#: The overhead of one block, as an equivalent number of rows.
_BLOCK_OVERHEAD = 4
#: XLA vectorizes sums of up to this many terms. Longer sums are split into chunks of `_SUM_CHUNK_SIZE` terms.
_MAX_VECTORIZED_TERMS = 24
_SUM_CHUNK_SIZE = 8
#: Above this many pairwise products of inputs, the Gram matrix uses BLAS, which does not materialize them.
_MAX_MATERIALIZED_PRODUCTS = 2**25


class TaylorExpansion(NamedTuple):
    """Each row's log likelihood at unit noise, as value + gradient eta - negative_hessian eta^2 / 2."""

    negative_hessian: Float[Array, "block_row block"]
    gradient: Float[Array, "block_row block"]
    value: Float[Array, "block_row block"]

    def evaluate(self, eta: Float[Array, "block_row block"]) -> Float[Array, "block_row block"]:
        """Return the expansion at the linear predictor `eta`."""
        return self.value + eta * (self.gradient - 0.5 * self.negative_hessian * eta)


class RowBlocks(eqx.Module):
    """The rows of all tasks in blocks. Every task has at least one block, and `mask` is false on padding."""

    x: Float[Array, "input block_row block"]
    shared_x: Float[Array, "shared block_row block"]
    y: Float[Array, "block_row block"]
    row_parameter: Float[Array, "block_row block"]
    log_constant: Float[Array, "block_row block"]
    mask: Bool[Array, "block_row block"]
    block_task: Int[Any, " block"]
    #: Each original row's index in the flattened (block_row, block) axes.
    flat_row_index: Int[Any, " row"]
    row_counts: Float[Any, " task"]
    task_log_constant: Float[Any, " task"]

    @classmethod
    def from_data(cls, data: StandardizedData, likelihood: Likelihood) -> RowBlocks:
        """Return the rows of `data` in blocks, with their log normalizing constants under `likelihood`."""
        task_count = data.tasks.n_tasks
        row_counts = np.bincount(data.task_index, minlength=task_count)
        block_size = _choose_block_size(row_counts, input_count=data.x.shape[1])
        block_counts = _count_blocks(row_counts, block_size)
        block_count = int(block_counts.sum())

        first_row = row_counts.cumsum() - row_counts
        first_block = block_counts.cumsum() - block_counts
        index_in_task = np.empty(len(data.y), int)
        index_in_task[np.argsort(data.task_index, kind="stable")] = np.arange(len(data.y))
        index_in_task -= first_row[data.task_index]
        block_in_task, index_in_block = np.divmod(index_in_task, block_size)
        block_index = first_block[data.task_index] + block_in_task
        flat_row_index = index_in_block * block_count + block_index

        def pack_rows(values: np.ndarray, fill_value: float = 0) -> Any:
            packed = np.full((*values.shape[1:], block_size * block_count), fill_value, values.dtype)
            packed[..., flat_row_index] = values.T
            return packed.reshape(*values.shape[1:], block_size, block_count)

        log_constant = likelihood.log_constant(data.y, data.row_parameter)
        # Pseudo-observations represent more or fewer rows than their own number.
        represented_counts = row_counts if data.row_counts is None else data.row_counts
        row_weights = represented_counts / np.maximum(row_counts, 1)
        task_log_constant = np.bincount(data.task_index, log_constant, task_count) * row_weights
        block_task = np.repeat(np.arange(task_count), block_counts)
        return cls(
            x=pack_rows(data.x),
            shared_x=pack_rows(data.shared_x),
            y=pack_rows(data.y),
            row_parameter=pack_rows(data.row_parameter, fill_value=1),
            log_constant=pack_rows(log_constant),
            mask=pack_rows(np.ones(len(data.y), bool)),
            block_task=block_task,
            flat_row_index=flat_row_index,
            row_counts=represented_counts.astype(float),
            task_log_constant=task_log_constant,
        )

    def mask_rows(self, held_out: Bool[np.ndarray, " row"]) -> RowBlocks:
        """Return the same blocks, with the original rows that `held_out` selects masked as padding."""
        mask: Any = np.array(self.mask)
        mask.flat[self.flat_row_index[held_out]] = False
        row_counts, task_log_constant = (
            np.bincount(self.block_task, (mask * values).sum(0), len(self.row_counts))
            for values in (1.0, self.log_constant)
        )
        return replace(self, mask=mask, row_counts=row_counts, task_log_constant=task_log_constant)

    @property
    def row_arrays(self) -> dict[str, Any]:
        """The fields whose last axes are (block_row, block), by name."""
        return {name: getattr(self, name) for name in ("x", "shared_x", "y", "row_parameter", "log_constant", "mask")}

    @property
    def _has_one_block_per_task(self) -> bool:
        return len(self.block_task) == len(self.row_counts)

    @property
    def is_wide(self) -> bool:
        """Whether the tasks' potentials are in Woodbury form."""
        return self._has_one_block_per_task and is_wide_data(input_count=len(self.x), max_row_count=len(self.y))

    def gather_by_block[T](self, tree: T) -> T:
        """Return `tree` with the last axis of its arrays indexed by block instead of task. Size 1 broadcasts."""
        if self._has_one_block_per_task:
            return tree
        return jax.tree.map(lambda leaf: leaf if leaf.shape[-1] == 1 else leaf[..., self.block_task], tree)

    def broadcast_to_rows(self, values: Float[Array, "*batch task"]) -> Float[Array, "*batch 1 block"]:
        """Return the tasks' `values` in a shape that broadcasts against the rows."""
        return self.gather_by_block(values)[..., None, :]

    def sum_by_task(self, values: Float[Array, "*batch block_row block"]) -> Float[Array, "*batch task"]:
        """Return the sum of `values` over each task's rows. `values` must be zero on padding."""
        block_sums = _sum_within_blocks(values)
        if self._has_one_block_per_task:
            return block_sums
        zeros = jnp.zeros((*block_sums.shape[:-1], len(self.row_counts)))
        return zeros.at[..., self.block_task].add(block_sums, indices_are_sorted=True)

    def build_potential(self, design: Float[Array, "x block_row block"], expansion: TaylorExpansion) -> AnyPotential:
        """Return each task's potential on x: the exponential of its rows' `expansion` at eta = `design`' x."""
        design = optimization_barrier(design)
        expansion = jax.tree.map(optimization_barrier, expansion)
        information_vector = self.sum_by_task(expansion.gradient * design)
        log_scale = self.sum_by_task(expansion.value)
        if self.is_wide:
            # The square root has no derivative at zero.
            weighted_design = jnp.sqrt(expansion.negative_hessian + 1e-100) * design
            return LowRankPotential(weighted_design, information_vector, log_scale).to_smaller_form()
        block_gram = _compute_block_gram(design, expansion.negative_hessian)
        return GaussianPotential(self.sum_by_task(block_gram[..., None, :]), information_vector, log_scale)


def is_wide_data(input_count: int, max_row_count: int) -> bool:
    """Return whether `input_count` is large and exceeds `max_row_count`, the number of rows of the largest task."""
    return input_count >= LAPACK_MIN_SIZE and input_count > max_row_count


def _choose_block_size(row_counts: np.ndarray, input_count: int) -> int:
    """Return the number of rows per block that minimizes padding plus overhead. Wide data get one block per task."""
    max_row_count = int(row_counts.max(initial=1))
    if is_wide_data(input_count, max_row_count):
        return max_row_count
    candidates = {2**power for power in range(9)} | {3 * 2**power for power in range(7)}
    candidates.add(_round_up_to_chunks(max_row_count))
    return min(
        sorted(candidates), key=lambda size: int(_count_blocks(row_counts, size).sum()) * (size + _BLOCK_OVERHEAD)
    )


def _count_blocks(row_counts: np.ndarray, block_size: int) -> np.ndarray:
    return np.maximum(-(-row_counts // block_size), 1)


def _round_up_to_chunks(row_count: int) -> int:
    return row_count if row_count <= _MAX_VECTORIZED_TERMS else -(-row_count // _SUM_CHUNK_SIZE) * _SUM_CHUNK_SIZE


def _sum_within_blocks(values: Float[Array, "*batch block_row block"]) -> Float[Array, "*batch block"]:
    """Return the sum of `values` over the rows of each block, in chunks if it is too long to vectorize."""
    *batch_shape, block_size, block_count = values.shape
    if block_size <= _MAX_VECTORIZED_TERMS or block_size % _SUM_CHUNK_SIZE:
        return values.sum(-2)
    chunk_sums = values.reshape(*batch_shape, -1, _SUM_CHUNK_SIZE, block_count).sum(-2)
    return _sum_within_blocks(optimization_barrier(chunk_sums))


@jax.custom_vjp
def compute_block_predictor(
    x: Float[Array, "input block_row block"], coef: Float[Array, "input 1 #block"]
) -> Float[Array, "block_row block"]:
    """Return the dot product of each row's inputs `x` and its block's coefficients `coef`."""
    return (x * coef).sum(0)


def _compute_block_predictor_forward(x: Array, coef: Array) -> tuple[Array, tuple[Array, Array]]:
    return optimization_barrier((x * optimization_barrier(coef)).sum(0)), (x, coef)


def _compute_block_predictor_backward(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, coef = operands
    cotangent = optimization_barrier(cotangent)
    coef_cotangent = _sum_within_blocks(x * cotangent)[:, None]
    return coef * cotangent, sum_if_broadcast(coef_cotangent, coef)


compute_block_predictor.defvjp(_compute_block_predictor_forward, _compute_block_predictor_backward)


def _sum_outer_products(
    x: Float[Array, "x block_row block"], weight: Float[Array, "block_row block"]
) -> Float[Array, "x x block"]:
    """Return the sum of `weight` x x' over the rows of each block."""
    if len(x) >= LAPACK_MIN_SIZE or len(x) * x.size > _MAX_MATERIALIZED_PRODUCTS:
        return jnp.einsum("isb,jsb->ijb", weight * x, x)
    return _sum_within_blocks(optimization_barrier(weight * x)[:, None] * x)


def _compute_block_gram_backward(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, weight = operands
    product = batched_matmul(cotangent + transpose_batch(cotangent), x)
    return weight * product, (x * product).sum(0) / 2


_compute_block_gram = jax.custom_vjp(_sum_outer_products)
_compute_block_gram.defvjp(
    lambda x, weight: (_sum_outer_products(x, weight), (x, weight)), _compute_block_gram_backward
)


def differentiate_log_kernel(likelihood: Likelihood, rows: RowBlocks, eta: Array) -> tuple[Array, Array, Array]:
    """Return the log kernel of `likelihood` for `rows` at `eta`, its first derivative, and minus its second.

    All three are zero on padding.
    """

    def compute_log_kernel(eta: Array) -> Array:
        return jnp.where(rows.mask, likelihood.log_kernel(rows.y, eta, rows.row_parameter), 0.0)

    compute_gradient = jax.grad(lambda eta: compute_log_kernel(eta).sum())
    gradient, hessian = jax.jvp(compute_gradient, (eta,), (jnp.ones_like(eta),))
    return compute_log_kernel(eta), gradient, -hessian


def build_expansion(eta: Any, value: Any, gradient: Any, negative_hessian: Any) -> TaylorExpansion:
    """Return the quadratic function that has `value`, `gradient` and `negative_hessian` at `eta`."""
    return TaylorExpansion(
        negative_hessian=negative_hessian,
        gradient=gradient + negative_hessian * eta,
        value=value - eta * (gradient + 0.5 * negative_hessian * eta),
    )
