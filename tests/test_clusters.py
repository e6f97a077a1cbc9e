"""Recovery of simulated clusters and gates, detection of absent ones, and label-invariant diagnostics."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import fit_without_warnings, replace_in_fit, simulate_two_groups

import taskzoo as tz
from taskzoo.inference.diagnostics.convergence import diagnose_convergence
from taskzoo.inference.result.population import compute_population_parameters

pytestmark = pytest.mark.slow

P = tz.priors
GATED = tz.Model(P.Gated(2))
METHODS = [tz.NUTS(), tz.SVI(), tz.EmpiricalBayes()]


def get_finding_names(fit):
    return {finding.name for finding in fit.diagnose().findings}


@pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
def test_simulated_clusters_and_gate_are_recovered(method):
    data, is_steep = simulate_two_groups(gap=2.5)
    fit = fit_without_warnings(GATED, data, method)
    assert fit.diagnose().ok
    partition = fit.partition(confidence=True)
    steep_cluster = partition["cluster"][is_steep].mode()[0]
    np.testing.assert_array_equal(partition["cluster"] == steep_cluster, is_steep)
    assert partition["confidence"].median() > 0.95
    np.testing.assert_array_equal(fit.coclustering().round(), is_steep[:, None] == is_steep)
    np.testing.assert_array_equal(fit.membership()[steep_cluster].round(), is_steep)

    clusters = fit.clusters()
    assert (clusters["evidence"] == "clear").all()
    assert clusters.loc[steep_cluster, "separates"].to_dict() == {"intercept": False, "x": True}
    slopes = clusters.xs("x", level="input")
    np.testing.assert_array_less(abs(slopes["mean"] - 2.5 * (slopes.index == steep_cluster)), 4 * slopes["sd"])

    gate = fit.gates(prob=0.999).loc[(1, "size")]
    assert gate["evidence"] == "clear"
    assert gate["lower"] < np.exp(2 if steep_cluster else -2) < gate["upper"]
    assert "weak clusters" not in get_finding_names(fit)


@pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
@pytest.mark.parametrize("trend", [0.0, 0.7], ids=["one population", "feature regression"])
def test_absent_clusters_are_reported_as_weak(method, trend):
    method = replace(method, draws=300, warmup=200, max_thin=1) if isinstance(method, tz.NUTS) else method
    for seed in range(2):
        fit = fit_without_warnings(GATED, simulate_two_groups(seed, trend=trend)[0], method)
        assert "weak clusters" in get_finding_names(fit)
        assert (fit.clusters()["evidence"] == "weak").all()
        assert (fit.gates()["evidence"] == "weak").all()


@pytest.fixture(scope="module")
def ungated_fit():
    return tz.fit(tz.Model(P.Clusters(2, on="x", tied=True)), simulate_two_groups(gap=1.5)[0])


def diagnose_draws(fit, draws):
    """Return the names of the unconverged quantities in `draws`, and a copy of `fit` that holds `draws`."""
    result = fit._result
    population = compute_population_parameters(result.problem, draws, np.random.default_rng(0))
    convergence = diagnose_convergence(result.problem, draws, population, result.stats["lp"], result.chains)
    copy = replace_in_fit(fit, result=replace(result, draws=draws, population=population))
    return {stats.name for stats in convergence if not stats.converged}, copy


def test_chains_that_differ_only_by_labels_have_converged(ungated_fit):
    draws = ungated_fit._result.draws
    is_swapped = np.arange(4000)[:, None] >= 2000
    deviations = np.where(is_swapped[..., None], draws.cluster_deviations[:, ::-1], draws.cluster_deviations)
    labels = np.where(is_swapped, 1 - draws.labels, draws.labels)
    unconverged, fit = diagnose_draws(ungated_fit, draws._replace(labels=labels, cluster_deviations=deviations))
    assert not unconverged
    pd.testing.assert_frame_equal(fit.clusters(), ungated_fit.clusters(), atol=0.01)


@pytest.mark.parametrize("moved_count", [1, 20])
def test_chains_in_different_partitions_have_not_converged(ungated_fit, moved_count):
    draws = ungated_fit._result.draws
    moved_tasks = np.argsort(-ungated_fit.partition(confidence=True)["confidence"])[:moved_count]
    labels = draws.labels.copy()
    labels[:1000, moved_tasks] = 1 - labels[:1000, moved_tasks]
    unconverged, _ = diagnose_draws(ungated_fit, draws._replace(labels=labels))
    assert "co-clustering" in unconverged


def test_assignments_are_joint_draws(ungated_fit):
    samples = ungated_fit.sample_assignments(500, seed=1)
    assert samples.dims == ("sample", "task")
    posterior_partitions = {
        tuple(labels) for labels in ungated_fit.posterior["assignment"].to_numpy().reshape(4000, -1)
    }
    assert {tuple(labels) for labels in samples.to_numpy()} <= posterior_partitions
    assert samples.equals(ungated_fit.sample_assignments(500, seed=1))
    assert not samples.equals(ungated_fit.sample_assignments(500, seed=2))
    assert ungated_fit.cluster_count()[2] > 0.99


def test_unused_task_features_are_reported(ungated_fit):
    assert "unused task features" in get_finding_names(ungated_fit)
    with pytest.raises(ValueError, match="no gate"):
        ungated_fit.gates()


def test_new_tasks_keep_the_parents_cluster_numbers(ungated_fit):
    x = np.linspace(-2, 2, 40)
    new_rows = pd.DataFrame({"task": np.repeat([100, 101], 40), "x": np.tile(x, 2), "y": np.r_[0 * x, 1.5 * x]})
    adapted = ungated_fit.adapt(new_rows)
    slopes = ungated_fit.clusters().xs("x", level="input")["mean"]
    assert adapted.partition().tolist() == [slopes.idxmin(), slopes.idxmax()]
    assert adapted.membership().columns.tolist() == [0, 1, "new"]
    assert adapted.coclustering().loc[100, 101] < 0.05


def test_dirichlet_process_recovers_the_clusters_of_1000_tasks():
    rng = np.random.default_rng(0)
    group = rng.integers(3, size=1000)
    task = np.repeat(np.arange(1000), 10)
    data = tz.TaskData.from_arrays(None, 4.0 * group[task] + rng.normal(size=len(task)), task)
    fit = fit_without_warnings(tz.Model(P.DirichletProcess()), data)
    assert (fit.clusters()["evidence"] == "untested").all()
    assert (pd.crosstab(fit.partition().to_numpy(), group).max() > 0.98 * np.bincount(group)).all()
