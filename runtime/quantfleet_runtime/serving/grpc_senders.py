"""A guess at the size of a gRPC message that has not been read, from those that its sender sent before."""

import math
from enum import IntEnum

_MEMORY_SECONDS = 10
_MOST_SENDERS = 4096


class Expected(IntEnum):
    """In the order in which calls are read."""

    SMALL = 0
    UNKNOWN = 1
    PERHAPS_LARGE = 2
    """A new connection from a host that sends large messages, which may be a proxy with other callers."""
    LARGE = 3


class Senders:
    """By connection, and by host as well, since a connection lasts only a few seconds.

    A `peer` is grpc's name for a connection, such as ipv4:10.0.0.1:5000.
    """

    def __init__(self) -> None:
        self._last_large: dict[str, float] = {}

    def expect(self, peer: str, now: float) -> Expected:
        for sender, if_large in ((peer, Expected.LARGE), (_host(peer), Expected.PERHAPS_LARGE)):
            if sender in self._last_large:
                return Expected.SMALL if now - self._last_large[sender] > _MEMORY_SECONDS else if_large
        return Expected.UNKNOWN

    def record(self, peer: str, now: float, *, large: bool) -> None:
        known = self._last_large
        for sender in (peer, _host(peer)):
            before = known.pop(sender, -math.inf)
            known[sender] = now if large else before
        while len(known) > _MOST_SENDERS:
            del known[next(iter(known))]


def _host(peer: str) -> str:
    return peer.rpartition(":")[0]
