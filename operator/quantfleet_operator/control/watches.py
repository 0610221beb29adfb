"""Fills the cache by listing and watching, and knows whether the cache can be trusted.

A watch that the API server ends in good order goes on from its last version. After any other end the
kind is listed again, which finds what was deleted meanwhile, and a cluster restored from a backup.

A listed namespace takes the operator's rights with it when it is deleted. It is then left out, and
tried again, so that it stops no other.
"""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from http import HTTPStatus

import msgspec

from quantfleet_operator.control import metrics
from quantfleet_operator.kube.cache import Cache
from quantfleet_operator.kube.client import SILENCE_SECONDS, ApiError, Client
from quantfleet_operator.kube.kinds import WATCHED, Kind
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.kube.wire import read_object

logger = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 5.0
_GRAVE_SECONDS = 300


class Watch:
    def __init__(self, client: Client, cache: Cache, kind: Kind, namespace: str | None) -> None:
        self._client = client
        self._cache = cache
        self._kind = kind
        self._namespace = namespace
        self._version: str | None = None
        """Where to go on from. Without one, the kind must be listed."""
        self._heard: float | None = None
        self._following = False

    @property
    def in_touch(self) -> bool:
        return self._heard is not None and time.monotonic() - self._heard < SILENCE_SECONDS

    @property
    def current(self) -> bool:
        return self._following and self.in_touch

    @property
    def left_out(self) -> bool:
        return self._namespace in self._cache.closed

    async def run(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            try:
                self._version = self._version or await self._list()
                began = time.monotonic()
                await self._follow(self._version)
            except ApiError as error:
                self._heard, self._following = None, False
                # A list is the last thing that an overloaded API server needs.
                if error.status != HTTPStatus.TOO_MANY_REQUESTS:
                    self._version = None
                self._report(error)
                await asyncio.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                pause = _FIRST_PAUSE
                # A proxy may end each watch as soon as it begins.
                await asyncio.sleep(began + _FIRST_PAUSE - time.monotonic())

    def _report(self, error: ApiError) -> None:
        if error.status != HTTPStatus.FORBIDDEN or self._namespace is None:
            level = logging.INFO if error.status == HTTPStatus.GONE else logging.WARNING
            logger.log(level, "Lost sight of %s: %s", self._kind.plural, error)
            return
        if not self.left_out:
            logger.warning("Leaving out namespace %s until it may be read: %s", self._namespace, error)
        self._cache.close(self._kind, self._namespace)

    async def _list(self) -> str:
        metrics.LISTS.labels(self._kind.name).inc()
        began, listed = self._cache.tick(), set()
        async for page in self._client.pages(self._kind, self._namespace):
            self._heard = time.monotonic()
            for item in page.items or ():
                if obj := self._admit(partial(read_object, item), began):
                    listed.add(obj["metadata"]["uid"])
        version = page.metadata.version
        for entry in self._cache.sweep(self._kind, self._namespace, listed, int(version), began):
            name = "/".join(filter(None, (entry.key.namespace, entry.name)))
            logger.info("%s %s was deleted unseen", self._kind.name, name)
        return version

    async def _follow(self, version: str) -> None:
        async for changes in self._client.watch(self._kind, self._namespace, version):
            self._heard, self._following = time.monotonic(), True
            if self._namespace:
                self._cache.reopen(self._kind, self._namespace)
            for change in {change.identity.uid: change for change in changes}.values():
                if change.type == "DELETED":
                    self._cache.deleted(self._kind, change.identity)
                elif change.type != "BOOKMARK" and not self._cache.holds(self._kind, change.identity):
                    self._admit(change.read)
            if changes:
                self._version = changes[-1].identity.version
        self._heard = time.monotonic()

    def _admit(self, read: Callable[[Kind], KubeObject], list_began: int = 0) -> KubeObject | None:
        """Anyone can put our labels on an object, and one that cannot be read must not stop the rest."""
        try:
            obj = read(self._kind)
        except msgspec.DecodeError as error:
            logger.warning("Ignoring a %s that cannot be decoded: %s", self._kind.name, error)
            return None
        try:
            self._cache.put(self._kind, obj, list_began)
        except Exception:
            place = (obj["metadata"].get("namespace"), obj["metadata"]["name"])
            logger.exception("Ignoring %s %s/%s", self._kind.name, *place)
        return obj


class Watches:
    def __init__(self, client: Client, cache: Cache, namespaces: Sequence[str]) -> None:
        self._cache = cache
        self._namespaces = namespaces
        self._watches = [
            Watch(client, cache, kind, namespace)
            for kind in WATCHED
            for namespace in (namespaces if namespaces and kind.namespaced else [None])
        ]

    def in_touch(self) -> bool:
        """Whether every kind is being watched or listed. Listing a large fleet takes a while."""
        return all(watch.in_touch or watch.left_out for watch in self._watches)

    def current(self) -> bool:
        """Whether every watch is alive, and nothing that it missed is left in the cache."""
        if self._namespaces and len(self._cache.closed) == len(self._namespaces):
            return False
        return all(watch.current or watch.left_out for watch in self._watches)

    async def run(self) -> None:
        await asyncio.gather(self._forget_graves(), *(watch.run() for watch in self._watches))

    async def _forget_graves(self) -> None:
        while True:
            await asyncio.sleep(_GRAVE_SECONDS)
            self._cache.forget_old_graves()
