"""An asyncio protocol in front of uvicorn's, with what uvicorn on httptools lacks.

Request heads are bounded in size, and what a connection buffers is in the budget, for a bounded time.
A request that offers an upgrade keeps its body: Java's HttpClient and `curl --http2` offer HTTP/2, after
which the parser takes the body for another protocol.
And a full queue refuses a request with no task, which leaves the CPU to the model.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, Literal
from weakref import WeakSet

import httptools

from quantfleet_runtime.serving.asgi import Receive, Send
from quantfleet_runtime.serving.budget import Budget, Holding
from quantfleet_runtime.serving.errors import RequestError

MAX_HEAD_BYTES = 1 << 16

Application = Callable[[dict[str, Any], Receive, Send], Awaitable[None]]
Refusal = Callable[[bytes], bytes | None]
"""Takes a whole request, and gives the whole answer if the application need not see it."""

_TOO_LARGE = b"the request line and headers are over %d bytes" % MAX_HEAD_BYTES
_DROPPED_A_SECOND = 128 << 20
_REQUEST_BYTES = 8 << 10
_HEADER_BYTES = 256
"""The objects that the two parsers make of a request, and of each of its headers."""


def counting_answers(application: Application) -> Application:
    async def counted(scope: dict[str, Any], receive: Receive, send: Send) -> None:
        await application(scope, receive, send)
        scope["state"]["connection"].on_answered()

    return counted


@dataclass
class Connections:
    """What a server's connections share."""

    inner: Callable[..., asyncio.Protocol]
    refusal: Refusal | None
    budget: Budget
    expected: WeakSet["Connection"] = field(default_factory=WeakSet)
    """Those that are new or part-way through a head, which uvicorn takes for idle. Weak, because nothing
    tells a connection that its TLS handshake has failed."""
    tls_bytes: int = 0
    """What their TLS buffers have grown by."""
    dropping: int = 0
    """How many wait to drop more of a body that was refused."""


