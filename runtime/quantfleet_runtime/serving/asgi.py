"""Reading a request's body and writing a reply, on bare ASGI: a framework would double the cost of both."""

import asyncio
import io
import zlib
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, NamedTuple

import msgspec

from quantfleet_runtime.serving.admission import Ticket
from quantfleet_runtime.serving.budget import Holding
from quantfleet_runtime.serving.errors import RequestError, Status, invalid, too_large

Receive = Callable[[], Awaitable[dict[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]
Headers = dict[bytes, bytes]

PIECE_BYTES = 1 << 18

_ERROR_HEADERS = {
    Status.UNAUTHENTICATED: [(b"www-authenticate", b"Bearer")],
    Status.OVERLOADED: [(b"retry-after", b"1")],
}


class Reply(NamedTuple):
    body: bytes
    status: int = 200
    content_type: bytes = b"application/json"
    headers: Sequence[tuple[bytes, bytes]] = ()

    def head(self, *more: tuple[bytes, bytes]) -> list[tuple[bytes, bytes]]:
        length = b"%d" % len(self.body)
        return [(b"content-type", self.content_type), (b"content-length", length), *self.headers, *more]


def json_reply(document: object, status: int = 200) -> Reply:
    return Reply(msgspec.json.encode(document), status)


def error_reply(error: RequestError) -> Reply:
    body = msgspec.json.encode({"error": error.message})
    return Reply(body, error.status.http, headers=_ERROR_HEADERS.get(error.status, ()))


async def read_body(receive: Receive, headers: Headers, ticket: Ticket, limit: int) -> bytes:
    declared = int(headers.get(b"content-length", 0))
    if declared > limit:
        raise _over(limit)
    body = io.BytesIO()  # Joining a list of chunks would take twice the body.
    ticket.begin_receiving(declared)
    while True:
        message = await receive()
        if message["type"] != "http.request":
            raise RequestError(Status.ABANDONED, "the connection closed before the body ended")
        chunk: bytes = message["body"]
        if body.tell() + len(chunk) > limit:
            raise _over(limit)
        ticket.hold(len(chunk))
        if not message.get("more_body"):
            ticket.end_receiving()
            if not body.tell():
                return chunk
            body.write(chunk)
            return body.getvalue()
        body.write(chunk)


def decompressing_bytes(body: bytes, limit: int) -> int:
    """Deflate shrinks by 1,032 to one at best, and zlib joins its output at the end."""
    return 2 * min(limit, 1032 * len(body))


def decompress(body: bytes, encoding: bytes, limit: int) -> bytes:
    if encoding == b"identity":
        return body
    if encoding not in (b"gzip", b"deflate"):
        raise RequestError(Status.UNSUPPORTED_MEDIA, "Content-Encoding must be gzip or deflate")
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # Either header.
    try:
        data = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise invalid(f"the body cannot be decompressed: {error}") from None
    if len(data) > limit:
        raise _over(limit)
    if not stream.eof:
        raise invalid("the compressed body ends early")
    return data


def _over(limit: int) -> RequestError:
    return too_large(f"the body is over {limit} bytes (serving.server.maxRequestBytes); send less at a time")


async def send_reply(send: Send, reply: Reply, more: Sequence[tuple[bytes, bytes]] = ()) -> None:
    await send({"type": "http.response.start", "status": reply.status, "headers": reply.head(*more)})
    await send({"type": "http.response.body", "body": reply.body})


async def send_in_pieces(send: Send, body: bytes, holding: Holding, hang_up: Callable[[], None]) -> None:
    """A large body, which stays in the budget until its caller has read it."""
    holding.resize(len(body))
    holding.wait_for_caller(hang_up)
    try:
        for start in range(0, len(body), PIECE_BYTES):
            end = start + PIECE_BYTES
            await send({"type": "http.response.body", "body": body[start:end], "more_body": end < len(body)})
            holding.moved(PIECE_BYTES)
    finally:
        holding.release()


async def unless_caller_leaves(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """Once the body has been read."""

    async def leaving() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = [asyncio.create_task(work), asyncio.create_task(leaving())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    if tasks[0] in done:
        tasks[0].result()
