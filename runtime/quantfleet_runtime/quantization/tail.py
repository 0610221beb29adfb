"""Finds a graph's tail: the nodes after its last layers that 8 bits would ruin, or cannot compute.

Three things call for one: an operator whose result is not a float tensor of a fixed shape, the decoding
of boxes, and a join, which would put all its parts on one scale. The tail reaches from there back to the
layers, and never holds a learned one, so it is cheap. Only structure counts, never a name.

Runs in Warboy's environment too, so it needs only onnx 1.14.
"""

import math
from collections.abc import Collection

import numpy as np
import onnx
from onnx import numpy_helper

from quantfleet_runtime.calibration.wiring import nested
from quantfleet_runtime.quantization.dataflow import Dataflow, Nodes

CONTROL_FLOW = ("If", "Loop", "Scan")
DATA_DEPENDENT_SHAPES = ("NonMaxSuppression", "NonZero", "Unique", "Compress")

_NOT_FLOAT = (
    *("TopK", "ArgMax", "ArgMin", "IsNaN", "IsInf", "SequenceConstruct", "SplitToSequence"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
)
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "LSTM", "GRU", "RNN")
_ON_FEATURE_MAPS = (
    *("AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "Resize", "Upsample"),
    *("DepthToSpace", "BatchNormalization", "InstanceNormalization", "LayerNormalization"),
)
_LAYOUT = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_SPREADING = ("Range", "Expand", "Tile")
_MOST_FIXED_WEIGHTS = 64
_MOST_COLOURS = 4


def find_tail(flow: Dataflow, spared: Collection[str] = ()) -> Nodes:
    """Empty where the graph needs none. Whatever computes the `spared` tensors stays out of it."""
    learned = learned_layers(flow) | flow.producers(spared)
    unfit = flow.where(lambda node: _is_unfit(flow, node)) - flow.upstream(learned)
    required = flow.downstream(unfit)

    heavy = flow.where(lambda node: node.op_type in _PRODUCTS + _ON_FEATURE_MAPS)
    # Peaks are found by comparing a map with its pooled self, and the two would be rounded apart.
    compared = {
        name for place in required for name in flow.reads[place] if flow.nodes[place].op_type == "Equal"
    }
    heavy -= flow.where(lambda node: node.op_type == "MaxPool" and node.output[0] in compared)
    fixed = flow.where(lambda node: _is_fixed_layer(flow, node))
    body = flow.upstream(_with_bias_and_clamp(flow, learned | (heavy - fixed - required)) - required)
    if not body:
        return required
    end, grids = flow.active - body, _grids(flow)
    joins = flow.where(lambda node: node.op_type == "Concat" and len(flow.data.intersection(node.input)) > 1)
    decoding = flow.where(lambda node: node.op_type in _ARITHMETIC and not grids.isdisjoint(node.input))
    return flow.downstream(flow.upstream(required | ((joins | decoding | fixed) & end), within=end))


def tail_after(flow: Dataflow, tensors: Collection[str]) -> Nodes:
    """All that follows these tensors, except what is needed to compute one of them."""
    head = flow.upstream(flow.producers(tensors))
    tail = flow.downstream({reader for name in tensors for reader in flow.readers[name]} - head)
    # What prepares an input for the tail alone, such as the picture's size, goes with it.
    aside = flow.active - head - flow.downstream(learned_layers(flow))
    for place in sorted(aside, reverse=True):
        if (following := flow.following(place)) and following <= tail:
            tail.add(place)
    return tail


def learned_layers(flow: Dataflow) -> Nodes:
    def is_learned(node: onnx.NodeProto) -> bool:
        if node.op_type in CONTROL_FLOW:
            return any(inner.op_type in _PRODUCTS for inner in nested([node]))
        has_weights = not flow.data.issuperset(node.input[:2] if node.op_type == "MatMul" else node.input)
        return node.op_type in _PRODUCTS and has_weights and not _is_fixed_layer(flow, node)

    return flow.where(is_learned)


def _is_unfit(flow: Dataflow, node: onnx.NodeProto) -> bool:
    types = [flow.inputs[name].type.tensor_type.elem_type for name in node.input if name in flow.inputs]
    types += [attribute.i for attribute in node.attribute if (node.op_type, attribute.name) == ("Cast", "to")]
    return node.op_type in (*CONTROL_FLOW, *DATA_DEPENDENT_SHAPES, *_NOT_FLOAT) or any(
        element != onnx.TensorProto.FLOAT for element in types
    )


def _is_fixed_layer(flow: Dataflow, node: onnx.NodeProto) -> bool:
    """A formula written as a layer: the mean of a distribution over distances, or centres into corners."""
    if node.op_type not in ("Conv", "MatMul") or len(node.input) != 2:
        return False
    weight, source = flow.constants.get(node.input[1]), flow.source(node.input[0])
    if weight is None or source is None or math.prod(weight.dims) > _MOST_FIXED_WEIGHTS:
        return False
    if node.op_type == "MatMul" and list(weight.dims) == [4, 4]:
        return _holds_halves(weight)
    while source is not None and source.op_type in _LAYOUT:
        source = flow.source(source.input[0])
    return source is not None and source.op_type == "Softmax" and _long_axes(weight) == 1


def _with_bias_and_clamp(flow: Dataflow, layers: Nodes) -> Nodes:
    """Integer hardware applies these before it rounds, so they belong to their layer."""
    found = set(layers)
    for place in sorted(flow.active):
        node = flow.nodes[place]
        source = flow.producers(flow.data.intersection(node.input))
        if len(source) == 1 and source <= found:
            is_bias = node.op_type == "Add" and any(
                _long_axes(flow.constants[name]) <= 1 for name in node.input if name in flow.constants
            )
            if is_bias or node.op_type in ("Relu", "Clip"):
                found.add(place)
    return found


def _grids(flow: Dataflow) -> set[str]:
    """Constants that differ from place to place, as cells and anchors do, and not only by channel."""
    found = {
        name
        for name, tensor in flow.constants.items()
        if tensor.data_type == onnx.TensorProto.FLOAT and (_long_axes(tensor) > 1 or _counts_cells(tensor))
    }
    for place, node in enumerate(flow.nodes):
        if place not in flow.active and (node.op_type in _SPREADING or not found.isdisjoint(node.input)):
            found.update(node.output)
    return found


def _counts_cells(tensor: onnx.TensorProto) -> bool:
    is_long = math.prod(tensor.dims) > _MOST_COLOURS
    return is_long and _holds_halves(tensor) and len(np.unique(numpy_helper.to_array(tensor))) > 1


def _holds_halves(tensor: onnx.TensorProto) -> bool:
    """No training leaves only such values."""
    is_loaded = tensor.data_location != onnx.TensorProto.EXTERNAL
    return is_loaded and np.array_equal(doubled := 2 * numpy_helper.to_array(tensor), np.rint(doubled))


def _long_axes(tensor: onnx.TensorProto) -> int:
    return sum(size > 1 for size in tensor.dims)
