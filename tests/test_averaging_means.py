import numpy as np
import pandas as pd
import polars as pl
import pytest
from averaging_oracles import compute_pairwise_penalty, find_minimizer, sample_similarity
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import minimize_scalar

from taskzoo import DataError
from taskzoo.models.averaging import TwoTasks, means, means_from_summaries

SEEDS = range(5)


def simulate_data(seed, size=6, min_rows=2):
    rng = np.random.default_rng(seed)
    task = rng.permutation(np.repeat(np.arange(size), rng.integers(min_rows, 9, size)))
    return rng, rng.normal(size=size)[task] + rng.uniform(0.5, 2, size)[task] * rng.normal(size=len(task)), task


def summarize_tasks(y, task):
    return pd.Series(y).groupby(task).agg(["mean", "var", "size"])


@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize("kind", ["constant", "minimax", "asymmetric", "negative"])
def test_means_minimize_their_objective(kind, weighted):
    rng, y, task = simulate_data(0)
    table = summarize_tasks(y, task)
    size = 6
    strength = 1.7
    matrix = {
        "constant": np.full((size, size), 1 / table["mean"].var()),
        "minimax": np.full((size, size), 2 / np.ptp(table["mean"]) ** 2),
        "asymmetric": sample_similarity(rng, size),
        "negative": np.eye(size, k=1) - 0.2 * np.eye(size, k=-3),
    }[kind]
    is_named = kind in ("constant", "minimax")
    variance = table["var"].to_numpy()[task]
    factor = 1 / (2 * size)
    if not weighted:
        variance, factor = (np.average(table["var"], weights=table["size"] - 1), factor) if is_named else (1, 1)
    expected = find_minimizer(
        lambda m: ((y - m[task]) ** 2 / variance).sum() + strength * factor * compute_pairwise_penalty(matrix, m), 6
    )
    settings = {"similarity": kind if is_named else matrix, "strength": strength, "weighted": weighted}
    assert_allclose(means(y, task, **settings), expected, atol=1e-7)
    shuffled = table.iloc[::-1]
    assert_allclose(
        means_from_summaries(shuffled["mean"], table["var"], table["size"], **settings), expected, atol=1e-7
    )


def test_default_matches_the_formula_of_feldman_gupta_and_frigyik():
    _, y, task = simulate_data(1)
    table = summarize_tasks(y, task)
    laplacian = (6 * np.eye(6) - 1) / table["mean"].var()
    expected = np.linalg.solve(np.eye(6) + np.diag(table["var"] / table["size"]) @ laplacian / 6, table["mean"])
    frame = pl.DataFrame({"shop": np.array(list("abcdef"))[task], "sales": y})
    result = means(frame["sales"], frame["shop"])
    pd.testing.assert_series_equal(result, pd.Series(expected, pd.Index(list("abcdef"), name="shop"), name="sales"))


@pytest.mark.parametrize("seed", SEEDS)
def test_each_mean_is_a_convex_combination_of_the_sample_means(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 20, 7) * (np.arange(7) != 3)
    similarity = sample_similarity(rng, 7)
    for weighted in (True, False):
        settings = {"similarity": similarity, "strength": 10 ** rng.uniform(-2, 3), "weighted": weighted}
        weights = means_from_summaries(np.eye(7), np.outer(rng.uniform(1, 9, 7), np.ones(7)), counts, **settings)
        assert weights.min(axis=None) > -1e-12
        assert_allclose(weights.sum(axis=1), 1)
        assert_allclose(weights.iloc[:, 3], 0, atol=1e-12)


@pytest.mark.parametrize("seed", SEEDS)
def test_strength_limits_and_invariance_to_labels_and_units(seed):
    rng, y, task = simulate_data(seed, min_rows=1)
    matrix = sample_similarity(rng, 6)
    names = rng.permutation(list("abcdef"))
    order = rng.permutation(len(y))
    labeled = pd.DataFrame(matrix, names, names)
    for similarity, renamed in [("constant", "constant"), ("minimax", "minimax"), (matrix, labeled)]:
        assert_allclose(means(y, task, similarity, strength=0), summarize_tasks(y, task)["mean"], atol=1e-14)
        assert_allclose(means(y, task, similarity, strength=1e30, weighted=False), y.mean())
        for strength in (1, "cv"):
            permuted = means(y[order], names[task][order], renamed, strength=strength)
            assert_allclose(permuted[names], means(y, task, similarity, strength=strength), atol=1e-12)
    assert_allclose((means(1e9 + 1e3 * y, task) - 1e9) / 1e3, means(y, task), atol=1e-8)


def test_columns_are_averaged_independently():
    rng, y, task = simulate_data(2)
    frame = pd.DataFrame({"height": y, "weight": 100 * rng.normal(size=len(y))})
    result = means(frame, task)
    for name in frame:
        assert_allclose(result[name], means(frame[name], task))
    groups = frame.groupby(task)
    from_summaries = means_from_summaries(groups.mean(), groups.var()[["weight", "height"]], groups.size())
    pd.testing.assert_frame_equal(from_summaries, result, check_names=False)


