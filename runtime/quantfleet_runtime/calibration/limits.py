"""The values of a tensor that its readers can tell apart. Steps spent beyond them are wasted."""

import math

import onnx

from quantfleet_runtime.calibration.methods import Range
from quantfleet_runtime.calibration.wiring import Wiring, attribute

UNLIMITED = (-math.inf, math.inf)
GATES = ("Sigmoid", "HardSigmoid")
_SIGMOID_END = 6.5
"""Beyond it, a sigmoid in 8 bits is exactly 0 or 1."""


def limits_of(graph: onnx.GraphProto) -> dict[str, Range]:
    """For each tensor that may be clipped, at one end or both, with no effect on what follows."""
    wiring, found = Wiring(graph), {}
    for name, readers in list(wiring.readers.items()):
        if name and name not in wiring.exposed and name not in wiring.constants:
            lows, highs = zip(*(_told_apart(wiring, name, reader) for reader in readers), strict=True)
            if (min(lows), max(highs)) != UNLIMITED:
                found[name] = (min(*lows, 0.0), max(*highs, 0.0))
    return found


def _told_apart(wiring: Wiring, name: str, reader: onnx.NodeProto) -> Range:
    if reader.op_type == "Sigmoid":
        return -_SIGMOID_END, _SIGMOID_END
    if reader.op_type == "HardSigmoid" and (slope := attribute(reader, "alpha", 0.2)) > 0:
        offset = attribute(reader, "beta", 0.5)
        return -offset / slope, (1 - offset) / slope
    if reader.op_type == "Relu":
        return 0.0, math.inf
    if reader.op_type == "Mul":  # Times its own gate, as in SiLU: zero wherever that is shut.
        for gate in wiring.readers[name]:
            if gate.op_type in GATES and gate.output[0] in reader.input:
                return _told_apart(wiring, name, gate)[0], math.inf
    return UNLIMITED
