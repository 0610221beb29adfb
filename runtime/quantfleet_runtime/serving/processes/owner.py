"""The process that has the engine. It starts the fronts, runs their batches, and replaces one that ends."""

import asyncio
import logging
import os
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.server import PROCESSES_VARIABLE
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.serving.budget import Budget
from quantfleet_runtime.serving.health import Health
from quantfleet_runtime.serving.listening import Ports
from quantfleet_runtime.serving.logs import logs_as_json
from quantfleet_runtime.serving.metrics import Metrics
from quantfleet_runtime.serving.model import Model
from quantfleet_runtime.serving.processes.board import OWNER, Board, board_bytes
from quantfleet_runtime.serving.processes.child import Child
from quantfleet_runtime.serving.processes.group import Activity, Group, Run
from quantfleet_runtime.serving.processes.link import LinkClosedError
from quantfleet_runtime.serving.processes.orders import Address, Listen, ModelFacts, Prepare
from quantfleet_runtime.serving.processes.totals import Totals, render_with
from quantfleet_runtime.serving.processes.turns import Turns
from quantfleet_runtime.serving.settings import Settings

_log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
_REFRESH_SECONDS = 1.0
"""What a front counted since is lost with it."""
_RESTART_SECONDS = 1.0
_SCRAPE_SECONDS = 2.0
"""A front that takes longer is reported as it last was."""
_LEAST_HANG_SECONDS = 5


class Owner(Group):
    """Made on the event loop, once the model has passed its self-check."""

    def __init__(
        self, size: int, model: Model, health: Health, settings: Settings, ports: Sequence[Ports]
    ) -> None:
        self.size = size
        self._health, self._ports = health, ports
        self._hang_seconds = max(settings.self_check.timeout_seconds, _LEAST_HANG_SECONDS)
        self._loop = asyncio.get_running_loop()
        self._turns = Turns(model.workers)
        self._board_file = tempfile.TemporaryFile(dir="/dev/shm")  # noqa: SIM115
        self._board_file.truncate(board_bytes(size))
        self._board = Board(self._board_file.fileno(), OWNER)
        self._board.enter(OWNER, os.getpid())
        facts = ModelFacts(
            *(model.artifact, model.info, model.engine.inputs, model.engine.outputs),
            *(model.platform, model.workers, model.has_batch_axis, model.independent_rows),
        )
        self._prepare = Prepare(settings, facts, logs_as_json(), size, OWNER, self._board_file.fileno(), ())
        self._functions: dict[str, Callable[..., object]] = {
            "run": self.in_turn(model.run),
            "check": health.check_soon,
            "render": self._scrape,
        }
        self._fronts: dict[int, Child] = {}
        self._ended = Totals()
        self._stopping = False

    async def start(self) -> None:
        """Until every front has passed the self-check, through the engine that it will use."""
        try:
            await asyncio.gather(*(self._spawn(place).prepare() for place in range(1, self.size)))
        except LinkClosedError as error:
            raise Failure(
                Cause.INTERNAL_ERROR,
                f"one of the server's {self.size} processes did not start; see the log, "
                f"and raise serving.resources.limits.memory or lower {PROCESSES_VARIABLE}",
            ) from error

    def close(self) -> None:
        for place in list(self._fronts):
            self._retire(place)
        self._board_file.close()

    def budget(self, timeout: float) -> Budget:
        budget = Budget.of_container(timeout, self._board.resident_bytes, self.size)
        addresses = []
        for pair in self._ports:
            host, port = pair.listener.getsockname()[:2]
            grpc_port = pair.grpc.getsockname()[1] if pair.grpc else None
            addresses.append(Address(host, port, grpc_port, pair.certificate is not None))
        self._listen = Listen(addresses, budget.limit, budget.idle)
        return budget

    def in_turn(self, run: Run) -> Run:
        def run_in_turn(inputs: Tensors) -> Tensors:
            with self._turns.take():
                return run(inputs)

        return run_in_turn

    async def render(self, own: Metrics) -> bytes:
        asked = [front.refresh_totals(self._hang_seconds) for front in self._fronts.values()]
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.gather(*asked, return_exceptions=True), _SCRAPE_SECONDS)
        return render_with(own.registry, [self._ended, *(front.totals for front in self._fronts.values())])

    def activity(self, own: Activity) -> Activity:
        return self._board.activity(own)

    async def attend(self, own: Metrics) -> None:
        self._metrics = own
        self._restarts = own.counter(
            "quantfleet_process_restarts_total", "Processes that had to be replaced."
        )
        # Only now, so that another server on the same port is refused rather than given some of the callers.
        for pair in self._ports:
            for listener in filter(None, (pair.listener, pair.grpc)):
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        await asyncio.gather(self._vouch(), *map(self._keep, range(1, self.size)))

    def pass_on(self, signal: int) -> None:
        self._stopping = True
        for front in self._fronts.values():
            front.process.send_signal(signal)

    async def finish(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._stopping and self._fronts and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_TICK_SECONDS)

    def _scrape(self) -> bytes:
        return asyncio.run_coroutine_threadsafe(self.render(self._metrics), self._loop).result()

    async def _vouch(self) -> None:
        while True:
            self._board.vouch(0 if self._health.failure() else self._hang_seconds)
            await asyncio.sleep(_TICK_SECONDS)

    async def _keep(self, place: int) -> None:
        while True:
            try:
                await self._follow(place)
            except (LinkClosedError, Failure, OSError, RuntimeError) as error:
                reason = str(error)
            else:
                reason = "it has ended"
            code = self._retire(place)
            if not self._stopping:
                _log.error("Replacing process %d (%s, exit code %s)", place, reason, code)
                self._restarts.inc()
                await asyncio.sleep(_RESTART_SECONDS)
            if self._stopping:
                return

    async def _follow(self, place: int) -> None:
        if (front := self._fronts.get(place)) is None:
            await (front := self._spawn(place)).prepare()
        if self._stopping:
            return
        await front.listen(self._listen)
        due = 0.0
        while front.process.poll() is None:
            if time.monotonic() > due:
                await front.refresh_totals(self._hang_seconds)
                due = time.monotonic() + _REFRESH_SECONDS
            await asyncio.sleep(_TICK_SECONDS)

    def _spawn(self, place: int) -> Child:
        self._fronts[place] = front = Child(replace(self._prepare, place=place), self._functions)
        self._board.enter(place, front.process.pid)
        return front

    def _retire(self, place: int) -> int | None:
        if (front := self._fronts.pop(place, None)) is None:
            return None
        code = front.end()
        self._ended.counts.update(front.totals.counts)
        self._board.clear(place)
        return code
