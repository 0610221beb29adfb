"""An INT8 model of what Warboy computes, as a Q/DQ graph that ONNX Runtime can score.

Activations are rounded to the ranges that furiosa-quantizer got, weights to symmetric int8 per output
channel, and biases to int32. Weights are stored with 128 added, as uint8: the values are the same,
but products of unsigned by signed bytes saturate on AVX2, and unsigned by unsigned are exact on every
CPU. So the file needs no session option, and still runs in integer kernels.
"""

import copy
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.calibration.wiring import Wiring, attribute
from quantfleet_runtime.quantization.outcome import OperatorUse
from quantfleet_runtime.targets.warboy.config import Grid, Range
from quantfleet_runtime.targets.warboy.graph import activations, pure_inputs
from quantfleet_runtime.targets.warboy.ranges import validated

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_ELEMENTWISE = ("Add", "Sub", "Mul", "Concat")
_LARGEST_BIAS = 2**30
"""Half of int32, which leaves the other half to the sum of products."""

# From Furiosa's list for SDK 0.10, where some have conditions, and the global form of its pooling.
_ACCELERATED = frozenset(
    {
        *("Add", "AveragePool", "BatchNormalization", "Clip", "Concat", "Conv", "ConvTranspose"),
        *("DepthToSpace", "Exp", "Expand", "Flatten", "Gemm", "GlobalAveragePool", "LeakyRelu"),
        *("LpNormalization", "MatMul", "MaxPool", "Mean", "Mul", "Pad", "Pow", "ReduceL2", "ReduceSum"),
        *("Relu", "Reshape", "Sigmoid", "Slice", "Softmax", "Softplus", "SpaceToDepth", "Split", "Sqrt"),
        *("Sub", "Transpose", "Unsqueeze"),
    }
)


def operator_uses(graph: onnx.GraphProto) -> tuple[OperatorUse, ...]:
    return tuple(
        OperatorUse(
            op_type=op, count=count, arithmetic="integer" if op in _ACCELERATED else "not accelerated"
        )
        for op, count in Counter(node.op_type for node in graph.node).most_common()
    )


def simulate(
    model: onnx.ModelProto, ranges: Mapping[str, Range], uint8_inputs: Collection[str] = ()
) -> onnx.ModelProto:
    """`uint8_inputs` arrive on their grid already, and change their type."""
    source = model.graph
    builder = _Builder(source, grids_of(source, ranges))
    inputs = []
    for value in pure_inputs(source):
        inputs.append(copy.deepcopy(value))
        if value.name in uint8_inputs:
            inputs[-1].type.tensor_type.elem_type = onnx.TensorProto.UINT8
        builder.add_input(value.name, arrives_quantized=value.name in uint8_inputs)
    for node in source.node:
        builder.add_node(node)
    used = {name for node in builder.nodes for name in node.input} | {value.name for value in source.output}
    weights = [weight for weight in (*source.initializer, *builder.constants) if weight.name in used]
    graph = helper.make_graph(builder.nodes, "warboy-simulation", inputs, source.output, weights)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def grids_of(graph: onnx.GraphProto, ranges: Mapping[str, Range]) -> dict[str, Grid]:
    """For each tensor that the device rounds."""
    rounded = set(activations(graph)) - _fused(graph)
    return {name: Grid.over(bounds) for name, bounds in validated(ranges, rounded).items()}


def weight_scales(node: onnx.NodeProto, weight: NDArray[Any]) -> tuple[int, NDArray[Any]]:
    """The axis of a layer's output channels, and the step of each."""
    transposed = attribute(node, "transB", 0)
    axis = {"Conv": 0, "ConvTranspose": 1, "Gemm": 0 if transposed else 1}.get(node.op_type, weight.ndim - 1)
    return axis, channel_scales(weight, axis)


def channel_scales(weight: NDArray[Any], axis: int) -> NDArray[Any]:
    scales: NDArray[Any] = np.abs(weight).max(axis=tuple(a for a in range(weight.ndim) if a != axis)) / 127
    scales[scales < 1e-20] = scales.max() if scales.max() >= 1e-20 else 1
    return scales


def _fused(graph: onnx.GraphProto) -> set[str]:
    """Sums that go straight into a clamp, which integer hardware applies before it rounds."""
    wiring = Wiring(graph)
    sums = {node.output[0] for node in graph.node if node.op_type in (*WEIGHTED, "Add")} - wiring.exposed
    return {name for name in sums if [r.op_type for r in wiring.readers[name]] in (["Relu"], ["Clip"])}


