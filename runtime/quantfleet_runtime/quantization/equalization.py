"""Evens out the channels of activations, which share one range, without changing what the float model does.

A layer divides each output channel by a factor, and the layers that read it multiply their weights by the
same. Operators that commute with a positive factor may lie between them. So may a SiLU, if its sigmoid
gets the unscaled values back: that takes one more node, a 1x1 depthwise Conv.

Runs in Warboy's environment too, so it edits the graph without onnx-ir.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from quantfleet_runtime.calibration.extremes import channel_extremes
from quantfleet_runtime.calibration.limits import GATES, UNLIMITED, limits_of
from quantfleet_runtime.calibration.methods import Range
from quantfleet_runtime.calibration.wiring import Wiring, attribute
from quantfleet_runtime.core.tensors import Tensors

_COMMUTING = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Identity")
_STRENGTH = 0.5
"""Below 1, because a quiet channel may be louder on rows that calibration did not see."""
_SMALLEST_SHARE = 2.0**-10
_WORTH_A_NODE = 2.5
"""How many times as wide as a typical channel the widest must be."""


@dataclass
class Group:
    """Tensors whose channels must all be scaled alike."""

    channels: int
    rank: int
    tensors: list[str] = field(default_factory=list)
    writers: list[str] = field(default_factory=list)
    readers: list[str] = field(default_factory=list)
    gates: list[str] = field(default_factory=list)
    """Nodes go by their first output."""
    fixed: bool = False


@dataclass(frozen=True)
class Scaling:
    group: Group
    factors: NDArray[Any]
    """What each channel is divided by: at most 1."""
    limits: dict[str, Range]
    """Of the scaled tensors, which `limits_of` cannot find any more."""


def groups_of(graph: onnx.GraphProto) -> list[Group]:
    wiring = Wiring(graph)
    member: dict[str, Group] = {}
    pooled: set[str] = set()
    gates = {node.output[0] for node in graph.node if node.op_type in GATES}
    for node in graph.node:
        result, read = node.output[0], [member[name] for name in node.input if name in member]
        first = member.get(node.input[0]) if node.input else None
        if wiring.is_layer(node):
            if first:
                first.readers.append(result)
            if node.op_type == "Conv":
                dims = wiring.constants[node.input[1]].dims
                member[result] = Group(dims[0], len(dims), writers=[result])
        elif first and _commutes(wiring, node, first.rank, pooled):
            member[result] = first
            pooled.update([result] if node.op_type.startswith(("Global", "Reduce")) else ())
        elif first and node.op_type in GATES and _gates_its_input(wiring, node):
            first.gates.append(result)
        elif node.op_type == "Mul" and len(read) == 1 and gates & {*node.input}:
            member[result] = read[0]
        elif node.op_type == "Add" and len(read) == 2 and len({(g.channels, g.rank) for g in read}) == 1:
            _merge(member, *read)
            member[result] = read[0]
        else:
            for group in read:
                group.fixed = True
    for name, group in member.items():
        group.tensors.append(name)
        group.fixed |= name in wiring.exposed
    distinct = {id(group): group for group in member.values()}
    return [group for group in distinct.values() if not group.fixed and group.channels > 1]


def plan(model: onnx.ModelProto, rows: Iterable[Tensors]) -> list[Scaling]:
    """For every group that gains. Those with gates add nodes."""
    groups, limits, found = groups_of(model.graph), limits_of(model.graph), []
    extremes = channel_extremes(model, [name for group in groups for name in group.tensors], rows)
    for group in groups:
        seen = {name: np.clip(extremes[name], *limits.get(name, UNLIMITED)) for name in group.tensors}
        peaks = np.max([np.abs(ends).max(axis=0) for ends in seen.values()], axis=0)
        if not 0 < peaks.max() < np.inf:
            continue
        shares = np.maximum(peaks / peaks.max(), _SMALLEST_SHARE)
        if group.gates and np.median(shares) * _WORTH_A_NODE > 1:
            continue
        factors = (shares**_STRENGTH).astype(np.float32)
        scaled = {
            name: (min(float((ends[0] / factors).min()), 0.0), np.inf)
            for name, ends in seen.items()
            if name in limits
        }
        found.append(Scaling(group, factors, scaled))
    return found


def equalize(graph: onnx.GraphProto, scalings: Iterable[Scaling]) -> None:
    wiring, nodes = Wiring(graph), {node.output[0]: node for node in graph.node}
    added = {}
    for scaling in scalings:
        group, factors = scaling.group, scaling.factors
        for layer in (nodes[name] for name in group.writers):
            weight, bias = wiring.weights(layer)
            wiring.set_weights(layer, weight / factors.reshape(-1, *[1] * (weight.ndim - 1)), bias / factors)
        for layer in (nodes[name] for name in group.readers):
            weight, bias = wiring.weights(layer)
            parts = attribute(layer, "group", 1)
            split = weight.reshape(parts, len(weight) // parts, weight.shape[1], -1)
            wiring.set_weights(layer, (split * factors.reshape(parts, 1, -1, 1)).reshape(weight.shape), bias)
        for name in group.gates:
            added[name] = _restore(graph, nodes[name], factors.reshape(-1, *[1] * (group.rank - 1)))
    for index in reversed(range(len(graph.node))):
        if node := added.get(graph.node[index].output[0]):
            graph.node.insert(index, node)


def changed_tensors(scalings: Sequence[Scaling]) -> set[str]:
    """Those that need calibrating again."""
    groups = [scaling.group for scaling in scalings]
    return {name for group in groups for name in (*group.tensors, *map(_restored, group.gates))}


def _restored(gate: str) -> str:
    return f"{gate}/unscaled"


def _restore(graph: onnx.GraphProto, gate: onnx.NodeProto, factors: NDArray[Any]) -> onnx.NodeProto:
    source, result = gate.input[0], _restored(gate.output[0])
    constants = {f"{result}/factors": factors, f"{result}/zeros": np.zeros(len(factors), np.float32)}
    graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in constants.items())
    graph.value_info.extend(
        [helper.make_value_info(result, v.type) for v in graph.value_info if v.name == source]
    )
    gate.input[0] = result
    kernel = list(factors.shape[2:])
    return helper.make_node(
        "Conv", [source, *constants], [result], result, group=len(factors), kernel_shape=kernel
    )


def _commutes(wiring: Wiring, node: onnx.NodeProto, rank: int, pooled: set[str]) -> bool:
    if node.op_type == "ReduceMean":
        axes = attribute(node, "axes", wiring.constant(node, 1))
        spatial = axes is not None and sorted(axis % rank for axis in axes) == list(range(2, rank))
        return spatial and bool(attribute(node, "keepdims", 1))
    if node.op_type == "Flatten":  # Anything but a Gemm might then take another axis for the channels.
        linear = all(reader.op_type == "Gemm" for reader in wiring.readers[node.output[0]])
        return linear and node.input[0] in pooled and attribute(node, "axis", 1) == 1
    return node.op_type in _COMMUTING


def _gates_its_input(wiring: Wiring, gate: onnx.NodeProto) -> bool:
    return any(r.op_type == "Mul" and gate.input[0] in r.input for r in wiring.readers[gate.output[0]])


def _merge(member: dict[str, Group], kept: Group, other: Group) -> None:
    if other is not kept:
        kept.writers += other.writers
        kept.readers += other.readers
        kept.gates += other.gates
        kept.fixed |= other.fixed
        member.update({name: kept for name, group in member.items() if group is other})
