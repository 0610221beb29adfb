"""Takes the mean error of each layer's rounded weights out of its bias.

Inputs seldom average zero, least of all after a ReLU, so rounding shifts every output of a channel alike.
Pooling averages other noise away, but not this. The correction costs nothing when the model runs.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from quantfleet_runtime.quantization.graph import (
    array_of,
    dims_of,
    has_outputs_first,
    is_layer,
    is_weight,
    name_of,
    operand,
)
from quantfleet_runtime.quantization.rewrites import Rewritten

_INT32_LIMIT = np.iinfo(np.int32).max - 1


@dataclass(frozen=True)
class Layer:
    weight: str
    """The name that the quantizer derives the weights' new names from."""
    bias: str
    output_axis: int
    input_means: NDArray[Any]
    output_means: NDArray[Any]
    """With the float weights, and no bias."""


def correctable(draft: Rewritten, *, static: bool) -> list[Layer]:
    """Call it before the quantizer, which takes the float weights away."""
    layers = []
    for node in draft.nodes():
        if not is_layer(node) or (inputs := draft.means.get(name_of(node.inputs[0]))) is None:
            continue
        weight, bias = operand(node, 1), _own_bias(node)
        if bias is None or len(weight.uses()) > 1 or (node.op_type != "Conv" and len(dims_of(weight)) != 2):
            continue
        # The means are of real pixels. Where most taps fall on padding, correcting adds more than it removes.
        if node.op_type == "Conv" and _share_of_real_taps(node) < 0.5:
            continue
        outputs_first = has_outputs_first(node)
        matrix = array_of(weight) if outputs_first else array_of(weight).T
        if bias.graph is node.graph and dims_of(bias) == [len(matrix)]:
            name, axis = name_of(weight), int(not outputs_first)
            if node.op_type == "Gemm" and outputs_first and not static:  # It becomes a MatMul.
                name, axis = f"{name}_Transposed", 1
            layers.append(Layer(name, name_of(bias), axis, inputs, _output_means(matrix, inputs)))
    return layers


def correct(quantized: ir.Graph, layers: Collection[Layer]) -> None:
    tensors = quantized.initializers

    def read(name: str) -> NDArray[Any]:
        return array_of(tensors[name])

    for layer in layers:
        if f"{layer.weight}_quantized" not in tensors:
            continue
        integers = np.moveaxis(read(f"{layer.weight}_quantized").astype(np.float32), layer.output_axis, 0)
        scale, zero = (
            read(f"{layer.weight}_{part}").astype(np.float32).reshape(-1, *[1] * (integers.ndim - 1))
            for part in ("scale", "zero_point")
        )
        shift = _output_means((integers - zero) * scale, layer.input_means) - layer.output_means
        if (name := f"{layer.bias}_quantized") in tensors:
            if tensors[name].dtype != ir.DataType.INT32:
                continue  # A quantized Add's operand fills its type, and has no room to move.
            # An integer operator's bias is at the product of its input's scale and its weights'.
            reader = tensors[name].consumers()[-1]
            scales = reader.inputs[1:2] if reader.op_type == "DequantizeLinear" else reader.inputs[1:5:3]
            steps = math.prod(read(name_of(each)).astype(np.float64) for each in scales)
            moved = read(name) - np.round(shift / np.maximum(steps, np.finfo(np.float32).tiny))
            # A bias at the type's limit has overflowed, and the warning about that looks for it there.
            fits = np.maximum(np.abs(moved), np.abs(read(name).astype(np.int64))) < _INT32_LIMIT * 0.999
            _replace(tensors[name], np.where(fits, moved, read(name)))
        elif layer.bias in tensors:
            _replace(tensors[layer.bias], read(layer.bias) - shift)


def _own_bias(layer: ir.Node) -> ir.Value | None:
    """Its third input, or what is added to a product right away. None if another node reads it too."""
    readers = [use.node for use in layer.outputs[0].uses()]
    values = layer.inputs[2:3] if layer.op_type in ("Conv", "Gemm", "Attention") else ()
    if layer.op_type == "MatMul" and [reader.op_type for reader in readers] == ["Add"]:
        values = readers[0].inputs
    return next((value for value in values if value and is_weight(value) and len(value.uses()) == 1), None)


def _share_of_real_taps(conv: ir.Node) -> float:
    """An axis of unknown size counts as all real."""
    strides, dilations, pads = (conv.attributes.get_ints(name) for name in ("strides", "dilations", "pads"))
    shapes = (dims_of(value)[2:] for value in (operand(conv, 1), operand(conv, 0), conv.outputs[0]))
    share = 1.0
    for axis, (taps, size, outputs) in enumerate(zip(*shapes, strict=False)):
        if size > 0 and outputs > 0:
            stride, dilation = (steps[axis] if steps else 1 for steps in (strides, dilations))
            places = np.add.outer(np.arange(outputs) * stride, np.arange(taps) * dilation)
            places -= pads[axis] if pads else max(places.max() + 1 - size, 0) // 2
            share *= float(np.mean((places >= 0) & (places < size)))
    return share


def _output_means(weight: NDArray[Any], input_means: NDArray[Any]) -> NDArray[np.float64]:
    """`weight` is outputs, then the inputs of one group, then any kernel."""
    groups = input_means.size // weight.shape[1]
    taps = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1).sum(axis=3)
    # Not a matrix product, whose last bits would depend on the number of threads.
    found: NDArray[np.float64] = (taps * input_means.reshape(groups, 1, -1)).sum(axis=2, dtype=np.float64)
    return found.ravel()


def _replace(constant: ir.Value, values: NDArray[Any]) -> None:
    constant.const_value = ir.tensor(values.astype(array_of(constant).dtype))
