"""Requests to the engine. Each has a connection of its own, because closing it is what stops a generation."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

import aiohttp
import msgspec

from quantfleet_api.llm_server import ENGINE_HOST

Header = tuple[bytes, bytes]

HOST_HEADER = b"localhost"


class Engine:
    """Adds nothing to what it passes on: no cookies, encodings, redirects, timeouts or queue."""

    def __init__(self, port: int) -> None:
        self._root = f"http://{ENGINE_HOST}:{port}/"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(force_close=True, limit=0),
            headers={"host": HOST_HEADER.decode(), "connection": "close"},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )

    async def aclose(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def request(
        self, method: str, target: str, headers: Iterable[Header] = (), body: bytes = b""
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """An answer that never comes, or breaks off, raises `ConnectionError`."""
        url = self._root + target.removeprefix("/")  # A caller's target may start with something else.
        sent = [(name.decode(), value.decode(errors="replace")) for name, value in headers]
        try:
            async with self._session.request(
                method, url, headers=sent, data=body or None, allow_redirects=False
            ) as answer:
                yield answer
        except aiohttp.ClientError as error:
            raise ConnectionError(str(error)) from error

    async def get(self, path: str, seconds: float | None) -> bytes | None:
        """None unless the engine answers 200 in time."""

        async def ask() -> bytes | None:
            async with self.request("GET", path) as answer:
                return await answer.read() if answer.status == 200 else None

        try:
            return await asyncio.wait_for(ask(), seconds)
        except (OSError, asyncio.TimeoutError):
            return None

    async def post(self, path: str, document: object) -> tuple[int, bytes]:
        headers = [(b"content-type", b"application/json")]
        async with self.request("POST", path, headers, msgspec.json.encode(document)) as answer:
            return answer.status, await answer.read()
