from itertools import product

import jax
import numpy as np
import pandas as pd
import pytest
from averaging_oracles import sample_similarity
from helpers import assert_mean
from numpy.testing import assert_allclose
from scipy.sparse.csgraph import laplacian

import taskzoo as tz

LABELS = np.array(list("abcdef"))
SD_FLOOR_FAULT = pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="Graph's lower bound on sd, 1e-6 level_scale sqrt(node count), overrides the fixed strength",
)


def simulate_data(center=50.0, scale=3.0):
    """Return a table and a similarity. Task b has one row, task c zero variance, and task f no rows."""
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(5), [4, 1, 3, 9, 6])
    y = np.where(task == 2, 1.0, rng.normal(size=5)[task] + (1 + task / 2) * rng.normal(size=len(task)))
    frame = pd.DataFrame({"shop": LABELS[task], "sales": center + scale * y}).sample(frac=1, random_state=rng)
    return frame, sample_similarity(rng, 6) / scale**2


@jax.jit
def evaluate_prior(prior, tasks):
    return prior(tasks)


def compute_posterior(model, data):
    """Return the posterior means and standard deviations in the order of `LABELS`.

    They are computed with dense matrices from the distribution that `model.prior` returns for `data`.
    """
    graph = model.prior.link(data, None)
    with jax.enable_x64(True):
        distribution = evaluate_prior(model.prior.strip_metadata(), model.standardized(data).with_graph(graph).tasks)
    distribution = jax.device_get(distribution)
    assert distribution.scale is None
    assert distribution.factor is None
    # A task's mean is `mean` plus `base` times the field at its node. The first nodes are the tasks of `data`.
    field_variance = distribution.field.base.item() ** 2
    adjacency = np.zeros((6, 6))
    adjacency[graph.edge_source, graph.edge_target] = distribution.field.edge_weight / field_variance
    node_precision = distribution.field.node_weight[0] / field_variance
    row_precision = np.eye(6)[data.task_index].T / model.resolved_likelihood.read_row_parameter(data) ** 2
    covariance = np.linalg.inv(laplacian(adjacency + adjacency.T) + np.diag(node_precision + row_precision.sum(1)))
    # The sample mean is subtracted first, because a strong penalty would otherwise lose it to rounding.
    center = data.y.mean()
    mean = center + covariance @ (
        row_precision @ (data.y - center) + node_precision * (distribution.mean.item() - center)
    )
    order = np.argsort(graph.node_id)
    return mean[order], np.sqrt(covariance.diagonal())[order]


def build_posterior_mean_cases():
    """Return the test parameters, with `SD_FLOOR_FAULT` on those for which the lower bound on sd is active."""
    cases = []
    for kind, weighted, strength, (center, scale) in product(
        ["constant", "minimax", "matrix"], [True, False], [0, 2.5, "cv"], [(0, 1e-6), (1e6, 20)]
    ):
        # A large center raises the bound, through level_scale. A strong penalty lowers sd: "cv" gives nearly
        # complete pooling here, and so does the unweighted objective with the matrix, whose entries are about 1e12.
        is_strong = strength == "cv" or (kind == "matrix" and not weighted)
        is_bound_active = strength != 0 and (center == 1e6 or is_strong)
        marks = [SD_FLOOR_FAULT] if is_bound_active else []
        cases.append(pytest.param(kind, weighted, strength, center, scale, marks=marks))
    return cases


@pytest.mark.parametrize(("kind", "weighted", "strength", "center", "scale"), build_posterior_mean_cases())
def test_posterior_mean_equals_the_closed_form(kind, weighted, strength, center, scale):
    frame, matrix = simulate_data(center, scale)
    arguments = frame["sales"], frame["shop"], matrix if kind == "matrix" else kind
    settings = {"strength": strength, "weighted": weighted, "tasks": LABELS}
    mean, sd = compute_posterior(*tz.averaging.model(*arguments, **settings))
    errors = (mean - tz.averaging.means(*arguments, **settings)) / sd
    # Without a penalty, the data have no information on the task without rows.
    assert_allclose(errors.drop("f") if strength == 0 else errors, 0, atol=1e-6)


def test_without_a_penalty_the_posterior_sd_is_the_standard_error():
    frame, matrix = simulate_data()
    table = frame.groupby("shop")["sales"].agg(["var", "size"]).fillna(0)
    pooled = np.average(table["var"], weights=table["size"] - 1)
    for weighted, variance in [(True, table["var"].replace(0, pooled)), (False, pooled)]:
        model, data = tz.averaging.model(
            frame["sales"], frame["shop"], matrix, strength=0, weighted=weighted, tasks=LABELS
        )
        _, sd = compute_posterior(model, data)
        assert_allclose(sd[:5], np.sqrt(variance / table["size"]), rtol=1e-6)


@pytest.mark.slow
def test_fitted_draws_match_the_closed_form_mean_and_the_exact_variance():
    frame, _ = simulate_data()
    model, data = tz.averaging.model(frame["sales"], frame["shop"], tasks=LABELS)
    fit = tz.fit(model, data)
    expected_mean = tz.averaging.means(frame["sales"], frame["shop"], tasks=LABELS).to_numpy()
    _, expected_sd = compute_posterior(model, data)
    draws = fit.sample_predictions(pd.DataFrame({"shop": LABELS}), of="mean", new_tasks=True).to_numpy()
    assert_mean(draws, expected_mean)
    assert_mean((draws - expected_mean) ** 2, expected_sd**2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.eye(2), [0, 1]), "one target"),
        (([1, 2], ["a", "b"], [("a", "b", -0.1)]), "between tasks 'a' and 'b' gives no prior"),
        ((np.arange(10**5), np.arange(10**5)), "all pairs of 100,000 tasks.*SharedMean"),
        ((pd.Series([1, 2], name="task"), [0, 1]), "both named 'task'"),
    ],
)
def test_invalid_input_raises_data_error(arguments, message):
    with pytest.raises(tz.DataError, match=message):
        tz.averaging.model(*arguments)
