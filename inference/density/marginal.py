"""The marginal posterior of the population parameters, which is the target of SVI and empirical Bayes.

Its argument `vector` holds the unconstrained global latents, then a mixture's weights, base mean and cluster
deviations.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from taskzoo.inference.density.integrals.markov_field import marginalize_field
from taskzoo.inference.density.integrals.tasks import CandidateClusters, marginalize_tasks
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.draws import Draws
from taskzoo.inference.runtime.compilation import jit_to_numpy


class ObjectiveOptions(eqx.Module):
    """Modifications of the marginal density. Values of the traced fields share one compiled program."""

    include_hyperprior: Any = True
    include_weights: Any = True
    #: Added to each task's log cluster weights, to constrain its label.
    log_weight_mask: Any = 0.0
    #: The log likelihood is multiplied by `likelihood_scale`, and the quadratic form `control_variate` in
    #: (1, vector) is added to it.
    likelihood_scale: Any = 1.0
    control_variate: Any = 0.0
    #: Whether quadrature over the coefficients uses a smaller grid, which suffices for tasks with many rows.
    low_order_quadrature: bool = eqx.field(static=True, default=False)


_DEFAULT_OPTIONS = ObjectiveOptions()


class MarginalEvaluation(NamedTuple):
    log_likelihood: Array
    log_prior: Array
    #: One draw, in which the task-level variables are sampled or at their mode.
    draw: Draws
    #: The values of the mixture's NumPyro sites.
    mixture_sites: dict[str, Array]


def evaluate_marginal_model(
    problem: Problem, vector: Array, key: Array | None, options: ObjectiveOptions = _DEFAULT_OPTIONS
) -> MarginalEvaluation:
    """Return the log densities of `problem` at `vector` under `options`, and the task-level variables.

    Those are a conditional draw if `key` is given, and the conditional mode otherwise.
    """
    population, latents = problem.constrain_population(vector, None)
    mixture, mixture_latents = problem.constrain_mixture_latents(population.distribution, vector)
    log_weights, base_mean, cluster_deviations = mixture
    integral: Any
    if problem.structure.has_field:
        integral = marginalize_field(problem, vector, key)
        base_mean = jnp.zeros(len(integral.values))
        cluster_deviations = integral.values.T
        task_latents = jnp.zeros((0, problem.n_tasks))
        labels = jnp.zeros(problem.n_tasks, int)
    else:
        log_weights = jnp.where(options.include_weights, jnp.atleast_2d(log_weights), 0.0) + options.log_weight_mask
        clusters = CandidateClusters(log_weights, base_mean, cluster_deviations)
        integral = marginalize_tasks(
            problem,
            vector,
            lambda _: clusters,
            key,
            sample_task_latents=True,
            low_order_quadrature=options.low_order_quadrature,
        )
        task_latents = integral.task_latents
        labels = integral.label
    draw = Draws(
        global_latents=vector[: problem.structure.layout.global_count],
        task_latents=task_latents,
        base_mean=base_mean,
        cluster_deviations=cluster_deviations,
        labels=labels,
        random_effects=integral.random_effects[: problem.stored_effect_count].T,
        coef=integral.coef.T,
    )
    augmented = jnp.append(1.0, vector)
    scaled_log_likelihood = options.likelihood_scale * integral.log_evidence.sum()
    log_likelihood = scaled_log_likelihood + (options.control_variate * augmented * augmented[:, None]).sum()
    return MarginalEvaluation(
        log_likelihood, latents.log_prior + mixture_latents.log_prior, draw, mixture_latents.values
    )


def compute_marginal_log_density(
    problem: Problem, vector: Array, options: ObjectiveOptions = _DEFAULT_OPTIONS
) -> Array:
    """Return the unnormalized marginal log posterior of `problem` at `vector`, under `options`."""
    evaluation = evaluate_marginal_model(problem, vector, None, options)
    return evaluation.log_likelihood + jnp.where(options.include_hyperprior, evaluation.log_prior, 0.0)


@jit_to_numpy
def compute_value_and_gradient(problem: Problem, vector: Array, options: ObjectiveOptions) -> Any:
    """Return `compute_marginal_log_density(problem, vector, options)` and its gradient with respect to `vector`."""
    return jax.value_and_grad(compute_marginal_log_density, argnums=1)(problem, vector, options)
