"""The conditional distributions that a kernel samples from after a trajectory."""

import jax
from jaxtyping import Array

from taskzoo.inference.density.joint import ConditionalGaussianModel, LatentState
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.draws import Draws
from taskzoo.inference.mcmc.moves.partition import PartitionPosterior
from taskzoo.models.weights import LabelPrior


def get_label_prior(problem: Problem, model: ConditionalGaussianModel) -> LabelPrior:
    """Return the prior of the labels of `problem` under `model`, which must be a mixture."""
    assert model.distribution.mixture is not None
    return model.distribution.mixture.weights.marginalize_weights(problem.n_tasks)


class Conditionals:
    """The labels, cluster means and coefficients of `problem` under `model`, at the latents and noise of `latents`."""

    def __init__(self, problem: Problem, model: ConditionalGaussianModel, latents: LatentState) -> None:
        self.problem = problem
        self.model = model
        self.latents = latents
        self._messages = model.compute_all_messages()

    def compute_cluster_means(self, labels: Array) -> tuple[Array, Array]:
        """Return the base mean and the clusters' deviations that the noise encodes, given `labels`."""
        posterior = self.model.condition_cluster_means(self.model.select_by_label(self._messages, labels), labels)
        return posterior.transform_noise(self.latents.base_mean_noise, self.latents.cluster_noise)

    def build_partition_posterior(self, base_mean: Array) -> PartitionPosterior:
        """Return the posterior of the labels and the deviations, given `base_mean`."""

        def compute_residual(labels: Array, deviations: Array) -> Array:
            coef, _ = self._compute_coefficients(labels, base_mean + deviations)
            return self.model.likelihood.compute_log_likelihood_residual(coef)

        return PartitionPosterior(
            messages=jax.vmap(lambda message: message.translate_origin(base_mean))(self._messages.message),
            prior=get_label_prior(self.problem, self.model),
            compute_residual=None if self.problem.is_conjugate else compute_residual,
        )

    def build_draw(self, labels: Array, base_mean: Array, deviations: Array) -> tuple[Draws, Array]:
        """Return the draw with `labels`, `base_mean` and `deviations`, and its log likelihood.

        For a conjugate likelihood, the random effects are integrated out of the log likelihood.
        """
        model = self.model
        cluster_means = base_mean + deviations
        coef, u = self._compute_coefficients(labels, cluster_means)
        if self.problem.is_conjugate:
            potentials = model.select_by_label(self._messages, labels).message
            log_likelihoods = potentials.evaluate_log(model.gather_by_task(cluster_means, labels))
        else:
            log_likelihoods = model.likelihood.compute_log_likelihood(coef)
        draw = Draws(
            global_latents=self.latents.global_latents[: self.problem.structure.layout.global_count],
            task_latents=self.latents.task_latents,
            base_mean=base_mean[:, 0],
            cluster_deviations=deviations.T,
            labels=labels,
            random_effects=u[: self.problem.stored_effect_count].T,
            coef=coef.T,
        )
        return draw, log_likelihoods.sum()

    def _compute_coefficients(self, labels: Array, cluster_means: Array) -> tuple[Array, Array]:
        """Return the coefficients and the standardized random effects."""
        task_cluster_means = self.model.gather_by_task(cluster_means, labels)
        messages = self.model.select_by_label(self._messages, labels)
        u = messages.transform_noise(task_cluster_means, self.latents.task_noise)
        return self.model.compute_coefficients(labels, task_cluster_means, u), u
