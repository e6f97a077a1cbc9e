"""Maps over items and over posterior draws on a thread pool."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import jax
import numpy as np

from taskzoo.inference.runtime.compilation import copy_to_device, get_default_device, jit_to_numpy
from taskzoo.inference.runtime.progress import Progress, worker_state


def map_in_threads[T, R](job: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `job(item)` for each of `items`, computed on one thread per core.

    An error or Ctrl-C is raised at once, and cancels the other jobs at their next `Progress.advance`.
    """
    # Ctrl-C inside `concurrent.futures` can leave its locks inconsistent, whereas `SimpleQueue` is reentrant.
    pending: SimpleQueue[int] = SimpleQueue()
    finished: SimpleQueue[BaseException | None] = SimpleQueue()
    results: list[Any] = [None] * len(items)
    cancelled = threading.Event()
    device = get_default_device()

    def run_jobs() -> None:
        worker_state.cancelled = cancelled
        with jax.default_device(device), suppress(Empty):
            while not cancelled.is_set():
                index = pending.get_nowait()
                try:
                    results[index] = job(items[index])
                    finished.put(None)
                except BaseException as job_error:
                    finished.put(job_error)

    try:
        for index in range(len(items)):
            pending.put(index)
        for _ in range(min(os.process_cpu_count() or 1, len(items))):
            threading.Thread(target=run_jobs).start()
        remaining_count = len(items)
        while remaining_count:
            try:
                # A wait without a timeout cannot be interrupted on Windows.
                error = finished.get(timeout=0.1)
            except Empty:
                continue
            if error is not None:
                raise error
            remaining_count -= 1
        return results
    finally:
        cancelled.set()


@jit_to_numpy
def _map_chunk(fixed: Any, chunk: Any, *, function: Callable[..., Any], **static: Any) -> Any:
    return jax.lax.map(lambda draw: function(fixed, draw, **static), chunk)


def _take_chunk(draws: Any, start: int, size: int) -> Any:
    """Return `size` draws from `start` on. The last draw repeats, so that one compiled program serves every chunk."""
    return jax.tree.map(lambda leaf: leaf[np.minimum(np.arange(start, start + size), len(leaf) - 1)], draws)


def map_draws(
    function: Callable[..., Any],
    fixed: Any,
    draws: Any,
    *,
    chunk: int = 50,
    out: Callable[[int, Any], Any] | None = None,
    progress: Progress | None = None,
    **static: Any,
) -> Any:
    """Return `function(fixed, draw, **static)`, stacked over the first axis of the arrays in `draws`.

    Args:
        chunk: the number of draws in one call of the compiled program.
        out: if given, `out(start, results)` replaces the results of the chunk that begins at draw `start`.
            It is called from worker threads.
        progress: advances by one for each draw.
    """
    progress = progress or Progress()
    fixed = copy_to_device(fixed)
    draw_count = len(jax.tree.leaves(draws)[0])

    def run_chunk(start: int) -> Any:
        results = _map_chunk(fixed, _take_chunk(draws, start, chunk), function=function, **static)
        results = jax.tree.map(lambda leaf: leaf[: draw_count - start], results)
        progress.advance(min(chunk, draw_count - start))
        return results if out is None else out(start, results)

    return concatenate_trees(map_in_threads(run_chunk, range(0, draw_count, chunk)))


def precompile_map_draws(function: Callable[..., Any], fixed: Any, draws: Any, *, chunk: int, **static: Any) -> None:
    """Start compiling `map_draws` for `function`, `chunk`, `static`, and arrays like `fixed` and `draws`."""
    _map_chunk.precompile(copy_to_device(fixed), _take_chunk(draws, 0, chunk), function=function, **static)


def concatenate_trees[T](trees: Sequence[T]) -> T:
    """Return one pytree whose arrays are those of `trees`, concatenated along the first axis."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)
