"""Every prior with every method and likelihood: each fit learns, predicts, scores, adapts and round-trips.

Each prior is fitted by all three methods, and with a conjugate and a non-conjugate likelihood, which take different
paths through inference. The non-conjugate likelihoods differ in their kernel alone, so for the other two each prior's
log densities are evaluated without a fit.
"""

from functools import cache

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import fit_without_warnings
from scipy import stats
from scipy.special import logsumexp

import taskzoo as tz
from taskzoo import likelihoods, priors
from taskzoo.inference.api import build_problem, prepare_data
from taskzoo.inference.density import joint, marginal
from taskzoo.inference.runtime.compilation import jit_to_numpy

METHODS = {"NUTS": None, "SVI": tz.SVI(starts=1, draws=200), "EB": tz.EmpiricalBayes(starts=2, draws=200)}
LINEAR = tz.HiddenLayer(1, "linear")
TANH = tz.HiddenLayer(1)
GAUSSIAN = likelihoods.Gaussian()
NON_CONJUGATE = [likelihoods.Bernoulli(), likelihoods.Poisson("hours"), likelihoods.Binomial("trials")]
LIKELIHOODS = [GAUSSIAN, *NON_CONJUGATE]
PRIORS = [
    priors.Independent(),
    priors.Pooled(),
    priors.SharedMean(),
    priors.TaskFeatures(),
    priors.Clusters(2, on="x0", shift=True),
    priors.Gated(2, covariance="diagonal"),
    priors.DirichletProcess(truncation=6),
    priors.DirichletProcess(rank=1, truncation=4),
    priors.Subspace(1),
    priors.SparseSources(1),
    priors.SparseLoadings(2),
    priors.Evolving(),
    priors.Evolving(rank=1, stationary=True, scatter=False),
    priors.Graph([(task, task + 1) for task in range(8)]),
]


def list_fit_cases():
    """SVI and empirical Bayes get the same likelihood, so that they share all compiled programs but one."""
    for index, prior in enumerate(PRIORS):
        pair = [GAUSSIAN, NON_CONJUGATE[index % 3]]
        nuts_likelihood, marginal_likelihood = pair if index % 2 else pair[::-1]
        yield prior, nuts_likelihood, None, "NUTS"
        yield prior, marginal_likelihood, None, "EB"
        yield prior, marginal_likelihood, None, "SVI"
    per_task = likelihoods.Gaussian("per_task")
    yield priors.Independent(), likelihoods.Bernoulli(), LINEAR, "SVI"
    yield priors.Pooled(), likelihoods.Binomial("trials"), TANH, "EB"
    yield priors.Clusters(2, on="x0"), per_task, None, "EB"
    yield priors.Clusters(1), GAUSSIAN, TANH, "NUTS"
    yield priors.DirichletProcess(scatter=True), likelihoods.Poisson(), LINEAR, "NUTS"
    yield priors.Subspace(1), per_task, TANH, "NUTS"
    yield priors.Evolving(), per_task, LINEAR, "NUTS"


def list_density_cases():
    for index, prior in enumerate(PRIORS):
        yield prior, NON_CONJUGATE[(index + 1) % 3]
        yield prior, NON_CONJUGATE[(index + 2) % 3]


def format_case_id(value):
    return value if isinstance(value, str) else type(value).__name__


@cache
def simulate_nine_tasks(likelihood):
    """Return the data of eight tasks, the frame of all nine, its mask of those eight, and each row's true mean."""
    given = {"mean": [0.3, 1.0, -0.5], "sd": [0.2, 0.1, 0.1], "shared": [0.4]}
    if likelihood.is_conjugate:
        given |= {"noise": 0.7}
    model = tz.Model(priors.SharedMean(), likelihood)
    data, truth, _ = tz.simulate(model, tasks=9, rows=60, inputs=2, shared=1, task_features=1, given=given)
    frame = data.to_frame()
    is_fitted = data.task_index < 8
    roles = {"inputs": ["x0", "x1"], "shared": "shared0", "task_features": "feature0"}
    fitted_data = tz.TaskData.from_frame(frame[is_fitted], task="task", target="y", **roles)
    return fitted_data, frame, is_fitted, truth["mean"].to_numpy()


def test_every_prior_is_listed():
    public = {value for value in vars(priors).values() if isinstance(value, type) and issubclass(value, priors.Prior)}
    assert {type(prior) for prior in PRIORS} == public - {priors.Prior}


