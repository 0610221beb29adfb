"""The proof that a quantized model is still accurate."""

from typing import Annotated

from pydantic import Field

from quantfleet_api.schema import Rule, Section
from quantfleet_api.spec.data import DataSource, Source


class Baseline(Section):
    max_drop_points: float = Field(default=1.0, ge=0, le=100)
    """How many percentage points the new model may score below the serving revision, on the same rows.
    For RNGD: by how many percent its perplexity may be higher."""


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
    maxDropPoints, it holds for labelled rows too. For a detector it is mAP against the float model's
    boxes, and 80 when unset."""
    min_score: float | None = Field(default=None, ge=0, le=100)
    """The least that the quantized model may score, in percent, whatever the float model scores."""
    baseline: Baseline | None = None
    """Refuses a model that is worse than the serving revision. When unset, that only warns."""
    max_class_drop_points: float | None = Field(default=None, ge=0, le=100)
    """How many percentage points a class's recall or precision, a slice's score or the similarity of a tensor
    output's channels may fall. When unset, only a ruined class or output fails."""
    slices: list[Annotated[str, Field(min_length=1, max_length=256)]] | None = Field(
        default=None, min_length=1, max_length=8
    )
    """Columns of the gate's rows, such as a language or a camera. Each of their values is judged by itself,
    against maxClassDropPoints or else the limit for all rows."""
    min_neighbors_percent: float = Field(default=80.0, ge=0, le=100)
    """For embeddings: how many of each row's ten nearest neighbors must stay among them."""
    confidence_percent: float = Field(default=95.0, ge=50, le=99.9)
    """The level of the two-sided confidence interval around the drop."""
    require_confidence: bool = False
    """Whether the whole confidence interval must lie within the limit, and not just the measured score."""
    min_samples: int = Field(default=200, ge=1, le=1_000_000)
    """Fewer distinct rows than this stop the build, because they cannot give a verdict."""
    max_samples: int | None = Field(default=None, ge=1, le=1_000_000)
    """The most rows to score. When unset, 10,000 of `data`, or 1,000 of the calibration source."""
    max_perplexity_increase_percent: float = Field(default=5.0, ge=0, le=1000)
    """For RNGD: how far perplexity may rise above the original's."""
    max_kl_divergence: float = Field(default=0.05, ge=0, le=100, alias="maxKLDivergence")
    """For RNGD: the mean KL divergence from the original's next-token distribution, in nats."""
    min_top1_agreement_percent: float = Field(default=85.0, ge=0, le=100)
    """For RNGD: how often the likeliest next token must be the original's."""
    max_perplexity: float | None = Field(default=None, gt=1)
    """For RNGD: the highest perplexity of a sound model on this text, original or quantized. When unset,
    the square root of the vocabulary's size, which is halfway to guessing."""
    min_tokens: int = Field(default=4096, ge=64, le=10_000_000)
    """For RNGD: fewer scored tokens than this stop the build, because they cannot give a verdict."""
    max_tokens: int | None = Field(default=None, ge=64, le=10_000_000)
    """For RNGD: how many tokens to score, if the data has them. When unset, 16,384 or minTokens."""
    sequence_length: int | None = Field(default=None, ge=16, le=131_072)
    """For RNGD: the most tokens that the model reads at once, to calibrate and to score. When unset,
    1,024 or the model's limit."""
    original: Source | None = None
    """For RNGD, where the model is already in FP8: the float model that it was made from, to compare with."""

    rules = (
        Rule(
            field="maxTokens",
            message="must be at least minTokens, which is 4096 unless set",
            cel="!has(self.maxTokens) || self.maxTokens >= (has(self.minTokens) ? self.minTokens : 4096)",
            holds=lambda g: g.max_tokens is None or g.max_tokens >= g.min_tokens,
        ),
        Rule(
            field="maxSamples",
            message="must be at least minSamples, which is 200 unless set",
            cel="!has(self.maxSamples) || self.maxSamples >= (has(self.minSamples) ? self.minSamples : 200)",
            holds=lambda g: g.max_samples is None or g.max_samples >= g.min_samples,
        ),
    )
