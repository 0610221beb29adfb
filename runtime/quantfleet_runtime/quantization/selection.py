"""Which nodes a recipe quantizes."""

import difflib
import re
from collections.abc import Collection

import onnx
import onnx_ir as ir
from onnxruntime.quantization.registry import QLinearOpsRegistry

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.quantization import Quantization
from quantfleet_runtime.calibration import Statistics
from quantfleet_runtime.quantization.graph import (
    LAYER_TYPES,
    FloatGraph,
    array_of,
    dims_of,
    is_layer,
    is_table,
    name_of,
    operand,
    tensors_of,
)
from quantfleet_runtime.quantization.groups import group_members
from quantfleet_runtime.quantization.recipe import Recipe

_MASK_MAGNITUDE = 1e30


def check_names(graph: FloatGraph, options: Quantization) -> None:
    """Refuses a name that the model lacks: a typo would quantize what was meant to be spared."""
    names = [name_of(node) for node in graph.all_nodes]
    for field, patterns in (("includeNodes", options.include_nodes), ("excludeNodes", options.exclude_nodes)):
        for pattern in patterns or ():
            if not _matching(graph, [pattern]):
                raise _unknown(field, f'no node is named "{pattern}"', pattern, names)
    present = {node.op_type for node in graph.all_nodes}
    for op_type in options.operator_types or ():
        if op_type not in present and op_type not in QLinearOpsRegistry and not onnx.defs.has(op_type):
            raise _unknown("operatorTypes", f'there is no operator "{op_type}"', op_type, present)
        if op_type in present and options.format == "QOperator" and op_type not in QLinearOpsRegistry:
            raise Failure(
                Cause.UNSUPPORTED_OPTIONS,
                f"quantization.operatorTypes: {op_type} has no integer operator; use format: QDQ",
            )
    tensors = {name for node in graph.all_nodes for name in tensors_of(node)}
    for override in options.overrides or ():
        if override.tensor not in tensors:
            raise _unknown("overrides", f'no tensor is named "{override.tensor}"', override.tensor, tensors)


def included(graph: FloatGraph, options: Quantization) -> set[str] | None:
    """None where the manifest does not restrict the nodes."""
    if not (options.include_nodes or options.include_groups):
        return None
    return _named(graph, options.include_nodes, options.include_groups)


def select(graph: FloatGraph, recipe: Recipe, statistics: Statistics | None = None) -> list[ir.Node]:
    options = recipe.options
    allowed = included(graph, options)
    excluded = _named(graph, options.exclude_nodes, options.exclude_groups) | float_tail(graph, recipe)

    def can_be_quantized(node: ir.Node) -> bool:
        if _is_mishandled(node, recipe):
            return False
        if is_layer(node) or is_table(node):
            return True
        if not recipe.static:
            return node.op_type == "Transpose"
        return node.op_type != "Gather" and not (statistics and _touches_mask(node, statistics))

    return [
        node
        for node in (graph.all_nodes if options.subgraphs else graph.nodes)
        if node.op_type in (options.operator_types or ())
        and (allowed is None or node.name in allowed)
        and node.name not in excluded
        and can_be_quantized(node)
    ]


def float_tail(graph: FloatGraph, recipe: Recipe) -> set[str]:
    """The graph's tail, where it stays in float. A manifest that picks its nodes is obeyed."""
    options = recipe.options
    if not recipe.static or options.include_nodes or options.include_groups:
        return set()
    tensors = {name for node in graph.nodes if node.name in graph.tail for name in tensors_of(node)}
    tensors -= {name for node in graph.nodes if node.name not in graph.tail for name in tensors_of(node)}
    return set() if any(o.tensor in tensors for o in options.overrides or ()) else graph.tail


def _is_mishandled(node: ir.Node, recipe: Recipe) -> bool:
    """Whether it would become a node that cannot run, or one that computes something else."""
    if recipe.on_openvino and node.op_type in LAYER_TYPES and not is_layer(node):
        return True  # A product of two activations has eight bits on both sides, and saturates without VNNI.
    if node.op_type == "Gemm":
        return any(node.attributes.get_float(name, 1) != 1 for name in ("alpha", "beta"))
    if node.op_type == "MatMul" and is_layer(node):
        return bool(recipe.options.per_channel) and len(dims_of(operand(node, 1))) != 2
    # It drops a Clip and lets the range do the clipping, but every range includes zero.
    return node.op_type == "Clip" and not _lets_zero_through(node)


def _lets_zero_through(clip: ir.Node) -> bool:
    bounds = [clip.attributes.get_float(end, 0.0) for end in ("min", "max")]
    for end, value in enumerate(clip.inputs[1:]):
        if value and not value.is_initializer():
            return False
        bounds[end] = array_of(value).item() if value else 0
    return bounds[0] <= 0 <= bounds[1]


def _touches_mask(node: ir.Node, statistics: Statistics) -> bool:
    """An attention mask is all zeros on unpadded rows, and no 8-bit range holds what it is on padding."""
    known = [statistics.tensors[name] for name in tensors_of(node) if name in statistics.tensors]
    return not known or not all(0 < abs(tensor.extremes[:2]).max() < _MASK_MAGNITUDE for tensor in known)


def _named(graph: FloatGraph, patterns: Collection[str] | None, groups: Collection[str] | None) -> set[str]:
    return _matching(graph, patterns or ()).union(*(group_members(graph, group) for group in groups or ()))


def _matching(graph: FloatGraph, patterns: Collection[str]) -> set[str]:
    expression = re.compile("|".join(".*".join(map(re.escape, p.split("*"))) for p in patterns))
    return set(filter(expression.fullmatch, map(name_of, graph.all_nodes)))


def _unknown(field: str, problem: str, name: str, known: Collection[str]) -> Failure:
    nearest = difflib.get_close_matches(name, sorted(known), n=3, cutoff=0)
    return Failure(
        Cause.INVALID_SPEC,
        f"quantization.{field}: {problem} in the float model; the nearest are {', '.join(nearest)}",
    )
