"""HTTP/2 connections: each runs its calls in tasks, and is retired after a few seconds."""

import asyncio
import logging
import random
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from weakref import WeakSet

from httpunk import Backend, H2Server, HTTPunkError
from httpunk.h2.server import ServerRequest

from quantfleet_runtime.serving.budget import Budget
from quantfleet_runtime.serving.connection import MAX_HEAD_BYTES
from quantfleet_runtime.serving.grpc.call import Call
from quantfleet_runtime.serving.grpc.socket_stream import SocketStream
from quantfleet_runtime.serving.listening import GOODBYE_SECONDS, accept, briefly_until

_log = logging.getLogger(__name__)

Answer = Callable[[Call], Awaitable[None]]

_AGE_SECONDS = (3.6, 4.4)
"""A Service balances connections, not calls, so renewing them gives new pods and canaries their share."""
_MOST_CALLS = 1024
"""On one connection, past which its caller queues them. Each takes memory before the budget can refuse it."""
_WINDOW_BYTES = 16 << 20
"""Wide, so that calls do not wait for each other. What arrives is at once held or refused."""
_UNWATCHED_SECONDS = 0.02
"""Noticing that a caller gave up takes a second task, which a quick call is spared."""


class GrpcServer:
    def __init__(self, answer: Answer, budget: Budget) -> None:
        self._answer, self._budget = answer, budget
        self._ports: list[asyncio.Server] = []
        self._connections: dict[asyncio.Task[None], _Connection] = {}
        self._shaking_hands: WeakSet[SocketStream] = WeakSet()
        """Weak, because nothing tells a stream that its TLS handshake has failed."""
        self._stopping = False

    async def listen(self, listener: socket.socket, context: ssl.SSLContext | None) -> None:
        self._ports.append(await accept(self._new_stream, listener, context))

    def _new_stream(self) -> SocketStream:
        self._shaking_hands.add(stream := SocketStream(self._budget, self._add))
        return stream

    def _add(self, stream: SocketStream) -> None:
        self._shaking_hands.discard(stream)
        connection = _Connection(stream, self._answer, self._budget)
        if self._stopping:
            connection.retiring.set()
        self._connections[task := asyncio.create_task(connection.run())] = connection
        task.add_done_callback(self._connections.pop)

    def send_callers_away(self) -> None:
        """Their calls are answered, those on their way too, and they connect anew for the next."""
        for connection in self._connections.values():
            connection.retiring.set()

    async def stop(self, seconds: float) -> None:
        self._stopping = True
        for port in self._ports:
            port.close()
        self.send_callers_away()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._until_all_have_left(), seconds)

    async def _until_all_have_left(self) -> None:
        await briefly_until(lambda: not self._shaking_hands)
        while self._connections:
            await asyncio.wait(self._connections)


class _Connection:
    def __init__(self, stream: SocketStream, answer: Answer, budget: Budget) -> None:
        self._stream, self._answer, self._budget = stream, answer, budget
        # No larger frames: httpunk fails those that arrive in one read with the settings' acknowledgment.
        self._http = H2Server(
            stream,
            backend=Backend.asyncio,
            max_concurrent_streams=_MOST_CALLS,
            max_header_list_size=MAX_HEAD_BYTES,
            # By default, a few dozen calls that are cancelled or refused end the connection and its others.
            max_pending_accept_reset_streams=_MOST_CALLS,
            max_local_error_reset_streams=None,
            initial_connection_window_size=_WINDOW_BYTES,
            auto_date_header=False,
        )
        self._loop = asyncio.get_running_loop()
        self._calls: set[asyncio.Task[None]] = set()
        self._busy_at = self._loop.time()
        self.retiring = asyncio.Event()

    async def run(self) -> None:
        aging = self._loop.call_later(random.uniform(*_AGE_SECONDS), self.retiring.set)
        retiring = asyncio.create_task(self._retire())
        try:
            with suppress(HTTPunkError, OSError):  # The caller left, or does not speak HTTP/2.
                await self._take_calls()
            await self._stream.lost.wait()
        finally:
            aging.cancel()
            retiring.cancel()
            self._stream.abort()

    async def _take_calls(self) -> None:
        async with self._http:
            try:
                async for request in self._http:
                    self._calls.add(task := self._loop.create_task(self._call(request)))
                    task.add_done_callback(self._calls.discard)
            finally:
                for task in self._calls:
                    task.cancel()

    async def _retire(self) -> None:
        await self.retiring.wait()
        await self._http.graceful_shutdown()
        self._busy_at = self._loop.time()
        # A caller closes once it has its answers, unless it is stuck.
        while self._loop.time() < self._busy_at + GOODBYE_SECONDS:
            await asyncio.sleep(0.5)
            if self._calls or not self._stream.caught_up.is_set():
                self._busy_at = self._loop.time()
        self._stream.abort()

    async def _call(self, request: ServerRequest) -> None:
        call = Call(request, self._stream, self._budget)
        watching = self._loop.call_later(_UNWATCHED_SECONDS, call.end_when_caller_leaves)
        try:
            await self._answer(call)
        except (HTTPunkError, asyncio.CancelledError):
            pass  # The caller has left. A cancelled task would keep its frames, and the message in them.
        except Exception as error:
            _log.error("%s in a gRPC call", type(error).__name__)  # Its message may quote the request.
        finally:
            watching.cancel()
            self._busy_at = self._loop.time()
            await call.close()
