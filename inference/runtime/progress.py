"""Progress bars and cancellation of worker threads."""

import sys
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager

from tqdm import tqdm

#: In a thread of `map_in_threads`, `cancelled` is the event that stops its job.
worker_state = threading.local()

_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar:30}| {elapsed}"


class Progress:
    """A thread-safe progress bar. With `show=None` it is shown in terminals and notebooks, and not in logs."""

    def __init__(self, show: bool | None = False) -> None:
        self._show = ("ipykernel" in sys.modules or sys.stderr.isatty()) if show is None else show
        self._bar: tqdm | None = None
        self._lock = threading.Lock()

    @contextmanager
    def stage(self, name: str, total: int, delay: float = 0.0) -> Iterator[None]:
        """Show a bar titled `name` that counts to `total`, unless the block ends within `delay` seconds."""
        with tqdm(desc=name, total=total, disable=not self._show, bar_format=_BAR_FORMAT, delay=delay) as self._bar:
            yield

    def advance(self, steps: int = 1) -> None:
        """Add `steps` to the bar, or raise `CancelledError` in a worker thread whose job has been cancelled."""
        if hasattr(worker_state, "cancelled") and worker_state.cancelled.is_set():
            raise CancelledError
        if self._bar is not None:
            with self._lock:
                self._bar.update(steps)
