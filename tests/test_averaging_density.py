import tracemalloc

import numpy as np
import pandas as pd
import pytest
from averaging_oracles import compute_pairwise_penalty, find_minimizer, sample_similarity
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp

from taskzoo import DataError
from taskzoo.models.averaging import density


def simulate_data(seed, dimensions=2):
    rng = np.random.default_rng(seed)
    task = rng.permutation(np.repeat(np.arange(4), [1, 3, 6, 12]))
    return rng, rng.normal(size=(len(task), dimensions)) + task[:, None] / 2, task


@pytest.mark.parametrize("per_task_queries", [False, True])
@pytest.mark.parametrize("constant_similarity", [False, True])
def test_density_minimizes_its_objective(per_task_queries, constant_similarity):
    rng, x, task = simulate_data(0)
    matrix = np.full((4, 4), 1 / 8) if constant_similarity else sample_similarity(rng, 4)
    bandwidths = rng.uniform(0.5, 1.5, (4, 2))
    at = rng.normal(size=(4, 3, 2))
    at = at if per_task_queries else at[[0] * 4]
    kernels = stats.norm.pdf(at[task], x[:, None], bandwidths[task][:, None]).prod(-1)
    expected = find_minimizer(
        lambda p: ((kernels - p[task]) ** 2).sum() + 2.5 * compute_pairwise_penalty(matrix, p), 4, 3
    )
    query_arguments = {"at_by_task": dict(enumerate(at))} if per_task_queries else {"at": at[0]}
    similarity = "constant" if constant_similarity else matrix
    result = density(
        x, task, similarity=similarity, strength=2.5, bandwidth=dict(enumerate(bandwidths)), **query_arguments
    )
    assert_allclose(result.T, expected, atol=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_densities_integrate_to_one(seed):
    rng, x, task = simulate_data(seed, 1 + seed % 2)
    axis = np.linspace(-9, 10, 191)
    at = np.stack(np.meshgrid(*[axis] * x.shape[1]), -1).reshape(-1, x.shape[1])
    # Task 4 has no rows, and task 5 has no neighbors either.
    for similarity in ("constant", np.pad(sample_similarity(rng, 5), (0, 1))):
        result = density(x, task, at, similarity, tasks=range(6))
        assert result.min(axis=None) >= 0
        assert_allclose(result.sum() * 0.1 ** x.shape[1], 1, atol=1e-6)


def test_no_penalty_matches_scipy_kde_including_the_tails():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=1500), 50 + rng.normal(size=9)]
    task = np.repeat([0, 1], [1500, 9])
    at = np.r_[-9:60:0.2]
    expected = [stats.gaussian_kde(x[task == t], 0.3 / x[task == t].std(ddof=1)).logpdf(at) for t in (0, 1)]
    for settings in ({"strength": 0}, {"strength": 5, "similarity": np.eye(2)}):
        assert_allclose(density(x, task, at, bandwidth=0.3, log=True, **settings).T, expected, rtol=1e-9)
    expected_scott = stats.gaussian_kde(x[:1500])(at[:90])
    assert_allclose(density(x[:1500], task[:1500], at[:90], strength=0)[0], expected_scott, rtol=1e-8)


def test_log_densities_do_not_underflow_in_high_dimensions():
    rng, x, task = simulate_data(1, 900)
    at = rng.normal(size=(5, 900))
    matrix = sample_similarity(rng, 4)
    counts = np.bincount(task)
    symmetric = matrix + matrix.T
    weights = np.linalg.solve(np.diag(counts + symmetric.sum(1)) - symmetric, np.diag(counts))
    kernels = stats.norm.logpdf(at[:, None], x, 2.0).sum(-1)
    expected = logsumexp(kernels[:, None], b=(weights / counts)[:, task], axis=-1)
    assert_allclose(density(x, task, at, matrix, strength=1, bandwidth=2, log=True), expected, rtol=1e-12)
    with pytest.raises(DataError, match="log=True"):
        density(x, task, at, bandwidth=2)


@pytest.mark.parametrize("seed", range(3))
def test_density_is_invariant_to_labels_and_row_order(seed):
    rng, x, task = simulate_data(seed)
    matrix = sample_similarity(rng, 4)
    names = rng.permutation(list("abcd"))
    order = rng.permutation(len(x))
    frame = pd.DataFrame(x, columns=["u", "v"])
    at = rng.normal(size=(3, 2))
    queries = pd.DataFrame(at[:, ::-1], list("pqr"), ["v", "u"])
    permuted = density(frame.iloc[order], names[task][order], queries, pd.DataFrame(matrix, names, names))
    assert list(permuted.index) == list("pqr")
    assert_allclose(permuted[names], density(x, task, at, matrix))


def test_cross_validation_pools_only_similar_tasks():
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(6), 20)
    x = rng.normal(size=(120, 2))
    at = rng.normal(size=(500, 2))

    def compute_gain(points):
        multi_task, single_task = (density(points, task, at, strength=s, log=True)[0].mean() for s in ("cv", 0))
        return multi_task - single_task

    assert compute_gain(x) > 0.05
    assert compute_gain(x + 20 * task[:, None]) > -0.02


def test_memory_does_not_grow_with_rows_times_queries():
    x = np.random.default_rng(0).normal(size=(5000, 3))
    tracemalloc.start()
    density(x, np.arange(5000) % 2, x, strength=1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * 5000**2 / 20


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "either as at="),
        ({"at": {t: [[0, 0]] for t in range(4)}}, "per-task points as at_by_task="),
        ({"at": np.ones((3, 3))}, "3 columns where 2"),
        ({"at": [[0, np.nan]]}, "missing value in row 0"),
        ({"at": [[0, 0]], "bandwidth": [1, 0]}, "positive number"),
        ({"at": [[0, 0]], "bandwidth": {0: 1}}, "bandwidth lacks the tasks 1, 2, 3"),
        ({"at": [[0, 0]], "similarity": [(0, 2, -0.1)]}, "between tasks 0 and 2 could make a density negative"),
        ({"at_by_task": {t: [[0, 0]] for t in range(4)}}, "Give strength as a number"),
        ({"at_by_task": {t: [[0, 0]] for t in range(5)}}, "names 4"),
        ({"at_by_task": {t: np.ones((1 + t, 2)) for t in range(4)}}, r"at_by_task\[1\]' has 2 rows where 1"),
        ({"at": [[0, 0]], "points": np.c_[np.arange(22), np.full(22, 0.1)]}, "'points1' is constant"),
    ],
)
def test_invalid_input_raises_data_error(settings, message):
    _, x, task = simulate_data(0)
    with pytest.raises(DataError, match=message):
        density(**{"points": x, "task": task, **settings})
