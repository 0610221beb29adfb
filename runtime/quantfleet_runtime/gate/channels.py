"""The channels of one output, sorted into groups of like scale.

Nothing tells which axis of a bare tensor holds its channels, so each axis is taken in turn. A detector's
output then falls into boxes and scores along one axis, and stays a single group along the others.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.tasks.base import Rows

Indices = NDArray[np.intp]

_NOISE = 1e-3
"""A channel that moves by less than this, and by less than this share of the liveliest, is a constant."""
_GAP = 4
"""A new group starts where no channel's spread is within this factor."""
_FAINT = 0.25
"""Of the largest spread in its group. A weaker channel, such as a class that never shows, is mostly noise."""
_STEADY = 0.01
"""A channel that varies by less than this share of its value, beside livelier ones, counts by its value."""
_UNRELATED = 0.25
"""The correlation under which a channel no longer follows its original."""
_SHRUNK = 0.4
"""The slope against its original under which a channel has been flattened or clipped away."""
_SWAMPED = 3.0
"""The error, in the channel's own deviations, that drowns it even if it still follows its original."""
_FEWEST_ACTIVE_ROWS = 5
_FEW_CHANNELS = 16
_TINY = 0.05


class Channels:
    """The float model's values along one axis."""

    def __init__(self, rows: Sequence[NDArray[Any]], axis: int) -> None:
        self.axis, self._rows = axis, rows
        self._count = sum(row.size for row in rows) / rows[0].shape[axis]
        size = rows[0].shape[axis]
        total, self.low, self.high = np.zeros(size), np.full(size, np.inf), np.full(size, -np.inf)
        for values in map(self._split, rows):
            total += values.sum(axis=1)
            self.low = np.minimum(self.low, values.min(axis=1))
            self.high = np.maximum(self.high, values.max(axis=1))
        self._mean = total / self._count
        energy, squared = np.zeros((2, size))
        for values in map(self._split, rows):
            of_row = np.square(values - self._mean[:, None]).sum(axis=1)
            energy, squared = energy + of_row, squared + np.square(of_row)
        self._deviation = np.sqrt(energy / self._count)
        self._active_rows = np.square(energy) / np.maximum(squared, 1e-300)
        self._spread = np.maximum(self.high - self._mean, self._mean - self.low)
        steady = (self._deviation < _STEADY * abs(self._mean)) & (10 * self._spread < self._spread.max())
        self._scale = np.maximum(np.where(steady, abs(self._mean), self._deviation), 1e-30)
        self.groups = list(self._groups())

    def _split(self, tensor: NDArray[Any]) -> Rows:
        """By channel. Masks and log-probabilities hold infinities on purpose, which have no scale."""
        values = np.moveaxis(tensor, self.axis, 0).reshape(tensor.shape[self.axis], -1).astype(np.float64)
        return np.nan_to_num(values, posinf=0.0, neginf=0.0)

    def _groups(self) -> Iterator[Indices]:
        spread = self._spread
        order = np.argsort(-spread, kind="stable")
        order = order[spread[order] > _NOISE * min(1.0, spread.max())]
        number = np.cumsum(np.append(0, spread[order[:-1]] > _GAP * spread[order[1:]]))[: len(order)]
        # Probabilities share one scale, however small some of them stay.
        probable = ((self.low >= 0) & (self.high <= 1))[order]
        if probable.any():
            number[probable] = number[probable][0]
        for group in np.unique(number):
            yield np.sort(order[number == group])

    def strong(self, group: Indices) -> Indices:
        spread, probable = self._spread[group], (self.low[group] >= 0) & (self.high[group] <= 1)
        # Each of a few measurements means something, whatever its size.
        few = len(self._spread) <= _FEW_CHANNELS
        return np.compress((spread >= _FAINT * spread.max()) | (few & ~probable), group)

    def may_be_noise(self, members: Indices) -> bool:
        """Whether they fire on a row or two, or are a tiny exception among large channels."""
        peaks = np.maximum(abs(self.low), abs(self.high))
        tiny = peaks[members].max() < _TINY * min(1.0, peaks.max())
        exception = len(members) < max(2, len(peaks) / 5)
        return bool((tiny and exception) or self._active_rows[members].max() < _FEWEST_ACTIVE_ROWS)

    def errors(self, row: int, actual: NDArray[Any]) -> Rows:
        """By channel: one row's error, where 1 is as far off as a constant would be on average."""
        error = self._split(self._rows[row]) - self._split(actual)
        relative: Rows = np.sqrt(np.square(error).mean(axis=1)) / self._scale
        return relative

    def compare(self, answers: Sequence[NDArray[Any]]) -> tuple[Rows, NDArray[np.bool_]]:
        """By channel: its error over all rows, and whether it has lost its signal."""
        error, shift, energy, shared = np.zeros((4, len(self._mean)))
        for expected, actual in zip(self._rows, answers, strict=True):
            before, after = (self._split(tensor) - self._mean[:, None] for tensor in (expected, actual))
            error += np.square(before - after).sum(axis=1)
            shift += after.sum(axis=1)
            energy += np.square(after).sum(axis=1)
            shared += (before * after).sum(axis=1)
        relative = np.sqrt(error / self._count) / self._scale
        deviation = np.sqrt(np.maximum(energy / self._count - np.square(shift / self._count), 0))
        covariance = shared / self._count
        unrelated = covariance <= _UNRELATED * deviation * self._deviation
        shrunk = covariance < _SHRUNK * np.square(self._deviation)
        lost = ((unrelated | shrunk) & (relative > 0.5)) | (relative > _SWAMPED)
        return relative, lost & (self._active_rows >= _FEWEST_ACTIVE_ROWS)


def channels_of(rows: Sequence[NDArray[Any]]) -> list[Channels]:
    """For each axis that has one size in all rows. An output with no such axis is one channel."""
    if rows[0].dtype.kind != "f" or not all(row.size and row.ndim == rows[0].ndim for row in rows):
        return []
    sizes = [{row.shape[axis] for row in rows} for axis in range(rows[0].ndim)]
    fixed = [axis for axis, seen in enumerate(sizes) if len(seen) == 1]
    return [Channels(rows, axis) for axis in [a for a in fixed if sizes[a] != {1}] or fixed[:1]]
