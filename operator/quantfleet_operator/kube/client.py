"""Requests to the API server, with plain dicts. The `kubernetes` client only supplies the credentials."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from http import HTTPStatus
from urllib.parse import urlencode
from urllib.request import getproxies

import aiohttp
import msgspec
from kubernetes.aio import client
from kubernetes.aio.client.rest import RESTClientObject
from yarl import URL

from quantfleet_operator.control import metrics
from quantfleet_operator.control.debounce import Beat
from quantfleet_operator.kube.kinds import LEASE, MODEL, Kind
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.kube.wire import Change, Page, read_object, read_page

REQUEST_SECONDS = 10
"""The Lease counts on no write staying in flight for longer."""

_WATCH_SECONDS = 20
SILENCE_SECONDS = _WATCH_SECONDS + 5
"""The API server is asked to end each watch sooner, so a connection that is silent this long is dead."""

_JSON = "application/json"
_PAGE = 250
_BUFFER_BYTES = 1 << 20
_BEHIND_BYTES = _BUFFER_BYTES // 4
_ARRIVAL_SECONDS = 0.002
_BRIEF = aiohttp.ClientTimeout(total=REQUEST_SECONDS, ceil_threshold=REQUEST_SECONDS + 1)
_LASTING = aiohttp.ClientTimeout(connect=REQUEST_SECONDS, sock_read=SILENCE_SECONDS)


class ApiError(Exception):
    """The API server said no, or with status 0, said nothing."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def stale(self) -> bool:
        """Whether the request was made from an outdated view."""
        return self.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)


class Client:
    def __init__(self, configuration: client.Configuration) -> None:
        self.may_write: Callable[[], bool] = lambda: True
        self.beat = Beat()
        self._configuration = configuration
        self._session = aiohttp.ClientSession(
            # Each watch holds a connection, and there may be many namespaces.
            connector=aiohttp.TCPConnector(limit=0, ssl=RESTClientObject(configuration).ssl_context),
            read_bufsize=_BUFFER_BYTES,
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=configuration.proxy,
            # Trusting the environment costs a thread hop for each request, so only a proxy is worth it.
            trust_env="https" in getproxies(),
        )

    async def close(self) -> None:
        await self._session.close()

    async def get(self, kind: Kind, namespace: str | None, name: str) -> KubeObject | None:
        try:
            return _read(await self._send("GET", kind.path(namespace, name)), kind)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def select(self, kind: Kind, namespace: str | None, fields: str) -> list[KubeObject]:
        pages = self.pages(kind, namespace, fields, _BRIEF)
        return [_read(item, kind) async for page in pages for item in page.items or ()]

    async def pages(
        self, kind: Kind, namespace: str | None, fields: str = "", patience: aiohttp.ClientTimeout = _LASTING
    ) -> AsyncIterator[Page]:
        """All of one instant, which is no earlier than this call."""
        query = {"limit": _PAGE, "fieldSelector": fields}
        while True:
            data = await self._send("GET", _collection(kind, namespace, query), patience=patience)
            with _as_api_error():
                page = read_page(data)
            yield page
            if not page.metadata.rest:
                return
            query["continue"] = page.metadata.rest

    async def watch(self, kind: Kind, namespace: str | None, version: str) -> AsyncIterator[list[Change]]:
        """The changes after `version`, gathered by the beat. An empty first batch says that it is open."""
        query = {
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": _WATCH_SECONDS,
        }
        with _as_api_error():
            async with await self._open("GET", _collection(kind, namespace, query), _LASTING) as response:
                yield []
                rest = b""
                while chunk := await response.content.readany():
                    # A watch that is behind waits for no beat.
                    await _let_gather(response, self.beat.until_next() if len(chunk) < _BEHIND_BYTES else 0)
                    *lines, rest = b"".join((rest, chunk, response.content.read_nowait())).split(b"\n")
                    changes = [Change(line) for line in lines]
                    if changes and changes[-1].type == "ERROR":
                        status = changes[-1].read()
                        raise ApiError(status.get("code", 0), status.get("message", "the watch failed"))
                    self.beat.count(len(changes))
                    yield changes
                if rest:
                    raise ApiError(0, "the watch ended in the middle of a line")

    async def create(self, kind: Kind, obj: KubeObject) -> KubeObject:
        return await self._write(kind, "POST", kind.path(obj["metadata"]["namespace"]), obj)

    async def replace(self, kind: Kind, obj: KubeObject) -> KubeObject:
        """Fails unless the object's resourceVersion is still the live one."""
        return await self._write(kind, "PUT", _path_of(kind, obj), obj)

    async def apply(self, kind: Kind, obj: KubeObject) -> KubeObject:
        path = f"{_path_of(kind, obj)}?fieldManager=quantfleet&force=true"
        return await self._write(kind, "PATCH", path, obj, "application/apply-patch+yaml")

    async def merge(self, kind: Kind, namespace: str, name: str, patch: KubeObject) -> KubeObject:
        return await self._write(
            kind, "PATCH", kind.path(namespace, name), patch, "application/merge-patch+json"
        )

    async def set_status(self, resource: KubeObject, status: KubeObject) -> KubeObject:
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": resource["metadata"]["uid"]},
            {"op": "add", "path": "/status", "value": status},
        ]
        path = f"{_path_of(MODEL, resource)}/status"
        return await self._write(MODEL, "PATCH", path, patch, "application/json-patch+json")

    async def delete(self, kind: Kind, namespace: str, name: str, uid: str) -> KubeObject:
        options = {"propagationPolicy": "Background", "preconditions": {"uid": uid}}
        return await self._write(kind, "DELETE", kind.path(namespace, name), options)

    async def _write(
        self, kind: Kind, method: str, path: str, body: object, content_type: str = _JSON
    ) -> KubeObject:
        # Every write passes here, so a leader that has lost its Lease cannot finish what it began.
        if kind is not LEASE and not self.may_write():
            raise ApiError(0, "this replica does not hold the Lease")
        metrics.WRITES.labels(kind.name).inc()
        return _read(await self._send(method, path, msgspec.json.encode(body), content_type), kind)

    async def _send(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        content_type: str = _JSON,
        patience: aiohttp.ClientTimeout = _BRIEF,
    ) -> bytes:
        with _as_api_error():
            response = await self._open(method, path, patience, body, content_type)
            return await response.read()

    async def _open(
        self,
        method: str,
        path: str,
        patience: aiohttp.ClientTimeout,
        body: bytes | None = None,
        content_type: str = _JSON,
    ) -> aiohttp.ClientResponse:
        headers = {
            "Accept": _JSON,
            "Accept-Encoding": "identity",
            "Content-Type": content_type,
            "User-Agent": "quantfleet",
        }
        # Asked for each request, because tokens rotate.
        credentials = await self._configuration.auth_settings()
        response = await self._session.request(
            method,
            URL(self._configuration.host + path, encoded=True),
            data=body,
            headers=headers
            | {entry["key"]: entry["value"] for entry in credentials.values() if entry["value"]},
            timeout=patience,
            server_hostname=self._configuration.tls_server_name,
        )
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            raise ApiError(response.status, _message_in(await response.read()))
        return response


