"""A server's life: open the artifact, prove it, listen, and drain."""

import asyncio
import gc
import socket
from contextlib import ExitStack
from pathlib import Path

import uvloop

from quantfleet_api.server import DRAIN_SECONDS, LINGER_SECONDS
from quantfleet_runtime.serving.access_log import with_access_log
from quantfleet_runtime.serving.auth import BearerToken
from quantfleet_runtime.serving.connection import Application, Refusal
from quantfleet_runtime.serving.health import Health
from quantfleet_runtime.serving.listening import HttpServer, bind, url_of
from quantfleet_runtime.serving.model import open_model
from quantfleet_runtime.serving.rest import RestApi
from quantfleet_runtime.serving.service import Service
from quantfleet_runtime.serving.settings import Settings

_FINISH_SECONDS = DRAIN_SECONDS - LINGER_SECONDS - 3


def serve(artifact: Path, settings: Settings, host: str, port: int, grpc_port: int | None) -> None:
    """Blocks until SIGTERM or SIGINT. Accepts no connection before the self-check has passed."""
    options = settings.options
    token = BearerToken() if options.token_secret_ref else None
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(bind(host, port))
        model = open_model(artifact, simulate=settings.simulate, options=options, devices=settings.devices)
        cleanup.callback(model.close)
        health = Health(model, settings.self_check)
        health.start()
        cleanup.callback(health.stop)

        async def run() -> None:
            service = Service(model, health, token, settings)
            try:
                await _listen(service, listener, grpc_port, model.platform)
            finally:
                service.stop()

        if grpc_port is not None:
            # Slow to import, so only where it is wanted, and while the self-check runs.
            import quantfleet_runtime.serving.grpc_api  # noqa: F401
        health.require_first_check()
        uvloop.run(run())


async def _listen(service: Service, listener: socket.socket, grpc_port: int | None, platform: str) -> None:
    announcement = f"Serving {service.name} ({platform}) on {url_of(listener)}"
    grpc_server = None
    if grpc_port is not None:
        from quantfleet_runtime.serving.grpc_api import start_grpc

        grpc_server, grpc_port = await start_grpc(service, listener.getsockname()[0], grpc_port)
        announcement += f" and {url_of(listener, 'grpc', grpc_port)}"
    if service.admission.budget.limit is not None:
        announcement += f", with {service.admission.budget.total / 2**20:.0f} MiB for requests"
    rest = RestApi(service)
    application: Application = rest
    refusal: Refusal | None = rest.refusal
    if service.access_log:  # It must see the requests that a full queue refuses, too.
        application, refusal = with_access_log(rest, service.token, rest.route_of), None
    http = HttpServer(
        application, service, announcement, _FINISH_SECONDS, refusal, lambda: service.has_grpc_callers
    )

    async def stop_grpc() -> None:
        await http.closing.wait()
        if grpc_server:
            await grpc_server.stop(_FINISH_SECONDS)

    # What start-up made lives for good, and walking it in every full collection would stall requests.
    gc.freeze()
    stopping = asyncio.create_task(stop_grpc())
    try:
        await http.serve(listener)
    finally:
        http.closing.set()
        await stopping
