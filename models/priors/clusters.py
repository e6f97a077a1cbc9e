"""Finite mixture priors (Bakker and Heskes, 2003), and the base class of all mixture priors."""

from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array

from taskzoo.datasets.messages import mention_parameter
from taskzoo.datasets.schema import to_names
from taskzoo.models.checks import check_count, check_positive, to_float
from taskzoo.models.equations import format_normal, format_number
from taskzoo.models.law import CLUSTER_PLATE, Law, Mixture, Tasks
from taskzoo.models.priors.base import Hierarchical, require_features, sample_mean, sample_trend
from taskzoo.models.weights import Dirichlet, Gate, Weights


class ClusterPrior(Hierarchical):
    """The base class of mixture priors.

    Args:
        on: the names of the coefficients in which clusters differ. By default, all of them.
        shift: whether the mean also has the term f_t trend, for task features f_t.
        trend_scale: the prior standard deviation of each entry of `trend`.
    """

    on: Any = eqx.field(static=True, converter=partial(to_names, default=None), default=None, kw_only=True)
    shift: bool = eqx.field(static=True, default=False, kw_only=True)
    trend_scale: float = eqx.field(converter=to_float, default=0.5, kw_only=True)

    def __check_init__(self) -> None:
        check_positive(self, "trend_scale")
        if self.on == ():
            raise ValueError(
                mention_parameter("on", "on=") + " is empty. Name a coefficient, or omit it to cluster on all of them."
            )

    def sample_optional_trend(self, tasks: Tasks) -> Array | None:
        """Return the coefficients of the regression on the features of `tasks` if `shift` is set, or else None."""
        if not self.shift:
            return None
        require_features(self, tasks)
        return sample_trend(self.trend_scale, tasks)

    def format_coefficient_equations(self, covariance: str | None) -> list[str]:
        """Return the equations of coef[t] and `trend`. `covariance` names the within-cluster covariance, if any."""
        mean = "center[c[t]] + features[t] trend" if self.shift else "center[c[t]]"
        line = f"coef[t] = {mean}" if covariance is None else f"coef[t] ~ N({mean}, {covariance})"
        return [line, format_normal("trend", self.trend_scale)] if self.shift else [line]

    def format_on_suffix(self) -> str:
        """Return the text that restricts the equation of the cluster means to the coefficients in `on`."""
        return "" if self.on is None else f" for {', '.join(self.on)}, and equal to mean for other coefficients"


class FiniteMixture(ClusterPrior):
    """The base class of mixtures of `k` Gaussians, whose subclasses define the weights. In cluster c,

    coef_t ~ N(center_c, covariance_c),   center_c ~ N(mean, separation^2 I),   mean ~ N(0, mean_scale^2 I).
    """

    separable: ClassVar[bool] = True
    k: int = eqx.field(static=True)
    tied: bool = eqx.field(static=True, default=False, kw_only=True)
    separation: float = eqx.field(converter=to_float, default=1.0, kw_only=True)

    def __check_init__(self) -> None:
        check_count(self, "k")
        check_positive(self, "separation")

    @abstractmethod
    def sample_weights(self, tasks: Tasks) -> Weights:
        """Return the cluster weights of `tasks`, sampling any latents with `numpyro.sample`."""

    def __call__(self, tasks: Tasks) -> Law:
        clustered, unclustered = tasks.select_coefficients(self.on)
        separation = jnp.broadcast_to(self.separation, tasks.n_inputs) @ clustered
        # The mean of the clustered coefficients is the mixture's `level`, which is in units of `separation`.
        level_scale = jnp.broadcast_to(self.mean_scale, tasks.n_inputs) @ clustered / separation
        mean = sample_mean(self.mean_scale, unclustered)
        factor, scale = self._sample_within_covariance(clustered, unclustered)
        trend = self.sample_optional_trend(tasks)
        mixture = Mixture(self.sample_weights(tasks), clustered * separation, level_scale)
        return Law(mean, factor, scale, trend=trend, mixture=mixture)

    def equations(self) -> list[str]:
        subscript = "" if self.tied else "[c]"
        covariance_lines = self.format_covariance_equations(
            name=f"covariance{subscript}", sd=f"sd{subscript}", r="R" if self.on else f"R{subscript}"
        )
        if self.on and not self.tied:
            covariance_lines[1] += f", shared by all clusters except for {', '.join(self.on)}"
        return [
            *self.format_coefficient_equations("covariance" if self.tied else "covariance[c[t]]"),
            format_normal("center[c]", self.separation, "mean") + self.format_on_suffix(),
            format_normal("mean", self.mean_scale),
            *covariance_lines,
        ]

    def _sample_within_covariance(
        self, clustered: np.ndarray, unclustered: np.ndarray
    ) -> tuple[Array | None, Array | None]:
        """Return the within-cluster covariances as the `factor` and `scale` of a `Law`."""
        n_inputs = len(clustered)
        if self.tied:
            return self.sample_covariance(np.eye(n_inputs))
        with numpyro.plate(CLUSTER_PLATE, self.k):
            if unclustered.size == 0:
                return self.sample_covariance(clustered)
            cluster_sd = self.sample_sd("cluster_sd", clustered)
        sd = cluster_sd + self.sample_sd("sd", unclustered)
        return sd[..., None] * self.sample_correlation(n_inputs), None


