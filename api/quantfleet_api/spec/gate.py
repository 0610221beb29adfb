"""The proof that a quantized model is still accurate."""

from pydantic import Field

from quantfleet_api.schema import Rule, Section
from quantfleet_api.spec.data import DataSource


class Gate(Section):
    data: DataSource | None = None
    """Rows to score on. When unset, rows of the calibration source that nothing else used."""
    metric: str | None = Field(default=None, min_length=1, max_length=64)
    """The metric to score with, or `agreement` to compare with the float model whatever the labels say.
    The task's own when unset."""
    max_drop_points: float = Field(default=1.0, ge=0, le=100)
    """With labels: how many percentage points the metric may fall."""
    min_agreement_percent: float = Field(default=95.0, ge=0, le=100)
    """Without labels: how closely the answers must agree with the float model's. Set without
    maxDropPoints, it holds for labelled rows too."""
    confidence_percent: float = Field(default=95.0, ge=50, le=99.9)
    """The level of the two-sided confidence interval around the drop."""
    require_confidence: bool = False
    """Whether the whole confidence interval must lie within the limit, and not just the measured score."""
    min_samples: int = Field(default=200, ge=1, le=1_000_000)
    """Fewer rows than this stop the build, because they cannot give a verdict."""
    max_samples: int | None = Field(default=None, ge=1, le=1_000_000)
    """The most rows to score. When unset, 10,000 of `data`, or 1,000 of the calibration source."""

    rules = (
        Rule(
            field="maxSamples",
            message="must be at least minSamples, which is 200 unless set",
            cel="!has(self.maxSamples) || self.maxSamples >= (has(self.minSamples) ? self.minSamples : 200)",
            holds=lambda g: g.max_samples is None or g.max_samples >= g.min_samples,
        ),
    )
