"""The interface of every fit: draws in the user's units, predictions, and the tasks' clusters."""

import itertools
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from taskzoo.datasets import DataError, TaskData
from taskzoo.datasets.display import format_html
from taskzoo.datasets.errors import format_list, suggest_name
from taskzoo.datasets.limits import require_memory
from taskzoo.datasets.messages import mention_parameter
from taskzoo.inference.draws import compute_coclustering, compute_membership, get_thinning_indices
from taskzoo.inference.findings import Diagnosis
from taskzoo.inference.fits.fitted_model import FittedModel
from taskzoo.inference.posterior.new_tasks import sample_new_tasks
from taskzoo.inference.posterior.prediction import PredictionBatch, Predictor, sample_rows, summarize_rows
from taskzoo.inference.posterior.summaries import summarize_ranks
from taskzoo.inference.runtime.progress import Progress
from taskzoo.inference.storage.schema import SavedFit, SavedNewTasks
from taskzoo.inference.storage.serialization import write_fit
from taskzoo.models.checks import check_choice, require_integer
from taskzoo.models.field import Links
from taskzoo.models.likelihoods import Bernoulli, Likelihood
from taskzoo.models.lme4 import format_lme4_formula
from taskzoo.models.scaling import Scaling

NEW_TASKS = mention_parameter("new_tasks", "new_tasks=True")
#: A notebook shows the summary table of a fit with at most this many coefficients over all tasks.
_MAX_DISPLAYED_COEFFICIENTS = 20_000
_PREDICTION_COLUMNS = ["mean", "sd", "lower", "upper"]


