"""The fit that `adapt` returns: new tasks under another fit's population."""

import os
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from taskzoo.datasets import DataError, TaskData
from taskzoo.datasets.errors import format_list
from taskzoo.datasets.schema import to_names
from taskzoo.inference.findings import Diagnosis, Finding
from taskzoo.inference.fits.base import Fit
from taskzoo.inference.fits.fitted_model import FittedModel
from taskzoo.inference.posterior.dataset import PosteriorDatasetBuilder
from taskzoo.inference.posterior.new_tasks import NewTaskPosterior
from taskzoo.inference.posterior.prediction import Predictor
from taskzoo.inference.posterior.summaries import summarize_posterior
from taskzoo.inference.storage.schema import SavedNewTasks
from taskzoo.models.checks import check_choice

_MIN_EFFECTIVE_SAMPLE_SIZE = 50
#: The co-clustering of two tasks is undefined if both are in new clusters with more than this probability.
_MAX_JOINT_NEW_PROBABILITY = 0.05


class AdaptedFit(Fit):
    """New tasks, under the scaling and cluster numbers of `parent`. A cluster that it lacks is "new", or -1."""

    def __init__(
        self, parent: Fit, fitted: FittedModel, data: TaskData, row_count: int, new_tasks: NewTaskPosterior
    ) -> None:
        super().__init__(fitted, data, row_count)
        self.parent = parent
        self._new_tasks = new_tasks

    @cached_property
    def posterior(self) -> xr.Dataset:
        predictor = self._predictor
        parent_builder = self._fitted.dataset_builder
        coef = [
            parent_builder.raw_scale.take(ancestors).transform_coefficients(predictor.coef[:, [task]])
            for task, ancestors in enumerate(predictor.ancestor_index.T)
        ]
        variables: dict[str, Any] = {"coef": (("task", "input"), np.hstack(coef))}
        if predictor.population.noise.ndim == 2:
            variables["task_noise"] = ("task",), predictor.noise * self.scaling.scale
        if (factor_scores := self._new_tasks.factor_scores).size:
            rotation = parent_builder.rotation[predictor.ancestor_index]
            variables["sources"] = ("task", "source"), (rotation @ factor_scores[..., None])[..., 0]
        if self.has_clusters:
            variables["assignment"] = ("task",), self._labels
        builder = PosteriorDatasetBuilder(self.model, self.data, predictor.population, self._result.chains)
        return builder.build_dataset(variables)

    def summary(self, variables: str | Iterable[str] | None = None, *, prob: float = 0.9) -> pd.DataFrame:
        """Return `Fit.summary` of `variables` at `prob`: by default each coefficient, with its population sd."""
        table = summarize_posterior(self.posterior, to_names(variables) or ["coef"], prob, False)
        if variables is None:
            sd = self._result.population.total_covariance.compute_sd(self._fitted.dataset_builder.raw_scale.matrix)
            table["population_sd"] = np.tile(np.sqrt((sd**2).mean(0)), self.data.n_tasks)
        return table

    def diagnose(self) -> Diagnosis:
        findings = self._result.findings
        sample_sizes = self._new_tasks.effective_sample_size
        if (is_unreliable := sample_sizes < _MIN_EFFECTIVE_SAMPLE_SIZE).any():
            message = (
                f"The task {format_list(self.data.tasks[is_unreliable])} moves the population so much that the "
                f"parent's draws have an effective sample size of only {sample_sizes.min():.0f} for it."
            )
            findings += (Finding("failure", "adaptation", message, "Refit with the old and new tasks together."),)
        return Diagnosis(findings, self._result.metrics | {"adapted_ess": float(sample_sizes.min())})

    def partition(self, loss: str = "vi", *, confidence: bool = False) -> Any:
        """Return each task's most probable cluster, as `Fit.partition` does with `confidence`.

        The tasks are independent, so `loss` has no effect.
        """
        check_choice("loss", loss, "vi", "binder")
        probabilities = self.membership().rename(columns={"new": -1})
        clusters = probabilities.idxmax(axis=1).astype(int).rename("cluster")
        return clusters.to_frame().assign(confidence=probabilities.max(axis=1)) if confidence else clusters

    def clusters(self, *, prob: float = 0.9) -> pd.DataFrame:
        return self.parent.clusters(prob=prob)

    def gates(self, *, prob: float = 0.9) -> pd.DataFrame:
        return self.parent.gates(prob=prob)

    def loadings(self) -> pd.DataFrame:
        return self.parent.loadings()

    def explained(self, *, prob: float = 0.9) -> pd.DataFrame:
        return self.parent.explained(prob=prob)

    def adapt(self, new: Any, *, seed: int = 0) -> Fit:
        self._check_can_add_tasks()
        return self.parent.adapt(new, seed=seed)

    def _compute_loo(self, unit: str, draws: int | None) -> tuple[Any, list[str]]:
        raise ValueError("An adapted fit has no scores. Fit the old and new tasks together.")

    def kfold(self, unit: str = "row", folds: Any = 10, *, seed: int = 0) -> Any:
        return self.loo(unit)

    def single_task(self) -> pd.DataFrame:
        raise ValueError("An adapted fit has no single-task estimates. Fit the new tasks with tz.priors.Independent().")

    def to_arviz(self, unit: str = "row", *, draws: int | None = None, seed: int = 0) -> xr.DataTree:
        """Return `Fit.to_arviz` for `draws` and `seed`, without the log likelihood and log prior, so for any `unit`."""
        return xr.DataTree.from_dict(self._build_arviz_groups(self.sample_predictions(draws=draws, seed=seed)))

    def save(self, path: str | os.PathLike[str], *, rows: bool = True) -> None:
        new_tasks = SavedNewTasks(self._trim_data(self.data, rows), self._row_count, self._new_tasks)
        self._write_file(path, rows, {}, new_tasks)

    @property
    def formula(self) -> None:
        return None

    @property
    def title(self) -> str:
        return f"{self._row_count:,} rows in {self.data.n_tasks:,} new tasks, adapted to: {self.parent.title}"

    @property
    def _predictor(self) -> Predictor:
        return self._new_tasks.predictor

    def _get_known_tasks(self) -> list[tuple[TaskData, Predictor]]:
        return [*super()._get_known_tasks(), (self._fitted.data, self._fitted.predictor)]

    def _check_can_add_tasks(self) -> None:
        if self._result.problem.structure.has_field:
            raise DataError(
                "Further tasks would not learn from their adapted neighbors. Refit with all the rows, or use "
                "fit.parent to leave the adapted tasks out."
            )

    @cached_property
    def _labels(self) -> np.ndarray:
        cluster_index = self._new_tasks.cluster_index
        labels = self._fitted.aligned_labels.label_permutation[self._predictor.ancestor_index, cluster_index]
        return np.where(cluster_index < 0, -1, labels)

    def _get_assignments(self) -> tuple[np.ndarray, list[Any]]:
        cluster_count = self._fitted.reported_cluster_count
        names = [*range(cluster_count), *(["new"] if self.has_clusters else [])]
        return np.where(self._labels < 0, cluster_count, self._labels), names

    def _compute_coclustering(self, task_indices: np.ndarray) -> np.ndarray:
        """Return NaN for pairs that are probably both in new clusters: independent draws cannot identify those."""
        probabilities = self.membership().drop(columns="new", errors="ignore").to_numpy()[task_indices]
        new_probability = 1 - probabilities.sum(1)
        is_undefined = np.outer(new_probability, new_probability) > _MAX_JOINT_NEW_PROBABILITY
        coclustering = np.where(is_undefined, np.nan, probabilities @ probabilities.T)
        np.fill_diagonal(coclustering, 1.0)
        return coclustering
