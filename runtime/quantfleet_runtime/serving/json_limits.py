"""Limits on the form of a JSON body, checked on its bytes before a parser recurses or allocates."""

import numpy as np

from quantfleet_runtime.serving.errors import invalid, too_large

MAX_DEPTH = 32
MAX_STRINGS_AND_OBJECTS = 1 << 18
"""Each becomes a Python object many times its size on the wire."""

_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")] = 1
_STEPS[list(b"]}")] = -1
_CHUNK = 1 << 16


def check_json(text: bytes, *, count_arrays: bool = False) -> None:
    """Arrays count as objects only where they are parsed one by one, which those of numbers never are."""
    if len(text) < MAX_STRINGS_AND_OBJECTS and text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _ALL_BUT_STRUCTURE), np.uint8)
    depth = quotes = objects = 0
    for start in range(0, len(marks), _CHUNK):
        chunk = marks[start : start + _CHUNK]
        quotes_so_far = quotes + np.cumsum(chunk == ord('"'))
        outside = quotes_so_far % 2 == 0
        depths = depth + np.cumsum(_STEPS[chunk] * outside)
        if depths.max() > MAX_DEPTH:
            raise invalid(f"the JSON is nested more than {MAX_DEPTH} levels deep")
        depth, quotes = int(depths[-1]), int(quotes_so_far[-1])
        opens = _STEPS[chunk] > 0 if count_arrays else chunk == ord("{")
        objects += int(np.count_nonzero(outside & opens))
        if objects + quotes // 2 > MAX_STRINGS_AND_OBJECTS:
            raise too_large(f"the JSON has over {MAX_STRINGS_AND_OBJECTS} strings and objects; send fewer")
