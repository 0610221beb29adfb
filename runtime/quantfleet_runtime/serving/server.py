"""A server's life: open the artifact, prove it, listen, and drain."""

import asyncio
import gc
import socket
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import uvloop

from quantfleet_api.server import DRAIN_SECONDS, LINGER_SECONDS
from quantfleet_runtime.serving.access_log import with_access_log
from quantfleet_runtime.serving.auth import BearerToken
from quantfleet_runtime.serving.certificate import Certificate
from quantfleet_runtime.serving.connection import Application, Refusal
from quantfleet_runtime.serving.health import Health
from quantfleet_runtime.serving.listening import HttpServer, bind, url_of
from quantfleet_runtime.serving.model import open_model
from quantfleet_runtime.serving.rest import RestApi
from quantfleet_runtime.serving.service import Service
from quantfleet_runtime.serving.settings import Settings

_FINISH_SECONDS = DRAIN_SECONDS - LINGER_SECONDS - 3


@dataclass(frozen=True)
class _Ports:
    """One for REST and perhaps one for gRPC: both with TLS, or both without."""

    listener: socket.socket
    grpc: int | None
    certificate: Certificate | None = None


def serve(
    artifact: Path,
    settings: Settings,
    host: str,
    port: int,
    grpc_port: int | None,
    plain_ports: tuple[int, int] | None = None,
) -> None:
    """Blocks until SIGTERM or SIGINT. Accepts no connection before the self-check has passed.

    With TLS, `port` and `grpc_port` speak it. A pod then has `plain_ports` too: for its probes and metrics,
    and for callers if the options allow that.
    """
    options = settings.options
    token = BearerToken() if options.token_secret_ref else None
    certificate = Certificate() if options.tls else None
    with ExitStack() as cleanup:
        ports = [_Ports(cleanup.enter_context(bind(host, port)), grpc_port, certificate)]
        if options.tls and plain_ports:
            plain_grpc = None if options.only_tls else plain_ports[1]
            ports.append(_Ports(cleanup.enter_context(bind(host, plain_ports[0])), plain_grpc))
        model = open_model(artifact, simulate=settings.simulate, options=options, devices=settings.devices)
        cleanup.callback(model.close)
        health = Health(model, settings.self_check)
        health.start()
        cleanup.callback(health.stop)

        async def run() -> None:
            service = Service(model, health, token, settings)
            following = asyncio.create_task(_follow(certificate, service))
            try:
                await _listen(service, ports, model.platform)
            finally:
                following.cancel()
                service.stop()

        if grpc_port is not None:
            # Slow to import, so only where it is wanted, and while the self-check runs.
            import quantfleet_runtime.serving.grpc_api  # noqa: F401
        health.require_first_check()
        uvloop.run(run())


async def _follow(certificate: Certificate | None, service: Service) -> None:
    if certificate:
        name = "quantfleet_certificate_expiry_timestamp_seconds"
        expiry = service.metrics.gauge(name, "When the certificate in use expires.")
        expiry.set_function(lambda: certificate.pair.expires)
        await certificate.follow()


async def _listen(service: Service, ports: list[_Ports], platform: str) -> None:
    urls, grpc_server = [], None
    for pair in ports:
        secure = "s" if pair.certificate else ""
        urls.append(url_of(pair.listener, f"http{secure}"))
        if pair.grpc is not None:
            from quantfleet_runtime.serving import grpc_api

            grpc_server = grpc_server or grpc_api.new_server(service)
            bound = grpc_api.add_port(
                grpc_server, pair.listener.getsockname()[0], pair.grpc, pair.certificate
            )
            urls.append(url_of(pair.listener, f"grpc{secure}", bound))
    if grpc_server:
        await grpc_server.start()
    announcement = f"Serving {service.name} ({platform}) on {' and '.join(urls)}"
    if service.admission.budget.limit is not None:
        announcement += f", with {service.admission.budget.total / 2**20:.0f} MiB for requests"
    application, refusal = _application(service)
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
        await http.serve(
            *(pair.listener for pair in ports if not pair.certificate),
            secure=[(pair.listener, pair.certificate.context()) for pair in ports if pair.certificate],
        )
    finally:
        http.closing.set()
        await stopping


def _application(service: Service) -> tuple[Application, Refusal | None]:
    rest = RestApi(service)
    application = rest.only_over_tls if service.only_tls else rest
    if service.access_log:  # It must see the requests that a full queue refuses, too.
        return with_access_log(application, service.token, rest.route_of), None
    return application, rest.refusal
