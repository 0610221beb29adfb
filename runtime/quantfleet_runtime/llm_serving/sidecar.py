"""The pod's only open port: probes, metrics, the token and the limits, and then the engine."""

import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine
from contextlib import aclosing
from pathlib import Path
from typing import Any

import uvloop

from quantfleet_api import llm_server
from quantfleet_api.failures import Cause, Failure
from quantfleet_api.server import LIVE_PATH, METRICS_PATH, READY_PATH
from quantfleet_api.spec.server import SelfCheck
from quantfleet_runtime.core.artifact import KERNELS, read_info, require_servable
from quantfleet_runtime.llm_serving.checks import PROBES, Check, recorded
from quantfleet_runtime.llm_serving.engine import Engine, Header
from quantfleet_runtime.llm_serving.relay import Relay
from quantfleet_runtime.llm_serving.watch import Watch
from quantfleet_runtime.serving.admission import Admission, Ticket
from quantfleet_runtime.serving.asgi import (
    Receive,
    Reply,
    Send,
    json_reply,
    read_body,
    send_reply,
    unless_caller_leaves,
)
from quantfleet_runtime.serving.auth import BearerToken
from quantfleet_runtime.serving.errors import RequestError, Status
from quantfleet_runtime.serving.listening import HttpServer, url_of
from quantfleet_runtime.serving.metrics import Metrics
from quantfleet_runtime.serving.settings import Settings
from quantfleet_runtime.targets.rngd.self_check import read_prompts

_log = logging.getLogger(__name__)

_SCRAPE_SECONDS = 1.0
"""Half of what the operator waits for the whole page."""
_UNCOUNTED = ("GET", "HEAD", "OPTIONS")


def require_language_model(artifact: Path, *, simulate: bool) -> None:
    info = read_info(artifact)
    require_servable(info, simulate=simulate)
    if info.target != "RNGD":
        raise Failure(Cause.ARTIFACT_REFUSED, f"this server runs artifacts for RNGD, not for {info.target}")
    if not (simulate or (artifact / KERNELS).is_file()):
        raise Failure(Cause.ARTIFACT_REFUSED, f"the artifact has no {KERNELS}; build it again")
    _checks(artifact, SelfCheck())


def _checks(artifact: Path, options: SelfCheck) -> list[Check]:
    summary = read_info(artifact).summary
    if not summary.unscored:
        return [recorded(prompt, options.tolerance) for prompt in read_prompts(artifact)]
    if summary.task not in PROBES:
        raise Failure(Cause.UNKNOWN_FORMAT, f"this release cannot probe {summary.task}; upgrade QuantFleet")
    return [PROBES[summary.task]]


class _ByCount(Admission):
    def has_room(self) -> bool:
        # Requests generate side by side, so past ones say nothing of how long the next would wait.
        return self.pending - len(self.receiving) < self._max_pending


class Sidecar:
    """An ASGI application."""

    def __init__(self, engine: Engine, watch: Watch, metrics: Metrics, settings: Settings) -> None:
        options = settings.options
        self.admission: Admission = _ByCount(llm_server.with_defaults(options), metrics)
        self.draining = False
        self._engine, self._watch, self._metrics = engine, watch, metrics
        self._revision = (b"quantfleet-revision", settings.revision.encode())
        self._token = BearerToken() if options.token_secret_ref else None
        self._max_bytes = options.max_request_bytes
        metrics.healthy.set_function(lambda: watch.passing)

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        if reply := await self._own_reply(scope["path"]):
            await send_reply(send, reply, self._own_headers())
            return
        relay = Relay(self._engine, scope, send, self._own_headers)
        try:
            if scope["method"] in _UNCOUNTED:
                self._admit(scope)
                await unless_caller_leaves(receive, relay.run(b""))
            else:
                await self._infer(relay, scope, receive)
        except RequestError as error:
            if error.status.outcome == "error":
                self._watch.check_soon()
            if not relay.answered:
                await relay.refuse(error)

    async def _infer(self, relay: Relay, scope: dict[str, Any], receive: Receive) -> None:
        with Ticket(self.admission) as ticket:
            self._admit(scope)
            body = await read_body(receive, dict(scope["headers"]), ticket, self._max_bytes)
            self._require_checked()  # A body may take longer to arrive than an engine to restart.
            await unless_caller_leaves(receive, relay.run(body))
            if relay.failure:
                raise RequestError(relay.failure, "the engine gave no answer")
            if not relay.answered:
                raise RequestError(Status.ABANDONED, "the caller left before the answer was complete")

    def _admit(self, scope: dict[str, Any]) -> None:
        # A browser's preflight carries no credentials.
        if self._token and scope["method"] != "OPTIONS":
            self._token.require(dict(scope["headers"]).get(b"authorization", b""))
        self._require_checked()

    def _require_checked(self) -> None:
        if not self._watch.passing:
            raise RequestError(
                Status.UNAVAILABLE, "this replica's engine has not passed its self-check; retry"
            )

    def _own_headers(self) -> list[Header]:
        # The client's next request then goes to another pod.
        return [self._revision, (b"connection", b"close")] if self.draining else [self._revision]

    async def _own_reply(self, path: str) -> Reply | None:
        if path == METRICS_PATH:
            theirs = await self._engine.get(METRICS_PATH, _SCRAPE_SECONDS) or b""
            prefix = llm_server.ENGINE_METRICS_PREFIX.encode()
            page = b"".join(line + b"\n" for line in theirs.splitlines() if prefix in line)
            return Reply(
                self._metrics.render() + page, content_type=b"text/plain; version=0.0.4; charset=utf-8"
            )
        ready = self._watch.passing and not self.draining
        holds = {
            LIVE_PATH: True,
            READY_PATH: ready,
            "/health": ready,
            llm_server.CHECKED_PATH: self._watch.passing,
        }.get(path)
        return None if holds is None else json_reply({"healthy": holds}, 200 if holds else 503)


def run_sidecar(
    artifact: Path,
    settings: Settings,
    listener: socket.socket,
    engine_port: int,
    supervise: Callable[[], Coroutine[Any, Any, None]] | None = None,
) -> None:
    """Blocks until SIGTERM or SIGINT, until a new engine fails its self-check, or until `supervise` fails."""
    name, revision, simulate = settings.name, settings.revision, settings.simulate
    require_language_model(artifact, simulate=simulate)
    metrics = Metrics(name, revision)
    starts = metrics.counter(
        llm_server.ENGINE_STARTS_METRIC, "Starts of the engine that passed the self-check."
    )

    def on_started() -> None:
        starts.inc()
        platform = "furiosa_rngd_simulated" if simulate else "furiosa_rngd"
        _log.info("Serving %s (%s) on %s/v1", name, platform, url_of(listener))

    async def run() -> None:
        async with aclosing(Engine(engine_port)) as engine:
            watch = Watch(
                engine, name, _checks(artifact, settings.self_check), settings.self_check, on_started
            )
            sidecar = Sidecar(engine, watch, metrics, settings)
            waiting = "Waiting for the engine to load the model and pass its self-check"
            http = HttpServer(sidecar, sidecar, waiting, llm_server.drain_seconds(settings.options))
            serving = asyncio.create_task(http.serve(listener))
            guards = [asyncio.create_task(guard()) for guard in (watch.run, supervise) if guard]
            done, _ = await asyncio.wait([serving, *guards], return_when=asyncio.FIRST_COMPLETED)
            http.stop()
            await serving
            for task in done:
                task.result()

    uvloop.run(run())
