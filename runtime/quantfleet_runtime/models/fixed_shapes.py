"""Settling a graph's arithmetic on shapes, for a target whose inputs have one size.

An export with a free batch computes every Reshape's shape as it runs, and Furiosa's optimizer cannot follow
that through a model like Swin. So the graph is run on one row and on two. What is equal in both becomes a
constant, and a Reshape gets -1 for the axis that grew, which leaves the batch free.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.models import optimizer
from quantfleet_runtime.models.graph_edits import constant_before

_MEASURING = ("Shape", "Size")
_SIZED_BY_VALUES = ("Compress", "NonMaxSuppression", "NonZero", "OneHot", "Range", "Unique")


def settle(model: ir.Model, example: Tensors, scratch: Path) -> bool:
    """Whether it changed the graph."""
    shapes = [value.shape for value in model.graph.inputs]
    uses = list(_uses_of_shapes(model.graph))
    if not uses or not all(shape and all(isinstance(size, int) for size in shape[1:]) for shape in shapes):
        return False
    batches = (1,) if any(shape and shape[0] == 1 for shape in shapes) else (1, 2)
    reshaped = {node: node.outputs[0] for _, node, index in uses if (node.op_type, index) == ("Reshape", 1)}
    runs = _observe(
        model, {value for value, _, _ in uses} | set(reshaped.values()), example, batches, scratch
    )
    changed = False
    for value, node, index in uses:
        seen = [run[value.name or ""] for run in runs]
        settled = seen[0] if np.array_equal(seen[0], seen[-1]) else None
        if settled is None and node in reshaped:
            settled = _with_free_axis(*(run[reshaped[node].name or ""].shape for run in runs))
        if settled is not None:
            node.replace_input_with(index, constant_before(node, settled, settled.dtype))
            changed = True
    return changed


def _with_free_axis(first: tuple[int, ...], second: tuple[int, ...]) -> NDArray[Any] | None:
    shape = np.where(np.equal(first, second), first, -1)
    return shape if np.count_nonzero(shape == -1) == 1 else None


def _uses_of_shapes(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.Node, int]]:
    """Where a tensor that follows from the inputs' shapes alone meets one that holds their data."""
    data: set[ir.Value] = set(graph.inputs)
    measured: set[ir.Value] = set()
    unsteady: set[ir.Value] = set()  # Their shapes may depend on the data, as do those of detections.
    for node in graph:
        inputs = {value for value in node.inputs if value}
        if inputs & unsteady or _may_size_by_data(node, data):
            unsteady.update(node.outputs)
        elif node.op_type in _MEASURING or not inputs & data:
            if node.op_type in _MEASURING or inputs & measured:
                measured.update(node.outputs)
            continue
        data.update(node.outputs)
        yield from ((value, node, i) for i, value in enumerate(node.inputs) if value and value in measured)


def _may_size_by_data(node: ir.Node, data: set[ir.Value]) -> bool:
    has_graphs = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
    if has_graphs or node.domain or any(word in node.op_type for word in ("Random", "Sequence")):
        return True
    read = [value for value in node.inputs if value in data]
    if node.op_type in _SIZED_BY_VALUES:
        return bool(read)
    if node.op_type == "Resize":
        return any(value in data for value in node.inputs[1:])
    return any(value and value.dtype in (None, ir.DataType.INT64, ir.DataType.INT32) for value in read)


def _observe(
    model: ir.Model, values: set[ir.Value], example: Tensors, batches: tuple[int, ...], scratch: Path
) -> list[Tensors]:
    outputs = model.graph.outputs
    own = list(outputs)
    outputs.extend(values - set(outputs))
    try:
        optimizer.save(model, scratch / "shapes.onnx")
    finally:
        outputs[:] = own
    engine = OnnxEngine(scratch / "shapes.onnx")
    return [
        engine.run({name: tensor[:1].repeat(size, axis=0) for name, tensor in example.items()})
        for size in batches
    ]
