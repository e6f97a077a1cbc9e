"""Posterior draws on the standardized scale, in the form that every method returns."""

from collections.abc import Iterator
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

#: The fields of `Draws` that have a task axis, and its index.
TASK_AXES = {"task_latents": 2, "labels": 1, "random_effects": 1, "coef": 1}
_TILE_SIZE = 1000


class Draws(NamedTuple):
    """Draws on the first axis, chain after chain. With the parts of a draw's `Law`, for task t in cluster k:

    coef_t = mean_t + base (base_mean + cluster_deviations_k) + [factor_k, diag(scale_k)] u_t.
    """

    #: Unconstrained, as a method returns them. `Result.bind_constrained` replaces them with constrained values.
    global_latents: Float[Any, "draw latent"]
    task_latents: Float[Any, "draw latent task"]
    base_mean: Float[Any, "draw base"]
    #: Under a field, its value at each node.
    cluster_deviations: Float[Any, "draw cluster base"]
    labels: Int[Any, "draw task"]
    #: The first `Problem.stored_effect_count` entries of u.
    random_effects: Float[Any, "draw task effect"]
    coef: Float[Any, "draw task input"]

    def take(self, index: Any) -> Draws:
        """Return the draws at `index`."""
        return jax.tree.map(lambda values: values[index], self)


def take_first_tasks(draws: Draws, task_count: int) -> Draws:
    """Return `draws` for the first `task_count` tasks, which drops the padding."""
    indices = {name: (slice(None),) * axis + (slice(task_count),) for name, axis in TASK_AXES.items()}
    return draws._replace(**{name: getattr(draws, name)[index] for name, index in indices.items()})


def get_thinning_indices(total_count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices below `total_count`."""
    return np.linspace(0, total_count - 1, min(total_count, max_count)).round().astype(int)


def count_cluster_sizes(labels: Int[np.ndarray, "draw task"], max_clusters: int) -> Int[np.ndarray, "draw cluster"]:
    """Return the size of each of `max_clusters` clusters in each draw of `labels`."""
    flat_labels = labels + max_clusters * np.arange(len(labels))[:, None]
    return np.bincount(flat_labels.ravel(), minlength=len(labels) * max_clusters).reshape(len(labels), max_clusters)


def compute_membership(labels: Int[np.ndarray, "draw task"], max_clusters: int) -> Float[np.ndarray, "task cluster"]:
    """Return the fraction of the draws of `labels` in which each task is in each of `max_clusters` clusters."""
    return count_cluster_sizes(labels.T, max_clusters) / len(labels)


def compute_coclustering(labels: Int[np.ndarray, "draw task"], max_clusters: int) -> Float[np.ndarray, "task task"]:
    """Return the fraction of the draws of `labels` in which two tasks share one of `max_clusters` clusters.

    It is computed in tiles, because each pass over the full matrix would cost as much as the matrix products.
    """
    task_count = labels.shape[1]
    labels = labels.astype(np.min_scalar_type(max_clusters))
    occupied_draws = [(labels == cluster).any(1) for cluster in range(max_clusters)]

    def iterate_indicators(tile: slice) -> Iterator[np.ndarray]:
        return ((labels[draws, tile] == cluster).astype(np.float32) for cluster, draws in enumerate(occupied_draws))

    coclustering = np.empty((task_count, task_count))
    tiles = [slice(start, start + _TILE_SIZE) for start in range(0, task_count, _TILE_SIZE)]
    for rows, columns in combinations_with_replacement(tiles, 2):
        counts = sum(a.T @ b for a, b in zip(iterate_indicators(rows), iterate_indicators(columns), strict=True))
        fractions = counts / np.float64(len(labels))
        coclustering[rows, columns] = fractions
        coclustering[columns, rows] = fractions.T
    return coclustering