class Fit(ABC):
    """The result of `tz.fit` or of `adapt`.

    Attributes:
        model: the model, with the likelihood and the scaling that it took from the data.
        data: the rows that were fitted.
        method: the inference method.
    """

    def __init__(self, fitted: FittedModel, data: TaskData, row_count: int) -> None:
        self.model = fitted.model
        self.data = data
        self.method = fitted.method
        self._fitted = fitted
        self._result = fitted.result
        self._row_count = row_count

    @property
    @abstractmethod
    def posterior(self) -> xr.Dataset:
        """The draws in the user's units. "coef" has dimensions (chain, draw, task, input)."""

    @abstractmethod
    def summary(self, variables: str | Iterable[str] | None = None, *, prob: float = 0.9) -> pd.DataFrame:
        """Return the mean, sd and central interval of probability `prob` of the `variables` in `posterior`."""

    @abstractmethod
    def diagnose(self) -> Diagnosis:
        """Return whether inference worked, and each finding with its remedy."""

    @abstractmethod
    def partition(self, loss: str = "vi", *, confidence: bool = False) -> Any:
        """Return the point estimate of the clustering, as a Series by task.

        Args:
            loss: "vi" minimizes the posterior expected variation of information, and "binder" Binder's loss.
            confidence: return a frame that also has the probability of each task's assigned cluster.
        """

    @abstractmethod
    def clusters(self, *, prob: float = 0.9) -> pd.DataFrame:
        """Return each cluster's mean coefficients with intervals of probability `prob`, its sd and its separation."""

    @abstractmethod
    def gates(self, *, prob: float = 0.9) -> pd.DataFrame:
        """Return each cluster's odds ratio against cluster 0 per unit of each task feature, with `prob` intervals."""

    @abstractmethod
    def loadings(self) -> pd.DataFrame:
        """Return the posterior mean loading of each latent factor on each coefficient."""

    @abstractmethod
    def explained(self, *, prob: float = 0.9) -> pd.DataFrame:
        """Return each latent factor's share of the standardized between-task variance, with `prob` intervals."""

    @abstractmethod
    def adapt(self, new: Any, *, seed: int = 0) -> Fit:
        """Return a fit of the unseen tasks in the table `new`, from this fit's population and their own rows.

        Each new task is fitted independently of the others, and may form a new cluster. `seed` fixes the draws.
        """

    def loo(self, unit: str = "row", *, draws: int | None = None) -> Any:
        """Return ArviZ's `ELPDData` by PSIS-LOO, from at most `draws` draws.

        `unit` is "row" to predict another row of a known task, or "task" to predict a new task.
        """
        scores, messages = self._compute_loo(unit, draws)
        for message in messages:
            warnings.warn(message, stacklevel=2)
        return scores

    @abstractmethod
    def _compute_loo(self, unit: str, draws: int | None) -> tuple[Any, list[str]]:
        """Return the result of `loo` and the messages of its warnings."""

    @abstractmethod
    def kfold(self, unit: str = "row", folds: Any = 10, *, seed: int = 0) -> Any:
        """Return `ELPDData` for `unit` as `loo` does, from one refit for each fold.

        `folds` is their number, or the fold of each row or task. `seed` fixes the folds and the refits.
        """

    @abstractmethod
    def single_task(self) -> pd.DataFrame:
        """Return each task's no-pooling estimate: its coefficients from its own rows alone, under a weak prior."""

    @abstractmethod
    def to_arviz(self, unit: str = "row", *, draws: int | None = None, seed: int = 0) -> xr.DataTree:
        """Return the posterior, data, posterior predictive draws, log likelihood by `unit`, and log prior for ArviZ.

        It holds at most `draws` draws, and `seed` fixes the predictive ones.
        """

    @property
    @abstractmethod
    def _predictor(self) -> Predictor: ...

    @abstractmethod
    def _get_assignments(self) -> tuple[np.ndarray, list[Any]]:
        """Return the draws of each task's cluster as indices into a list of cluster names, and that list."""

    @property
    def likelihood(self) -> Likelihood:
        return self.model.resolved_likelihood

    @property
    def scaling(self) -> Scaling:
        return self.model.scaling

    @property
    def has_clusters(self) -> bool:
        """Whether the prior is a mixture."""
        return self._result.problem.structure.is_mixture

    @property
    def has_rows(self) -> bool:
        """Whether `data` holds the fitted rows. They are absent after `rows=False`, `TaskSums` or `fit_sharded`."""
        return self.data.n_rows >= self._row_count

    @property
    def uses_task_features(self) -> bool:
        """Whether the prior reads task features, which new tasks must then have."""
        return self._result.problem.structure.uses_features

    @property
    def links(self) -> Links | None:
        """The graph that the prior's `link` built for the fitted tasks. Under `Evolving`, `node_id` is their time."""
        return self._result.problem.tasks.links

    @property
    def formula(self) -> str | None:
        """The lme4 call for the same model without its hyperpriors, if there is one."""
        return format_lme4_formula(self.model, self.data)

    @property
    def title(self) -> str:
        """One line that names the prior, the likelihood, the method and the size of the data."""
        likelihood = type(self.likelihood).__name__
        if isinstance(self.likelihood, Bernoulli) and self.data.classes is not None:
            likelihood += f" for P({self.data.target} = {format_list(self.data.classes[1:])})"
        hidden = self.model.hidden
        layer = "" if hidden is None else f", {hidden.units} {hidden.activation} units"
        return (
            f"{type(self.model.prior).__name__} prior{layer}, {likelihood}, by {type(self.method).__name__}, "
            f"on {self._row_count:,} rows in {self.data.n_tasks:,} tasks"
        )

    @abstractmethod
    def save(self, path: str | os.PathLike[str], *, rows: bool = True) -> None:
        """Write one netCDF file to `path`, for `tz.load` and ArviZ. It holds only the columns that the model reads.

        Without `rows`, the loaded fit predicts and adapts as before, but cannot be scored.
        """

    def rank(self, coefficient: str = "intercept", *, prob: float = 0.9) -> pd.DataFrame:
        """Return the tasks by their mean rank in `coefficient`, largest first, with intervals of probability `prob`."""
        coef = self.posterior["coef"]
        names = coef["input"].to_numpy().tolist()
        if coefficient not in names:
            raise DataError(f"There is no per-task coefficient {coefficient!r}. {suggest_name(coefficient, names)}")
        draws = coef.sel(input=coefficient).to_numpy().reshape(-1, self.data.n_tasks)
        return summarize_ranks(draws, prob, self.data.tasks)

    def chunks(self, tasks: int = 10_000) -> Iterator[xr.Dataset]:
        """Return an iterator over the variables of `posterior` that have a task dimension, `tasks` tasks at a time."""
        tasks = require_integer("tasks", tasks, 1)
        return (self._select_tasks(slice(start, start + tasks)) for start in range(0, self.data.n_tasks, tasks))

    def sources(self) -> pd.DataFrame:
        """Return the posterior mean of each task's factor scores, aligned as in `loadings`."""
        return self._get_factor_variable("sources").mean(["chain", "draw"]).to_pandas()

    def predict(
        self, new: Any = None, *, of: str = "target", prob: float = 0.9, new_tasks: bool = False
    ) -> pd.DataFrame:
        """Return the mean, sd and central interval of the posterior predictive distribution of each row.

        Args:
            new: a table or `TaskData` with the task and input columns. By default, the fitted rows.
            of: "target", or "mean" for the target's expectation.
            prob: the probability of the interval.
            new_tasks: whether to draw tasks that the fit has not seen from the population.
        """
        rows, batches = self._prepare_predictions(new, of, new_tasks, np.random.default_rng(0))
        table = summarize_rows(self.model, batches, rows.n_rows, of, prob)
        return pd.DataFrame(table, rows.row_labels, _PREDICTION_COLUMNS)

    def predict_encoded(self, data: TaskData, prob: float = 0.9) -> pd.DataFrame:
        """Return `predict(of="mean", prob=prob)` at `data.x` and `data.shared_x`, without encoding a table.

        `data.task_index` indexes this fit's tasks. An indicator column may hold a fraction, such as its mean.
        """
        standardized = self.model.standardized(data, target=False, row_parameter=False)
        batches = self._predictor.iterate_batches(standardized, data.task_index)
        return pd.DataFrame(summarize_rows(self.model, batches, data.n_rows, "mean", prob), columns=_PREDICTION_COLUMNS)

    def sample_predictions(
        self,
        new: Any = None,
        *,
        of: str = "target",
        new_tasks: bool = False,
        draws: int | None = None,
        seed: int = 0,
    ) -> xr.DataArray:
        """Return at most `draws` joint predictive draws, fixed by `seed`, with dimensions (chain, draw, row).

        `new`, `of` and `new_tasks` are as in `predict`.
        """
        rng = np.random.default_rng(seed)
        draw_indices = self._thin_draws(draws)
        rows, batches = self._prepare_predictions(new, of, new_tasks, rng, draw_indices.ravel())
        require_memory(draw_indices.size * rows.n_rows, "Draws by rows", "Pass a smaller draws=, or use predict.")
        values = sample_rows(self.model, batches, (draw_indices.size, rows.n_rows), of, rng)
        coords = {"chain": np.arange(len(draw_indices)), "draw": draw_indices[0], "row": rows.row_labels.to_numpy()}
        return xr.DataArray(values.reshape(*draw_indices.shape, -1), coords, tuple(coords), name=self.data.variable)

    def sample_assignments(self, count: int = 500, *, seed: int = 0) -> xr.DataArray:
        """Return `count` joint posterior draws of all tasks' clusters, fixed by `seed`, with dimensions (sample, task).

        They are drawn without replacement if the posterior has that many draws. After `adapt`, the tasks' draws are
        independent, and -1 is any cluster that the parent lacks.
        """
        labels, names = self._get_assignments()
        require_memory(count * self.data.n_tasks, "Samples by tasks", "Pass a smaller count=, or use membership.")
        draw_indices = np.random.default_rng(seed).choice(len(labels), count, replace=count > len(labels))
        codes = np.array([-1 if name == "new" else name for name in names])
        coords = {"sample": np.arange(count), "task": self.data.tasks.to_numpy()}
        return xr.DataArray(codes[labels[draw_indices]], coords, tuple(coords), name="cluster")

    def membership(self) -> pd.DataFrame:
        """Return the probability that each task belongs to each cluster, numbered as in `partition`."""
        labels, names = self._get_assignments()
        return pd.DataFrame(compute_membership(labels, len(names)), self.data.tasks, pd.Index(names, name="cluster"))

    def coclustering(self, tasks: Any = None) -> pd.DataFrame:
        """Return the probability that two tasks share a cluster, for the labels in `tasks` or by default for all."""
        indices = np.arange(self.data.n_tasks) if tasks is None else self.data.locate(tasks)
        if (indices < 0).any():
            raise DataError(f"tasks= must name tasks of the fit, such as {format_list(self.data.tasks[:3])}.")
        require_memory(len(indices) ** 2, "Tasks by tasks", "Pass some of them as tasks=, or use membership.")
        labels = self.data.tasks[indices]
        return pd.DataFrame(self._compute_coclustering(indices), labels, labels, copy=False)

    def __repr__(self) -> str:
        formula = f"In R, without the priors: {self.formula}\n" if self.formula else ""
        return f"Fit: {self.title}\n{formula}{self.diagnose()!r}"

    def _repr_html_(self) -> str:
        is_small = self.data.n_tasks * len(self.data.inputs) <= _MAX_DISPLAYED_COEFFICIENTS
        return format_html(repr(self), self.summary() if is_small else None)

    def _select_tasks(self, task_slice: slice) -> xr.Dataset:
        names = [name for name, values in self.posterior.items() if "task" in values.dims]
        return self.posterior[names].isel(task=task_slice)

    def _get_factor_variable(self, name: str) -> xr.DataArray:
        if self._result.problem.structure.factor_symmetry is None:
            raise ValueError("This prior has no sources. Use tz.priors.Subspace, or another prior with a rank.")
        return self.posterior[name]

    def _compute_coclustering(self, task_indices: np.ndarray) -> np.ndarray:
        labels, names = self._get_assignments()
        return compute_coclustering(labels[:, task_indices], len(names))

    def _require_rows(self) -> None:
        if not self.has_rows:
            raise DataError(
                "This needs the fitted rows, but the fit was saved without them, sharded or made from sums."
            )

    def _build_arviz_groups(self, predictive: xr.DataArray) -> dict[str, xr.Dataset]:
        """Return the groups for ArviZ that every fit has, at the draws of `predictive`."""
        posterior = self.posterior.sel(draw=predictive["draw"].to_numpy())
        return {"posterior": posterior, "posterior_predictive": predictive.to_dataset()} | self._build_data_groups()

    def _build_data_groups(self) -> dict[str, xr.Dataset]:
        data = self.data
        coords = {"row": data.row_labels.to_numpy()}
        return {
            "observed_data": xr.Dataset({data.variable: ("row", self.likelihood.read_target(data))}, coords),
            "constant_data": xr.Dataset({"task_of_row": ("row", data.tasks.to_numpy()[data.task_index])}, coords),
        }

    def _trim_data(self, data: TaskData, rows: bool) -> TaskData:
        """Return `data` with only the columns that the model reads, and without its rows unless `rows`."""
        return data.trimmed([*self.model.prior.columns, *self.likelihood.columns], rows=rows)

    def _write_file(
        self, path: Any, rows: bool, groups: dict[str, xr.Dataset], new_tasks: SavedNewTasks | None
    ) -> None:
        """Save the fitted model and any `new_tasks`. The parent of `new_tasks` is saved without its rows."""
        fitted = self._fitted
        saved = SavedFit(
            model=self.model,
            method=self.method,
            data=self._trim_data(fitted.data, rows and new_tasks is None),
            row_count=fitted.row_count,
            diagnosis=fitted.diagnosis,
            cluster_evidence=fitted.cluster_evidence,
            parameterization=self._result.problem.parameterization,
            links=self.links,
            result=self._result,
            new_tasks=new_tasks,
        )
        data_groups = self._build_data_groups() if rows and self.data.n_rows else {}
        write_fit(Path(path), saved, {"posterior": self.posterior} | data_groups | groups)

    def _thin_draws(self, draws: int | None) -> np.ndarray:
        """Return the indices, with shape (chain, draw), of at most `draws` evenly spaced draws."""
        chains = self._result.chains
        total_count = len(self._result.draws.coef)
        if draws is not None and draws < chains:
            raise ValueError(f"draws must be at least the number of chains, {chains}, not {draws}.")
        chain_length = total_count // chains
        chain_starts = chain_length * np.arange(chains)[:, None]
        return chain_starts + get_thinning_indices(chain_length, (draws or total_count) // chains)

    def _get_known_tasks(self) -> list[tuple[TaskData, Predictor]]:
        """Return the data and the predictor of each set of tasks that has posterior draws."""
        return [(self.data, self._predictor)]

    def _check_can_add_tasks(self) -> None:  # noqa: B027
        """Raise `DataError` if unseen tasks cannot be drawn from the fitted population."""

    def _prepare_predictions(
        self, new: Any, of: str, new_tasks: bool, rng: np.random.Generator, draw_indices: Any = slice(None)
    ) -> tuple[TaskData, Iterator[PredictionBatch]]:
        """Return the encoded rows of `new`, and their linear predictors at `draw_indices` in batches."""
        check_choice("of", of, "target", "mean")
        if new is None:
            self._require_rows()
        rows = self.data if new is None else self.data.encode(new)
        needs_row_parameter = of == "target" or not self.likelihood.is_conjugate
        standardized = self.model.standardized(rows, target=False, row_parameter=needs_row_parameter)
        sources = self._get_known_tasks()
        is_unseen = np.all([data.locate(rows.tasks) < 0 for data, _ in sources], axis=0)[rows.task_index]
        if is_unseen.any():
            self._check_unseen_tasks(rows.tasks[np.unique(rows.task_index[is_unseen])], new_tasks)
            data = self._encode_new_tasks(rows.take(is_unseen), target=False)
            posterior = sample_new_tasks(self.model, self._result, data, rng, Progress(), rows=False)
            sources.append((data, posterior.predictor))
        batches = (
            predictor.take(draw_indices).iterate_batches(standardized, data.locate(rows.tasks)[rows.task_index])
            for data, predictor in sources
        )
        return rows, itertools.chain.from_iterable(batches)

    def _check_unseen_tasks(self, labels: pd.Index, new_tasks: bool) -> None:
        examples = format_list(self.data.tasks[:3])
        if (has_other_type := labels.astype(str).isin(self.data.tasks.astype(str))).any():
            raise DataError(
                f"The fit has not seen the task {format_list(labels[has_other_type])}, but has it under another type, "
                f"like {examples}. Convert the column."
            )
        if not new_tasks:
            raise DataError(
                f"The fit has not seen the task {format_list(labels)}; its own look like {examples}. Check the "
                "spelling and type of the label, or pass " + NEW_TASKS + " to draw new tasks from the population."
            )
        self._check_can_add_tasks()

    def _encode_new_tasks(self, new: Any, *, target: bool) -> TaskData:
        if self.uses_task_features:
            return self.data.encode(new, target=target, features=True)
        rows = self.data.encode(new, target=target)
        return replace(rows, features=np.zeros_like(rows.features))
