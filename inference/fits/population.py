"""The fit that `tz.fit` returns: the tasks, together with the population that they come from."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from taskzoo.datasets import DataError
from taskzoo.datasets.errors import format_list
from taskzoo.datasets.schema import to_names
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.draws import Draws, compute_membership, get_thinning_indices
from taskzoo.inference.findings import Diagnosis, warn_of_failures
from taskzoo.inference.fits.adapted import AdaptedFit
from taskzoo.inference.fits.base import NEW_TASKS, Fit
from taskzoo.inference.fits.fitted_model import FittedModel
from taskzoo.inference.posterior.cluster_summaries import summarize_clusters, summarize_gates
from taskzoo.inference.posterior.log_prior import compute_log_priors
from taskzoo.inference.posterior.new_tasks import sample_new_tasks
from taskzoo.inference.posterior.no_pooling import estimate_unpooled_modes
from taskzoo.inference.posterior.partition import AlignedLabels
from taskzoo.inference.posterior.prediction import Predictor
from taskzoo.inference.posterior.summaries import (
    flatten_variables,
    get_interval_quantiles,
    summarize_columns,
    summarize_posterior,
)
from taskzoo.inference.runtime.progress import Progress
from taskzoo.inference.scoring.kfold import cross_validate
from taskzoo.inference.scoring.loo import compute_psis_loo
from taskzoo.inference.scoring.pointwise import compute_log_likelihood_matrix, iterate_log_likelihood_blocks
from taskzoo.models.checks import check_choice

#: The default number of draws for scores that need importance sampling within each task.
_SCORED_DRAW_COUNT = 1000
_SINGLE_TASK_DRAW_COUNT = 50


class PopulationFit(Fit):
    def __init__(self, fitted: FittedModel) -> None:
        super().__init__(fitted, fitted.data, fitted.row_count)

    @cached_property
    def posterior(self) -> xr.Dataset:
        fitted = self._fitted
        labels = fitted.aligned_labels if self.has_clusters else None
        return fitted.dataset_builder.build_posterior(self._result.draws.coef, labels, fitted.has_hyperparameters)

    @cached_property
    def sample_stats(self) -> xr.Dataset:
        """The method's statistics for each draw, such as "lp" and "diverging"."""
        variables: Any = {name: ((), values) for name, values in self._result.stats.items()}
        return self._fitted.dataset_builder.build_dataset(variables)

    @cached_property
    def estimate(self) -> xr.Dataset:
        """Empirical Bayes only: the maximizer, each task's posterior mode, and "log_likelihood" there."""
        if self._result.estimate is None:
            raise AttributeError("Only a fit by tz.EmpiricalBayes() has a point estimate. See posterior.")
        fitted = self._fitted
        modes, population, log_likelihood = self._result.estimate
        labels = None
        if self.has_clusters:
            max_clusters = population.cluster_means.shape[1]
            labels = AlignedLabels(modes.labels, max_clusters, reference=fitted.aligned_labels.partition)
        builder = replace(fitted.dataset_builder, population=population, chains=1, reference=self._result.population)
        estimate = builder.build_posterior(modes.coef, labels, fitted.has_hyperparameters)
        log_likelihood -= self._row_count * np.log(self.scaling.scale)
        return estimate.squeeze(["chain", "draw"], drop=True).assign(log_likelihood=log_likelihood)

    def summary(self, variables: str | Iterable[str] | None = None, *, prob: float = 0.9) -> pd.DataFrame:
        """Return `Fit.summary` of `variables` at `prob`: by default the population's. Pass "coef" for the tasks."""
        names = to_names(variables) or [
            str(name)
            for name, values in self.posterior.data_vars.items()
            if not ({"task", "cluster"} & set(values.dims) or name == "loadings")
            or (name == "coef" and not self._fitted.has_hyperparameters)
        ]
        is_mcmc = self._result.log_importance_ratio is None
        table = summarize_posterior(self.posterior, names, prob, is_mcmc)
        if self._result.estimate is not None:
            estimate = self.estimate.expand_dims(["chain", "draw"])
            values, index = flatten_variables(estimate, set(names) & set(self.estimate))
            table.insert(0, "estimate", pd.Series(values[0, 0], index))
        return table

    def diagnose(self) -> Diagnosis:
        return self._fitted.diagnosis

    def partition(self, loss: str = "vi", *, confidence: bool = False) -> Any:
        labels = self._fitted.aligned_labels
        if loss != labels.loss:
            labels = AlignedLabels(labels.raw_labels, labels.max_clusters, loss)
        clusters = pd.Series(labels.partition, self.data.tasks, name="cluster")
        if not confidence:
            return clusters
        probabilities = compute_membership(labels.labels, labels.max_clusters)
        return clusters.to_frame().assign(confidence=probabilities[np.arange(len(clusters)), labels.partition])

    def cluster_count(self) -> pd.Series:
        """Return the posterior probability of each number of occupied clusters."""
        counts = pd.Series((self._fitted.aligned_labels.sizes > 0).sum(1), name="n_clusters")
        return counts.value_counts(normalize=True).sort_index().rename("probability")

    def clusters(self, *, prob: float = 0.9) -> pd.DataFrame:
        if not self.has_clusters:
            raise ValueError("This prior has no clusters. Use tz.priors.Clusters, Gated or DirichletProcess.")
        fitted = self._fitted
        alignment = fitted.dataset_builder.raw_scale.alignment
        return summarize_clusters(
            fitted.aligned_labels, self._result.population, alignment, self.posterior, fitted.cluster_evidence, prob
        )

    def gates(self, *, prob: float = 0.9) -> pd.DataFrame:
        labels = self._fitted.aligned_labels
        if self._result.population.gate is None or labels.max_clusters < 2:
            raise ValueError("This prior has no gate. Use tz.priors.Gated with two clusters or more.")
        return summarize_gates(labels, self.posterior, self._fitted.cluster_evidence, get_interval_quantiles(prob))

    def loadings(self) -> pd.DataFrame:
        return self._get_factor_variable("loadings").mean(["chain", "draw"]).to_pandas().T

    def explained(self, *, prob: float = 0.9) -> pd.DataFrame:
        shares = self._get_factor_variable("explained")
        return summarize_columns(shares.to_numpy().reshape(-1, shares.shape[-1]), prob, shares["source"].to_index())

    def adapt(self, new: Any, *, seed: int = 0) -> AdaptedFit:
        data = self._encode_new_tasks(new, target=True)
        if data.n_rows == 0:
            raise DataError("The table is empty. To predict a task without rows, pass " + NEW_TASKS + " to predict.")
        if (is_known := self.data.locate(data.tasks) >= 0).any():
            raise DataError(
                f"The fit already has the task {format_list(data.tasks[is_known])}. adapt is for new tasks: "
                "give them new labels, or refit with all the rows."
            )
        progress = Progress(self._fitted.show_progress)
        new_tasks = sample_new_tasks(self.model, self._result, data, np.random.default_rng(seed), progress)
        adapted = AdaptedFit(self, self._fitted, data, data.n_rows, new_tasks)
        warn_of_failures(adapted.diagnose().findings)
        return adapted

    def kfold(self, unit: str = "row", folds: Any = 10, *, seed: int = 0) -> Any:
        self._check_scorable(unit)
        log_scale = np.log(self.scaling.scale)
        show_progress = self._fitted.show_progress
        return cross_validate(
            self.model, self._result, self.method, self.data, unit, folds, log_scale, seed, show_progress
        )

    def single_task(self) -> pd.DataFrame:
        self._require_rows()
        draw_indices = get_thinning_indices(len(self._result.draws.coef), _SINGLE_TASK_DRAW_COUNT)
        problem, draws = self._result.bind_constrained()
        modes = estimate_unpooled_modes(problem, draws.take(draw_indices))
        builder = self._fitted.dataset_builder
        coef = builder.raw_scale.take(draw_indices).transform_coefficients(modes)
        return pd.DataFrame(coef.mean(0), self.data.tasks, pd.Index(builder.inputs, name="input"))

    def to_arviz(self, unit: str = "row", *, draws: int | None = None, seed: int = 0) -> xr.DataTree:
        draw_indices = self._thin_scored_draws(draws)
        predictive = self.sample_predictions(draws=draw_indices.size, seed=seed)
        log_likelihood = compute_log_likelihood_matrix(*self._get_scoring_inputs(unit, draw_indices.ravel()))
        coords = {"chain": predictive["chain"].to_numpy(), "draw": draw_indices[0]}
        groups = self._build_arviz_groups(predictive)
        groups["sample_stats"] = self.sample_stats.isel(draw=draw_indices[0])
        groups["log_likelihood"] = xr.Dataset(
            {self.data.variable: ((*coords, unit), log_likelihood.reshape(*draw_indices.shape, -1))},
            coords | {unit: self._get_unit_labels(unit)},
        )
        if log_priors := compute_log_priors(self._result, draw_indices.ravel(), self._fitted.has_hyperparameters):
            variables = {
                name: (tuple(coords), values.reshape(draw_indices.shape)) for name, values in log_priors.items()
            }
            groups["log_prior"] = xr.Dataset(variables, coords)
        return xr.DataTree.from_dict(groups)

    def save(self, path: str | os.PathLike[str], *, rows: bool = True) -> None:
        self._write_file(path, rows, {"sample_stats": self.sample_stats}, None)

    @property
    def _predictor(self) -> Predictor:
        return self._fitted.predictor

    def _get_assignments(self) -> tuple[np.ndarray, list[Any]]:
        return self._fitted.aligned_labels.labels, list(range(self._fitted.reported_cluster_count))

    def _select_tasks(self, task_slice: slice) -> xr.Dataset:
        builder = self._fitted.dataset_builder
        labels = self._fitted.aligned_labels if self.has_clusters else None
        return builder.build_dataset(
            builder.build_task_variables(self._result.draws.coef, labels, task_slice), task_slice
        )

    def _compute_loo(self, unit: str, draws: int | None) -> tuple[Any, list[str]]:
        draw_indices = self._thin_scored_draws(draws).ravel()
        blocks = iterate_log_likelihood_blocks(*self._get_scoring_inputs(unit, draw_indices))
        labels = self._get_unit_labels(unit)
        has_rows = np.bincount(self.data.task_index, minlength=len(labels)) > 0 if unit == "task" else slice(None)
        return compute_psis_loo(blocks, self._result.log_importance_ratio, draw_indices, unit, labels, has_rows)

    def _thin_scored_draws(self, draws: int | None) -> np.ndarray:
        return self._thin_draws(_SCORED_DRAW_COUNT if draws is None and not self.likelihood.is_conjugate else draws)

    def _get_unit_labels(self, unit: str) -> np.ndarray:
        return (self.data.tasks if unit == "task" else self.data.row_labels).to_numpy()

    def _check_scorable(self, unit: str) -> None:
        check_choice("unit", unit, "row", "task")
        self._require_rows()
        if self.data.n_rows == 0:
            raise DataError("A fit without rows has nothing to score.")

    def _get_scoring_inputs(self, unit: str, draw_indices: np.ndarray) -> tuple[Problem, Draws, str, float, Progress]:
        self._check_scorable(unit)
        problem, draws = self._result.bind_constrained()
        log_scale = np.log(self.scaling.scale)
        return problem, draws.take(draw_indices), unit, log_scale, Progress(self._fitted.show_progress)
