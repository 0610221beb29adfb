"""furiosa_config.json: how a model was calibrated, quantized and compiled. Serving reads it, so no onnx."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.schema import Record
from quantfleet_runtime.core.tensors import Tensors, TensorSpec

CONFIG = "furiosa_config.json"
COMPILER_INPUT = "furiosa.onnx"
"""What furiosa-quantizer returned: the float graph, with the ranges in its metadata."""
COMPILED = "model.enf"
TAIL = "tail.onnx"
"""What the host computes in float from the device's outputs, if anything."""

Range = tuple[float, float]


class Grid(Record):
    """The 256 values that a tensor can take."""

    scale: float
    zero_point: int

    @classmethod
    def over(cls, bounds: Range) -> "Grid":
        low, high = min(bounds[0], 0.0), max(bounds[1], 0.0)
        scale = float(np.float32((high - low) / 255))
        return cls(scale=scale, zero_point=round(-low / scale))

    def quantize(self, values: NDArray[Any]) -> NDArray[Any]:
        steps: NDArray[Any] = np.rint(values / np.float32(self.scale)) + self.zero_point
        return steps.clip(0, 255).astype(np.uint8)

    def dequantize(self, steps: NDArray[Any]) -> NDArray[Any]:
        return (steps.astype(np.float32) - self.zero_point) * np.float32(self.scale)


class CalibrationSettings(Record):
    calibrator: Literal["Furiosa", "QuantFleet"]
    method: str
    symmetric: bool
    percentile: float | None = None
    samples: int


class QuantizationSettings(Record):
    uint8_input: bool = Field(alias="uint8Input")
    uint8_pixel_outputs: bool = Field(alias="uint8PixelOutputs")
    ranges: dict[str, Range]


class CompilerSettings(Record):
    target_npu: Literal["warboy", "warboy-2pe"]
    batch_size: int


class Head(Record):
    """The tensors of the compiled model, in its order, where that is only the first part of the graph."""

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]


class FuriosaConfig(Record):
    calibration: CalibrationSettings
    quantization: QuantizationSettings
    compiler: CompilerSettings
    inputs: Sequence[TensorSpec]
    """As callers and the simulation see them. Without a tail, in the compiled model's order."""
    outputs: Sequence[TensorSpec]
    head: Head | None = None
    """Set if the artifact has a tail."""
    device_grids: dict[str, Grid] = Field(default_factory=dict)
    """The inputs and outputs that are floats to a caller and uint8 to the device."""

    def to_device(self, inputs: Tensors) -> Tensors:
        grids = self.device_grids
        return {name: grids[name].quantize(t) if name in grids else t for name, t in inputs.items()}

    def from_device(self, outputs: Tensors) -> Tensors:
        grids = self.device_grids
        return {name: grids[name].dequantize(t) if name in grids else t for name, t in outputs.items()}


def read_config(artifact: Path) -> FuriosaConfig:
    try:
        return FuriosaConfig.model_validate_json((artifact / CONFIG).read_bytes())
    except (OSError, ValueError) as error:
        raise Failure(
            Cause.ARTIFACT_REFUSED, f"the artifact has no readable {CONFIG}; build it again for Warboy"
        ) from error
