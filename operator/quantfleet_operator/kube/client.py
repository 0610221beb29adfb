"""The operator's calls through `kubernetes.aio`, with plain dicts, one error type and one time limit."""

from collections.abc import Callable
from http import HTTPStatus
from urllib.request import getproxies

import aiohttp
import msgspec
from kubernetes.aio import client

from quantfleet_operator.kube.kinds import LEASE, MODEL, Kind
from quantfleet_operator.kube.objects import KubeObject

REQUEST_SECONDS = 10
"""The Lease counts on no write staying in flight for longer."""

_TIMEOUT = aiohttp.ClientTimeout(total=REQUEST_SECONDS, ceil_threshold=REQUEST_SECONDS + 1)
_JSON = "application/json"
_APPLY = "application/apply-patch+yaml; charset=utf-8"
"""With a charset the client takes bytes. Its own JSON spells an emoji in a way that YAML refuses."""


class ApiError(Exception):
    """The API server said no, or with status 0, said nothing."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @classmethod
    def refused(cls, status: int, body: bytes) -> "ApiError":
        try:
            return cls(status, str(msgspec.json.decode(body)["message"]))
        except (msgspec.DecodeError, KeyError, TypeError):
            return cls(status, body[:200].decode(errors="replace").strip())

    @classmethod
    def unanswered(cls, error: Exception) -> "ApiError":
        if isinstance(error, msgspec.DecodeError):
            return cls(0, f"the API server's answer cannot be read: {error}")
        return cls(0, f"the API server did not answer: {str(error) or 'timed out'}")

    @property
    def stale(self) -> bool:
        """Whether the request was made from an outdated view."""
        return self.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)


UNANSWERED = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, msgspec.DecodeError)


class Client:
    def __init__(
        self, configuration: client.Configuration, on_write: Callable[[Kind], None] = lambda _: None
    ) -> None:
        self.may_write: Callable[[], bool] = lambda: True
        self._on_write = on_write
        # Trusting the environment costs a thread hop for each request, so only a proxy is worth it.
        configuration.client_session_kwargs = {"trust_env": "https" in getproxies()}
        self.api = client.ApiClient(configuration)
        self.api.user_agent = "quantfleet"

    async def get(self, kind: Kind, namespace: str | None, name: str) -> KubeObject | None:
        try:
            return await self._call(kind, "GET", kind.path(namespace, name))
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def select(self, kind: Kind, namespace: str, fields: str = "", limit: int = 0) -> list[KubeObject]:
        found = await self._call(kind, "GET", kind.path(namespace), fieldSelector=fields, limit=str(limit))
        return found.get("items") or []

    async def create(self, kind: Kind, obj: KubeObject) -> KubeObject:
        return await self._call(kind, "POST", kind.path(obj["metadata"]["namespace"]), obj)

    async def replace(self, kind: Kind, obj: KubeObject) -> KubeObject:
        """Fails unless the object's resourceVersion is still the live one."""
        return await self._call(kind, "PUT", _path_of(kind, obj), obj)

    async def apply(self, kind: Kind, obj: KubeObject) -> KubeObject:
        path, body = _path_of(kind, obj), msgspec.json.encode(obj)
        return await self._call(kind, "PATCH", path, body, _APPLY, fieldManager="quantfleet", force="true")

    async def merge(self, kind: Kind, namespace: str, name: str, patch: KubeObject) -> KubeObject:
        path = kind.path(namespace, name)
        return await self._call(kind, "PATCH", path, patch, "application/merge-patch+json")

    async def set_status(self, resource: KubeObject, status: KubeObject) -> KubeObject:
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": resource["metadata"]["uid"]},
            {"op": "add", "path": "/status", "value": status},
        ]
        path = f"{_path_of(MODEL, resource)}/status"
        return await self._call(MODEL, "PATCH", path, patch, "application/json-patch+json")

    async def delete(self, kind: Kind, namespace: str, name: str, uid: str) -> KubeObject:
        options = {"propagationPolicy": "Background", "preconditions": {"uid": uid}}
        return await self._call(kind, "DELETE", kind.path(namespace, name), options)

    async def _call(
        self, kind: Kind, method: str, path: str, body: object = None, content_type: str = _JSON, **query: str
    ) -> KubeObject:
        if method != "GET":
            # Every write passes here, so a leader that has lost its Lease cannot finish what it began.
            if kind is not LEASE and not self.may_write():
                raise ApiError(0, "this replica does not hold the Lease")
            self._on_write(kind)
        headers = {"Accept": _JSON, "Content-Type": content_type}
        try:
            _, url, headers, _, _ = await self.api.param_serialize(
                method, path, query_params=query, header_params=headers, auth_settings=["BearerToken"]
            )
            response = await self.api.call_api(method, url, headers, body, _request_timeout=_TIMEOUT)
            data = await response.read()
            if response.status >= HTTPStatus.MULTIPLE_CHOICES:
                raise ApiError.refused(response.status, data)
            return msgspec.json.decode(data, type=KubeObject)
        except UNANSWERED as error:
            raise ApiError.unanswered(error) from None


def _path_of(kind: Kind, obj: KubeObject) -> str:
    return kind.path(obj["metadata"]["namespace"], obj["metadata"]["name"])
