"""What calibration learned about each tensor, and the file that holds it."""

import zipfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.calibration.histogram import Distribution, Histogram, distribution
from quantfleet_runtime.calibration.methods import COSTS, Range, cheapest_range, percentile_range


@dataclass(frozen=True)
class TensorStatistics:
    keys: NDArray[Any]
    """The occupied bins."""
    counts: NDArray[Any]
    extremes: NDArray[Any]
    """The minimum and the maximum, then their moving averages."""
    channels: NDArray[Any]
    """For the input of a matrix product, a row of each channel's minimum and one of its maximum."""
    means: NDArray[Any]
    """For the input of a layer, each channel's mean."""

    @classmethod
    def of(
        cls, histogram: Histogram, channels: NDArray[Any] | None = None, means: NDArray[Any] | None = None
    ) -> "TensorStatistics":
        keys = np.flatnonzero(histogram.counts)
        extremes = [histogram.low, histogram.high, histogram.average_low, histogram.average_high]
        return cls(
            keys.astype(np.uint16),
            histogram.counts[keys],
            np.array(extremes if len(keys) else [0.0] * 4),
            np.empty((2, 0), np.float32) if channels is None else channels,
            np.empty(0, np.float32) if means is None else means,
        )

    def distribution(self) -> Distribution:
        return distribution(self.keys, self.counts, float(self.extremes[0]), float(self.extremes[1]))

    def range(self, method: str, symmetric: bool, percentile: float = 99.99) -> Range:
        low, high = (float(end) for end in self.extremes[2 if method == "MovingAverage" else 0 :][:2])
        if method not in ("MinMax", "MovingAverage") and len((values := self.distribution()).counts):
            if method == "Percentile":
                return percentile_range(values, symmetric, percentile)
            return cheapest_range(values, symmetric, COSTS[method])
        limit = max(abs(low), abs(high))
        return (-limit, limit) if symmetric else (low, high)


class Statistics:
    def __init__(
        self, tensors: Mapping[str, TensorStatistics], limits: Mapping[str, Range] | None = None
    ) -> None:
        """No asymmetric range reaches beyond its tensor's `limits`. They are not saved."""
        self.tensors = tensors
        self._limits = limits or {}
        self._ranges: dict[tuple[str, str, bool, float], Range] = {}

    def ranges(
        self, method: str, symmetric: bool, percentile: float = 99.99, only: Collection[str] | None = None
    ) -> dict[str, Range]:
        """By tensor. `method` is spelled as in a manifest. A tensor that was always zero gets (0, 0)."""
        found = {}
        for name, tensor in self.tensors.items():
            if only is None or name in only:
                key = (name, method, symmetric, percentile)
                if key not in self._ranges:
                    self._ranges[key] = tensor.range(method, symmetric, percentile)
                low, high = self._ranges[key]
                if name in self._limits and not symmetric:
                    low, high = (float(np.clip(end, *self._limits[name])) for end in (low, high))
                found[name] = (low, high)
        return found

    def save(self, path: Path) -> None:
        """Equal statistics give equal bytes, which `numpy.savez` does not promise."""
        arrays: dict[str, NDArray[Any]] = {"names": np.array(list(self.tensors), np.str_)}
        for index, tensor in enumerate(self.tensors.values()):
            arrays |= {f"{index}-{field}": array for field, array in vars(tensor).items()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as file:
                    np.save(file, array, allow_pickle=False)

    @classmethod
    def load(cls, path: Path) -> "Statistics":
        fields = TensorStatistics.__dataclass_fields__
        with np.load(path, allow_pickle=False) as arrays:
            return cls(
                {
                    str(name): TensorStatistics(*(arrays[f"{index}-{field}"] for field in fields))
                    for index, name in enumerate(arrays["names"])
                }
            )
