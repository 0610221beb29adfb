"""How many processes a server has."""

import os
import sys
from typing import Literal

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.server import PROCESSES_VARIABLE

Wanted = int | Literal["auto"]

_MOST = 64
_FRONT_BYTES = 80 << 20
"""About what an idle front adds."""
_LEAST_FREE_BYTES = 64 << 20
_LEAST_FREE_REQUESTS = 10
"""A request must fit in one process's share of the budget, with the copies that parsing it makes."""


def wanted_processes() -> Wanted:
    text = os.environ.get(PROCESSES_VARIABLE) or "1"
    if text != "auto" and not (text.isdecimal() and 1 <= int(text) <= _MOST):
        raise Failure(
            Cause.INVALID_SPEC, f"{PROCESSES_VARIABLE} is {text!r}; set it to auto, or from 1 to {_MOST}"
        )
    wanted: Wanted = "auto" if text == "auto" else int(text)
    if wanted != 1 and sys.platform != "linux":
        raise Failure(
            Cause.INVALID_SPEC, f"only Linux spreads a port over processes; unset {PROCESSES_VARIABLE}"
        )
    return wanted


def count_processes(wanted: Wanted, cpus: int, limit: int | None, used: int, max_request_bytes: int) -> int:
    """`used` is what the owner takes of the memory `limit`, with the model loaded."""
    each = max(_LEAST_FREE_REQUESTS * max_request_bytes, _LEAST_FREE_BYTES) + _FRONT_BYTES
    most = _MOST if limit is None else max(1, (limit - used + _FRONT_BYTES) // each)
    if wanted == "auto":
        return min(cpus, most, _MOST)
    if wanted > most:
        raise Failure(
            Cause.INVALID_SPEC,
            f"{PROCESSES_VARIABLE} is {wanted}, but the memory limit has room for {most}; set it to auto, or "
            f"raise serving.resources.limits.memory to {((used + wanted * each) >> 20) + 1}Mi",
        )
    return wanted
