"""Options that only the Warboy target has."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field

from quantfleet_api.schema import Rule, Section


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
    pixel_outputs: list[Annotated[str, Field(min_length=1, max_length=1024)]] | None = Field(
        default=None, min_length=1, max_length=64
    )
    """The same for only these outputs, by name."""
    cut_at: list[Annotated[str, Field(min_length=1, max_length=1024)]] | None = Field(
        default=None, max_length=256
    )
    """The tensors at which the graph leaves the NPU. What follows them runs in float on the host's CPU.
    When unset, the cut comes before box decoding, a last join, and what the NPU cannot compute. An empty
    list keeps the whole graph on the NPU."""

    rules = (
        Rule(
            field="pixelOutputs",
            message="names some outputs, and uint8PixelOutputs means all; remove one of them",
            cel="!has(self.pixelOutputs) || !has(self.uint8PixelOutputs) || !self.uint8PixelOutputs",
            holds=lambda w: not (w.pixel_outputs and w.uint8_pixel_outputs),
        ),
    )

    def as_pixels(self, outputs: Iterable[str]) -> list[str]:
        """Those of a model's outputs that the device returns as pixels."""
        return [name for name in outputs if self.uint8_pixel_outputs or name in (self.pixel_outputs or ())]
