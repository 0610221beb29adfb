"""The bounds on what a server holds and for how long, and the count of how each request ended."""

import asyncio
import logging
import math
import sys
import time
import traceback
from types import TracebackType

from quantfleet_api.spec.server import Server
from quantfleet_runtime.serving.budget import SMALL_BYTES, Holding
from quantfleet_runtime.serving.errors import RequestError, Status
from quantfleet_runtime.serving.metrics import Metrics
from quantfleet_runtime.serving.processes.group import ALONE, Group

_log = logging.getLogger(__name__)

_LARGEST_REQUESTS_HELD = 8
"""The bodies of all pending requests together may be this many times `maxRequestBytes`."""
_SMOOTHING = 0.05
_STALLED_SECONDS = 0.1
"""A body that is still arriving this late is the caller's fault. A shorter timeout is the revision's."""


class Admission:
    """Used from the event loop alone."""

    def __init__(self, options: Server, metrics: Metrics, group: Group = ALONE) -> None:
        self.metrics = metrics
        self.timeout = options.request_timeout_milliseconds / 1000
        self.budget = budget = group.budget(self.timeout)
        self.pending = 0
        self.receiving: set[Holding] = set()
        """Those whose bodies are still arriving. They take memory, but no place in the queue."""
        self.last_arrival = 0.0
        self.answering = asyncio.Event()
        """Clear for the moment in which a stopping server closes its ports."""
        self.answering.set()
        # Two at least, since a compressed body is held beside what it becomes.
        self.free_bytes = all_bytes = options.max_request_bytes * max(_LARGEST_REQUESTS_HELD // group.size, 2)
        self._max_pending = math.ceil(options.max_pending_requests / group.size)
        self._seconds_each = 0.0
        self._last_success = 0.0
        metrics.pending.set_function(lambda: self.pending)
        metrics.pending_bytes.set_function(lambda: all_bytes - self.free_bytes)
        metrics.memory_used.set_function(lambda: budget.held + budget.working)
        metrics.memory_budget.set(budget.total)

    def has_room(self) -> bool:
        # A slow model would fill the queue with requests that can only time out, so they are refused too.
        queued = self.pending - len(self.receiving)
        return queued < self._max_pending and queued * self._seconds_each < self.timeout * 0.8

    def free(self, size: int) -> bool:
        """Makes room among the bodies, at the cost of those that are slow to arrive."""
        for body in sorted((body for body in self.receiving if body.is_slow()), key=lambda body: -body.size):
            if size <= self.free_bytes or not body.size:
                break
            body.evict()
        return size <= self.free_bytes

    def record_success(self, arrival: float, received: float, now: float) -> None:
        self.metrics.duration.observe(now - arrival)
        self._seconds_each += _SMOOTHING * (now - max(received, self._last_success) - self._seconds_each)
        self._last_success = now


class Ticket:
    """An inference request's stay, as a `with` block that only `RequestError` and cancellation leave."""

    __slots__ = (
        *("_admission", "_arrival", "_bytes", "_evicted", "_expired", "_received", "_receiving"),
        *("_promised", "_task", "_timeout", "_timer", "memory"),
    )

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._arrival = self._received = admission.last_arrival = time.monotonic()
        self._timeout = admission.timeout
        self._bytes = self._promised = 0
        self._expired = self._evicted = self._receiving = False
        self.memory = Holding(admission.budget)

    def __enter__(self) -> "Ticket":
        admission = self._admission
        if not admission.has_room():
            admission.metrics.requests["rejected"].inc()
            raise overloaded()
        admission.pending += 1
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._timer = task.get_loop().call_later(self._timeout, self._expire)
        return self

    def hold(self, size: int) -> None:
        """For more of the body. All else goes to `memory` alone."""
        admission = self._admission
        self.memory.moved(size)
        if size > admission.free_bytes and (self.memory.is_slow() or not admission.free(size)):
            raise overloaded()
        if (more := self._bytes + size - self._promised) > 0:
            self.memory.take(more)
            self._promised += more
        admission.free_bytes -= size
        self._bytes += size

    def begin_receiving(self, declared: int) -> None:
        # Large bodies that grew side by side would all be refused near their ends.
        if declared > SMALL_BYTES and self._admission.budget.limit is not None:
            self.memory.take(declared)
            self._promised = declared
        self._receiving = True
        self._admission.receiving.add(self.memory)
        self.memory.wait_for_caller(self._evict)

    def end_receiving(self) -> None:
        admission = self._admission
        # The queue may have filled meanwhile.
        if not admission.has_room():
            raise overloaded()
        self.memory.stop_waiting()
        self._receiving, self._received = False, time.monotonic()
        admission.receiving.discard(self.memory)

    def _evict(self) -> None:
        self._admission.free_bytes += self._bytes
        self._bytes = 0
        self._evicted = True
        self._expire()

    def shorten(self, seconds: float) -> None:
        """Applies the caller's own deadline, counted from arrival."""
        if seconds < self._timeout:
            self._timeout = seconds
            self._timer.cancel()
            self._timer = self._task.get_loop().call_later(
                self._arrival + seconds - time.monotonic(), self._expire
            )

    def _expire(self) -> None:
        if not self._expired:
            self._expired = True
            self._task.cancel()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        admission, now = self._admission, time.monotonic()
        self._timer.cancel()
        admission.pending -= 1
        admission.receiving.discard(self.memory)
        admission.free_bytes += self._bytes
        self.memory.release()
        waited = now - self._arrival
        if error is None and waited <= self._timeout:
            admission.metrics.requests["success"].inc()
            admission.record_success(self._arrival, self._received, now)
        elif isinstance(error, RequestError):
            self._count(error.status, waited)
        elif isinstance(error, Exception):
            self._count(Status.FAILED, waited)
            # Where, but not the message, which may quote the request.
            _log.error("%s in a request:\n%s", type(error).__name__, "".join(traceback.format_tb(trace)))
            raise RequestError(Status.FAILED, "the server failed on this request; see its log") from None
        elif error is None or self._expired:
            stalled = self._evicted or (self._receiving and self._timeout >= _STALLED_SECONDS)
            status = (
                Status.CALLER_TIMED_OUT if stalled or self._timeout < admission.timeout else Status.TIMED_OUT
            )
            self._count(status, waited)
            if sys.version_info >= (3, 11) and self._expired:
                self._task.uncancel()
            if self._evicted and waited < self._timeout:
                raise RequestError(
                    status, "the body was too slow to arrive at a full server; retry"
                ) from None
            what = "the body was still arriving at" if stalled else "the request passed"
            raise RequestError(status, f"{what} its deadline of {self._timeout * 1000:g} ms") from None
        else:  # A gRPC caller gave up.
            self._count(Status.ABANDONED, waited)

    def _count(self, status: Status, waited: float) -> None:
        metrics = self._admission.metrics
        metrics.requests[status.outcome].inc()
        # The wait tells an impatient caller from a revision that keeps every caller waiting.
        if status.outcome == "abandoned" and not self._receiving:
            metrics.abandoned.observe(waited)


def overloaded() -> RequestError:
    return RequestError(Status.OVERLOADED, "the server's queue is full; retry later, or add replicas")
