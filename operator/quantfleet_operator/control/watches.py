"""Knows whether the cache can be trusted, by following kopf's requests as a middleware of its session.

kopf lists and watches, but tells a handler neither that a watch is down nor what a new list lacks. It
also ends on most errors, and resumes a broken watch from a version that a cluster restored from a backup
has not reached. So each failure reaches kopf as one of two that it mends: a lost connection, which it
tries again, or an expired watch, after which it lists.

A listed namespace takes the operator's rights with it when it is deleted. It is then left out, and
tried again, so that it stops no other.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec
from aiohttp import ClientHandlerType, ClientRequest, ClientResponse

from quantfleet_operator.control import metrics
from quantfleet_operator.control.cache import Cache
from quantfleet_operator.control.debounce import Debounce
from quantfleet_operator.kube.client import UNANSWERED, ApiError
from quantfleet_operator.kube.kinds import WATCHED, Kind
from quantfleet_operator.kube.objects import KubeObject

logger = logging.getLogger(__name__)

WATCH_SECONDS = 20
SILENCE_SECONDS = WATCH_SECONDS + 5
"""The API server is asked to end each watch sooner, so a connection that is silent this long is dead."""

_FAILURES = (ApiError, *UNANSWERED, ValueError, KeyError)
_STUCK_SECONDS = 120
_SHORTEST_WATCH_SECONDS = 0.5
_EXPIRED = b'{"type": "ERROR", "object": {"code": 410}}\n'


class _Metadata(msgspec.Struct, frozen=True, rename="camel"):
    namespace: str = ""
    name: str = ""
    uid: str = ""
    resource_version: str = "0"


class _Subject(msgspec.Struct):
    """What changed, or the status of an error."""

    metadata: _Metadata = _Metadata()
    code: int = 0
    message: str = "the watch failed"


class _Change(msgspec.Struct):
    type: str
    object: _Subject


@dataclass
class _List:
    began: int
    """The cache's tick."""
    version: int = 0
    uids: set[str] = field(default_factory=set)
    awaited: set[str] = field(default_factory=set)
    """Those that kopf has yet to hand to the handler."""


class _Body:
    """A response's body, with the given lines in place of its own."""

    def __init__(self, original: aiohttp.StreamReader, lines: AsyncIterator[bytes]) -> None:
        self._original, self._lines = original, lines

    def iter_chunked(self, _: int) -> AsyncIterator[bytes]:
        return self._lines

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class Watch:
    """One kind, in one namespace or in all."""

    def __init__(self, cache: Cache, kind: Kind, namespace: str | None) -> None:
        self._cache = cache
        self._kind = kind
        self._namespace = namespace
        self._list: _List | None = None
        self._resumable = False
        """Whether nothing has gone wrong since the last list."""
        self._heard: float | None = None
        """When the watch last showed that it is alive. None unless the cache has all that came before."""
        self.asked_at = -math.inf

    @property
    def current(self) -> bool:
        return self._heard is not None and time.monotonic() - self._heard < SILENCE_SECONDS

    @property
    def left_out(self) -> bool:
        return self._namespace in self._cache.closed

    def take_in(self, change: str | None, obj: KubeObject) -> None:
        metadata, listed = obj["metadata"], None if change else self._list
        if listed:
            listed.awaited.discard(metadata["uid"])
        try:
            if change == "DELETED":
                self._cache.deleted(self._kind, obj)
            else:
                self._cache.put(self._kind, obj, listed.began if listed else 0)
        except Exception:
            # Anyone can put our labels on an object, and one that cannot be read must not stop the rest.
            logger.exception(
                "Ignoring %s %s/%s", self._kind.name, metadata.get("namespace"), metadata["name"]
            )

    async def __call__(self, request: ClientRequest, send: ClientHandlerType) -> ClientResponse:
        # A proxy may end each watch as soon as it begins.
        if "watch" in request.url.query and not self._list:
            await asyncio.sleep(max(0, self.asked_at + _SHORTEST_WATCH_SECONDS - time.monotonic()))
        self.asked_at = time.monotonic()
        try:
            return await (self._follow if "watch" in request.url.query else self._page)(request, send)
        except _FAILURES as error:
            self._lose(error)
            # kopf asks for the same page after a lost connection, and starts over after a broken body.
            if "continue" in request.url.query:
                raise aiohttp.ClientPayloadError(str(error)) from None
            raise aiohttp.ClientConnectionError(str(error)) from None

    async def _page(self, request: ClientRequest, send: ClientHandlerType) -> ClientResponse:
        self._heard = None
        if "continue" not in request.url.query or not self._list:
            metrics.LISTS.labels(self._kind.name).inc()
            self._list = _List(self._cache.tick())
        response, page = await _whole(request, send)
        if response.ok:
            uids = {item["metadata"]["uid"] for item in page.get("items") or ()}
            self._list.uids |= uids
            self._list.awaited |= uids
            self._list.version, self._resumable = int(page["metadata"]["resourceVersion"]), True
        return response

    async def _follow(self, request: ClientRequest, send: ClientHandlerType) -> ClientResponse:
        if self._heard and not self._resumable:
            self._lose(TimeoutError())
        # kopf cancels a watch that stays silent, wherever it waits, so this stays false until a good end.
        resumable, self._resumable = self._resumable, False
        if resumable and self._list:
            await self._end_list(self._list)
        response = await send(request)
        if response.status == HTTPStatus.TOO_MANY_REQUESTS:
            # kopf waits for as long as it is told. A list is the last thing that such a server needs.
            self._heard, self._resumable = None, resumable
            return response
        if not response.ok:
            self._lose(ApiError.refused(response.status, await response.read()))
        lines = self._changes(response.content, resumable and response.ok)
        response.status, response.content = HTTPStatus.OK, _Body(response.content, lines)  # type: ignore[assignment]
        return response

    async def _end_list(self, listed: _List) -> None:
        while listed.awaited:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        self._list = None
        gone = self._cache.sweep(self._kind, self._namespace, listed.uids, listed.version, listed.began)
        for entry in gone:
            name = "/".join(filter(None, (entry.key.namespace, entry.name)))
            logger.info("%s %s was deleted unseen", self._kind.name, name)

    async def _changes(self, content: aiohttp.StreamReader, usable: bool) -> AsyncIterator[bytes]:
        if not usable:
            yield _EXPIRED
            return
        self._heard = time.monotonic()
        if self._namespace:
            self._cache.reopen(self._kind, self._namespace)
        try:
            async for line in content:
                change = msgspec.json.decode(line, type=_Change)
                if change.type == "ERROR":
                    raise ApiError(change.object.code, change.object.message)
                self._heard = time.monotonic()
                if change.type == "DELETED" or not self._is_known(change.object.metadata):
                    yield line
        except _FAILURES as error:
            if self._lose(error).status != HTTPStatus.TOO_MANY_REQUESTS:
                yield _EXPIRED
                return
        else:
            self._heard = time.monotonic()
        self._resumable = True

    def _is_known(self, seen: _Metadata) -> bool:
        """True for the echo of our own write, whose answer the cache has. kopf need not spend CPU on it."""
        entry = self._cache.find(self._kind, seen.namespace, seen.name)
        return entry is not None and entry.uid == seen.uid and entry.version >= int(seen.resource_version)

    def _lose(self, cause: Exception) -> ApiError:
        error = cause if isinstance(cause, ApiError) else ApiError.unanswered(cause)
        self._heard = None
        if error.status == HTTPStatus.FORBIDDEN and self._namespace:
            if not self.left_out:
                logger.warning("Leaving out namespace %s until it may be read: %s", self._namespace, error)
            self._cache.close(self._kind, self._namespace)
        else:
            level = logging.INFO if error.status == HTTPStatus.GONE else logging.WARNING
            logger.log(level, "Lost sight of %s: %s", self._kind.plural, error)
        return error


