"""Callers on loopback, good and bad. Each goes on until it is cancelled, and counts how its calls ended."""

import asyncio
import socket
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc

MODEL_INFER = "/inference.GRPCInferenceService/ModelInfer"
GOOD = "OK"

Outcomes = Counter[str]

_OWN_CONNECTION = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
]


def channel(*ports: int, options: tuple[tuple[str, int], ...] = ()) -> Any:
    """It connects to the first of the ports that listens."""
    target = "ipv4:" + ",".join(f"127.0.0.1:{port}" for port in ports)
    return grpc.aio.insecure_channel(target, [*_OWN_CONNECTION, *options])


async def rest(port: Callable[[], int], request: bytes, outcomes: Outcomes, pause: float = 0) -> None:
    """Keeps its connection for as long as the server lets it, and tries nothing again."""
    loop = asyncio.get_running_loop()
    while True:
        with socket.socket() as connection:
            connection.setblocking(False)
            try:
                await loop.sock_connect(connection, ("127.0.0.1", port()))
                head = b""
                while b"connection: close" not in head:
                    await loop.sock_sendall(connection, request)
                    head = await _read_answer(connection)
                    outcomes[GOOD if head[9:12] == b"200" else head[9:12].decode()] += 1
                    await asyncio.sleep(pause)
            except OSError as error:
                outcomes[type(error).__name__] += 1
                await asyncio.sleep(0.05)


async def _read_answer(connection: socket.socket) -> bytes:
    async def more() -> bytes:
        if data := await asyncio.get_running_loop().sock_recv(connection, 1 << 18):
            return data
        raise ConnectionResetError

    start = b""
    while b"\r\n\r\n" not in start:
        start += await more()
    head, _, body = start.partition(b"\r\n\r\n")
    missing = int(head.partition(b"content-length:")[2].split()[0]) - len(body)
    while missing:
        missing -= len(await more())
    return head


async def unary(ports: list[int], message: bytes, outcomes: Outcomes, pause: float = 0) -> None:
    async with channel(*ports) as opened:
        infer = opened.unary_unary(MODEL_INFER)
        while True:
            try:
                await infer(message, timeout=30)
                outcomes[GOOD] += 1
            except grpc.aio.AioRpcError as error:
                outcomes[error.code().name] += 1
            await asyncio.sleep(pause)


async def silent_rest(port: int, sent: bytes) -> None:
    """Sends this, and then neither sends nor reads."""
    loop = asyncio.get_running_loop()
    with socket.socket() as connection:
        connection.setblocking(False)
        await loop.sock_connect(connection, ("127.0.0.1", port))
        await loop.sock_sendall(connection, sent)
        await asyncio.Future()


async def silent_grpc(port: int, message: bytes | None) -> None:
    """Starts a call, sends the message if there is one, and reads nothing."""
    async with channel(port, options=(("grpc.http2.bdp_probe", 0),)) as opened:
        call = opened.stream_stream(MODEL_INFER)()
        if message is not None:
            await call.write(message)
            await call.done_writing()
        await asyncio.Future()


class Service:
    """Stands in for a Kubernetes Service: a connection stays with the port that was current when it began."""

    def __init__(self, port: int) -> None:
        self.current = port

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[int]:
        server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            server.close()

    async def copy(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        try:
            while data := await source.read(1 << 16):
                sink.write(data)
        finally:
            sink.close()

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        back_reader, back_writer = await asyncio.open_connection("127.0.0.1", self.current)
        with suppress(asyncio.CancelledError, OSError):  # Python 3.11 would print either.
            await asyncio.gather(self.copy(reader, back_writer), self.copy(back_reader, writer))
