"""Quadrature and importance-sampling rules for expectations under a standard normal."""

import itertools
from math import lgamma
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Float

#: Gauss-Hermite points per axis, keyed by the dimension of the integral.
_COEFFICIENT_POINT_COUNTS = {1: 15, 2: 7, 3: 3}
_LOW_ORDER_POINT_COUNTS = {1: 5}
_TASK_LATENT_POINT_COUNTS = {1: 9, 2: 5, 3: 3}
#: Importance draws per task and cluster, for a likelihood that is not conjugate.
_IMPORTANCE_DRAW_COUNT = 32


class QuadratureRule(NamedTuple):
    nodes: Float[Array, "node dimension #task"]
    log_weights: Float[Array, " node #task"]


def _build_gauss_hermite_grid(dimension: int, point_count: int) -> QuadratureRule:
    nodes, weights = np.polynomial.hermite_e.hermegauss(point_count)
    index = np.array(list(itertools.product(range(point_count), repeat=dimension)), int)
    log_weights = jnp.log(weights / weights.sum())[index].sum(1, keepdims=True)
    return QuadratureRule(jnp.asarray(nodes[index][..., None]), log_weights)


def build_coefficient_grid(dimension: int, is_low_order: bool) -> QuadratureRule:
    """Return a Gauss-Hermite grid, or the one node of the Laplace approximation if `dimension` is above 3.

    With `is_low_order`, the grid has fewer nodes and is limited to one dimension.
    """
    point_counts = _LOW_ORDER_POINT_COUNTS if is_low_order else _COEFFICIENT_POINT_COUNTS
    return _build_gauss_hermite_grid(dimension, point_counts.get(dimension, 1))


def build_task_latent_grid(dimension: int) -> QuadratureRule:
    """Return a Gauss-Hermite grid or, if `dimension` is above 3, antithetic Sobol points with identity covariance."""
    if dimension in _TASK_LATENT_POINT_COUNTS:
        return _build_gauss_hermite_grid(dimension, _TASK_LATENT_POINT_COUNTS[dimension])
    from scipy.stats import norm, qmc

    log2_point_count = int(np.ceil(np.log2(8 * dimension)))
    points = norm.ppf(qmc.Sobol(dimension, seed=0).random_base2(log2_point_count))
    cholesky = np.linalg.cholesky(points.T @ points / len(points))
    whitened = np.linalg.solve(cholesky, points.T).T
    nodes = np.vstack([whitened, -whitened])
    return QuadratureRule(jnp.asarray(nodes[..., None]), jnp.full((len(nodes), 1), -np.log(len(nodes))))


def _get_degrees_of_freedom(dimension: int) -> int:
    # In high dimensions a Gaussian concentrates on a thin shell, which a heavy-tailed proposal would rarely sample.
    return max(6, dimension // 2)


def sample_importance_nodes(key: Any, dimension: int, n_tasks: int) -> Float[Array, "node dimension task"]:
    """Return draws from a Student t in `dimension` dimensions, independent between the `n_tasks` tasks.

    The heavy tails cover a skewed posterior, which is often much wider on one side than its Laplace approximation.
    `key` is the PRNG key.
    """
    normal = random.normal(key, (_IMPORTANCE_DRAW_COUNT, dimension + _get_degrees_of_freedom(dimension), n_tasks))
    return normal[:, :dimension] * lax.rsqrt((normal[:, dimension:] ** 2).mean(1, keepdims=True))


def weight_importance_nodes(nodes: Float[Array, "node dimension task"]) -> QuadratureRule:
    """Return `nodes`, which are draws from the Student t, with their importance weights for a standard normal."""
    half_dimension = nodes.shape[1] / 2
    nu = _get_degrees_of_freedom(nodes.shape[1])
    squared_norm = (nodes**2).sum(1)
    log_constant = lgamma(nu / 2) - lgamma(nu / 2 + half_dimension) + half_dimension * np.log(nu / 2)
    log_numerator = log_constant - np.log(len(nodes)) - squared_norm / 2
    return QuadratureRule(nodes, log_numerator + (nu / 2 + half_dimension) * jnp.log1p(squared_norm / nu))
