"""One unary call as gRPC puts it on HTTP/2: a message after its length each way, and then a status."""

import asyncio
import re
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from string import punctuation
from urllib.parse import quote

from httpunk import H2Reason, HeaderMap, HTTPunkError
from httpunk.h2.server import ServerRequest

from quantfleet_runtime.serving.asgi import PIECE_BYTES
from quantfleet_runtime.serving.budget import Budget, Holding
from quantfleet_runtime.serving.errors import RequestError, Status, invalid
from quantfleet_runtime.serving.grpc.socket_stream import SocketStream

_PREFIX = struct.Struct(">?I")
"""Whether a message is compressed, and its length."""
_HEAD = (("content-type", "application/grpc"), ("grpc-accept-encoding", "identity,deflate,gzip"))
_ANSWER_HEAD, _SUCCESS = HeaderMap(_HEAD), HeaderMap([("grpc-status", "0")])
_UNESCAPED = " " + punctuation.replace("%", "")
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_LEAST_PART_BYTES = 1 << 10
"""Smaller ones would take far more memory than they hold."""
_CALL_BYTES = 16 << 10
"""A call's objects."""


class Call:
    """Made in the task that answers it."""

    def __init__(self, request: ServerRequest, stream: SocketStream, budget: Budget) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._request, self._stream = task, request, stream
        self._chunks = request.aiter_bytes()
        self._start = b""
        self._watching: asyncio.Task[None] | None = None
        self._too_slow = self._answered = False
        self.path, self.peer = request.path, stream.peer
        self.authorization = request.headers.get("authorization", b"")
        self.memory = Holding(budget)
        self.size = 0
        """Of the message, once it has begun."""
        self.encoding: bytes | None = None
        """Its compression, if it has any."""

    def timeout(self) -> float | None:
        found = _TIMEOUT.fullmatch(self._request.headers.get("grpc-timeout", b""))
        return int(found[1]) * _SECONDS[found[2]] if found else None

    async def begin(self, limit: int) -> None:
        """Reads as far as the message's size."""
        headers, start = self._request.headers, b""
        if not headers.get("content-type", b"").startswith(b"application/grpc"):
            raise RequestError(Status.UNSUPPORTED_MEDIA, "this port is for gRPC; send REST to the other one")
        self.memory.take(_CALL_BYTES + sum(map(len, headers.values())))
        with self.waiting_for_caller():
            while len(start) < _PREFIX.size:
                if (chunk := await anext(self._chunks, None)) is None:
                    raise invalid("the call has no message")
                start += chunk
        compressed, self.size = _PREFIX.unpack_from(start)
        if self.size > limit:  # With the status that gRPC's own servers give.
            raise RequestError(
                Status.OVERLOADED,
                f"the message is over {limit} bytes (serving.server.maxRequestBytes); send less at a time",
            )
        self.encoding = headers.get("grpc-encoding", b"none") if compressed else None
        if self.encoding not in (None, b"gzip", b"deflate"):
            raise RequestError(Status.WRONG_METHOD, "a compressed message must be in gzip or deflate")
        self._start = start[_PREFIX.size :]

    async def read(self, hold: Callable[[int], None]) -> bytes:
        """The message. `hold` is asked for room a piece ahead, and may refuse."""
        parts, size, self._start = [self._start], len(self._start), b""
        hold(held := min(self.size, PIECE_BYTES))
        try:
            async for chunk in self._chunks:
                if (size := size + len(chunk)) > held:
                    if size > self.size:
                        break
                    hold(more := min(self.size - held, PIECE_BYTES))
                    held += more
                if len(parts[-1]) < _LEAST_PART_BYTES:
                    parts[-1] += chunk
                else:
                    parts.append(chunk)
        except HTTPunkError:
            raise _abandoned() from None
        if size != self.size:
            raise invalid("the call must have one whole message, and nothing after it")
        return b"".join(parts)

    async def answer(self, message: bytes) -> None:
        """It stays in the budget until the caller has read it."""
        self.memory.resize(self.memory.size + len(message))
        self._stream.answers.add(self.memory)
        with self.waiting_for_caller():
            await self._stream.caught_up.wait()
            body = await self._request.send_response(200, headers=_ANSWER_HEAD)
            await body.send_data(_PREFIX.pack(False, len(message)) + message[:PIECE_BYTES])
            for start in range(PIECE_BYTES, len(message), PIECE_BYTES):
                await body.send_data(message[start : start + PIECE_BYTES])
            await body.send_trailers(_SUCCESS)
        self._answered = True

    async def refuse(self, error: RequestError) -> None:
        """What is left of the message is never sent."""
        message = quote(error.message.strip(), _UNESCAPED, errors="replace")
        status = {"grpc-status": str(error.status.grpc_code), "grpc-message": message}
        # Any other client would take 200 for a success.
        http = error.status.http if error.status is Status.UNSUPPORTED_MEDIA else 200
        await self._request.respond(http, headers=[*_HEAD, *status.items()])
        self._answered = True

    @contextmanager
    def waiting_for_caller(self) -> Iterator[None]:
        self.memory.wait_for_caller(self._evict)
        try:
            yield
        except HTTPunkError:
            raise _abandoned() from None
        except asyncio.CancelledError:
            if not self._too_slow:
                raise
            if sys.version_info >= (3, 11):
                self._task.uncancel()
            raise RequestError(Status.CALLER_TIMED_OUT, "the message was too slow to arrive; retry") from None
        finally:
            self.memory.stop_waiting()

    def _evict(self) -> None:
        self._too_slow = True
        self._task.cancel()

    def end_when_caller_leaves(self) -> None:
        async def watch() -> None:
            with suppress(HTTPunkError):
                await self._request.reset_received()
            self._task.cancel()

        self._watching = asyncio.create_task(watch())

    async def close(self) -> None:
        self.memory.release()
        self._stream.answers.discard(self.memory)
        if self._watching:
            self._watching.cancel()
        if not self._answered:
            await self._request.reset(int(H2Reason.CANCEL if self._too_slow else H2Reason.INTERNAL_ERROR))


def _abandoned() -> RequestError:
    return RequestError(Status.ABANDONED, "the caller ended the call")
