"""Taking in a user's ONNX file: its weights, its opset and its batch axis.

Every later stage, and the server's batcher, has the batch first. So a tensor that has it elsewhere gets a
Transpose at the graph's edge, which the server undoes for its callers.
"""

import logging
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.core.tensors import Tensors, batch_first, collate, moved
from quantfleet_runtime.models import optimizer
from quantfleet_runtime.models.graph import GraphHeader
from quantfleet_runtime.models.parity import Run, rows_are_independent
from quantfleet_runtime.tasks.settings import TaskSettings

log = logging.getLogger(__name__)

_PER_CHANNEL_OPSET = 13
"""The first in which weights can be quantized by channel."""


def plain_copy(graph: Path, header: GraphHeader, folder: Path) -> Path:
    """ONNX's libraries refuse external weights that are links."""
    if not header.external_files:
        return graph
    for name in (graph.name, *header.external_files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(graph.parent / name, folder / name)
    return folder / graph.name


def load(
    path: Path, header: GraphHeader, settings: TaskSettings, opset: int | None, max_opset: int | None
) -> ir.Model:
    model = ir.load(path, format="protobuf")
    # Old exporters list weights as inputs, which stops them from being folded or quantized.
    passes.RemoveInitializersFromInputsPass()(model)
    passes.TopologicalSortPass()(model)
    model.ir_version = max(model.ir_version, 7)
    own = optimizer.opset_of(model)
    wanted = opset or min(max(own, _PER_CHANNEL_OPSET), max_opset or 1000)
    if own and wanted != own:
        optimizer.convert_opset(model, wanted)
    shapes = {spec.name: spec.shape[1:] for spec in settings.tensors}
    if image := settings.image:
        size, channels = [-1, -1] if image.longest_edge else [image.height, image.width], [len(image.scale)]
        shapes[image.input] = channels + size if image.layout == "NCHW" else size + channels
    for value in model.graph.inputs:
        if batch_axis := header.batch_axes.get(value.name or ""):
            _take_batch_first(model.graph, value, batch_axis)
        for axis, length in enumerate(shapes.get(value.name or "", ()), start=1):
            if length > 0:
                _set_axis(value, axis, length)
    return model


def settle_batch_axis(
    model: ir.Model, header: GraphHeader, settings: TaskSettings, rows: Sequence[Tensors], scratch: Path
) -> tuple[int | None, dict[str, int]]:
    """Frees the batch axis if rows then get the answers that they get alone, and otherwise fixes it at 1.

    Returns the fixed size, and the batch axis of each tensor that did not have it first.
    """
    graph, declared = model.graph, max(spec.shape[0] for spec in header.inputs)
    if declared <= 1 and _lists_objects(header, settings):
        _fix_at_one(graph, header)
        return 1, header.batch_axes
    inner = [output for node in graph.all_nodes() for output in node.outputs]
    shapes = {value: value.shape for value in (*graph.inputs, *inner)}
    if declared > 0:
        for value in inner:
            value.shape = None
        _free(graph.inputs, declared)
    optimizer.save(model, scratch / "model.onnx")
    try:
        found = _batched_outputs(OnnxEngine(scratch / "model.onnx").run, rows)
    except Failure:
        if declared < 0:
            raise
        found = None
    if found is not None:
        for value in list(graph.outputs):
            value.shape = shapes.get(value, value.shape)
            if value.name in found:
                _give_batch_first(graph, value, *found[value.name], size=None)
        _free(graph.outputs, declared)
        inputs = {spec.name: axis for spec in header.inputs if (axis := header.batch_axes.get(spec.name))}
        return None, inputs | {name: axis for name, (axis, _) in found.items()}
    if declared > 1:
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            f"model: the first axis of an input is fixed at {declared}; export it with a batch axis that is "
            'fixed at 1, or free and named "batch" in every input',
        )
    log.info("The model cannot batch its rows, so it will run one at a time")
    for value, shape in shapes.items():
        value.shape = shape
    _fix_at_one(graph, header)
    return 1, header.batch_axes


def _lists_objects(header: GraphHeader, settings: TaskSettings) -> bool:
    """Running such a graph proves nothing: with one object in each row, its list looks like a batch."""
    ranks = [len(output.shape) for output in header.outputs if output.name in settings.outputs]
    return "NonMaxSuppression" in header.operators or (settings.detection is not None and max(ranks) < 3)


def _free(values: Iterable[ir.Value], size: int) -> None:
    for value in values:
        if value.shape and value.shape[0] == size:
            _set_axis(value, 0, "batch")


def _fix_at_one(graph: ir.Graph, header: GraphHeader) -> None:
    for value in graph.inputs:
        _set_axis(value, 0, 1)
    for value, spec in zip(list(graph.outputs), header.outputs, strict=True):
        if axis := header.batch_axes.get(spec.name):
            _give_batch_first(graph, value, axis, len(spec.shape), size=1)


def _batched_outputs(run: Run, rows: Sequence[Tensors]) -> dict[str, tuple[int, int]] | None:
    """The batch axis and the rank of each output whose batch is not first. None if rows cannot be batched.

    Found by running the graph, because exporters often leave an output's axes unnamed, or name them wrongly.
    """
    found = {}
    with suppress(Exception):  # ONNX Runtime's errors share no narrower base.
        alone, together = run(rows[0]), run(collate(rows, {}))
        for name, tensor in alone.items():
            sizes = list(zip(tensor.shape, together[name].shape, strict=True))
            if axis := sizes.index((1, len(rows))):
                found[name] = (axis, tensor.ndim)
    axes = {name: axis for name, (axis, _) in found.items()}
    return found if rows_are_independent(lambda batch: batch_first(run(batch), axes), rows) else None


def _take_batch_first(graph: ir.Graph, value: ir.Value, axis: int) -> None:
    dims, uses = list(value.shape or ()), list(value.uses())
    node = _transpose(value, moved(range(len(dims)), 0, axis), f"{value.name}/declared")
    graph.insert_before(graph[0], node)
    for user, index in uses:
        user.replace_input_with(index, node.outputs[0])
    value.shape = ir.Shape(moved(dims, axis, 0))


def _give_batch_first(graph: ir.Graph, value: ir.Value, axis: int, rank: int, size: int | None) -> None:
    name, dims = value.name or "", moved(list(value.shape or [None] * rank), axis, 0)
    value.name, value.shape = f"{name}/declared", None
    node = _transpose(value, moved(range(rank), axis, 0), name)
    graph.append(node)
    node.outputs[0].shape = ir.Shape([size, *(dim if isinstance(dim, int) else None for dim in dims[1:])])
    graph.outputs[graph.outputs.index(value)] = node.outputs[0]


def _transpose(value: ir.Value, order: list[int], name: str) -> ir.Node:
    return ir.node("Transpose", [value], {"perm": order}, outputs=[ir.Value(name=name, type=value.type)])


def _set_axis(value: ir.Value, axis: int, size: int | str) -> None:
    dims: list[int | str | ir.SymbolicDim] = list(value.shape or ())
    dims[axis] = size
    value.shape = ir.Shape(dims)
