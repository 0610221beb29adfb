"""How ranges are measured and how the model is quantized. `Auto` is searched; the rest is obeyed."""

from typing import Literal

from pydantic import Field

from quantfleet_api.schema import Rule, Section
from quantfleet_api.spec.data import DataSource

Method = Literal["Auto", "MinMax", "Entropy", "Percentile", "MSE", "SQNR"]


class Calibration(Section):
    data: DataSource
    """Inputs like those that the model will see. Labels are not needed."""
    samples: int = Field(default=128, ge=1, le=100_000)
    """How many rows to calibrate on."""
    seed: int = Field(default=0, ge=0, le=2**31 - 1)
    """Decides which rows are sampled, for calibration and for the gate."""
    method: Method = "Auto"
    """How a tensor's range is chosen from its values."""
    symmetric: bool | None = None
    """Whether ranges are symmetric around zero."""
    percentile: float = Field(default=99.99, gt=50, le=100)
    """The share of values, in percent, that the Percentile method keeps in range."""

    rules = (
        Rule(
            field="percentile",
            message="applies only with method: Percentile",
            cel="!has(self.percentile) || (has(self.method) && self.method == 'Percentile')",
            holds=lambda c: not c.has("percentile") or c.method == "Percentile",
        ),
    )


class Quantization(Section):
    approach: Literal["Auto", "Static", "Dynamic", "None"] = "Auto"
    """Static uses calibrated ranges, Dynamic measures them on each request, None serves the float model."""
