"""The gain and the shift that bring each channel of a quantized layer's results back to the float ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.calibration.methods import Range

_PLACES = 8192
_OUTLYING = 3
"""Errors count up to this many times their mean size."""
_SHIFT_DOUBT, _GAIN_DOUBT = 16, 64
"""As many places without error are added to those seen, so that a few rows correct only a little."""
_MOST_LOST = 0.2


def correction(
    exact: Sequence[NDArray[Any]], actual: Sequence[NDArray[Any]], passing: Range
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Rows have their channels along axis 1. Only results within `passing` count, and no error counts in
    full that is far out: a plain mean would move every place to make up for the few that were clipped."""
    stride = sum(row[:, 0].size for row in exact) // _PLACES | 1
    wanted = _sample(exact, stride)
    counted = (wanted > passing[0]) & (wanted < passing[1])
    counts = counted.sum(axis=1, keepdims=True)

    def mean(values: NDArray[Any]) -> NDArray[Any]:
        found: NDArray[Any] = values.sum(axis=1, keepdims=True, where=counted) / np.maximum(counts, 1)
        return found.astype(np.float32)

    errors = wanted - _sample(actual, stride)
    bound = _OUTLYING * mean(np.abs(errors))
    errors = errors.clip(-bound, bound)
    centre, error = mean(wanted), mean(errors)
    signal = wanted - centre
    lost = mean(errors * signal) / np.maximum(mean(signal * signal), 1e-30)
    gain = 1 / (1 - (lost * counts / (counts + _GAIN_DOUBT)).clip(-_MOST_LOST, _MOST_LOST))
    shift = error * counts / (counts + _SHIFT_DOUBT) - (gain - 1) * (centre - error)
    return gain[:, 0].astype(np.float32), shift[:, 0].astype(np.float32)


def _sample(rows: Sequence[NDArray[Any]], stride: int) -> NDArray[Any]:
    """Channels, then places. Each row starts at another place."""
    planes = (np.moveaxis(row, 1, 0).reshape(row.shape[1], -1) for row in rows)
    return np.concatenate([plane[:, index % stride :: stride] for index, plane in enumerate(planes)], axis=1)
