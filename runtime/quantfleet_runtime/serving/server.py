"""A server's life: open the artifact, prove it, listen, and drain."""

import asyncio
import gc
import logging
import signal
import socket
import time
from contextlib import ExitStack
from pathlib import Path
from types import FrameType

import uvicorn
import uvloop

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.server import DRAIN_SECONDS
from quantfleet_api.spec.server import SelfCheck, Server
from quantfleet_runtime.serving.auth import BearerToken
from quantfleet_runtime.serving.connection import Connection
from quantfleet_runtime.serving.health import Health
from quantfleet_runtime.serving.model import open_model
from quantfleet_runtime.serving.rest import RestApi
from quantfleet_runtime.serving.service import Service

_log = logging.getLogger(__name__)

_QUIET_SECONDS = 1.0
_LINGER_SECONDS = 5.0
"""Kubernetes sends SIGTERM while the pod is still being taken out of its Service. So the server goes on
accepting until requests have stopped coming for `_QUIET_SECONDS`, but no longer than this."""
_FINISH_SECONDS = int(DRAIN_SECONDS - _LINGER_SECONDS) - 3
_KEEP_ALIVE_SECONDS = 620
"""Longer than load balancers keep an idle connection, so that they close it rather than race with us."""


def serve(
    artifact: Path,
    *,
    name: str,
    revision: str,
    host: str,
    port: int,
    grpc_port: int | None,
    simulate: bool,
    self_check: SelfCheck,
    options: Server,
    devices: int = 1,
) -> None:
    """Blocks until SIGTERM or SIGINT. Accepts no connection before the self-check has passed."""
    token = BearerToken() if options.token_secret_ref else None
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(_bind(host, port))
        model = open_model(artifact, simulate=simulate, options=options, devices=devices)
        cleanup.callback(model.close)
        health = Health(model, self_check)
        health.start()
        cleanup.callback(health.stop)

        async def run() -> None:
            service = Service(model, health, token, name=name, revision=revision, options=options)
            try:
                await _listen(service, listener, grpc_port, model.platform)
            finally:
                service.stop()

        if grpc_port is not None:
            # Slow to import, so only where it is wanted, and while the self-check runs.
            import quantfleet_runtime.serving.grpc_api  # noqa: F401
        health.require_first_check()
        uvloop.run(run())


def _bind(host: str, port: int) -> socket.socket:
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


class _HttpServer(uvicorn.Server):
    def __init__(self, service: Service, announcement: str) -> None:
        super().__init__(
            uvicorn.Config(
                RestApi(service),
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
                timeout_graceful_shutdown=_FINISH_SECONDS,
            )
        )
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
            if time.monotonic() > min(quiet_since + _QUIET_SECONDS, self._signalled_at + _LINGER_SECONDS):
                return True
        return await super().on_tick(counter)


async def _listen(service: Service, listener: socket.socket, grpc_port: int | None, platform: str) -> None:
    host, port = listener.getsockname()[:2]
    shown = f"[{host}]" if ":" in host else host
    announcement = f"Serving {service.name} ({platform}) on http://{shown}:{port}"
    grpc_server = None
    if grpc_port is not None:
        from quantfleet_runtime.serving.grpc_api import start_grpc

        grpc_server, grpc_port = await start_grpc(service, host, grpc_port)
        announcement += f" and grpc://{shown}:{grpc_port}"
    http = _HttpServer(service, announcement)

    async def stop_grpc() -> None:
        await http.closing.wait()
        if grpc_server:
            await grpc_server.stop(_FINISH_SECONDS)

    # What start-up made lives for good, and walking it in every full collection would stall requests.
    gc.freeze()
    stopping = asyncio.create_task(stop_grpc())
    try:
        await http.serve([listener])
    finally:
        http.closing.set()
        await stopping
