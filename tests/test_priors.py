"""Hyperpriors, label priors and the validation of model parameters."""

import dataclasses
import itertools

import enumeration
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import gammaln, logsumexp

import taskzoo as tz
from taskzoo.datasets.messages import get_segments
from taskzoo.inference.density.unconstrained import constrain_latents
from taskzoo.inference.runtime.compilation import jit_to_numpy
from taskzoo.inference.runtime.random import GAMMA_PROPOSAL_COUNT, sample_log_gamma
from taskzoo.models.weights import Dirichlet, Gamma, Gate, StickBreaking

pytestmark = pytest.mark.usefixtures("float64")

P = tz.priors
L = tz.likelihoods


def test_correlations_follow_lkj():
    """Under LKJ(2) in four dimensions, every correlation is Beta(3, 3) on (-1, 1)."""

    def sample_factor(key):
        return numpyro.handlers.seed(P.SharedMean().sample_correlation, key)(4)

    factors = jit_to_numpy(lambda key: jax.vmap(sample_factor)(jax.random.split(key, 4000)))(jax.random.key(0))
    matrices = factors @ factors.mT
    np.testing.assert_allclose(np.diagonal(matrices, axis1=1, axis2=2), 1)
    for row, column in zip(*np.triu_indices(4, 1), strict=True):
        assert stats.kstest(matrices[:, row, column], stats.beta(3, 3, -1, 2).cdf).pvalue > 1e-4


@pytest.mark.parametrize(
    ("distribution", "expected_mean"),
    [(dist.HalfNormal(0.3), 0.3 * np.sqrt(2 / np.pi)), (dist.Gamma(2.0, 0.1), 20.0), (dist.Beta(2.0, 3.0), 0.4)],
    ids=["HalfNormal", "Gamma", "Beta"],
)
def test_unconstrained_density_integrates_to_one_and_preserves_the_mean(distribution, expected_mean):
    def constrain_point(unconstrained):
        value, latents = constrain_latents(lambda: numpyro.sample("x", distribution), unconstrained[None], None, 0.05)
        return value, latents.log_prior

    grid = np.linspace(-25, 25, 20001)
    values, log_density = jit_to_numpy(jax.vmap(constrain_point))(grid)
    density = np.exp(log_density)
    assert np.trapezoid(density, grid) == pytest.approx(1, abs=1e-5)
    assert np.trapezoid(density * values, grid) == pytest.approx(expected_mean, rel=1e-5)


@pytest.mark.parametrize(
    "weights",
    [
        Dirichlet(3, 0.7),
        Gate(3, np.array([[0.1, 1], [0, -2], [1, 0.5]]), np.array([[0.3], [-1], [2], [0]])),
        StickBreaking(4, 1.3),
        StickBreaking(5, Gamma(0.05, 0.05)),
    ],
    ids=["Dirichlet", "gate", "fixed concentration", "random concentration"],
)
def test_labeling_probabilities_sum_to_one(weights):
    def compute_log_probs(weights, labelings):
        return jax.vmap(weights.marginalize_weights(4).log_prob)(labelings)

    labelings = np.array(list(itertools.product(range(weights.max_clusters), repeat=4)))
    assert np.exp(jit_to_numpy(compute_log_probs)(weights, labelings)).sum() == pytest.approx(1)


@jit_to_numpy
def compute_log_count_terms(weights, *, n_tasks):
    return weights.marginalize_weights(n_tasks).log_count_terms


@pytest.mark.parametrize(("n_tasks", "cluster_counts"), [(8, [1, 2, 8]), (1000, [1, 3, 40])])
@pytest.mark.parametrize(("shape", "rate"), [(0.05, 0.05), (2, 1), (400, 100)])
def test_concentration_quadrature_matches_a_riemann_sum(shape, rate, n_tasks, cluster_counts):
    step = 0.002
    log_alpha = np.arange(-900, 12, step)
    alpha = np.exp(log_alpha)
    log_mass = shape * (log_alpha + np.log(rate)) - rate * alpha - gammaln(shape) + np.log(step)
    log_weights = log_mass + gammaln(alpha + 1) - gammaln(alpha + n_tasks)
    log_count_terms = compute_log_count_terms(StickBreaking(40, Gamma(shape, rate)), n_tasks=n_tasks)
    for count in cluster_counts:
        expected = logsumexp(log_weights + (count - 1) * log_alpha)
        log_labeling_count = gammaln(41) - gammaln(41 - count)
        assert log_count_terms[count] + log_labeling_count == pytest.approx(expected, abs=1e-4)


