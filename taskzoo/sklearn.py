"""scikit-learn estimators that take the task as a column of X. They require the extra `taskzoo[sklearn]`."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

import taskzoo as tz
from taskzoo.datasets.errors import format_list, suggest_name
from taskzoo.datasets.frames import split_columns, to_series
from taskzoo.datasets.values import get_column_kind

type Column = str | int


class _TaskEstimator(BaseEstimator):
    """Every column of X without another role gets one coefficient per task.

    Args:
        prior: by default `tz.priors.SharedMean()`.
        task: the name or index of the column that labels the tasks.
        shared: names or indices of columns with one coefficient for all tasks.
        task_features: names or indices of columns that describe the task.
        likelihood: by default Gaussian for the regressor. The classifier's is always Bernoulli.
        hidden: an optional hidden layer that all tasks share.
        method: by default `tz.NUTS()`.
        new_tasks: if true, a task that `fit` did not see is drawn from the population, which cross-validation
            with small tasks requires. If false, such a task is an error.
        random_state: an integer seed, a `numpy.random.RandomState` or None.

    Attributes:
        fit_: the `tz.Fit`, for summaries, intervals and plots.
    """

    def __init__(
        self,
        prior: Any = None,
        *,
        task: Column = 0,
        shared: Sequence[Column] = (),
        task_features: Sequence[Column] = (),
        likelihood: Any = None,
        hidden: tz.HiddenLayer | None = None,
        method: Any = None,
        new_tasks: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.prior = prior
        self.task = task
        self.shared = shared
        self.task_features = task_features
        self.likelihood = likelihood
        self.hidden = hidden
        self.method = method
        self.new_tasks = new_tasks
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = True
        tags.input_tags.string = True
        return tags

    def _fit_model(self, X: Any, y: Any, likelihood: tz.likelihoods.Likelihood) -> Self:
        table = self._validate_table(X, reset=True)
        self.columns_ = list(table)
        prior = self.prior or tz.priors.SharedMean()
        (task,) = self._resolve_columns(self.task)
        shared = self._resolve_columns(self.shared)
        features = self._resolve_columns(self.task_features)
        non_inputs = {task, *shared, *features, *likelihood.columns, *prior.columns}
        inputs = [name for name in table if name not in non_inputs]
        values = to_series(y, "y")
        target = "y"
        while target in table:
            target += "_"
        if len(values) != len(table):
            raise tz.DataError(f"y has {len(values):,} values for the {len(table):,} rows of X. Give one per row.")
        table[target] = values.array
        data = tz.TaskData.from_frame(
            table, task=task, target=target, inputs=inputs, shared=shared, task_features=features
        )
        if data.n_tasks == data.n_rows > 2 and data.tasks.dtype.kind == "f":
            raise tz.DataError(f"Column {task!r} has a distinct float in every row. Name the task column with task=.")
        model = tz.Model(prior, likelihood, self.hidden)
        seed = self.random_state
        seed = seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31)
        self.fit_ = tz.fit(model, data, self.method, seed=int(seed), progress=False)
        return self

    def _validate_table(self, X: Any, reset: bool) -> pd.DataFrame:
        validate_data(self, X, reset=reset, skip_check_array=True)
        if hasattr(X, "toarray"):
            X = X.toarray()
        pairs = split_columns(X, "x", None if reset else self.columns_)
        return pd.DataFrame({name: to_series(values, name) for name, values in pairs})

    def _resolve_columns(self, columns: Column | Sequence[Column]) -> list[str]:
        names = []
        for column in [columns] if isinstance(columns, str | int | np.integer) else columns:
            if isinstance(column, str) and column not in self.columns_:
                remedy = 'In a Pipeline, keep the names with set_output(transform="pandas"), or pass indices.'
                raise tz.DataError(f"X has no column {column!r}. {suggest_name(column, self.columns_)} {remedy}")
            if not isinstance(column, str) and not -len(self.columns_) <= column < len(self.columns_):
                raise tz.DataError(f"X has {len(self.columns_)} columns, so the index {column} is out of range.")
            names.append(column if isinstance(column, str) else self.columns_[column])
        return names

    def _predict_mean(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        table = self._validate_table(X, reset=False)
        data = self.fit_.data
        labels = data.encode(table).tasks
        if len(labels) and get_column_kind(pd.Series(labels)) != get_column_kind(pd.Series(data.tasks)):
            raise tz.DataError(
                f"The task labels in X, such as {format_list(labels[:3])}, differ in type from the fitted ones, such "
                f"as {format_list(data.tasks[:3])}. Convert the column to the type that it had in fit."
            )
        return self.fit_.predict(table, of="mean", new_tasks=self.new_tasks)["mean"].to_numpy()


class TaskRegressor(RegressorMixin, _TaskEstimator):
    __doc__ = f"Multi-task regression, Gaussian unless `likelihood` says otherwise.\n\n{_TaskEstimator.__doc__}"

    def fit(self, X: Any, y: Any) -> Self:
        """Return this estimator, fitted to the table `X` and the target `y`."""
        return self._fit_model(X, y, self.likelihood or tz.likelihoods.Gaussian())

    def predict(self, X: Any) -> np.ndarray:
        """Return the posterior mean of the target for each row of `X`."""
        return self._predict_mean(X)


class TaskClassifier(ClassifierMixin, _TaskEstimator):
    __doc__ = f"Multi-task logistic regression for two classes.\n\n{_TaskEstimator.__doc__}"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Return this estimator, fitted to the table `X` and the labels `y`, which must have two classes."""
        if not isinstance(self.likelihood, tz.likelihoods.Bernoulli | None):
            raise ValueError("TaskClassifier's likelihood is Bernoulli. For counts, use TaskRegressor.")
        check_classification_targets(y)
        self.classes_, codes = np.unique(np.ravel(y), return_inverse=True)
        if len(self.classes_) != 2:
            raise tz.DataError(f"y must have two classes, but has {format_list(self.classes_)}. Recode it.")
        return self._fit_model(X, codes, tz.likelihoods.Bernoulli())

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the posterior probability of each of `classes_` for each row of `X`."""
        probability = self._predict_mean(X)
        return np.column_stack([1 - probability, probability])

    def predict(self, X: Any) -> np.ndarray:
        """Return the more probable class for each row of `X`."""
        probabilities = self.predict_proba(X)
        return self.classes_[probabilities.argmax(axis=1)]
