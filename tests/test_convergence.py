"""The screen that selects the quantities for which R-hat and ESS are computed."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.signal import lfilter

from taskzoo.inference.diagnostics.convergence import _diagnose_continuous

CHAIN_COUNT = 4
DRAW_COUNT = 1000


def sample_autoregression(rng, correlation, quantity_count):
    noise = rng.standard_normal((CHAIN_COUNT, DRAW_COUNT, quantity_count))
    return lfilter([1.0], [1.0, -correlation], noise, axis=1)


def diagnose_chains(values):
    return _diagnose_continuous("coefficients", values.reshape(CHAIN_COUNT * DRAW_COUNT, -1), CHAIN_COUNT)


@pytest.fixture(scope="module")
def converged_values():
    values = sample_autoregression(np.random.default_rng(0), 0.5, 1199)
    assert diagnose_chains(values).converged
    return values


@pytest.mark.parametrize(("shift", "scale"), [(0.45, 1.0), (0.0, 1.6)], ids=["location", "scale"])
def test_screen_finds_one_chain_that_differs_in_one_of_many_quantities(converged_values, shift, scale):
    # Antithetic draws, which NUTS often produces, have the least variable batch means.
    unmixed = sample_autoregression(np.random.default_rng(1), -0.5, 1)
    unmixed[0] = shift + scale * unmixed[0]
    expected_r_hat = array_stats.rhat(unmixed, 0, 1).item()
    assert expected_r_hat > 1.01
    stats = diagnose_chains(np.concatenate([converged_values, unmixed], axis=-1))
    assert stats.r_hat == pytest.approx(expected_r_hat)
    assert not stats.converged
