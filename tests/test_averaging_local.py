import numpy as np
import pandas as pd
import pytest
from averaging_oracles import compute_pairwise_penalty, find_minimizer, sample_similarity
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from taskzoo import DataError
from taskzoo.models.averaging import local_linear


def simulate_data(seed, row_count=40):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(row_count, 2)) * [1, 3]
    return rng, x, np.c_[np.sin(3 * x[:, 0]) * x[:, 1], x.prod(1)] + 0.2 * rng.normal(size=(row_count, 2))


@pytest.mark.parametrize("on_grid", [True, False])
def test_local_linear_minimizes_its_objective(on_grid):
    rng, x, y = simulate_data(0)
    axes = [[0.2, 0.9], [0.0, 1.0, 3.5]]
    at = np.array([(u, v) for u in axes[0] for v in axes[1]])
    grid_indices = np.array([(i, j) for i in range(2) for j in range(3)])
    matrix = 1.0 * (cdist(grid_indices, grid_indices, "cityblock") == 1) if on_grid else sample_similarity(rng, 6)
    scale = x.std(0) if on_grid else np.ones(2)
    nearest = np.argsort(cdist(at / scale, x / scale))[:, :7]
    global_slopes = np.linalg.lstsq(np.c_[np.ones(len(x)), x], y)[0][1:]

    def compute_objective(coef):
        slopes = coef[:, 1:]
        intercept = coef[:, :1]
        squared_error = ((y[nearest] - intercept - x[nearest] @ slopes) ** 2).sum()
        slope_penalty = (((slopes - global_slopes) * scale[:, None]) ** 2).sum()
        return (
            squared_error
            + 0.3 * slope_penalty
            + 2.0 / 2 * compute_pairwise_penalty(matrix, intercept + at[:, None] @ slopes)
        )

    coef = find_minimizer(compute_objective, 6, 3, 2)
    values = (coef[:, :1] + at[:, None] @ coef[:, 1:])[:, 0]
    query_arguments = {"grid": axes} if on_grid else {"at": at, "similarity": matrix, "standardize": False}
    fit = local_linear(x, y, neighbours=7, tikhonov=0.3, strength=2.0, **query_arguments)
    assert_allclose(fit.values, values, atol=1e-6)
    assert_allclose(fit.slopes, coef[:, 1:], atol=1e-6)
    assert_allclose(fit.predict(at), values, atol=1e-6)
    edge_weights = matrix * (1 - np.eye(6))
    assert fit.roughness == pytest.approx((edge_weights * cdist(values, values)).sum() / edge_weights.sum(), abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_no_penalty_gives_least_squares_on_each_neighborhood(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=30)
    y = rng.normal(size=30)
    at = rng.normal(size=5)
    lines = [np.polyfit(x[nearest], y[nearest], 1) for nearest in np.argsort(np.abs(at[:, None] - x))[:, :6]]
    fit = local_linear(x, y, at, neighbours=6, tikhonov=0, strength=0)
    assert_allclose(fit.values, list(map(np.polyval, lines, at, strict=True)))
    on_grid = local_linear(x, y, grid=sorted(at), neighbours=6, tikhonov=0, strength=0)
    assert_allclose(on_grid.values[at], fit.values)
    assert_allclose(fit.predict(at + 1e-4), list(map(np.polyval, lines, at + 1e-4, strict=True)))


def test_plane_is_recovered_from_rank_deficient_neighborhoods():
    x = np.repeat([(u, v) for u in range(3) for v in range(3)], 3, axis=0)
    for neighbor_count in (1, 3, 6):
        fit = local_linear(x, x @ [2, -1] + 5, grid=4, neighbours=neighbor_count, tikhonov=0, strength=0)
        assert_allclose(fit.predict([[0.3, 1.1], [4, -1]]), [4.5, 14])


@pytest.mark.parametrize("seed", range(2))
def test_fit_is_invariant_to_row_order_and_units(seed):
    rng, x, y = simulate_data(seed)
    x = x.round(1)
    at = rng.uniform(size=(9, 2))
    order = rng.permutation(len(x))
    query_order = rng.permutation(9)
    frame = pd.DataFrame(x * [1, 1024], columns=["u", "v"]).iloc[order]
    queries = pd.DataFrame(at * [1, 1024], columns=["u", "v"]).iloc[query_order, ::-1]
    assert_allclose(local_linear(frame, y[order], queries).values.sort_index(), local_linear(x, y, at).values)


def test_default_settings_have_near_minimal_error_at_low_and_high_noise():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 600)
    for noise in (0.01, 1.0):
        y = np.sin(2 * x) + noise * rng.normal(size=600)

        def compute_error(y=y, **settings):
            values = local_linear(x, y, grid=200, **settings).values
            return np.square(values - np.sin(2 * values.index.to_numpy())).mean()

        assert compute_error() < 2 * min(
            compute_error(neighbours=count, tikhonov=0, strength=0) for count in (8, 16, 32, 64, 128)
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "either as at= or as grid="),
        ({"grid": 1}, "at least 2"),
        ({"grid": 3, "X": np.c_[np.arange(40), np.ones(40)]}, "'x1' is constant"),
        ({"grid": 10_000}, "100,000,000 points"),
        ({"grid": [3, [1, 0]]}, "axis for 'x1' must be two or more increasing"),
        ({"grid": [3, 3, 3]}, "3 axes"),
        ({"grid": {"x0": 3, "z": 3}}, "axes 'x0', 'z', but the inputs are 'x0', 'x1'"),
        ({"grid": 3, "y": [1, 2]}, "'y' has 2 rows where 40"),
        ({"grid": 3, "neighbours": 2.5}, "neighbours must be .* at least 1, not 2.5"),
        ({"grid": 3, "similarity": np.ones((4, 4))}, "there are 9 query points"),
        ({"at": [[0, 0], [1, 1]], "similarity": [(0, 1, -99)], "strength": 1}, "between query points 0 and 1"),
    ],
)
def test_invalid_input_raises_data_error(settings, message):
    _, x, y = simulate_data(0)
    with pytest.raises(DataError, match=message):
        local_linear(**{"X": x, "y": y, **settings})
