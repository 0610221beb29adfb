"""A front, as its owner holds it."""

import asyncio
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

from quantfleet_runtime.serving.processes.link import Link, LinkClosedError
from quantfleet_runtime.serving.processes.orders import Listen, Prepare
from quantfleet_runtime.serving.processes.totals import Totals

_T = TypeVar("_T")

# With the owner's own path, so that both run the same code. A fork would not survive the engine's threads.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from quantfleet_runtime.serving.processes.front import main; main(int(sys.argv[1]))"
)
_START_SECONDS = 120


class Child:
    """Its methods raise `LinkClosedError` once it has ended or hangs."""

    def __init__(self, prepare: Prepare, functions: Mapping[str, Callable[..., object]]) -> None:
        """It may call `functions`, each link in a thread of its own."""
        self.totals = Totals()
        self._listening = False
        self._thread = ThreadPoolExecutor(1, "orders")
        with ExitStack() as inherited:
            pairs = [socket.socketpair() for _ in range(prepare.model.workers + 2)]
            orders, *links = (inherited.enter_context(theirs).fileno() for _, theirs in pairs)
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(orders), *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=(orders, prepare.board, *links),
                start_new_session=True,  # Ctrl-C reaches it through the owner, and so only once.
            )
        self._prepare = replace(prepare, links=links)
        self._orders, *others = (Link(ours) for ours, _ in pairs)
        for link in others:
            # Daemons, because a call into a hung engine never returns.
            threading.Thread(target=link.answer, args=[functions], name="front", daemon=True).start()

    async def prepare(self) -> None:
        """Raises its `Failure` if it does not pass the self-check."""
        if failure := await self._ask(self._exchange, self._prepare, _START_SECONDS):
            raise failure

    async def listen(self, order: Listen) -> None:
        await self._ask(self._exchange, order, _START_SECONDS)
        self._listening = True

    async def refresh_totals(self, seconds: float) -> None:
        def refresh() -> None:
            self._orders.socket.settimeout(seconds)
            self.totals = self._orders.call("totals")

        if self._listening:
            await self._ask(refresh)

    def end(self) -> int:
        """Gives its exit code."""
        self._listening = False
        self.process.kill()
        self._thread.submit(self._orders.close)
        self._thread.shutdown(wait=False)
        return self.process.wait()

    def _exchange(self, order: object, seconds: float) -> Exception | None:
        self._orders.socket.settimeout(seconds)
        self._orders.send(order)
        answer: Exception | None = self._orders.receive()
        return answer

    async def _ask(self, function: Callable[..., _T], *arguments: object) -> _T:
        if self.process.poll() is not None:
            raise LinkClosedError("it has ended")
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
