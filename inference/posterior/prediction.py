"""Posterior predictions for rows, computed in batches of bounded size."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from taskzoo.inference.posterior.summaries import get_interval_quantiles
from taskzoo.inference.result.population import PopulationParameters
from taskzoo.inference.runtime.parallel import concatenate_trees, map_in_threads
from taskzoo.models.hidden import compute_linear_predictor
from taskzoo.models.likelihoods.base import compute_order_statistics
from taskzoo.models.model import Model
from taskzoo.models.standardized import StandardizedData

#: The maximum number of rows x draws (x units, with a hidden layer) in one batch.
_MAX_BATCH_ELEMENTS = 2**17
#: Smaller batches are grouped up to this size, since call overhead would exceed their arithmetic.
_MIN_GROUP_ELEMENTS = _MAX_BATCH_ELEMENTS // 2
#: The number of groups that are held in memory and submitted to the thread pool together.
_GROUPS_PER_SUBMISSION = 64


class PredictionBatch(NamedTuple):
    """The linear predictor for a subset of one task's rows, on the standardized scale."""

    rows: Int[np.ndarray, " row"]
    eta: Float[np.ndarray, "row draw"]
    row_parameter: Float[np.ndarray, "row 1"]
    noise: Float[np.ndarray, "*row draw"]

    @property
    def likelihood_arguments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The arguments of a likelihood's `compute_moments`, `compute_quantiles` and `sample_targets`."""
        return self.eta, self.row_parameter, self.noise


@dataclass(frozen=True, eq=False)
class Predictor:
    """The draws that predictions for a set of tasks need, on the standardized scale."""

    model: Model
    population: PopulationParameters
    coef: Float[np.ndarray, "draw task input"]
    noise: Float[np.ndarray, " draw *task"]
    #: For each draw of a task, the index of the draw of `population` that it is conditioned on.
    ancestor_index: Int[np.ndarray, " draw *task"]

    def take(self, draws: np.ndarray) -> Predictor:
        """Return the predictor restricted to the draw indices `draws`."""
        return replace(self, coef=self.coef[draws], noise=self.noise[draws], ancestor_index=self.ancestor_index[draws])

    def iterate_batches(self, data: StandardizedData, task_of_row: np.ndarray) -> Iterator[PredictionBatch]:
        """Yield batches of the rows of `data`, task by task. Rows whose index in `task_of_row` is -1 are skipped."""
        order = np.argsort(task_of_row, kind="stable")
        tasks, starts = np.unique(task_of_row[order], return_index=True)
        elements_per_row = len(self.coef) if self.model.hidden is None else self.coef[:, 0].size
        batch_size = max(_MAX_BATCH_ELEMENTS // elements_per_row, 1)
        for task, task_rows in zip(tasks, np.split(order, starts[1:]), strict=False):
            if task < 0:
                continue
            ancestors = self.ancestor_index if self.ancestor_index.ndim == 1 else self.ancestor_index[:, task]
            noise = self.noise if self.noise.ndim == 1 else self.noise[:, task]
            coef = np.ascontiguousarray(self.coef[:, task].T)
            shared_coef = self.population.shared[ancestors].T
            hidden_weights = None if self.population.hidden is None else self.population.hidden[ancestors].T
            for rows in np.split(task_rows, range(batch_size, len(task_rows), batch_size)):
                eta = compute_linear_predictor(
                    data.x[rows],
                    coef,
                    hidden=self.model.hidden,
                    hidden_weights=hidden_weights,
                    shared_x=data.shared_x[rows],
                    shared_coef=shared_coef,
                )
                yield PredictionBatch(rows, eta, data.row_parameter[rows, None], noise)


def _group_batches(batches: Iterator[PredictionBatch]) -> Iterator[list[PredictionBatch]]:
    group = []
    element_count = 0
    for batch in batches:
        group.append(batch)
        element_count += batch.eta.size
        if element_count >= _MIN_GROUP_ELEMENTS:
            yield group
            group = []
            element_count = 0
    if group:
        yield group


def _concatenate_batches(group: list[PredictionBatch]) -> PredictionBatch:
    if len(group) == 1:
        return group[0]
    return concatenate_trees([batch._replace(noise=np.broadcast_to(batch.noise, batch.eta.shape)) for batch in group])


def summarize_rows(
    model: Model, batches: Iterator[PredictionBatch], n_rows: int, of: str, prob: float
) -> Float[np.ndarray, "row 4"]:
    """Return the mean, sd and bounds of the central `prob` interval for the `n_rows` rows in `batches`.

    They describe the target or, if `of` is "mean", its expectation under `model`, in the target's units.
    """
    likelihood = model.resolved_likelihood
    levels = get_interval_quantiles(prob)
    table = np.empty((n_rows, 4))

    def summarize_group(group: list[PredictionBatch]) -> None:
        merged = _concatenate_batches(group)
        means, variances = likelihood.compute_moments(*merged.likelihood_arguments)
        variance = means.var(1) + (variances.mean(1) if of == "target" else 0)
        if of == "mean":
            bounds = compute_order_statistics(means, np.array(levels) * (means.shape[1] - 1))
        else:
            # Quantiles of counts are estimated by sampling, which must not depend on the other tasks in the group.
            quantile_batches = [merged] if likelihood.is_conjugate else group
            bounds = np.hstack(
                [likelihood.compute_quantiles(levels, *batch.likelihood_arguments) for batch in quantile_batches]
            )
        table[merged.rows] = np.column_stack([means.mean(1), np.sqrt(variance), *bounds])

    for groups in itertools.batched(_group_batches(batches), _GROUPS_PER_SUBMISSION, strict=False):
        map_in_threads(summarize_group, groups)
    scaling = model.scaling
    mean_and_bounds = [0, 2, 3]
    table[:, mean_and_bounds] = likelihood.unstandardize_target(
        table[:, mean_and_bounds], scaling.center, scaling.scale
    )
    table[:, 1] *= scaling.scale
    return table


def sample_rows(
    model: Model, batches: Iterator[PredictionBatch], shape: tuple[int, int], of: str, rng: np.random.Generator
) -> Float[np.ndarray, "draw row"]:
    """Return an array of `shape` with draws of the target for the rows in `batches`, sampled with `rng`.

    If `of` is "mean", the draws are of its expectation under `model`. Both are in the target's units.
    """
    likelihood = model.resolved_likelihood
    scaling = model.scaling
    draws_by_row = np.empty(shape[::-1])

    def sample_group(job: tuple[list[PredictionBatch], np.random.Generator]) -> None:
        group, group_rng = job
        merged = _concatenate_batches(group)
        if of == "target":
            values = likelihood.sample_targets(group_rng, *merged.likelihood_arguments)
        else:
            values, _ = likelihood.compute_moments(*merged.likelihood_arguments)
        draws_by_row[merged.rows] = likelihood.unstandardize_target(values, scaling.center, scaling.scale)

    for groups in itertools.batched(_group_batches(batches), _GROUPS_PER_SUBMISSION, strict=False):
        map_in_threads(sample_group, list(zip(groups, rng.spawn(len(groups)), strict=True)))
    return draws_by_row.T
