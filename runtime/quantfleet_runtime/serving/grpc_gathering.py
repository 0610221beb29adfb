"""Lets gRPC calls that arrive together be handled together.

grpc.aio hands over one call at a time, with a change of thread in between. Each would then be parsed on cold
caches, and run as a batch of its own. So on a busy server a call waits for those that are right behind it.
"""

import asyncio
import math
from collections.abc import Awaitable
from typing import TypeVar

_T = TypeVar("_T")

_MOST_CALLS = 8
_BUSY_SECONDS = 0.01
"""A call that comes longer than this after the last one does not wait."""
_GAP_SECONDS = 0.002
"""How long those that wait will do so for the next call's message."""
_LOOP_TURNS = 5
"""What grpc.aio may take from accepting a call to starting its handler."""


class Gathering:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._arriving: set[object] = set()
        self._waiting: list[asyncio.Future[None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._last_call = -math.inf

    async def arrive(self, reading: Awaitable[_T]) -> _T:
        """Around the reading of a call's message."""
        self._arriving.add(reading)
        try:
            return await reading
        finally:
            self._arriving.discard(reading)

    async def wait(self) -> None:
        """Once it has arrived."""
        before, self._last_call = self._last_call, self._loop.time()
        if self._last_call - before > _BUSY_SECONDS or not await self._another_is_coming():
            self._release()
            return
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(_GAP_SECONDS, self._give_up)
        self._waiting.append(released := self._loop.create_future())
        await released

    async def _another_is_coming(self) -> bool:
        for _ in range(_LOOP_TURNS):
            if self._arriving:
                break
            await asyncio.sleep(0)
        return bool(self._arriving) and len(self._waiting) + 1 < _MOST_CALLS

    def _give_up(self) -> None:
        """A sender that is slow keeps others waiting only once."""
        self._arriving.clear()
        self._release()

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        waiting, self._waiting, self._timer = self._waiting, [], None
        for released in waiting:
            if not released.done():
                released.set_result(None)
