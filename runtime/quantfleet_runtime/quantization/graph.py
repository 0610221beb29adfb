"""The float graph, indexed for choosing nodes, and the reading and writing of models of any size."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx.external_data_helper import load_external_data_for_model

from quantfleet_api.failures import Cause, Failure

LAYER_TYPES = ("Conv", "MatMul", "Gemm", "Attention", "LSTM")
TABLE_TYPES = ("Gather", "EmbedLayerNormalization")
_QUANTIZED_TYPES = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulNBits")
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
_LARGEST_INLINE_BYTES = 1 << 30  # A protobuf message ends at 2 GiB.


class FloatGraph:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = onnx.load(str(path), load_external_data=False)
        graphs = list(graphs_in(self.model.graph))
        for graph in graphs:
            _constants_to_initializers(graph)
        self.all_nodes = [node for graph in graphs for node in graph.node]
        """Those of subgraphs too."""
        _name_uniquely(self.all_nodes)
        # ONNX Runtime runs its own operators undeclared, but ONNX's type inference refuses them.
        declared = {entry.domain for entry in self.model.opset_import}
        for domain in sorted({node.domain for node in self.all_nodes} - declared - {"", "ai.onnx"}):
            self.model.opset_import.add(domain=domain, version=1)
        self.nodes = list(self.model.graph.node)
        self.constants = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        self.producer = {name: node for node in self.all_nodes for name in node.output}
        self.consumers: defaultdict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self.all_nodes:
            for name in node.input:
                self.consumers[name].append(node)

    def is_weight(self, name: str) -> bool:
        return name in self.constants and self.constants[name].data_type in _FLOATS

    def is_layer(self, node: onnx.NodeProto) -> bool:
        """Whether it multiplies by weights."""
        return node.op_type in LAYER_TYPES and len(node.input) > 1 and self.is_weight(node.input[1])

    def is_table(self, node: onnx.NodeProto) -> bool:
        """Whether it looks up embeddings."""
        return node.op_type in TABLE_TYPES and any(self.is_weight(name) for name in node.input[:3])

    def has_half_precision_layers(self) -> bool:
        weights = (self.constants[node.input[1]] for node in self.all_nodes if self.is_layer(node))
        return any(weight.data_type == onnx.TensorProto.FLOAT16 for weight in weights)

    def require_float(self) -> None:
        if found := next((node for node in self.all_nodes if node.op_type in _QUANTIZED_TYPES), None):
            raise Failure(
                Cause.UNSUPPORTED_MODEL,
                f"model: it is quantized already (it has a {found.op_type} node); give the float model, or "
                "set quantization.approach: None to serve this one as it is",
            )

    def copy(self) -> onnx.ModelProto:
        """With all its weights in memory, to be changed at will."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        load_external_data_for_model(model, str(self.path.parent))
        # Older exporters list weights as inputs too, which keeps ONNX Runtime from treating them as constant.
        inputs = [value for value in model.graph.input if value.name not in self.constants]
        del model.graph.input[:]
        model.graph.input.extend(inputs)
        model.ir_version = max(model.ir_version, 4)
        return model

    def infer_types(self) -> None:
        """Once for all candidates, and without the weights, which inference would copy twice."""
        graph = self.model.graph
        small = [
            tensor
            for tensor in graph.initializer
            if math.prod(tensor.dims) <= 64 and not tensor.external_data
        ]
        declared = {value.name for value in graph.input} | {tensor.name for tensor in small}
        large = [
            onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            for tensor in graph.initializer
            if tensor.name not in declared
        ]
        outline = onnx.helper.make_model(
            onnx.helper.make_graph(
                graph.node,
                graph.name,
                [*graph.input, *large],
                graph.output,
                small,
                value_info=graph.value_info,
            ),
            opset_imports=self.model.opset_import,
            ir_version=max(self.model.ir_version, 4),
            functions=self.model.functions,
        )
        inferred = onnx.shape_inference.infer_shapes(outline).graph.value_info
        del graph.value_info[:]
        graph.value_info.extend(value for value in inferred if value.name not in self.constants)


def has_outputs_first(layer: onnx.NodeProto) -> bool:
    """Whether the first axis of its weights counts its outputs, and not its inputs."""
    return layer.op_type == "Conv" or any(a.name == "transB" and a.i for a in layer.attribute)


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in (attribute.g,) if attribute.HasField("g") else attribute.graphs:
                yield from graphs_in(inner)


def save(model: onnx.ModelProto, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    size = sum(
        math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for graph in graphs_in(model.graph)
        for tensor in graph.initializer
    )
    external = size > _LARGEST_INLINE_BYTES
    onnx.save_model(model, str(path), save_as_external_data=external, location=f"{path.name}.data")


def _constants_to_initializers(graph: onnx.GraphProto) -> None:
    """The quantizer sees only initializers as weights."""
    results = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Constant" and node.attribute[0].name == "value" and node.output[0] not in results:
            tensor = graph.initializer.add()
            tensor.CopyFrom(node.attribute[0].t)
            tensor.name = node.output[0]
            del graph.node[index]


def _name_uniquely(nodes: list[onnx.NodeProto]) -> None:
    taken: set[str] = set()
    for index, node in enumerate(nodes):
        node.name = node.name or f"{node.op_type}_{index}"
        while node.name in taken:
            node.name += f"_{index}"
        taken.add(node.name)