class Clusters(FiniteMixture):
    """Latent classes with Dirichlet weights:

        coef_t ~ N(center_c, covariance_c) in cluster c,   center_c ~ N(mean, separation^2 I),
        c_t ~ Categorical(weights),   weights ~ Dirichlet(concentration).

    Args:
        k: the maximum number of clusters.
        concentration: the Dirichlet parameter of each weight.
        tied: whether clusters share one covariance. Otherwise each has a separate one or, with `on`, separate
            standard deviations of those coefficients.
        separation: the prior standard deviation of the cluster means around `mean`.
        on: the names of the coefficients in which clusters differ. By default, all of them.
        shift: whether the mean also has the term f_t trend, for task features f_t.
        trend_scale: the prior standard deviation of each entry of `trend`.
        mean_scale: the prior standard deviation of each entry of `mean`.
        covariance: "full" for diag(sd) R diag(sd), or "diagonal" for diag(sd^2).
        sd_scale: the scale in sd ~ HalfNormal(sd_scale).
        correlation: the concentration in R ~ LKJ(correlation).
    """

    concentration: float = eqx.field(converter=to_float, default=1.0, kw_only=True)

    def __check_init__(self) -> None:
        check_positive(self, "concentration")

    def sample_weights(self, tasks: Tasks) -> Weights:
        return Dirichlet(self.k, self.concentration)

    def equations(self) -> list[str]:
        weights = f"weights ~ Dirichlet({format_number(self.concentration)}) over {self.k} clusters"
        return [*super().equations(), "c[t] ~ Categorical(weights)", weights]


class Gated(FiniteMixture):
    """Latent classes whose weights depend on the task features f_t (concomitant variables):

        coef_t ~ N(center_c + f_t trend, covariance_c) in cluster c,   center_c ~ N(mean, separation^2 I),
        c_t ~ Categorical(softmax(gate (1, f_t))).

    `shift` is true by default, because a linear effect of the features would otherwise be attributed to the gate.

    Args:
        k: the maximum number of clusters.
        gate_scale: the prior standard deviation of each entry of `gate`.
        tied: whether clusters share one covariance. Otherwise each has a separate one or, with `on`, separate
            standard deviations of those coefficients.
        separation: the prior standard deviation of the cluster means around `mean`.
        on: the names of the coefficients in which clusters differ. By default, all of them.
        shift: whether the mean also has the term f_t trend, for task features f_t.
        trend_scale: the prior standard deviation of each entry of `trend`.
        mean_scale: the prior standard deviation of each entry of `mean`.
        covariance: "full" for diag(sd) R diag(sd), or "diagonal" for diag(sd^2).
        sd_scale: the scale in sd ~ HalfNormal(sd_scale).
        correlation: the concentration in R ~ LKJ(correlation).
    """

    shift: bool = eqx.field(static=True, default=True, kw_only=True)
    gate_scale: float = eqx.field(converter=to_float, default=1.5, kw_only=True)

    def __check_init__(self) -> None:
        check_positive(self, "gate_scale")

    def sample_weights(self, tasks: Tasks) -> Weights:
        require_features(self, tasks)
        with numpyro.plate(CLUSTER_PLATE, self.k):
            gate_prior = dist.Normal(jnp.zeros(tasks.n_features + 1), self.gate_scale).to_event(1)
            return Gate(self.k, jnp.asarray(numpyro.sample("gate", gate_prior)), tasks.features)

    def equations(self) -> list[str]:
        labels = f"c[t] ~ Categorical(softmax(gate (1, features[t]))) over {self.k} clusters"
        return [*super().equations(), labels, format_normal("gate", self.gate_scale)]
