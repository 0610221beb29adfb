"""One budget for the memory that requests take, whichever protocol they came by.

A `Holding` is memory that stays while the event loop does other things: a head, a body, tensors, an answer.
It is granted or refused at once. Work is what a thread needs until its function returns, such as decoded
pixels. It may wait, but only for other work, which always ends. When room is short, callers that are slow
to send or to read lose theirs first.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from quantfleet_runtime.core.memory import memory_limit, resident_bytes, return_freed_memory, trim_heap
from quantfleet_runtime.serving.errors import RequestError, Status, too_large

SMALL_BYTES = 2 << 20
"""Larger requests are let in only while half of the budget is free, so that they have room to finish."""
GRACE_SECONDS = 1.0
"""How far a caller may fall behind the pace before it counts as slow."""

_PACE = 256 << 10
"""Bytes a second."""
_SHARE = 0.7
"""Of the memory that is free once the model is loaded. The rest is for its runs, and for passing copies."""
_LARGE_SHARE = 7 / 8
_LEFT_FOR_SMALLER = 8
"""A request leaves this many times its size free, up to the rest of that share, so a smaller one fits."""
_MARGIN = 0.3
"""In budgets: what a large request must leave of the limit itself, on a busy server."""
_MARGIN_FOR_LOAD = 3
"""Or this many times what requests hold, if that is less. An engine keeps the memory of its largest run,
so a fixed margin could refuse every picture for good."""
_TRIM_BYTES = 32 << 20
_LEAST_BYTES = 16 << 20
_LEAST_PATIENCE_SECONDS = 5.0


class Budget:
    """Used from the event loop, but for `work`."""

    def __init__(
        self,
        timeout: float,
        limit: int | None = None,
        resident: Callable[[], int] = resident_bytes,
        shares: int = 1,
        idle: int | None = None,
    ) -> None:
        """For one of `shares` processes. `resident` measures them all, and `idle` is that at the start."""
        self.limit, self.resident, self.shares = limit, resident, shares
        self._trimmed_to = self.idle = 0 if limit is None else idle or resident()
        self.total = math.inf if limit is None else max((limit - self.idle) * _SHARE / shares, _LEAST_BYTES)
        self.patience = max(timeout, _LEAST_PATIENCE_SECONDS)
        """How long a caller may move nothing, however much room there is."""
        self.held = self.working = 0
        self.on_callers: set[Holding] = set()
        self._work_ended = threading.Condition()
        self._refused_work = 0
        self._slow: list[Holding] = []
        self.clock = 0.0
        """Callers are timed by ticks, so that a stall of the event loop is not held against them."""

    @classmethod
    def of_container(
        cls, timeout: float, resident: Callable[[], int] = resident_bytes, shares: int = 1
    ) -> "Budget":
        """Once the model is loaded and has run."""
        if (limit := memory_limit()) is None:
            return cls(timeout, shares=shares)
        return_freed_memory()
        return cls(timeout, limit, resident, shares)

    def fits(self, size: int, own: int = 0, freed: int = 0) -> bool:
        left = min(_LEFT_FOR_SMALLER * (own + size), self.total * (1 - _LARGE_SHARE))
        return self.held - freed + self.working + size + left <= self.total

    def really_fits(self, size: int) -> bool:
        """By measure, since the budget does not see the engine's memory."""
        if self.limit is None or size <= SMALL_BYTES:
            return True
        margin = min(self.total * _MARGIN, _MARGIN_FOR_LOAD * (self.held + self.working))
        return self.resident() + self.working + size + margin <= self.limit

    def require_possible(self, size: int, what: str, advice: str) -> None:
        if size > (most := self.total * _LARGE_SHARE):
            raise too_large(
                f"{what} would take {math.ceil(size / 2**20)} MiB of memory, and this server's limit leaves "
                f"{most // 2**20:.0f} MiB for one request; {advice}, or raise serving.resources.limits.memory"
            )

    @contextmanager
    def work(self, size: int, own: int, what: str, advice: str) -> Iterator[None]:
        """In a thread, for a request that holds `own` bytes besides."""
        self.require_possible(size + own, what, advice)
        with self._work_ended:
            while not (self.fits(size) and self.really_fits(size)):
                if not self.working:
                    self._refused_work = size
                    raise out_of_memory()
                self._work_ended.wait()
            self.working += size
        try:
            yield
        finally:
            with self._work_ended:
                self.working -= size
                self._work_ended.notify_all()

    def make_room(self, enough: Callable[[int], bool]) -> bool:
        """Evicts slow callers, those that hold the most first, but none unless it leads to `enough`.

        That is told how many more bytes to take for free.
        """
        self._slow = slow = [holding for holding in self._slow if holding.is_slow()]
        theirs = sum(holding.size for holding in slow)
        if not (theirs and enough(theirs)):
            return False
        for holding in slow:
            holding.evict()
            if enough(0):
                break
        return True

    def tick(self, seconds: float) -> None:
        """A few times a second."""
        self.clock += seconds
        self._slow = sorted((h for h in self.on_callers if h.is_slow()), key=lambda h: -h.size)
        for holding in [h for h in self.on_callers if h.moved_at + self.patience < self.clock]:
            holding.evict()
        if self.limit is not None:
            self._trimmed_to = min(self._trimmed_to, resident := self.resident())
            if resident > self._trimmed_to + _TRIM_BYTES:
                trim_heap()
                self._trimmed_to = self.resident()
        size, self._refused_work = self._refused_work, 0
        if size and not self.fits(size):  # For its caller's next try.
            self.make_room(lambda freed: self.fits(size, freed=freed))


