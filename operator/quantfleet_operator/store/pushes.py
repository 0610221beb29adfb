"""Keeps pushes and clean-up apart."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Pushes:
    """A push is many requests, so it counts as under way until its writer has been silent for a while.

    Should a writer pause for longer and lose a blob, the registry refuses its manifest, and the Job
    runs again. Either way no manifest ever names a missing blob.
    """

    def __init__(self, quiet_seconds: float = 30) -> None:
        self._quiet_seconds = quiet_seconds
        self._active = 0
        self._last = time.monotonic()
        self._open = asyncio.Event()
        self._open.set()

    @asynccontextmanager
    async def request(self) -> AsyncIterator[None]:
        while not self._open.is_set():
            await self._open.wait()
        self._active += 1
        try:
            yield
        finally:
            self._active -= 1
            self._last = time.monotonic()

    @asynccontextmanager
    async def held_back(self) -> AsyncIterator[None]:
        """Waits for a quiet moment, and makes writers wait until the block ends. Readers go on."""
        while self._active or time.monotonic() - self._last < self._quiet_seconds:  # noqa: ASYNC110
            await asyncio.sleep(self._quiet_seconds / 10)
        self._open.clear()
        try:
            yield
        finally:
            self._open.set()
