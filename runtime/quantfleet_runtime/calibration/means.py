"""The mean of each input channel of every layer, which bias correction needs."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from quantfleet_runtime.calibration.wiring import attribute

_CHANNEL_AXES = {"Conv": 1, "Gemm": -1, "MatMul": -1, "Attention": -1}


class ChannelMeans:
    def __init__(
        self, nodes: Iterable[onnx.NodeProto], constants: Collection[str], wanted: Collection[str]
    ) -> None:
        axes: dict[str, set[int | None]] = {}
        for node in nodes:
            if node.op_type in _CHANNEL_AXES and node.input[0] in wanted and node.input[1] in constants:
                transposed = attribute(node, "transA", 0)
                axes.setdefault(node.input[0], set()).add(None if transposed else _CHANNEL_AXES[node.op_type])
        # Layers that read one tensor along different axes have no channels in common.
        self._axes = {name: axis for name, (axis, *others) in axes.items() if axis is not None and not others}
        self._sums: dict[str, NDArray[np.float64]] = {}
        self._counts: Counter[str] = Counter()

    def __contains__(self, name: str) -> bool:
        return name in self._axes

    def add(self, name: str, tensor: NDArray[Any], unpadded: NDArray[Any]) -> None:
        if name not in self._axes or not unpadded.size:
            return
        axis = self._axes[name] % tensor.ndim
        if unpadded.shape[axis] == tensor.shape[axis]:  # Or else the channels were taken for positions.
            others = tuple(other for other in range(tensor.ndim) if other != axis)
            sums = unpadded.sum(axis=others, dtype=np.float32).astype(np.float64)
            self._sums[name] = self._sums.get(name, 0) + sums
            self._counts[name] += unpadded.size // sums.size

    def of(self, name: str) -> NDArray[np.float32] | None:
        if name not in self._sums or not np.isfinite(self._sums[name]).all():
            return None
        return (self._sums[name] / self._counts[name]).astype(np.float32)