async def _let_gather(response: aiohttp.ClientResponse, seconds: float) -> None:
    """Waits while the kernel holds back what arrives. Waking for each change costs more than reading it."""
    transport = response.connection and response.connection.transport

    def wake_for(size: int) -> None:
        # The socket may have closed meanwhile, and a sandbox may lack the option.
        with contextlib.suppress(OSError):
            if transport and (sock := transport.get_extra_info("socket")):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)

    wake_for(_BEHIND_BYTES)
    try:
        await asyncio.sleep(seconds)
    finally:
        wake_for(1)
    await asyncio.sleep(_ARRIVAL_SECONDS)


@contextlib.contextmanager
def _as_api_error() -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, OSError) as error:
        raise ApiError(0, f"the API server did not answer: {str(error) or 'timed out'}") from None
    except msgspec.DecodeError as error:
        raise ApiError(0, f"the API server's answer cannot be read: {error}") from None


def _read(data: bytes | msgspec.Raw, kind: Kind) -> KubeObject:
    with _as_api_error():
        return read_object(data, kind)


def _collection(kind: Kind, namespace: str | None, query: dict[str, object]) -> str:
    query = {**query, "labelSelector": kind.selector}
    return f"{kind.path(namespace)}?{urlencode({name: value for name, value in query.items() if value})}"


def _path_of(kind: Kind, obj: KubeObject) -> str:
    return kind.path(obj["metadata"]["namespace"], obj["metadata"]["name"])


def _message_in(data: bytes) -> str:
    try:
        return str(msgspec.json.decode(data)["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return data[:200].decode(errors="replace").strip()
