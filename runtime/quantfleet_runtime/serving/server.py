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
from quantfleet_runtime.serving.certificate import FOR_GRPC, FOR_REST, Certificate
from quantfleet_runtime.serving.connection import Application, Refusal
from quantfleet_runtime.serving.grpc.api import GrpcApi
from quantfleet_runtime.serving.grpc.connections import GrpcServer
from quantfleet_runtime.serving.health import Health
from quantfleet_runtime.serving.listening import HttpServer, Ports, bind, ticking, url_of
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
            for_rest = cleanup.enter_context(bind(host, rest))
            for_grpc = None if grpc is None else cleanup.enter_context(bind(host, grpc))
            return Ports(for_rest, for_grpc, certificate)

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
    urls = [
        url_of(listener, scheme + ("s" if pair.certificate else ""))
        for pair in ports
        for scheme, listener in (("http", pair.listener), ("grpc", pair.grpc))
        if listener
    ]
    grpc = await _listen_for_grpc(service, ports)
    announcement, group = announcement or _announcement(service, urls), service.group
    application, refusal = _application(service)
    http = HttpServer(application, service, announcement, _FINISH_SECONDS, refusal, group)

    async def attend() -> None:
        await http.listening.wait()
        await group.attend(service.metrics)

    async def send_grpc_callers_away() -> None:
        await http.leaving.wait()
        grpc.send_callers_away()

    async def stop_grpc() -> None:
        await http.closing.wait()
        await grpc.stop(_FINISH_SECONDS)

    # What start-up made lives for good, and walking it in every full collection would stall requests.
    gc.freeze()
    stopping = asyncio.create_task(stop_grpc())
    beside = [asyncio.create_task(attend()), asyncio.create_task(send_grpc_callers_away())]
    try:
        await http.serve(
            *(pair.listener for pair in ports if not pair.certificate),
            secure=[
                (pair.listener, pair.certificate.context(FOR_REST)) for pair in ports if pair.certificate
            ],
        )
    finally:
        http.closing.set()
        await ticking(stopping, service.budget)
        await group.finish(_FINISH_SECONDS)
        for task in beside:
            task.cancel()


async def _listen_for_grpc(service: Service, ports: list[Ports]) -> GrpcServer:
    server = GrpcServer(GrpcApi(service), service.budget)
    for pair in ports:
        if pair.grpc:
            await server.listen(pair.grpc, pair.certificate.context(FOR_GRPC) if pair.certificate else None)
    return server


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
