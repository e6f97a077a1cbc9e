"""The sampler's posterior over partitions, compared with enumeration.

Each (prior structure, likelihood, kernel) compiles a program, while hyperparameters and data values do not. So the
cases use one data shape, and test each prior and each kernel under few likelihoods rather than under all.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import enumeration
import numpy as np
import pytest
from helpers import assert_mean, assert_probability
from scipy import stats
from scipy.optimize import brentq

import taskzoo as tz
from taskzoo.inference.draws import compute_coclustering
from taskzoo.inference.mcmc import nuts, recovery
from taskzoo.inference.mcmc.kernel import KernelParameters
from taskzoo.inference.mcmc.marginal_kernel import MarginalKernel
from taskzoo.inference.mcmc.moves.reversible_jump import SplitProposal, build_disabled_proposal
from taskzoo.inference.posterior.partition import find_best_partition

P = tz.priors
FEATURE = np.array([-1.2, -0.4, 0.3, -0.1, 0.6, 1.4])
ROWS_PER_TASK = 12
METHOD = tz.NUTS(draws=1500)
LIKELIHOODS = {"gaussian": tz.likelihoods.Gaussian(1.0), "bernoulli": tz.likelihoods.Bernoulli()}
#: The Bernoulli tasks include one with no positives and one with no negatives.
INTERCEPTS = {"gaussian": [-1.3, -0.9, -0.1, 0.2, 1.1, 1.6], "bernoulli": [-9, -1.2, -0.3, 0.4, 1.7, 9]}


class Case(NamedTuple):
    prior: tz.Prior
    #: Returns the prior probability of a partition.
    partition_prior: Callable
    #: Returns the function p(y | partition), given the tasks' likelihoods on the grid.
    build_evidence: Callable


def make_fixed_base_case(alpha):
    prior = P.DirichletProcess(alpha, P.Normal(0, 2))
    return Case(
        prior, enumeration.build_restaurant_prior(alpha), partial(enumeration.build_fixed_base_evidence, scale=2)
    )


build_untied_evidence = partial(enumeration.build_finite_evidence, tied=False)
CASES = {
    "clusters": Case(P.Clusters(3), enumeration.build_dirichlet_prior(3), build_untied_evidence),
    "sparse": Case(P.Clusters(3, concentration=0.5), enumeration.build_dirichlet_prior(3, 0.5), build_untied_evidence),
    "tied": Case(
        P.Clusters(2, tied=True),
        enumeration.build_dirichlet_prior(2),
        partial(enumeration.build_finite_evidence, tied=True),
    ),
    "gated": Case(P.Gated(2, shift=False), enumeration.build_gate_prior(FEATURE), build_untied_evidence),
    "fixed_base": make_fixed_base_case(0.5),
    "learned_base": Case(
        P.DirichletProcess(P.Gamma(1, 1), P.NormalGamma(3, 3)),
        enumeration.build_restaurant_prior(gamma=(1, 1)),
        partial(enumeration.build_learned_base_evidence, shape=3, rate=3),
    ),
}


def make_data(likelihood, intercepts=None):
    """Return tasks whose sample means, or log odds up to rounding, are `intercepts`."""
    intercepts = np.array(INTERCEPTS[likelihood] if intercepts is None else intercepts)
    task = np.repeat(np.arange(len(intercepts)), ROWS_PER_TASK)
    if likelihood == "gaussian":
        y = np.add.outer(intercepts, stats.norm.ppf((np.arange(ROWS_PER_TASK) + 0.5) / ROWS_PER_TASK))
    else:
        y = np.arange(ROWS_PER_TASK) < np.round(ROWS_PER_TASK / (1 + np.exp(-intercepts)))[:, None]
    return tz.TaskData.from_arrays(None, y.ravel().astype(float), task, task_features=FEATURE[task])


def fit_case(likelihood, case, data):
    return tz.fit(tz.Model(case.prior, LIKELIHOODS[likelihood], standardize=False), data, METHOD)


def enumerate_case(likelihood, case, data):
    evidence = case.build_evidence(enumeration.compute_grid_likelihoods(data, likelihood))
    return enumeration.ExactPosterior(data.n_tasks, case.partition_prior, evidence)


def assert_partitions_match(fit, exact):
    labels = fit.posterior["assignment"].to_numpy()
    cluster_counts = fit.posterior["n_clusters"].to_numpy()
    assert_probability(labels[..., None] == labels[..., None, :], exact.coclustering)
    possible_counts = np.arange(1, len(exact.count_probabilities) + 1)
    assert_probability(cluster_counts[..., None] == possible_counts, exact.count_probabilities)


@pytest.mark.parametrize(
    ("likelihood", "name"),
    [
        ("gaussian", "clusters"),
        pytest.param("gaussian", "gated", marks=pytest.mark.slow),
        pytest.param("gaussian", "learned_base", marks=pytest.mark.slow),
        pytest.param("bernoulli", "clusters", marks=pytest.mark.slow),
        pytest.param("bernoulli", "gated", marks=pytest.mark.slow),
        pytest.param("bernoulli", "learned_base", marks=pytest.mark.slow),
        ("bernoulli", "fixed_base"),
    ],
)
def test_partitions_and_scores_match_enumeration(likelihood, name):
    case = CASES[name]
    data = make_data(likelihood)
    fit = fit_case(likelihood, case, data)
    exact = enumerate_case(likelihood, case, data)
    assert_partitions_match(fit, exact)

    # The posterior mean of 1 / p(unit | draw) is the ratio of the evidence without the unit to that with it.
    for unit, indices, unit_of_row in [
        ("row", [ROWS_PER_TASK, 4 * ROWS_PER_TASK - 1], np.arange(data.n_rows)),
        ("task", [2, 3], data.task_index),
    ]:
        log_likelihoods = fit.to_arviz(unit, draws=3000)["log_likelihood"]["y"].to_numpy()
        for index in indices:
            without_unit = enumerate_case(likelihood, case, data.take(unit_of_row != index))
            assert_mean(np.exp(exact.log_evidence - without_unit.log_evidence - log_likelihoods[..., index]), 1.0)


@pytest.mark.parametrize(
    ("likelihood", "name", "updates_labels"),
    [
        ("gaussian", "sparse", False),
        ("gaussian", "sparse", True),
        ("gaussian", "gated", True),
        ("bernoulli", "clusters", True),
        ("bernoulli", "gated", False),
        ("bernoulli", "gated", True),
    ],
)
@pytest.mark.slow
def test_marginal_kernel_matches_enumeration(likelihood, name, updates_labels, monkeypatch):
    """The sweeps could hide an error in the trajectories, so each case also runs without them."""
    monkeypatch.setattr(nuts, "select_kernel", lambda _: MarginalKernel())
    monkeypatch.setattr(nuts, "KernelParameters", partial(KernelParameters, updates_labels=updates_labels))
    data = make_data(likelihood)
    assert_partitions_match(fit_case(likelihood, CASES[name], data), enumerate_case(likelihood, CASES[name], data))


@pytest.mark.parametrize("name", ["sparse", "clusters"])
def test_reversible_jump_alone_matches_enumeration(name, monkeypatch):
    """The move must leave the posterior invariant for any proposal matrix."""
    factor = np.array([[0.8, 0.3], [-0.2, 0.7]])
    proposal = SplitProposal(factor, np.linalg.inv(factor), np.linalg.slogdet(factor).logabsdet)
    monkeypatch.setattr(nuts, "build_disabled_proposal", lambda _: proposal)
    monkeypatch.setattr(nuts, "KernelParameters", partial(KernelParameters, updates_labels=False))
    data = make_data("gaussian")
    assert_partitions_match(fit_case("gaussian", CASES[name], data), enumerate_case("gaussian", CASES[name], data))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::taskzoo.ConvergenceWarning")
def test_reversible_jump_increases_ess_when_the_cluster_count_is_uncertain(monkeypatch):
    def measure_ess_per_transition():
        metrics = tz.fit(tz.Model(P.Clusters(3)), tz.datasets.load("cheese"), tz.NUTS(max_thin=16)).diagnose().figures
        return metrics["ess"] / metrics["thin"]

    with_move = measure_ess_per_transition()
    monkeypatch.setattr(nuts, "estimate_split_proposal", lambda problem, *_: build_disabled_proposal(problem))
    assert with_move > 1.5 * measure_ess_per_transition()


@pytest.mark.slow
def test_marginal_kernel_increases_ess_for_overlapping_clusters(monkeypatch):
    given = {
        "centre_offset": [[-0.6], [0.6]],
        "level": [0.0],
        "sd": [[0.3], [0.9]],
        "weights": [0.5, 0.5],
        "noise": 1.0,
    }
    model = tz.Model(P.Clusters(2))
    data = tz.simulate(model, tasks=1500, rows=3, inputs=0, given=given).data
    marginal = tz.fit(model, data, tz.NUTS(max_thin=2))
    monkeypatch.setattr(recovery, "has_overlapping_clusters", lambda *_: False)
    with pytest.warns(tz.ConvergenceWarning):
        conditional = tz.fit(model, data, tz.NUTS(max_thin=2))
    assert marginal.diagnose().figures["ess"] > 3 * conditional.diagnose().figures["ess"]


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.slow
def test_equally_probable_cluster_counts_match_enumeration(likelihood):
    data = make_data(likelihood, np.repeat([-0.7, 0.7], 3))

    def compute_single_cluster_probability(log_alpha):
        return enumerate_case(likelihood, make_fixed_base_case(np.exp(log_alpha)), data).count_probabilities[0]

    log_alpha = brentq(lambda log_alpha: compute_single_cluster_probability(log_alpha) - 0.5, -40, 3)
    case = make_fixed_base_case(np.exp(log_alpha))
    exact = enumerate_case(likelihood, case, data)
    assert exact.count_probabilities[1] > 0.35
    assert_partitions_match(fit_case(likelihood, case, data), exact)


@pytest.mark.parametrize(
    ("likelihood", "alpha", "intercepts"),
    [("gaussian", 1e-11, [-1.91, -1.9, 0, 0, 1.9, 1.9]), ("bernoulli", 1e-3, [-9, -9, 0, 0, 9, 9])],
)
@pytest.mark.slow
def test_two_distant_partitions_match_enumeration(likelihood, alpha, intercepts):
    """The middle pair of tasks joins either the left or the right pair, and is almost never separated."""
    case = make_fixed_base_case(alpha)
    data = make_data(likelihood, intercepts)
    exact = enumerate_case(likelihood, case, data)
    assert exact.coclustering[0, 2] > 0.15
    assert exact.coclustering[2, 4] > 0.15
    assert exact.coclustering[2, 3] > 0.95
    assert exact.coclustering[0, 4] < 0.02
    assert_partitions_match(fit_case(likelihood, case, data), exact)


@pytest.mark.slow
def test_distant_partitions_without_an_empty_cluster_match_enumeration():
    data = make_data("gaussian", [-4, -3.9, 0, 0.1, 3.9, 4.1])
    exact = enumerate_case("gaussian", CASES["tied"], data)
    assert min(exact.coclustering[0, 2], exact.coclustering[2, 4]) > 0.3
    assert_partitions_match(fit_case("gaussian", CASES["tied"], data), exact)


@pytest.mark.parametrize(
    ("likelihood", "name"),
    [
        pytest.param("gaussian", "gated", marks=pytest.mark.slow),
        ("gaussian", "clusters"),
        pytest.param("bernoulli", "clusters", marks=pytest.mark.slow),
        pytest.param("bernoulli", "learned_base", marks=pytest.mark.slow),
    ],
)
def test_data_without_rows_give_the_prior(likelihood, name):
    data = make_data(likelihood).take([])
    prior = enumeration.ExactPosterior(data.n_tasks, CASES[name].partition_prior, lambda _: 1.0)
    assert_partitions_match(fit_case(likelihood, CASES[name], data), prior)


@pytest.mark.slow
def test_truncation_level_grows_until_no_chain_reaches_it(monkeypatch):
    """The prior mean of the cluster count has a closed form, which here exceeds the initial truncation level."""
    initial_level = 4
    alpha = 10.0
    monkeypatch.setattr(nuts, "_INITIAL_MAX_CLUSTERS", initial_level)
    data = make_data("gaussian").take([])
    fit = fit_case("gaussian", make_fixed_base_case(alpha), data)
    expected = (alpha / (alpha + np.arange(data.n_tasks))).sum()
    assert expected > 1.2 * initial_level
    assert_mean(fit.posterior["n_clusters"], expected)


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_adapt_matches_enumeration_with_the_new_task(likelihood):
    case = CASES["fixed_base"]
    data = make_data(likelihood, [*INTERCEPTS[likelihood][:3], 1.0, 1.2, 2.4])
    table = data.to_frame()
    parent = fit_case(likelihood, case, tz.TaskData.from_frame(table[table["task"] < 5], task="task", target="y"))
    adapted = parent.adapt(table[table["task"] == 5])
    exact = enumerate_case(likelihood, case, data)

    singleton_probability = exact.probabilities @ [(labels == labels[5]).sum() == 1 for labels in exact.labels]
    assert 0.05 < singleton_probability < 0.95
    assert_probability(adapted.posterior["assignment"].to_numpy()[..., 0] == -1, singleton_probability)

    likelihoods = enumeration.compute_grid_likelihoods(data, likelihood)
    base_density = stats.norm.pdf(enumeration.GRID, 0, 2)
    densities = np.array([base_density * likelihoods[labels == labels[5]].prod(0) for labels in exact.labels])
    density = exact.probabilities @ (densities / densities.sum(1, keepdims=True))
    for power in (1, 2):
        assert_mean(adapted.posterior["coef"].to_numpy()[..., 0, 0] ** power, density @ enumeration.GRID**power)


@pytest.mark.parametrize("loss", ["vi", "binder"])
def test_best_partition_minimizes_the_expected_loss(loss):
    rng = np.random.default_rng(0)
    labels = np.where(rng.random((300, 7)) < 0.25, rng.integers(4, size=(300, 7)), [0, 0, 0, 1, 1, 2, 2])
    draw_pairs = labels[..., None] == labels[:, None]

    def compute_expected_loss(candidate):
        pairs = candidate[:, None] == candidate
        if loss == "binder":
            return (pairs != draw_pairs).sum((1, 2)).mean()
        return np.log(pairs.sum(-1) * draw_pairs.sum(-1) / (pairs & draw_pairs).sum(-1) ** 2).mean()

    min_loss = min(map(compute_expected_loss, enumeration.enumerate_partitions(7)))
    assert compute_expected_loss(find_best_partition(labels, 4, loss)) == pytest.approx(min_loss)


def test_coclustering_is_correct_across_tiles():
    labels = np.random.default_rng(0).integers(3, size=(7, 1100))
    np.testing.assert_allclose(compute_coclustering(labels, 4), (labels[..., None] == labels[:, None]).mean(0))
