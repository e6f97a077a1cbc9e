"""Simulation-based calibration (Talts et al., 2018), for the tests and for benchmarks/calibration_study.py.

If data are drawn from the prior, the rank of any true quantity among independent posterior draws is uniform.
"""

import warnings
from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np
from scipy import stats

import taskzoo as tz
from taskzoo.inference.density import unconstrained
from taskzoo.inference.gaussian.messages import TaskMessage
from taskzoo.inference.runtime import compilation

P = tz.priors
L = tz.likelihoods
#: Ranks are taken among this many evenly spaced draws.
DRAW_COUNT = 99
DATA_SHAPE = {"tasks": 4, "rows": 4, "inputs": 1, "shared": 1, "task_features": 1}
PRIORS = [
    P.Independent(),
    P.Pooled(),
    P.SharedMean(),
    P.TaskFeatures(),
    P.Clusters(2),
    P.Gated(2),
    P.DirichletProcess(truncation=60),
    P.Subspace(2),
    P.SparseSources(1),
    P.SparseLoadings(1),
    P.Evolving(),
    P.Graph([(0, 1), (1, 2), (0, 2), (2, 3)]),
]
MODELS = {
    f"{type(prior).__name__}, {type(likelihood).__name__}": tz.Model(prior, likelihood, standardize=False)
    for prior in PRIORS
    for likelihood in (L.Gaussian(), L.Bernoulli())
} | {
    "SharedMean, Binomial": tz.Model(P.SharedMean(), L.Binomial("trials"), standardize=False),
    "SharedMean, Poisson": tz.Model(P.SharedMean(), L.Poisson("hours"), standardize=False),
    "SharedMean, noise by task": tz.Model(P.SharedMean(), L.Gaussian("per_task"), standardize=False),
    "SharedMean, tanh layer": tz.Model(P.SharedMean(), L.Gaussian(), tz.HiddenLayer(1), standardize=False),
    "SMTL-2, milder": tz.zoo.smtl2(concentration=P.Gamma(1, 1), base=P.NormalGamma(1, 1, 0.25), truncation=60),
}
#: Sites whose first entry is invariant to cluster labels and to the signs of latent factors and hidden units.
_INVARIANT_SITES = (
    "mean",
    "sd",
    "shock",
    "trend",
    "shared",
    "noise",
    "noise_spread",
    "concentration",
    "base_precision",
)


def _compute_test_quantities(model, y, *, mean, coef, cluster, sites):
    """Return the quantities to rank, by name. Every array but `y` has draws on its first axis."""
    likelihood = model.likelihood
    if isinstance(likelihood, L.Gaussian):
        if likelihood.noise == "shared":
            noise = sites["noise"][:, None]
        else:
            noise = np.repeat(sites["task_noise"], DATA_SHAPE["rows"], 1)
        log_likelihood = stats.norm.logpdf(y, mean, noise)
    elif isinstance(likelihood, L.Poisson):
        log_likelihood = stats.poisson.logpmf(y, mean)
    else:
        trials = 1 if isinstance(likelihood, L.Bernoulli) else 10
        log_likelihood = stats.binom.logpmf(y, trials, mean / trials)
    quantities = {"log likelihood": log_likelihood.sum(1), "a row's mean": mean[:, 0]}
    if model.hidden is None:
        quantities |= {"an intercept": coef[:, 0, 0], "a slope": coef[:, 1, 1]}
        quantities["spread of coefficients"] = coef.var(1).sum(1).round(10)
    if cluster is not None:
        quantities["co-clustering"] = cluster[:, 0] == cluster[:, 1]
        quantities["number of clusters"] = (np.diff(np.sort(cluster)) > 0).sum(1)
    return quantities | {name: sites[name].reshape(len(mean), -1)[:, 0] for name in _INVARIANT_SITES if name in sites}


