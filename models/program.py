"""The generative program: a cluster and coefficients for each task, then a target for each row."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Float

from taskzoo.models.field import Field
from taskzoo.models.hidden import HiddenLayer, compute_linear_predictor
from taskzoo.models.law import CLUSTER_PLATE, TASK_PLATE, Law, Mixture, Tasks
from taskzoo.models.likelihoods import Likelihood
from taskzoo.models.standardized import StandardizedData


class Population(NamedTuple):
    """The parameters that all tasks have in common, given the model's latents."""

    distribution: Law
    #: The coefficients of the shared inputs.
    shared: Float[Array, " shared"]
    #: The weights of the hidden layer.
    hidden: Float[Array, "unit input"] | None
    #: The learned noise standard deviation, or one if the likelihood has none.
    noise: Float[Array, "*task"]


def sample_cluster_means(mixture: Mixture) -> tuple[Float[Array, " rank"], Float[Array, "cluster rank"]]:
    """Return the base measure's mean and the clusters' deviations from it, in the coordinates of `mixture.base`."""
    base_mean: Any = jnp.zeros(mixture.base.shape[1])
    standard_normal = dist.Normal(base_mean, 1.0).to_event(1)
    if mixture.level_scale is not None:
        base_mean = numpyro.sample("level", dist.Normal(0.0, mixture.level_scale).to_event(1))
    with numpyro.plate(CLUSTER_PLATE, mixture.weights.max_clusters):
        return base_mean, jnp.asarray(numpyro.sample("centre_offset", standard_normal))


def sample_field(field: Field) -> Float[Array, "node rank"]:
    """Return a draw of the values of `field`, in the non-centered parameterization."""
    noise = numpyro.sample("field_noise", dist.Normal(jnp.zeros((field.rank, field.links.n_nodes))).to_event(2))
    return field.factorize_prior(field.rank).transform_noise(jnp.asarray(noise)).T


def sample_coefficients(distribution: Law, tasks: Tasks) -> Float[Array, "task input"]:
    """Return a draw from `distribution` for each of `tasks`, recording the sites "cluster" and "coef"."""
    factor, scale = distribution.get_covariance_factors()
    mixture = distribution.mixture
    field = distribution.field
    # Each task's cluster mean or field value, in the coordinates of `distribution.base`.
    centers = jnp.zeros((tasks.n_tasks, 0)) if field is None else sample_field(field)[: tasks.n_tasks]
    if mixture is not None:
        log_weights = mixture.weights.sample_log_weights()
        base_mean, cluster_deviations = sample_cluster_means(mixture)
    with numpyro.plate(TASK_PLATE, tasks.n_tasks):
        if mixture is None:
            cluster: Any = numpyro.deterministic("cluster", jnp.zeros(tasks.n_tasks, int))
        else:
            cluster = numpyro.sample("cluster", dist.CategoricalLogits(log_weights))
            centers = (base_mean + cluster_deviations)[cluster]
        if distribution.sources is not None and centers.shape[-1]:
            centers = jnp.asarray(numpyro.deterministic("sources", centers))
        mean = distribution.compute_task_means(tasks) + centers @ distribution.base.T
        covariance_index = cluster if len(factor) > 1 else 0
        if distribution.scale is None and distribution.source_scale is None and factor.shape[-1] >= tasks.n_inputs:
            # QR gives the Cholesky factor of factor factor' without squaring its condition number.
            upper = jnp.linalg.qr(factor.mT, mode="r")
            cholesky = upper.mT * jnp.sign(jnp.diagonal(upper, axis1=-2, axis2=-1))[:, None]
            gaussian = dist.MultivariateNormal(mean, scale_tril=cholesky[covariance_index])
            return jnp.asarray(numpyro.sample("coef", gaussian))
        if factor.shape[-1] > 0:
            random_effects: Any = numpyro.sample("scatter", dist.Normal(jnp.zeros(factor.shape[-1])).to_event(1))
            if distribution.source_scale is not None:
                random_effects = random_effects * distribution.source_scale
            if distribution.sources is not None and not centers.shape[-1]:
                random_effects = numpyro.deterministic("sources", random_effects)
            mean = mean + jnp.einsum("...ir,...r->...i", factor[covariance_index], random_effects)
        # A singular Gaussian has no density, so the coefficients are then a function of the other sites.
        if distribution.scale is None:
            return jnp.asarray(numpyro.deterministic("coef", mean))
        return jnp.asarray(numpyro.sample("coef", dist.Normal(mean, scale[covariance_index]).to_event(1)))


def generate_data(
    population: Population, likelihood: Likelihood, hidden: HiddenLayer | None, rows: StandardizedData, y: Any
) -> None:
    """Sample the task coefficients given `population`, and then the targets of `rows` from `likelihood`.

    `hidden` is the model's hidden layer. If `y` is not None, the site "y" is observed at that value.
    """
    coef = sample_coefficients(population.distribution, rows.tasks)
    # Each row has the coefficients of its task, so it is a batch entry with one row and one draw.
    eta = compute_linear_predictor(
        jnp.asarray(rows.x[:, None]),
        coef[..., rows.task_index, :, None],
        hidden=hidden,
        hidden_weights=None if population.hidden is None else population.hidden.T[..., None],
        shared_x=jnp.asarray(rows.shared_x[:, None]),
        shared_coef=population.shared[:, None],
    )[..., 0, 0]
    noise = jnp.broadcast_to(population.noise, rows.tasks.n_tasks)[rows.task_index]
    if len(rows.x):
        with numpyro.plate("rows", len(rows.x)):
            eta = jnp.asarray(numpyro.deterministic("eta", eta))
            numpyro.sample("y", likelihood.distribution(eta, rows.row_parameter, noise), obs=y)
