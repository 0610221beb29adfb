"""Which graphs suit OpenVINO, and the rewrite that lets it fuse a residual block."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.quantization.graph import FloatGraph, dims_of, operand

_WRITE_FLOATS = ("Conv", "MatMul", "Gemm", "Softmax", "LayerNormalization", "ReduceMean", "Shape")
_SHAPED_BY_VALUES = ("If", "Loop", "Scan", "NonZero", "NonMaxSuppression", "Compress", "Unique")
_WIDE = (ir.DataType.INT64, ir.DataType.UINT64, ir.DataType.DOUBLE)
_FEWEST_SECONDS = 0.002
"""A float model that answers a row faster gains too little for the memory that a second engine takes."""


def check_graph(graph: FloatGraph) -> None:
    graph.require_float("give the float model, or use engine: ONNXRuntime")
    if cause := _varying_shape(graph):
        raise Failure(
            Cause.UNSUPPORTED_OPTIONS,
            f"quantization.engine: OpenVINO takes only models whose shapes are fixed but for the batch, and "
            f"{cause}; use engine: ONNXRuntime",
        )
    for node in graph.nodes:
        if node.op_type == "Dropout" and operand(node, 0).is_graph_input():
            raise Failure(
                Cause.UNSUPPORTED_OPTIONS,
                f'quantization.engine: OpenVINO loses the name of the input "{operand(node, 0).name}", which '
                "a Dropout reads; export the model without that node, or use engine: ONNXRuntime",
            )


def is_worth_trying(graph: FloatGraph, float_seconds: float) -> bool:
    """It computes in 32 bits, and the gate's rows may hold no id or timestamp that shows the harm."""
    wide = any(value.dtype in _WIDE for value in graph.model.graph.inputs)
    return float_seconds >= _FEWEST_SECONDS and not wide and not _varying_shape(graph)


def _varying_shape(graph: FloatGraph) -> str:
    """OpenVINO compiles kernels for each new shape. Worse, after one caller's shapes have clashed inside the
    graph, it fails sound calls too."""
    for value in graph.model.graph.inputs:
        if value.shape is None or 0 in dims_of(value)[1:]:
            return f'the input "{value.name}" may have any size'
    operator = next((node.op_type for node in graph.nodes if node.op_type in _SHAPED_BY_VALUES), None)
    return f"its {operator} node may give any size" if operator else ""


def adapt(quantized: ir.Model) -> None:
    _add_inside_convolutions(quantized)
    for node in quantized.graph:
        if node.op_type == "MatMul" and all(_is_rounded_activation(operand(node, side)) for side in (0, 1)):
            raise Failure(
                Cause.UNSUPPORTED_OPTIONS,
                f'quantization.engine: both inputs of "{node.name}" come from quantized nodes, and '
                "OpenVINO's product of them saturates on CPUs without VNNI; exclude those nodes, or use "
                "engine: ONNXRuntime",
            )


def _is_rounded_activation(value: ir.Value) -> bool:
    """OpenVINO keeps integers through nodes that only move or scale values."""
    pending, seen = [value], {value}
    while pending:
        node = pending.pop().producer()
        if node and node.op_type == "QuantizeLinear":
            return True
        if node and node.op_type not in _WRITE_FLOATS:
            pending += (sources := {each for each in node.inputs if each} - seen)
            seen |= sources
    return False


def _add_inside_convolutions(quantized: ir.Model) -> None:
    """OpenVINO adds the other branch while a convolution's sums are still in its registers, so rounding
    them first would only cost time and accuracy."""
    for node in quantized.graph:
        if node.op_type == "Add":
            sums = ((place, _rounded_convolution(operand(node, place))) for place in (0, 1))
            if found := next(((place, value) for place, value in sums if value), None):
                node.replace_input_with(*found)
    passes.RemoveUnusedNodesPass()(quantized)


def _rounded_convolution(value: ir.Value) -> ir.Value | None:
    """The convolution's result that was rounded into `value`, for one reader. Never where the range starts
    at zero: the quantizer drops a Relu or a Clip, and lets such a range do its work."""
    for op_type in ("DequantizeLinear", "QuantizeLinear"):
        node = value.producer()
        if node is None or node.op_type != op_type or len(value.uses()) > 1:
            return None
        zero, value = operand(node, 2).const_value, operand(node, 0)
    source = value.producer()
    return value if source and source.op_type == "Conv" and zero is not None and zero.numpy() > 0 else None
