"""Requests to the engine. Each has a connection of its own, because closing it is what stops a generation."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

import httptools
import msgspec

from quantfleet_api.llm_server import ENGINE_HOST

Header = tuple[bytes, bytes]

HOST_HEADER = b"localhost"
_CHUNK = 1 << 16


class Answer:
    """A response as it arrives. One that breaks off raises `ConnectionError`."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        self.status = 0
        self.headers: list[Header] = []
        self.complete = False
        self._reader = reader
        self._parser = httptools.HttpResponseParser(self)
        self._body = bytearray()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        self.complete = True

    async def read_head(self) -> None:
        while not self.status:
            await self._advance()

    async def read_some(self) -> bytes:
        """All that has arrived, so a caller that falls behind catches up in fewer writes."""
        while not (self._body or self.complete):
            await self._advance()
        body, self._body = bytes(self._body), bytearray()
        return body

    async def read_all(self) -> bytes:
        while not self.complete:
            await self._advance()
        return await self.read_some()

    async def _advance(self) -> None:
        data = await self._reader.read(_CHUNK)
        if not data:
            raise ConnectionError("the engine closed the connection")
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            raise ConnectionError("the engine's answer is not HTTP") from error


class Engine:
    def __init__(self, port: int) -> None:
        self._port = port

    @asynccontextmanager
    async def request(
        self, method: str, target: bytes, headers: Iterable[Header] = (), body: bytes = b""
    ) -> AsyncIterator[Answer]:
        reader, writer = await asyncio.open_connection(ENGINE_HOST, self._port)
        try:
            own = [(b"host", HOST_HEADER), (b"connection", b"close"), (b"content-length", b"%d" % len(body))]
            lines = b"".join(b"%s: %s\r\n" % header for header in (*own, *headers))
            writer.writelines([b"%s %s HTTP/1.1\r\n%s\r\n" % (method.encode(), target, lines), body])
            answer = Answer(reader)
            await answer.read_head()
            yield answer
        finally:
            writer.transport.abort()

    async def get(self, path: str, seconds: float) -> bytes | None:
        """None unless the engine answers 200 in time."""

        async def ask() -> bytes | None:
            async with self.request("GET", path.encode()) as answer:
                return await answer.read_all() if answer.status == 200 else None

        try:
            return await asyncio.wait_for(ask(), seconds)
        except (OSError, asyncio.TimeoutError):
            return None

    async def post(self, path: str, document: object) -> tuple[int, bytes]:
        headers = [(b"content-type", b"application/json")]
        async with self.request("POST", path.encode(), headers, msgspec.json.encode(document)) as answer:
            return answer.status, await answer.read_all()
