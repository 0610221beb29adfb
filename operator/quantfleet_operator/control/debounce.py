"""The beat on which changes are taken in. Together they need fewer reconciles, and find the CPU warm."""

import math
import time

_CALM_SECONDS, _BUSY_SECONDS = 0.25, 1.0
_BUSY_RATE = 25
"""Changes a second, which one resource does not keep up."""
_MEMORY_SECONDS = 5


class Beat:
    def __init__(self) -> None:
        self._rate = 0.0
        self._counted_at = 0.0

    def count(self, changes: int) -> None:
        now = time.monotonic()
        self._rate, self._counted_at = self._rate_at(now) + changes / _MEMORY_SECONDS, now

    def until_next(self) -> float:
        now = time.monotonic()
        period = _BUSY_SECONDS if self._rate_at(now) > _BUSY_RATE else _CALM_SECONDS
        return period - now % period

    def _rate_at(self, now: float) -> float:
        return self._rate * math.exp((self._counted_at - now) / _MEMORY_SECONDS)
