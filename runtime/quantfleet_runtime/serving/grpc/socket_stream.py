"""A socket as httpunk reads and writes it, with its buffers in the budget."""

import asyncio
from collections import deque
from collections.abc import Callable

from quantfleet_runtime.serving.asgi import PIECE_BYTES
from quantfleet_runtime.serving.budget import Budget, Holding
from quantfleet_runtime.serving.tls_connection import tls_reading_bytes

_CONNECTION_BYTES = 32 << 10
_MOST_UNREAD_BYTES = 1 << 20


class SocketStream(asyncio.Protocol):
    def __init__(self, budget: Budget, on_connected: Callable[["SocketStream"], None]) -> None:
        self._budget, self._on_connected = budget, on_connected
        self._memory = Holding(budget)
        self._unread: deque[bytes] = deque()
        self._unread_bytes = self._largest_read = self._unsent_bytes = self._sent_bytes = 0
        self._ended = False
        self._readable, self._writable, self.lost = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._writable.set()
        self.caught_up = asyncio.Event()
        """Clear while the caller is behind with reading."""
        self.caught_up.set()
        self.answers: set[Holding] = set()
        """Those on their way. They queue behind each other, so they move when the connection does."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        self._secure = transport.get_extra_info("ssl_object") is not None
        self.peer: str | None = (transport.get_extra_info("peername") or [None])[0]
        self._account()
        self._on_connected(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost.set()
        self._writable.set()
        self._end_reading()
        self._memory.release()

    def data_received(self, data: bytes) -> None:
        if not self._ended:
            self._unread.append(data)
            self._unread_bytes += len(data)
            self._largest_read = max(self._largest_read, len(data))
            self._readable.set()
            self._account()

    def pause_writing(self) -> None:
        self._writable.clear()
        self.caught_up.clear()
        self._memory.wait_for_caller(self.abort)
        self._account()

    def resume_writing(self) -> None:
        self._writable.set()
        self._memory.stop_waiting()
        self._catch_up()

    def _catch_up(self) -> None:
        if not (self._unsent_bytes or self.caught_up.is_set()):
            self.caught_up.set()
            self._account()

    def _account(self) -> None:
        """A caller that does not read is not read either: each of its frames may need an answer."""
        transport = self._transport
        if transport.is_closing():
            return
        buffers = self._unread_bytes + self._unsent_bytes + transport.get_write_buffer_size()
        for_tls = tls_reading_bytes(self._largest_read) if self._secure else 0
        self._memory.resize(_CONNECTION_BYTES + buffers + for_tls)
        is_full = self._unread_bytes > (_MOST_UNREAD_BYTES if self._budget.fits(0) else 0)
        if is_full or not self.caught_up.is_set():
            transport.pause_reading()
        else:
            transport.resume_reading()

    def _end_reading(self) -> None:
        self._ended = True
        self._unread.clear()
        self._unread_bytes = 0
        self._readable.set()

    async def receive_some(self, _wanted: int) -> bytes:
        """Each read whole, since httpunk takes any size and cutting would copy it. Empty at the end."""
        while not self._unread:
            if self._ended:
                return b""
            self._readable.clear()
            await self._readable.wait()
        data = self._unread.popleft()
        self._unread_bytes -= len(data)
        if not self._unread:
            self._account()
        return data

    async def send_all(self, data: memoryview) -> None:
        self._unsent_bytes = len(data)
        try:
            for start in range(0, len(data), PIECE_BYTES):
                await self._send(bytes(data[start : start + PIECE_BYTES]))  # httpunk uses its buffer again.
        finally:
            self._unsent_bytes = 0
            self._catch_up()

    async def _send(self, piece: bytes) -> None:
        if self._transport.is_closing():
            raise BrokenPipeError
        self._transport.write(piece)
        await self._writable.wait()
        pieces, self._sent_bytes = divmod(self._sent_bytes + len(piece), PIECE_BYTES)
        for answer in self.answers if pieces else ():
            answer.moved(PIECE_BYTES)

    def close(self) -> None:
        """Leaves the closing to the caller. Its next frame would reset a closed socket, and the end of the
        last answer would be lost."""
        self._end_reading()
        self._account()
        if self._transport.can_write_eof() and not self._transport.is_closing():
            self._transport.write_eof()

    def abort(self) -> None:
        self._transport.abort()
