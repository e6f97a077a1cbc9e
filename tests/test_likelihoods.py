"""The log density that inference uses, against the distribution in the generative program."""

import jax
import numpy as np
import pytest

import taskzoo as tz

pytestmark = pytest.mark.usefixtures("float64")

L = tz.likelihoods
ETA = np.array([-20.0, -1.5, 0.0, 0.4, 3.0, 20.0])
#: Offsets from eta for a central difference.
STEPS = np.array([-1e-5, 0.0, 1e-5])
#: Each likelihood with a target and a row parameter for each entry of `ETA`.
CASES = {
    L.Gaussian("sd"): ([-3.0, 0.2, 0.0, 1.5, 2.0, 25.0], [4.0, 0.5, 1.0, 0.1, 2.0, 3.0]),
    L.Bernoulli(): ([1, 0, 1, 1, 0, 0], [1, 1, 1, 1, 1, 1]),
    L.Binomial("trials"): ([2, 0, 3, 7, 0, 9], [5, 4, 10, 7, 0, 12]),
    L.Poisson("hours"): ([1, 0, 3, 7, 0, 40], [1.0, 0.5, 2.0, 10.0, 0.1, 1e-7]),
}


def test_every_public_likelihood_has_a_case():
    assert {type(likelihood).__name__ for likelihood in CASES} == set(L.__all__) - {"Likelihood"}


@pytest.mark.parametrize("likelihood", CASES, ids=lambda likelihood: type(likelihood).__name__)
def test_log_kernel_plus_log_constant_equals_log_prob(likelihood):
    y, row_parameter = np.array(CASES[likelihood], float)
    log_constant = likelihood.log_constant(y, row_parameter)

    def compute_fast_log_density(eta):
        return likelihood.log_kernel(y, eta, row_parameter) + log_constant

    def compute_log_prob(eta):
        return likelihood.distribution(eta, row_parameter, 1.0).log_prob(y)

    @jax.jit
    def evaluate(eta):
        # A kernel with a custom JVP computes its value differently under differentiation, so both are compared.
        value_and_derivative = jax.jvp(compute_fast_log_density, (eta,), (np.ones_like(ETA),))
        return compute_fast_log_density(eta), value_and_derivative, compute_log_prob(eta[None] + STEPS[:, None])

    value, (differentiated_value, derivative), (below, expected, above) = jax.device_get(evaluate(ETA))
    np.testing.assert_allclose(value, expected, rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(differentiated_value, expected, rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(derivative, (above - below) / np.ptp(STEPS), rtol=1e-6, atol=1e-7)