def test_concentration_draws_have_the_conditional_mean():
    labels = np.array([0, 0, 0, 1, 1, 2])
    sizes = np.bincount(labels, minlength=4)

    def sample_concentrations(weights, key):
        keys = jax.random.split(key, 20000)
        return jax.vmap(lambda key: weights.sample_hyperparameters(key, sizes, len(labels)))(keys)["concentration"]

    draws = jit_to_numpy(sample_concentrations)(StickBreaking(4, Gamma(2, 1)), jax.random.key(0))
    # alpha times the Gamma(2, 1) density is twice the Gamma(3, 1) density.
    expected = (
        2
        * enumeration.build_restaurant_prior(gamma=(3, 1))(labels)
        / enumeration.build_restaurant_prior(gamma=(2, 1))(labels)
    )
    assert abs(draws.mean() - expected) < 4.5 * draws.std() / np.sqrt(len(draws))


@pytest.mark.parametrize("shape", [1.0, 2.5, 300.0])
def test_sample_log_gamma_follows_the_gamma_distribution(shape):
    uniform = np.random.default_rng(0).random((2 * GAMMA_PROPOSAL_COUNT, 50_000))
    draws = np.exp(jit_to_numpy(sample_log_gamma)(np.full(50_000, shape), uniform))
    assert stats.kstest(draws, stats.gamma(shape).cdf).pvalue > 1e-4


def test_zoo_models_have_the_published_settings():
    smtl1 = tz.zoo.smtl1()
    smtl2 = tz.zoo.smtl2()
    assert (smtl1.standardize, smtl2.standardize) == (False, False)
    assert smtl1.prior.concentration == smtl2.prior.concentration == Gamma(0.05, 0.05)
    assert smtl1.prior.base.scale**2 == pytest.approx(10)
    assert smtl2.prior.base == P.NormalGamma(0.01, 0.001, 0.01)
    gated = tz.zoo.bakker_heskes(3, gated=True, standardize=False, tied=True)
    assert (gated.prior.k, gated.prior.shift, gated.prior.tied, gated.standardize) == (3, False, True, False)
    assert gated.hidden == tz.HiddenLayer(2, "tanh")


def test_settings_are_immutable():
    for settings, name in [(P.Clusters(2), "k"), (tz.Model(P.Pooled()), "hidden"), (tz.NUTS(), "draws")]:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(settings, name, 3)


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: P.Clusters(0), "k must be an integer"),
        (lambda: P.Clusters(2, on=[]), "on= is empty"),
        (lambda: P.SharedMean(covariance="dense"), "'full' or 'diagonal'"),
        (lambda: P.SharedMean(sd_scale=-1), "sd_scale must be positive"),
        (lambda: P.DirichletProcess(0), "concentration must be positive"),
        (lambda: L.Gaussian(0), "noise must be positive"),
        (lambda: tz.HiddenLayer(2, "relu"), "'tanh' or 'linear'"),
        (lambda: tz.Model(P.SharedMean), r"tz.priors.SharedMean\(\)"),
        (lambda: tz.zoo.bakker_heskes(gated=True), "clusters=2"),
        (lambda: tz.NUTS(draws=0), "draws must be"),
    ],
)
def test_invalid_parameter_is_named_in_the_error(construct, message):
    with pytest.raises((ValueError, TypeError), match=message):
        construct()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (tz.Model(P.Clusters(2, on="days")), "on= names 'days'"),
        (tz.Model(P.Gated(2)), "needs task features"),
        (tz.Model(P.Pooled(), L.Bernoulli()), "third value"),
        (tz.Model(P.Pooled(), L.Poisson()), "must hold counts.*row 0"),
        (tz.Model(P.Pooled(), L.Binomial("n")), "'n'"),
        (tz.Model(P.Pooled(), L.Gaussian("per task")), "per_task"),
        (tz.Model(P.Pooled(), L.Gaussian({308: 20.0})), "task 309"),
        (tz.Model(P.Pooled(), L.Gaussian("day")), "positive standard deviations, but row 0"),
    ],
)
def test_data_incompatible_with_the_model_are_named_in_the_error(model, message):
    with pytest.raises(tz.DataError, match=message):
        tz.fit(model, tz.datasets.load("sleepstudy"))


@pytest.mark.parametrize(
    ("model", "parameter"),
    [
        (tz.Model(P.Clusters(2, on="days")), "on"),
        (tz.Model(P.Gated(2)), "task_features"),
        (tz.Model(P.Pooled(), L.Poisson()), "row"),
    ],
)
def test_data_error_carries_the_parameter_that_it_mentions(model, parameter):
    with pytest.raises(tz.DataError) as raised:
        tz.fit(model, tz.datasets.load("sleepstudy"))
    assert parameter in [segment.parameter for segment in get_segments(raised.value.args[0])]
