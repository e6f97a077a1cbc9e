"""The estimators with scikit-learn's pipelines and model selection.

Every regressor here is trained on 18 tasks of 10 rows, so that it reuses the compiled programs of sleepstudy.
"""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import get_sleepstudy_fit
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold, PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import taskzoo as tz
from taskzoo.sklearn import TaskClassifier, TaskRegressor

SLEEP = tz.datasets.load_frame("sleepstudy")
X = SLEEP[["day", "task"]]
Y = SLEEP["reaction_ms"]


@pytest.fixture(scope="module")
def regressor():
    return TaskRegressor(task="task").fit(X, Y)


def simulate_sleep_study(task_count, rows_per_day):
    """Return inputs and targets drawn from lme4's estimates for sleepstudy.

    The day explains 28% of the variance, and the day and the task together 80%.
    """
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(task_count), 10 * rows_per_day)
    day = np.tile(np.arange(10).repeat(rows_per_day), task_count)
    intercept = rng.normal(251, 25, task_count)
    slope = rng.normal(10.5, 6, task_count)
    return pd.DataFrame({"day": day, "task": task}), rng.normal(intercept[task] + slope[task] * day, 26)


def test_frames_arrays_and_pipelines_predict_as_tz_fit_does(regressor):
    expected = get_sleepstudy_fit().predict()["mean"]
    np.testing.assert_allclose(regressor.predict(X), expected)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(regressor)).predict(X), expected)
    np.testing.assert_allclose(TaskRegressor(task=-1).fit(X.to_numpy(), Y.to_numpy()).predict(X.to_numpy()), expected)
    scaler = make_column_transformer((StandardScaler(), ["day"]), remainder="passthrough")
    pipeline = make_pipeline(scaler, TaskRegressor(task=1))
    with_text_labels = X.assign(task="s" + X["task"].astype(str))
    np.testing.assert_allclose(pipeline.fit(with_text_labels, Y).predict(with_text_labels), expected, atol=2)


def test_grid_search_prefers_partial_to_complete_pooling():
    inputs, target = simulate_sleep_study(task_count=18, rows_per_day=2)
    partial_pooling = tz.priors.SharedMean()
    complete_pooling = tz.priors.SharedMean(sd_scale=1e-3)
    search = GridSearchCV(
        TaskRegressor(task="task"),
        {"prior": [complete_pooling, partial_pooling]},
        cv=PredefinedSplit(np.arange(len(target)) % 2),
        refit=False,
        error_score="raise",
    ).fit(inputs, target)
    assert search.best_params_["prior"] is partial_pooling
    # The score is R^2 on held-out rows of known tasks.
    assert search.best_score_ > 0.55


def test_cross_validation_by_task_predicts_from_the_population():
    inputs, target = simulate_sleep_study(task_count=36, rows_per_day=1)
    predictions = cross_val_predict(TaskRegressor(task="task"), inputs, target, cv=GroupKFold(2), groups=inputs["task"])
    assert 0 < r2_score(target, predictions) < 0.55


@pytest.mark.slow
def test_the_classifier_predicts_the_given_class_labels():
    labels = np.where(Y > 290, "slow", "fast")
    classifier = TaskClassifier(task="task", method=tz.EmpiricalBayes(draws=100))
    # All three fits have five rows per task, and so share their compiled programs.
    fold = np.arange(len(labels)) % 2
    probabilities = cross_val_predict(classifier, X, labels, cv=PredefinedSplit(fold), method="predict_proba")
    assert roc_auc_score(labels == "slow", probabilities[:, 1]) > 0.8
    fitted = clone(classifier).fit(X[::2], labels[::2])
    assert isinstance(fitted.fit_.method, tz.EmpiricalBayes)
    assert fitted.score(X[::2], labels[::2]) > 0.8


@pytest.mark.parametrize(
    ("estimator", "inputs", "target", "message"),
    [
        (TaskRegressor(task="tsk"), X, Y, "Did you mean 'task'"),
        (TaskRegressor(task=2), X, Y, "the index 2 is out of range"),
        (TaskRegressor(), X.assign(day=Y), Y, "Name the task column"),
        (TaskRegressor(task=1), X, Y[1:], "179 values"),
        (TaskClassifier(task=1), X, X["day"], "two classes"),
    ],
)
def test_fit_rejects_invalid_input(estimator, inputs, target, message):
    with pytest.raises(tz.DataError, match=message):
        estimator.fit(inputs, target)


def test_predict_rejects_unfitted_estimators_and_unknown_tasks(regressor):
    with pytest.raises(NotFittedError):
        TaskClassifier().predict(X)
    estimator = copy.copy(regressor).set_params(new_tasks=False)
    with pytest.raises(tz.DataError, match="the type that it had in fit"):
        estimator.predict(X.astype({"task": str}))
    with pytest.raises(tz.DataError, match="has not seen the task 1"):
        estimator.predict(X.assign(task=1))
