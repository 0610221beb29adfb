"""Progress lines, the same in a terminal, in a Job's log and for a caller in Python."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_PACKAGES = ("quantfleet", "quantfleet_cli", "quantfleet_runtime")
"""Ours alone: libraries log URLs, and those may hold credentials."""


def show_progress() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    for logger in map(logging.getLogger, _PACKAGES):
        _direct(logger, [handler], logging.INFO, propagate=False)


@contextmanager
def progress_to(callback: Callable[[str], object] | None) -> Iterator[None]:
    """Sends the lines to `callback` alone, and then puts the caller's logging back as it was."""
    with ExitStack() as restore:
        if callback:
            for logger in map(logging.getLogger, _PACKAGES):
                restore.callback(_direct, logger, logger.handlers, logger.level, logger.propagate)
                _direct(logger, [_Callback(callback)], logging.INFO, propagate=False)
        yield


def _direct(logger: logging.Logger, handlers: list[logging.Handler], level: int, propagate: bool) -> None:
    logger.handlers, logger.propagate = handlers, propagate
    logger.setLevel(level)


class _Callback(logging.Handler):
    def __init__(self, callback: Callable[[str], object]) -> None:
        super().__init__()
        self._callback = callback

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._callback(self.format(record))
        except Exception:  # As in any handler: a line that cannot be shown must not end the build.
            self.handleError(record)
