"""One entry of `quantization.overrides`, as ONNX Runtime's quantizers take it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.quantization import Quantization, TensorOverride


def channel_settings(
    override: TensorOverride, options: Quantization, shape: Sequence[int] | None, types: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """One for the whole tensor, or one for each channel. `shape` is None for an activation."""
    _check_channels(override, shape)
    given = {
        "quant_type": override.type and types[override.type],
        "symmetric": override.symmetric,
        "rmin": None if override.min is None else np.array(override.min, np.float32),
        "rmax": None if override.max is None else np.array(override.max, np.float32),
        "axis": override.axis,
    }
    shared = {key: value for key, value in given.items() if value is not None}
    if override.scale is None or override.zero_point is None:
        return [shared]
    kind = override.type or (options.activation_type if shape is None else options.weight_type) or "Int8"
    if kind.lower() not in ("int8", "uint8", "int16", "uint16"):
        raise _refusal(
            override, f"is {kind}, which takes no scale; set its type to an integer of 8 or 16 bits"
        )
    limits = np.iinfo(kind.lower())
    if not all(limits.min <= zero <= limits.max for zero in override.zero_point):
        raise _refusal(override, f"is {kind}, so its zeroPoint must be from {limits.min} to {limits.max}")
    return [
        shared | {"scale": np.array(scale, np.float32), "zero_point": np.array(zero, limits.dtype)}
        for scale, zero in zip(override.scale, override.zero_point, strict=True)
    ]


def _check_channels(override: TensorOverride, shape: Sequence[int] | None) -> None:
    """The quantizer checks only the first tensor that is overridden."""
    if (axis := override.axis) is None:
        return
    if shape is None:
        raise _refusal(
            override, "is an activation, and only weights have a scale for each channel; remove axis"
        )
    if not -len(shape) <= axis < len(shape):
        raise _refusal(override, f"has the shape {list(shape)}, and so no axis {axis}")
    if override.scale and len(override.scale) != shape[axis]:
        raise _refusal(override, f"has {shape[axis]} channels on axis {axis}; give a scale for each")


def _refusal(override: TensorOverride, problem: str) -> Failure:
    return Failure(Cause.UNSUPPORTED_OPTIONS, f'quantization.overrides: "{override.tensor}" {problem}')
