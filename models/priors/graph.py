"""A prior that smooths coefficients over a similarity graph (Feldman, Gupta and Frigyik, 2014)."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from scipy import sparse

from taskzoo.datasets import DataError, TaskData
from taskzoo.datasets.errors import format_list, format_value
from taskzoo.datasets.values import find_indices
from taskzoo.models.checks import check_positive, to_float
from taskzoo.models.equations import format_half_normal, format_number
from taskzoo.models.field import Links
from taskzoo.models.law import Law, Tasks
from taskzoo.models.priors.base import Prior, sample_vector
from taskzoo.models.priors.fields import LaplacianField, compute_mean_degree
from taskzoo.models.similarity import Similarity

#: Replaces the similarity once the graph is built, so that graphs of equal shape share a compiled program.
_EMPTY_SIMILARITY = Similarity(None, sparse.csr_array((0, 0)))


def _convert_strength(value: Any) -> Any:
    return None if value is None else to_float(value)


class Graph(Prior):
    """Across tasks, each coefficient is a Gaussian Markov random field with mean zero and precision

        strength L + diag(1 / (n level_scale^2)),

    where L is the graph Laplacian of the similarity A, and n the size of each task's connected component. The first
    term is the penalty sum_{r<s} A_rs (coef_r - coef_s)^2. The second makes each component's average
    N(0, level_scale^2).

    Args:
        similarity: a labeled DataFrame, an edge list, or a dense or sparse matrix in the tasks' sorted order.
            Labels that are not in the data are tasks with no rows, which can be predicted or adapted to.
        strength: the multiplier of L. By default it is learned for each coefficient, as
            1 / (sd^2 x the mean of L's nonzero diagonal).
        scatter: whether tasks also have idiosyncratic noise N(0, diag(shock^2)).
        level_scale: the prior standard deviation of each connected component's average.
        sd_scale: the scale of the half-normal priors of `sd` and `shock`.
    """

    similarity: Any = eqx.field(static=True, converter=Similarity.from_value)
    strength: float | None = eqx.field(converter=_convert_strength, default=None)
    scatter: bool = eqx.field(static=True, default=False, kw_only=True)
    level_scale: float = eqx.field(converter=to_float, default=2.5, kw_only=True)
    sd_scale: float = eqx.field(converter=to_float, default=1.0, kw_only=True)

    def __check_init__(self) -> None:
        check_positive(self, "level_scale", "sd_scale", *(() if self.strength is None else ("strength",)))
        edges = self.similarity.matrix.tocoo()
        labels = self.similarity.labels
        if (edges.data < 0).any():
            endpoints = (indices[np.argmin(edges.data)] for indices in edges.coords)
            source, target = (format_value(index if labels is None else labels[index]) for index in endpoints)
            raise DataError(f"The similarity of {source} and {target} is negative. Graph needs 0 or more.")

    def strip_metadata(self) -> Graph:
        return replace(self, similarity=_EMPTY_SIMILARITY)

    def link(self, data: TaskData, fitted: Links | None) -> Links:
        from scipy.sparse.csgraph import connected_components

        matrix, node_id = _reorder_tasks_first(self.similarity, data.tasks, are_new=fitted is not None)
        matrix.eliminate_zeros()
        edges = sparse.triu(matrix, format="coo")
        _, component = connected_components(matrix, directed=False)
        component_size = np.bincount(component)[component]
        return Links.from_edges(edges.row, edges.col, edges.data, node_values=component_size, node_id=node_id)

    def __call__(self, tasks: Tasks) -> Law:
        links = tasks.graph
        sd_scale = jnp.broadcast_to(self.sd_scale, tasks.n_inputs)
        if self.strength is None:
            sd = sample_vector("sd", dist.HalfNormal(sd_scale))
        else:
            sd = jnp.broadcast_to(self.strength * compute_mean_degree(links), tasks.n_inputs) ** -0.5
        # Below this bound, the diagonal term is lost to rounding next to the Laplacian, and chains get stuck.
        sd = jnp.maximum(sd, 1e-6 * self.level_scale * links.n_nodes**0.5)
        return Law(
            jnp.zeros(tasks.n_inputs),
            scale=sample_vector("shock", dist.HalfNormal(sd_scale)) if self.scatter else None,
            field=LaplacianField.from_links(links, jnp.diag(sd), (sd / self.level_scale) ** 2),
        )

    def equations(self) -> list[str]:
        matrix = self.similarity.matrix
        level_scale = format_number(self.level_scale)
        lines = [
            "coef[t] ~ N(g[t], diag(shock^2))" if self.scatter else "coef[t] = g[t]",
            f"g ~ N(0, inverse(strength L + I / ({level_scale}^2 component size))), over the tasks",
            f"L = the Laplacian of {matrix.count_nonzero() // 2:,} edges between {matrix.shape[0]:,} tasks",
        ]
        if self.strength is None:
            lines += ["strength = 1 / (sd^2 mean degree), by coefficient", format_half_normal("sd", self.sd_scale)]
        else:
            lines.append(f"strength = {format_number(self.strength)}")
        if self.scatter:
            lines.append(format_half_normal("shock", self.sd_scale))
        return lines


def _reorder_tasks_first(similarity: Similarity, tasks: pd.Index, are_new: bool) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the matrix of `similarity` with `tasks` before its other labels, and each node's original index.

    `are_new` is whether `tasks` are new tasks of an existing fit.
    """
    labels = similarity.labels
    if labels is None and are_new:
        raise DataError("A similarity without labels cannot be extended to new tasks. Refit with one that names them.")
    if labels is None:
        return similarity.get_matrix(tasks), np.arange(len(tasks))
    task_indices = find_indices(pd.Series(tasks), labels)
    other_indices = np.setdiff1d(np.arange(len(labels)), task_indices)
    if not (are_new or len(other_indices)):
        return similarity.get_matrix(tasks), task_indices
    # If there are also unmatched labels, a task without a label is more likely misspelled than isolated.
    if (task_indices < 0).any():
        raise DataError(
            f"The similarity does not name the task {format_list(tasks[task_indices < 0])}, and its labels "
            f"{format_list(labels[other_indices], 3)} are not among these tasks. Check their spelling and type. "
            "To name a task that has no neighbors, add an edge from it to itself."
        )
    indices = np.r_[task_indices, other_indices]
    return similarity.matrix[indices][:, indices], indices
