"""The proof that a quantized model is still accurate."""

from pydantic import Field

from quantfleet_api.schema import Section
from quantfleet_api.spec.data import DataSource


class Gate(Section):
    data: DataSource | None = None
    """Rows to score on. When unset, rows of the calibration source that nothing else used."""
    metric: str | None = Field(default=None, max_length=64)
    """The metric to score with. The task's own when unset."""
    max_drop_points: float = Field(default=1.0, ge=0, le=100)
    """With labels: how many percentage points the metric may fall."""
    min_agreement_percent: float = Field(default=95.0, ge=0, le=100)
    """Without labels: how closely the answers must agree with the float model's."""
    min_samples: int = Field(default=200, ge=1, le=1_000_000)
    """Fewer rows than this stop the build, because they cannot give a verdict."""
    max_samples: int | None = Field(default=None, ge=1, le=1_000_000)
    """The most rows to score. When unset, 10,000 of `data`, or 1,000 of the calibration source."""
