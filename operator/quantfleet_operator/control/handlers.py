"""What kopf is given: its settings, a login, and one event handler for each kind.

Event handlers are the only kind for which kopf writes nothing: no finalizer and no annotation. They fill
the cache and no more, because a child's event must wake its owner, and kopf retries none of them.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import aiohttp
import kopf
from kubernetes.aio.client import ApiClient

from quantfleet_api import GROUP
from quantfleet_operator.control.watches import SILENCE_SECONDS, WATCH_SECONDS, Watches
from quantfleet_operator.kube.client import REQUEST_SECONDS
from quantfleet_operator.kube.kinds import WATCHED, Kind


class _NoDiffBase(kopf.DiffBaseStorage):
    """kopf would copy each event's object for a diff, which no event handler gets."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    store = fetch


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.peering.standalone = True
    settings.scanning.disabled = True
    settings.posting.enabled = False
    # kopf removes its finalizer where no handler needs it, and by default that is any kopf operator's.
    settings.persistence.finalizer = f"{GROUP}/never-set"
    settings.persistence.diffbase_storage = _NoDiffBase()
    settings.persistence.progress_storage = kopf.MultiProgressStorage([])
    # kopf keeps a task for each object that has had an event within this time.
    settings.queueing.idle_timeout = 0.1
    settings.networking.connect_timeout = REQUEST_SECONDS
    # Without end, since kopf stops when they run out.
    settings.networking.error_backoffs = iter(lambda: random.uniform(1, 3), None)
    settings.watching.chunk_size = 250
    settings.watching.server_timeout = WATCH_SECONDS
    settings.watching.inactivity_timeout = SILENCE_SECONDS
    settings.watching.reconnect_backoff = 1
    for kind in WATCHED:
        if kind.selector:
            settings.watching.label_selectors[kind.api_version, kind.plural] = kind.selector
    return settings


def on_every_kind(registry: kopf.OperatorRegistry, handler: Callable[..., Awaitable[None]]) -> None:
    """The handler gets the kind as `param`."""
    for kind in WATCHED:
        kopf.on.event(kind.api_version, kind.plural, id=kind.plural, param=kind, registry=registry)(handler)


def watching(
    api: ApiClient, watches: Watches, may_begin: Callable[[], Awaitable[object]]
) -> kopf.OperatorRegistry:
    """Handlers that feed `watches`. kopf makes no request before `may_begin` returns."""
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.AiohttpSession:
        await may_begin()
        return kopf.AiohttpSession(server=api.configuration.host, aiohttp_session=_session(api, watches))

    async def receive(event: Any, param: Kind, **_: Any) -> None:
        watches.receive(param, event["type"], event["object"])

    on_every_kind(registry, receive)
    return registry


async def run_kopf(
    registry: kopf.OperatorRegistry, namespaces: Sequence[str], stop: asyncio.Event | None = None
) -> None:
    """Until SIGTERM or SIGINT arrives, or `stop` is set."""
    scope: dict[str, Any] = {"namespaces": namespaces} if namespaces else {"clusterwide": True}
    await kopf.operator(registry=registry, settings=_settings(), stop_flag=stop, **scope)


def _session(api: ApiClient, watches: Watches) -> aiohttp.ClientSession:
    """With the credentials of the `kubernetes` client, which keeps them fresh."""
    configuration = api.configuration

    async def authorize(
        request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        if token := await configuration.get_api_key_with_prefix("BearerToken"):
            request.headers["Authorization"] = token
        request.server_hostname = configuration.tls_server_name
        return await send(request)

    return aiohttp.ClientSession(
        # Each watch holds a connection, and there may be many namespaces.
        connector=aiohttp.TCPConnector(limit=0, ssl=api.rest_client.ssl_context),
        headers={"User-Agent": api.user_agent, "Accept-Encoding": "identity"},
        middlewares=(watches, authorize),
        proxy=configuration.proxy,
        # A line of a watch may be twice this long, which is more than the API server stores.
        read_bufsize=1 << 21,
        **configuration.client_session_kwargs,
    )
