"""Keeps one namespace from filling the volume that all share."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from quantfleet_operator.store.disk import RegistryDisk


class OverQuota(Exception):
    pass


class Quota:
    def __init__(self, disk: RegistryDisk, limit: int | None) -> None:
        self._disk = disk
        self._limit = limit
        self._arriving: Counter[str] = Counter()

    @asynccontextmanager
    async def room_for(self, repository: str, size: int | None) -> AsyncIterator[None]:
        """Writes under way count in full, so several at once cannot pass the limit together."""
        if self._limit is None:
            yield
            return
        if size is None:
            raise OverQuota("the store has a quota, so a write must state its Content-Length")
        self._arriving[repository] += size
        try:
            arriving = self._arriving[repository]
            used = await asyncio.to_thread(self._disk.bytes_of, repository)
            if used + arriving > self._limit:
                raise OverQuota(
                    f"{repository} holds {used:,} of its {self._limit:,} bytes, and {arriving:,} more do not "
                    "fit; raise the chart's store.quota, or lower store.retention"
                )
            yield
        finally:
            self._arriving[repository] -= size
