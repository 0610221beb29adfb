"""Reading an ONNX graph's tensors, in a way that onnx 1.14 supports."""

import onnx

from quantfleet_runtime.core.tensors import TensorSpec

MAX_OPSET = 13


def pure_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    weights = {weight.name for weight in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def shape_of(value: onnx.ValueInfoProto) -> list[int]:
    return [dim.dim_value if dim.dim_value > 0 else -1 for dim in value.type.tensor_type.shape.dim]


def spec_of(value: onnx.ValueInfoProto) -> TensorSpec:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
    return TensorSpec(name=value.name, dtype=dtype.name, shape=shape_of(value))


def activations(graph: onnx.GraphProto) -> list[str]:
    """The float tensors that depend on the input, each of which needs a range. Needs inferred types."""
    described = (*graph.input, *graph.value_info, *graph.output)
    floats = {v.name for v in described if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    used = {name for node in graph.node for name in node.input} | {value.name for value in graph.output}
    names = [value.name for value in pure_inputs(graph)] + [out for node in graph.node for out in node.output]
    return [name for name in names if name in floats and name in used]