class Connection(asyncio.Protocol):
    """Reads ahead of `inner` with a parser of its own, and holds back a head until all of it has arrived."""

    def __init__(self, everyone: Connections, **given: Any) -> None:
        self.unanswered = 0
        self._memory = Holding(everyone.budget)
        self._everyone, self._expected, self._refusal = everyone, everyone.expected, everyone.refusal
        self._expected.add(self)
        self._inner = everyone.inner(**given | {"app_state": {"connection": self}})
        self._parser = httptools.HttpRequestParser(self)
        self._reading: Literal["head", "body"] | None = None
        self._headers: list[tuple[bytes, bytes]] = []
        self._keep_alive = self._paused = False
        self._held = b""
        self._buffered = self._head_bytes = 0
        """Bytes since a head last ended or a body last grew. Parsers keep all of those, trailers too."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        self._inner.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._reading, self._paused = None, False
        self._memory.release()
        self._expected.discard(self)
        self._inner.connection_lost(exc)
        del self._inner, self._parser  # Both refer back to this connection.

    def pause_writing(self) -> None:
        self._paused = True
        self._inner.pause_writing()
        self._account()

    def resume_writing(self) -> None:
        self._paused = False
        self._inner.resume_writing()
        self._account()

    def hang_up(self) -> None:
        """`close` would wait for the caller to read."""
        self._transport.abort()

    def on_answered(self) -> None:
        self.unanswered -= 1
        if self._memory.size:
            self._account()

    def _account(self) -> None:
        memory = self._memory
        if not (self._reading or self._paused):
            memory.release()
            return
        size = _REQUEST_BYTES + 2 * self._head_bytes + 3 * self._buffered + _HEADER_BYTES * len(self._headers)
        if self._paused:
            memory.resize(size + self._transport.get_write_buffer_size())
            memory.wait_for_caller(self.hang_up)
            return
        if self.unanswered > (self._reading == "head"):  # The application has a request, and its deadline.
            memory.stop_waiting()
        else:
            memory.wait_for_caller(self._too_slow)
        if self._reading == "body":  # If there is no room, the application says so.
            memory.resize(size)
            return
        try:
            memory.take(size - memory.size)
        except RequestError as error:
            if self.unanswered == 1:
                self._close(HTTPStatus.TOO_MANY_REQUESTS, error.message.encode())

    def _too_slow(self) -> None:
        if self._reading == "head":
            self._close(HTTPStatus.REQUEST_TIMEOUT, b"the request line and headers were too slow to arrive")
        else:  # The rest of a body that was refused.
            self.hang_up()

    def data_received(self, data: bytes) -> None:
        was_idle = not (self._reading or self.unanswered or self._paused)
        self._buffered += len(data)
        data = self._parse(data)
        data, self._held = self._held + data, b""
        if self._buffered > MAX_HEAD_BYTES:
            self._close(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, _TOO_LARGE)
        if self._transport.is_closing():
            return
        if self._reading == "head":  # An unfinished head has no blank line, so it lies after the last one.
            before, blank, self._held = data.rpartition(b"\r\n\r\n")
            data = before + blank
            self._expected.add(self)
        if self._reading or self._memory.size:
            self._account()
        # Only in the usual case. The application gives the same answer in every other.
        one_request = was_idle and self.unanswered == 1 and not self._reading and self._keep_alive
        if one_request and self._refusal and (answer := self._refusal(data)):
            self.unanswered = 0
            self._transport.write(answer)
        elif data:
            self._inner.data_received(data)
        if self._reading == "body" and not self.unanswered and not self._transport.is_closing():
            self._drop_slowly(len(data))

    def _drop_slowly(self, size: int) -> None:
        """Most callers look for an answer only once they have sent the body, so it must be read. At full
        speed, a few dozen of them would take all of the event loop's time."""

        def resume() -> None:
            self._everyone.dropping -= 1
            if not self._transport.is_closing():
                self._transport.resume_reading()

        self._transport.pause_reading()
        self._everyone.dropping += 1
        asyncio.get_running_loop().call_later(self._everyone.dropping * size / _DROPPED_A_SECOND, resume)

    def _parse(self, data: bytes) -> bytes:
        """Returns what follows the held bytes, which is `data` unless it offers an upgrade."""
        while True:
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserError:
                self._reading = "body"  # Nothing is held back, so that uvicorn answers it.
            except httptools.HttpParserUpgrade as offer:
                if self._parser.get_method() != b"CONNECT":
                    data = self._decline(data[: offer.args[0]]) + data[offer.args[0] :]
                    continue
                self._close(HTTPStatus.BAD_REQUEST, b"this server is not a proxy")
            return data

    def _decline(self, head_end: bytes) -> bytes:
        """Goes back to just after the request line, and returns the headers without the offer."""
        kept = b"".join(b"%s: %s\r\n" % header for header in self._headers if header[0].lower() != b"upgrade")
        self._held = (self._held + head_end).rsplit(b"\r\n", len(self._headers) + 2)[0] + b"\r\n"
        self.unanswered -= 1
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(b"POST / HTTP/1.1\r\n")
        return kept + b"\r\n"

    def _close(self, status: HTTPStatus, reason: bytes) -> None:
        body = b'{"error":"%s"}' % reason
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-length: {len(body)}\r\n".encode()
        self._transport.write(head + b"content-type: application/json\r\nconnection: close\r\n\r\n" + body)
        self._transport.close()

    def on_message_begin(self) -> None:
        self._reading, self._headers = "head", []
        self.unanswered += 1

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        self._reading, self._head_bytes, self._buffered = "body", min(self._buffered, MAX_HEAD_BYTES), 0
        self._expected.discard(self)
        self._keep_alive = self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self._buffered = 0
        self._memory.moved(len(body))

    def on_message_complete(self) -> None:
        self._reading = None
