"""How much memory this process may use, by the container's limit, and how much it does."""

import ctypes
import mmap
from contextlib import suppress
from pathlib import Path

_NO_LIMIT = 1 << 60
"""Version 1 of cgroups has no word for it, and gives a number near 2^63."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def memory_limit(cgroup: Path = Path("/sys/fs/cgroup")) -> int | None:
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        try:
            limit = int((cgroup / file).read_text())
        except (OSError, ValueError):  # The other cgroup version, or "max".
            continue
        return limit if 0 < limit < _NO_LIMIT else None
    return None


def resident_bytes() -> int:
    """On Linux. The cgroup's own figure includes the page cache, which the kernel gives up when it must."""
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE


def return_freed_memory() -> None:
    """By default glibc keeps freed blocks of up to 32 MiB, for each thread, and the limit counts them."""
    with suppress(AttributeError):  # Another C library.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 16 << 20)
        mallopt(_M_ARENA_MAX, 2)


def trim_heap() -> None:
    """Small blocks that were freed stay resident for as long as one above them is in use."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
