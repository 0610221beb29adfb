"""Who is asking: a token's namespace, and whether it may write."""

import hashlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from quantfleet_api.jobs import STORE_WRITE_AUDIENCE

Review = Callable[[str], Awaitable[tuple[str, list[str]] | None]]
"""Gives a token's user name and those of the store's audiences that it has, or None if it is invalid."""

_TRUSTED_SECONDS = 300
"""A pull or a push asks the API server once, and outlasts a short outage of it."""
_REMEMBERED = 20_000


@dataclass(frozen=True)
class Caller:
    namespace: str
    may_write: bool


class Callers:
    def __init__(self, review: Review) -> None:
        self._review = review
        self._known: dict[bytes, tuple[Caller, float]] = {}

    async def identify(self, token: str) -> Caller | None:
        key = hashlib.sha256(token.encode(errors="replace")).digest()
        if (known := self._known.get(key)) and time.monotonic() < known[1]:
            return known[0]
        user, audiences = await self._review(token) or ("", [])
        if not audiences or not user.startswith("system:serviceaccount:"):
            return None
        caller = Caller(namespace=user.split(":")[2], may_write=STORE_WRITE_AUDIENCE in audiences)
        if len(self._known) >= _REMEMBERED:
            del self._known[next(iter(self._known))]
        self._known[key] = caller, time.monotonic() + _TRUSTED_SECONDS
        return caller
