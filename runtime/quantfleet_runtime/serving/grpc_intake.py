"""Reading gRPC messages under a memory limit.

grpc buffers a whole message before Python learns its size, and nothing can pause a read. So calls take turns,
as many at once as memory has room for if each brings the largest message. Until then flow control leaves
their bytes with the caller. A small message has arrived already, and its turn ends at once. Any other must
not keep the queue waiting: if memory stands still it has stalled, and reads on without a turn; if not it is
large, and is refused unless it is the oldest.

In the order of arrival, a small message would still wait for the turn of every large one. So senders of small
messages go first and have a turn of their own, and senders of large ones go last.
"""

import asyncio
import time
from collections import deque
from typing import Any

import grpc

from quantfleet_runtime.serving.admission import overloaded
from quantfleet_runtime.serving.budget import GRACE_SECONDS, SMALL_BYTES, Budget, Holding, out_of_memory
from quantfleet_runtime.serving.errors import RequestError, Status
from quantfleet_runtime.serving.grpc_senders import Expected, Senders

WINDOW_BYTES = 160 << 10
"""What a call may send before its turn: a picture of 224 x 224 needs no round trip."""

_TICK_SECONDS = 0.01
_TURN_TICKS = 3
"""Not a time, which would also pass while the event loop is too busy to end a read."""
_SMALL_TURN_TICKS = 30
"""A message that is small, but over the window, needs round trips."""
_QUEUE_SECONDS = 0.5
_STILL_BYTES = 1 << 20
_SPARE_FOR_STALLED = 5
_COPIES = 4
"""Of one message at a time, on its way from grpc into tensors."""


class _Read:
    __slots__ = ("began", "expected", "peer", "refusal", "task", "ticks")

    def __init__(self, peer: str, expected: Expected) -> None:
        task = asyncio.current_task()
        assert task is not None
        self.task = task
        self.began = 0.0
        self.peer, self.expected = peer, expected
        self.ticks = 0
        self.refusal: RequestError | None = None

    def refuse(self, error: RequestError) -> None:
        if self.refusal is None:
            self.refusal = error
            self.task.cancel()

    def too_slow(self) -> None:
        self.refuse(
            RequestError(Status.CALLER_TIMED_OUT, "the message was too slow to arrive; send it again")
        )


class Intake:
    def __init__(self, budget: Budget, limit: int, max_bytes: int) -> None:
        self._budget, self._limit, self._max_bytes = budget, limit, max_bytes
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[tuple[_Read, asyncio.Future[None]]] = deque()
        # Dictionaries, for their order.
        self._turns: dict[_Read, None] = {}
        self._overdue: dict[_Read, None] = {}
        self._senders = Senders()
        self._spare = 0
        """How many of the largest messages memory could take."""
        self._resident: deque[int] = deque(maxlen=_TURN_TICKS + 1)
        self._ticking = False

    async def read(self, context: Any) -> bytes | None:
        """None if the call ended without a message, as it does when grpc refuses one for its size."""
        peer, budget = context.peer(), self._budget
        read, holding, size = _Read(peer, self._senders.expect(peer, budget.clock)), Holding(budget), None
        if not self._ticking:
            self._tick(at_least_once=True)
        try:
            holding.take(WINDOW_BYTES)
            if (not self._waiting and self._has_turn()) or self._has_own_turn(read):
                self._begin(read)
            else:
                turn = self._loop.create_future()
                self._waiting.append((read, turn))
                read.began = time.monotonic()
                await turn
            size = self._max_bytes  # Unless it arrives.
            holding.wait_for_caller(read.too_slow)
            message = await context.read()
            if message is grpc.aio.EOF:
                return None
            size = len(message)
            return bytes(message)
        except asyncio.CancelledError:
            if read.refusal is None:
                raise
            raise read.refusal from None
        finally:
            if size is not None:
                self._senders.record(peer, budget.clock, large=size > SMALL_BYTES)
            holding.release()
            self._turns.pop(read, None)
            self._overdue.pop(read, None)
            self._give_turns()

    def _has_turn(self) -> bool:
        # Half, as a message grows when it is parsed. But two if possible: a large one may keep the first.
        return len(self._turns) < max(self._spare // 2, 2 if self._spare >= 0 else 1)

    def _has_own_turn(self, read: _Read) -> bool:
        if read.expected is not Expected.SMALL or self._spare < 0:
            return False
        return all(other.expected is not Expected.SMALL for other in self._turns)

    def _begin(self, read: _Read) -> None:
        read.began = time.monotonic()
        self._turns[read] = None

    def _give_turns(self) -> None:
        while self._waiting:
            read, turn = first = min(self._waiting, key=lambda waiting: waiting[0].expected)
            if not (self._has_turn() or self._has_own_turn(read)):
                return
            self._waiting.remove(first)
            if not turn.done():
                self._begin(read)
                turn.set_result(None)

    def _tick(self, at_least_once: bool = False) -> None:
        self._ticking = bool(at_least_once or self._turns or self._overdue or self._waiting)
        if not self._ticking:
            return
        self._loop.call_later(_TICK_SECONDS, self._tick)
        budget = self._budget
        self._resident.append(budget.resident())
        free = (self._limit - self._resident[-1]) // budget.shares - budget.working
        self._spare = free // self._max_bytes - _COPIES
        now = time.monotonic()
        self._end_long_turns(now)
        if self._spare < _SPARE_FOR_STALLED:
            # The oldest are spared if they can be, or a slow message would never arrive.
            for read in list(self._overdue)[max(0, self._spare - len(self._turns)) :]:
                read.refuse(out_of_memory())
        for read, _ in self._waiting:
            if now - read.began >= budget.patience:
                read.refuse(overloaded())
            elif read.expected is Expected.UNKNOWN:  # A flood's calls all arrive before the first is read.
                read.expected = self._senders.expect(read.peer, budget.clock)
        self._give_turns()

    def _end_long_turns(self, now: float) -> None:
        still = max(self._resident) - min(self._resident) < _STILL_BYTES
        pressed = self._waiting and now - self._waiting[0][0].began > _QUEUE_SECONDS
        only = len(self._turns) == 1
        for index, read in enumerate(list(self._turns)):
            read.ticks += 1
            if read.ticks <= _TURN_TICKS or not self._waiting:
                continue
            if still and self._spare >= _SPARE_FOR_STALLED:
                self._overdue[read] = self._turns.pop(read)
            elif read.expected is Expected.SMALL and read.ticks <= _SMALL_TURN_TICKS:
                continue
            elif pressed and (index or (only and now - read.began > GRACE_SECONDS)):
                read.refuse(out_of_memory())
