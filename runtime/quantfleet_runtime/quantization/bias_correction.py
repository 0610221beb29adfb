"""Takes the mean error of each layer's rounded weights out of its bias.

Inputs seldom average zero, least of all after a ReLU, so rounding shifts every output of a channel alike.
Pooling averages other noise away, but not this. The correction costs nothing when the model runs.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from quantfleet_runtime.quantization.graph import FloatGraph, has_outputs_first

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


def correctable(
    model: onnx.ModelProto,
    graph: FloatGraph,
    selected: Collection[str],
    means: Mapping[str, NDArray[Any]],
    *,
    static: bool,
) -> list[Layer]:
    """Call it before the quantizer, which takes the float weights away."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    described = (*model.graph.input, *model.graph.value_info, *model.graph.output)
    sizes = {v.name: [size.dim_value for size in v.type.tensor_type.shape.dim[2:]] for v in described}
    layers = []
    for node in model.graph.node:
        if node.name not in selected or not graph.is_layer(node) or node.input[0] not in means:
            continue
        weight, bias = tensors[node.input[1]], _own_bias(graph, node)
        shared = len(graph.consumers[weight.name]) > 1
        if bias not in tensors or shared or (node.op_type != "Conv" and len(weight.dims) != 2):
            continue
        # The means are of real pixels. Where most taps fall on padding, correcting adds more than it removes.
        if node.op_type == "Conv" and _share_of_real_taps(node, weight.dims[2:], sizes) < 0.5:
            continue
        outputs_first = has_outputs_first(node)
        matrix = numpy_helper.to_array(weight)
        matrix = matrix if outputs_first else matrix.T
        if list(tensors[bias].dims) == [len(matrix)]:
            name, axis, inputs = weight.name, int(not outputs_first), means[node.input[0]]
            if node.op_type == "Gemm" and outputs_first and not static:  # It becomes a MatMul.
                name, axis = f"{name}_Transposed", 1
            layers.append(Layer(name, bias, axis, inputs, _output_means(matrix, inputs)))
    return layers


def correct(quantized: onnx.ModelProto, layers: Collection[Layer]) -> None:
    tensors = {tensor.name: tensor for tensor in quantized.graph.initializer}
    readers = {name: node for node in quantized.graph.node for name in node.input}

    def read(name: str) -> NDArray[Any]:
        return numpy_helper.to_array(tensors[name])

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
            if tensors[name].data_type != onnx.TensorProto.INT32:
                continue  # A quantized Add's operand fills its type, and has no room to move.
            # An integer operator's bias is at the product of its input's scale and its weights'.
            reader = readers[name]
            scales = reader.input[1:2] if reader.op_type == "DequantizeLinear" else reader.input[1:5:3]
            steps = math.prod(read(each).astype(np.float64) for each in scales)
            moved = read(name) - np.round(shift / np.maximum(steps, np.finfo(np.float32).tiny))
            # A bias at the type's limit has overflowed, and the warning about that looks for it there.
            fits = np.maximum(np.abs(moved), np.abs(read(name).astype(np.int64))) < _INT32_LIMIT * 0.999
            _replace(tensors[name], np.where(fits, moved, read(name)))
        elif layer.bias in tensors:
            _replace(tensors[layer.bias], read(layer.bias) - shift)


def _own_bias(graph: FloatGraph, layer: onnx.NodeProto) -> str:
    """Its third input, or what is added to a product right away. Empty if another node reads it too."""
    readers = graph.consumers[layer.output[0]]
    names = layer.input[2:3] if layer.op_type in ("Conv", "Gemm", "Attention") else []
    if layer.op_type == "MatMul" and [reader.op_type for reader in readers] == ["Add"]:
        names = readers[0].input[:]
    return next((name for name in names if graph.is_weight(name) and len(graph.consumers[name]) == 1), "")


def _share_of_real_taps(conv: onnx.NodeProto, kernel: Sequence[int], sizes: Mapping[str, list[int]]) -> float:
    """An axis of unknown size counts as all real."""
    settings = {attribute.name: attribute.ints for attribute in conv.attribute}
    axes = zip(kernel, sizes.get(conv.input[0], ()), sizes.get(conv.output[0], ()), strict=False)
    share = 1.0
    for axis, (taps, size, outputs) in enumerate(axes):
        if size > 0 and outputs > 0:
            stride, dilation = (settings[n][axis] if n in settings else 1 for n in ("strides", "dilations"))
            places = np.add.outer(np.arange(outputs) * stride, np.arange(taps) * dilation)
            places -= settings["pads"][axis] if "pads" in settings else max(places.max() + 1 - size, 0) // 2
            share *= float(np.mean((places >= 0) & (places < size)))
    return share


def _output_means(weight: NDArray[Any], input_means: NDArray[Any]) -> NDArray[np.float64]:
    """`weight` is outputs, then the inputs of one group, then any kernel."""
    groups = input_means.size // weight.shape[1]
    taps = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1).sum(axis=3)
    # Not a matrix product, whose last bits would depend on the number of threads.
    found: NDArray[np.float64] = (taps * input_means.reshape(groups, 1, -1)).sum(axis=2, dtype=np.float64)
    return found.ravel()


def _replace(tensor: onnx.TensorProto, values: NDArray[Any]) -> None:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    tensor.CopyFrom(numpy_helper.from_array(values.astype(dtype), tensor.name))
