"""What an ONNX file says about itself, and the guard on where it may keep its weights."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.tensors import TensorSpec, moved
from quantfleet_runtime.models.batch_axis import Dims, batch_axes


@dataclass(frozen=True)
class GraphHeader:
    """Its shapes have the batch first, wherever the graph has it."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    producers: dict[str, str]
    """By output: the type of the operator that computes it."""
    external_files: list[str]
    """Relative to the graph's folder, and never above it."""
    batch_axes: dict[str, int]
    """By input or output: where the graph has the batch, if that is not first."""
    metadata: dict[str, str] = field(default_factory=dict)
    operators: frozenset[str] = frozenset()

    def output_named(self, name: str) -> TensorSpec:
        """The one that model.output asks for."""
        by_name = {output.name: output for output in self.outputs}
        if name not in by_name:
            message = f'model.output: the model has no output "{name}" (it has: {", ".join(by_name)})'
            raise Failure(Cause.INVALID_SPEC, message)
        return by_name[name]


def read_header(path: Path) -> GraphHeader:
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise _not_onnx(path) from error
    graph = model.graph
    if not graph.output or not model.opset_import:
        raise _not_onnx(path)
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    if not inputs:
        raise Failure(Cause.UNSUPPORTED_MODEL, f"model: {path.name} has no inputs")
    external = sorted({_inside(location, path) for location in _locations(model)})
    axes = batch_axes({v.name: _dims(v) for v in inputs}, {v.name: _dims(v) for v in graph.output})
    takes, gives = ([_spec(v, axes.get(v.name, 0)) for v in values] for values in (inputs, graph.output))
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    operators = frozenset(node.op_type for node in graph.node)
    return GraphHeader(takes, gives, _producers(graph), external, axes, metadata, operators)


def check_external_file(graph: Path, name: str, *, fetched: bool) -> None:
    """Follows links only as far as the graph's folder, or the folder that the graph itself is a link into,
    as in a Hugging Face cache."""
    path = (graph.parent / name).resolve()
    if not (path.is_relative_to(graph.parent.resolve()) or path.parent == graph.resolve().parent):
        raise _escapes(graph, name)
    if not fetched:
        raise Failure(
            Cause.SOURCE_NOT_FOUND,
            f"model: {graph.name} keeps its weights in {name}, which is missing; point model.uri at a folder "
            "or an archive that holds both",
        )


def _locations(message: Any) -> Iterator[str]:
    """Walks every field, because tensors also sit in attributes, subgraphs, functions and sparse tensors."""
    if isinstance(message, onnx.TensorProto):
        yield from (entry.value for entry in message.external_data if entry.key == "location")
    elif not isinstance(message, onnx.ValueInfoProto):
        for kind, value in message.ListFields():
            if kind.message_type:
                for child in [value] if isinstance(value, Message) else value:
                    yield from _locations(child)


def _inside(location: str, graph: Path) -> str:
    if not isinstance(location, str):  # protobuf hands over bytes that are not UTF-8 as they are.
        raise _escapes(graph, repr(location))
    path = PurePosixPath(location)
    if path.is_absolute() or not path.parts or ".." in path.parts or set(location) & {"\\", "\0"}:
        raise _escapes(graph, location)
    return str(path)


def _escapes(graph: Path, location: str) -> Failure:
    return Failure(
        Cause.INVALID_MODEL,
        f"model: {graph.name} keeps weights in {location}, which is outside its folder; save the model with "
        "its external data beside it",
    )


def _not_onnx(path: Path) -> Failure:
    with path.open("rb") as stream:
        pointer = stream.read(64).startswith(b"version https://git-lfs")
    fix = "it is a Git LFS pointer, so run git lfs pull" if pointer else "check that it was copied whole"
    return Failure(Cause.INVALID_MODEL, f"model: {path.name} is not an ONNX model; {fix}")


def _dims(value: onnx.ValueInfoProto) -> Dims:
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in value.type.tensor_type.shape.dim]


def _spec(value: onnx.ValueInfoProto, batch_axis: int) -> TensorSpec:
    if not value.type.HasField("tensor_type") or not value.type.tensor_type.elem_type:
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            f'model: "{value.name}" is a sequence, a map or untyped; export the model with tensors alone as '
            "its inputs and outputs",
        )
    tensor = value.type.tensor_type
    shape = moved([dim if isinstance(dim, int) else -1 for dim in _dims(value)], batch_axis, 0)
    return TensorSpec(
        name=value.name, dtype=onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, shape=shape
    )


def _producers(graph: onnx.GraphProto) -> dict[str, str]:
    nodes = {output: node for node in graph.node for output in node.output}
    found = {}
    for output in graph.output:
        node = nodes.get(output.name)
        for _ in nodes:  # Bounded, because nothing has checked the graph for cycles yet.
            if not (
                node and node.input and node.op_type in ("Identity", "Cast", "Reshape", "Flatten", "Squeeze")
            ):
                break
            node = nodes.get(node.input[0])
        found[output.name] = node.op_type if node else ""
    return found
