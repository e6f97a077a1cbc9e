"""The Gaussian Markov random fields of the built-in priors.

Each keeps the parameters that its weights follow from, so that a stored draw extends to the graph of new tasks. Saved
fits depend on these definitions, and on the graphs that `link` builds for them: add a new type instead of changing one.
"""

from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from taskzoo.models.field import Field, Links


class RandomWalk(Field):
    """g_t ~ N(g_previous, gap), and N(0, 1) at the first node. Edge values are gaps, and node values mark that node."""

    @classmethod
    def from_links(cls, links: Links, base: Float[Array, "input rank"]) -> Self:
        """Return the field on `links` that adds `base g_t` to the coefficients."""
        return cls(links, base, 1 / jnp.asarray(links.edge_values), jnp.asarray(links.node_values)[None])


class Autoregression(Field):
    """g_t ~ N(0, 1), with correlation persistence^gap between neighbors. Edge values are gaps."""

    persistence: Float[Array, ""]

    @classmethod
    def from_links(cls, links: Links, base: Float[Array, "input rank"], persistence: Any) -> Self:
        """Return the field on `links` with this `persistence` that adds `base g_t` to the coefficients."""
        log_correlation = links.edge_values * jnp.log(persistence)
        correlation = jnp.exp(log_correlation)
        edge_weight = -correlation / jnp.expm1(2 * log_correlation)
        node_weight = 1 - links.sum_at_nodes(correlation / (1 + correlation), correlation / (1 + correlation))
        return cls(links, base, edge_weight, node_weight[None], persistence)


class LaplacianField(Field):
    """The precision is L / mean degree + diag(level_precision / component size), for the graph Laplacian L.

    Edge values are similarities, and node values the sizes of the connected components.
    """

    level_precision: Float[Array, " rank"]

    @classmethod
    def from_links(cls, links: Links, base: Float[Array, "input rank"], level_precision: Array) -> Self:
        """Return the field on `links` with this `level_precision` that adds `base g_t` to the coefficients."""
        edge_weight = jnp.asarray(links.edge_values) / compute_mean_degree(links)
        return cls(links, base, edge_weight, level_precision[:, None] / links.node_values, level_precision)


def compute_mean_degree(links: Links) -> Any:
    """Return the mean weighted degree of the nodes of `links` that have a neighbor, or 1 if there is no edge."""
    similarities = jnp.asarray(links.edge_values)
    return 2 * similarities.sum() / (links.node_values > 1).sum() if len(similarities) else 1.0
