"""The posterior over partitions of the tasks, given the latents and the base mean.

The blocked Gibbs update conditions on the cluster means. The split-merge move and the collapsed Gibbs update integrate
them out under the tasks' potentials. They hold each mean's whitened noise fixed, so that the mean moves with the
cluster's members, and accept according to the log likelihood residual, which is zero for Gaussian targets.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from taskzoo.inference.gaussian.potential import GaussianConditional, GaussianPotential
from taskzoo.inference.runtime.control_flow import index_tree
from taskzoo.models.weights import LabelPrior, encode_one_hot


class PartitionPosterior(NamedTuple):
    #: Each task's potential on the deviation of a cluster mean from the base mean, for each distinct covariance.
    messages: GaussianPotential
    prior: LabelPrior
    #: Returns each task's log likelihood residual, given labels and deviations. None for conjugate likelihoods.
    compute_residual: Callable[[Array, Array], Float[Array, " task"]] | None

    @property
    def max_clusters(self) -> int:
        return self.prior.task_log_weights.shape[1]

    def get_cluster_messages(self, cluster: Array) -> GaussianPotential:
        """Return all tasks' messages to `cluster`."""
        return index_tree(self.messages, cluster)

    def get_task_messages(self, task: Array) -> GaussianPotential:
        """Return the messages of `task` to all clusters."""
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf[..., task], 0, -1), self.messages)

    def sum_messages(self, labels: Array) -> GaussianPotential:
        """Return each cluster's potential: the sum of its members' log messages under `labels`."""
        one_hot = encode_one_hot(labels, self.max_clusters).astype(float)
        if len(self.messages.log_scale) == 1:
            return self.get_cluster_messages(jnp.zeros((), int)).sum_by_cluster(one_hot)
        return jax.tree.map(lambda leaf: jnp.einsum("k...t,tk->...k", leaf, one_hot), self.messages)

    def sum_residuals(self, labels: Array, deviations: Array) -> Array:
        """Return the total log likelihood residual for `labels` and the clusters' `deviations`."""
        return jnp.zeros(()) if self.compute_residual is None else self.compute_residual(labels, deviations).sum()


class Partition(NamedTuple):
    """Labels, with the quantities that the moves update incrementally."""

    labels: Int[Array, " task"]
    sizes: Int[Array, " cluster"]
    potentials: GaussianPotential
    #: The distribution of each cluster's deviation under its potential.
    conditional: GaussianConditional
    residual: Array

    @classmethod
    def from_labels(
        cls, posterior: PartitionPosterior, labels: Array, get_deviations: Callable[[GaussianConditional], Array]
    ) -> Partition:
        """Return the partition of `posterior` with `labels`, and its residual at `get_deviations(conditional)`."""
        potentials = posterior.sum_messages(labels)
        conditional = potentials.compute_conditional()
        sizes = encode_one_hot(labels, posterior.max_clusters).sum(0)
        return cls(labels, sizes, potentials, conditional, posterior.sum_residuals(labels, get_deviations(conditional)))

    def count_clusters(self) -> Array:
        """Return the number of occupied clusters."""
        return (self.sizes > 0).sum()

    def compute_log_density(self, prior: LabelPrior) -> Array:
        """Return the unnormalized log posterior of the labels under `prior`, given the whitened noise."""
        return prior.log_prob(self.labels) + self.conditional.log_evidence.sum() + self.residual
