"""Temporary folders that a killed process does not leave for good.

Each is locked while it is in use, and the kernel drops the lock however its process ends. So whoever makes
the next one can tell which of the others were abandoned, and removes them.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_SCRATCH = "quantfleet-scratch-"
_PARTIAL = ".partial-"


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """In the system's temporary folder, or hidden in `parent` for files that will be renamed into it."""
    place, prefix = (parent, _PARTIAL) if parent else (Path(tempfile.gettempdir()), _SCRATCH)
    for other in place.glob(f"{prefix}*"):
        with suppress(OSError), locked(other, wait=False):
            shutil.rmtree(other)
    with ExitStack() as stack:
        while True:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=place, prefix=prefix)))
            # Until it is locked, a new folder looks abandoned too, and another process may remove it.
            with suppress(FileNotFoundError):
                stack.enter_context(locked(folder))
            if folder.exists():
                break
        yield folder


@contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)
