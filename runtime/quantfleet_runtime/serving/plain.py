"""The easy way in: `{"text": "..."}`, plain text, or an image file as the body, answered in plain JSON."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs

import msgspec
import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.serving import codec
from quantfleet_runtime.serving.errors import RequestError, Status, invalid
from quantfleet_runtime.serving.selection import EVERYTHING, LISTS, THRESHOLDS, TOP_K, Wanted
from quantfleet_runtime.serving.signature import Signature

_JSON_OUTPUTS = ("entities", "detections")
"""Task outputs whose text is itself JSON, because the protocol has no tensor for a list of objects."""


@dataclass(frozen=True)
class PlainRequest:
    inputs: Tensors
    single: bool = False
    """Whether one value was sent rather than a list, and so one answer is expected."""
    wanted: Wanted = EVERYTHING


def with_query(wanted: Wanted, query: bytes) -> Wanted:
    """Adds the options in a URL, which is where a body that is a file has them. The body's come first."""
    if not query:
        return wanted
    fields = parse_qs(query.decode(errors="replace"), keep_blank_values=True)
    given = _wanted({name: values[-1].encode() for name, values in fields.items()})
    top_k = given.top_k if wanted.top_k is None else wanted.top_k
    return Wanted(top_k=top_k, thresholds={**given.thresholds, **wanted.thresholds})


def _wanted(fields: Mapping[str, bytes]) -> Wanted:
    def read(name: str, kind: Any, what: str) -> Any:
        return codec.decoded(fields.get(name, b"null"), kind, f"{name} must be {what}", in_detail=False)

    shares = {name: read(name, float | None, "a number from 0 to 1, such as 0.5") for name in THRESHOLDS}
    thresholds = {name: share for name, share in shares.items() if share is not None}
    return Wanted(top_k=read(TOP_K, int | None, "a whole number"), thresholds=thresholds)


def read_file(body: bytes, content_type: bytes, signature: Signature) -> PlainRequest:
    if signature.required == ["image"] or (
        signature.required == ["text"] and content_type.startswith(b"text/plain")
    ):
        return PlainRequest({signature.required[0]: np.array([body], object)}, single=True)
    example = ", ".join(f'"{name}": ...' for name in signature.required or signature.tensor_inputs)
    raise RequestError(Status.UNSUPPORTED_MEDIA, f"the body must be JSON such as {{{example}}}")


def read_json(body: bytes, signature: Signature, max_bytes: int) -> PlainRequest:
    document = codec.decoded(body, dict[str, msgspec.Raw], "the body is not valid JSON")
    fields = {name: bytes(raw) for name, raw in document.items()}
    options = (fields.keys() & {TOP_K, *THRESHOLDS}) - signature.tensor_inputs.keys()
    wanted = _wanted({name: fields.pop(name) for name in options}) if options else EVERYTHING
    if fields.keys() == signature.tensor_inputs.keys() and not any(
        name in signature.task_inputs and b'"' in text for name, text in fields.items()
    ):
        return PlainRequest(_tensors(fields, signature, max_bytes), wanted=wanted)
    if not fields or not fields.keys() <= signature.task_inputs.keys():
        raise signature.wrong_inputs(fields)
    values = {
        name: codec.decoded(text, str | list[str], f"{name} must be a string or a list of strings")
        for name, text in fields.items()
    }
    # One question may go with several contexts, or one text with several pairs.
    counts = [len(value) for value in values.values() if isinstance(value, list)]
    count = max(counts, default=1)
    inputs = {n: np.array([v] * count if isinstance(v, str) else v, object) for n, v in values.items()}
    return PlainRequest(inputs, single=not counts, wanted=wanted)


def _tensors(fields: dict[str, bytes], signature: Signature, max_bytes: int) -> Tensors:
    tensors = {}
    for name, text in fields.items():
        datatype = codec.datatype_of(np.dtype(signature.tensor_inputs[name].dtype))
        if datatype == "BYTES":
            raise invalid(f"input {name!r} holds strings, so send it in the protocol's form, under inputs")
        shape = shape_of(text)
        max_bytes -= codec.checked_size(name, datatype, shape, max_bytes)
        tensors[name] = codec.from_json(name, datatype, shape, text if shape else b"[" + text + b"]")
    return tensors


def shape_of(text: bytes) -> list[int]:
    """Going by the first element on every level. The codec refuses ragged data."""
    marks = text.translate(None, codec.ALL_BUT_PUNCTUATION)
    rank = len(marks) - len(marks.lstrip(b"["))
    shape: list[int] = []
    inner = 0
    for depth in range(1, rank + 1):
        # The first array of this depth: N elements of `inner` marks, N - 1 commas and two brackets.
        length = marks.find(b"]" * depth) + depth - (rank - depth)
        shape.insert(0, max(0, (length - 1) // (inner + 1)))
        inner = max(0, length)
    return shape


def write_answer(request: PlainRequest, outputs: Tensors, signature: Signature) -> bytes:
    if not signature.is_for_task(request.inputs):
        return msgspec.json.encode({name: tensor.tolist() for name, tensor in outputs.items()})
    columns = [_column(name, tensor) for name, tensor in outputs.items()]
    answers = [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]
    for answer in answers if "labels" in outputs else ():
        while answer["labels"][-1:] == [""] and not answer["scores"][-1]:
            for name in LISTS:
                answer[name].pop()
    return msgspec.json.encode(answers[0] if request.single else answers)


def _column(name: str, tensor: NDArray[Any]) -> list[Any]:
    values: list[Any] = tensor.tolist()
    return [msgspec.Raw(value) for value in values] if name in _JSON_OUTPUTS else values
