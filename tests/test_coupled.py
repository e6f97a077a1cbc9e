"""Evolving and Graph against dense Gaussian calculations written from their definitions."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from helpers import assert_mean, assert_score, fit_without_warnings
from scipy import stats
from scipy.special import expit, logsumexp

import taskzoo as tz
from taskzoo.inference.density import joint, marginal
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.runtime.compilation import jit_to_numpy

pytestmark = pytest.mark.filterwarnings("ignore:The scores of")

P = tz.priors
L = tz.likelihoods
RNG = np.random.default_rng(0)
#: Enough tasks for several blocks of the banded solver, at irregular times that are not sorted by label.
TIMES = RNG.permutation(RNG.uniform(0.2, 3, 40).cumsum())
#: A weighted ring of 30 tasks, a pair, and eight isolated tasks, all shuffled.
SIMILARITY = np.zeros((40, 40))
SIMILARITY[np.arange(32), np.r_[1:30, 0, 31, 30]] = RNG.uniform(0.5, 2, 32)
PERMUTATION = RNG.permutation(40)
SIMILARITY = (SIMILARITY + SIMILARITY.T)[PERMUTATION][:, PERMUTATION]
COMPONENT_SIZES = np.repeat([30, 2, 1], [30, 2, 8])[PERMUTATION]
LAPLACIAN = np.diag(SIMILARITY.sum(1)) - SIMILARITY


def make_frame(tasks, seed=1):
    rng = np.random.default_rng(seed)
    task = np.repeat(tasks, rng.integers(1, 5, len(tasks)))
    x = rng.normal(size=len(task))
    return pd.DataFrame({"task": task, "x": x, "y": np.sin(task) + x + rng.normal(size=len(x))})


def read_data(frame):
    return tz.TaskData.from_frame(frame, task="task", target="y", inputs="x")


FULL_DATA = read_data(make_frame(np.arange(40)))
EMPTY_TASK = 3
DATA = FULL_DATA.take(FULL_DATA.task_index != EMPTY_TASK)


def build_design(data):
    """Return the design matrix of `data`, with one column for each (task, input)."""
    return (np.eye(data.n_tasks)[data.task_index][..., None] * data.x[:, None]).reshape(data.n_rows, -1)


def compute_evolving_covariance(prior, sites, times, fitted_times):
    """Return the covariance of the coefficients at `times`, from the Brownian or Ornstein-Uhlenbeck kernel."""
    steps = (times - fitted_times.min()) / np.median(np.diff(np.sort(fitted_times)))
    if prior.stationary:
        kernel = sites["persistence"] ** np.abs(steps[:, None] - steps)
    else:
        kernel = 1 + (np.abs(steps[:, None]) + np.abs(steps) - np.abs(steps[:, None] - steps)) / 2
    if prior.rank is None:
        correlation = 2 * sites["partial_correlation"][0] - 1
        step_covariance = np.outer(sites["sd"], sites["sd"]) * np.where(np.eye(2), 1, correlation)
    else:
        step_covariance = sites["loadings"] @ sites["loadings"].T
    idiosyncratic_covariance = np.diag(sites.get("shock", np.zeros(2)) ** 2)
    return np.kron(kernel, step_covariance) + np.kron(np.eye(len(times)), idiosyncratic_covariance)


def compute_graph_covariance(strengths, level_scale=2.5):
    """Return the covariance of all coefficients under `Graph(SIMILARITY)`, with one of `strengths` per input."""
    ridge = np.diag(1 / (COMPONENT_SIZES * level_scale**2))
    covariances = [np.linalg.inv(strength * LAPLACIAN + ridge) for strength in strengths]
    return sum(np.kron(covariance, np.diag(np.eye(2)[index])) for index, covariance in enumerate(covariances))


@jit_to_numpy
def compute_log_likelihoods(problem, vector):
    """Return the log likelihood according to the joint density and the marginal density, and the sites' values."""
    state = joint.unflatten_state(problem, vector)
    _, latents = problem.constrain_population(state.global_latents, None)
    joint_density = joint.compute_joint_log_density(problem, state, np.zeros(problem.n_tasks, int))
    marginal_density = marginal.compute_marginal_log_density(problem, state.global_latents)
    return [joint_density - latents.log_prior, marginal_density - latents.log_prior], latents.values


