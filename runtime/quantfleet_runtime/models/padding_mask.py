"""Rewriting transformers' general attention mask as the plain one that ONNX Runtime's fusions know."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

# What spreads a padding mask over positions. Causal and sliding masks also compare or subtract positions.
_SPREADING = frozenset(
    {"Add", "And", "Cast", "Concat", "Expand", "Flatten", "Gather", "Mul", "Range", "Reshape", "Unsqueeze"}
)
_FIXED = frozenset({"Constant", "ConstantOfShape", "Shape"})


def simplify_padding_masks(model: ir.Model) -> None:
    """Where(spread(mask), 0, lowest) becomes Where(1 - mask[:, None, None], lowest, 0)."""
    for node in list(model.graph):
        if node.op_type != "Where" or _scalar(node.inputs[1]) != 0:
            continue
        lowest, mask = _scalar(node.inputs[2]), _padding_input(node.inputs[0])
        if (
            mask
            and lowest
            and lowest < -1e3
            and all(map(_is_added_before_softmax, node.outputs[0].consumers()))
        ):
            ir.convenience.replace_all_uses_with(
                node.outputs[0], _plain_mask(model.graph, node, mask, lowest)
            )
    passes.RemoveUnusedNodesPass()(model)


def _padding_input(condition: ir.Value | None) -> ir.Value | None:
    """The one graph input that `condition` merely spreads, if that is all it does."""
    inputs, waiting, seen = [], [condition], set()
    while waiting:
        value = waiting.pop()
        if value is None or value in seen:
            continue
        seen.add(value)
        node = value.producer()
        if node is None:
            inputs += [] if value.is_initializer() else [value]
        elif node.op_type == "GreaterOrEqual" and _scalar(node.inputs[1]) == 0:
            waiting.append(node.inputs[0])  # Every position is: that is how "attend to all" is written.
        elif node.op_type in _SPREADING or node.op_type == "Identity":
            waiting += node.inputs[:1] if node.op_type in ("Expand", "Reshape") else node.inputs
        elif node.op_type not in _FIXED:
            return None
    return inputs[0] if len(inputs) == 1 and "mask" in (inputs[0].name or "") else None


def _is_added_before_softmax(node: ir.Node) -> bool:
    return node.op_type == "Add" and all(user.op_type == "Softmax" for user in node.outputs[0].consumers())


def _scalar(value: ir.Value | None) -> float | None:
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def _plain_mask(graph: ir.Graph, before: ir.Node, mask: ir.Value, lowest: float) -> ir.Value:
    nodes: list[ir.Node] = []

    def add(operator: str, *inputs: ir.Value, **attributes: ir.TensorProtocol | int) -> ir.Value:
        node = ir.node(operator, inputs, attributes, name=f"{before.name}/{operator}_{len(nodes)}")
        node.outputs[0].name = f"{node.name}_output"
        nodes.append(node)
        return node.outputs[0]

    def constant(value: float | list[int]) -> ir.Value:
        return add(
            "Constant", value=ir.tensor(np.array(value, np.int64 if isinstance(value, list) else np.float32))
        )

    # Node for node what transformers 4 exported, down to an Expand that changes nothing.
    rows = add(
        "Expand", add("Unsqueeze", add("Unsqueeze", mask, constant([1])), constant([2])), constant([1])
    )
    padding = add("Sub", constant(1.0), add("Cast", rows, to=int(ir.DataType.FLOAT)))
    result = add("Where", add("Cast", padding, to=int(ir.DataType.BOOL)), constant(lowest), padding)
    graph.insert_before(before, nodes)
    return result
