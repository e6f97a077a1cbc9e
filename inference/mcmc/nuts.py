"""The No-U-Turn sampler on the integrated model, with exact moves between partitions."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import numpy as np

from taskzoo.inference.density.padding import get_padded_task_count, pad_problem
from taskzoo.inference.density.problem import Problem
from taskzoo.inference.diagnostics.convergence import diagnose_convergence, report_convergence_failures
from taskzoo.inference.draws import Draws, take_first_tasks
from taskzoo.inference.mcmc import recovery
from taskzoo.inference.mcmc.chain import Chain
from taskzoo.inference.mcmc.chain_group import ChainGroup
from taskzoo.inference.mcmc.conditional_kernel import ConditionalKernel
from taskzoo.inference.mcmc.kernel import Kernel, KernelParameters, TransitionInfo
from taskzoo.inference.mcmc.moves.reversible_jump import build_disabled_proposal, estimate_split_proposal
from taskzoo.inference.mcmc.recovery import Action, RecoveryHistory, RunDiagnostics
from taskzoo.inference.result.method import Method, Result, compact_clusters
from taskzoo.inference.result.population import compute_population_parameters, precompile_population_parameters
from taskzoo.inference.runtime.compilation import copy_to_device, has_accelerator
from taskzoo.inference.runtime.parallel import concatenate_trees, map_in_threads
from taskzoo.inference.runtime.progress import Progress
from taskzoo.models.checks import check_count
from taskzoo.models.law import Tasks

#: The first truncation level of a Dirichlet process, which doubles whenever a chain reaches it.
_INITIAL_MAX_CLUSTERS = 20
#: Above this dimension the energy errors of the coordinates average out, which allows a lower acceptance rate.
_MAX_LOW_DIMENSION = 40
_MIN_COUNTS = {"chains": 1, "draws": 8, "warmup": 50, "max_depth": 1, "sweeps": 1, "max_thin": 1}


class _TruncationError(Exception):
    """A chain occupied all `max_clusters` clusters, so the truncation of the Dirichlet process could bias it."""


@dataclass(frozen=True)
class NUTS(Method):
    """Draws from the exact posterior.

    Args:
        chains: the number of chains. They start from different points and partitions, and run on all cores, or as
            one vectorized program on a GPU.
        draws: the number of draws retained from each chain.
        warmup: the number of iterations that adapt each chain first.
        target_accept: the acceptance rate to which the step size is adapted. By default 0.9, or 0.8 for a model
            without clusters that has more than 40 sampled coordinates.
        max_depth: a trajectory has at most 2^max_depth steps.
        sweeps: the number of rounds of partition moves after each trajectory.
        max_thin: chains that have not converged are extended, to at most this many iterations for each retained
            draw, and chains that diverge are restarted with a smaller step size. 1 disables both.
    """

    chains: int = 4
    draws: int = 1000
    warmup: int = 400
    target_accept: float | None = None
    max_depth: int = 10
    sweeps: int = 6
    max_thin: int = 32

    def __post_init__(self) -> None:
        for name, minimum in _MIN_COUNTS.items():
            check_count(self, name, minimum)
        if not (self.target_accept is None or 0 < self.target_accept < 1) or self.max_depth > 15:
            raise ValueError("NUTS: target_accept must lie between 0 and 1, and max_depth be at most 15.")

    @property
    def total_draws(self) -> int:
        return self.chains * self.draws

    def count_draws(self, tasks: Tasks) -> int:
        """Return `total_draws`, which does not depend on `tasks`."""
        return self.total_draws

    def run(self, problem: Problem, rng: np.random.Generator, progress: Progress) -> Result:
        """Return the posterior draws of `problem` and their diagnostics, using `rng` and reporting to `progress`."""
        if not problem.structure.is_nonparametric:
            return _Sampler(self, problem, rng, progress).run()
        max_clusters = _INITIAL_MAX_CLUSTERS
        while True:
            truncated = problem.with_max_clusters(min(max_clusters, get_padded_task_count(problem)))
            try:
                return _Sampler(self, truncated, rng, progress).run()
            except _TruncationError:
                max_clusters *= 2

    def build_chain_groups(self, problem: Problem, rng: np.random.Generator, progress: Progress) -> list[ChainGroup]:
        """Return chains for `problem` that are seeded from `rng` and report to `progress`, grouped for the device."""
        kernel = select_kernel(problem)
        is_high_dimensional = kernel.count_sampled_coordinates(problem) > _MAX_LOW_DIMENSION
        default_target = 0.8 if problem.structure.max_clusters == 1 and is_high_dimensional else 0.9
        parameters = KernelParameters(
            depth_limit=self.max_depth,
            target_accept=float(self.target_accept or default_target),
            split_proposal=build_disabled_proposal(problem),
        )
        chains = [Chain(problem, kernel, index, chain_rng) for index, chain_rng in enumerate(rng.spawn(self.chains))]
        groups = [chains] if has_accelerator() else [[chain] for chain in chains]
        return [ChainGroup(group, parameters, self.sweeps, progress) for group in groups]


def select_kernel(problem: Problem) -> Kernel:
    """Return the kernel with which the chains for `problem` start."""
    # With fewer rows than coefficients the likelihood is weak, and potentials would cost more time than they save.
    is_weakly_informed = problem.rows.is_wide and not problem.is_conjugate
    return ConditionalKernel(
        non_centered=is_weakly_informed and problem.structure.base_rank == 0 and not problem.model.hidden
    )


class _Sampler:
    """Runs the chains of `method` on `problem`, and carries out the actions that `recovery` chooses."""

    def __init__(self, method: NUTS, problem: Problem, rng: np.random.Generator, progress: Progress) -> None:
        self._method = method
        self._problem = problem
        self._rng = rng
        self._progress = progress
        padded = copy_to_device(pad_problem(problem))
        self._groups = method.build_chain_groups(padded, rng, progress)
        self._chains = [chain for group in self._groups for chain in group.chains]
        #: The current draws of each chain, by chain index.
        self._traces: dict[int, TransitionInfo] = {}

    def run(self) -> Result:
        self._precompile()
        self._warm_up_and_sample("Sampling")
        history = RecoveryHistory(self._method.max_thin)
        diagnostics = self._diagnose_traces()
        result = None
        while (action := recovery.choose_next_action(diagnostics, history)) is not Action.FINISH:
            history = history.record_action(action, diagnostics)
            match action:
                case Action.DIAGNOSE_CONVERGENCE:
                    result, diagnostics = self._build_result(diagnostics, history)
                    continue
                case Action.RESTART_STUCK_CHAINS:
                    self._restart_stuck_chains(diagnostics.stuck_chains)
                case Action.REDUCE_STEP_SIZE:
                    self._reduce_step_size(history.thinning)
                case Action.MARGINALIZE_LABELS:
                    self._marginalize_labels()
                case Action.EXTEND_WITH_REVERSIBLE_JUMP:
                    assert result is not None
                    self._enable_reversible_jump(result.draws)
                    self._extend_chains(history.thinning)
                case Action.EXTEND_CHAINS:
                    self._extend_chains(history.thinning)
            diagnostics = self._diagnose_traces()
        assert result is not None
        return result

    def _precompile(self) -> None:
        """Compilation takes most of the time of a small fit but only one core, so other start-up work overlaps it."""
        precompile_population_parameters(self._problem)
        self._groups[0].precompile()
        import arviz_stats.base  # noqa: F401

    def _warm_up_and_sample(self, title: str) -> None:
        def run_group(group: ChainGroup) -> list[TransitionInfo]:
            group.warm_up(self._method.warmup)
            self._check_truncation(group)
            return group.sample(self._method.draws)

        self._traces = self._run_stage(title, self._method.warmup + self._method.draws, run_group, self._groups)

    def _restart_stuck_chains(self, stuck_chains: tuple[int, ...]) -> None:
        def run_group(group: ChainGroup) -> list[TransitionInfo]:
            # This burn-in decorrelates the copies from the original.
            group.sample(self._method.warmup)
            return group.sample(self._method.draws)

        best_chain = self._chains[recovery.find_best_chain(self._stack_statistic("lp"))]
        for index in stuck_chains:
            self._chains[index].copy_state_from(best_chain)
        groups = [group for group in self._groups if any(chain.index in stuck_chains for chain in group.chains)]
        length = self._method.warmup + self._method.draws
        self._traces |= self._run_stage("Sampling again in the best mode", length, run_group, groups)

    def _reduce_step_size(self, thinning: int) -> None:
        # Keeping the chains without divergences would favor those that missed the region of high curvature.
        for chain in self._chains:
            chain.scale_step_size(recovery.STEP_SIZE_REDUCTION)
        self._traces = self._sample_all("Sampling with smaller steps", self._method.draws, thinning)

    def _marginalize_labels(self) -> None:
        for chain in self._chains:
            chain.marginalize_labels(self._traces[chain.index].draw.take(-1))
        self._warm_up_and_sample("Sampling overlapping clusters")

    def _enable_reversible_jump(self, draws: Draws) -> None:
        proposal = estimate_split_proposal(self._problem, draws, self._rng)
        for group in self._groups:
            group.parameters = group.parameters._replace(split_proposal=proposal)

    def _extend_chains(self, thinning: int) -> None:
        """Keep every second draw, and append draws that are `thinning` transitions apart."""
        kept = {index: _drop_alternate_draws(trace) for index, trace in self._traces.items()}
        draw_count = self._method.draws - self._method.draws // 2
        appended = self._sample_all(f"Extending chains, keeping 1 in {thinning}", draw_count, thinning)
        self._traces = {index: concatenate_trees([kept[index], appended[index]]) for index in kept}

    def _sample_all(self, title: str, draw_count: int, thinning: int) -> dict[int, TransitionInfo]:
        return self._run_stage(title, draw_count, lambda group: group.sample(draw_count, thinning), self._groups)

    def _run_stage(
        self, title: str, length: int, run_group: Callable[[ChainGroup], list[TransitionInfo]], groups: list[ChainGroup]
    ) -> dict[int, TransitionInfo]:
        """Return by chain index the unpadded traces of `run_group`, which records `length` draws of each chain."""

        def run_job(group: ChainGroup) -> list[TransitionInfo]:
            traces = run_group(group)
            self._check_truncation(group)
            return [trace._replace(draw=take_first_tasks(trace.draw, self._problem.n_tasks)) for trace in traces]

        indices = [chain.index for group in groups for chain in group.chains]
        with self._progress.stage(title, len(indices) * length):
            traces = [trace for group_traces in map_in_threads(run_job, groups) for trace in group_traces]
        return dict(zip(indices, traces, strict=True))

    def _check_truncation(self, group: ChainGroup) -> None:
        structure = self._problem.structure
        peak_count = max(chain.state.peak_cluster_count for chain in group.chains)
        if structure.is_nonparametric and peak_count == structure.max_clusters < group.chains[0].problem.n_tasks:
            raise _TruncationError

    def _stack_statistic(self, name: str) -> np.ndarray:
        return np.stack([trace.stats[name] for trace in self._traces.values()])

    def _diagnose_traces(self) -> RunDiagnostics:
        can_compare_modes = recovery.can_compare_modes(self._problem)
        return RunDiagnostics(
            draw_count=self._method.total_draws,
            is_mixture=self._problem.structure.max_clusters > 1,
            divergence_count=int(self._stack_statistic("diverging").sum()),
            stuck_chains=recovery.find_stuck_chains(self._stack_statistic("lp")) if can_compare_modes else (),
        )

    def _build_result(self, diagnostics: RunDiagnostics, history: RecoveryHistory) -> tuple[Result, RunDiagnostics]:
        """Return the result for the current draws, and `diagnostics` with their convergence statistics."""
        chain_count = self._method.chains
        trace = concatenate_trees(list(self._traces.values()))
        problem, draws = compact_clusters(self._problem, trace.draw, self._rng)
        population = compute_population_parameters(problem, draws, self._rng)
        convergence = diagnose_convergence(problem, draws, population, trace.stats["lp"], chain_count)
        findings = (
            *report_convergence_failures(convergence),
            *recovery.report_divergences(diagnostics, history),
            *recovery.report_local_modes(history, chain_count),
        )
        metrics = {
            "r_hat": float(max(stats.r_hat for stats in convergence)),
            "ess": float(min(stats.ess for stats in convergence)),
            "divergences": diagnostics.divergence_count,
            "thin": history.thinning,
        }
        is_converged = all(stats.converged for stats in convergence)
        diagnostics = replace(
            diagnostics,
            convergence=tuple(convergence),
            has_overlapping_clusters=not is_converged and recovery.has_overlapping_clusters(problem, draws.labels),
        )
        return Result(problem, draws, population, chain_count, trace.stats, findings, metrics), diagnostics


def _drop_alternate_draws(trace: TransitionInfo) -> TransitionInfo:
    """Return the second draw of each pair in `trace`, paired from the end. It is divergent if either draw was."""
    diverging = trace.stats["diverging"]
    start = len(diverging) % 2
    kept = jax.tree.map(lambda leaf: leaf[start + 1 :: 2], trace)
    kept.stats["diverging"] = diverging[start:].reshape(-1, 2).any(1)
    return kept
