"""NUTS trajectories, their uniform variates, their adaptation, and the restart of stuck chains."""

from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import fit_without_warnings
from scipy import stats
from scipy.signal import lfilter

import taskzoo as tz
from taskzoo.inference.hamiltonian.trajectory import count_trajectory_uniforms, sample_trajectory
from taskzoo.inference.mcmc import recovery
from taskzoo.inference.mcmc.adaptation import Preconditioner, update_inflation
from taskzoo.inference.runtime.uniforms import Repeated, count_uniforms, split_uniforms

POINT_COUNT = 20_000
MAX_DEPTH = 5
MODEL = tz.Model(tz.priors.SharedMean())
Pair = namedtuple("Pair", ["first", "second"])


def compute_funnel_energy(x):
    """Return the potential energy of x[0] ~ N(0, 1) and x[1] ~ N(0, exp(x[0])^2)."""
    return x[0] ** 2 / 2 + x[0] + (x[1] * jnp.exp(-x[0])) ** 2 / 2


@jax.jit
def move_points(points, momenta, uniforms, max_halvings):
    def move_point(inputs):
        point, momentum, uniform = inputs
        return sample_trajectory(
            lambda x: compute_funnel_energy(point + x), momentum, 0.7, uniform, MAX_DEPTH, MAX_DEPTH, max_halvings
        )

    trajectories = jax.lax.map(move_point, (points, momenta, uniforms))
    return points + trajectories.position, trajectories.stats.diverging


@pytest.mark.parametrize(("max_halvings", "expects_divergences"), [(0, True), (10, False)])
def test_trajectories_leave_a_funnel_invariant(float64, max_halvings, expects_divergences):
    rng = np.random.default_rng(0)
    normal = rng.standard_normal((POINT_COUNT, 2))
    points = np.column_stack([normal[:, 0], normal[:, 1] * np.exp(normal[:, 0])])
    for _ in range(10):
        momenta = rng.standard_normal((POINT_COUNT, 2))
        uniforms = rng.random((POINT_COUNT, count_trajectory_uniforms(MAX_DEPTH)))
        points, diverging = jax.device_get(move_points(points, momenta, uniforms, max_halvings))
    for before, after in zip(normal.T, [points[:, 0], points[:, 1] * np.exp(-points[:, 0])], strict=True):
        assert stats.kstest(after, "norm").pvalue > 1e-4
        assert abs(np.corrcoef(before, after)[0, 1]) < 0.6
    assert diverging.any() == expects_divergences


def test_split_uniforms_uses_each_variate_once_in_field_order():
    layout = Pair(Pair((), None), Repeated(2, Pair((), (1, 2))))
    uniforms = split_uniforms(np.arange(count_uniforms(layout)), layout)
    assert uniforms.first == (0, None)
    assert uniforms.second.first.tolist() == [1, 4]
    assert uniforms.second.second.tolist() == [[[2, 3]], [[5, 6]]]


@pytest.mark.parametrize("length", [3, 5])
def test_split_uniforms_rejects_a_vector_of_the_wrong_length(length):
    with pytest.raises(ValueError, match=f"has 4 variates, but the vector has {length}"):
        split_uniforms(np.zeros(length), Pair((), (3,)))


def test_acceptance_rate_matches_target_accept():
    fit = fit_without_warnings(MODEL, tz.datasets.load("sleepstudy"), tz.NUTS(target_accept=0.8))
    assert fit.sample_stats["acceptance_rate"].mean() == pytest.approx(0.8, abs=0.06)


def test_only_autocorrelated_latents_get_longer_steps():
    """The standard deviation of an AR(1) process with coefficient r is 1 / sqrt(1 - r) times what its jumps imply."""
    noise = np.random.default_rng(1).standard_normal((3, 20_000))
    draws = np.transpose([lfilter([1], [1, -r], row) for r, row in zip([-0.5, 0.75, 0.99], noise, strict=True)])
    preconditioner = Preconditioner(np.eye(4), np.ones(0)).scale_rows(update_inflation(np.ones(3), draws))
    np.testing.assert_allclose(preconditioner.dense, np.diag([1, 2, 3, 1]), rtol=0.05)


def test_fit_fails_if_all_other_chains_are_copies_of_the_best(monkeypatch):
    monkeypatch.setattr(recovery, "find_best_chain", lambda _: 0)
    monkeypatch.setattr(recovery, "find_stuck_chains", lambda _: (1, 2, 3))
    with pytest.warns(tz.ConvergenceWarning, match="Independent starts that reached its mode: 1"):
        fit = tz.fit(MODEL, tz.datasets.load("sleepstudy"))
    assert [finding.name for finding in fit.diagnose().findings if finding.kind == "failure"] == ["local modes"]
    # The copies have the step size of the best chain, but their own random numbers.
    assert len(np.unique(fit.sample_stats["step_size"])) == 1
    assert len(np.unique(fit.sample_stats["lp"][:, -1])) == 4
