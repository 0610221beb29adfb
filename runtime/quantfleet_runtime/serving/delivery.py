"""Handing results from threads back to the event loop.

A model's run empties the CPU's caches, and the first answer written after it costs several times as much
as the next. So behind a long queue, where rows cannot share a batch, they at least leave together.
"""

import asyncio
from collections import deque
from collections.abc import Iterable
from typing import Any

_SHARE_OF_BACKLOG = 0.25
_LONGEST_HOLD_SECONDS = 0.04

Result = tuple["asyncio.Future[Any]", object]
"""A future, and its value or its exception."""


class Delivery:
    """Made on the event loop, and used from any thread."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._results: deque[Result] = deque()
        self._timer_set = False

    def send(self, results: Iterable[Result], run_seconds: float = 0, runs_waiting: float = 0) -> None:
        self._results.extend(results)
        hold = min(_LONGEST_HOLD_SECONDS, run_seconds * runs_waiting * _SHARE_OF_BACKLOG)
        try:
            if hold <= run_seconds:  # No other result would join these.
                self._loop.call_soon_threadsafe(self._settle)
            elif not self._timer_set:
                # The loop keeps the time, so a run that hangs holds back no finished answer.
                self._timer_set = True
                self._loop.call_soon_threadsafe(self._loop.call_later, hold, self._on_timer)
        except RuntimeError:
            if not self._loop.is_closed():
                raise

    def _on_timer(self) -> None:
        self._timer_set = False
        self._settle()

    def _settle(self) -> None:
        while self._results:
            future, result = self._results.popleft()
            if future.done():  # It was withdrawn.
                continue
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)
