"""The protocol's gRPC messages, from the open-inference-grpc package, and their tensors.

Importing that package would register the messages in protobuf's default pool, where furiosa-serving
and tritonclient put copies under the same names. So its descriptor is read, and never executed.
"""

import ast
from collections.abc import Sequence
from contextlib import suppress
from importlib import resources
from typing import Any

from google.protobuf import descriptor_pool, message_factory

from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.serving import codec
from quantfleet_runtime.serving.errors import invalid
from quantfleet_runtime.serving.selection import THRESHOLDS, TOP_K, Wanted

_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


def _load_descriptor() -> Any:
    source = (resources.files("open_inference") / "grpc" / "protocol.py").read_text()
    constants = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
    serialized = max((value for value in constants if isinstance(value, bytes)), key=len)
    pool: Any = descriptor_pool.DescriptorPool()
    return pool.AddSerializedFile(serialized)


_FILE = _load_descriptor()
SERVICE: str = _FILE.services_by_name["GRPCInferenceService"].full_name
MESSAGES: dict[str, Any] = {
    name: message_factory.GetMessageClass(descriptor)
    for name, descriptor in _FILE.message_types_by_name.items()
}


def read_inputs(request: Any, max_bytes: int, split_off: Sequence[memoryview] | None = None) -> Tensors:
    raw = split_off or request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise invalid("raw_input_contents must have one entry for each input, or none")
    tensors: Tensors = {}
    for index, item in enumerate(request.inputs):
        name, datatype, shape = item.name, item.datatype, item.shape[: codec.MAX_RANK + 1]
        if name in tensors:
            raise invalid(f"input {name!r} is given twice")
        max_bytes -= codec.checked_size(name, datatype, shape, max_bytes)
        if raw:
            tensors[name] = codec.from_bytes(name, datatype, shape, raw[index])
        elif datatype in _CONTENTS:
            tensors[name] = codec.from_values(
                name, datatype, shape, getattr(item.contents, _CONTENTS[datatype])
            )
        else:
            raise invalid(f"input {name!r}: {datatype} can only be sent in raw_input_contents")
    return tensors


def read_wanted(request: Any) -> Wanted:
    counts = {}
    for output in request.outputs:
        if "shared_memory_region" in output.parameters:
            raise invalid(f"output {output.name!r}: shared memory is not supported")
        if count := _whole_number(output.parameters, "classification"):
            counts[output.name] = count
    parameters = request.parameters
    thresholds = {name: _number(parameters[name], name) for name in THRESHOLDS if name in parameters}
    names = [output.name for output in request.outputs]
    return Wanted(names, _whole_number(parameters, TOP_K), counts, thresholds)


def _number(parameter: Any, name: str) -> float:
    """Text too, because older clients have no double_param."""
    kind = parameter.WhichOneof("parameter_choice")
    with suppress(ValueError):
        if kind not in (None, "bool_param"):
            return float(getattr(parameter, kind))
    raise invalid(f"the parameter {name} must be a double_param")


def _whole_number(parameters: Any, name: str) -> int | None:
    if name not in parameters:
        return None
    if (kind := parameters[name].WhichOneof("parameter_choice")) not in ("int64_param", "uint64_param"):
        raise invalid(f"the parameter {name} must be an int64_param")
    return int(getattr(parameters[name], kind))


def write_response(request: Any, outputs: Tensors, revision: str) -> bytes:
    """In the form that the request took, raw or typed, as a client reads only the one it writes."""
    response = MESSAGES["ModelInferResponse"](
        model_name=request.model_name, model_version=request.model_version or revision, id=request.id
    )
    datatypes = [codec.datatype_of(tensor.dtype) for tensor in outputs.values()]
    raw = len(request.raw_input_contents) > 0 or "FP16" in datatypes
    for (name, tensor), datatype in zip(outputs.items(), datatypes, strict=True):
        output = response.outputs.add(name=name, datatype=datatype, shape=tensor.shape)
        if raw:
            response.raw_output_contents.append(codec.to_bytes(tensor))
        else:
            values = codec.to_elements(tensor) if datatype == "BYTES" else codec.to_values(tensor)
            getattr(output.contents, _CONTENTS[datatype]).extend(values)
    serialized: bytes = response.SerializeToString()
    return serialized
