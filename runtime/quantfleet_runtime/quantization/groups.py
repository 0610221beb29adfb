"""The kinds of node that a manifest can name, whether the exporter fused them or spelled them out."""

from collections.abc import Callable, Iterator

import onnx_ir as ir

from quantfleet_runtime.quantization.graph import FloatGraph, is_layer, is_table, name_of, operand

_ARITHMETIC = ("Add", "Mul", "Div", "Pow")


def group_members(graph: FloatGraph, group: str) -> set[str]:
    return {name_of(node) for node in _GROUPS[group](graph)}


def _layer_norms(graph: FloatGraph) -> Iterator[ir.Node]:
    for node in graph.all_nodes:
        if node.op_type.endswith("LayerNormalization") and not is_table(node):
            yield node
        elif node.op_type == "Sqrt":
            before = _chain(node, ("Add", "ReduceMean", "Pow", "Sub"), _source)
            after = _chain(node, ("Div", "Mul", "Add"), _reader)
            if len(before) >= 3 and after:
                mean = [value.producer() for value in before[-1].inputs[1:] if value]
                yield from (node, *before, *after, *(n for n in mean if n and n.op_type == "ReduceMean"))


def _gelus(graph: FloatGraph) -> Iterator[ir.Node]:
    for node in graph.all_nodes:
        if node.op_type.endswith("Gelu"):
            yield node
        elif node.op_type in ("Erf", "Tanh"):
            after = _chain(node, ("Add", "Mul", "Mul"), _reader)
            if len(after) >= 2:
                yield node
                for member in (node, *after):
                    yield from _private_arithmetic(member)
                yield from after


def _private_arithmetic(node: ir.Node) -> Iterator[ir.Node]:
    """What feeds this node alone. GELU's input has several readers, so the walk ends there."""
    for value in filter(None, node.inputs):
        source = value.producer()
        if source and source.op_type in _ARITHMETIC and len(value.uses()) == 1:
            yield source
            yield from _private_arithmetic(source)


def _residuals(graph: FloatGraph) -> Iterator[ir.Node]:
    """Sums of two activations. Biases, attention masks and sums of embeddings are not."""
    deep: set[ir.Value] = set()
    data = {value for value in graph.model.graph.inputs if value.dtype == ir.DataType.FLOAT}
    within_gelu = group_members(graph, "Gelu")
    for node in graph.all_nodes:
        is_sum = node.op_type == "Add" and node.name not in within_gelu
        if is_sum and data.issuperset(node.inputs) and not deep.isdisjoint(node.inputs):
            yield node
        if node.op_type == "Shape":
            continue
        if is_layer(node) or not deep.isdisjoint(node.inputs):
            deep.update(node.outputs)
        if is_layer(node) or is_table(node) or not data.isdisjoint(node.inputs):
            data.update(node.outputs)


def _attention(graph: FloatGraph) -> Iterator[ir.Node]:
    for node in graph.all_nodes:
        product = node.op_type == "MatMul" and not any(v.is_initializer() for v in node.inputs if v)
        if product or node.op_type.endswith("Attention"):
            yield node


def _chain(
    start: ir.Node, types: tuple[str, ...], step: Callable[[ir.Node], ir.Node | None]
) -> list[ir.Node]:
    """The nodes that follow from `start`, as far as they have these types."""
    found = [start]
    for op_type in types:
        node = step(found[-1])
        if node is None or node.op_type != op_type:
            break
        found.append(node)
    return found[1:]


def _source(node: ir.Node) -> ir.Node | None:
    return operand(node, 0).producer()


def _reader(node: ir.Node) -> ir.Node | None:
    readers = list(node.outputs[0].uses())
    return readers[0].node if len(readers) == 1 else None


_GROUPS: dict[str, Callable[[FloatGraph], Iterator[ir.Node]]] = {
    "LayerNorm": _layer_norms,
    "Gelu": _gelus,
    "Residual": _residuals,
    "Gather": lambda graph: filter(is_table, graph.all_nodes),
    "Softmax": lambda graph: (node for node in graph.all_nodes if node.op_type == "Softmax"),
    "Attention": _attention,
}
