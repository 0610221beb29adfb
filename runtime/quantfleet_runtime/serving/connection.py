"""An HTTP connection, with three things that uvicorn on httptools lacks.

Request heads are bounded in size. A request that offers an upgrade keeps its body: Java's
HttpClient and `curl --http2` offer HTTP/2, after which the parser takes the body for another protocol.
And a full queue refuses a request from its head, with no task, which leaves the CPU to the model.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 1 << 16

_ERROR = b'{"error":"the request line and headers are over %d bytes"}' % MAX_HEAD_BYTES
_REFUSAL = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
    b"content-length: %d\r\nconnection: close\r\n\r\n%s" % (len(_ERROR), _ERROR)
)


class Refusing(Protocol):
    """What the application must offer."""

    def refusal(self, url: bytes) -> bytes | None: ...


class _Parser(httptools.HttpRequestParser):
    declined_head: Callable[[], bytes]

    def feed_data(self, data: bytes | bytearray | memoryview) -> None:  # type: ignore[override]
        while data:
            try:
                return super().feed_data(data)
            except httptools.HttpParserUpgrade as offer:
                if self.get_method() == b"CONNECT":
                    raise httptools.HttpParserError from None
                data = self.declined_head() + data[offer.args[0] :]
        return None


class Connection(HttpToolsProtocol):
    _head_bytes = 0
    _progressed = False
    _refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        parser = self.parser = _Parser(self)
        parser.declined_head = self._head_without_upgrade
        parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn's own parser.
        super().connection_made(transport)

    def _head_without_upgrade(self) -> bytes:
        lines = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        return b"%s %s HTTP/1.1\r\n%s\r\n" % (self.parser.get_method(), self.url, b"".join(lines))

    def data_received(self, data: bytes) -> None:
        self._progressed = False
        super().data_received(data)
        # Whatever neither ends a head nor belongs to a body stays buffered in the parser.
        self._head_bytes = 0 if self._progressed else self._head_bytes + len(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.transport.write(_REFUSAL)
            self.transport.close()

    def on_headers_complete(self) -> None:
        self._progressed = True
        if self.parser.should_upgrade():
            return
        self._refused = self._refuse()
        if not self._refused:
            super().on_headers_complete()

    def _refuse(self) -> bool:
        """Only in the usual case. The application gives the same answer in every other."""
        parser = self.parser
        if (
            (self.cycle is None or self.cycle.response_complete)
            and parser.get_method() == b"POST"
            and parser.should_keep_alive()
            and parser.get_http_version() == "1.1"
            and not self.flow.write_paused
            and (refusal := cast(Refusing, self.config.app).refusal(self.url))
        ):
            self.transport.write(refusal)
            self.on_response_complete()
            return True
        return False

    def on_message_complete(self) -> None:
        if not self._refused and not self.parser.should_upgrade():
            super().on_message_complete()

    def on_body(self, body: bytes) -> None:
        self._progressed = True
        if not self._refused:
            super().on_body(body)