def test_tasks_without_a_sample_variance_use_the_pooled_variance():
    y = [1, 3, 5, 4, 8, 9, 0.1, 0.1, 0.1]
    task = list("aaabbcddd")
    pooled = (2 * 4 + 8 + 2 * 0) / 5
    expected = means_from_summaries([3, 6, 9, 0.1], [4, 8, pooled, pooled], [3, 2, 1, 3], list("abcd"))
    assert_allclose(means(y, task), expected)
    assert_allclose(means_from_summaries([3, 6, 9, 0.1], [4, 8, np.nan, 0], [3, 2, 1, 3]), expected)
    assert_allclose(means([0, 4, 8], [0, 1, 2]), [2, 4, 6])
    assert_allclose(means([1, 1, 5, 5], [0, 0, 1, 1], tasks=[0, 1, 2]), [1, 5, 3])
    assert_allclose(means([2, 2, 2], [0, 0, 1], "minimax"), [2, 2])
    assert_allclose(means([7], ["a"]), [7])


def test_tasks_without_rows_get_the_weighted_mean_of_their_neighbors():
    y = [0, 2, 9, 11, 3, 5]
    task = list("aaccee")
    edges = [("a", "b", 3), ("b", "c", 1)]
    for strength in (0, 1):
        result = means(y, task, edges, tasks=list("abcde"), strength=strength)
        assert result["b"] == pytest.approx((3 * result["a"] + result["c"]) / 4)
        assert_allclose(result[["d", "e"]], [5, 4])
    assert list(means(y, task, pd.DataFrame(1.0, list("ecba"), list("abce"))).index) == list("abce")
    result = means(y, task, tasks=list("abce"))
    assert result["b"] == pytest.approx(result.mean())
    assert_allclose(result.drop("b"), means(y, task))


def build_graph(kind, size, rng):
    if kind == "chain":
        return sparse.eye_array(size, k=1, format="csr")
    endpoints = np.repeat(np.arange(size), 3), rng.integers(size, size=3 * size)
    return sparse.csr_array((rng.uniform(0.5, 1, 3 * size), endpoints), shape=(size, size))


@pytest.mark.parametrize(("kind", "size"), [("chain", 30), ("chain", 700), ("random", 1200)])
def test_every_solver_matches_a_dense_solve_and_detects_indefinite_systems(kind, size):
    rng = np.random.default_rng(0)
    mean = rng.normal(size=size)
    count = rng.integers(0, 5, size) * 10.0 ** rng.integers(0, 7, size)
    count[[3, 20]] = 1

    def build_system(matrix):
        symmetric = (matrix + matrix.T).toarray()
        return np.diag(count + symmetric.sum(1)) - symmetric

    base = build_graph(kind, size, rng)
    contrast = np.eye(size)[3] - np.eye(size)[20]
    edge = sparse.csr_array(([1.0], ([3], [20])), shape=(size, size))
    # A rank-one update stays positive definite up to this weight.
    limit = -1 / (contrast @ np.linalg.solve(build_system(base), contrast))
    for matrix in (base, base + 0.99 * limit * edge):
        result = means_from_summaries(mean, 1.0, count, similarity=matrix, weighted=False)
        assert_allclose(result, np.linalg.solve(build_system(matrix), count * mean), atol=1e-7)
    with pytest.raises(DataError, match=r"negative similarity .* between tasks 3 and 20"):
        means_from_summaries(np.zeros(size), 1.0, count, similarity=base + 1.01 * limit * edge, weighted=False)


