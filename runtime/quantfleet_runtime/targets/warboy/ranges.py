"""Checks tensor ranges, because furiosa-quantizer takes missing, inverted and NaN ones without a word."""

import math
from collections.abc import Iterable, Mapping

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.targets.warboy.config import Range

_NARROWEST = 1e-6
_WIDEST = 1e30
"""Only masks and overflows reach this, and one step of such a range swallows every real value."""


def validated(ranges: Mapping[str, Range], tensors: Iterable[str]) -> dict[str, Range]:
    """A usable range for each of `tensors`, in their order."""
    usable = {}
    for name in tensors:
        if name not in ranges:
            raise _refusal(name, "has no range")
        low, high = (float(end) for end in ranges[name])
        if not (math.isfinite(low) and math.isfinite(high)):
            raise _refusal(name, f"has the range {low} to {high}, which is not finite")
        if low > high:
            raise _refusal(name, f"has the range {low:g} to {high:g}, which is inverted")
        if high - low > _WIDEST:
            raise _refusal(name, f"has the range {low:g} to {high:g}, which 8 bits cannot resolve")
        # Zero must be on the grid, for padding. A dead tensor still needs a scale above zero.
        low, high = min(0.0, low), max(0.0, high)
        usable[name] = (low, max(high, low + _NARROWEST))
    return usable


def _refusal(tensor: str, problem: str) -> Failure:
    return Failure(
        Cause.CALIBRATION_FAILED,
        f'calibration: the tensor "{tensor}" {problem}; check calibration.data, or try another '
        "calibration.method",
    )
