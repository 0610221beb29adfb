"""Feeds the cache from kopf, and knows whether the cache can be trusted.

kopf tells a handler neither that a watch is down, nor that it listed again and skipped the
deletions in between. Both show in its requests, so it gets a session that reports them here.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import kopf

from quantfleet_operator.cluster.cache import Cache
from quantfleet_operator.cluster.client import ApiError, Client
from quantfleet_operator.cluster.kinds import WATCHED, Kind
from quantfleet_operator.cluster.kopf_setup import WATCH_SECONDS, NoMemories, kopf_settings, selector_of
from quantfleet_operator.serving.contract import KubeObject

logger = logging.getLogger(__name__)

_DEAD_SECONDS = WATCH_SECONDS + 8
_AUDIT_SECONDS = 300
"""A list after a gap is audited at once. This round is for whatever else could go wrong."""


@dataclass
class _Watch:
    kind: Kind
    namespace: str | None
    opened: float | None = None
    lists: int = 1
    audited_lists: int = 0

    @property
    def open(self) -> bool:
        return self.opened is not None and time.monotonic() - self.opened < _DEAD_SECONDS

    @property
    def trusted(self) -> bool:
        return self.open and self.audited_lists == self.lists


class Watches:
    def __init__(self, client: Client, cache: Cache, namespaces: Sequence[str]) -> None:
        self._client = client
        self._cache = cache
        self._namespaces = namespaces
        prefix = urlsplit(client.configuration.host).path.rstrip("/")
        scopes: Sequence[str | None] = namespaces or [None]
        self._watches = {
            prefix + kind.path(namespace): _Watch(kind, namespace if kind.namespaced else None)
            for kind in WATCHED
            for namespace in scopes
        }

    def current(self) -> bool:
        """Whether every watch is alive, and nothing that it missed is left in the cache."""
        return all(watch.trusted for watch in self._watches.values())

    async def run(self) -> None:
        """Until SIGTERM or SIGINT, which kopf handles. It raises if a watch ends for good."""
        registry = kopf.OperatorRegistry()
        for kind in WATCHED:
            self._register(kind, registry)

        @kopf.on.login(registry=registry)
        async def login(**_: Any) -> kopf.AiohttpSession:
            session = self._client.session(self._observe)
            return kopf.AiohttpSession(server=self._client.configuration.host, aiohttp_session=session)

        await kopf.operator(
            registry=registry,
            settings=kopf_settings(),
            memories=NoMemories(),
            standalone=True,
            clusterwide=not self._namespaces,
            namespaces=self._namespaces,
        )

    async def keep_audited(self) -> None:
        next_round = time.monotonic() + _AUDIT_SECONDS
        while True:
            await asyncio.sleep(1 if self.current() else 0.1)
            if everything := time.monotonic() >= next_round:
                next_round = time.monotonic() + _AUDIT_SECONDS
                self._cache.forget_old_graves()
            for watch in self._watches.values():
                if watch.open and (everything or not watch.trusted):
                    try:
                        await self._audit(watch)
                    except ApiError as error:
                        logger.warning("Could not list %s: %s", watch.kind.plural, error)
                        await asyncio.sleep(1)

    def _register(self, kind: Kind, registry: kopf.OperatorRegistry) -> None:
        @kopf.on.event(*selector_of(kind), id=kind.plural, registry=registry)
        async def on_event(event: Any, **_: Any) -> None:
            if event["type"] == "DELETED":
                self._cache.deleted(kind, event["object"])
            else:
                self._admit(kind, event["object"])

    def _admit(self, kind: Kind, obj: KubeObject, *, rewind: bool = False) -> None:
        """Anyone can put our labels on an object, and one that cannot be read must not stop the rest."""
        try:
            self._cache.put(kind, obj, rewind=rewind)
        except Exception:
            metadata = obj["metadata"]
            logger.exception("Ignoring %s %s/%s", kind.name, metadata.get("namespace"), metadata["name"])

    async def _observe(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        watch = self._watches.get(request.url.path)
        if watch is None:
            return await send(request)
        if "watch" not in request.url.query:
            watch.opened, watch.lists = None, watch.lists + 1
            return await send(request)
        opened = None
        try:
            response = await send(request)
            opened = time.monotonic() if response.ok else None
            return response
        finally:
            watch.opened = opened

    async def _audit(self, watch: _Watch) -> None:
        """Lists names and versions, and mends the cache where it differs and has heard nothing since."""
        kind, lists, start = watch.kind, watch.lists, self._cache.tick()
        live = {}
        async for item in self._client.each(kind, watch.namespace, metadata_only=True):
            metadata = item["metadata"]
            live[metadata.get("namespace", ""), metadata["name"]] = int(metadata["resourceVersion"])
        for cached in self._cache.all(kind):
            place = (cached.key.namespace, cached.name)
            if place not in live and cached.tick < start and watch.namespace in (None, place[0]):
                logger.info("%s %s was deleted unseen", kind.name, "/".join(filter(None, place)))
                self._cache.remove(cached)
        for place, version in live.items():
            entry = self._cache.find(kind, *place)
            if entry is None or (entry.version != version and entry.tick < start):
                obj = await self._client.get(kind, *place)
                if obj is not None:
                    untouched = entry is not None and self._cache.find(kind, *place) is entry
                    self._admit(kind, obj, rewind=untouched)
        watch.audited_lists = lists
