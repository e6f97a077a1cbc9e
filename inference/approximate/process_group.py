"""The processes of a sharded fit, each with a subset of the tasks, and their collective operations.

A collective blocks until every process has called it, so all processes must call the same collectives in the same
order. They do, because their control flow depends only on the common seed and on the results of collectives.
"""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from taskzoo.inference.density.problem import Problem
from taskzoo.inference.draws import TASK_AXES, Draws


@dataclass(frozen=True, eq=False)
class ProcessGroup:
    """By default a single process, which holds all tasks on JAX's default device."""

    count: int = 1
    index: int = 0
    #: This process's devices, to which its minibatches are assigned in round-robin order.
    devices: tuple[Any, ...] = (None,)
    #: The problem on the tasks of all processes, without rows.
    global_problem: Problem | None = None
    #: The permutation that sorts the tasks after they are concatenated in process order.
    task_order: np.ndarray | None = None

    def all_gather(self, local_array: Any) -> np.ndarray:
        """Return `local_array` from every process, stacked on a new first axis."""
        local_array = np.asarray(local_array)
        if self.count == 1 or local_array.size == 0:
            return np.broadcast_to(local_array, (self.count, *local_array.shape))
        with jax.enable_x64(True):
            return process_allgather(local_array)

    def all_mean[T](self, tree: T) -> T:
        """Return the mean over the processes of each array in `tree`."""
        if self.count == 1:
            return tree
        leaves, structure = jax.tree.flatten(tree)
        flat_leaves = [np.ravel(leaf) for leaf in leaves]
        flat_mean = self.all_gather(np.concatenate(flat_leaves, dtype=float)).mean(0)
        boundaries = np.cumsum([len(leaf) for leaf in flat_leaves])[:-1]
        segments = np.split(flat_mean, boundaries)
        means = (mean.reshape(np.shape(leaf)).astype(leaf.dtype) for mean, leaf in zip(segments, leaves, strict=True))
        return jax.tree.unflatten(structure, means)

    def all_gather_ragged(self, local_array: np.ndarray) -> list[np.ndarray]:
        """Return `local_array` from every process, in process order. The length of axis 0 may differ."""
        lengths = self.all_gather(len(local_array))
        pad_width = [(0, lengths.max() - len(local_array))] + [(0, 0)] * (local_array.ndim - 1)
        gathered = self.all_gather(np.pad(local_array, pad_width))
        return [array[:length] for array, length in zip(gathered, lengths, strict=True)]

    def all_concatenate(self, local_array: np.ndarray) -> np.ndarray:
        """Return `local_array` from every process, concatenated along axis 0."""
        return np.concatenate(self.all_gather_ragged(local_array))

    def get_local_slice(self, concatenated: np.ndarray, length: int) -> np.ndarray:
        """Return the `length` entries of `concatenated` that belong to this process. It inverts `all_concatenate`."""
        start = self.all_gather(length)[: self.index].sum()
        return concatenated[start : start + length]

    def spawn_local_rng(self, rng: np.random.Generator) -> np.random.Generator:
        """Return a generator for this process's tasks, so that the state of `rng` stays equal in all processes."""
        return rng if self.count == 1 else rng.spawn(self.count)[self.index]

    def all_gather_draws(self, draws: Draws) -> Draws:
        """Return `draws` with the tasks of all processes, in `task_order`."""
        if self.count == 1:
            return draws

        def concatenate_tasks(local_array: np.ndarray, axis: int) -> np.ndarray:
            assert self.task_order is not None
            concatenated = self.all_concatenate(np.moveaxis(local_array, axis, 0))
            return np.take(np.moveaxis(concatenated, 0, axis), self.task_order, axis)

        fields = {name: concatenate_tasks(getattr(draws, name), axis) for name, axis in TASK_AXES.items()}
        return draws._replace(**fields)


SINGLE_PROCESS = ProcessGroup()
