"""Chains that advance together: a single one on a CPU core, or all of them as one vectorized program on a GPU."""

import time

import numpy as np

from taskzoo.inference.density.initialization import estimate_singleton_means
from taskzoo.inference.draws import count_cluster_sizes
from taskzoo.inference.mcmc.chain import Chain
from taskzoo.inference.mcmc.kernel import BufferSizes, KernelParameters, TransitionInfo
from taskzoo.inference.mcmc.sampling_loop import advance_chains, precompile_advance
from taskzoo.inference.runtime.parallel import concatenate_trees
from taskzoo.inference.runtime.progress import Progress

#: The windows as fractions of the warm-up. The mass matrix and the potentials are updated after all but the last.
_WINDOW_FRACTIONS = np.array([2, 2, 3, 3, 5, 10, 20, 35, 20]) / 100
#: The window that starts with the initial partition. Before it, all tasks are in one cluster.
_PARTITION_WINDOW = 2
#: The first window in which labels are updated.
_LABEL_UPDATE_WINDOW = 4
#: The limit on the tree depth before `_LABEL_UPDATE_WINDOW`.
_EARLY_DEPTH_LIMIT = 5
#: If the cluster count changes in a larger fraction of transitions, the Laplace move runs with the reduced probability.
_FREQUENT_CHANGE_RATE = 0.1
_REDUCED_LAPLACE_PROBABILITY = 0.1
#: The target duration of one call of the compiled program, and the limits on the size of its output.
_SECONDS_PER_CALL = 0.25
_MAX_ELEMENTS_PER_CALL = 2**17
_MAX_DRAWS_PER_CALL = 100


class ChainGroup:
    """Runs `chains` with `parameters` and `sweep_count` sweeps in each transition, and advances `progress`."""

    def __init__(self, chains: list[Chain], parameters: KernelParameters, sweep_count: int, progress: Progress) -> None:
        self.chains = chains
        self.parameters = parameters
        self._progress = progress
        self._seconds_per_transition = np.inf
        problem = chains[0].problem
        elements_per_draw = len(chains[0].state.vector) + problem.n_tasks * problem.tasks.n_inputs
        draw_count = min(max(_MAX_ELEMENTS_PER_CALL // elements_per_draw, 1), _MAX_DRAWS_PER_CALL)
        self._sizes = BufferSizes(draw_count, sweep_count, max_depth=parameters.depth_limit)

    def precompile(self) -> None:
        """Start compiling the programs that `warm_up` and `sample` call."""
        precompile_advance(self.chains, self.parameters, self._sizes)
        chain = self.chains[0]
        if chain.kernel.conditions_on_labels(chain.problem):
            latents = chain.kernel.unflatten_state(chain.problem, chain.state.vector)
            estimate_singleton_means.precompile(chain.problem, latents.global_latents, latents.task_latents)

    def warm_up(self, transition_count: int) -> None:
        """Adapt the chains over `transition_count` transitions."""
        window_ends = np.round(_WINDOW_FRACTIONS.cumsum() * transition_count).astype(int)
        window_lengths = np.diff(window_ends, prepend=0).tolist()
        for window, length in enumerate(window_lengths):
            parameters = self.parameters._replace(is_warmup=True)
            if window < _LABEL_UPDATE_WINDOW:
                depth_limit = min(parameters.depth_limit, _EARLY_DEPTH_LIMIT)
                parameters = parameters._replace(updates_labels=False, laplace_probability=0.0, depth_limit=depth_limit)
            for chain in self.chains:
                if window == _PARTITION_WINDOW and chain.kernel.conditions_on_labels(chain.problem):
                    chain.initialize_labels()
                chain.reset_accumulators()
            traces = self._run(parameters, length)
            if window >= _LABEL_UPDATE_WINDOW:
                self._adapt_laplace_probability(traces)
            if window < len(window_lengths) - 1:
                for chain, trace in zip(self.chains, traces, strict=True):
                    chain.adapt_to_window(trace)

    def sample(self, draw_count: int, thinning: int = 1) -> list[TransitionInfo]:
        """Return `draw_count` draws of each chain, which are `thinning` transitions apart."""
        return self._run(self.parameters._replace(thinning=thinning), draw_count)

    def _adapt_laplace_probability(self, traces: list[TransitionInfo]) -> None:
        """The Laplace move is expensive, and needed only where the other moves rarely change the cluster count."""
        problem = self.chains[0].problem
        max_clusters = problem.structure.max_clusters
        sizes = [count_cluster_sizes(trace.draw.labels[:, problem.has_rows], max_clusters) for trace in traces]
        cluster_counts = np.count_nonzero(sizes, axis=2)
        change_rate = np.diff(cluster_counts).astype(bool).mean()
        probability = _REDUCED_LAPLACE_PROBABILITY if change_rate > _FREQUENT_CHANGE_RATE else 1.0
        self.parameters = self.parameters._replace(laplace_probability=probability)

    def _run(self, parameters: KernelParameters, draw_count: int) -> list[TransitionInfo]:
        batches = []
        while draw_count > 0:
            # Short calls keep the progress bar and Ctrl-C responsive. They do not change the draws.
            timed_count = int(_SECONDS_PER_CALL / (self._seconds_per_transition * parameters.thinning))
            batch_size = min(draw_count, self._sizes.draw_count, max(timed_count, 1))
            start_time = time.perf_counter()
            traces = advance_chains(self.chains, batch_size, parameters, self._sizes)
            self._seconds_per_transition = (time.perf_counter() - start_time) / (batch_size * parameters.thinning)
            if not parameters.is_warmup:
                traces = [trace._replace(position_change=None, gradient_change=None) for trace in traces]
            batches.append(traces)
            self._progress.advance(batch_size * len(self.chains))
            draw_count -= batch_size
        return concatenate_trees(batches)
