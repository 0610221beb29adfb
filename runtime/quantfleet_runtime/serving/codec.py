"""Tensors as the protocol writes them: JSON arrays, typed lists, or little-endian bytes.

Nothing is allocated from a declared shape until that shape has passed the limit, and values are
never coerced: 1.5 is no INT32 and 300 no UINT8.
"""

import math
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.serving.errors import invalid, too_large
from quantfleet_runtime.serving.json_limits import check_json

MAX_RANK = 16
MAX_STRINGS = 65_536
"""BYTES elements are Python objects, which take far more memory than their bytes on the wire."""
VALUE_BYTES = 64
"""A number of an answer, as a Python object and then as text."""

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("bool"),
    **{
        f"{kind.upper()}{bits}": np.dtype(f"{kind}{bits}")
        for kind in ("uint", "int")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": np.dtype("object"),
}
_DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}

_LISTS = {"b": list[bool], "i": list[int], "u": list[int], "f": list[float]}
_decoder = cache(msgspec.json.Decoder)
ALL_BUT_PUNCTUATION = bytes(set(range(256)) - set(b"[],"))
_CHUNK_BYTES = 1 << 18
_CHUNK_VALUES = 1 << 18
_LENGTH = struct.Struct("<I")


def decoded(text: bytes | msgspec.Raw, kind: Any, fault: str, *, in_detail: bool = True) -> Any:
    try:
        return _decoder(kind).decode(text)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise invalid(f"{fault}: {error}" if in_detail else fault) from None


def datatype_of(dtype: np.dtype[Any]) -> str:
    return "BYTES" if dtype.kind in "US" else _DATATYPES[dtype]


def bytes_of(tensors: Mapping[str, NDArray[Any]]) -> int:
    size = 0
    for tensor in tensors.values():
        size += tensor.nbytes
        if tensor.dtype.kind == "O":  # One query may stand in every row.
            size += sum(map(sys.getsizeof, {id(value): value for value in tensor.flat}.values()))
    return size


def parsing_bytes(length: int, max_bytes: int) -> int:
    """The most that reading this much JSON takes: copies of its text, and tensors in parts and joined."""
    return 3 * length + 2 * min(4 * length, max_bytes)


def writing_bytes(tensors: Mapping[str, NDArray[Any]], *, binary: bool) -> int:
    return 2 * bytes_of(tensors) + (0 if binary else VALUE_BYTES * sum(t.size for t in tensors.values()))


def checked_size(name: str, datatype: str, shape: Sequence[int], max_bytes: int) -> int:
    """The bytes that a tensor of this declaration takes in memory."""
    dtype = DTYPES.get(datatype)
    if dtype is None:
        raise invalid(f"input {name!r}: {datatype!r} is not a datatype; use one of {', '.join(DTYPES)}")
    if len(shape) > MAX_RANK or (shape and not 0 <= min(shape) <= max(shape) < 1 << 31):
        raise invalid(f"input {name!r}: a shape is at most {MAX_RANK} sizes, each from 0 to 2^31 - 1")
    count = math.prod(shape) or math.prod(size for size in shape if size)
    if datatype == "BYTES" and count > MAX_STRINGS:
        raise too_large(f"input {name!r} has over {MAX_STRINGS} elements; send fewer at a time")
    if count * dtype.itemsize > max_bytes:
        raise too_large(
            f"input {name!r} with shape {list(shape)} takes the request's tensors over "
            "serving.server.maxRequestBytes; send fewer rows at a time"
        )
    return count * dtype.itemsize


def from_json(name: str, datatype: str, shape: Sequence[int], text: bytes) -> NDArray[Any]:
    """`text` is valid JSON: a flat array, or one nested exactly as `shape`."""
    dtype, count = DTYPES[datatype], math.prod(shape)
    try:
        if datatype == "BYTES":
            return from_values(name, datatype, shape, _strings(name, shape, text))
        if text.find(b"[", 1) > 0:
            if not _is_nested_as(text, shape):
                raise _misshapen(name, shape)
            text = b"[" + text.translate(None, b"[]") + b"]"
            if not count and not text.translate(None, b"[], \t\r\n"):
                text = b"[]"
        decoder = _decoder(_LISTS[dtype.kind])
        if len(text) <= _CHUNK_BYTES or text[:1] != b"[":
            return from_values(name, datatype, shape, decoder.decode(text))
        _require_count(name, shape, text.count(b",") + 1)
        # In pieces, because a Python number takes 32 bytes and parsing holds the interpreter's lock.
        parts = [_typed(name, datatype, decoder.decode(chunk)) for chunk in _chunks(text)]
        _require_count(name, shape, sum(map(len, parts)))
        return np.concatenate(parts).reshape(shape)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise invalid(f"input {name!r}: data is not an array of {datatype} values: {error}") from None


