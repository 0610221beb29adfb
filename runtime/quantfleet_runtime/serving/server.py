"""A server's life: open the artifact, prove it, listen, and drain."""

import asyncio
import gc
from contextlib import ExitStack
from pathlib import Path

import uvloop

from quantfleet_api.server import DRAIN_SECONDS, LINGER_SECONDS
from quantfleet_api.spec.server import Server
from quantfleet_runtime.core.cpus import cpu_limit
from quantfleet_runtime.serving.access_log import with_access_log
from quantfleet_runtime.serving.auth import BearerToken
from quantfleet_runtime.serving.budget import Budget
from quantfleet_runtime.serving.certificate import Certificate
from quantfleet_runtime.serving.connection import Application, Refusal
from quantfleet_runtime.serving.health import Health
from quantfleet_runtime.serving.listening import HttpServer, Ports, bind, url_of
from quantfleet_runtime.serving.metrics import CERTIFICATE_METRIC
from quantfleet_runtime.serving.model import open_model
from quantfleet_runtime.serving.processes.count import Wanted, count_processes, wanted_processes
from quantfleet_runtime.serving.processes.group import ALONE
from quantfleet_runtime.serving.processes.owner import Owner
from quantfleet_runtime.serving.rest import RestApi
from quantfleet_runtime.serving.service import Service
from quantfleet_runtime.serving.settings import Settings

_FINISH_SECONDS = DRAIN_SECONDS - LINGER_SECONDS - 3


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
    processes = wanted_processes()
    with ExitStack() as cleanup:

        def reserve(rest: int, grpc: int | None, certificate: Certificate | None = None) -> Ports:
            if grpc is not None and processes != 1:  # grpc would share the port with any other server.
                grpc = cleanup.enter_context(bind(host, grpc)).getsockname()[1]
            return Ports(cleanup.enter_context(bind(host, rest)), grpc, certificate)

        ports = [reserve(port, grpc_port, certificate)]
        if options.tls and plain_ports:
            ports.append(reserve(plain_ports[0], None if options.only_tls else plain_ports[1]))
        model = open_model(artifact, simulate=settings.simulate, options=options, devices=settings.devices)
        cleanup.callback(model.close)
        health = Health(model, settings.self_check)
        health.start()
        cleanup.callback(health.stop)

        async def run() -> None:
            group = ALONE
            if (size := _size(processes, options)) > 1:
                group = Owner(size, model, health, settings, ports)
                cleanup.callback(group.close)
                await group.start()
            await listen(Service(model, health, token, settings, group), ports)

        if grpc_port is not None:
            # Slow to import, so only where it is wanted, and while the self-check runs.
            import quantfleet_runtime.serving.grpc_api  # noqa: F401
        health.require_first_check()
        uvloop.run(run())


def _size(wanted: Wanted, options: Server) -> int:
    if wanted == 1:
        return 1
    alone = Budget.of_container(options.request_timeout_milliseconds / 1000)
    return count_processes(wanted, cpu_limit(), alone.limit, alone.idle, options.max_request_bytes)


async def listen(service: Service, ports: list[Ports], announcement: str | None = None) -> None:
    """One process's part, until it has drained. By default it announces the whole server."""
    following = asyncio.create_task(_follow(ports[0].certificate, service))
    try:
        await _listen(service, ports, announcement)
    finally:
        following.cancel()
        service.stop()


async def _follow(certificate: Certificate | None, service: Service) -> None:
    if certificate:
        expiry = service.metrics.gauge(CERTIFICATE_METRIC, "When the certificate in use expires.")
        expiry.set_function(lambda: certificate.pair.expires)
        await certificate.follow()


async def _listen(service: Service, ports: list[Ports], announcement: str | None) -> None:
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
    announcement, group = announcement or _announcement(service, urls), service.group
    application, refusal = _application(service)
    http = HttpServer(
        application, service, announcement, _FINISH_SECONDS, refusal, lambda: service.has_grpc_callers, group
    )

    async def attend() -> None:
        await http.listening.wait()
        await group.attend(service.metrics)

    async def stop_grpc() -> None:
        await http.closing.wait()
        if grpc_server:
            await grpc_server.stop(_FINISH_SECONDS)

    # What start-up made lives for good, and walking it in every full collection would stall requests.
    gc.freeze()
    stopping, attending = asyncio.create_task(stop_grpc()), asyncio.create_task(attend())
    try:
        await http.serve(
            *(pair.listener for pair in ports if not pair.certificate),
            secure=[(pair.listener, pair.certificate.context()) for pair in ports if pair.certificate],
        )
    finally:
        http.closing.set()
        await stopping
        await group.finish(_FINISH_SECONDS)
        attending.cancel()


def _announcement(service: Service, urls: list[str]) -> str:
    text, processes = (
        f"Serving {service.name} ({service.platform}) on {' and '.join(urls)}",
        service.group.size,
    )
    if processes > 1:
        text += f", in {processes} processes"
    if service.budget.limit is not None:
        text += f", with {service.budget.total * processes / 2**20:.0f} MiB for requests"
    return text


def _application(service: Service) -> tuple[Application, Refusal | None]:
    rest = RestApi(service)
    application = rest.only_over_tls if service.only_tls else rest
    if service.access_log:  # It must see the requests that a full queue refuses, too.
        return with_access_log(application, service.token, rest.route_of), None
    return application, rest.refusal
