"""Pareto smoothing against ArviZ's, and quantiles against NumPy's."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.special import log_softmax

from taskzoo.inference.diagnostics.psis import estimate_pareto_k, smooth_weights
from taskzoo.inference.scoring.loo import compute_psis_loo
from taskzoo.models.likelihoods.base import compute_order_statistics


@pytest.mark.parametrize("draws", [30, 225, 4000])
def test_smoothed_weights_and_pareto_k_match_arviz(draws):
    log_ratios = np.random.default_rng(0).standard_normal((40, draws)) * np.geomspace(0.01, 2, 40)[:, None]
    log_ratios[::3, 0] = -900
    log_weights, pareto_k = smooth_weights(log_ratios)
    expected_log_weights, expected_k = array_stats.psislw(-log_ratios)
    np.testing.assert_allclose(log_weights, expected_log_weights, atol=1e-5)
    np.testing.assert_allclose(pareto_k, expected_k, atol=1e-3)


def test_pareto_k_is_large_when_tail_products_overflow():
    noise = np.random.default_rng(0).standard_normal((300, 1000))
    # Tied largest weights pass the check for a single dominant weight.
    log_ratios = np.minimum(noise, 2.3) * np.geomspace(20, 1000, 300)[:, None]
    log_weights, pareto_k = smooth_weights(log_ratios)
    assert pareto_k.min() > 0.7
    np.testing.assert_allclose(np.exp(log_weights).sum(1), 1)


def test_pareto_k_of_constant_degenerate_and_non_finite_weights():
    ramp = np.arange(400.0)
    assert estimate_pareto_k(0 * ramp) < 0.5
    assert estimate_pareto_k(-1000 * ramp) == estimate_pareto_k(np.r_[np.nan, ramp]) == np.inf
    np.testing.assert_allclose(smooth_weights(-1000 * ramp[None])[0][0], log_softmax(-1000 * ramp), atol=1e-6)
    with pytest.raises(ValueError, match="at least 25 draws"):
        estimate_pareto_k(ramp[:24])


def test_loo_ignores_unreliable_importance_ratios_even_if_its_subset_passes():
    rng = np.random.default_rng(0)
    draw_indices = np.arange(0, 1000, 2)
    log_ratio = rng.normal(0, np.tile([0.1, 9.0], 500))
    block = rng.normal(0, 0.1, (500, 3))
    assert estimate_pareto_k(log_ratio[draw_indices]) < 0.7
    scores, messages = compute_psis_loo(iter([block]), log_ratio, draw_indices, "row", np.arange(3), slice(None))
    assert not scores.approx_posterior
    assert "too far from the exact one" in messages[0]


def test_order_statistics_match_numpy_quantiles():
    values = np.random.default_rng(0).normal(size=(5, 37))
    levels = np.array([0.001, 0.05, 0.5, 0.999])
    expected = np.quantile(values, levels, axis=1, method="hazen")
    np.testing.assert_allclose(compute_order_statistics(values, levels * 37 - 0.5), expected)
