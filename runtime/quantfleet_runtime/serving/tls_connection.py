"""A TLS connection's buffers grow with its reads and writes and never shrink, so the budget has them."""

from typing import Any

from quantfleet_runtime.serving.asgi import PIECE_BYTES
from quantfleet_runtime.serving.budget import Holding
from quantfleet_runtime.serving.connection import Connection, Connections
from quantfleet_runtime.serving.errors import RequestError

_RECORD_BYTES = 16 << 10
"""Every connection has room for one."""
_MOST_FOR_READING = 768 << 10
"""uvloop's buffer of 256 KiB, and OpenSSL's, which takes two of those while reading is paused."""
_READ_FACTOR = 6
"""Those may hold more than has been handed over."""
_IDLE_SHARE = 0.25


def tls_reading_bytes(largest_read: int) -> int:
    return min(_READ_FACTOR * largest_read, _MOST_FOR_READING) if largest_read > _RECORD_BYTES else 0


class TlsConnection(Connection):
    def __init__(self, everyone: Connections, **given: Any) -> None:
        super().__init__(everyone, **given)
        self._for_reading, self._for_writing = Holding(everyone.budget), Holding(everyone.budget)

    def connection_lost(self, exc: Exception | None) -> None:
        for buffer in (self._for_reading, self._for_writing):
            self._everyone.tls_bytes -= buffer.size
            buffer.release()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if (more := tls_reading_bytes(len(data)) - self._for_reading.size) > 0:
            try:
                self._for_reading.take(more)
            except RequestError:  # A refusal would have to read the rest, through those buffers.
                self.hang_up()
                return
            self._everyone.tls_bytes += more
        super().data_received(data)

    def may_stay_open(self, answer_bytes: int) -> bool:
        """If not, the answer says so: closing an idle connection would race with its next request."""
        more = 2 * min(answer_bytes, PIECE_BYTES) - self._for_writing.size
        if answer_bytes > _RECORD_BYTES and more > 0:
            self._for_writing.resize(self._for_writing.size + more)
            self._everyone.tls_bytes += more
        has_grown = self._for_reading.size or self._for_writing.size
        return not has_grown or self._everyone.tls_bytes <= self._everyone.budget.total * _IDLE_SHARE