class Watches:
    def __init__(self, cache: Cache, namespaces: Sequence[str], server: str) -> None:
        self._root = urlsplit(server).path.rstrip("/")
        """The server's address may have a path of its own, as Rancher's has."""
        self._cache = cache
        self._namespaces = namespaces
        self._debounce = Debounce()
        self._by_path = {
            kind.path(namespace): Watch(cache, kind, namespace)
            for kind in WATCHED
            for namespace in (namespaces if namespaces and kind.namespaced else [None])
        }
        self._discovering_at = math.inf
        """When kopf last asked which kinds exist. Before that, it waits for the API server."""

    def receive(self, kind: Kind, change: str | None, obj: KubeObject) -> None:
        """An event of kopf's. One that comes from a list has no type."""
        watch = self._by_path[kind.path(obj["metadata"].get("namespace") if self._namespaces else None)]
        if change:
            self._debounce.add(obj["metadata"]["uid"], partial(watch.take_in, change, obj))
        else:
            watch.take_in(change, obj)

    def current(self) -> bool:
        """Whether every watch is alive, and nothing that it missed is left in the cache."""
        if self._namespaces and len(self._cache.closed) == len(self._namespaces):
            return False
        return all(watch.current or watch.left_out for watch in self._by_path.values())

    def stuck(self) -> bool:
        """Whether some kind is no longer even asked for. Only that does a restart mend, and no outage."""
        long_ago = time.monotonic() - _STUCK_SECONDS
        silent = any(watch.asked_at < long_ago and not watch.current for watch in self._by_path.values())
        return silent and self._discovering_at < long_ago

    async def __call__(self, request: ClientRequest, send: ClientHandlerType) -> ClientResponse:
        if watch := self._by_path.get(request.url.path.removeprefix(self._root)):
            if "watch" not in request.url.query:
                # What was seen before a list began must be in the cache, for the list to overrule it.
                self._debounce.flush()
            return await watch(request, send)
        self._discovering_at = time.monotonic()
        try:
            return (await _whole(request, send))[0]
        except _FAILURES as error:
            logger.warning("Could not read %s: %s", request.url.path, str(error) or "timed out")
            raise aiohttp.ClientConnectionError(str(error)) from None


async def _whole(request: ClientRequest, send: ClientHandlerType) -> tuple[ClientResponse, KubeObject]:
    """A good answer, read as kopf will read it, or a 429, which kopf waits out."""
    async with asyncio.timeout(SILENCE_SECONDS):
        response = await send(request)
        if response.status not in (HTTPStatus.OK, HTTPStatus.TOO_MANY_REQUESTS):
            raise ApiError.refused(response.status, await response.read())
        return response, await response.json() if response.ok else {}
