"""The policy that restarts and extends chains, tested without a fit."""

from dataclasses import replace

import numpy as np
import pytest

from taskzoo.inference.diagnostics.convergence import ConvergenceStats
from taskzoo.inference.mcmc.recovery import (
    Action,
    RecoveryHistory,
    RunDiagnostics,
    choose_next_action,
    find_best_chain,
    find_stuck_chains,
    report_divergences,
    report_local_modes,
)


def make_diagnostics(*, r_hat=1.0, ess=1000.0, **fields):
    convergence = (ConvergenceStats("noise", 1.0, 4000.0), ConvergenceStats("coefficients", r_hat, ess))
    return RunDiagnostics(**{"draw_count": 4000, "is_mixture": False, "convergence": convergence} | fields)


def run_policy(diagnostics, max_thin=32):
    """Return the actions before `FINISH` and the final history, if every run has the same `diagnostics`."""
    history = RecoveryHistory(max_thin)
    actions = []
    while (action := choose_next_action(diagnostics, history)) is not Action.FINISH:
        actions.append(action)
        history = history.record_action(action, diagnostics)
        assert len(actions) < 20
    return actions, history


def test_converged_chains_finish_without_findings():
    actions, history = run_policy(make_diagnostics())
    assert actions == []
    assert report_divergences(make_diagnostics(), history) == []
    assert report_local_modes(history, 4) == []


def test_convergence_is_diagnosed_only_for_draws_that_may_be_kept():
    history = RecoveryHistory(max_thin=32)
    undiagnosed = make_diagnostics(convergence=None)
    assert choose_next_action(undiagnosed, history) is Action.DIAGNOSE_CONVERGENCE
    assert choose_next_action(replace(undiagnosed, divergence_count=1), history) is Action.REDUCE_STEP_SIZE
    assert choose_next_action(replace(undiagnosed, stuck_chains=(0,)), history) is Action.RESTART_STUCK_CHAINS


def test_max_thin_of_one_disables_all_recovery():
    diagnostics = make_diagnostics(ess=150, divergence_count=5, stuck_chains=(1,), is_mixture=True)
    assert run_policy(diagnostics, max_thin=1)[0] == []


def test_stuck_chains_are_restarted_once_and_then_the_step_size_is_reduced_three_times():
    diagnostics = make_diagnostics(divergence_count=2, stuck_chains=(1,))
    actions, history = run_policy(diagnostics)
    assert actions == [Action.RESTART_STUCK_CHAINS] + [Action.REDUCE_STEP_SIZE] * 3
    [failure] = report_divergences(diagnostics, history)
    assert (failure.kind, failure.name) == ("failure", "divergences")
    [note] = report_divergences(make_diagnostics(), history)
    assert (note.kind, note.name) == ("note", "smaller steps")
    assert "had 6 divergent draws" in note.message


@pytest.mark.parametrize(("max_thin", "expected_thinning"), [(2, 2), (7, 4), (32, 32)])
def test_thinning_doubles_up_to_max_thin(max_thin, expected_thinning):
    actions, history = run_policy(make_diagnostics(ess=300), max_thin)
    assert set(actions) == {Action.EXTEND_CHAINS}
    assert history.thinning == expected_thinning


@pytest.mark.parametrize(
    ("fields", "is_extended"),
    [
        ({"ess": 13}, True),
        ({"ess": 12}, False),
        ({"ess": 4, "is_mixture": True}, True),
        ({"ess": 3, "is_mixture": True}, False),
        ({"r_hat": 1.31}, True),
        ({"r_hat": 1.33}, False),
        ({"r_hat": 1.33, "is_mixture": True}, True),
        ({"ess": 300, "draw_count": 1599}, False),
    ],
)
def test_chains_are_extended_only_if_they_can_converge_within_max_thin(fields, is_extended):
    action = choose_next_action(make_diagnostics(**fields), RecoveryHistory(max_thin=32))
    assert (action is not Action.FINISH) == is_extended


@pytest.mark.parametrize(
    ("ess", "has_overlap", "expected"),
    [
        (199, True, [Action.MARGINALIZE_LABELS, Action.EXTEND_CHAINS]),
        (199, False, [Action.EXTEND_WITH_REVERSIBLE_JUMP]),
        (200, True, [Action.EXTEND_CHAINS]),
    ],
)
def test_low_ess_selects_the_marginal_kernel_or_the_reversible_jump(ess, has_overlap, expected):
    diagnostics = make_diagnostics(ess=ess, is_mixture=True, has_overlapping_clusters=has_overlap)
    assert run_policy(diagnostics, max_thin=2)[0] == expected


def test_labels_are_not_marginalized_after_an_extension():
    diagnostics = make_diagnostics(ess=100, is_mixture=True, has_overlapping_clusters=True)
    history = RecoveryHistory(max_thin=32).record_action(Action.EXTEND_CHAINS, diagnostics)
    assert choose_next_action(diagnostics, history) is Action.EXTEND_WITH_REVERSIBLE_JUMP


def test_a_new_warmup_allows_three_more_step_size_reductions():
    diagnostics = make_diagnostics(ess=100, divergence_count=1, is_mixture=True, has_overlapping_clusters=True)
    actions, history = run_policy(diagnostics, max_thin=2)
    reductions = [Action.REDUCE_STEP_SIZE] * 3
    assert actions == [*reductions, Action.MARGINALIZE_LABELS, *reductions, Action.EXTEND_CHAINS]
    assert history.discarded_divergence_count == 7


@pytest.mark.parametrize(
    ("chain_count", "stuck_count", "expected_kind"),
    [(4, 1, "note"), (4, 2, "note"), (4, 3, "failure"), (2, 1, "failure"), (8, 6, "note")],
)
def test_copied_chains_do_not_count_as_independent_starts(chain_count, stuck_count, expected_kind):
    _, history = run_policy(make_diagnostics(stuck_chains=tuple(range(stuck_count))))
    [finding] = report_local_modes(history, chain_count)
    assert (finding.kind, finding.name) == (expected_kind, "local modes")
    assert f"Independent starts that reached its mode: {chain_count - stuck_count}." in finding.message


def test_only_chains_in_a_far_worse_mode_are_stuck():
    noise = np.random.default_rng(0).normal(size=(4, 500))
    means = np.array([[-8], [0], [-40], [-1]])
    assert find_best_chain(means + noise) == 1
    assert find_stuck_chains(means + noise) == (2,)
    assert find_stuck_chains(means + 10 * noise) == ()
