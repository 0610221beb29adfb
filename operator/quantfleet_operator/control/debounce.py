"""Gathers changes before the cache takes them in, and keeps only each object's last.

Together they need fewer reconciles and writes, and the echo of our own write comes after its answer.
"""

import asyncio
from collections.abc import Callable

_CALM_SECONDS, _BUSY_SECONDS = 0.25, 1.0
_BUSY_OBJECTS = 5


class Debounce:
    def __init__(self) -> None:
        self._seconds = _CALM_SECONDS
        self._changes: dict[str, Callable[[], None]] = {}

    def add(self, uid: str, take_in: Callable[[], None]) -> None:
        if not self._changes:
            asyncio.get_running_loop().call_later(self._seconds, self.flush)
        self._changes[uid] = take_in

    def flush(self) -> None:
        changes, self._changes = self._changes, {}
        self._seconds = _BUSY_SECONDS if len(changes) > _BUSY_OBJECTS else _CALM_SECONDS
        for take_in in changes.values():
            take_in()
