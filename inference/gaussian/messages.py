"""Gaussian message passing from the tasks to the population: random effects, then cluster means or a field."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from taskzoo.inference.gaussian.batched_linalg import batched_matmul, transpose_batch
from taskzoo.inference.gaussian.covariance_factor import CovarianceFactor
from taskzoo.inference.gaussian.low_rank_potential import AnyPotential, LowRankConditional
from taskzoo.inference.gaussian.potential import GaussianConditional, GaussianPotential
from taskzoo.models.field import BlockTridiagonalCholesky, Field


class TaskMessage(NamedTuple):
    """A potential on x = base mean + factor u, with the standard normal random effect u integrated out."""

    #: The resulting potential on the mean.
    message: GaussianPotential
    #: The distribution of u at a mean of zero.
    conditional: GaussianConditional | LowRankConditional
    #: The negative Jacobian of `conditional.whitened_mean` with respect to the mean.
    coupling: Float[Array, "u mean n"]

    @classmethod
    def from_potential(
        cls, potential: AnyPotential, factor: CovarianceFactor, base: Float[Array, "x mean"]
    ) -> TaskMessage:
        """Return the message of `potential`, where x = `base` mean + `factor` u."""
        conditional = potential.compose_linear(factor).compute_conditional()
        cross_precision = potential.multiply_precision_columns(base)
        coupling = conditional.whiten(factor.multiply_transpose(cross_precision))
        precision = batched_matmul(base.T, cross_precision) - batched_matmul(transpose_batch(coupling), coupling)
        information_vector = batched_matmul(base.T, potential.information_vector)
        information_vector -= batched_matmul(transpose_batch(coupling), conditional.whitened_mean)
        return cls(GaussianPotential(precision, information_vector, conditional.log_evidence), conditional, coupling)

    def transform_noise(self, mean: Float[Array, " mean #n"], noise: Float[Array, "u n"]) -> Float[Array, "u n"]:
        """Return the draw of u given `mean`, for the standard normal `noise`."""
        return self.conditional.transform_noise(noise - batched_matmul(self.coupling, mean))


class ClusterMeanPosterior(NamedTuple):
    """The posterior of mean_k = base_mean + deviation_k, with standard normal deviations and a Gaussian base mean."""

    #: The distribution of the cluster means at a base mean of zero.
    cluster_conditional: GaussianConditional
    #: The potential on the base mean divided by `base_mean_scale`, with the deviations integrated out.
    base_mean_potential: GaussianPotential
    base_mean: GaussianConditional
    #: The prior standard deviation of the base mean. It is empty if the base mean is fixed at zero.
    base_mean_scale: Float[Array, " mean_or_0"]

    @classmethod
    def from_potentials(
        cls, potentials: GaussianPotential, base_mean_scale: Float[Array, " mean_or_0"]
    ) -> ClusterMeanPosterior:
        """Return the posterior given `potentials` on the cluster means and the prior sd `base_mean_scale`."""
        conditional = potentials.compute_conditional()
        dimension = len(base_mean_scale)
        cluster_count = len(potentials.log_scale)
        # Integrating out a deviation subtracts J (I + J)^-1 J from the precision J, which leaves I - (I + J)^-1.
        w = conditional.inverse_cholesky[:, :dimension]
        precision = cluster_count * jnp.eye(dimension) - batched_matmul(transpose_batch(w), w).sum(-1)
        scale_column = base_mean_scale[:, None]
        base_mean_potential = GaussianPotential(
            precision=(scale_column * precision * base_mean_scale)[..., None],
            information_vector=scale_column * conditional.transform_noise()[:dimension].sum(-1, keepdims=True),
            log_scale=conditional.log_evidence.sum(keepdims=True),
        )
        return cls(
            cluster_conditional=conditional,
            base_mean_potential=base_mean_potential,
            base_mean=base_mean_potential.compute_conditional(),
            base_mean_scale=base_mean_scale,
        )

    @property
    def log_evidence(self) -> Array:
        return self.base_mean.log_evidence[0]

    def transform_noise(
        self, base_mean_noise: Float[Array, "mean_or_0 1"], noise: Float[Array, "mean cluster"]
    ) -> tuple[Float[Array, "mean 1"], Float[Array, "mean cluster"]]:
        """Return the base mean and the cluster deviations for the standard normal `base_mean_noise` and `noise`."""
        conditional = self.cluster_conditional
        if not len(self.base_mean_scale):
            return jnp.zeros((len(noise), 1)), conditional.transform_noise(noise)
        base_mean = self.base_mean_scale[:, None] * self.base_mean.transform_noise(base_mean_noise)
        return base_mean, conditional.transform_noise(noise + conditional.whiten(base_mean)) - base_mean

    def recover_base_mean_noise(self, base_mean: Float[Array, "mean 1"]) -> Float[Array, "mean_or_0 1"]:
        """Return the `base_mean_noise` that `transform_noise` maps to `base_mean`."""
        standardized = base_mean[: len(self.base_mean_scale)] / self.base_mean_scale[:, None]
        return recover_noise(self.base_mean_potential, self.base_mean, standardized)


class FieldPosterior(NamedTuple):
    """The posterior of a Gaussian Markov random field, given each task's potential on the value at its node."""

    cholesky: BlockTridiagonalCholesky
    log_evidence: Array

    @classmethod
    def from_potentials(cls, potentials: GaussianPotential, field: Field) -> FieldPosterior:
        """Return the posterior of `field` given the tasks' `potentials`."""
        cholesky = field.factorize(
            field.pad_to_nodes(potentials.precision), field.pad_to_nodes(potentials.information_vector)
        )
        return cls(cholesky, potentials.log_scale.sum() + cholesky.log_integral - field.compute_log_normalizer())

    def transform_noise(self, base_mean_noise: Array, noise: Float[Array, "mean node"]) -> tuple[Array, Array]:
        """Return a base mean of zero and the field's values for the standard normal `noise`.

        A field has no separate base mean. `base_mean_noise` is there to match `ClusterMeanPosterior`.
        """
        return jnp.zeros((len(noise), 1)), self.cholesky.transform_noise(noise)


def recover_noise(
    potential: AnyPotential, conditional: GaussianConditional | LowRankConditional, u: Float[Array, "u n"]
) -> Float[Array, "u n"]:
    """Return the noise that `conditional.transform_noise` maps to `u`, where `conditional` is that of `potential`."""
    return conditional.whiten(u + potential.multiply_precision(u)) - conditional.whitened_mean
