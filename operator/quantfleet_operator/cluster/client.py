"""Requests to the API server, with plain dicts: the client's typed models would cost 30 MB."""

import json
import os
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from urllib.parse import urlencode
from urllib.request import getproxies

import aiohttp
import yaml
from kubernetes.aio import client, config

from quantfleet_api.failures import Cause, Failure
from quantfleet_operator import metrics
from quantfleet_operator.cluster.kinds import LEASE, MODEL, Kind
from quantfleet_operator.serving.contract import KubeObject

REQUEST_SECONDS = 10
"""The Lease counts on no write staying in flight for longer."""

_JSON = "application/json"
_METADATA_ONLY = f"{_JSON};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_PAGE = 500


class ApiError(Exception):
    """The API server said no, or with status 0, said nothing."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def stale(self) -> bool:
        """Whether the request was made from an outdated view."""
        return self.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)


async def load_configuration() -> client.Configuration:
    configuration = client.Configuration()
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
            config.load_incluster_config(client_configuration=configuration)
        else:
            await config.load_kube_config(os.environ.get("KUBECONFIG"), client_configuration=configuration)
    # The library raises TypeError for an empty file.
    except (config.ConfigException, OSError, TypeError, yaml.YAMLError) as error:
        raise Failure(Cause.INVALID_SPEC, f"no cluster to run in ({error}); set KUBECONFIG") from None
    # Trusting the environment costs a thread hop for each request, so only a proxy is worth it.
    configuration.client_session_kwargs = {"trust_env": "https" in getproxies()}
    return configuration


class Client:
    def __init__(self, configuration: client.Configuration) -> None:
        self.configuration = configuration
        self.may_write: Callable[[], bool] = lambda: True
        self._api = client.ApiClient(configuration)

    async def close(self) -> None:
        await self._api.close()

    async def get(self, kind: Kind, namespace: str | None, name: str) -> KubeObject | None:
        try:
            return await self._send("GET", kind.path(namespace, name))
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def each(
        self, kind: Kind, namespace: str | None, *, fields: str | None = None, metadata_only: bool = False
    ) -> AsyncIterator[KubeObject]:
        query = {"limit": _PAGE, "labelSelector": kind.selector, "fieldSelector": fields}
        while True:
            path = f"{kind.path(namespace)}?{urlencode({k: v for k, v in query.items() if v})}"
            page = await self._send("GET", path, accept=_METADATA_ONLY if metadata_only else _JSON)
            for item in page["items"] or ():
                yield item
            query["continue"] = page["metadata"].get("continue")
            if not query["continue"]:
                return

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

    def session(self, middleware: aiohttp.ClientMiddlewareType) -> aiohttp.ClientSession:
        """A session for kopf that reaches the API server as this client does."""

        async def authorize(
            request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
        ) -> aiohttp.ClientResponse:
            request.headers.update(await self._authorization())
            request.server_hostname = self.configuration.tls_server_name
            return await send(request)

        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._api.rest_client.ssl_context),
            middlewares=(authorize, middleware),
            proxy=self.configuration.proxy,
            **self.configuration.client_session_kwargs,
        )

    async def _authorization(self) -> dict[str, str]:
        """Asked for each request, because tokens rotate."""
        settings = await self.configuration.auth_settings()
        return {entry["key"]: entry["value"] for entry in settings.values() if entry["value"]}

    async def _write(
        self, kind: Kind, method: str, path: str, body: object, content_type: str = _JSON
    ) -> KubeObject:
        # Every write passes here, so a leader that has lost its Lease cannot finish what it began.
        if kind is not LEASE and not self.may_write():
            raise ApiError(0, "this replica does not hold the Lease")
        metrics.WRITES.labels(kind.name).inc()
        return await self._send(method, path, body, content_type=content_type)

    async def _send(
        self, method: str, path: str, body: object = None, *, accept: str = _JSON, content_type: str = _JSON
    ) -> KubeObject:
        headers = {"Accept": accept, "Content-Type": content_type, "User-Agent": "quantfleet"}
        try:
            response = await self._api.call_api(
                method,
                self.configuration.host + path,
                headers | await self._authorization(),
                body,
                _request_timeout=aiohttp.ClientTimeout(
                    total=REQUEST_SECONDS, ceil_threshold=REQUEST_SECONDS + 1
                ),
            )
            data = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise ApiError(0, f"the API server did not answer: {str(error) or 'timed out'}") from None
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            raise ApiError(response.status, _message_in(data))
        document: KubeObject = json.loads(data)
        return document


def _path_of(kind: Kind, obj: KubeObject) -> str:
    return kind.path(obj["metadata"]["namespace"], obj["metadata"]["name"])


def _message_in(data: bytes) -> str:
    try:
        return str(json.loads(data)["message"])
    except (ValueError, KeyError, TypeError):
        return data[:200].decode(errors="replace").strip()