class _Builder:
    def __init__(self, graph: onnx.GraphProto, grids: Mapping[str, Grid]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._grids = grids
        self._weights = {w.name: w for w in graph.initializer if w.data_type == onnx.TensorProto.FLOAT}
        self._renamed: dict[str, str] = {}

    def add_input(self, name: str, *, arrives_quantized: bool) -> None:
        if name not in self._grids:
            return
        self._renamed[name] = f"{name}/rounded"
        if arrives_quantized:
            self._emit("DequantizeLinear", [name, *self._grid(name, self._grids[name])], self._renamed[name])
        else:
            self._round(name, name, self._renamed[name])

    def add_node(self, original: onnx.NodeProto) -> None:
        node = copy.deepcopy(original)
        node.input[:] = [self._renamed.get(name, name) for name in node.input]
        if node.op_type in WEIGHTED and node.input[1] in self._weights:
            self._quantize_layer(node, self._grids.get(original.input[0]))
        if node.op_type in (*WEIGHTED, *_ELEMENTWISE):
            for index, name in enumerate(node.input[:2] if node.op_type in WEIGHTED else node.input):
                if name in self._weights:
                    node.input[index] = self._quantize_constant(f"{node.output[0]}/operand{index}", name)
        # The rounded tensor keeps the name, so that readers and the graph's outputs need no change.
        node.output[:] = [f"{name}/exact" if name in self._grids else name for name in node.output]
        self.nodes.append(node)
        for name in original.output:
            if name in self._grids:
                self._round(name, f"{name}/exact", name)

    def _round(self, name: str, source: str, result: str) -> None:
        grid = self._grid(name, self._grids[name])
        self._emit("QuantizeLinear", [source, *grid], f"{name}/quantized")
        self._emit("DequantizeLinear", [f"{name}/quantized", *grid], result)

    def _quantize_layer(self, node: onnx.NodeProto, incoming: Grid | None) -> None:
        weight = self._values(node.input[1])
        if node.op_type == "MatMul" and weight.ndim != 2:
            return  # ONNX Runtime 1.15 takes one scale for a vector or a stack of matrices.
        axis, scales = weight_scales(node, weight)
        others = tuple(a for a in range(weight.ndim) if a != axis)

        bias = self._values(node.input[2]) if node.input[2:] and node.input[2] in self._weights else None
        if incoming and bias is not None and bias.shape == scales.shape:
            # A channel of nearly dead weights would overflow its bias; a coarser scale costs it nothing.
            scales = np.maximum(scales, np.abs(bias) / (incoming.scale * _LARGEST_BIAS)).astype(np.float32)
            step = scales * np.float32(incoming.scale)
            whole = np.rint(bias.astype(np.float64) / step).astype(np.int32)
            node.input[2] = self._stored(f"{node.output[0]}/bias", whole, step, 0, axis=0)
        stored = (np.rint(weight / np.expand_dims(scales, others)).clip(-127, 127) + 128).astype(np.uint8)
        node.input[1] = self._stored(f"{node.output[0]}/weight", stored, scales, 128, axis=axis)

    def _quantize_constant(self, name: str, source: str) -> str:
        values = self._values(source)
        bounds = (float(values.min(initial=0)), float(values.max(initial=0)))
        grid = Grid.over(validated({source: bounds}, [source])[source])
        stored = self._constant(f"{name}/stored", np.asarray(grid.quantize(values)))
        return self._emit("DequantizeLinear", [stored, *self._grid(name, grid)], name)

    def _values(self, name: str) -> NDArray[Any]:
        values = numpy_helper.to_array(self._weights[name])
        if not np.isfinite(values).all():
            raise Failure(
                Cause.UNSUPPORTED_MODEL,
                f'model: the constant "{name}" holds NaN or infinity, which INT8 cannot; use target: CPU',
            )
        return values

    def _stored(self, name: str, values: NDArray[Any], scales: NDArray[Any], zero: int, axis: int) -> str:
        parts = {
            "stored": values,
            "scale": scales.astype(np.float32),
            "zero_point": np.full(scales.shape, zero, values.dtype),
        }
        sources = [self._constant(f"{name}/{part}", array) for part, array in parts.items()]
        return self._emit("DequantizeLinear", sources, name, axis=axis)

    def _grid(self, name: str, grid: Grid) -> list[str]:
        return [
            self._constant(f"{name}/scale", np.array(grid.scale, np.float32)),
            self._constant(f"{name}/zero_point", np.array(grid.zero_point, np.uint8)),
        ]

    def _constant(self, name: str, values: NDArray[Any]) -> str:
        self.constants.append(numpy_helper.from_array(values, name))
        return name

    def _emit(self, op_type: str, sources: list[str], result: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op_type, sources, [result], f"{result}/{op_type}", **attributes))
        return result
