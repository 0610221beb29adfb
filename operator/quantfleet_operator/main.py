"""Puts the operator together and has kopf run it."""

import asyncio
import contextlib
import gc
import os
import sys
import uuid
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import aiohttp
import kopf
import uvloop
import yaml
from aiohttp import web
from pydantic import ValidationError

from quantfleet_api.failures import Cause, Failure
from quantfleet_operator.control import handlers, logs, metrics, probes
from quantfleet_operator.control.access import wait_for_access
from quantfleet_operator.control.controller import Controller
from quantfleet_operator.control.lease import Lease
from quantfleet_operator.control.metrics_page import MetricsPage
from quantfleet_operator.control.scraper import Scraper
from quantfleet_operator.control.watches import Watches
from quantfleet_operator.kube.client import Client
from quantfleet_operator.kube.credentials import load_configuration
from quantfleet_operator.kube.kinds import MODEL
from quantfleet_operator.settings import Settings

_DEEPEST_NESTING = 10_000
"""What the API server admits. A page that holds one such object must still be read, for the others."""


def run(settings_file: Path | None, namespaces: Sequence[str]) -> None:
    settings = load_settings(settings_file)
    logs.configure(settings.log_format, settings.log_level)
    tune_python()
    uvloop.run(_operate(settings, sorted(set(namespaces))))


def tune_python() -> None:
    sys.setrecursionlimit(sys.getrecursionlimit() + _DEEPEST_NESTING)
    # Most garbage is decoded JSON, which has no cycles, so the collector may come seldom.
    gc.freeze()
    gc.set_threshold(20_000)


def load_settings(path: Path | None) -> Settings:
    """The file's settings over those of a default installation of the chart."""
    try:
        version = metadata.version("quantfleet")
    except metadata.PackageNotFoundError:
        version = "latest"
    images = {name: f"quantfleet-{name}:{version}" for name in ("build", "serve", "warboy", "rngd")}
    defaults = {"images": images, "storeUrl": "http://quantfleet-store.quantfleet-system.svc:5000"}
    try:
        written = (yaml.safe_load(path.read_text()) if path else None) or {}
        if not isinstance(written, dict):
            raise ValueError("it must hold a mapping")
        if unknown := written.keys() - {field.alias for field in Settings.model_fields.values()}:
            raise ValueError(f"there is no setting {', '.join(sorted(map(str, unknown)))}")
        return Settings.model_validate(defaults | written)
    except ValidationError as error:
        found = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise Failure(Cause.INVALID_SPEC, f"{path}: {found}") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise Failure(Cause.INVALID_SPEC, f"{path}: {error}") from None


async def _operate(settings: Settings, namespaces: Sequence[str]) -> None:
    client = Client(await load_configuration(), lambda kind: metrics.WRITES.labels(kind.name).inc())
    # A compressed page could be of any size, and a kept connection would delay a pod's drain.
    connector = aiohttp.TCPConnector(force_close=True, limit=256)
    session = aiohttp.ClientSession(
        connector=connector, auto_decompress=False, headers={"Accept-Encoding": "identity"}
    )
    controller = Controller(client, Scraper(session), settings)
    watches = Watches(controller.cache, namespaces, client.api.configuration.host)
    has_access, ended = asyncio.Event(), asyncio.Event()
    working: asyncio.Future[None] = asyncio.Future()

    async def work() -> None:
        async with contextlib.AsyncExitStack() as stack:
            lease = None
            if settings.lease:
                # The kubelet runs one container of a pod at a time, so a restarted one may lead on at once.
                lease = Lease(client, settings.lease, os.environ.get("POD_NAME") or str(uuid.uuid4()))
                client.may_write = lease.held
                stack.push_async_callback(lease.release)
            # The probes answer before the API server does, or an outage would restart the operator.
            if settings.http_port is not None:
                runner = web.AppRunner(_endpoints(controller, watches, client.may_write), access_log=None)
                await runner.setup()
                stack.push_async_callback(runner.cleanup)
                await web.TCPSite(runner, settings.http_host or None, settings.http_port).start()
            await wait_for_access(client, namespaces)
            has_access.set()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(controller.run(lambda: client.may_write() and watches.current()))
                if lease:
                    tasks.create_task(lease.run())

    registry = handlers.watching(client.api, watches, has_access.wait)

    @kopf.on.startup(registry=registry)
    async def start(**_: Any) -> None:
        nonlocal working
        working = asyncio.create_task(work())
        working.add_done_callback(lambda _: ended.set())

    @kopf.on.cleanup(registry=registry)
    async def stop(**_: Any) -> None:
        await controller.drain()
        working.cancel()
        await asyncio.wait([working])

    async with client.api, session:
        await handlers.run_kopf(registry, namespaces, ended)
    if working.done() and not working.cancelled():
        working.result()


def _endpoints(controller: Controller, watches: Watches, leads: Callable[[], bool]) -> web.Application:
    metrics.LEADER.set_function(leads)
    metrics.SEES_CLUSTER.set_function(watches.current)
    metrics.NAMESPACES_LEFT_OUT.set_function(lambda: len(controller.cache.closed))
    metrics.QUEUE_DEPTH.set_function(lambda: len(controller.queue) if leads() else 0)
    metrics.BUILDS_RUNNING.set_function(lambda: controller.slots.running if leads() else 0)
    metrics.BUILDS_QUEUED.set_function(lambda: controller.slots.queued if leads() else 0)
    page = MetricsPage()
    return probes.application(watches, lambda: page.render(controller.cache.all(MODEL) if leads() else ()))
