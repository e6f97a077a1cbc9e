"""Initial partitions for chains and optimizers."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from taskzoo.inference.density.joint import ConditionalGaussianModel
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.density.structure import ModelStructure
from taskzoo.inference.runtime.compilation import jit_to_numpy
from taskzoo.inference.runtime.control_flow import index_tree

#: The initial number of clusters of a Dirichlet process, by start index.
_CLUSTER_COUNTS = (4, 8, 2, 12)
#: The standard deviation of the random log scale of each coordinate in k-means, by start index.
_LOG_SCALE_SDS = (0.0, 0.3, 0.5, 0.5)
#: k-means++ seeding favors outliers, so the best of several runs is kept.
_K_MEANS_RUNS = 3
_K_MEANS_ITERATIONS = 10


class _KMeansResult(NamedTuple):
    sum_of_squares: float
    labels: np.ndarray


@jit_to_numpy
def estimate_singleton_means(problem: Problem, global_latents: Array, task_latents: Array) -> Float[Array, "task base"]:
    """Return for each task of `problem` the posterior mean of a cluster that holds only that task.

    It is conditional on `global_latents` and `task_latents`, and on a base mean of zero.
    """
    model = ConditionalGaussianModel(problem, global_latents, task_latents)
    potentials = model.compute_message(index_tree(model.covariance_factors, 0)).message
    return potentials.compute_conditional().transform_noise().T


def initialize_partition(
    rng: np.random.Generator,
    singleton_means: np.ndarray,
    has_rows: np.ndarray,
    structure: ModelStructure,
    start_index: int,
) -> np.ndarray:
    """Return k-means labels for `singleton_means`, numbered by decreasing cluster size and seeded from `rng`.

    Tasks for which `has_rows` is false get label 0. `start_index` selects the scaling of the coordinates, and also k
    if `structure` is nonparametric.
    """
    is_included = has_rows | (not has_rows.any())
    points = singleton_means[is_included]
    cluster_count = structure.max_clusters
    if structure.is_nonparametric:
        cluster_count = min(_CLUSTER_COUNTS[start_index % len(_CLUSTER_COUNTS)], cluster_count - 1)
    cluster_count = max(min(cluster_count, len(points)), 1)
    # Random scales make the starts differ wherever several partitions fit about equally well.
    points = points * rng.lognormal(0.0, _LOG_SCALE_SDS[start_index % len(_LOG_SCALE_SDS)], points.shape[1])
    runs = [_run_k_means(rng, points, cluster_count) for _ in range(_K_MEANS_RUNS)]
    best = min(runs, key=lambda run: run.sum_of_squares)
    sizes = np.bincount(best.labels, minlength=cluster_count)
    order = np.argsort(-sizes, kind="stable")
    labels = np.zeros(len(is_included), int)
    labels[is_included] = np.argsort(order)[best.labels]
    return labels


def _run_k_means(rng: np.random.Generator, points: np.ndarray, cluster_count: int) -> _KMeansResult:
    def compute_squared_distances(centers: np.ndarray) -> np.ndarray:
        return ((points[:, None] - centers) ** 2).sum(-1)

    centers = points[[rng.integers(len(points))]]
    for _ in range(cluster_count - 1):
        weights = compute_squared_distances(centers).min(1) + 1e-300
        index = rng.choice(len(points), p=weights / weights.sum())
        centers = np.vstack([centers, points[index]])
    for _ in range(_K_MEANS_ITERATIONS):
        one_hot = np.eye(cluster_count)[compute_squared_distances(centers).argmin(1)]
        sizes = one_hot.sum(0)[:, None]
        means = one_hot.T @ points / np.maximum(sizes, 1)
        centers = np.where(sizes > 0, means, centers)
    squared_distances = compute_squared_distances(centers)
    return _KMeansResult(squared_distances.min(1).sum(), squared_distances.argmin(1))
