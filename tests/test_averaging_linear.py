import numpy as np
import pandas as pd
import pytest
from averaging_oracles import compute_pairwise_penalty, find_minimizer, sample_similarity
from numpy.testing import assert_allclose

from taskzoo import DataError, TaskData
from taskzoo.models.averaging import output_regression, regression

ROLES = {"task": "task", "target": "y"}
INPUTS_BY_TASK = {0: ["u"], 1: ["v", "z"], 2: [], 3: ["u"]}


def simulate_data(seed):
    rng = np.random.default_rng(seed)
    rows_per_task = 6
    task_count = 4
    frame = pd.DataFrame(
        rng.normal(size=(rows_per_task * task_count, 3)) * [1, 3, 1] + [0, 2, 1], columns=["u", "v", "z"]
    )
    frame = frame.assign(
        task=np.repeat(np.arange(task_count), rows_per_task), item=np.tile(np.arange(rows_per_task), task_count)
    )
    frame["y"] = (
        4 + frame["u"] * rng.normal(1, 1, task_count)[frame["task"]] + frame["v"] / 3 + rng.normal(size=len(frame))
    )
    return rng, frame.sample(frac=1, random_state=rng)


def build_task_data(frame, **roles):
    return TaskData.from_frame(frame, **ROLES, **{"inputs": ["u", "v"], **roles})


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("kind", ["constant", "graph", "negative"])
def test_regression_minimizes_its_objective(kind, standardize):
    rng, frame = simulate_data(0)
    data = build_task_data(frame, shared="z")
    matrix = sample_similarity(rng, 4)
    if kind == "negative":
        matrix[0, 3] = matrix[3, 0] = -0.05
    center, scale = (data.x[:, 1:].mean(0), data.x[:, 1:].std(0)) if standardize else (np.zeros(2), np.ones(2))

    def compute_fitted(flat):
        return (data.x * flat[1:].reshape(4, 3)[data.task_index]).sum(1) + flat[0] * data.shared_x[:, 0]

    def compute_objective(flat):
        raw = flat[1:].reshape(4, 3)
        coef = np.c_[raw[:, 0] + raw[:, 1:] @ center, raw[:, 1:] * scale]
        penalty = ((coef - coef.mean(0)) ** 2).sum() if kind == "constant" else compute_pairwise_penalty(matrix, coef)
        return ((data.y - compute_fitted(flat)) ** 2).sum() + 1.5 * penalty + 0.4 * (coef[:, 1:] ** 2).sum()

    expected = find_minimizer(compute_objective, 13)
    fit = regression(data, kind if kind == "constant" else matrix, strength=1.5, ridge=0.4, standardize=standardize)
    assert_allclose(np.r_[fit.shared, fit.coef.to_numpy().ravel()], expected, atol=1e-6)
    pd.testing.assert_series_equal(
        fit.predict(frame), pd.Series(compute_fitted(expected), frame.index, name="y"), atol=1e-5
    )


@pytest.mark.parametrize("kind", ["column", "matrix", "edges"])
def test_output_regression_minimizes_its_objective(kind):
    rng, frame = simulate_data(1)
    has_input = np.array([[True, *(name in INPUTS_BY_TASK[t] for name in "uvz")] for t in range(4)])
    task, y, item = (frame[name].to_numpy() for name in ("task", "y", "item"))
    x = np.c_[np.ones(len(frame)), frame[["u", "v", "z"]]] * has_input[task]
    frame[["u", "v", "z"]] = np.where(has_input[task], x, np.nan)[:, 1:]
    matrix = sample_similarity(rng, len(frame)) / 9 if kind == "matrix" else 1.0 * (item[:, None] == item)
    edges = [(frame.index[i], frame.index[j]) for i, j in np.argwhere(np.triu(matrix, 1))]

    def compute_objective(coef):
        fitted = (x * coef[task]).sum(1)
        return ((y - fitted) ** 2).sum() + 0.7 * compute_pairwise_penalty(matrix, fitted)

    expected = find_minimizer(compute_objective, 4, 4)
    similarity = {"column": "item", "matrix": matrix, "edges": edges}[kind]
    fit = output_regression(frame, **ROLES, inputs=INPUTS_BY_TASK, similarity=similarity, strength=0.7)
    assert_allclose(fit.coef[["intercept", "u", "v", "z"]], np.where(has_input, expected, np.nan), atol=1e-6)
    assert_allclose(fit.predict(frame), (x * expected[task]).sum(1), atol=1e-5)


def test_column_similarity_matches_its_matrix_when_group_means_are_eliminated():
    _, frame = simulate_data(2)
    frame["task"] %= 2
    item = frame["item"].to_numpy()
    fits = [
        output_regression(frame, **ROLES, inputs="u", similarity=similarity, strength=0.7)
        for similarity in ("item", item[:, None] == item)
    ]
    assert_allclose(fits[0].coef, fits[1].coef)


