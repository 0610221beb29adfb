"""An HTTP server that drains as Kubernetes needs it to."""

import asyncio
import logging
import resource
import signal
import socket
import time
from contextlib import suppress
from types import FrameType
from typing import Any, Protocol

import uvicorn

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.server import LINGER_SECONDS
from quantfleet_runtime.serving.admission import Admission
from quantfleet_runtime.serving.connection import Connection

_log = logging.getLogger(__name__)

_QUIET_SECONDS = 1.0
"""After SIGTERM, this long without a request shows that the Service sends no more."""
_KEEP_ALIVE_SECONDS = 620
"""Longer than load balancers keep an idle connection, so that they close it rather than race with us."""


class Drained(Protocol):
    admission: Admission
    draining: bool


def every_address() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def url_of(listener: socket.socket, scheme: str = "http", port: int | None = None) -> str:
    host, own_port = listener.getsockname()[:2]
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port or own_port}"


def bind(host: str, port: int) -> socket.socket:
    """Before the model is loaded, so that a port in use is reported at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if host == "::":
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise Failure(
            Cause.INVALID_SPEC, f"cannot listen on {host}, port {port}: {error}; choose another host or port"
        ) from error
    return listener


def _allow_every_file() -> None:
    """Container runtimes may give a soft limit of 1,024, which a burst of callers uses up."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS refuses its own hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class HttpServer(uvicorn.Server):
    def __init__(self, application: Any, service: Drained, announcement: str, finish_seconds: int) -> None:
        super().__init__(
            uvicorn.Config(
                application,
                interface="asgi3",
                http=Connection,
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
        )
        _allow_every_file()
        self._service = service
        self._announcement = announcement
        self._signalled_at = 0.0
        self.closing = asyncio.Event()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:  # A person at a terminal, who waits for nothing the second time.
            self.force_exit = self.should_exit
            self.should_exit = True
        self._signalled_at = self._signalled_at or time.monotonic()
        self._service.draining = True

    async def main_loop(self) -> None:
        _log.info("%s", self._announcement)
        await super().main_loop()
        _log.info("Stopping, after %d pending requests", self._service.admission.pending)
        self.closing.set()

    async def on_tick(self, counter: int) -> bool:
        if self._signalled_at:
            quiet_since = max(self._signalled_at, self._service.admission.last_arrival)
            if time.monotonic() > min(quiet_since + _QUIET_SECONDS, self._signalled_at + LINGER_SECONDS):
                return True
        return await super().on_tick(counter)
