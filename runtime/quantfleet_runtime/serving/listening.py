"""An HTTP server that drains as Kubernetes needs it to."""

import asyncio
import logging
import resource
import signal
import socket
import ssl
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Protocol

import uvicorn

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.server import LINGER_SECONDS
from quantfleet_runtime.serving.admission import Admission
from quantfleet_runtime.serving.budget import Budget
from quantfleet_runtime.serving.certificate import Certificate
from quantfleet_runtime.serving.connection import (
    Application,
    Connection,
    Connections,
    Refusal,
    counting_answers,
)
from quantfleet_runtime.serving.processes.group import ALONE, Activity, Group
from quantfleet_runtime.serving.tls_connection import TlsConnection

_log = logging.getLogger(__name__)

_QUIET_SECONDS = 1.0
"""After SIGTERM, this long without a request shows that the Service sends no more."""
_TICK_SECONDS = 0.1
_LULL_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 0.8
_UNSENT_BYTES = 128 << 10
"""The kernel would take megabytes for each caller that does not read, and count them against the limit."""
_KEEP_ALIVE_SECONDS = 620
"""Longer than load balancers keep an idle connection, so that they close it rather than race with us."""
_HANDSHAKE_SECONDS = 10
GOODBYE_SECONDS = 5
"""For a caller to read the end of its answer, and close. One that is idle may not, and would delay a stop."""
_BACKLOG = 2048


@dataclass(frozen=True)
class Ports:
    """One for REST and perhaps one for gRPC: both with TLS, or both without."""

    listener: socket.socket
    grpc: socket.socket | None
    certificate: Certificate | None = None


class Drained(Protocol):
    admission: Admission
    draining: bool


def every_address() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def url_of(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


def bind(host: str, port: int, *, shared: bool = False) -> socket.socket:
    """Before the model is loaded, so that a port in use is reported at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if shared:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        with suppress(AttributeError, OSError):  # Not every kernel has it.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        if host == "::":
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise Failure(
            Cause.INVALID_SPEC, f"cannot listen on {host}, port {port}: {error}; choose another host or port"
        ) from error
    return listener


async def accept(
    protocol: Callable[[], asyncio.Protocol], listener: socket.socket, context: ssl.SSLContext | None
) -> asyncio.Server:
    return await asyncio.get_running_loop().create_server(
        protocol,
        sock=listener,
        backlog=_BACKLOG,
        ssl=context,
        ssl_handshake_timeout=_HANDSHAKE_SECONDS if context else None,
        ssl_shutdown_timeout=GOODBYE_SECONDS if context else None,
    )


def _allow_every_file() -> None:
    """Container runtimes may give a soft limit of 1,024, which a burst of callers uses up."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS refuses its own hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class HttpServer:
    def __init__(
        self,
        application: Application,
        service: Drained,
        announcement: str,
        finish_seconds: int,
        refusal: Refusal | None = None,
        group: Group = ALONE,
    ) -> None:
        config = uvicorn.Config(
            counting_answers(application),
            interface="asgi3",
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=finish_seconds,
        )
        config.load()
        self._connections = Connections(config.http_protocol_class, refusal, service.admission.budget)
        config.http_protocol_class = partial(Connection, self._connections)  # type: ignore[assignment]
        self._group = group
        _allow_every_file()
        self._server = uvicorn.Server(config)
        self._service = service
        self._announcement = announcement
        self._signalled_at = 0.0
        self.listening, self.leaving, self.closing = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def serve(
        self, *listeners: socket.socket, secure: Sequence[tuple[socket.socket, ssl.SSLContext]] = ()
    ) -> None:
        serving = asyncio.create_task(self._server.serve(list(listeners)))
        while not (self._server.started or serving.done()):
            await asyncio.wait([serving], timeout=0)
        for listener, context in secure:
            await self._listen_with_tls(listener, context)
        # In place of uvicorn's own, which would stop it at once.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        _log.info("%s", self._announcement)
        self.listening.set()
        admission = self._service.admission
        while not (self._server.should_exit or self._is_drained() or serving.done()):
            await asyncio.wait([serving], timeout=_TICK_SECONDS)
            admission.budget.tick(_TICK_SECONDS)
            if self._service.draining:
                self.leaving.set()
        _log.info("Stopping, after %d pending requests", admission.pending)
        if not (self._server.should_exit or serving.done()):
            await self._stop_listening()
        self.stop()
        await ticking(serving, admission.budget)

    async def _listen_with_tls(self, listener: socket.socket, context: ssl.SSLContext) -> None:
        """uvicorn would use TLS on all of its sockets or on none, and has no timeouts for it."""
        server, connections = self._server, self._connections
        protocol = partial(TlsConnection, connections, config=server.config, server_state=server.server_state)
        server.servers.append(await accept(protocol, listener, context))

    async def _stop_listening(self) -> None:
        """A call that is on its way when a port closes is lost. Callers that are still here send their next
        when they have their answer, so answers are held back until none is on its way."""
        admission, began = self._service.admission, time.monotonic()
        admission.answering.clear()
        try:
            if began - self._activity().last_arrival < _QUIET_SECONDS:
                await briefly_until(
                    lambda: time.monotonic() - max(began, self._activity().last_arrival) > _LULL_SECONDS
                )
            for server in self._server.servers:
                server.close()
            self.closing.set()
            await briefly_until(lambda: not self._activity().listening)
            await asyncio.sleep(0.01)  # For connections that were just accepted to be set up.
        finally:
            admission.answering.set()
        await briefly_until(lambda: not self._connections.expected)

    def stop(self) -> None:
        """Takes no more connections, and finishes what is pending."""
        self._server.should_exit = True
        self.closing.set()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:  # A person at a terminal, who waits for nothing the second time.
            self._server.force_exit = self._server.should_exit
            self._server.should_exit = True
        self._signalled_at = self._signalled_at or time.monotonic()
        self._service.draining = True
        self._group.pass_on(number)

    def _activity(self) -> Activity:
        return self._group.activity(Activity(self._service.admission.last_arrival, not self.closing.is_set()))

    def _is_drained(self) -> bool:
        quiet_since = max(self._signalled_at, self._activity().last_arrival)
        deadline = min(quiet_since + _QUIET_SECONDS, self._signalled_at + LINGER_SECONDS)
        return self._service.draining and time.monotonic() > deadline


async def ticking(task: "asyncio.Task[None]", budget: Budget) -> None:
    """Awaits `task`, while slow callers are still timed."""
    while not task.done():
        await asyncio.wait([task], timeout=_TICK_SECONDS)
        budget.tick(_TICK_SECONDS)
    await task


async def briefly_until(happened: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _LONGEST_PAUSE_SECONDS
    while not happened() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
