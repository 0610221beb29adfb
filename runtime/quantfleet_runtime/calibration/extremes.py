"""The lowest and the highest value in each channel of a convolutional network's tensors."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from quantfleet_runtime.core.engine import session_options
from quantfleet_runtime.core.tensors import Tensors


def channel_extremes(
    model: onnx.ModelProto, tensors: Sequence[str], rows: Iterable[Tensors]
) -> dict[str, NDArray[Any]]:
    """For each of `tensors`, whose channels lie along axis 1: a row of minima and one of maxima."""
    found: dict[str, NDArray[Any]] = {}
    for results in observe(model, tensors, rows):
        for name, tensor in results.items():
            others = (0, *range(2, tensor.ndim))
            seen = found.setdefault(name, np.zeros((2, tensor.shape[1]), np.float32))
            np.minimum(seen[0], tensor.min(axis=others, initial=0), out=seen[0])
            np.maximum(seen[1], tensor.max(axis=others, initial=0), out=seen[1])
    return found


def observe(model: onnx.ModelProto, tensors: Sequence[str], rows: Iterable[Tensors]) -> Iterator[Tensors]:
    """The values of `tensors` on each row."""
    if not tensors:
        return
    observed = copy.deepcopy(model)
    del observed.graph.output[:]
    observed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensors)
    options = session_options({})
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(observed.SerializeToString(), options, ["CPUExecutionProvider"])
    inputs = [value.name for value in session.get_inputs()]
    for row in rows:
        yield dict(
            zip(tensors, session.run(list(tensors), {name: row[name] for name in inputs}), strict=True)
        )
