"""Gaussian potentials of tasks with fewer rows than coefficients, in Woodbury form.

The precision D D' is never formed. With m rows, only the m by m matrix I + D'D is factorized, so the cost is
linear in the number of coefficients.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from taskzoo.inference.gaussian.batched_linalg import batched_matmul, batched_outer, sum_log_diagonal, transpose_batch
from taskzoo.inference.gaussian.covariance_factor import CovarianceFactor
from taskzoo.inference.gaussian.potential import GaussianPotential


class LowRankPotential(NamedTuple):
    """The counterpart of `GaussianPotential` for the precision D D', where D is `design`."""

    design: Float[Array, "x row n"]
    information_vector: Float[Array, "x n"]
    log_scale: Float[Array, " n"]

    def multiply_precision(self, x: Float[Array, " x *k #n"]) -> Float[Array, " x *k n"]:
        """Return D D' `x`."""
        return batched_matmul(self.design, batched_matmul(transpose_batch(self.design), x))

    def multiply_precision_columns(self, matrix: Float[Array, "x k"]) -> Float[Array, "x k n"]:
        """Return D D' `matrix`, where the batch shares `matrix`."""
        return batched_matmul(self.design, transpose_batch(batched_matmul(matrix.T, self.design)))

    def evaluate_log(self, x: Float[Array, " x #n"]) -> Float[Array, " n"]:
        """Return the logarithm of the potential at `x`."""
        affine_term = self.log_scale + (x * self.information_vector).sum(0)
        projection = batched_matmul(transpose_batch(self.design), x)
        return affine_term - 0.5 * (projection**2).sum(0)

    def translate_origin(self, origin: Float[Array, " x #n"]) -> LowRankPotential:
        """Return the potential as a function of x - `origin`."""
        return LowRankPotential(
            design=self.design,
            information_vector=self.information_vector - self.multiply_precision(origin),
            log_scale=self.evaluate_log(origin),
        )

    def compose_linear(self, factor: CovarianceFactor) -> GaussianPotential | LowRankPotential:
        """Return the potential as a function of u, where x = `factor` u."""
        return LowRankPotential(
            design=factor.multiply_transpose(self.design),
            information_vector=factor.multiply_transpose(self.information_vector),
            log_scale=self.log_scale,
        ).to_smaller_form()

    def to_smaller_form(self) -> GaussianPotential | LowRankPotential:
        """Return this potential if it has fewer rows than dimensions, and its dense form otherwise."""
        dimension, row_count, _ = self.design.shape
        if dimension > row_count:
            return self
        return GaussianPotential(batched_outer(self.design, self.design), self.information_vector, self.log_scale)

    def temper(self, variance: Float[Array, " n"]) -> LowRankPotential:
        """Return the potential to the power 1 / `variance`."""
        return LowRankPotential(
            design=self.design * variance**-0.5,
            information_vector=self.information_vector / variance,
            log_scale=self.log_scale / variance,
        )

    def compute_conditional(self) -> LowRankConditional:
        """Return the normalized product of the potential and the standard normal density."""
        rows = transpose_batch(self.design)
        cholesky = jnp.linalg.cholesky(jnp.eye(len(rows)) + jnp.moveaxis(batched_outer(rows, rows), -1, 0))
        # `whiten` reads the first two fields only. The other two are placeholders until it has run.
        conditional = LowRankConditional(
            design=self.design,
            cholesky=jnp.moveaxis(cholesky, 0, -1),
            whitened_mean=self.information_vector,
            log_evidence=self.log_scale,
        )
        whitened_mean = conditional.whiten(self.information_vector)
        log_evidence = self.log_scale + 0.5 * (whitened_mean**2).sum(0) + conditional.log_det_scale
        return conditional._replace(whitened_mean=whitened_mean, log_evidence=log_evidence)

    def compute_log_evidence(self) -> Float[Array, " n"]:
        """Return the log expectation of the potential under the standard normal distribution."""
        return self.compute_conditional().log_evidence


class LowRankConditional(NamedTuple):
    """The counterpart of `GaussianConditional` with W = I - D (S + I)'^-1 S^-1 D', where S S' = I + D'D.

    D is `design` and S is `cholesky`. W'W is the inverse of I + D D' (Andrews, 1968), as it is for an inverse
    Cholesky factor.
    """

    design: Float[Array, "u row n"]
    cholesky: Float[Array, "row row n"]
    whitened_mean: Float[Array, "u n"]
    log_evidence: Float[Array, " n"]

    @property
    def log_det_scale(self) -> Float[Array, " n"]:
        """log det W."""
        return -sum_log_diagonal(self.cholesky)

    def whiten(self, u: Float[Array, " u *k n"]) -> Float[Array, " u *k n"]:
        """Return W `u`."""
        return self._subtract_low_rank_term(u, right_shift=0.0, left_shift=1.0)

    def unwhiten(self, whitened: Float[Array, "u n"]) -> Float[Array, "u n"]:
        """Return W' `whitened`."""
        return self._subtract_low_rank_term(whitened, right_shift=1.0, left_shift=0.0)

    def transform_noise(self, noise: Float[Array, " u #n"] | float = 0.0) -> Float[Array, "u n"]:
        """Return the draw of u for the standard normal `noise`. The default gives the mean."""
        return self.unwhiten(self.whitened_mean + noise)

    def _subtract_low_rank_term(self, u: Array, *, right_shift: float, left_shift: float) -> Array:
        """Return u - D (S + `left_shift` I)'^-1 (S + `right_shift` I)^-1 D'u."""
        cholesky = jnp.moveaxis(self.cholesky, -1, 0)
        projection = batched_matmul(transpose_batch(self.design), u)
        row_count = len(projection)
        solution = jnp.moveaxis(projection if u.ndim == 3 else projection[:, None], -1, 0)
        solution = solve_triangular(cholesky + right_shift * jnp.eye(row_count), solution, lower=True)
        solution = solve_triangular(cholesky + left_shift * jnp.eye(row_count), solution, lower=True, trans=1)
        return u - batched_matmul(self.design, jnp.moveaxis(solution, 0, -1).reshape(projection.shape))


type AnyPotential = GaussianPotential | LowRankPotential