def run_replicate(model, seed, method=None):
    """Simulate data from `model` with `seed`, and fit them with `method`.

    Return the rank of each quantity, with ties broken at random, and the fit's diagnosis.
    """
    data, truth, true_sites = tz.simulate(model, **DATA_SHAPE, seed=seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tz.ConvergenceWarning)
        fit = tz.fit(model, data, method, seed=seed + 2**32)
    posterior = fit.posterior
    population = fit._result.population
    draw_indices = np.linspace(0, len(population.noise) - 1, DRAW_COUNT).astype(int)

    def thin_draws(values):
        return values.to_numpy().reshape(-1, *values.shape[2:])[draw_indices]

    is_mixture = "assignment" in posterior
    sampled_sites = population.latents | {"task_noise": population.noise}
    sampled = _compute_test_quantities(
        model,
        data.y,
        mean=thin_draws(fit.sample_predictions(of="mean")),
        coef=thin_draws(posterior["coef"]),
        cluster=thin_draws(posterior["assignment"]) if is_mixture else None,
        sites={name: values[draw_indices] for name, values in sampled_sites.items()},
    )
    if "noise_offset" in true_sites:
        true_sites["task_noise"] = true_sites["noise"] * np.exp(true_sites["noise_spread"] * true_sites["noise_offset"])
    true = _compute_test_quantities(
        model,
        data.y,
        mean=truth["mean"].to_numpy()[None],
        coef=truth["coef"].to_numpy()[None],
        cluster=truth["cluster"].to_numpy()[None] if is_mixture else None,
        sites={name: value[None] for name, value in true_sites.items()},
    )
    rng = np.random.default_rng(seed)
    ranks = {
        name: (values < true[name]).sum() + rng.integers((values == true[name]).sum() + 1)
        for name, values in sampled.items()
    }
    return ranks, fit.diagnose()


@cache
def _tabulate_tail_probabilities(replicate_count):
    """Return, at index [n, r], the smaller binomial tail of n of `replicate_count` uniform ranks being at most r."""
    distribution = stats.binom(replicate_count, np.arange(1, DRAW_COUNT + 1) / (DRAW_COUNT + 1))
    counts = np.arange(replicate_count + 1)[:, None]
    return np.minimum(distribution.cdf(counts), distribution.sf(counts - 1))


def _compute_ecdf_statistic(histogram):
    """Return the smallest pointwise tail probability of the ranks' ECDF (Säilynoja, Bürkner and Vehtari, 2022)."""
    tail_probabilities = _tabulate_tail_probabilities(histogram.sum(-1).max())
    cumulative_counts = histogram.cumsum(-1)[..., :-1]
    return tail_probabilities[cumulative_counts, np.arange(DRAW_COUNT)].min(-1)


@cache
def _simulate_null_statistics(replicate_count):
    probabilities = np.full(DRAW_COUNT + 1, 1 / (DRAW_COUNT + 1))
    return _compute_ecdf_statistic(np.random.default_rng(0).multinomial(replicate_count, probabilities, 200_000))


def compute_p_value(ranks):
    """Return the Monte Carlo p-value of the hypothesis that `ranks` are uniform. It is never below 5e-6."""
    null_statistics = _simulate_null_statistics(len(ranks))
    statistic = _compute_ecdf_statistic(np.bincount(ranks, minlength=DRAW_COUNT + 1))
    return (1 + (null_statistics <= statistic).sum()) / (1 + len(null_statistics))


@contextmanager
def inject_bug(bug):
    """Inject `bug`, "dropped Jacobian" or "narrow scatter", into the programs compiled in this context."""
    to_scale = unconstrained._to_scale
    transform_noise = TaskMessage.transform_noise

    def drop_jacobian(value, *arguments):
        scale, log_jacobian = to_scale(value, *arguments)
        return scale, 0 * log_jacobian

    def shrink_random_effects(message, mean, noise):
        return transform_noise(message, mean, 0.7 * noise)

    patches = {
        "dropped Jacobian": mock.patch.object(unconstrained, "_to_scale", drop_jacobian),
        "narrow scatter": mock.patch.object(TaskMessage, "transform_noise", shrink_random_effects),
    }
    with patches[bug], mock.patch.dict(compilation._programs, clear=True):
        yield
