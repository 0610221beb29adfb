"""Which node reads which in an ONNX graph. Runs in Warboy's environment too, so it needs only onnx 1.14."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import onnx

from quantfleet_runtime.calibration.wiring import reads

Nodes = set[int]
"""By their place in the graph, since a node need not have a name."""

_MEASURES = ("Shape", "Size")


class Dataflow:
    """Of a graph whose nodes are in order, as ONNX demands."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes = list(graph.node)
        self.reads = [reads(node) for node in self.nodes]
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = {value.name: value for value in graph.input if value.name not in self.constants}
        self.outputs = [value.name for value in graph.output]
        self.producer: dict[str, int] = {}
        self.readers: defaultdict[str, Nodes] = defaultdict(set)
        self.data = set(self.inputs)
        """The tensors that depend on the inputs' values, and not only on their shapes."""
        self.active: Nodes = set()
        """The nodes that compute those."""
        for place, node in enumerate(self.nodes):
            self.producer.update((name, place) for name in node.output if name)
            for name in self.reads[place]:
                self.readers[name].add(place)
            if node.op_type == "Constant":
                self.constants.update((node.output[0], a.t) for a in node.attribute if a.name == "value")
            elif node.op_type not in _MEASURES and not self.data.isdisjoint(self.reads[place]):
                self.data.update(filter(None, node.output))
                self.active.add(place)

    def where(self, test: Callable[[onnx.NodeProto], object]) -> Nodes:
        return {place for place in self.active if test(self.nodes[place])}

    def producers(self, tensors: Iterable[str]) -> Nodes:
        return {self.producer[name] for name in tensors if name in self.producer}

    def source(self, tensor: str) -> onnx.NodeProto | None:
        return self.nodes[self.producer[tensor]] if tensor in self.producer else None

    def following(self, place: int) -> Nodes:
        return {reader for name in self.nodes[place].output for reader in self.readers[name]}

    def upstream(self, start: Nodes, within: Nodes | None = None) -> Nodes:
        """These nodes and all that they depend on, by paths that stay `within`."""
        found = set(start)
        for place in reversed(range(len(self.nodes))):
            if place in found:
                sources = self.producers(self.reads[place])
                found |= sources if within is None else sources & within
        return found

    def downstream(self, start: Nodes) -> Nodes:
        """These nodes and all that depend on them."""
        found = set(start)
        for place in range(len(self.nodes)):
            if place in found:
                found |= self.following(place)
        return found
