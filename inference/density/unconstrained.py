"""A model's latent sites, evaluated at unconstrained arrays or at constrained values by name.

Unconstrained coordinates follow the order in which the model samples its sites. Sites in the task plate read the
rows of `task_latents`, and all others the vector `global_latents`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, Float
from numpyro import handlers
from numpyro.distributions.transforms import biject_to

from taskzoo.datasets import DataError
from taskzoo.models.law import CLUSTER_PLATE, TASK_PLATE

#: The width of the softplus that keeps a scale parameter positive.
_SOFTPLUS_WIDTH = 0.1

type SiteValues = Mapping[str, Array]


@dataclass(frozen=True)
class LatentLayout:
    global_count: int
    task_latent_count: int
    #: For each cluster, the indices in `global_latents` of its latents.
    cluster_latent_indices: tuple[tuple[int, ...], ...]
    unplated_sites: tuple[str, ...]

    def get_cluster_indices(self, max_clusters: int) -> np.ndarray:
        """Return `cluster_latent_indices` as an array with `max_clusters` rows."""
        if not self.cluster_latent_indices:
            return np.zeros((max_clusters, 0), int)
        return np.array(self.cluster_latent_indices, int).reshape(max_clusters, -1)


class Latents(NamedTuple):
    #: The constrained value of each deterministic site and each latent site outside the task plate.
    values: dict[str, Array]
    #: Those of the latent sites in the task plate.
    task_values: dict[str, Array]
    #: Log prior densities, with the log Jacobians of the sites that were given unconstrained.
    log_prior: Array
    task_log_prior: Float[Array, " #task"]
    layout: LatentLayout
    #: The log prior density of each constrained value outside the task plate.
    site_log_priors: dict[str, Array]


def constrain_latents[T](
    program: Callable[[], T],
    global_latents: Float[Array, " latent"] | SiteValues | None,
    task_latents: Float[Array, "latent task"] | SiteValues | None,
    typical_standard_error: Any = 1.0,
) -> tuple[T, Latents]:
    """Return the result of `program` at the given latents, with their constrained values and log densities.

    `global_latents` and `task_latents` are each an unconstrained array, None for unconstrained zeros, or constrained
    values by site name. `typical_standard_error` sets the transform of half-normal scales.
    """
    global_count = task_latent_count = 0
    cluster_indices: list[np.ndarray] = []
    unplated_sites: list[str] = []
    log_jacobians: dict[str, Array] = {}

    def get_site_value(site: dict[str, Any]) -> Array | None:
        nonlocal global_count, task_latent_count
        if site["type"] != "sample" or site["is_observed"]:
            return None
        name = site["name"]
        distribution = site["fn"]
        plate = _get_plate(site)
        if distribution.support.is_discrete:
            raise ValueError(f"The latent {name!r} is discrete. Express clusters as a Mixture.")
        if plate is None:
            unplated_sites.append(name)
        latents = task_latents if plate == TASK_PLATE else global_latents
        if isinstance(latents, Mapping):
            if name not in latents or latents[name].shape != distribution.shape():
                raise DataError(f"The fit has no draws of shape {distribution.shape()} for the latent {name!r}.")
            return latents[name]
        shape = biject_to(distribution.support).inverse_shape(distribution.shape())
        if plate == TASK_PLATE:
            start = task_latent_count
            task_latent_count += prod(shape[1:])
            unconstrained = jnp.zeros(shape) if latents is None else latents[start:task_latent_count].T.reshape(shape)
        else:
            start = global_count
            global_count += prod(shape)
            unconstrained = jnp.zeros(shape) if latents is None else latents[start:global_count].reshape(shape)
            if plate == CLUSTER_PLATE:
                cluster_indices.append(np.arange(start, global_count).reshape(shape[0], -1))
        value, log_jacobians[name] = _constrain_value(unconstrained, distribution, typical_standard_error)
        return value

    with handlers.block(), handlers.trace() as trace, handlers.substitute(substitute_fn=get_site_value):
        result = program()

    values: dict[str, Array] = {}
    task_values: dict[str, Array] = {}
    log_prior = jnp.zeros(())
    task_log_prior = jnp.zeros(1)
    site_log_priors = {}
    for name, site in trace.items():
        if site["type"] == "deterministic":
            values[name] = site["value"]
        if site["type"] != "sample":
            continue
        is_per_task = _get_plate(site) == TASK_PLATE
        log_density = site["fn"].log_prob(site["value"])
        if not site["is_observed"]:
            (task_values if is_per_task else values)[name] = site["value"]
        if not is_per_task:
            site_log_priors[name] = log_density.sum()
        for term in [log_density, log_jacobians[name]] if name in log_jacobians else [log_density]:
            if is_per_task:
                task_log_prior += term.reshape(len(term), -1).sum(1)
            else:
                log_prior += term.sum()
    indices = tuple(map(tuple, np.hstack(cluster_indices).tolist())) if cluster_indices else ()
    layout = LatentLayout(global_count, task_latent_count, indices, tuple(unplated_sites))
    return result, Latents(values, task_values, log_prior, task_log_prior, layout, site_log_priors)


def _constrain_value(unconstrained: Array, distribution: Any, typical_standard_error: Any) -> tuple[Array, Array]:
    """Return the value in the support of `distribution`, and the log Jacobian of the transform."""
    transform = biject_to(distribution.support)
    while isinstance(distribution, dist.Independent | dist.ExpandedDistribution):
        distribution = distribution.base_dist
    if isinstance(distribution, dist.HalfNormal):
        return _to_scale(unconstrained, distribution.scale, typical_standard_error)
    if isinstance(distribution, dist.Gamma):
        return _to_gamma(unconstrained, distribution.rate)
    value = transform(unconstrained)
    return value, transform.log_abs_det_jacobian(unconstrained, value)


def _to_gamma(unconstrained: Array, rate: Any) -> tuple[Array, Array]:
    """Return a Gamma variable and its log Jacobian. The map is logarithmic near zero, and zero maps to about one.

    The right tail is then Gaussian. On the log scale it would be doubly exponential, and trajectories would diverge.
    """
    shifted = unconstrained + jnp.sqrt(rate) + jnp.log(-jnp.expm1(-jnp.sqrt(rate)))
    positive = jax.nn.softplus(shifted)
    return positive**2 / rate, jnp.log(2 * positive / rate) + shifted - positive


def _to_scale(unconstrained: Array, prior_scale: Any, typical_standard_error: Any) -> tuple[Array, Array]:
    """Return a half-normal scale and its log Jacobian, under a map that makes its posterior nearly Gaussian.

    The likelihood depends on a scale s through s^2 + typical_standard_error^2, so asinh(s / typical_standard_error)
    is variance stabilizing, and a softplus keeps that positive. Beyond `prior_scale` the map is linear. On the log
    scale, the posterior would have a long left tail and a right tail steep enough for trajectories to diverge.
    """
    ratio = typical_standard_error / prior_scale
    shifted = (unconstrained + _arcsinh(0.5 / ratio)) / _SOFTPLUS_WIDTH
    positive = jax.nn.softplus(shifted)
    # Beyond this angle the map is linear to rounding error, and sinh would overflow.
    angle = jnp.minimum(_SOFTPLUS_WIDTH * positive, 100.0)
    rising = jnp.expm1(angle) / 2
    falling = jnp.expm1(-angle) / 2
    scaled_sinh = ratio * (rising - falling)
    derivative = typical_standard_error * (1 + rising + falling) * jax.lax.rsqrt(1 + scaled_sinh**2)
    scale = prior_scale * (_arcsinh(scaled_sinh) + (_SOFTPLUS_WIDTH * positive - angle))
    return scale, jnp.log(derivative) + shifted - positive


@jax.custom_jvp
def _arcsinh(x: Array) -> Array:
    """Return asinh(x) for x > 0. `jnp.arcsinh` covers every range, and is several times slower to compile."""
    return jnp.log1p(x + x**2 / (1 + jnp.sqrt(1 + x**2)))


_arcsinh.defjvps(lambda tangent, _, x: tangent * jax.lax.rsqrt(1 + x**2))


def _get_plate(site: dict[str, Any]) -> str | None:
    plates = [frame.name for frame in site["cond_indep_stack"]]
    known_plates = [name for name in plates if name in (TASK_PLATE, CLUSTER_PLATE)]
    if known_plates and (len(plates) > 1 or len(site["fn"].batch_shape) > 1):
        raise ValueError(
            f"The latent {site['name']!r} has batch axes besides its {known_plates[0]!r} plate. "
            "Declare them with .to_event()."
        )
    return known_plates[0] if known_plates else None