@pytest.mark.parametrize("seed", range(3))
def test_strength_limits_and_invariance_to_labels_and_row_order(seed):
    rng, frame = simulate_data(seed)
    data = build_task_data(frame)
    matrix = sample_similarity(rng, 4)
    names = rng.permutation(list("abcd"))
    single_task = [np.linalg.lstsq(data.x[data.task_index == t], data.y[data.task_index == t])[0] for t in range(4)]
    permuted = frame.assign(task=names[frame["task"]]).iloc[::-1]
    for similarity, renamed in [("constant", "constant"), (matrix, pd.DataFrame(matrix, names, names))]:
        assert_allclose(regression(data, similarity, strength=0).coef, single_task)
        assert_allclose(regression(data, similarity, strength=1e25).coef, [np.linalg.lstsq(data.x, data.y)[0]] * 4)
        assert_allclose(
            regression(build_task_data(permuted), renamed).coef.loc[names], regression(data, similarity).coef
        )
    settings = {**ROLES, "inputs": ["u", "v"], "similarity": "item"}
    assert_allclose(output_regression(frame, **settings, strength=0).coef, single_task)
    assert_allclose(output_regression(permuted, **settings).coef.loc[names], output_regression(frame, **settings).coef)
    ridge_coef = regression(data, strength=0, ridge=3).coef
    assert_allclose(output_regression(frame, **settings, strength=0, ridge=3).coef, ridge_coef)


@pytest.mark.parametrize("slope_sd", [0.0, 5.0])
def test_cross_validated_strength_has_near_minimal_error(slope_sd):
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(40), 10)
    item = np.tile(np.arange(10), 40)
    frame = pd.DataFrame({"task": task, "item": item, "u": rng.normal(size=10)[item]})
    frame["truth"] = (1 + slope_sd * rng.normal(size=40))[task] * frame["u"]
    frame["y"] = frame["truth"] + rng.normal(size=400)
    data = build_task_data(frame, inputs="u")
    for fit in (
        lambda strength: regression(data, strength=strength),
        lambda strength: output_regression(frame, **ROLES, inputs="u", similarity="item", strength=strength),
    ):
        errors = [np.square(fit(s).predict(frame) - frame["truth"]).mean() for s in ["cv", *np.logspace(-5, 3, 9)]]
        assert errors[0] < min(errors) + 0.2 * errors[1]


def test_underdetermined_task_needs_neighbors_or_ridge():
    _, frame = simulate_data(0)
    frame = frame[(frame["task"] != 2) | (frame["item"] == 0)]
    assert np.isfinite(regression(build_task_data(frame)).coef).all(axis=None)
    for call in (
        lambda **settings: regression(build_task_data(frame), strength=0, **settings),
        lambda **settings: regression(build_task_data(frame), [(0, 1), (1, 3)], **settings),
        lambda **settings: output_regression(frame, **ROLES, inputs=["u", "v"], similarity="item", **settings),
    ):
        with pytest.raises(DataError, match="rows of task 2 do not determine"):
            call()
        assert np.isfinite(call(ridge=1).coef).all(axis=None)


def test_invalid_input_raises_data_error():
    _, frame = simulate_data(0)
    frame = frame.assign(twice=2 * frame["u"], size=frame["task"] ** 2)

    def fit_output_regression(table=frame, **settings):
        return output_regression(table, **{**ROLES, "inputs": "u", "similarity": "item", **settings})

    for call, message in [
        (lambda: regression(frame), "Expected a TaskData"),
        (lambda: regression(build_task_data(frame, inputs=["u", "twice"])), "coefficient of 'twice'"),
        (lambda: regression(build_task_data(frame, shared="twice")), "shared input 'twice' is a linear combination"),
        (lambda: regression(build_task_data(frame), [(0, 3, -9)], strength=1), "between tasks 0 and 3"),
        (
            lambda: regression(build_task_data(frame)).predict(frame.assign(task=9)),
            "the task 9, which is not among the fitted tasks",
        ),
        (lambda: fit_output_regression(inputs={0: "u"}), "inputs lacks the tasks 1, 2, 3"),
        (lambda: fit_output_regression(strength=1e20), "too ill-conditioned"),
        (lambda: fit_output_regression(similarity="iten"), "Did you mean 'item'"),
        (lambda: fit_output_regression(similarity=[(0, 99)]), "names 99, which are not among the rows"),
        (lambda: fit_output_regression(similarity=[(0, 7, -99)], strength=1), "between rows"),
        (lambda: fit_output_regression(frame.set_index("item"), similarity=[(0, 1)]), "Several rows have the labels"),
        (
            lambda: fit_output_regression(frame.assign(u=frame["u"].where(frame.index != 5))),
            "'u' has a missing value in row 5",
        ),
    ]:
        with pytest.raises(DataError, match=message):
            call()
    with pytest.warns(UserWarning, match="task features 'size'"):
        regression(build_task_data(frame, task_features="size"))
