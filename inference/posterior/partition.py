"""A point estimate of the partition, and relabeling of the draws to match it."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int
from scipy.special import xlogy

from taskzoo.inference.draws import count_cluster_sizes, get_thinning_indices
from taskzoo.models.checks import check_choice

#: The maximum number of draws over which the loss is averaged.
_MAX_LOSS_DRAWS = 1000
#: The search starts from the best of this many draws.
_START_CANDIDATE_COUNT = 30
#: A smaller decrease in the expected loss is rounding error.
_LOSS_TOLERANCE = 1e-9


def count_overlaps(
    partition: Int[np.ndarray, " task"], labels: Int[np.ndarray, "draw task"], max_clusters: int
) -> Int[np.ndarray, "draw partition_cluster draw_cluster"]:
    """Return the contingency table of `partition` and each draw of `labels`, both less than `max_clusters`."""
    counts = count_cluster_sizes(partition * max_clusters + labels, max_clusters**2)
    return counts.reshape(-1, max_clusters, max_clusters)


class _ExpectedLoss:
    """The posterior expected loss of a partition, up to a constant.

    Both losses between partitions a and b are sum f(sizes in a) + sum f(sizes in b) - 2 sum f(overlaps).
    f(n) = n log n gives the variation of information, and f(n) = n^2 gives Binder's loss.
    """

    def __init__(self, labels: Int[np.ndarray, "draw task"], max_clusters: int, loss: str) -> None:
        self.labels = labels
        self.max_clusters = max_clusters
        counts = np.arange(labels.shape[1] + 2.0)
        self.f: np.ndarray = xlogy(counts, counts) if loss == "vi" else counts**2
        #: f(n + 1) - f(n).
        self.increments = np.diff(self.f)

    def evaluate(self, partition: np.ndarray) -> float:
        """Return the expected loss of `partition`."""
        overlaps = count_overlaps(partition, self.labels, self.max_clusters)
        return self.f[np.bincount(partition)].sum() - 2 * self.f[overlaps].sum() / len(self.labels)

    def minimize_locally(self, partition: np.ndarray) -> np.ndarray:
        """Return the local minimum that greedy moves of single tasks reach from `partition`."""
        partition = partition.copy()
        draw_index = np.arange(len(self.labels))
        overlaps = count_overlaps(partition, self.labels, self.max_clusters)
        sizes = np.bincount(partition, minlength=self.max_clusters)
        has_changed = True
        while has_changed:
            has_changed = False
            for task in self._find_improvable_tasks(partition, overlaps, sizes):
                old_cluster = partition[task]
                task_labels = self.labels[:, task]
                overlaps[draw_index, old_cluster, task_labels] -= 1
                sizes[old_cluster] -= 1
                task_overlaps = overlaps[draw_index, :, task_labels]
                overlap_increment = self.increments[task_overlaps].mean(0)
                costs = self.increments[sizes] - 2 * overlap_increment
                new_cluster = costs.argmin() if costs.min() < costs[old_cluster] - _LOSS_TOLERANCE else old_cluster
                overlaps[draw_index, new_cluster, task_labels] += 1
                sizes[new_cluster] += 1
                partition[task] = new_cluster
                has_changed = has_changed or new_cluster != old_cluster
        return partition

    def _find_improvable_tasks(self, partition: np.ndarray, overlaps: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the indices of the tasks whose move, with all other tasks fixed, would lower the loss."""
        task_index = np.arange(len(partition))
        join_total = np.zeros((len(partition), self.max_clusters))
        stay_total = np.zeros(len(partition))
        for table, draw_labels in zip(overlaps, self.labels, strict=True):
            join_total += self.increments[table].T[draw_labels]
            stay_total += self.increments[table - 1][partition, draw_labels]
        costs = self.increments[sizes] - 2 * join_total / len(self.labels)
        stay_costs = self.increments[sizes - 1][partition] - 2 * stay_total / len(self.labels)
        costs[task_index, partition] = stay_costs
        return np.flatnonzero(costs.min(1) < stay_costs - _LOSS_TOLERANCE)


def find_best_partition(labels: Int[np.ndarray, "draw task"], max_clusters: int, loss: str) -> Int[np.ndarray, " task"]:
    """Return a partition whose expected `loss` over the draws `labels` no move of one task and no merge lowers.

    `loss` is "vi" or "binder". The clusters, at most `max_clusters`, are numbered by decreasing size.
    """
    check_choice("loss", loss, "vi", "binder")
    labels = labels[get_thinning_indices(len(labels), _MAX_LOSS_DRAWS)]
    objective = _ExpectedLoss(labels, max_clusters, loss)
    start = min(labels[get_thinning_indices(len(labels), _START_CANDIDATE_COUNT)], key=objective.evaluate)
    single_cluster = np.zeros(labels.shape[1], int)
    best = min(objective.minimize_locally(start), single_cluster, key=objective.evaluate)
    while True:
        pairs = itertools.combinations(np.unique(best), 2)
        merges = [np.where(best == second, first, best) for first, second in pairs]
        candidate = objective.minimize_locally(min([best, *merges], key=objective.evaluate))
        if objective.evaluate(candidate) >= objective.evaluate(best) - _LOSS_TOLERANCE:
            break
        best = candidate
    _, first_tasks, inverse, sizes = np.unique(best, return_index=True, return_inverse=True, return_counts=True)
    return np.lexsort((first_tasks, -sizes)).argsort()[inverse]


@dataclass(frozen=True, eq=False)
class AlignedLabels:
    """Draws of the cluster labels, each permuted to maximize its overlap with `partition`, to undo label switching."""

    raw_labels: Int[np.ndarray, "draw task"]
    max_clusters: int
    loss: str = "vi"
    #: The partition to align with. By default, the one that minimizes the expected `loss`.
    reference: Int[np.ndarray, " task"] | None = None

    @cached_property
    def partition(self) -> Int[np.ndarray, " task"]:
        if self.reference is not None:
            return self.reference
        return find_best_partition(self.raw_labels, self.max_clusters, self.loss)

    @cached_property
    def label_permutation(self) -> Int[np.ndarray, "draw cluster"]:
        """The aligned label of each raw label. Clusters with no match in `partition` follow by decreasing size."""
        from scipy.optimize import linear_sum_assignment

        overlaps = count_overlaps(self.partition, self.raw_labels, self.max_clusters).astype(float)
        sizes = overlaps.sum(1, keepdims=True)
        # The penalties total less than one, so they only break ties.
        penalties = sizes * np.arange(self.max_clusters)[:, None]
        overlaps -= penalties / (self.max_clusters * (self.raw_labels.shape[1] + 1))
        return np.array([linear_sum_assignment(table.T, maximize=True)[1] for table in overlaps])

    @cached_property
    def labels(self) -> Int[np.ndarray, "draw task"]:
        return np.take_along_axis(self.label_permutation, self.raw_labels, 1)

    @cached_property
    def sizes(self) -> Int[np.ndarray, "draw cluster"]:
        return count_cluster_sizes(self.labels, self.max_clusters)

    def relabel_clusters(
        self, values: Float[np.ndarray, " draw #cluster *any"]
    ) -> Float[np.ndarray, "draw cluster *any"]:
        """Return `values` with the cluster axis permuted from raw to aligned labels."""
        values = np.broadcast_to(values, (len(values), self.max_clusters, *values.shape[2:]))
        return values[np.arange(len(values))[:, None], self.label_permutation.argsort(1)]
