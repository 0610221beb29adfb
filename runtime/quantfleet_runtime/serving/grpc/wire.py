"""A ModelInferRequest before it is parsed: what parsing will take, and what it can be spared.

Protobuf's parser has no limit of its own, and two bytes on the wire can become a whole object.
"""

from collections.abc import Iterator, Mapping
from typing import Any

_RAW = 7
_DENSE: Mapping[int, Any] = {_RAW: None, 5: {5: {6: None, 7: None, 8: None}}}
"""By field number, what does not grow: raw_input_contents, and the floats and bytes in inputs' contents."""
_DENSE_COPIES = 2
"""One in the message, and one in the tensor."""
_GROWTH = 48
_MOST_FIELDS = 64
"""On each level. What follows them is taken to grow."""
_ELEMENT_BYTES = 1 << 10
"""An input's contents get one more for each of these, since every picture of a batch is a field."""
_WITH_LENGTH = 2
_EMPTY_RAW = bytes([_RAW << 3 | _WITH_LENGTH, 0])


def parsed_bytes(message: bytes) -> int:
    dense = _dense_bytes(memoryview(message), _DENSE)
    return dense * _DENSE_COPIES + (len(message) - dense) * _GROWTH


def split_raw(message: bytes) -> tuple[bytes, list[memoryview] | None]:
    """The message with its raw_input_contents emptied, and views of them: parsing would copy each twice.

    A message that is damaged or unusual comes back whole.
    """
    kept: list[bytes | memoryview] = []
    raw, size = [], 0
    for number, value, field in _fields(memoryview(message)):
        size += len(field)
        kept.append(_EMPTY_RAW if number == _RAW else field)
        raw += [value] if number == _RAW else []
    return (b"".join(kept), raw) if size == len(message) else (message, None)


def _dense_bytes(data: memoryview, dense: Mapping[int, Any]) -> int:
    # Only on the last level, or the walk's cost would multiply.
    more = 0 if any(dense.values()) else len(data) // _ELEMENT_BYTES
    return sum(
        len(value) if dense[number] is None else _dense_bytes(value, dense[number])
        for number, value, _ in _fields(data, _MOST_FIELDS + more)
        if number in dense
    )


def _fields(data: memoryview, most: int = _MOST_FIELDS) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, value and all of its bytes, up to the first that has no length."""
    for _ in range(most):
        key, rest = _varint(data)
        length, after = _varint(rest)
        if key & 7 != _WITH_LENGTH or not 0 <= length <= len(after):
            return
        end = len(data) - len(after) + length
        yield key >> 3, after[:length], data[:end]
        data = data[end:]


def _varint(data: memoryview) -> tuple[int, memoryview]:
    """The number, or -1 if there is none, and what follows it."""
    number = 0
    for index, byte in enumerate(data[:10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, data[index + 1 :]
    return -1, data[:0]