def build_problem(model, data):
    model = model.resolve(data)
    return Problem.build(model, model.standardized(data).with_graph(model.prior.link(data, None)))


def count_state_elements(problem):
    return sum(np.prod(shape) for shape in joint.get_state_shapes(problem))


GRAPH_WITH_RANDOM_EFFECTS = P.Graph(SIMILARITY, scatter=True)


@pytest.mark.parametrize(
    "prior",
    [
        P.Evolving(dict(enumerate(TIMES))),
        pytest.param(
            P.Evolving(dict(enumerate(TIMES)), stationary=True, rank=1, scatter=False), marks=pytest.mark.slow
        ),
        GRAPH_WITH_RANDOM_EFFECTS,
    ],
    ids=["random walk", "stationary", "graph"],
)
def test_marginal_likelihood_matches_dense_gaussian(prior):
    problem = build_problem(tz.Model(prior, standardize=False), DATA)
    vector = np.random.default_rng(0).uniform(-1, 1, count_state_elements(problem))
    actual, sites = compute_log_likelihoods(problem, vector)
    if isinstance(prior, P.Graph):
        covariance = compute_graph_covariance(1 / (sites["sd"] ** 2 * SIMILARITY.sum() / 32))
        covariance += np.diag(np.tile(sites["shock"] ** 2, 40))
    else:
        covariance = compute_evolving_covariance(prior, sites, TIMES, TIMES)
    z = build_design(DATA)
    row_covariance = z @ covariance @ z.T + sites["noise"] ** 2 * np.eye(len(z))
    expected = stats.multivariate_normal.logpdf(DATA.y, DATA.x @ sites.get("mean", np.zeros(2)), row_covariance)
    np.testing.assert_allclose(actual, expected, rtol=1e-8)


def test_graph_likelihood_is_constant_as_sd_vanishes():
    """In this limit the tasks are pooled, so only the prior density of `sd` may change."""
    problem = build_problem(tz.Model(GRAPH_WITH_RANDOM_EFFECTS, standardize=False), DATA)
    vector = np.zeros(count_state_elements(problem))
    log_likelihoods = []
    for unconstrained_sd in np.linspace(-5, -3.1, 20):
        vector[:2] = unconstrained_sd
        values, sites = compute_log_likelihoods(problem, vector)
        assert (sites["sd"] < 1e-6).all()
        log_likelihoods.append(values)
    assert np.isfinite(log_likelihoods).all()
    assert np.ptp(log_likelihoods) < 0.01


class DensePosterior(NamedTuple):
    mean: np.ndarray
    covariance: np.ndarray
    log_evidence: float


def condition_on_rows(mean, covariance, z, y, noise):
    """Return the posterior of coefficients with prior N(`mean`, `covariance`), given `y` ~ N(`z` coef, `noise`^2)."""
    row_covariance = z @ covariance @ z.T + noise**2 * np.eye(len(z))
    gain = np.linalg.solve(row_covariance, z @ covariance).T
    return DensePosterior(
        mean=mean + gain @ (y - z @ mean),
        covariance=covariance - gain @ z @ covariance,
        log_evidence=stats.multivariate_normal.logpdf(y, z @ mean, row_covariance),
    )


def assert_gaussian(draws, mean, covariance):
    draws = np.reshape(np.asarray(draws), (*draws.shape[:2], -1))
    assert_mean(draws, mean)
    assert_mean((draws - mean) ** 2, np.diag(covariance))


#: Two adjacent nodes of the ring, which the similarity names and the fitted data do not.
NEW_TASKS = np.argwhere((SIMILARITY > 0) & (COMPONENT_SIZES == 30))[-1]
IS_NEW_ROW = np.isin(FULL_DATA.task_index, NEW_TASKS)
IS_FITTED_ROW = ~IS_NEW_ROW & (FULL_DATA.task_index != EMPTY_TASK)


@cache
def fit_fixed_graph(method):
    """Return a fit without unknown hyperparameters. `EMPTY_TASK` has no rows, and `NEW_TASKS` are not in the data."""
    data = read_data(FULL_DATA.to_frame()[~IS_NEW_ROW])
    model = tz.Model(P.Graph(pd.DataFrame(SIMILARITY), 3.0), L.Gaussian(0.7), standardize=False)
    return tz.fit(model, data.take(IS_FITTED_ROW[~IS_NEW_ROW]), method)


