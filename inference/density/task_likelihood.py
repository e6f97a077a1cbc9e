"""Each task's likelihood as a function of its coefficients."""

import jax.numpy as jnp
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from taskzoo.inference.density.problem import Problem
from taskzoo.inference.density.row_blocks import TaylorExpansion, compute_block_predictor
from taskzoo.inference.gaussian.convolution import convolve_potential
from taskzoo.inference.gaussian.covariance_factor import CovarianceFactor
from taskzoo.inference.gaussian.low_rank_potential import AnyPotential, LowRankPotential
from taskzoo.inference.gaussian.potential import GaussianPotential
from taskzoo.models.program import Population


class TaskLikelihood:
    """The likelihood of each task's coefficients given `population`, and a Gaussian potential that approximates it.

    Args:
        expansion: the Taylor expansion that defines the potential. By default `problem.expansion`.
        non_centered: whether the potential is constant instead, which gives the non-centered parameterization.
    """

    def __init__(
        self,
        problem: Problem,
        population: Population,
        expansion: TaylorExpansion | None = None,
        *,
        non_centered: bool = False,
    ) -> None:
        self.problem = problem
        self.population = population
        self.rows = problem.rows
        self.noise = jnp.broadcast_to(population.noise, problem.n_tasks)
        self.inputs = self.rows.x
        self.offset = compute_block_predictor(self.rows.shared_x, population.shared[:, None, None])
        if problem.model.hidden is not None and population.hidden is not None:
            self.inputs = problem.model.hidden(population.hidden, self.rows.x)
        #: The potential before it is tempered by the noise variance, and without `log_normalizer`.
        self.unit_noise_potential = self._build_flat_potential() if non_centered else self._build_potential(expansion)
        #: The terms of the log likelihood that do not depend on the coefficients.
        self.log_normalizer = self.rows.task_log_constant - self.rows.row_counts * jnp.log(population.noise)
        self.potential = self._add_log_normalizer(self.unit_noise_potential.temper(self.noise**2))

    def convolve_potential(
        self, mean: Float[Array, "input task"], factor: CovarianceFactor
    ) -> GaussianPotential | None:
        """Return the potential on an offset d, where the coefficients are N(`mean` + d, `factor` `factor`').

        Return None unless both `factor` and the potential are dense and of full rank: `TaskMessage` is cheaper then.
        """
        potential = self.unit_noise_potential
        if isinstance(potential, LowRankPotential) or len(factor.scale) or factor.column_count < len(mean):
            return None
        convolved = convolve_potential(potential.translate_origin(mean), factor.factor, self.population.noise)
        return self._add_log_normalizer(convolved)

    def compute_linear_predictor(self, coef: Float[Array, "input task"]) -> Float[Array, "row block"]:
        """Return each row's linear predictor under the tasks' coefficients `coef`."""
        return compute_block_predictor(self.inputs, self.rows.broadcast_to_rows(coef)) + self.offset

    def compute_row_log_likelihood(self, eta: Float[Array, "row block"]) -> Float[Array, "row block"]:
        """Return each row's log likelihood at the linear predictor `eta`, and zero for padding."""
        rows = self.rows
        log_kernel = self._compute_log_kernel(eta)
        # Only conjugate likelihoods have a noise other than one.
        if not self.problem.is_conjugate:
            return jnp.where(rows.mask, log_kernel + rows.log_constant, 0.0)
        noise = rows.broadcast_to_rows(self.noise)
        return jnp.where(rows.mask, log_kernel / noise**2 + rows.log_constant - jnp.log(noise), 0.0)

    def compute_log_likelihood(self, coef: Float[Array, "input task"]) -> Float[Array, " task"]:
        """Return each task's log likelihood at its coefficients `coef`."""
        if self.problem.is_conjugate:
            return self.potential.evaluate_log(coef)
        rows = self.rows
        log_kernel = self._compute_log_kernel(self.compute_linear_predictor(coef))
        return rows.sum_by_task(optimization_barrier(jnp.where(rows.mask, log_kernel, 0.0))) + rows.task_log_constant

    def compute_log_likelihood_residual(self, coef: Float[Array, "input task"]) -> Float[Array, " task"]:
        """Return each task's log likelihood minus its log potential, at its coefficients `coef`."""
        return self.compute_log_likelihood(coef) - self.potential.evaluate_log(coef)

    def _compute_log_kernel(self, eta: Array) -> Array:
        return self.problem.model.resolved_likelihood.log_kernel(self.rows.y, eta, self.rows.row_parameter)

    def _add_log_normalizer[P: AnyPotential](self, potential: P) -> P:
        return potential._replace(log_scale=potential.log_scale + self.log_normalizer)  # type: ignore[return-value]

    def _build_flat_potential(self) -> LowRankPotential:
        input_count = len(self.inputs)
        task_count = self.problem.n_tasks
        return LowRankPotential(
            jnp.zeros((input_count, 0, task_count)), jnp.zeros((input_count, task_count)), jnp.zeros(task_count)
        )

    def _build_potential(self, expansion: TaylorExpansion | None) -> AnyPotential:
        hidden = self.problem.model.hidden
        if expansion is None and self.problem.gram is not None and (hidden is None or hidden.is_linear):
            return self._condition_gram(self.problem.gram)
        expansion = expansion or self.problem.expansion
        translated = TaylorExpansion(
            negative_hessian=expansion.negative_hessian,
            gradient=expansion.gradient - expansion.negative_hessian * self.offset,
            value=expansion.evaluate(self.offset),
        )
        return self.rows.build_potential(self.inputs, translated)

    def _condition_gram(self, gram: GaussianPotential) -> GaussianPotential:
        """Return `gram` at the shared coefficients, which are its last coordinates, through any linear hidden layer."""
        precision, information_vector, log_scale = gram
        shared = self.population.shared
        n = len(self.rows.x)
        potential = GaussianPotential(
            precision[:n, :n],
            information_vector[:n] - jnp.tensordot(shared, precision[n:, :n], 1),
            log_scale + shared @ (information_vector[n:] - 0.5 * jnp.tensordot(shared, precision[n:, n:], 1)),
        )
        if self.population.hidden is None:
            return potential
        hidden_matrix = jnp.concatenate([jnp.eye(1, n), self.population.hidden])
        return potential.compose_linear(CovarianceFactor.from_matrix(hidden_matrix.T))
