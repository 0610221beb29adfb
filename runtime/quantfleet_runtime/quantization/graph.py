"""The float graph, what kind each of its nodes is, and the edits that every rewrite is made of."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common as passes

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.quantization.dataflow import Dataflow
from quantfleet_runtime.quantization.tail import find_tail

LAYER_TYPES = ("Conv", "MatMul", "Gemm", "Attention", "LSTM")
TABLE_TYPES = ("Gather", "EmbedLayerNormalization")
_QUANTIZED_TYPES = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulNBits")
_SERVE_AS_IT_IS = "give the float model, or set quantization.approach: None to serve this one as it is"
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


class FloatGraph:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = model = ir.load(path)
        # The quantizer sees only initializers as weights, and only those that are not inputs too.
        passes.LiftConstantsToInitializersPass(size_limit=0)(model)
        passes.RemoveInitializersFromInputsPass()(model)
        passes.NameFixPass()(model)
        model.ir_version = max(model.ir_version, 4)
        self.nodes = list(model.graph)
        self.all_nodes = list(model.graph.all_nodes())
        """Those of subgraphs too."""
        # ONNX Runtime runs its own operators undeclared, but ONNX's type inference refuses them.
        for domain in sorted({node.domain for node in self.all_nodes} - {""}):
            model.opset_imports.setdefault(domain, 1)

    @cached_property
    def tail(self) -> set[str]:
        """The nodes that decode a vision model's answer."""
        if not any(node.op_type == "Conv" for node in self.nodes):
            return set()
        flow = Dataflow(onnx.load(self.path, load_external_data=False).graph)
        results = {name for place in find_tail(flow) for name in flow.nodes[place].output if name}
        return {name_of(node) for node in self.nodes if not results.isdisjoint(map(name_of, node.outputs))}

    def has_half_precision_layers(self) -> bool:
        return any(
            is_layer(node) and operand(node, 1).dtype == ir.DataType.FLOAT16 for node in self.all_nodes
        )

    def require_float(self, fix: str = _SERVE_AS_IT_IS) -> None:
        if found := next((node for node in self.all_nodes if node.op_type in _QUANTIZED_TYPES), None):
            raise Failure(
                Cause.UNSUPPORTED_MODEL,
                f"model: it is quantized already (it has a {found.op_type} node); {fix}",
            )

    def infer_types(self) -> None:
        passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(self.model)


def is_weight(value: ir.Value | None) -> bool:
    return value is not None and value.is_initializer() and value.dtype in _FLOATS


def is_layer(node: ir.Node) -> bool:
    """Whether it multiplies by weights."""
    return node.op_type in LAYER_TYPES and any(map(is_weight, node.inputs[1:2]))


def is_table(node: ir.Node) -> bool:
    """Whether it looks up embeddings."""
    return node.op_type in TABLE_TYPES and any(map(is_weight, node.inputs[:3]))


def has_outputs_first(layer: ir.Node) -> bool:
    """Whether the first axis of its weights counts its outputs, and not its inputs."""
    return layer.op_type == "Conv" or bool(layer.attributes.get_int("transB"))


def name_of(named: ir.Node | ir.Value | None) -> str:
    """Empty for an optional input that is left out."""
    return "" if named is None else named.name or ""


def tensors_of(node: ir.Node) -> list[str]:
    return [name_of(value) for value in (*node.inputs, *node.outputs)]


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def dims_of(value: ir.Value) -> list[int]:
    """Zero for a size that is not fixed."""
    return [size if isinstance(size, int) else 0 for size in value.shape or ()]


def array_of(constant: ir.Value) -> NDArray[Any]:
    assert constant.const_value is not None
    return constant.const_value.numpy()


def add_constant(graph: ir.Graph, name: str, values: NDArray[Any] | ir.TensorProtocol) -> ir.Value:
    tensor = ir.tensor(values)
    graph.register_initializer(value := ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor))
    return value


def add_before(
    reader: ir.Node, op_type: str, inputs: Sequence[ir.Value], name: str, **attributes: int
) -> ir.Value:
    reader.prepend(node := ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=name)], name=name))
    return node.outputs[0]
