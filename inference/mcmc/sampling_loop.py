"""The compiled loop over the transitions of one chain, or of several chains under `vmap`."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from taskzoo.inference.density.problem import Problem
from taskzoo.inference.mcmc.adaptation import Preconditioner
from taskzoo.inference.mcmc.chain import Chain
from taskzoo.inference.mcmc.kernel import BufferSizes, ChainState, Kernel, KernelParameters, TransitionInfo
from taskzoo.inference.runtime.compilation import jit_on_device
from taskzoo.inference.runtime.control_flow import index_tree

type _LoopState = tuple[ChainState, TransitionInfo]


class _ChainInputs(NamedTuple):
    #: The fields of `Problem` that differ between chains.
    problem_fields: dict[str, Any]
    preconditioner: Preconditioner
    state: ChainState


def advance_chains(
    chains: list[Chain], draw_count: int, parameters: KernelParameters, sizes: BufferSizes
) -> list[TransitionInfo]:
    """Return `draw_count` draws of each of `chains`, and update their states.

    Each draw is the last of `parameters.thinning` transitions. `draw_count` is at most `sizes.draw_count`. The chains
    must have the same kernel, and their problems may differ only in the potentials.
    """
    first = chains[0]
    outputs = _advance(first.problem, _get_inputs(chains), draw_count, parameters, kernel=first.kernel, sizes=sizes)
    traces = []
    for chain, (state, trace) in zip(chains, outputs, strict=True):
        # The sums are as large as the data and rarely read, so they stay on the device.
        host_state, trace = jax.device_get((state._replace(expansion_sums=None), trace))
        chain.state = host_state._replace(expansion_sums=state.expansion_sums)
        traces.append(jax.tree.map(lambda buffer: buffer[:draw_count].copy(), trace))
    return traces


def precompile_advance(chains: list[Chain], parameters: KernelParameters, sizes: BufferSizes) -> None:
    """Start compiling `advance_chains` for `chains`, `parameters` and `sizes`."""
    first = chains[0]
    _advance.precompile(first.problem, _get_inputs(chains), 0, parameters, kernel=first.kernel, sizes=sizes)


def _get_inputs(chains: list[Chain]) -> list[_ChainInputs]:
    names = () if chains[0].problem.is_conjugate else ("expansion", "gram")
    return [
        _ChainInputs({name: getattr(chain.problem, name) for name in names}, chain.preconditioner, chain.state)
        for chain in chains
    ]


@jit_on_device
def _advance(
    problem: Problem,
    chains: list[_ChainInputs],
    draw_count: Array,
    parameters: KernelParameters,
    *,
    kernel: Kernel,
    sizes: BufferSizes,
) -> list[_LoopState]:
    def run_chain(chain: _ChainInputs) -> _LoopState:
        chain_problem = replace(problem, **chain.problem_fields)

        # `jit` lets `eval_shape` and the loop share one trace.
        @jax.jit
        def run_transition(state: ChainState) -> _LoopState:
            return kernel.run_transition(chain_problem, chain.preconditioner, state, parameters, sizes)

        def iterate(index: Array, carry: _LoopState) -> _LoopState:
            state, trace = carry
            state, info = run_transition(state)
            row = index // parameters.thinning
            # A draw counts as divergent if any transition since the previous draw diverged.
            info.stats["diverging"] |= trace.stats["diverging"][row]
            return state, jax.tree.map(lambda buffer, value: buffer.at[row].set(value), trace, info)

        _, info_shapes = jax.eval_shape(run_transition, chain.state)
        buffers = jax.tree.map(lambda leaf: jnp.zeros((sizes.draw_count, *leaf.shape), leaf.dtype), info_shapes)
        return lax.fori_loop(0, draw_count * parameters.thinning, iterate, (chain.state, buffers))

    if len(chains) == 1:
        return [run_chain(chains[0])]
    outputs = jax.vmap(run_chain)(jax.tree.map(lambda *leaves: jnp.stack(leaves), *chains))
    return [index_tree(outputs, index) for index in range(len(chains))]