def compute_fixed_graph_posterior(row_mask):
    z = build_design(FULL_DATA)[row_mask]
    return condition_on_rows(np.zeros(80), compute_graph_covariance([3, 3]), z, FULL_DATA.y[row_mask], noise=0.7)


def assert_coef_marginals(draws, expected, tasks):
    indices = np.arange(80).reshape(40, 2)[tasks].ravel()
    assert_gaussian(draws, expected.mean[indices], expected.covariance[np.ix_(indices, indices)])


@pytest.mark.parametrize("method", [tz.NUTS(), tz.EmpiricalBayes()], ids=["NUTS", "EmpiricalBayes"])
@pytest.mark.slow
def test_fixed_graph_posterior_and_scores_match_closed_form(method):
    fit = fit_fixed_graph(method)
    expected = compute_fixed_graph_posterior(IS_FITTED_ROW)
    assert_coef_marginals(fit.posterior["coef"], expected, np.setdiff1d(np.arange(40), NEW_TASKS))

    def compute_held_out_score(is_held_out):
        return expected.log_evidence - compute_fixed_graph_posterior(IS_FITTED_ROW & ~is_held_out).log_evidence

    tasks_with_rows = np.unique(FULL_DATA.task_index[IS_FITTED_ROW])
    task_scores = [compute_held_out_score(FULL_DATA.task_index == task) for task in tasks_with_rows]
    np.testing.assert_allclose(fit.loo("task", draws=100).elpd_i, task_scores, atol=1e-7)
    is_first_row = np.arange(FULL_DATA.n_rows) == IS_FITTED_ROW.argmax()
    assert fit.loo(draws=100).elpd_i[0] == pytest.approx(compute_held_out_score(is_first_row))


@pytest.mark.slow
def test_predictions_and_adaptation_for_unfitted_graph_nodes_match_closed_form():
    fit = fit_fixed_graph(tz.NUTS())
    new_rows = FULL_DATA.to_frame()[IS_NEW_ROW]
    mean, covariance, _ = compute_fixed_graph_posterior(IS_FITTED_ROW)
    z = build_design(FULL_DATA)[IS_NEW_ROW]
    draws = fit.sample_predictions(new_rows, of="mean", new_tasks=True).to_numpy()
    assert_gaussian(draws, z @ mean, z @ covariance @ z.T)
    assert_mean((draws[..., 0] - z[0] @ mean) * (draws[..., -1] - z[-1] @ mean), z[0] @ covariance @ z[-1])

    task = NEW_TASKS[0]
    expected = compute_fixed_graph_posterior(IS_FITTED_ROW | (FULL_DATA.task_index == task))
    assert_coef_marginals(fit.adapt(new_rows).posterior["coef"].sel(task=task), expected, task)
    with pytest.raises(tz.DataError, match="does not name the task 99"):
        fit.predict(new_rows.head(1).assign(task=99), new_tasks=True)


# The random walk has as many tasks as `simulate_chain_data`, so that it shares the compiled sampler.
@pytest.mark.parametrize(
    ("stationary", "times"),
    [(False, np.array([0, 1, 2, 2.5, 4, 4.5, 5, 9])), (True, np.array([0, 1, 2, 4, 5, 9.0]))],
    ids=["random walk", "stationary"],
)
@pytest.mark.slow
def test_forecasts_match_dense_gaussian(stationary, times):
    """The new times lie before, between and after the fitted ones. The reference conditions on each posterior draw."""
    new_times = np.array([-2, 7, 10, 30.0])
    data = read_data(make_frame(times))
    prior = P.Evolving(stationary=stationary)
    fit = fit_without_warnings(
        tz.Model(prior, standardize=False), data, tz.NUTS(chains=2, draws=1000, warmup=150, max_thin=1)
    )
    z = np.pad(build_design(data), [(0, 0), (0, 2 * len(new_times))])
    all_times = np.r_[times, new_times]
    new_intercepts = slice(2 * len(times), None, 2)
    moments = []
    for draw in range(2000):
        sites = {name: values[draw] for name, values in fit._result.population.latents.items()}
        covariance = compute_evolving_covariance(prior, sites, all_times, times)
        posterior = condition_on_rows(np.tile(sites["mean"], len(all_times)), covariance, z, data.y, sites["noise"])
        moments.append([posterior.mean[new_intercepts], np.sqrt(np.diag(posterior.covariance)[new_intercepts])])
    new_rows = pd.DataFrame({"task": new_times, "x": 0.0})
    draws = fit.sample_predictions(new_rows, of="mean", new_tasks=True).to_numpy()
    mean, sd = np.moveaxis(np.reshape(moments, (2, 1000, 2, 4)), 2, 0)
    assert_gaussian((draws - mean) / sd, np.zeros(4), np.eye(4))
    assert (np.diff(sd.mean((0, 1))[1:]) > 0).all()
    new_data = read_data(new_rows.head(1).assign(task="new", y=1))
    with pytest.raises(tz.DataError, match="same time as a fitted task"):
        P.Evolving({"new": 4}).link(new_data, fit._result.problem.tasks.links)


