"""Factors of covariance matrices. A diagonal block is stored as a vector, so its cost is linear in the inputs."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from taskzoo.inference.gaussian.batched_linalg import batched_matmul, transpose_batch
from taskzoo.models.law import Law


class CovarianceFactor(NamedTuple):
    """A batch of matrices L = [factor, diag(scale)], which map u to x = L u. `scale` may be empty."""

    factor: Float[Array, "x rank #n"]
    scale: Float[Array, " x_or_0 #n"]

    @classmethod
    def from_matrix(cls, matrix: Float[Array, "x u"]) -> CovarianceFactor:
        """Return L = `matrix`, as a batch of size 1."""
        return cls(factor=matrix[..., None], scale=jnp.zeros((0, 1)))

    @classmethod
    def from_distribution(cls, distribution: Law) -> CovarianceFactor:
        """Return the factors of `distribution` on a new first axis: one per cluster, or one if clusters share it."""
        factor, scale = (array[..., None] for array in distribution.get_covariance_factors())
        if distribution.source_scale is not None:
            factor = factor * distribution.source_scale.T
        return cls(factor, scale)

    @property
    def column_count(self) -> int:
        return self.factor.shape[-2] + self.scale.shape[-2]

    def prepend_columns(self, columns: Float[Array, "x column #n"]) -> CovarianceFactor:
        """Return the factor [`columns`, L]."""
        batch_size = max(columns.shape[-1], self.factor.shape[-1])
        blocks = [jnp.broadcast_to(block, (*block.shape[:2], batch_size)) for block in (columns, self.factor)]
        return CovarianceFactor(jnp.concatenate(blocks, 1), self.scale)

    def multiply(self, u: Float[Array, "u n"]) -> Float[Array, "x n"]:
        """Return L `u`."""
        rank = self.factor.shape[1]
        if not len(self.scale):
            return batched_matmul(self._squeezed_factor, u)
        return self.scale * u[rank:] + (batched_matmul(self._squeezed_factor, u[:rank]) if rank else 0)

    def multiply_transpose(self, x: Float[Array, " x *k n"]) -> Float[Array, " u *k n"]:
        """Return L' `x`."""
        if not len(self.scale):
            return batched_matmul(transpose_batch(self._squeezed_factor), x)
        scaled = (self.scale if x.ndim == 2 else self.scale[:, None]) * x
        if not self.factor.shape[1]:
            return scaled
        return jnp.concatenate([batched_matmul(transpose_batch(self._squeezed_factor), x), scaled])

    @property
    def _squeezed_factor(self) -> Array:
        """`factor` without a batch axis of size 1, which lets `batched_matmul` use one BLAS call."""
        return self.factor[..., 0] if self.factor.shape[-1] == 1 else self.factor
