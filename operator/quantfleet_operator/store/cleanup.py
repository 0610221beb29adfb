"""Drops what nothing has needed for a while.

A manifest is needed while a resource's status names it, and whenever it is read or written. The
retention after that is what lets a lost status, a restored backup or a reverted edit find it again.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

from quantfleet_api.jobs import signature_tag
from quantfleet_operator.store.disk import RegistryDisk
from quantfleet_operator.store.pushes import Pushes

log = logging.getLogger(__name__)

ListModels = Callable[[str], Awaitable[Sequence[dict[str, Any]]]]
"""A namespace's QuantizedModels. Raises ConnectionError where it cannot tell."""


@dataclass
class Cleanup:
    disk: RegistryDisk
    pushes: Pushes
    session: aiohttp.ClientSession
    list_models: ListModels
    retention_seconds: float

    async def run(self) -> None:
        started = time.time()
        known = [repository for repository in self.disk.repositories() if await self._mark(repository)]
        if not known:
            return
        async with self.pushes.held_back():
            dropped = 0
            for repository in known:
                for digest, needed_at in list(self.disk.manifests(repository)):
                    # A second's slack, because file times are coarser than the clock.
                    if needed_at < started - self.retention_seconds - 1:
                        url = f"{self.disk.url}/v2/{repository}/manifests/{digest}"
                        async with self.session.delete(url) as answer:
                            dropped += answer.ok
            await self.disk.sweep()
        log.info("Cleaned up: dropped %d manifests", dropped)

    async def _mark(self, namespace: str) -> bool:
        """False where it is not certain what the namespace needs. Nothing of it is dropped then."""
        try:
            statuses = [model.get("status", {}) for model in await self.list_models(namespace)]
        except ConnectionError as error:
            log.warning("Not cleaning up %s: %s", namespace, error)
            return False
        for status in statuses:
            for digest in status.get("keptDigests", ()):
                self.disk.mark_needed(namespace, digest)
                if signature := self.disk.tagged(namespace, signature_tag(digest)):
                    self.disk.mark_needed(namespace, signature)
        return all(status.get("observedGeneration", -1) >= 0 for status in statuses)
