"""Who reads each tensor of an ONNX graph, and the weights of its layers. Works with onnx 1.14."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def captured(node: onnx.NodeProto) -> Iterator[str]:
    """What the bodies of an If, Loop or Scan take from around them."""
    for body in _bodies(node):
        own = {value.name for value in body.input} | {weight.name for weight in body.initializer}
        own.update(name for inner in body.node for name in inner.output)
        used = [name for inner in body.node for name in reads(inner)] + [value.name for value in body.output]
        yield from (name for name in used if name not in own)


def reads(node: onnx.NodeProto) -> list[str]:
    return [*filter(None, node.input), *captured(node)]


def nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and all those in their bodies."""
    for node in nodes:
        yield node
        for body in _bodies(node):
            yield from nested(body.node)


def _bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


class Wiring:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.constants = {weight.name: weight for weight in graph.initializer}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self.exposed = {value.name for value in graph.output}
        """Read by a caller or by a subgraph, so in ways that cannot be known."""
        for node in graph.node:
            for name in dict.fromkeys(node.input):
                self.readers[name].append(node)
            self.exposed.update(captured(node))

    def constant(self, node: onnx.NodeProto, index: int) -> NDArray[Any] | None:
        found = self.constants.get(node.input[index]) if index < len(node.input) else None
        return None if found is None else numpy_helper.to_array(found)

    def is_layer(self, node: onnx.NodeProto) -> bool:
        """A Conv, or a Gemm that is a plain linear layer, with float32 weights and at most one bias for
        each output."""
        if node.op_type not in ("Conv", "Gemm") or node.input[1] not in self.constants:
            return False
        weight = self.constants[node.input[1]]
        plain = [attribute(node, name, 1) for name in ("alpha", "beta")] == [1, 1]
        if weight.data_type != onnx.TensorProto.FLOAT or not plain or attribute(node, "transA", 0):
            return False
        if len(node.input) < 3 or not node.input[2]:
            return True
        bias = self.constants.get(node.input[2])
        return bias is not None and list(bias.dims) == [weight.dims[int(_inputs_first(node))]]

    def weights(self, layer: onnx.NodeProto) -> tuple[NDArray[Any], NDArray[Any]]:
        """Its weights as outputs, then the inputs of one group, then any kernel; and its bias."""
        weight, bias = numpy_helper.to_array(self.constants[layer.input[1]]), self.constant(layer, 2)
        weight = weight.T if _inputs_first(layer) else weight
        return weight, np.zeros(len(weight), np.float32) if bias is None else bias

    def set_weights(self, layer: onnx.NodeProto, weight: NDArray[Any], bias: NDArray[Any]) -> None:
        """Takes what `weights` returns. Other readers of the same constants keep the old values."""
        layer.input.extend([""] * (3 - len(layer.input)))
        for index, values in ((1, weight.T if _inputs_first(layer) else weight), (2, bias)):
            name = layer.input[index]
            if not name or len(self.readers[name]) > 1 or name in self.exposed:
                self.readers[name] = [reader for reader in self.readers[name] if reader is not layer]
                name = layer.input[index] = f"{layer.output[0]}/constant{index}"
                self.constants[name], self.readers[name] = self.graph.initializer.add(), [layer]
            self.constants[name].CopyFrom(numpy_helper.from_array(values.astype(np.float32), name))


def _inputs_first(layer: onnx.NodeProto) -> bool:
    return layer.op_type == "Gemm" and not attribute(layer, "transB", 0)
