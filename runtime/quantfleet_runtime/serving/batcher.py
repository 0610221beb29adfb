"""Dynamic batching with no timer: a free worker takes whatever is waiting, at once.

Batches therefore form only while the workers are busy, and an idle server adds no wait. Workers go
from one batch to the next without a turn of the event loop, which keeps the engine fed.
"""

import asyncio
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from quantfleet_runtime.core.tensors import Tensors, collate, rows_of, split
from quantfleet_runtime.serving.delivery import Delivery
from quantfleet_runtime.serving.errors import RequestError, Status, invalid
from quantfleet_runtime.serving.metrics import Metrics
from quantfleet_runtime.serving.model import Model

_log = logging.getLogger(__name__)

_MAX_PADDING = 1.15
"""On a CPU, padding costs as much as real tokens do, so only rows of about one length share a batch."""
_LOOKAHEAD = 64
"""How far down the queue to look for other rows for a batch."""


@dataclass(slots=True)
class _Work:
    tensors: Tensors
    rows: int
    kind: Hashable
    """Equal for work that can be joined; None for work that runs alone."""
    length: int
    decode: Callable[[Tensors], Any] | None
    future: "asyncio.Future[Any]"
    queued_at: float
    result: Any = None


class Batcher:
    def __init__(
        self,
        model: Model,
        run: Callable[[Tensors], Tensors],
        max_batch_size: int,
        metrics: Metrics,
        on_engine_error: Callable[[], None],
    ) -> None:
        self._run_model = run
        self._model = model
        self._metrics = metrics
        self._on_engine_error = on_engine_error
        joinable = model.has_batch_axis and model.independent_rows
        self.batch_size = (model.fixed_batch_size or max_batch_size) if joinable else 1

        self._loop = asyncio.get_running_loop()
        self._delivery = Delivery()
        self._queue: deque[_Work] = deque()
        metrics.queued.set_function(lambda: len(self._queue))
        self._lock = threading.Lock()
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._wakeup_scheduled = False
        self._idle = model.workers
        self._stopped = False
        # Daemons, because a call into a hung engine never returns.
        self._workers = [
            threading.Thread(target=self._work, name=f"worker-{n}", daemon=True) for n in range(model.workers)
        ]
        for worker in self._workers:
            worker.start()

    def submit(self, tensors: Tensors) -> "asyncio.Future[Tensors]":
        """On the event loop, for a caller's own tensors. Cancel the future to withdraw them."""
        future = self._loop.create_future()
        self._add(tensors, None, future)
        if not self._wakeup_scheduled:
            # After the requests that arrived in the same turn of the loop, so that they share a batch.
            self._wakeup_scheduled = True
            self._loop.call_soon(self._wake_from_loop)
        return future

    def add_sample(
        self, tensors: Tensors, decode: Callable[[Tensors], Any], future: "asyncio.Future[Any]"
    ) -> None:
        """From any thread. `future` gets what `decode` makes of the sample's outputs."""
        if not future.done():  # It may have been withdrawn while it was prepared.
            self._add(tensors, decode, future)
            self._wake()

    def _add(
        self, tensors: Tensors, decode: Callable[[Tensors], Any] | None, future: "asyncio.Future[Any]"
    ) -> None:
        # Only a task's samples are padded: raw tensors would come back at the length of the batch's longest.
        kind: Hashable = None
        length = 0
        if self.batch_size > 1:
            padded = self._model.task.pad_values if decode else {}
            shapes = [tensor.shape[2 if name in padded else 1 :] for name, tensor in tensors.items()]
            kind = (decode is None, *shapes)
            if padded:
                length = max((t.shape[1] for name, t in tensors.items() if name in padded), default=0)
        rows = rows_of(tensors) if self._model.has_batch_axis else 1
        self._queue.append(_Work(tensors, rows, kind, length, decode, future, time.monotonic()))

    def free_withdrawn(self) -> None:
        """Their memory has left the budget, and a long run could let any number of them pile up."""
        with self._lock:
            for work in list(self._queue):
                if work.future.done():
                    work.tensors, work.decode = {}, None

    def stop(self) -> None:
        self._stopped = True
        for _ in self._workers:
            self._wakeups.put(None)
        deadline = time.monotonic() + 1
        for worker in self._workers:
            worker.join(max(0, deadline - time.monotonic()))

    def _wake_from_loop(self) -> None:
        self._wakeup_scheduled = False
        self._wake()

    def _wake(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def _work(self) -> None:
        while not self._stopped:
            batch = self._take()
            if not batch:
                self._wakeups.get()
                continue
            now = time.monotonic()
            # By no name of its own, which would keep a request's tensors while this worker is idle.
            for queued_at in [work.queued_at for work in batch]:
                self._metrics.queue.observe(now - queued_at)
            self._answer(batch)
            with self._lock:
                self._idle += 1
            runs_waiting = len(self._queue) / (self.batch_size * len(self._workers))
            self._delivery.send([(w.future, w.result) for w in batch], time.monotonic() - now, runs_waiting)

    def _take(self) -> list[_Work]:
        """The oldest work, with whatever can join it."""
        queue = self._queue
        with self._lock:
            while queue and queue[0].future.done():
                queue.popleft()
            if not queue:
                return []
            # A padded batch costs the same when it is full; any other is shared with the idle workers.
            share = len(queue) if self._model.fixed_batch_size else math.ceil(len(queue) / self._idle)
            batch = [queue.popleft()]
            if batch[0].kind is not None:
                self._fill(batch, share)
            self._idle -= 1
            if queue and self._idle:
                self._wake()
        return batch

    def _fill(self, batch: list[_Work], share: int) -> None:
        first = batch[0]
        rows, shortest, longest = first.rows, first.length, first.length
        passed_over: list[_Work] = []
        while self._queue and rows < self.batch_size and len(batch) < share and len(passed_over) < _LOOKAHEAD:
            work = self._queue.popleft()
            if work.future.done():
                continue
            low, high = min(shortest, work.length), max(longest, work.length)
            if work.kind == first.kind and rows + work.rows <= self.batch_size and high <= low * _MAX_PADDING:
                batch.append(work)
                rows, shortest, longest = rows + work.rows, low, high
            else:
                passed_over.append(work)
        self._queue.extendleft(reversed(passed_over))

    def _answer(self, batch: list[_Work]) -> None:
        try:
            parts = self._run(batch)
        except Exception as error:  # Engines' errors share no narrower base.
            if len(batch) == 1:
                self._retry(batch[0], error)
            else:
                # Alone, so that one caller's bad input fails no other's.
                for work in batch:
                    self._answer([work])
            return
        for work, outputs in zip(batch, parts, strict=True):
            try:
                work.result = work.decode(outputs) if work.decode else outputs
            except Exception as error:  # Raised in the request that it belongs to.
                work.result = error

    def _retry(self, work: _Work, error: Exception) -> None:
        """Raw tensors are to blame only if they fail on both sides of an input that works."""
        if work.decode is None and self._model.runs_known_input():
            try:
                work.result = self._run([work])[0]
            except Exception:
                work.result = invalid(f"the model cannot run on these tensors: {error}")
            return
        # The engine's own message may quote the input.
        _log.error("The engine failed with %s", type(error).__name__)
        self._on_engine_error()
        work.result = RequestError(Status.FAILED, f"the engine failed: {error}")

    def _run(self, batch: list[_Work]) -> list[Tensors]:
        padding: Mapping[str, int] = self._model.task.pad_values if batch[0].decode else {}
        inputs = collate([work.tensors for work in batch], padding)
        started = time.monotonic()
        outputs = self._run_model(inputs)
        rows = [work.rows for work in batch]
        self._metrics.compute.observe(time.monotonic() - started)
        self._metrics.batch_size.observe(sum(rows))
        if (parts := split(outputs, rows)) is None:
            raise ValueError("an output does not have one row for each row of the input")
        return parts
