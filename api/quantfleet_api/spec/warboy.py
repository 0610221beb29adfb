"""Options that only the Warboy target has."""

from pydantic import Field

from quantfleet_api.schema import Section


class Warboy(Section):
    processing_elements: int = Field(default=2, ge=1, le=2)
    """Whether the model is compiled for one processing element or for both, fused."""
    batch_size: int = Field(default=1, ge=1, le=256)
    """The fixed batch size that the model is compiled for."""