def test_cross_validated_strength_has_near_minimal_error():
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(150), 5)
    chain = sparse.eye_array(150, k=1)
    truths = {"smooth": np.sin(np.arange(150) / 12), "rough": 5 * rng.normal(size=150)}
    for truth in truths.values():
        y = truth[task] + rng.normal(size=len(task))

        def compute_error(strength, y=y, truth=truth):
            return np.square(means(y, task, chain, strength=strength, weighted=False) - truth).mean()

        assert compute_error("cv") < 1.5 * min(map(compute_error, np.logspace(-3, 4, 15)))
    result = means(y, task, strength="cv")
    assert_allclose(result, means(y, task, strength=result.attrs["strength"]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: means(pd.Series([1, np.nan], ["p", "q"], name="v"), [0, 1]), "'v' has a missing value in row 'q'"),
        (lambda: means([1, np.inf], [0, 1]), "infinite value in row 1"),
        (lambda: means([1, 2], ["a", None]), "'task' has a missing value in row 1"),
        (lambda: means(["1", "2"], [0, 1]), "holds text"),
        (lambda: means([1, 2], [0, 1, 1]), "'task' has 3 rows where 2"),
        (lambda: means([], []), "empty"),
        (lambda: means("sales", "shop"), r"column itself, as in frame\['sales'\]"),
        (lambda: means([1, 2], "shop"), r"column itself, as in frame\['shop'\]"),
        (lambda: means([1, 2], [0, 1], weighted="no"), "True or False"),
        (lambda: means([1, 2], [0, 1], tasks=3), "list every task's label"),
        (lambda: means(np.arange(9), np.arange(9), strength="cv"), "one row per task"),
        (lambda: TwoTasks("1", (1, 1), (2, 2)), "gap must be a finite number"),
        (lambda: means([1, 2], [0, 1], "minmax"), "Did you mean 'minimax'"),
        (lambda: means([1, 2], [0, 1], strength=-1), "strength must be"),
        (lambda: means([1, 2], [0, 1], strength="cv"), "needs 5 rows"),
        (lambda: means([1, 2], [0, 1], tasks=[0, 2]), "tasks= lacks the tasks 1"),
        (lambda: means([1, 2], [0, 1], pd.DataFrame(1, ["0", "1"], ["0", "1"])), "lacks the tasks 0, 1"),
        (lambda: means([1, 2], ["a", "b"], [("a", "b", -0.25)], weighted=False), "between tasks 'a' and 'b'"),
        (lambda: means_from_summaries([1, 2], [1, -1], 3, ["a", "b"]), "Task 'b' has the variance -1"),
        (lambda: means_from_summaries([1, 2], [np.nan, 1], 3), "Task 0 has the variance nan"),
        (lambda: means_from_summaries([1, np.nan], 1, 3), "Task 1 has the mean nan"),
        (lambda: means_from_summaries([1, 2], 1, [3, -3]), "Task 1 has the count -3"),
        (lambda: means_from_summaries([1, 2], 1, 0), "Every count is 0"),
        (lambda: means_from_summaries([1, 2], 1, 3, ["a", "a"]), "Task 'a' has several means"),
        (
            lambda: means_from_summaries(pd.Series([1, 2]), pd.Series([1, 2], [0, 5]), 3),
            "'variances' lacks the tasks 1",
        ),
        (lambda: TwoTasks(1, (1, 0), (2, 2)), "variances must be two positive"),
    ],
)
def test_invalid_input_raises_data_error(call, message):
    with pytest.raises(DataError, match=message):
        call()


@pytest.mark.parametrize("similarity", [0.0, 0.7, 20.0, -1.0])
def test_two_task_errors_agree_with_simulation(similarity):
    pair = TwoTasks(0.6, (1.0, 0.2), (5, 10))
    rng = np.random.default_rng(0)
    task = np.repeat([0, 1], [5, 10])
    truth = np.array([0, 0.6])
    replicates = 20_000
    # Each replicate is a separate pair of tasks, connected by one edge.
    y = truth[task] + np.sqrt(pair.variances)[task] * rng.normal(size=(replicates, 15))
    labels = 2 * np.arange(replicates)[:, None] + task
    edges = sparse.kron(sparse.eye_array(replicates), similarity * (1 - np.eye(2)))
    estimates = means(y.ravel(), labels.ravel(), edges, weighted=False, strength=0.5).to_numpy()
    squared_errors = (estimates.reshape(-1, 2) - truth) ** 2
    assert (
        np.abs(squared_errors.mean(0) - pair.errors(similarity)) < 4 * squared_errors.std(0) / np.sqrt(replicates)
    ).all()


@pytest.mark.parametrize(("of", "task_weights"), [("first", [1, 0]), ("second", [0, 1]), ("both", [1, 1])])
def test_best_similarity_minimizes_the_error(of, task_weights):
    pair = TwoTasks(0.6, (1.0, 0.2), (5, 10))
    optimum = minimize_scalar(
        lambda similarity: pair.errors(similarity) @ task_weights, bounds=(0, 100), options={"xatol": 1e-9}
    )
    assert pair.best_similarity(of) == pytest.approx(optimum.x, rel=1e-5)


def test_two_task_formulas_for_equal_tasks_negative_optimum_and_break_even_gap():
    symmetric_pair = TwoTasks(0.5, (2, 2), (4, 4))
    assert symmetric_pair.best_similarity() == pytest.approx(2 / 0.5**2)
    assert_allclose(symmetric_pair.break_even_gap(3) ** 2, 2 * 2 * (1 / 4 + 1 / 3))
    close_pair = TwoTasks(0.1, (1.0, 0.2), (5, 10))
    best = close_pair.best_similarity("first")
    assert best < 0
    assert close_pair.errors(best)[0] < close_pair.errors(np.r_[np.linspace(-50, 50, 1000), np.inf])[:, 0].min()
    break_even_pair = TwoTasks(close_pair.break_even_gap(2)[0], (1.0, 0.2), (5, 10))
    assert break_even_pair.errors(2)[0] == pytest.approx(1.0 / 5)
