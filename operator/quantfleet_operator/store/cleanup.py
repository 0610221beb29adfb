"""Drops what nothing has needed for a while.

A manifest is needed while a resource's status names it, and whenever it is read or written. The
retention after that is what lets a lost status, a restored backup or a reverted edit find it again.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import aiohttp

from quantfleet_api.jobs import signature_tag
from quantfleet_operator.store.disk import RegistryDisk
from quantfleet_operator.store.pushes import Pushes

log = logging.getLogger(__name__)

ListModels = Callable[[str], Awaitable[Sequence[dict[str, Any]]]]
"""A namespace's QuantizedModels. Raises ConnectionError where it cannot tell."""


class Cleanup:
    def __init__(
        self,
        disk: RegistryDisk,
        pushes: Pushes,
        session: aiohttp.ClientSession,
        list_models: ListModels,
        retention_seconds: float,
    ) -> None:
        self._disk = disk
        self._pushes = pushes
        self._session = session
        self._list_models = list_models
        self._retention_seconds = retention_seconds

    async def run(self) -> None:
        started = time.time()
        known = [repository for repository in self._disk.repositories() if await self._mark(repository)]
        if not known:
            return
        async with self._pushes.held_back():
            dropped = 0
            for repository in known:
                for digest, needed_at in list(self._disk.manifests(repository)):
                    # A second's slack, because file times are coarser than the clock.
                    if needed_at < started - self._retention_seconds - 1:
                        url = f"{self._disk.url}/v2/{repository}/manifests/{digest}"
                        async with self._session.delete(url) as answer:
                            dropped += answer.ok
            await self._disk.sweep()
        log.info("Cleaned up: dropped %d manifests", dropped)

    async def _mark(self, namespace: str) -> bool:
        """False where it is not certain what the namespace needs. Nothing of it is dropped then."""
        try:
            statuses = [model.get("status", {}) for model in await self._list_models(namespace)]
        except ConnectionError as error:
            log.warning("Not cleaning up %s: %s", namespace, error)
            return False
        for status in statuses:
            for digest in status.get("keptDigests", ()):
                self._disk.mark_needed(namespace, digest)
                if signature := self._disk.tagged(namespace, signature_tag(digest)):
                    self._disk.mark_needed(namespace, signature)
        return all(status.get("observedGeneration", -1) >= 0 for status in statuses)