class Holding:
    __slots__ = ("_budget", "_on_evict", "moved_at", "size", "slow_at")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._on_evict: Callable[[], None] | None = None
        self.size = 0

    def take(self, size: int) -> None:
        budget = self._budget
        if budget.limit is not None and not self._fits(size):
            budget.require_possible(self.size + size, "the request", "send less at a time")
            # A caller that is slow itself evicts nobody.
            if self.is_slow() or not budget.make_room(lambda freed: self._fits(size, freed)):
                raise out_of_memory()
        if size > SMALL_BYTES and not budget.really_fits(size):
            raise out_of_memory()
        self.size += size
        budget.held += size

    def _fits(self, size: int, freed: int = 0) -> bool:
        budget = self._budget
        becomes_large = self.size <= SMALL_BYTES < self.size + size
        # One that is larger than half by itself gets in when little else is held.
        if becomes_large and budget.held - freed > max(
            budget.total / 2 - size, budget.total * (1 - _LARGE_SHARE)
        ):
            return False
        return budget.fits(size, self.size, freed)

    def is_slow(self) -> bool:
        return self._on_evict is not None and self.slow_at < self._budget.clock

    def resize(self, size: int) -> None:
        """For memory that is already taken, and cannot be refused."""
        self._budget.held += size - self.size
        self.size = size

    def wait_for_caller(self, on_evict: Callable[[], None]) -> None:
        """From now on it is the caller that keeps this memory in use. `on_evict` must free it."""
        if self._on_evict is None:
            self.moved_at = self._budget.clock
            self.slow_at = self.moved_at + GRACE_SECONDS
            self._budget.on_callers.add(self)
        self._on_evict = on_evict

    def moved(self, size: int) -> None:
        if self._on_evict is not None:
            self.moved_at = self._budget.clock
            self.slow_at = min(self.slow_at + size / _PACE, self.moved_at + GRACE_SECONDS)

    def stop_waiting(self) -> None:
        if self._on_evict is not None:
            self._on_evict = None
            self._budget.on_callers.discard(self)

    def release(self) -> None:
        self.stop_waiting()
        self.resize(0)

    def evict(self) -> None:
        on_evict = self._on_evict
        self.release()
        if on_evict:
            on_evict()


def out_of_memory() -> RequestError:
    return RequestError(
        Status.OVERLOADED,
        "the server's memory is taken by other requests or by the model's runs; "
        "retry later, add replicas, or raise serving.resources.limits.memory",
    )
