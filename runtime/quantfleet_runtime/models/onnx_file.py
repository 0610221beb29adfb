"""Taking in a user's ONNX file: its weights, its opset and its batch axis."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.engine import OnnxEngine
from quantfleet_runtime.models import optimizer
from quantfleet_runtime.models.graph import GraphHeader
from quantfleet_runtime.models.parity import rows_are_independent
from quantfleet_runtime.tasks.settings import TaskSettings
from quantfleet_runtime.tensors import Tensors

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


def load(path: Path, settings: TaskSettings, opset: int | None, max_opset: int | None) -> ir.Model:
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
        size, channels = [image.height, image.width], [len(image.scale)]
        shapes[image.input] = channels + size if image.layout == "NCHW" else size + channels
    for value in model.graph.inputs:
        for axis, length in enumerate(shapes.get(value.name or "", ()), start=1):
            if length > 0:
                _set_axis(value, axis, length)
    return model


def settle_batch_axis(
    model: ir.Model, header: GraphHeader, rows: Sequence[Tensors], scratch: Path
) -> int | None:
    """Frees the batch axis if rows then get the answers that they get alone, and otherwise fixes it at 1.

    Returns the fixed size.
    """
    declared = max(spec.shape[0] for spec in header.inputs)
    values = [*model.graph.outputs, *(output for node in model.graph.all_nodes() for output in node.outputs)]
    shapes = [(value, value.shape) for value in (*model.graph.inputs, *values)]
    if declared > 0:
        for value in values:
            if not value.is_graph_output():
                value.shape = None
        for value in (*model.graph.inputs, *model.graph.outputs):
            if value.shape and value.shape[0] == declared:
                _set_axis(value, 0, "batch")
    scratch.mkdir()
    optimizer.save(model, scratch / "model.onnx")
    try:
        if rows_are_independent(OnnxEngine(scratch / "model.onnx").run, rows):
            return None
    except Failure:
        if declared < 0:
            raise
    if declared > 1:
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            f"model: the first axis of its inputs is fixed at {declared}; export it with a batch axis that "
            "is free, or fixed at 1",
        )
    log.info("The model cannot batch its rows, so it will run one at a time")
    for value, shape in shapes:
        value.shape = shape
    for value in model.graph.inputs:
        _set_axis(value, 0, 1)
    return 1


def _set_axis(value: ir.Value, axis: int, size: int | str) -> None:
    dims: list[int | str | ir.SymbolicDim] = list(value.shape or ())
    dims[axis] = size
    value.shape = ir.Shape(dims)