CHAIN_EDGES = [(task, task + 1) for task in range(7)]
RING_EDGES = [(task, (task + 1) % 60) for task in range(60)]


@cache
def simulate_chain_data(likelihood):
    model = tz.Model(P.Graph(CHAIN_EDGES, 8.0, level_scale=0.5), likelihood)
    return tz.simulate(model, tasks=8, rows=6, given={"noise": 0.7} if likelihood.is_conjugate else None).data


@pytest.mark.parametrize("likelihood", [L.Gaussian(), L.Bernoulli()], ids=["gaussian", "bernoulli"])
@pytest.mark.parametrize("prior", [P.Evolving(), P.Graph(CHAIN_EDGES)], ids=["evolving", "graph"])
@pytest.mark.slow
def test_task_scores_match_refits(prior, likelihood):
    model = tz.Model(prior, likelihood, standardize=False)
    data = simulate_chain_data(likelihood)
    scores = tz.fit(model, data).loo("task", draws=4000).elpd_i
    for task in (0, 4):
        held_out = data.take(data.task_index == task)
        refit = tz.fit(model, data.take(data.task_index != task), tz.NUTS(draws=2000))
        eta = refit.posterior["coef"].sel(task=task).to_numpy() @ held_out.x.T
        if likelihood.is_conjugate:
            densities = stats.norm.pdf(held_out.y, eta, refit.posterior["noise"].to_numpy()[..., None])
        else:
            densities = stats.bernoulli.pmf(held_out.y, expit(eta))
        assert_score(scores[task], densities.prod(-1))


@pytest.mark.slow
def test_graph_strength_is_recovered_for_each_coefficient():
    true_sd = [0.5, 0.1]
    data, truth, _ = tz.simulate(tz.Model(P.Graph(RING_EDGES)), tasks=60, rows=10, given={"sd": true_sd, "noise": 0.5})
    fit = tz.fit(tz.Model(P.Graph(RING_EDGES), standardize=False), data)
    sd_summary = fit.summary("link_sd", prob=0.99)
    assert (sd_summary["lower"] < true_sd).all()
    assert (sd_summary["upper"] > true_sd).all()
    assert sd_summary["upper"].iloc[1] < sd_summary["lower"].iloc[0]
    ranks = (fit.posterior["coef"] < truth["coef"]).mean(["chain", "draw"])
    assert stats.kstest(np.ravel(ranks), "uniform").pvalue > 1e-4


@pytest.mark.slow
def test_laplace_approximation_over_a_field_matches_quadrature():
    """Two adjacent intercepts with 200 trials each, for which the approximation error is of order 1 / 200."""
    data = tz.TaskData.from_arrays(None, [60, 110], [0, 1], columns={"n": [200, 200]})
    model = tz.Model(P.Graph([(0, 1)], 4.0), L.Binomial("n"))
    grid = np.stack(np.meshgrid(*[np.linspace(-2, 2, 401)] * 2), -1)
    precision = 4 * np.array([[1, -1], [-1, 1]]) + np.eye(2) / (2 * 2.5**2)
    log_joint = stats.multivariate_normal.logpdf(grid, cov=np.linalg.inv(precision))
    log_joint += stats.binom.logpmf([60, 110], 200, expit(grid)).sum(-1)
    estimate = tz.fit(model, data, tz.EmpiricalBayes(draws=30)).estimate
    assert estimate["log_likelihood"] == pytest.approx(logsumexp(log_joint) + 2 * np.log(0.01), abs=0.005)
    np.testing.assert_allclose(estimate["coef"][:, 0], grid.reshape(-1, 2)[log_joint.argmax()], atol=0.006)
