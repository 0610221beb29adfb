"""Options that only the Warboy target has."""

from typing import Literal

from pydantic import Field

from quantfleet_api.schema import Section


class Warboy(Section):
    processing_elements: int = Field(default=2, ge=1, le=2)
    """Whether the model is compiled for one processing element or for both, fused."""
    batch_size: int = Field(default=1, ge=1, le=256)
    """The fixed batch size that the model is compiled for."""
    calibrator: Literal["Furiosa", "QuantFleet"] | None = None
    """Whose calibrator measures the ranges that furiosa-quantizer gets. When unset, Furiosa's for a
    calibration.method that it has, and QuantFleet's for Auto and MovingAverage."""
    uint8_input: bool = Field(default=False, alias="uint8Input")
    """Whether the device takes images as 8-bit pixels rather than floats. An image classifier's
    normalization moves into the model."""
    uint8_pixel_outputs: bool = Field(default=False, alias="uint8PixelOutputs")
    """For models whose outputs are images with values from 0 to 1: whether the device returns them as
    8-bit pixels rather than floats."""
