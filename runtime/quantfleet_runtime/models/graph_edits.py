"""Small edits to a graph, which keep the names that options and reports point at."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray


def constant_of(value: ir.Value | None) -> NDArray[Any] | None:
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return None if tensor is None else tensor.numpy()


def add_before(node: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
    assert node.graph
    added = ir.node(op_type, inputs, attributes, name=f"{node.name or node.op_type}/{op_type}")
    node.graph.insert_before(node, added)
    return added.outputs[0]


def constant_before(node: ir.Node, values: Any, dtype: Any = np.int64) -> ir.Value:
    return add_before(node, "Constant", value=ir.tensor(np.asarray(values, dtype)))


def replace(node: ir.Node, *results: ir.Value) -> None:
    """`results` take the place and the names of its outputs. Any further output must be unused."""
    assert node.graph
    outputs = node.outputs[: len(results)]
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], [], outputs, results)
    if last := results[0].producer():
        last.name = node.name
