"""The protocol's inference request and response over HTTP, with the binary tensor extension."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct, field

from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.serving import codec
from quantfleet_runtime.serving.errors import invalid
from quantfleet_runtime.serving.selection import TOP_K, Wanted
from quantfleet_runtime.tasks.object_detection import OVERLAP_THRESHOLD, SCORE_THRESHOLD

_ABSENT = Raw()
_Count = Annotated[int, Meta(ge=0)]


class InputParameters(Struct, gc=False):
    binary_data_size: _Count | None = None
    """This input's bytes, which follow the JSON in the order of the inputs."""
    shared_memory_region: str | None = None


class RequestInput(Struct, gc=False):
    name: str
    shape: Annotated[list[int], Meta(max_length=codec.MAX_RANK)]
    datatype: str
    # Left unparsed until the declared shape has passed the limit.
    data: Raw = _ABSENT
    parameters: InputParameters | None = None


class OutputParameters(Struct, gc=False):
    binary_data: bool | None = None
    classification: int | None = None
    shared_memory_region: str | None = None


class RequestOutput(Struct, gc=False):
    name: str
    parameters: OutputParameters | None = None


class RequestParameters(Struct, gc=False):
    binary_data_output: bool = False
    timeout: Annotated[int, Meta(ge=0, lt=1 << 62)] | None = None
    """Microseconds, as Triton's clients send it; 0 is none."""
    top_k: int | None = field(default=None, name=TOP_K)
    score: float | None = field(default=None, name=SCORE_THRESHOLD)
    overlap: float | None = field(default=None, name=OVERLAP_THRESHOLD)


class InferenceRequest(Struct, gc=False):
    inputs: list[RequestInput] | None = None
    outputs: list[RequestOutput] | None = None
    id: str | None = None
    parameters: RequestParameters | None = None


def parse_request(header: bytes) -> InferenceRequest:
    request: InferenceRequest = codec.decoded(
        header, InferenceRequest, "the body is not an inference request"
    )
    for output in request.outputs or ():
        if output.parameters and output.parameters.shared_memory_region:
            raise invalid(f"output {output.name!r}: shared memory is not supported")
    return request


def read_wanted(request: InferenceRequest) -> Wanted:
    outputs, parameters = request.outputs or (), request.parameters or RequestParameters()
    thresholds = {SCORE_THRESHOLD: parameters.score, OVERLAP_THRESHOLD: parameters.overlap}
    return Wanted(
        [output.name for output in outputs],
        parameters.top_k,
        {o.name: count for o in outputs if o.parameters and (count := o.parameters.classification)},
        {name: value for name, value in thresholds.items() if value is not None},
    )


def read_inputs(declared: list[RequestInput], binary: memoryview, max_bytes: int) -> Tensors:
    tensors: Tensors = {}
    offset = 0
    for item in declared:
        name, datatype, shape = item.name, item.datatype, item.shape
        if name in tensors:
            raise invalid(f"input {name!r} is given twice")
        max_bytes -= codec.checked_size(name, datatype, shape, max_bytes)
        size = item.parameters.binary_data_size if item.parameters else None
        has_data = len(item.data) > 0 and (size is None or bytes(item.data) != b"null")
        if has_data == (size is not None):
            raise invalid(f"input {name!r} needs either data or parameters.binary_data_size")
        if size is None:
            tensors[name] = codec.from_json(name, datatype, shape, bytes(item.data))
            continue
        if offset + size > len(binary):
            raise invalid(f"input {name!r}: the body ends early; check Inference-Header-Content-Length")
        tensors[name] = codec.from_bytes(name, datatype, shape, binary[offset : offset + size])
        offset += size
    if offset != len(binary):
        raise invalid(f"the body ends with {len(binary) - offset} bytes that belong to no input")
    return tensors


def wants_only_binary(request: InferenceRequest) -> bool:
    by_default = request.parameters is not None and request.parameters.binary_data_output
    chosen = [
        output.parameters.binary_data if output.parameters else None for output in request.outputs or ()
    ]
    return all(by_default if binary is None else binary for binary in chosen or [None])


def write_response(request: InferenceRequest, outputs: Tensors, model: str, version: str) -> list[bytes]:
    """The JSON, and then each output that was asked for as binary data."""
    by_default = request.parameters is not None and request.parameters.binary_data_output
    chosen = {o.name: o.parameters.binary_data for o in request.outputs or () if o.parameters}
    described: list[dict[str, Any]] = []
    parts = []
    for name, tensor in outputs.items():
        output: dict[str, Any] = {
            "name": name,
            "datatype": codec.datatype_of(tensor.dtype),
            "shape": tensor.shape,
        }
        binary = chosen.get(name)
        if by_default if binary is None else binary:
            parts.append(codec.to_bytes(tensor))
            output["parameters"] = {"binary_data_size": len(parts[-1])}
        else:
            output["data"] = codec.to_values(tensor)
        described.append(output)
    response = {"model_name": model, "model_version": version, "outputs": described}
    if request.id is not None:
        response["id"] = request.id
    return [msgspec.json.encode(response), *parts]
