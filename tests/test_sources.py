"""Priors with latent factors recover the true parameters of simulated data, including wide data."""

import numpy as np
import pytest
from helpers import fit_without_warnings
from scipy import stats

import taskzoo as tz

pytestmark = pytest.mark.slow

P = tz.priors
SAMPLE_DIMS = ["chain", "draw"]


def simulate_data(coef, rows_per_task=25, noise=0.5, seed=0):
    """Return Gaussian regression data with standard normal inputs, for one task per row of `coef`."""
    rng = np.random.default_rng(seed)
    task = np.repeat(np.arange(len(coef)), rows_per_task)
    x = rng.normal(size=(len(task), coef.shape[1] - 1))
    y = coef[task, 0] + (coef[task, 1:] * x).sum(1) + noise * rng.normal(size=len(x))
    return tz.TaskData.from_arrays(x, y, task)


def correlate_columns(actual, expected):
    return np.array([np.corrcoef(a, b)[0, 1] for a, b in zip(np.asarray(actual).T, expected.T, strict=True)])


LOADINGS = np.array([[1.2, 1.0, 0, 0, 0, 0], [0, 0, 0, 0.7, -0.6, 0]])
FACTOR_SCORES = np.random.default_rng(1).normal(size=(80, 2))
RANK_2_DATA = simulate_data(0.5 + FACTOR_SCORES @ LOADINGS)


@pytest.fixture(scope="module")
def rank_3_fit():
    return tz.fit(tz.Model(P.Subspace(3)), RANK_2_DATA)


def test_subspace_is_recovered_and_extra_factor_explains_no_variance(rank_3_fit):
    assert (np.abs(correlate_columns(rank_3_fit.sources().iloc[:, :2], FACTOR_SCORES)) > 0.95).all()
    loadings = rank_3_fit.loadings().to_numpy()
    np.testing.assert_allclose(loadings @ loadings.T, LOADINGS.T @ np.cov(FACTOR_SCORES.T) @ LOADINGS, atol=0.15)
    true_variances = (LOADINGS**2).sum(1) * FACTOR_SCORES.var(0)
    np.testing.assert_allclose(rank_3_fit.explained()["mean"], [*true_variances / true_variances.sum(), 0], atol=0.03)
    # Without alignment, the chains' loadings would differ by rotations and average to zero.
    assert rank_3_fit.summary("loadings")["r_hat"].iloc[:12].max() < 1.02


def test_factor_scores_of_a_new_task_reproduce_its_coefficients(rank_3_fit):
    true_coef = 0.5 + np.array([2.0, -1.0]) @ LOADINGS
    adapted = rank_3_fit.adapt(simulate_data(true_coef[None], seed=2).to_frame().assign(task=-1))
    population_mean = rank_3_fit.posterior["population_mean"].mean(SAMPLE_DIMS).to_numpy()
    implied_coef = population_mean + rank_3_fit.loadings().to_numpy() @ adapted.sources().iloc[0]
    np.testing.assert_allclose(implied_coef, true_coef, atol=0.35)


@pytest.mark.filterwarnings("ignore:The scores of")
def test_leave_one_task_out_selects_the_true_rank(rank_3_fit):
    fits = {rank: tz.fit(tz.Model(P.Subspace(rank)), RANK_2_DATA) for rank in (1, 2)}
    table = tz.compare(fits | {3: rank_3_fit}, unit="task")
    assert table.loc[1, "elpd_diff"] < -4 * table.loc[1, "dse"]
    assert table.loc[2, "elpd_diff"] >= -2 * table.loc[2, "dse"]


def test_sparse_factor_scores_identify_the_rotation():
    """The true loadings are far from orthogonal, so principal axes would not recover them."""
    factor_scores = np.random.default_rng(1).laplace(size=(300, 2)) ** 3 / 15
    loadings = np.array([[1.0, 0.8, 0.1], [0.2, 0.6, 0.6]])
    fit = fit_without_warnings(
        tz.Model(P.SparseSources(2)), simulate_data(factor_scores @ loadings, rows_per_task=6, noise=1.0)
    )
    assert (np.abs(correlate_columns(fit.loadings(), loadings.T)) > 0.97).all()


def test_sparse_loadings_are_recovered():
    fit = tz.fit(tz.Model(P.SparseLoadings(2)), RANK_2_DATA)
    np.testing.assert_allclose(fit.loadings().T, LOADINGS * FACTOR_SCORES.std(0)[:, None], atol=0.2)


def test_tasks_with_equal_factor_scores_are_clustered():
    cluster_scores = np.array([[1.5, 0.0], [-1.0, 1.0], [-0.5, -1.5]])
    labels = np.arange(24) % 3
    fit = tz.fit(tz.Model(P.DirichletProcess(rank=2)), simulate_data(cluster_scores[labels] @ LOADINGS))
    np.testing.assert_allclose(fit.coclustering(), labels[:, None] == labels, atol=0.2)
    reconstructed = fit.sources().to_numpy() @ fit.loadings().to_numpy().T
    expected = (cluster_scores[labels] - cluster_scores.mean(0)) @ LOADINGS
    np.testing.assert_allclose(reconstructed - reconstructed.mean(0), expected, atol=0.3)


def test_autoregressive_factor_and_its_persistence_are_recovered():
    rng = np.random.default_rng(1)
    path = [0.0]
    for _ in range(149):
        path.append(0.9 * path[-1] + np.sqrt(1 - 0.9**2) * rng.normal())
    data = simulate_data(np.outer(path, LOADINGS[0, :3]), rows_per_task=8)
    fit = tz.fit(tz.Model(P.Evolving(rank=1, stationary=True)), data)
    assert correlate_columns(fit.sources(), np.array(path)[:, None])[0] > 0.97
    # The rows almost determine the path, so the posterior is close to that of a regression on the true path.
    persistence = fit.summary("persistence").iloc[0]
    regression = stats.linregress(path[:-1], path[1:])
    assert abs(persistence["mean"] - regression.slope) < regression.stderr
    assert persistence["sd"] == pytest.approx(regression.stderr, rel=0.3)


@pytest.mark.parametrize("method", [None, tz.SVI()], ids=["NUTS", "SVI"])
def test_subspace_recovers_coefficients_of_wide_data(method):
    """With 20 rows for 60 coefficients, an unpooled fit explains at most a third of the coefficients' variance."""
    rng = np.random.default_rng(1)
    coef = rng.normal(size=(40, 1)) * rng.normal(size=60) / 4
    fit = fit_without_warnings(tz.Model(P.Subspace(1)), simulate_data(coef, rows_per_task=20), method)
    assert np.var(fit.posterior["coef"].mean(SAMPLE_DIMS).to_numpy() - coef) < 0.1 * np.var(coef)
