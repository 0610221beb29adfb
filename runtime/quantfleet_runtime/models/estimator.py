"""Graphs from scikit-learn and similar libraries: their classes, and their ZipMap, which is no tensor."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

_SIGNS = (b"ai.onnx.ml", b"skl2onnx")
_CLASS_LISTS = ("classlabels_strings", "classlabels_int64s", "classlabels_ints")
_PASSING_ON = ("Identity", "Cast", "Reshape", "Concat", "Squeeze", "Flatten")
_TAKING_NAN = ("Imputer", "IsNaN", "TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")


@dataclass(frozen=True)
class Estimator:
    kind: Literal["Classifier", "Regressor"]
    classes: list[str]
    """As its label output gives them, in the order of its scores."""
    takes_missing: bool


def take_estimator(path: Path, new_folder: Callable[[], Path]) -> tuple[Path, Estimator | None]:
    """The graph with tensors alone as its outputs, and what it estimates. Any other graph stays as it is."""
    if not _may_be_one(path):
        return path, None
    try:
        proto = onnx.ModelProto.FromString(path.read_bytes())
        for value in (*proto.graph.output, *proto.graph.value_info):
            if value.type.sequence_type.elem_type.HasField("map_type"):
                value.ClearField("type")  # onnx-ir has no maps.
        model = ir.from_proto(proto)
    except (DecodeError, ir.serde.SerdeError):
        return path, None  # Reading its header says what is wrong.
    graph = model.graph
    outputs = list(graph.outputs)
    classes = next(filter(None, map(_classes, reversed(outputs))), [])
    if any([_unzip(graph, output) for output in outputs]):  # noqa: C419 (each must be done)
        path = new_folder() / path.name
        path.write_bytes(ir.to_proto(model).SerializeToString())
    is_float = [bool(output.dtype and output.dtype.is_floating_point()) for output in graph.outputs]
    takes_missing = any(node.op_type in _TAKING_NAN for node in graph)
    if len(classes) > 1 and is_float in ([False], [False, True]):
        return path, Estimator("Classifier", classes, takes_missing)
    # The name that the converters give a regressor's prediction.
    if [(o.name, list(o.shape or ())[1:]) for o in outputs] == [("variable", [1])] and is_float == [True]:
        return path, Estimator("Regressor", [], takes_missing)
    return path, None


def _may_be_one(path: Path) -> bool:
    """Spares a large network from being parsed once more."""
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(content.find(sign) >= 0 for sign in _SIGNS)


def _origin(value: ir.Value | None) -> ir.Node | None:
    """The node that computes a value, before those that only pass it on."""
    seen = set()
    node = value.producer() if value else None
    while node is not None and node.op_type in _PASSING_ON and len(node.inputs) and node not in seen:
        seen.add(node)
        node = node.inputs[0].producer() if node.inputs[0] else None
    return node


def _classes(output: ir.Value) -> list[str]:
    """From a ZipMap, or from the node that picks the label. An ensemble's members count from 0 instead."""
    node = _origin(output)
    if node is None or (output.dtype and output.dtype.is_floating_point() and node.op_type != "ZipMap"):
        return []
    values = next((node.attributes[name].value for name in _CLASS_LISTS if name in node.attributes), ())
    table = node.inputs[0] if node.op_type == "ArrayFeatureExtractor" else None
    if table is not None and table.const_value is not None:
        values = table.const_value.numpy().reshape(-1).tolist()
    return [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values]


def _unzip(graph: ir.Graph, output: ir.Value) -> bool:
    """Puts the scores of a ZipMap, [rows, classes], in the place of its list of dictionaries."""
    node = _origin(output)
    if node is None or node.op_type != "ZipMap":
        return False
    scores = ir.Value(
        name=output.name, type=ir.TensorType(ir.DataType.FLOAT), shape=ir.Shape([None, len(_classes(output))])
    )
    graph.append(ir.node("Identity", [node.inputs[0]], outputs=[scores]))
    graph.outputs[graph.outputs.index(output)] = scores
    graph.opset_imports.setdefault("", 13)
    while (last := output.producer()) is not None:
        source = last.inputs[0]
        graph.remove(last, safe=True)
        if last is node or source is None:
            break
        output = source
    return True
