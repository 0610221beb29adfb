"""What a ModelInferRequest will take once it is parsed, told from its bytes.

Protobuf's parser has no limit of its own, and two bytes on the wire can become a whole object.
"""

from collections.abc import Mapping
from typing import Any

_DENSE: Mapping[int, Any] = {7: None, 5: {5: {6: None, 7: None, 8: None}}}
"""By field number, what does not grow: raw_input_contents, and the floats and bytes in inputs' contents."""
_DENSE_COPIES = 2
"""One in the message, and one in the tensor."""
_GROWTH = 48
_MOST_FIELDS = 64
"""On each level. What follows them is taken to grow."""
_VARINT, _WITH_LENGTH = 0, 2


def parsed_bytes(message: bytes) -> int:
    dense = _dense_bytes(memoryview(message), _DENSE)
    return dense * _DENSE_COPIES + (len(message) - dense) * _GROWTH


def _dense_bytes(data: memoryview, fields: Mapping[int, Any]) -> int:
    dense = 0
    for _ in range(_MOST_FIELDS):
        key, data = _varint(data)
        if not data or key & 7 not in (_VARINT, _WITH_LENGTH):
            break
        length, data = _varint(data)
        if key & 7 == _WITH_LENGTH:
            value, data = data[:length], data[length:]
            if key >> 3 in fields:
                inner = fields[key >> 3]
                dense += len(value) if inner is None else _dense_bytes(value, inner)
    return dense


def _varint(data: memoryview) -> tuple[int, memoryview]:
    """The number, and what follows it."""
    number = 0
    for index, byte in enumerate(data[:10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, data[index + 1 :]
    return 0, data[:0]