def _strings(name: str, shape: Sequence[int], text: bytes) -> list[str]:
    if len(shape) < 2 or text[1:].lstrip()[:1] != b"[":
        return msgspec.json.decode(text, type=list[str])
    check_json(text, count_arrays=True)
    nested: Any = str
    for _ in shape:
        nested = list[nested]
    level = [msgspec.json.decode(text, type=nested)]
    for size in shape:
        if any(len(items) != size for items in level):
            raise _misshapen(name, shape)
        level = [item for items in level for item in items]
    return level


def _is_nested_as(text: bytes, shape: Sequence[int]) -> bool:
    found = text.translate(None, ALL_BUT_PUNCTUATION)
    expected = b""
    # Nothing lies inside an empty axis.
    for size in reversed(shape[: shape.index(0) + 1] if 0 in shape else shape):
        if size * (len(expected) + 1) > len(found):
            return False
        expected = b"[" + ((expected + b",") * size)[:-1] + b"]"
    return found == expected


def _misshapen(name: str, shape: Sequence[int]) -> Exception:
    return invalid(f"input {name!r}: data must be flat, or nested exactly as shape {list(shape)}")


def _chunks(text: bytes) -> Iterator[bytes]:
    start = 1
    while (end := text.find(b",", start + _CHUNK_BYTES)) > 0:
        yield b"[" + text[start:end] + b"]"
        start = end + 1
    yield b"[" + text[start:]


def from_values(name: str, datatype: str, shape: Sequence[int], values: Sequence[Any]) -> NDArray[Any]:
    """`values` is flat, and already of the right Python type."""
    _require_count(name, shape, len(values))
    return _typed(name, datatype, values).reshape(shape)


def _require_count(name: str, shape: Sequence[int], count: int) -> None:
    if count != math.prod(shape):
        raise invalid(f"input {name!r}: shape {list(shape)} needs {math.prod(shape)} values, not {count}")


def _typed(name: str, datatype: str, values: Sequence[Any]) -> NDArray[Any]:
    dtype = DTYPES[datatype]
    if dtype.kind == "O":
        return np.fromiter(values, dtype, len(values))
    if len(values) > _CHUNK_VALUES:  # Each becomes a Python object on the way.
        starts = range(0, len(values), _CHUNK_VALUES)
        return np.concatenate([_typed(name, datatype, values[at : at + _CHUNK_VALUES]) for at in starts])
    try:
        # struct checks every value's range, where NumPy would wrap around or round to infinity.
        code = {"l": "q", "L": "Q"}.get(dtype.char, dtype.char)
        return np.frombuffer(struct.pack(f"<{len(values)}{code}", *values), dtype)
    except (struct.error, OverflowError):
        raise invalid(f"input {name!r} holds a value outside the range of {datatype}") from None


def from_bytes(name: str, datatype: str, shape: Sequence[int], data: bytes | memoryview) -> NDArray[Any]:
    dtype, count = DTYPES[datatype], math.prod(shape)
    if datatype == "BYTES":
        return from_values(name, datatype, shape, _elements(name, count, data))
    if len(data) != count * dtype.itemsize:
        raise invalid(
            f"input {name!r}: {datatype} of shape {list(shape)} takes {count * dtype.itemsize} bytes, "
            f"not {len(data)}"
        )
    if datatype == "BOOL":
        return np.frombuffer(data, np.uint8).astype(bool).reshape(shape)
    tensor = np.frombuffer(data, dtype).reshape(shape)
    # Binary data starts wherever the JSON before it ends, and kernels assume aligned values.
    return tensor if tensor.flags.aligned else tensor.copy()


def _elements(name: str, count: int, data: bytes | memoryview) -> list[bytes]:
    elements: list[bytes] = []
    offset = 0
    while len(elements) < count and offset + 4 <= len(data):
        start = offset + 4
        offset = start + _LENGTH.unpack_from(data, offset)[0]
        elements.append(bytes(data[start:offset]))
    if len(elements) != count or offset != len(data):
        raise invalid(f"input {name!r}: binary BYTES must be {count} elements, each after its 4-byte length")
    return elements


def to_values(tensor: NDArray[Any]) -> list[Any]:
    """Flat, with BYTES as text."""
    values: list[Any] = tensor.ravel().tolist()
    if tensor.dtype.kind in "OS":
        return [value.decode(errors="replace") if isinstance(value, bytes) else value for value in values]
    return values


def to_elements(tensor: NDArray[Any]) -> list[bytes]:
    return [value if isinstance(value, bytes) else value.encode() for value in tensor.ravel().tolist()]


def to_bytes(tensor: NDArray[Any]) -> bytes:
    if tensor.dtype.kind in "OUS":
        return b"".join(_LENGTH.pack(len(element)) + element for element in to_elements(tensor))
    return tensor.tobytes()
