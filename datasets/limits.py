"""Memory checks that run before an array is allocated."""

import contextlib
import os
from pathlib import Path

#: The approximate footprint of Python, JAX and the compiler.
_RESERVED_BYTES = 2**30
#: A computation on an array holds about this many copies of it.
_COPY_COUNT = 6
#: The memory limit on systems that do not report one.
_DEFAULT_LIMIT_BYTES = 16 * 2**30


def _get_memory_limit() -> int:
    """Return the bytes available to this process: the minimum of physical memory, `ulimit` and the cgroup limit."""
    if os.name != "posix":
        return _DEFAULT_LIMIT_BYTES
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        soft_limit, _ = resource.getrlimit(kind)
        limits.append(soft_limit)
    for filename in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", filename).read_text()))
    return min(limit for limit in limits if limit > 0)


def require_memory(element_count: int, description: str, remedy: str) -> None:
    """Raise `MemoryError` if a computation on `element_count` float64 values would exceed the memory limit.

    The message starts with `description`, which names the array, and ends with `remedy`, which may be a `Message`.
    """
    byte_count = 8 * element_count
    limit = max(_get_memory_limit() - _RESERVED_BYTES, _RESERVED_BYTES / 4) / _COPY_COUNT
    if byte_count > limit:
        raise MemoryError(
            f"{description} would take {byte_count / 2**30:,.2f} GiB, above the limit of {limit / 2**30:,.2f} GiB "
            "for the available memory. " + remedy
        )