@jit_to_numpy
def evaluate_log_densities(problem):
    """Return both log densities at positive latents, whose predictor is correlated with the true one."""
    state = joint.LatentState(*(jnp.full(shape, 0.3) for shape in joint.get_state_shapes(problem)))
    return (
        joint.compute_joint_log_density(problem, state, jnp.zeros(problem.n_tasks, int)),
        marginal.compute_marginal_log_density(problem, jnp.full(problem.structure.marginal_latent_count, 0.3)),
    )


@pytest.mark.parametrize(("prior", "likelihood"), list(list_density_cases()), ids=format_case_id)
@pytest.mark.slow
def test_log_densities_are_finite_and_fall_when_the_targets_are_shuffled(prior, likelihood):
    data = simulate_nine_tasks(likelihood)[0]
    shuffled = data.with_target(np.random.default_rng(0).permutation(data.y))
    log_densities = []
    for rows in (data, shuffled):
        model, standardized, _ = prepare_data(tz.Model(prior, likelihood), rows)
        log_densities.append(evaluate_log_densities(build_problem(model, standardized, tz.NUTS())))
    assert np.isfinite(log_densities).all()
    np.testing.assert_array_less(log_densities[1], log_densities[0])


def compute_waic(fit):
    """Return WAIC's elpd from SciPy's densities at the fit's draws, and the unreliable part of its penalty.

    WAIC approximates LOO for a row whose log density has a variance below 0.4 (Vehtari, Gelman and Gabry, 2017).
    """
    means = fit.sample_predictions(of="mean").to_numpy().reshape(-1, fit.data.n_rows)
    y = fit.data.y
    match fit.likelihood:
        case likelihoods.Gaussian(noise="shared"):
            log_densities = stats.norm.logpdf(y, means, fit.posterior["noise"].to_numpy().reshape(-1, 1))
        case likelihoods.Gaussian():
            noise = fit.posterior["task_noise"].to_numpy().reshape(len(means), -1)
            log_densities = stats.norm.logpdf(y, means, noise[:, fit.data.task_index])
        case likelihoods.Poisson():
            log_densities = stats.poisson.logpmf(y, means)
        case _:
            trials = fit.data.column("trials") if fit.likelihood.columns else 1
            log_densities = stats.binom.logpmf(y, trials, means / trials)
    variances = log_densities.var(0)
    return (logsumexp(log_densities, 0, 1 / len(means)) - variances).sum(), variances[variances > 0.4].sum()


def assert_predictions_match(predictions, true_means):
    """The error is measured against the truth's variation, so a wrong scale or offset fails."""
    assert np.sqrt(np.mean((predictions["mean"] - true_means) ** 2)) < 0.6 * true_means.std()
    assert (predictions["lower"] <= predictions["upper"]).all()


@pytest.mark.parametrize(("prior", "likelihood", "hidden", "method"), list(list_fit_cases()), ids=format_case_id)
@pytest.mark.filterwarnings("ignore:The scores of", "ignore:The approximate", "ignore::taskzoo.ConvergenceWarning")
@pytest.mark.slow
def test_fit_predicts_scores_adapts_and_round_trips(prior, likelihood, hidden, method, tmp_path):
    data, frame, is_fitted, true_means = simulate_nine_tasks(likelihood)
    new_rows = frame[~is_fitted]
    fit = fit_without_warnings(tz.Model(prior, likelihood, hidden), data, METHODS[method])

    assert_predictions_match(fit.predict(), true_means[is_fitted])
    adapted_predictions = fit.adapt(new_rows).predict(of="mean")
    assert_predictions_match(adapted_predictions, true_means[~is_fitted])
    population_predictions = fit.predict(new_rows, of="mean", new_tasks=True)
    assert population_predictions["sd"].mean() > 0.9 * adapted_predictions["sd"].mean()
    assert np.isfinite(fit.summary()["mean"]).all()
    frequencies = (fit.posterior["assignment"] == 0).mean(["chain", "draw"]) if fit.has_clusters else 1
    np.testing.assert_allclose(fit.membership()[0], frequencies)

    row_elpd = fit.loo("row", draws=100).elpd
    task_elpd = fit.loo("task", draws=100).elpd
    waic, unreliable_penalty = compute_waic(fit)
    assert row_elpd == pytest.approx(waic, abs=5 + unreliable_penalty)
    # A task is harder to predict than its rows, by at most the Occam factors of `Independent`.
    assert row_elpd - 80 < task_elpd < row_elpd + 10

    fit.save(tmp_path / "fit.nc")
    loaded = tz.load(tmp_path / "fit.nc")
    assert loaded.posterior.identical(fit.posterior)
    assert loaded.adapt(new_rows).predict(of="mean").equals(adapted_predictions)
    assert loaded.loo("task", draws=100).elpd == task_elpd
    assert repr(loaded.model) == repr(fit.model)
