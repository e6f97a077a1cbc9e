"""Linear algebra on batches of small matrices, with the batch axis last.

With the batch axis last, every operation is a loop over long contiguous vectors. On a CPU that is several times
faster than one LAPACK call per small matrix. Large matrices do use LAPACK and BLAS.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from taskzoo.inference.runtime.compilation import has_accelerator

#: Matrices with at least this many rows use LAPACK and BLAS.
LAPACK_MIN_SIZE = 24
#: Up to this inner dimension, a matrix product is fastest if XLA fuses it with the adjacent operations.
_MAX_FUSED_SIZE = 3
#: A batch with more elements than this exceeds a CPU's cache, and is processed in tiles of `_TILE_SIZE` members.
_MAX_UNTILED_ELEMENTS = 2**16
_TILE_SIZE = 128


def transpose_batch(a: Float[Array, "i j n"]) -> Float[Array, "j i n"]:
    """Return the transpose of every matrix in `a`."""
    return a.swapaxes(0, 1)


def batched_matmul(a: Float[Array, "i j *n"], b: Float[Array, " j *k n"]) -> Float[Array, " i *k n"]:
    """Return `a b` for a batch `b` of vectors or matrices. A two-dimensional `a` is broadcast over the batch."""
    if a.ndim == 2:
        if max(a.shape) >= LAPACK_MIN_SIZE or b.ndim > 3:
            return jnp.tensordot(a, b, 1)
        return batched_matmul(a[..., None], b)
    if b.ndim == 2:
        return (a * b).sum(1)
    if min(len(a), b.shape[1]) >= LAPACK_MIN_SIZE:
        return jnp.einsum("ijn,jkn->ikn", a, b)
    return _multiply_matrices(a, b) if a.shape[1] <= _MAX_FUSED_SIZE else _multiply_unfused(a, b)


def _multiply_matrices(a: Float[Array, "i j #n"], b: Float[Array, "j k #n"]) -> Float[Array, "i k n"]:
    return (a[:, :, None] * b).sum(1)


def _multiply_with_barriers(a: Float[Array, "i j #n"], b: Float[Array, "j k #n"]) -> Float[Array, "i k n"]:
    """Without barriers, XLA fuses the product with the adjacent operations into a loop that does not vectorize."""
    return optimization_barrier(_multiply_matrices(optimization_barrier(a), optimization_barrier(b)))


def _multiply_unfused_backward(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, ...]:
    a, b = operands
    a_cotangent = _multiply_with_barriers(cotangent, transpose_batch(b))
    b_cotangent = _multiply_with_barriers(transpose_batch(a), cotangent)
    return sum_if_broadcast(a_cotangent, a), sum_if_broadcast(b_cotangent, b)


_multiply_unfused = jax.custom_vjp(_multiply_with_barriers)
_multiply_unfused.defvjp(lambda a, b: (_multiply_with_barriers(a, b), (a, b)), _multiply_unfused_backward)


def sum_if_broadcast(cotangent: Array, operand: Array) -> Array:
    """Return `cotangent`, summed over the batch axis if `operand` was broadcast along that axis."""
    return cotangent if cotangent.shape == operand.shape else cotangent.sum(-1, keepdims=True)


def map_in_tiles[T](function: Callable[..., T], *batches: Any) -> T:
    """Return `function(*batches)`, evaluated in tiles of the batch axis if `batches` exceed a CPU's cache.

    `function` must treat the members of a batch independently. Arrays with a batch size of 1 are broadcast.
    """
    leaves, structure = jax.tree.flatten(batches)
    batch_size = max(leaf.shape[-1] for leaf in leaves)
    if max(leaf.size for leaf in leaves) <= _MAX_UNTILED_ELEMENTS or batch_size % _TILE_SIZE or has_accelerator():
        return function(*batches)

    def evaluate_tile(tile: list[Any]) -> T:
        tile_leaves = [leaf if tiled is None else tiled for leaf, tiled in zip(leaves, tile, strict=True)]
        return function(*jax.tree.unflatten(structure, tile_leaves))

    def merge_tiles(tiled: Array) -> Array:
        return jnp.moveaxis(tiled, 0, -2).reshape(*tiled.shape[1:-1], batch_size)

    tiles = [
        jnp.moveaxis(leaf.reshape(*leaf.shape[:-1], -1, _TILE_SIZE), -2, 0) if leaf.shape[-1] > 1 else None
        for leaf in leaves
    ]
    return jax.tree.map(merge_tiles, jax.lax.map(evaluate_tile, tiles))


def batched_outer(a: Float[Array, "i j n"], b: Float[Array, "k j n"]) -> Float[Array, "i k n"]:
    """Return `a b'` for every pair of matrices in `a` and `b`."""
    return jnp.einsum("ijn,kjn->ikn", a, b) if min(len(a), len(b)) >= LAPACK_MIN_SIZE else (a[:, None] * b).sum(2)


def make_batched_identity(size: int) -> np.ndarray:
    """Return the identity matrix with `size` rows, as a batch of size 1."""
    return np.eye(size)[:, :, None]


def _get_diagonal(a: Float[Array, "i i n"]) -> Float[Array, "i n"]:
    return jax.lax.slice_in_dim(a.reshape(len(a) ** 2, a.shape[2]), 0, len(a) ** 2, len(a) + 1)


def sum_log_diagonal(a: Float[Array, "i i n"]) -> Float[Array, " n"]:
    """Return the sum of the logarithms of the diagonal of every matrix in `a`."""
    return jnp.log(_get_diagonal(a)).sum(0)


def _invert_cholesky(a: Float[Array, "i i n"]) -> Float[Array, "i i n"]:
    """Return the inverse Cholesky factor of `a`: the lower triangular W with W a W' = I, so that a^-1 = W'W."""
    size = len(a)
    if size == 0:
        return a
    if size >= LAPACK_MIN_SIZE:
        cholesky = jnp.linalg.cholesky(jnp.moveaxis(a, -1, 0))
        identity = jnp.broadcast_to(jnp.eye(size), cholesky.shape)
        return jnp.moveaxis(solve_triangular(cholesky, identity, lower=True), 0, -1)
    index = np.arange(size)[:, None]

    # In-place Gaussian elimination. The eliminated columns store the same row operations applied to the identity,
    # and the diagonal stores the pivots.
    def eliminate_column(k: Array, matrix: Array) -> Array:
        row = jax.lax.dynamic_index_in_dim(matrix, k, keepdims=False)
        multiplier = jnp.where(index > k, row / jax.lax.dynamic_index_in_dim(row, k), 0.0)[:, None]
        return jnp.where((index[:, None] > k) & (index == k), -multiplier, matrix - multiplier * row)

    eliminated = jax.lax.fori_loop(0, size - 1, eliminate_column, a) if size > 1 else a
    pivots = _get_diagonal(eliminated)[:, None]
    is_below_diagonal = np.tri(size, k=-1, dtype=bool)[:, :, None]
    unit_triangle = jnp.where(is_below_diagonal, eliminated, make_batched_identity(size))
    return unit_triangle * optimization_barrier(jax.lax.rsqrt(pivots))


def _invert_cholesky_backward(w: Array, cotangent: Array) -> tuple[Array]:
    # dW = -(mask * (W da W')) W, where `mask` keeps the lower triangle and half of the diagonal.
    mask = np.tri(len(w))[:, :, None] - make_batched_identity(len(w)) / 2
    w_transpose = transpose_batch(w)
    masked_cotangent = -mask * batched_matmul(cotangent, w_transpose)
    return (batched_matmul(w_transpose, batched_matmul(masked_cotangent, w)),)


invert_cholesky = jax.custom_vjp(_invert_cholesky)
invert_cholesky.defvjp(lambda a: (_invert_cholesky(a),) * 2, _invert_cholesky_backward)
