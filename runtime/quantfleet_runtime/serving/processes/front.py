"""A process that serves like the owner, but has no engine."""

import asyncio
import os
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue

import uvloop

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.memory import return_freed_memory
from quantfleet_runtime.core.progress import show_progress
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.serving.auth import BearerToken
from quantfleet_runtime.serving.budget import Budget
from quantfleet_runtime.serving.certificate import Certificate
from quantfleet_runtime.serving.listening import Ports, bind
from quantfleet_runtime.serving.logs import log_as_json
from quantfleet_runtime.serving.metrics import Metrics
from quantfleet_runtime.serving.model import Model
from quantfleet_runtime.serving.processes.board import Board
from quantfleet_runtime.serving.processes.group import Activity, Group
from quantfleet_runtime.serving.processes.link import Link, LinkClosedError
from quantfleet_runtime.serving.processes.orders import Listen, ModelFacts, Prepare
from quantfleet_runtime.serving.processes.totals import Totals, totals_of
from quantfleet_runtime.serving.server import listen
from quantfleet_runtime.serving.service import Service
from quantfleet_runtime.tasks.self_check import verify


class _OwnersEngine:
    def __init__(self, facts: ModelFacts, links: Sequence[Link]) -> None:
        self.inputs, self.outputs = facts.inputs, facts.outputs
        self._idle: SimpleQueue[Link] = SimpleQueue()
        for link in links:
            self._idle.put(link)

    def run(self, inputs: Tensors) -> Tensors:
        link = self._idle.get()
        try:
            outputs: Tensors = link.call("run", inputs)
        finally:
            self._idle.put(link)
        return outputs


class _OwnersModel(Model):
    def __init__(self, facts: ModelFacts, links: Sequence[Link]) -> None:
        engine = _OwnersEngine(facts, links)
        super().__init__(facts.artifact, facts.info, engine, platform=facts.platform, workers=facts.workers)
        self.has_batch_axis, self.independent_rows = facts.has_batch_axis, facts.independent_rows

    def run(self, inputs: Tensors) -> Tensors:
        """The owner pads the batch, and notices a run that hangs."""
        return self.engine.run(inputs)


class _OwnersHealth:
    def __init__(self, board: Board, questions: Link) -> None:
        self._board, self._questions = board, questions

    def failure(self) -> Failure | None:
        if self._board.is_healthy():
            return None
        return Failure(Cause.SELF_CHECK_FAILED, "the process that has the engine does not vouch for it")

    def check_soon(self) -> None:
        self._questions.call("check")


class _Front(Group):
    def __init__(self, size: int, board: Board, orders: Link, questions: Link, order: Listen) -> None:
        self.size = size
        self._board, self._orders, self._questions, self._order = board, orders, questions, order

    def budget(self, timeout: float) -> Budget:
        order = self._order
        if order.memory_limit is not None:
            return_freed_memory()
        return Budget(timeout, order.memory_limit, self._board.resident_bytes, self.size, order.idle_bytes)

    async def render(self, own: Metrics) -> bytes:
        text: bytes = await asyncio.to_thread(self._questions.call, "render")
        return text

    def activity(self, own: Activity) -> Activity:
        return self._board.activity(own)

    async def attend(self, own: Metrics) -> None:
        loop = asyncio.get_running_loop()

        async def totals() -> Totals:
            return totals_of(own.registry)

        def obey() -> None:
            with suppress(LinkClosedError):
                self._orders.send(None)
            # On the event loop, so that an answer also shows that it turns.
            self._orders.answer({"totals": lambda: asyncio.run_coroutine_threadsafe(totals(), loop).result()})
            os._exit(1)  # The owner is gone, and the engine with it.

        threading.Thread(target=obey, name="orders", daemon=True).start()


def main(orders: int) -> None:
    with suppress(LinkClosedError):  # The owner is gone, and says why itself.
        _serve(Link(socket.socket(fileno=orders)))


def _serve(orders: Link) -> None:
    prepare: Prepare = orders.receive()
    settings = prepare.settings
    if prepare.json_logs:
        log_as_json(model=settings.name, revision=settings.revision)
    else:
        show_progress()
    questions, *links = (Link(socket.socket(fileno=file)) for file in prepare.links)
    try:
        token = BearerToken() if settings.options.token_secret_ref else None
        certificate = Certificate() if settings.options.tls else None
        model = _OwnersModel(prepare.model, links)
        # Its preprocessing is its own, and was read from files that may have changed since the owner's was.
        verify(model.artifact, model.task, model.run, settings.self_check.tolerance)
    except Failure as failure:
        orders.send(failure)
        return
    orders.send(None)
    order: Listen = orders.receive()
    ports = [
        Ports(
            bind(at.host, at.port, shared=True),
            bind(at.host, at.grpc_port, shared=True) if at.grpc_port else None,
            certificate if at.secure else None,
        )
        for at in order.addresses
    ]
    board = Board(prepare.board, prepare.place)

    async def run() -> None:
        front = _Front(prepare.processes, board, orders, questions, order)
        service = Service(model, _OwnersHealth(board, questions), token, settings, front)
        await listen(service, ports, f"Process {prepare.place} is serving")

    uvloop.run(run())
