"""The policy that decides, after each run of the chains, whether to finish, to extend them or to restart them.

`choose_next_action` is a pure function of the diagnostics and the earlier actions. `nuts.py` carries out the actions.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
from jaxtyping import Float, Int

from taskzoo.inference.density.problem import Problem
from taskzoo.inference.diagnostics.convergence import MAX_R_HAT, MIN_ESS, ConvergenceStats
from taskzoo.inference.draws import count_cluster_sizes
from taskzoo.inference.findings import Finding

STEP_SIZE_REDUCTION = 0.6
_MAX_STEP_SIZE_REDUCTIONS = 3
#: A mode is negligible if its mean log density is below the best by this gap plus this many standard deviations.
_STUCK_GAP = 15.0
_STUCK_SD_COUNT = 4.0
#: A mode that only one start has reached is no evidence against a better mode that no start has reached.
_MIN_INDEPENDENT_STARTS = 2
#: Short chains estimate ESS poorly when the partition rarely changes, so mixtures get this tolerance factor.
_MIXTURE_TOLERANCE = 4
#: Under marginalized labels, a cluster that is often smaller than this forms a funnel with its weight.
_MIN_CLUSTER_SIZE = 10
#: Clusters overlap if at least this fraction of pairs of tasks is joined or separated in a transition.
_MIN_PAIR_CHANGE_RATE = 0.1


class Action(Enum):
    #: Copy the state of the best chain to the stuck chains, and sample those again.
    RESTART_STUCK_CHAINS = auto()
    #: Discard all draws, and sample with a smaller step size.
    REDUCE_STEP_SIZE = auto()
    #: Compute `RunDiagnostics.convergence`, which is too expensive to compute for draws that will be discarded.
    DIAGNOSE_CONVERGENCE = auto()
    #: Discard all draws, and repeat warm-up and sampling with the `MarginalKernel`.
    MARGINALIZE_LABELS = auto()
    #: Double the length of the chains and the thinning.
    EXTEND_CHAINS = auto()
    #: The same, after estimating the proposal of the reversible-jump move, where that move applies.
    EXTEND_WITH_REVERSIBLE_JUMP = auto()
    FINISH = auto()


@dataclass(frozen=True)
class RunDiagnostics:
    """The diagnostics of the current draws of all chains."""

    draw_count: int
    is_mixture: bool
    divergence_count: int = 0
    #: See `find_stuck_chains`.
    stuck_chains: tuple[int, ...] = ()
    #: This and `has_overlapping_clusters` are set by `Action.DIAGNOSE_CONVERGENCE`.
    convergence: tuple[ConvergenceStats, ...] | None = None
    has_overlapping_clusters: bool = False


@dataclass(frozen=True)
class RecoveryHistory:
    """The cumulative effect of the actions so far, and the limit on them."""

    #: The upper bound on `thinning`. A value of 1 disables all recovery.
    max_thin: int
    is_first_run: bool = True
    thinning: int = 1
    #: Counted since the last warm-up.
    step_size_reductions: int = 0
    discarded_divergence_count: int = 0
    #: The number of chains that continue from another chain's state, and so are not independent starts.
    copied_chain_count: int = 0
    has_marginalized_labels: bool = False

    def record_action(self, action: Action, diagnostics: RunDiagnostics) -> RecoveryHistory:
        """Return the history after `action` has been taken in response to `diagnostics`."""
        history = replace(self, is_first_run=False)
        discarded_count = self.discarded_divergence_count + diagnostics.divergence_count
        match action:
            case Action.RESTART_STUCK_CHAINS:
                return replace(history, copied_chain_count=len(diagnostics.stuck_chains))
            case Action.REDUCE_STEP_SIZE:
                reductions = self.step_size_reductions + 1
                return replace(history, step_size_reductions=reductions, discarded_divergence_count=discarded_count)
            case Action.MARGINALIZE_LABELS:
                history = replace(history, has_marginalized_labels=True)
                return replace(history, step_size_reductions=0, discarded_divergence_count=discarded_count)
            case Action.EXTEND_CHAINS | Action.EXTEND_WITH_REVERSIBLE_JUMP:
                return replace(history, thinning=2 * self.thinning)
        return history


def choose_next_action(diagnostics: RunDiagnostics, history: RecoveryHistory) -> Action:
    """Return what to do with chains that have `diagnostics`, after the actions in `history`."""
    if history.max_thin > 1:
        if diagnostics.stuck_chains and history.is_first_run:
            return Action.RESTART_STUCK_CHAINS
        if diagnostics.divergence_count and history.step_size_reductions < _MAX_STEP_SIZE_REDUCTIONS:
            return Action.REDUCE_STEP_SIZE
    if diagnostics.convergence is None:
        return Action.DIAGNOSE_CONVERGENCE
    if not _should_extend_chains(diagnostics, history):
        return Action.FINISH
    # A restart costs about as much as two doublings, so it is worthwhile only if one doubling is insufficient.
    needs_two_doublings = min(stats.ess for stats in diagnostics.convergence) < MIN_ESS / 2
    if not needs_two_doublings or history.has_marginalized_labels:
        return Action.EXTEND_CHAINS
    if history.thinning == 1 and diagnostics.has_overlapping_clusters:
        return Action.MARGINALIZE_LABELS
    return Action.EXTEND_WITH_REVERSIBLE_JUMP


def _should_extend_chains(diagnostics: RunDiagnostics, history: RecoveryHistory) -> bool:
    """Return whether increasing the thinning up to `max_thin` is expected to reach `MAX_R_HAT` and `MIN_ESS`.

    Assumes that ESS is proportional to the chain length, and R-hat - 1 inversely proportional.
    """
    convergence = diagnostics.convergence or ()
    max_length_ratio = history.max_thin / history.thinning
    if all(stats.converged for stats in convergence) or max_length_ratio < 2 or diagnostics.draw_count < 4 * MIN_ESS:
        return False
    improvement = max_length_ratio * (_MIXTURE_TOLERANCE if diagnostics.is_mixture else 1)
    max_r_hat = max(stats.r_hat for stats in convergence)
    min_ess = min(stats.ess for stats in convergence)
    return max_r_hat - 1 < (MAX_R_HAT - 1) * improvement and min_ess * improvement > MIN_ESS


def find_best_chain(log_densities: Float[np.ndarray, "chain draw"]) -> int:
    """Return the index of the chain with the highest mean of `log_densities`."""
    return int(log_densities.mean(1).argmax())


def find_stuck_chains(log_densities: Float[np.ndarray, "chain draw"]) -> tuple[int, ...]:
    """Return the indices of the chains whose `log_densities` show a mode of negligible posterior mass."""
    best = log_densities[find_best_chain(log_densities)]
    gaps = best.mean() - log_densities.mean(1)
    max_gap = _STUCK_GAP + _STUCK_SD_COUNT * best.std()
    return tuple(np.flatnonzero(gaps > max_gap).tolist())


def can_compare_modes(problem: Problem) -> bool:
    """Return whether the statistic "lp" of `problem` indicates the posterior mass of a mode.

    That requires all parameters of tasks and clusters to be integrated out of it.
    """
    return problem.is_conjugate and not (problem.structure.base_rank or problem.structure.layout.task_latent_count)


def has_overlapping_clusters(problem: Problem, labels: Int[np.ndarray, "draw task"]) -> bool:
    """Return whether `problem` is a finite mixture whose `labels` change often while all clusters stay large."""
    structure = problem.structure
    if structure.is_nonparametric or structure.max_clusters == 1:
        return False
    labels = labels[:, problem.has_rows]
    min_sizes = count_cluster_sizes(labels, structure.max_clusters).min(1)
    if np.quantile(min_sizes, 0.01) < _MIN_CLUSTER_SIZE:
        return False
    shares_cluster = labels[:, 1:] == labels[:, :-1]
    has_changed = np.diff(shares_cluster, axis=0)
    return bool(has_changed.mean() >= _MIN_PAIR_CHANGE_RATE)


def report_divergences(diagnostics: RunDiagnostics, history: RecoveryHistory) -> list[Finding]:
    """Return a failure for divergences in `diagnostics`, or else a note for discarded ones in `history`."""
    if diagnostics.divergence_count:
        message = (
            f"{diagnostics.divergence_count} of {diagnostics.draw_count} draws diverged, "
            "so part of the posterior may be missed."
        )
        return [Finding("failure", "divergences", message, "Use tz.NUTS(target_accept=0.95), or tighter hyperpriors.")]
    if count := history.discarded_divergence_count:
        message = f"Earlier runs with larger steps had {count} divergent draws, and were discarded."
        return [Finding("note", "smaller steps", message, "A higher target_accept= would save that time.")]
    return []


def report_local_modes(history: RecoveryHistory, chain_count: int) -> list[Finding]:
    """Return a finding if any of `chain_count` chains was copied in `history`.

    R-hat cannot detect a missed mode by comparing a chain with its copies, so the finding is a failure if fewer than
    `_MIN_INDEPENDENT_STARTS` chains reached the mode independently.
    """
    if not history.copied_chain_count:
        return []
    start_count = chain_count - history.copied_chain_count
    message = (
        f"{history.copied_chain_count} of {chain_count} chains were stuck in a far worse mode, and were restarted from "
        f"the best chain. Independent starts that reached its mode: {start_count}."
    )
    if start_count >= _MIN_INDEPENDENT_STARTS:
        return [Finding("note", "local modes", message, "Increase chains= to search for a better mode.")]
    message += " Agreement with copies of that chain does not show that the mode is the best."
    remedy = f"Increase chains= until at least {_MIN_INDEPENDENT_STARTS} starts reach the same mode."
    return [Finding("failure", "local modes", message, remedy)]
