"""The served model as both protocols see it."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import Any, TypeVar

from quantfleet_runtime.core.cpus import cpu_limit
from quantfleet_runtime.serving.admission import Admission, Ticket
from quantfleet_runtime.serving.asgi import decompress, decompressing_bytes
from quantfleet_runtime.serving.auth import BearerToken
from quantfleet_runtime.serving.batcher import Batcher
from quantfleet_runtime.serving.budget import Holding
from quantfleet_runtime.serving.errors import RequestError, Status
from quantfleet_runtime.serving.health import EngineHealth
from quantfleet_runtime.serving.inference import Inference
from quantfleet_runtime.serving.metrics import Metrics
from quantfleet_runtime.serving.model import Model
from quantfleet_runtime.serving.observer import Observer
from quantfleet_runtime.serving.preprocessor import Preprocessor
from quantfleet_runtime.serving.processes.group import Group
from quantfleet_runtime.serving.settings import Settings

_T = TypeVar("_T")

STABLE_VERSION = "1"
"""Names whichever revision answers. A Service may front two, so a client that pins one would see errors."""

LOOP_BYTES = 1 << 16
"""Parsing or writing more JSON than this would hold up the event loop, so it goes to a thread."""

_SMALLER = "send less at a time, and send and ask for tensors as binary data"


class Service:
    """Made and used on the event loop."""

    def __init__(
        self, model: Model, health: EngineHealth, token: BearerToken | None, settings: Settings, group: Group
    ) -> None:
        name, revision, options = settings.name, settings.revision, settings.options
        self.name = name
        self.revision = revision
        self.token = token
        self.group = group
        self.platform = model.platform
        self.only_tls = options.only_tls
        self.access_log = options.access_log
        self.max_bytes = options.max_request_bytes
        self.draining = False
        self.metrics = Metrics(name, revision)
        self.metrics.healthy.set_function(self.live)
        self.admission = Admission(options, self.metrics, group)
        self.budget = self.admission.budget
        self._model = model
        self._health = health
        if group.size > 1:
            self.metrics.gauge("quantfleet_processes", "Processes that take requests.").set(1)
        # Twice its share, since connections are not dealt out evenly.
        cpus = math.ceil(cpu_limit() * min(1, 2 / group.size))
        self._pool = ThreadPoolExecutor(cpus, "codec")
        run = group.in_turn(model.run)
        self._batcher = Batcher(model, run, options.max_batch_size, self.metrics, health.check_soon)
        self._preprocessor = Preprocessor(model.task, self._batcher, cpus, self.budget)
        observer = Observer(model, name, revision)
        self.metrics.registry.register(observer)
        limited = self.budget.limit is not None
        self._inference = Inference(model, self._batcher, self._preprocessor, observer, limited)
        self.signature = self._inference.signature
        self.infer = self._inference.infer
        self.answer = self._inference.answer
        self.task = model.task

    def live(self) -> bool:
        return self._health.failure() is None

    def ready(self) -> bool:
        return self.live() and not self.draining

    def require_working_engine(self) -> None:
        """An engine that fails its self-check gives answers that no gate scored."""
        if not self.live():
            raise RequestError(Status.UNAVAILABLE, "this replica's engine is failing its self-check; retry")

    def authenticate(self, authorization: bytes) -> None:
        if self.token:
            self.token.require(authorization)

    def require_model(self, name: str, version: str | None) -> None:
        if name != self.name:
            raise RequestError(Status.NOT_FOUND, f"there is no model {name!r}; this is {self.name!r}")
        if version and version not in (STABLE_VERSION, self.revision):
            raise RequestError(
                Status.NOT_FOUND, f"there is no version {version!r}; use {STABLE_VERSION!r}, or name none"
            )

    def off_loop(
        self, memory: Holding, needs: int, function: Callable[..., _T], *arguments: Any
    ) -> "asyncio.Future[_T]":
        """`function` takes up to `needs` bytes while it runs, beside its request's `memory`."""

        def run() -> _T:
            with self.budget.work(needs, memory.size, "the request", _SMALLER):
                return function(*arguments)

        return asyncio.get_running_loop().run_in_executor(self._pool, run)

    async def decompress(self, body: bytes, encoding: bytes, ticket: Ticket) -> bytes:
        needs = decompressing_bytes(body, self.max_bytes)
        body = await self.off_loop(ticket.memory, needs, decompress, body, encoding, self.max_bytes)
        ticket.hold(len(body))
        return body

    def server_metadata(self) -> dict[str, Any]:
        try:
            version = metadata.version("quantfleet")
        except metadata.PackageNotFoundError:  # Run from a source tree.
            version = "unknown"
        return {
            "name": "quantfleet",
            "version": version,
            "extensions": ["binary_tensor_data", "classification"],
        }

    def model_metadata(self) -> dict[str, Any]:
        model = self._model
        return {
            "name": self.name,
            "versions": [STABLE_VERSION, self.revision],
            "platform": model.platform,
            **self.signature.describe(),
            "properties": {
                "task": model.task.name,
                "target": model.info.target,
                "recipe": model.info.summary.recipe,
                "simulated": "true" if model.platform.endswith("_simulated") else "false",
            },
        }

    def stop(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._preprocessor.stop()
        self._batcher.stop()
