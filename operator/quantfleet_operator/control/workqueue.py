"""The one queue: each key at most once, never in two workers, and no key can crowd out the others."""

import asyncio

from quantfleet_operator.kube.naming import Key

_SHORTEST_SLEEP = 0.1
_LONGEST_BACKOFF = 60


class WorkQueue:
    def __init__(self) -> None:
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._wanted: set[Key] = set()
        self._busy: set[Key] = set()
        self._alarms: dict[Key, asyncio.TimerHandle] = {}
        self._failures: dict[Key, int] = {}

    def __len__(self) -> int:
        return len(self._wanted)

    def add(self, key: Key) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._busy:
                self._ready.put_nowait(key)

    async def take(self) -> Key:
        key = await self._ready.get()
        self._wanted.remove(key)
        self._busy.add(key)
        return key

    def done(self, key: Key, wake_after: float | None = None, *, failed: bool = False) -> None:
        """Each reconcile decides anew when the key must come back by itself."""
        loop = asyncio.get_running_loop()
        if alarm := self._alarms.pop(key, None):
            alarm.cancel()
        failures = self._failures.pop(key, 0)
        if failed:
            self._failures[key] = min(failures + 1, 10)
            backoff = min(0.25 * 2**failures, _LONGEST_BACKOFF)
            wake_after = backoff if wake_after is None else min(wake_after, backoff)
        if wake_after is not None:
            self._alarms[key] = loop.call_later(max(wake_after, _SHORTEST_SLEEP), self.add, key)
        self._busy.remove(key)
        if key in self._wanted:
            self._ready.put_nowait(key)
