"""Changes to the float graph that leave its answers alone and make it quantize better."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from quantfleet_runtime.calibration import Statistics
from quantfleet_runtime.calibration.methods import Range
from quantfleet_runtime.quantization.graph import (
    add_before,
    add_constant,
    array_of,
    dims_of,
    has_outputs_first,
    is_layer,
    is_table,
    is_weight,
    name_of,
    operand,
)

FLOAT_OUTPUT_TYPES = ("MatMul", "Gemm")
"""Their integer kernels can write floats, which costs nothing and saves one rounding."""

_QUIETEST_CHANNEL = 1e-3
_OUTLIER = 6
"""Times the median channel's peak. Below this, smoothing gains too little for its extra node."""


@dataclass
class Rewritten:
    """The float graph as the quantizer gets it."""

    model: ir.Model
    selected: set[str]
    """The nodes to quantize."""
    ranges: dict[str, Range]
    means: dict[str, NDArray[Any]]
    """Of each channel of the layers' inputs."""

    def nodes(self) -> list[ir.Node]:
        """Those to quantize, outside subgraphs."""
        return [node for node in self.model.graph if node.name in self.selected]


def smooth(draft: Rewritten, statistics: Statistics) -> None:
    """Divides each input channel of a layer by the root of its peak, and multiplies its weights by the
    same, so that both share an outlier.

    As in SmoothQuant, small weights take more of it. Large ones do not take less: in a feed-forward block
    the loudest channels have the largest weights too, and would become louder still.
    """
    readers: defaultdict[str, list[ir.Node]] = defaultdict(list)
    for node in draft.nodes():
        if node.op_type in ("MatMul", "Attention") and is_layer(node):
            source, weight = name_of(node.inputs[0]), operand(node, 1)
            private = len(weight.uses()) == 1 and len(dims_of(weight)) == 2
            if private and source in statistics.tensors and has_outliers(statistics.tensors[source].channels):
                readers[source].append(node)
    for source, layers in readers.items():
        matrices = [array_of(operand(layer, 1)) for layer in layers]
        channels = statistics.tensors[source].channels
        weight_peaks = _floored(np.max([np.abs(matrix).max(axis=1) for matrix in matrices], axis=0))
        weight_peaks = np.minimum(weight_peaks, np.median(weight_peaks))
        factors = np.sqrt(_floored(np.abs(channels).max(axis=0)) / weight_peaks)
        factors = (factors / np.median(factors)).astype(matrices[0].dtype)
        name = f"{source}_smoothed"
        inverse = add_constant(draft.model.graph, f"{name}_factors", 1 / factors)
        scaled = add_before(layers[0], "Mul", [operand(layers[0], 0), inverse], name)
        for layer, matrix in zip(layers, matrices, strict=True):
            operand(layer, 1).const_value = ir.tensor(matrix * factors[:, None])
            layer.replace_input_with(0, scaled)
        draft.ranges[name] = (float((channels[0] / factors).min()), float((channels[1] / factors).max()))
        if (means := statistics.tensors[source].means).size:
            draft.means[name] = means / factors


def isolate(draft: Rewritten, spared: Collection[str]) -> None:
    """Gives quantized nodes their own copy of a tensor that float nodes read too. The quantizer would
    round it for every reader, and so round a transformer's residual stream at every layer."""
    nodes = draft.nodes()
    rounded = {value for node in nodes if node.op_type not in FLOAT_OUTPUT_TYPES for value in node.outputs}
    shared = {value for node in draft.model.graph if node.name not in draft.selected for value in node.inputs}
    shared = {*shared, *draft.model.graph.outputs} - rounded
    copies: dict[str, ir.Value] = {}
    for node in nodes:
        for index, name in enumerate(map(name_of, node.inputs)):
            if node.inputs[index] in shared and name in draft.ranges and name not in spared:
                if name not in copies:
                    copies[name] = add_before(node, "Identity", [operand(node, index)], f"{name}_copy")
                    draft.ranges[f"{name}_copy"] = draft.ranges[name]
                node.replace_input_with(index, copies[name])


def untie(draft: Rewritten, spared: Collection[str]) -> None:
    """Copies a weight for each way in which it is read. The quantizer rounds it once for all readers: for
    those kept in float too, and by the channels of the first, which may be another's inputs."""
    ways: defaultdict[tuple[ir.Value, str, bool], list[ir.Node]] = defaultdict(list)
    for node in draft.nodes():
        if is_layer(node) or node.op_type == "Gather":
            ways[operand(node, node.op_type != "Gather"), node.op_type, has_outputs_first(node)].append(node)
    for number, ((weight, op_type, _), readers) in enumerate(ways.items()):
        if weight.const_value is not None and weight.name not in spared and len(weight.uses()) > len(readers):
            copy = add_constant(draft.model.graph, f"{weight.name}_copy{number}", weight.const_value)
            for node in readers:
                node.replace_input_with(op_type != "Gather", copy)


def unshare(draft: Rewritten, spared: Collection[str]) -> None:
    """Gives each node weights of its own. On x86 without VNNI, ONNX Runtime converts full-range Int8 weights
    once for each reader, and refuses to load a model in which it meets one again."""
    seen: set[ir.Value] = set()
    for node in draft.nodes():
        for index, weight in enumerate(() if is_table(node) else node.inputs):
            if weight is None or weight.const_value is None or not is_weight(weight) or weight.name in spared:
                continue
            if weight in seen:
                name = f"{weight.name}_input{index}_of_{node.name}"
                node.replace_input_with(index, add_constant(draft.model.graph, name, array_of(weight)))
            seen.add(weight)


def separate_biases(draft: Rewritten, spared: Collection[str]) -> None:
    """Gives each layer a bias of its own, with one value for each output. An integer bias is at its layer's
    scales, and the quantizer would hand the first layer's to the next."""
    for node in draft.nodes():
        if (
            node.op_type not in ("Conv", "Gemm")
            or not is_layer(node)
            or not any(map(is_weight, node.inputs[2:]))
        ):
            continue
        bias, outputs = operand(node, 2), dims_of(operand(node, 1))[0 if has_outputs_first(node) else 1]
        values = array_of(bias)
        is_one_row = values.ndim < 2 or len(values) == 1
        if bias.name not in spared and is_one_row and (values.shape != (outputs,) or len(bias.uses()) > 1):
            own = np.broadcast_to(values.ravel(), outputs)
            node.replace_input_with(2, add_constant(draft.model.graph, f"{bias.name}_of_{node.name}", own))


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
