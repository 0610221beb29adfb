"""Puts the operator together and runs it until it is told to stop."""

import asyncio
import contextlib
import gc
import os
import signal
import sys
import uuid
from collections.abc import Callable, Coroutine, Sequence
from http import HTTPStatus
from importlib import metadata
from pathlib import Path
from typing import Any

import aiohttp
import uvloop
import yaml
from aiohttp import web
from pydantic import ValidationError

from quantfleet_api.failures import Cause, Failure
from quantfleet_operator.control import logs, metrics, probes
from quantfleet_operator.control.controller import Controller
from quantfleet_operator.control.lease import Lease
from quantfleet_operator.control.metrics_page import MetricsPage
from quantfleet_operator.control.scraper import Scraper
from quantfleet_operator.control.watches import Watches
from quantfleet_operator.kube.client import ApiError, Client
from quantfleet_operator.kube.credentials import load_configuration
from quantfleet_operator.kube.kinds import MODEL
from quantfleet_operator.kube.wire import DEEPEST_NESTING
from quantfleet_operator.settings import Settings


def run(settings_file: Path | None, namespaces: Sequence[str]) -> None:
    settings = load_settings(settings_file)
    logs.configure(settings.log_format, settings.log_level)
    sys.setrecursionlimit(sys.getrecursionlimit() + DEEPEST_NESTING)
    # Nearly all garbage is decoded JSON, which has no cycles, so the collector may come seldom.
    gc.freeze()
    gc.set_threshold(20_000)
    uvloop.run(_operate(settings, sorted(set(namespaces))))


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
    told_to_stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, told_to_stop.set)
    async with contextlib.AsyncExitStack() as stack:
        client = Client(await load_configuration())
        stack.push_async_callback(client.close)
        await _require_access(client, namespaces)

        # A compressed page could be of any size, and a kept connection would delay a pod's drain.
        connector = aiohttp.TCPConnector(force_close=True, limit=256)
        session = aiohttp.ClientSession(
            connector=connector, auto_decompress=False, headers={"Accept-Encoding": "identity"}
        )
        controller = Controller(client, Scraper(await stack.enter_async_context(session)), settings)
        watches = Watches(client, controller.cache, namespaces)
        duties = [watches.run(), controller.run(lambda: client.may_write() and watches.current())]
        if settings.lease:
            # The kubelet runs one container of a pod at a time, so a restarted one may lead on at once.
            lease = Lease(client, settings.lease, os.environ.get("POD_NAME") or str(uuid.uuid4()))
            client.may_write = lease.held
            duties.append(lease.run())
            stack.push_async_callback(lease.release)
        page = _export(controller, client.may_write, watches.current)
        if settings.http_port is not None:
            runner = web.AppRunner(
                probes.application(watches.current, watches.in_touch, page), access_log=None
            )
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, settings.http_host or None, settings.http_port).start()
        await _until_first_ends(controller, *duties, told_to_stop.wait())


async def _until_first_ends(controller: Controller, *duties: Coroutine[Any, Any, object]) -> None:
    tasks = [asyncio.create_task(duty) for duty in duties]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    await controller.drain()
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    for task in done:
        task.result()


async def _require_access(client: Client, namespaces: Sequence[str]) -> None:
    """One namespace is enough to start with. The watches report the others."""
    scopes: Sequence[str | None] = namespaces or [None]
    for namespace in scopes:
        try:
            # One page: a selector that matches nothing would make the API server read the whole fleet.
            await anext(client.pages(MODEL, namespace))
            return
        except ApiError as error:
            if error.stale:
                message = "the cluster has no QuantizedModel CRD; run `quantfleet crd | kubectl apply -f -`"
                raise Failure(Cause.TOOL_MISSING, message) from None
            if error.status != HTTPStatus.FORBIDDEN or namespace == scopes[-1]:
                raise Failure(Cause.INVALID_SPEC, f"cannot list QuantizedModels: {error}") from None


def _export(
    controller: Controller, leads: Callable[[], bool], sees_cluster: Callable[[], bool]
) -> Callable[[], bytes]:
    """Returns what makes the metrics page."""
    metrics.LEADER.set_function(leads)
    metrics.SEES_CLUSTER.set_function(sees_cluster)
    metrics.NAMESPACES_LEFT_OUT.set_function(lambda: len(controller.cache.closed))
    metrics.QUEUE_DEPTH.set_function(lambda: len(controller.queue) if leads() else 0)
    metrics.BUILDS_RUNNING.set_function(lambda: controller.slots.running if leads() else 0)
    metrics.BUILDS_QUEUED.set_function(lambda: controller.slots.queued if leads() else 0)
    page = MetricsPage()
    return lambda: page.render(controller.cache.all(MODEL) if leads() else ())
