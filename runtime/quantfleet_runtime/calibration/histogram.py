"""A histogram that needs no range beforehand.

A value's bin is the top 16 bits of its float32 form: the sign, the exponent and seven bits of the
mantissa. Every bin is therefore under 1% wide, at any magnitude, and one pass is enough.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

BINS = 1 << 16
_NEGATIVE = 1 << 15
_CHUNK = 1 << 15  # Keeps the keys in the CPU's cache.
_AVERAGING = 0.01
_NEGLIGIBLE = 2.0**-20  # Of the largest magnitude: zero even in 16 bits.


@dataclass(frozen=True)
class Distribution:
    """The occupied bins in rising order. Values are taken to lie evenly within a bin."""

    left: Floats
    right: Floats
    counts: Floats
    zeros: float
    """Kept apart, because zero is always quantized exactly."""
    low: float
    high: float

    def below(self, points: Floats) -> Floats:
        """How many values other than zero lie below each point."""
        found: Floats = np.interp(points, *self._ranks)
        return found

    def excess(self, points: Floats) -> Floats:
        """For each point, by how much the values above it exceed it in all. Zeros are left out."""
        at = np.minimum(np.searchsorted(self.right, points), len(self.counts) - 1)
        left, right = self.left[at], self.right[at]
        start = np.clip(points, left, right)
        share = np.divide(right - start, right - left, out=(points < right) * 1.0, where=right > left)
        later_count, later_total = self._later
        within = self.counts[at] * share * ((start + right) / 2 - points)
        found: Floats = later_total[at] - points * later_count[at] + within
        return found

    @cached_property
    def moments(self) -> tuple[float, float, float]:
        """The number of values other than zero, their sum, and the sum of their squares."""
        centres, widths = (self.left + self.right) / 2, self.right - self.left
        terms = (1, centres, centres * centres + widths * widths / 12)
        count, total, power = (float((self.counts * term).sum()) for term in terms)
        return count, total, power

    @cached_property
    def _ranks(self) -> tuple[Floats, Floats]:
        after = np.cumsum(self.counts)
        edges = np.column_stack([self.left, self.right]).ravel()
        return edges, np.column_stack([after - self.counts, after]).ravel()

    @cached_property
    def _later(self) -> Floats:
        """The number and the sum of the values in the bins after each one."""
        own = np.stack([self.counts, self.counts * (self.left + self.right) / 2])
        later: Floats = np.cumsum(own[:, ::-1], axis=1)[:, ::-1] - own
        return later


class Histogram:
    def __init__(self) -> None:
        # Pages that no value falls in are never touched, so most of this costs no memory.
        self.counts: NDArray[np.int64] = np.zeros(BINS, np.int64)
        self.low, self.high = np.inf, -np.inf
        self.average_low = self.average_high = 0.0
        self._updates = 0
        self._positive_averages = (0.0, 0.0)

    def add(self, tensor: NDArray[Any]) -> None:
        """Counts one row's finite values."""
        values = np.ascontiguousarray(tensor, np.float32).reshape(-1)
        if not values.size:
            return
        low, high = float(values.min()), float(values.max())
        if not np.isfinite(low + high):
            self.add(values[np.isfinite(values)])
            return
        bits = values.view(np.uint32)
        for start in range(0, len(bits), _CHUNK):
            np.add.at(self.counts, (bits[start : start + _CHUNK] >> 16).astype(np.intp), 1)
        self.low, self.high = min(self.low, low), max(self.high, high)
        self._updates += 1
        # A plain mean at first, or the first row would outweigh the next hundred.
        weight = max(1 / self._updates, _AVERAGING)
        self.average_low += weight * (low - self.average_low)
        self.average_high += weight * (high - self.average_high)
        floor, ceiling = self._positive_averages
        self._positive_averages = (
            floor + weight * (max(low, 0) - floor),
            ceiling + weight * (max(high, 0) - ceiling),
        )

    def rectified(self) -> "Histogram":
        """What a Relu makes of these values, which saves counting its output."""
        result = Histogram()
        occupied = np.flatnonzero(self.counts[:_NEGATIVE])
        result.counts[occupied] = self.counts[occupied]
        result.counts[0] += self.counts[_NEGATIVE:].sum()
        result.low, result.high = max(self.low, 0.0), max(self.high, 0.0)
        result.average_low, result.average_high = self._positive_averages
        return result


def distribution(keys: NDArray[Any], counts: NDArray[Any], low: float, high: float) -> Distribution:
    """From the occupied bins of a histogram, and its exact extremes."""
    first = keys.astype(np.uint32) << np.uint32(16)
    near = first.view(np.float32).astype(np.float64)
    far = (first | np.uint32(0xFFFF)).view(np.float32).astype(np.float64)
    kept = np.abs(near) > max(abs(low), abs(high)) * _NEGLIGIBLE
    order = np.argsort(near[kept])
    left, right = (np.clip(end(near, far)[kept][order], low, high) for end in (np.minimum, np.maximum))
    return Distribution(
        left, right, counts[kept][order].astype(np.float64), float(counts[~kept].sum()), low, high
    )
