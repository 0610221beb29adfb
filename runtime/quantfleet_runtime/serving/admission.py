"""The bounds on what a server holds and for how long, and the count of how each request ended."""

import asyncio
import logging
import sys
import time
import traceback
from types import TracebackType

from quantfleet_api.spec.server import Server
from quantfleet_runtime.serving.errors import RequestError, Status
from quantfleet_runtime.serving.metrics import Metrics

_log = logging.getLogger(__name__)

_LARGEST_REQUESTS_HELD = 8
"""The bodies of all pending requests together may be this many times `maxRequestBytes`."""
_SMOOTHING = 0.05
_STALLED_SECONDS = 0.1
"""A body that is still arriving this late is the caller's fault. A shorter timeout is the revision's."""


class Admission:
    """Used from the event loop alone."""

    def __init__(self, options: Server, metrics: Metrics) -> None:
        self.metrics = metrics
        self.timeout = options.request_timeout_milliseconds / 1000
        self.pending = 0
        self.last_arrival = 0.0
        self.free_bytes = all_bytes = options.max_request_bytes * _LARGEST_REQUESTS_HELD
        self._max_pending = options.max_pending_requests
        self._seconds_each = 0.0
        self._last_success = 0.0
        metrics.pending.set_function(lambda: self.pending)
        metrics.pending_bytes.set_function(lambda: all_bytes - self.free_bytes)

    def has_room(self) -> bool:
        # A slow model would fill the queue with requests that can only time out, so they are refused too.
        return self.pending < self._max_pending and self.pending * self._seconds_each < self.timeout * 0.8

    def record_success(self, arrival: float, now: float) -> None:
        self.metrics.duration.observe(now - arrival)
        self._seconds_each += _SMOOTHING * (now - max(arrival, self._last_success) - self._seconds_each)
        self._last_success = now


class Ticket:
    """An inference request's stay, as a `with` block that only `RequestError` and cancellation leave."""

    __slots__ = ("_admission", "_arrival", "_bytes", "_expired", "_task", "_timeout", "_timer", "receiving")

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._arrival = admission.last_arrival = time.monotonic()
        self._timeout = admission.timeout
        self._bytes = 0
        self._expired = False
        self.receiving = False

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
        if size > self._admission.free_bytes:
            raise overloaded()
        self._admission.free_bytes -= size
        self._bytes += size

    def shorten(self, seconds: float) -> None:
        """Applies the caller's own deadline, counted from arrival."""
        if seconds < self._timeout:
            self._timeout = seconds
            self._timer.cancel()
            self._timer = self._task.get_loop().call_later(
                self._arrival + seconds - time.monotonic(), self._expire
            )

    def _expire(self) -> None:
        self._expired = True
        self._task.cancel()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        admission, now = self._admission, time.monotonic()
        self._timer.cancel()
        admission.pending -= 1
        admission.free_bytes += self._bytes
        waited = now - self._arrival
        if error is None and waited <= self._timeout:
            admission.metrics.requests["success"].inc()
            admission.record_success(self._arrival, now)
        elif isinstance(error, RequestError):
            self._count(error.status, waited)
        elif isinstance(error, Exception):
            self._count(Status.FAILED, waited)
            # Where, but not the message, which may quote the request.
            _log.error("%s in a request:\n%s", type(error).__name__, "".join(traceback.format_tb(trace)))
            raise RequestError(Status.FAILED, "the server failed on this request; see its log") from None
        elif error is None or self._expired:
            stalled = self.receiving and self._timeout >= _STALLED_SECONDS
            status = (
                Status.CALLER_TIMED_OUT if stalled or self._timeout < admission.timeout else Status.TIMED_OUT
            )
            self._count(status, waited)
            if sys.version_info >= (3, 11) and self._expired:
                self._task.uncancel()
            what = "the body was still arriving at" if stalled else "the request passed"
            raise RequestError(status, f"{what} its deadline of {self._timeout * 1000:g} ms") from None
        else:  # A gRPC caller gave up.
            self._count(Status.ABANDONED, waited)

    def _count(self, status: Status, waited: float) -> None:
        metrics = self._admission.metrics
        metrics.requests[status.outcome].inc()
        # The wait tells an impatient caller from a revision that keeps every caller waiting.
        if status.outcome == "abandoned" and not self.receiving:
            metrics.abandoned.observe(waited)


def overloaded() -> RequestError:
    return RequestError(Status.OVERLOADED, "the server's queue is full; retry later, or add replicas")
