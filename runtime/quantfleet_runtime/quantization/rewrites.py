"""Changes to the float graph that leave its answers alone and make it quantize better."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from quantfleet_runtime.calibration import Statistics
from quantfleet_runtime.calibration.methods import Range
from quantfleet_runtime.quantization.graph import FloatGraph, has_outputs_first

FLOAT_OUTPUT_TYPES = ("MatMul", "Gemm")
"""Their integer kernels can write floats, which costs nothing and saves one rounding."""

_QUIETEST_CHANNEL = 1e-3
_OUTLIER = 6
"""Times the median channel's peak. Below this, smoothing gains too little for its extra node."""


@dataclass
class Rewritten:
    """The float graph as the quantizer gets it."""

    model: onnx.ModelProto
    selected: set[str]
    """The nodes to quantize."""
    ranges: dict[str, Range]
    means: dict[str, NDArray[Any]]
    """Of each channel of the layers' inputs."""


def smooth(draft: Rewritten, graph: FloatGraph, statistics: Statistics) -> None:
    """Divides each input channel of a layer by the root of its peak, and multiplies its weights by the
    same, so that both share an outlier.

    As in SmoothQuant, small weights take more of it. Large ones do not take less: in a feed-forward block
    the loudest channels have the largest weights too, and would become louder still.
    """
    model, selected = draft.model, draft.selected
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    readers: defaultdict[str, list[onnx.NodeProto]] = defaultdict(list)
    for node in model.graph.node:
        if node.name in selected and node.op_type in ("MatMul", "Attention") and graph.is_layer(node):
            tensor = statistics.tensors.get(node.input[0])
            private = len(graph.consumers[node.input[1]]) == 1 and len(weights[node.input[1]].dims) == 2
            if private and tensor and has_outliers(tensor.channels):
                readers[node.input[0]].append(node)
    added = {}
    for source, layers in readers.items():
        matrices = [numpy_helper.to_array(weights[layer.input[1]]) for layer in layers]
        channels = statistics.tensors[source].channels
        weight_peaks = _floored(np.max([np.abs(matrix).max(axis=1) for matrix in matrices], axis=0))
        weight_peaks = np.minimum(weight_peaks, np.median(weight_peaks))
        factors = np.sqrt(_floored(np.abs(channels).max(axis=0)) / weight_peaks)
        factors = (factors / np.median(factors)).astype(matrices[0].dtype)
        scaled = f"{source}_smoothed"
        model.graph.initializer.append(numpy_helper.from_array(1 / factors, f"{scaled}_factors"))
        added[layers[0].name] = helper.make_node("Mul", [source, f"{scaled}_factors"], [scaled], scaled)
        for layer, matrix in zip(layers, matrices, strict=True):
            weights[layer.input[1]].CopyFrom(
                numpy_helper.from_array(matrix * factors[:, None], layer.input[1])
            )
            layer.input[0] = scaled
        draft.ranges[scaled] = (float((channels[0] / factors).min()), float((channels[1] / factors).max()))
        if (means := statistics.tensors[source].means).size:
            draft.means[scaled] = means / factors
    insert_before(model, {name: [node] for name, node in added.items()})


def isolate(
    model: onnx.ModelProto, selected: Collection[str], ranges: dict[str, Range], spared: Collection[str]
) -> dict[str, Range]:
    """Gives quantized nodes their own copy of a tensor that float nodes read too. The quantizer would
    round it for every reader, and so round a transformer's residual stream at every layer."""
    nodes = model.graph.node
    rounded = {
        name for n in nodes if n.name in selected and n.op_type not in FLOAT_OUTPUT_TYPES for name in n.output
    }
    shared = {name for n in nodes if n.name not in selected for name in n.input}
    shared.update(output.name for output in model.graph.output)
    shared = (shared & ranges.keys()) - rounded - set(spared)
    copies: dict[str, Range] = {}
    added = defaultdict(list)
    for node in nodes:
        for index, name in enumerate(node.input):
            if node.name in selected and name in shared:
                node.input[index] = copy = f"{name}_copy"
                if copy not in copies:
                    copies[copy] = ranges[name]
                    added[node.name].append(helper.make_node("Identity", [name], [copy], copy))
    insert_before(model, added)
    return copies


def untie(
    model: onnx.ModelProto, graph: FloatGraph, selected: Collection[str], spared: Collection[str]
) -> None:
    """Copies a weight for each way in which it is read. The quantizer rounds it once for all readers: for
    those kept in float too, and by the channels of the first, which may be another's inputs."""
    uses: defaultdict[str, dict[tuple[str, bool], list[onnx.NodeProto]]] = defaultdict(dict)
    for node in model.graph.node:
        if node.name in selected and (graph.is_layer(node) or node.op_type == "Gather"):
            use = (node.op_type, has_outputs_first(node))
            uses[node.input[node.op_type != "Gather"]].setdefault(use, []).append(node)
    for weight in [tensor for tensor in model.graph.initializer if tensor.name not in spared]:
        groups = list(uses[weight.name].values())
        has_other_readers = len(graph.consumers[weight.name]) > sum(map(len, groups))
        for number, readers in enumerate(groups[0 if has_other_readers else 1 :], start=1):
            copy = model.graph.initializer.add()
            copy.CopyFrom(weight)
            copy.name = f"{weight.name}_copy{number}"
            for node in readers:
                node.input[node.op_type != "Gather"] = copy.name


def separate_biases(
    model: onnx.ModelProto, graph: FloatGraph, selected: Collection[str], spared: Collection[str]
) -> None:
    """Gives each layer a bias of its own, with one value for each output. An integer bias is at its layer's
    scales, and the quantizer would hand the first layer's to the next."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer if tensor.name not in spared}
    for node in model.graph.node:
        if node.name not in selected or node.op_type not in ("Conv", "Gemm") or not graph.is_layer(node):
            continue
        if len(node.input) < 3 or node.input[2] not in tensors:
            continue
        bias = numpy_helper.to_array(tensors[node.input[2]])
        outputs = graph.constants[node.input[1]].dims[0 if has_outputs_first(node) else 1]
        is_one_row = bias.ndim < 2 or len(bias) == 1
        if is_one_row and (bias.shape != (outputs,) or len(graph.consumers[node.input[2]]) > 1):
            node.input[2] = f"{node.input[2]}_of_{node.name}"
            own = np.broadcast_to(bias.ravel(), outputs)
            model.graph.initializer.append(numpy_helper.from_array(own, node.input[2]))


def insert_before(model: onnx.ModelProto, added: dict[str, list[onnx.NodeProto]]) -> None:
    """`added` is keyed by the name of the node that must follow."""
    nodes = model.graph.node
    for index in reversed(range(len(nodes))):
        for node in reversed(added.get(nodes[index].name, ())):
            nodes.insert(index, node)


def has_outliers(channels: NDArray[Any]) -> bool:
    peaks = np.abs(channels).max(axis=0)
    return bool(peaks.size and peaks.max() > _OUTLIER * np.median(peaks))


def _floored(peaks: NDArray[Any]) -> NDArray[np.float64]:
    """A channel that was silent in calibration may not be in service, and must not be amplified."""
    wide = peaks.astype(np.float64)
    floored: NDArray[np.float64] = np.maximum(
        wide, max(np.median(wide) / 4, wide.max() * _QUIETEST_CHANNEL, 1e-12)
    )
    return floored
