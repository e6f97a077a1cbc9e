"""Mixture weights, and the prior over cluster labels that results from integrating them out."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import gammaln, logsumexp
from jaxtyping import Array, Bool, Float, Int

from taskzoo.models.checks import check_positive, to_float
from taskzoo.models.equations import format_number


def encode_one_hot(labels: Int[Array, " task"], max_clusters: int) -> Bool[Array, "task cluster"]:
    """Return the indicator matrix of `labels`, with `max_clusters` columns."""
    return labels[:, None] == jnp.arange(max_clusters)


class LabelPrior(NamedTuple):
    """The probability of the labels z, with any random weights integrated out. For cluster sizes n_k,

    log p(z) = sum_t task_log_weights[t, z_t] + sum_k log_size_terms[n_k] + log_count_terms[number of k with n_k > 0].
    """

    task_log_weights: Float[Array, "task cluster"]
    log_size_terms: Float[Array, " task+2"]
    log_count_terms: Float[Array, " cluster+2"]
    #: Whether `task_log_weights` holds the weights. If not, they are Dirichlet given the labels.
    is_gated: bool

    def log_prob(self, labels: Int[Array, " task"]) -> Array:
        """Return log p(z) at z = `labels`."""
        one_hot = encode_one_hot(labels, self.task_log_weights.shape[1])
        sizes = one_hot.sum(0)
        task_terms = jnp.where(one_hot, self.task_log_weights, 0.0).sum()
        return task_terms + self.log_size_terms[sizes].sum() + self.log_count_terms[(sizes > 0).sum()]

    def get_dirichlet_shape(self, sizes: Any) -> Array:
        """Return the parameters of the weights' Dirichlet posterior for clusters of these `sizes`, unless `is_gated`.

        At size zero, the parameter is the concentration.
        """
        return jnp.exp(self.log_size_terms[sizes + 1] - self.log_size_terms[sizes])

    def compute_join_log_prob(self, sizes: Int[Array, "*batch cluster"]) -> Float[Array, "*batch cluster"]:
        """Return the change in log p(z) from adding a task to each cluster of these `sizes`, omitting its task term."""
        cluster_count = (sizes > 0).sum(-1, keepdims=True)
        new_cluster_term = jnp.where(
            sizes == 0, self.log_count_terms[cluster_count + 1] - self.log_count_terms[cluster_count], 0.0
        )
        return self.log_size_terms[sizes + 1] - self.log_size_terms[sizes] + new_cluster_term


class Weights(eqx.Module):
    """The weights of `max_clusters` clusters. The distribution of the partition must not depend on the labeling."""

    #: Whether there are infinitely many clusters, so that `max_clusters` only bounds the occupied ones.
    is_nonparametric: ClassVar[bool] = False
    max_clusters: int = eqx.field(static=True)

    @abstractmethod
    def sample_log_weights(self) -> Float[Array, "*task cluster"]:
        """Return the log weights, drawing with `numpyro.sample` whatever `marginalize_weights` integrates out."""

    @abstractmethod
    def marginalize_weights(self, n_tasks: int) -> LabelPrior:
        """Return the prior of the labels of `n_tasks` tasks. Only its `task_log_weights` may depend on latents."""

    def sample_hyperparameters(self, key: Array, sizes: Int[Array, " cluster"], n_tasks: int) -> dict[str, Array]:
        """Return a draw of the scalar parameters that `marginalize_weights` integrates out, using the PRNG `key`.

        The draw is conditional on the `sizes` of the clusters of `n_tasks` tasks.
        """
        return {}

    def compute_log_priors(self, hyperparameters: dict[str, Array]) -> dict[str, Array]:
        """Return the log prior density of each of `hyperparameters`, as `sample_hyperparameters` returns them."""
        return {}


class Dirichlet(Weights):
    """weights ~ Dirichlet(concentration, ..., concentration), the same for every task."""

    concentration: Any

    def sample_log_weights(self) -> Array:
        return jnp.log(numpyro.sample("weights", dist.Dirichlet(jnp.full(self.max_clusters, self.concentration))))

    def marginalize_weights(self, n_tasks: int) -> LabelPrior:
        total_concentration = self.concentration * self.max_clusters
        log_size_terms = gammaln(self.concentration + jnp.arange(n_tasks + 2)) - gammaln(self.concentration)
        log_normalizer = gammaln(total_concentration) - gammaln(total_concentration + n_tasks)
        log_count_terms = jnp.full(self.max_clusters + 2, log_normalizer)
        return LabelPrior(jnp.zeros((1, self.max_clusters)), log_size_terms, log_count_terms, is_gated=False)


class Gate(Weights):
    """weights_t = softmax(coefficients (1, f_t)), where f_t is row t of `features`."""

    coefficients: Float[Array, "cluster feature+1"]
    features: Float[Array, "task feature"]

    def sample_log_weights(self) -> Array:
        return jax.nn.log_softmax(self.coefficients[:, 0] + self.features @ self.coefficients[:, 1:].T)

    def marginalize_weights(self, n_tasks: int) -> LabelPrior:
        return LabelPrior(
            task_log_weights=self.sample_log_weights(),
            log_size_terms=jnp.zeros(n_tasks + 2),
            log_count_terms=jnp.zeros(self.max_clusters + 2),
            is_gated=True,
        )


class Gamma(eqx.Module):
    """A Gamma hyperprior, with density proportional to x^(shape - 1) exp(-rate x) and mean shape / rate.

    Args:
        shape: the shape parameter.
        rate: the inverse of the scale parameter.
    """

    shape: float = eqx.field(converter=to_float)
    rate: float = eqx.field(converter=to_float)

    def __check_init__(self) -> None:
        check_positive(self, "shape", "rate")

    def __str__(self) -> str:
        return f"Gamma({format_number(self.shape)}, {format_number(self.rate)})"


class StickBreaking(Weights):
    """The weights of a Dirichlet process: w_k = v_k prod_{j<k} (1 - v_j), v_k ~ Beta(1, alpha).

    `concentration` is alpha, or a `Gamma` hyperprior for it.
    """

    is_nonparametric: ClassVar[bool] = True
    concentration: Any

    def sample_log_weights(self) -> Array:
        alpha = self.concentration
        if isinstance(alpha, Gamma):
            alpha = numpyro.sample("concentration", dist.Gamma(alpha.shape, alpha.rate))
        # -alpha log(1 - v) is Exponential(1). For a small alpha, v itself would round to one.
        breaks = numpyro.sample("breaks", dist.Exponential(1.0).expand([self.max_clusters - 1]).to_event(1))
        log_complement = -breaks / jnp.maximum(alpha, 1e-30)
        log_remaining = jnp.concatenate([jnp.zeros(1), jnp.cumsum(log_complement)])
        numpyro.deterministic("leftover", jnp.exp(log_remaining[-1]))
        return log_remaining + jnp.append(jnp.log(-jnp.expm1(log_complement)), 0.0)

    def marginalize_weights(self, n_tasks: int) -> LabelPrior:
        # The Chinese restaurant probability of a partition into k clusters is divided equally among its
        # max_clusters! / (max_clusters - k)! labelings.
        cluster_count = jnp.arange(self.max_clusters + 2)
        log_alpha, log_mass = self.build_concentration_grid(n_tasks)
        log_factorial = gammaln(self.max_clusters + 1.0)
        log_labeling_count = log_factorial - gammaln(jnp.maximum(self.max_clusters + 1.0 - cluster_count, 1.0))
        log_count_terms = logsumexp(log_mass + (cluster_count[:, None] - 1) * log_alpha, axis=1) - log_labeling_count
        log_size_terms = gammaln(jnp.maximum(jnp.arange(n_tasks + 2.0), 1.0))
        return LabelPrior(jnp.zeros((1, self.max_clusters)), log_size_terms, log_count_terms, is_gated=False)

    def sample_hyperparameters(self, key: Array, sizes: Array, n_tasks: int) -> dict[str, Array]:
        if not isinstance(self.concentration, Gamma):
            return {}
        log_alpha, log_mass = self.build_concentration_grid(n_tasks)
        cdf = jnp.cumsum(jax.nn.softmax(log_mass + ((sizes > 0).sum() - 1) * log_alpha))
        # Inverse-CDF sampling, with each node's mass uniform between the midpoints on either side of it.
        midpoints = (log_alpha[:-1] + log_alpha[1:]) / 2
        return {"concentration": jnp.exp(jnp.interp(jax.random.uniform(key), cdf[:-1], midpoints))}

    def compute_log_priors(self, hyperparameters: dict[str, Array]) -> dict[str, Array]:
        prior = self.concentration
        if not isinstance(prior, Gamma):
            return {}
        alpha = jnp.maximum(hyperparameters["concentration"], 1e-300)
        return {"concentration": jnp.asarray(dist.Gamma(prior.shape, prior.rate).log_prob(alpha))}

    def build_concentration_grid(self, n_tasks: int) -> tuple[Array, Array]:
        """Return quadrature nodes in log alpha, and their log weights for `n_tasks` tasks.

        A weight is the node's prior mass times Gamma(alpha + 1) / Gamma(alpha + n_tasks).
        """
        prior = self.concentration
        if isinstance(prior, Gamma):
            # The sinh transform makes nodes dense near the prior mean, and covers the long left tail of a small shape.
            grid = np.linspace(-8.0, 2.5, 841)
            log_mean = jnp.log(prior.shape / prior.rate)
            log_alpha = log_mean + np.sinh(grid) * jnp.minimum(2.0, 8.0 / jnp.sqrt(prior.shape))
            log_density = prior.shape * log_alpha - prior.rate * jnp.exp(log_alpha)
            log_mass = jax.nn.log_softmax(log_density + np.log(np.cosh(grid)))
        else:
            log_alpha = jnp.log(jnp.atleast_1d(prior))
            log_mass = jnp.zeros(1)
        alpha = jnp.exp(log_alpha)
        return log_alpha, log_mass + gammaln(alpha + 1) - gammaln(alpha + n_tasks)
