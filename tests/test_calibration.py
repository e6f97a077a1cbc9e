"""A subset of benchmarks/calibration_study.py, with short chains."""

import calibration
import numpy as np
import pandas as pd
import pytest

import taskzoo as tz

SHORT_NUTS = tz.NUTS(chains=1, draws=400, warmup=150, max_depth=6, max_thin=1)
#: The probability that a correct sampler fails one of these tests.
SIGNIFICANCE_LEVEL = 0.005


def find_rejected_quantities(model_name, replicate_count):
    """Return the quantities whose ranks are not uniform, under a Bonferroni correction."""
    model = calibration.MODELS[model_name]
    replicates = (calibration.run_replicate(model, seed, SHORT_NUTS) for seed in range(replicate_count))
    table = pd.DataFrame(ranks for ranks, _ in replicates)
    threshold = SIGNIFICANCE_LEVEL / len(table.columns)
    return [quantity for quantity, ranks in table.items() if calibration.compute_p_value(ranks) < threshold]


@pytest.mark.parametrize("name", ["SharedMean, Gaussian", "Clusters, Bernoulli"])
@pytest.mark.slow
def test_ranks_are_uniform(name):
    assert find_rejected_quantities(name, 60) == []


@pytest.mark.slow
def test_dropped_jacobian_is_detected():
    with calibration.inject_bug("dropped Jacobian"):
        assert "sd" in find_rejected_quantities("SharedMean, Gaussian", 30)


def test_uniformity_test_has_its_nominal_false_positive_rate():
    rank_sets = np.random.default_rng(1).integers(calibration.DRAW_COUNT + 1, size=(1000, 60))
    assert np.mean([calibration.compute_p_value(ranks) < 0.1 for ranks in rank_sets]) == pytest.approx(0.1, abs=0.04)
