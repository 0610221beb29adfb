"""The kinds of node that a manifest can name, whether the exporter fused them or spelled them out."""

from collections.abc import Callable, Iterator

from onnx import NodeProto

from quantfleet_runtime.quantization.graph import FloatGraph

_ARITHMETIC = ("Add", "Mul", "Div", "Pow")


def group_members(graph: FloatGraph, group: str) -> set[str]:
    return {node.name for node in _GROUPS[group](graph)}


def _layer_norms(graph: FloatGraph) -> Iterator[NodeProto]:
    for node in graph.all_nodes:
        if node.op_type.endswith("LayerNormalization") and not graph.is_table(node):
            yield node
        elif node.op_type == "Sqrt":
            before = _chain(node, ("Add", "ReduceMean", "Pow", "Sub"), lambda n: _source(graph, n))
            after = _chain(node, ("Div", "Mul", "Add"), lambda n: _reader(graph, n))
            if len(before) >= 3 and after:
                mean = [graph.producer.get(name) for name in before[-1].input[1:]]
                yield from (node, *before, *after, *(n for n in mean if n and n.op_type == "ReduceMean"))


def _gelus(graph: FloatGraph) -> Iterator[NodeProto]:
    for node in graph.all_nodes:
        if node.op_type.endswith("Gelu"):
            yield node
        elif node.op_type in ("Erf", "Tanh"):
            after = _chain(node, ("Add", "Mul", "Mul"), lambda n: _reader(graph, n))
            if len(after) >= 2:
                yield node
                for member in (node, *after):
                    yield from _private_arithmetic(graph, member)
                yield from after


def _private_arithmetic(graph: FloatGraph, node: NodeProto) -> Iterator[NodeProto]:
    """What feeds this node alone. GELU's input has several readers, so the walk ends there."""
    for name in node.input:
        source = graph.producer.get(name)
        if source and source.op_type in _ARITHMETIC and len(graph.consumers[name]) == 1:
            yield source
            yield from _private_arithmetic(graph, source)


def _residuals(graph: FloatGraph) -> Iterator[NodeProto]:
    """Sums of two activations. Biases, attention masks and sums of embeddings are not."""
    deep: set[str] = set()
    data = {value.name for value in graph.model.graph.input if value.type.tensor_type.elem_type == 1}
    within_gelu = group_members(graph, "Gelu")
    for node in graph.all_nodes:
        is_sum = node.op_type == "Add" and node.name not in within_gelu
        if is_sum and data.issuperset(node.input) and not deep.isdisjoint(node.input):
            yield node
        if node.op_type == "Shape":
            continue
        if graph.is_layer(node) or not deep.isdisjoint(node.input):
            deep.update(node.output)
        if graph.is_layer(node) or graph.is_table(node) or not data.isdisjoint(node.input):
            data.update(node.output)


def _attention(graph: FloatGraph) -> Iterator[NodeProto]:
    for node in graph.all_nodes:
        product = node.op_type == "MatMul" and not any(name in graph.constants for name in node.input)
        if product or node.op_type.endswith("Attention"):
            yield node


def _chain(
    start: NodeProto, types: tuple[str, ...], step: Callable[[NodeProto], NodeProto | None]
) -> list[NodeProto]:
    """The nodes that follow from `start`, as far as they have these types."""
    found = [start]
    for op_type in types:
        node = step(found[-1])
        if node is None or node.op_type != op_type:
            break
        found.append(node)
    return found[1:]


def _source(graph: FloatGraph, node: NodeProto) -> NodeProto | None:
    return graph.producer.get(node.input[0])


def _reader(graph: FloatGraph, node: NodeProto) -> NodeProto | None:
    readers = graph.consumers[node.output[0]]
    return readers[0] if len(readers) == 1 else None


_GROUPS: dict[str, Callable[[FloatGraph], Iterator[NodeProto]]] = {
    "LayerNorm": _layer_norms,
    "Gelu": _gelus,
    "Residual": _residuals,
    "Gather": lambda graph: (node for node in graph.all_nodes if graph.is_table(node)),
    "Softmax": lambda graph: (node for node in graph.all_nodes if node.op_type == "Softmax"),
    "Attention": _attention,
}
