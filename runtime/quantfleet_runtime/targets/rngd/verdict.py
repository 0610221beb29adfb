"""Whether a language model in FP8 may serve."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_api.schema import Record
from quantfleet_api.spec.gate import Gate
from quantfleet_runtime.gate.comparison import Comparison
from quantfleet_runtime.targets.rngd.scoring import Scores

_RESAMPLES = 2000
_LONGEST_BLOCK, _FEWEST_BLOCKS = 256, 32
_WORST_LOSS = 25.0
"""In nats: stands for a score that is not a number, which JSON cannot hold."""


class Check(Record):
    name: str
    unit: str
    value: float
    low: float
    high: float
    """The ends of the confidence interval."""
    field: str
    limit: float
    is_floor: bool = False
    passed: bool = False

    def within(self, value: float) -> bool:
        return value >= self.limit if self.is_floor else value <= self.limit

    @property
    def certain(self) -> bool:
        return self.within(self.low) and self.within(self.high)

    def shown(self, value: float) -> str:
        return f"{value:.2f}%" if self.unit == "%" else f"{value:.4f}"

    def against_limit(self) -> str:
        interval = f" ({self.shown(self.low)} to {self.shown(self.high)})" if self.within(self.value) else ""
        return f"{self.name} is {self.shown(self.value)}{interval}, and {self.field} is {self.limit:g}"


class LanguageModelGate(Record):
    passed: bool
    reason: str
    original_perplexity: float
    perplexity: float
    max_perplexity: float
    tokens: int
    samples: int
    """How many sequences held the tokens."""
    confidence_percent: float
    perplexity_increase: Check
    kl_divergence: Check
    top1_agreement: Check
    kl_percentiles: dict[str, float]
    """Of single tokens: the tail that the mean hides."""
    finite: bool = True
    """Whether both models computed numbers."""
    baseline: Comparison | None = None

    def against(self, baseline: Comparison) -> "LanguageModelGate":
        """The verdict, once the serving revision is taken into account."""
        refused = {"passed": False, "reason": baseline.reason} if self.passed and not baseline.passed else {}
        return self.model_copy(update={"baseline": baseline, **refused})

    @property
    def checks(self) -> tuple[Check, ...]:
        return self.perplexity_increase, self.kl_divergence, self.top1_agreement

    def doubts(self) -> list[str]:
        baseline = self.baseline
        noted = baseline and baseline.reason != self.reason and (baseline.worse or not baseline.compared)
        return ([baseline.reason] if baseline and noted else []) + [
            f"the gate passed, but not with {self.confidence_percent:g}% confidence: "
            f"{check.against_limit()}; score more tokens to be sure"
            for check in self.checks
            if self.passed and not check.certain
        ]


def judge(gate: Gate, scores: Scores, lengths: Sequence[int], vocabulary: int) -> LanguageModelGate:
    """`lengths` are the sequences' numbers of scored tokens."""
    raw = (scores.original_loss, scores.loss, scores.divergence)
    before, after, divergence = map(finite_losses, raw)
    interval = _Bootstrap(lengths, gate.confidence_percent)

    def check(
        name: str, unit: str, field: str, limit: float, figures: list[float], floor: bool = False
    ) -> Check:
        value, low, high = figures
        found = Check(
            name=name, unit=unit, value=value, low=low, high=high, field=field, limit=limit, is_floor=floor
        )
        passed = found.within(value) and (found.certain or not gate.require_confidence)
        return found.model_copy(update={"passed": passed})

    rise = perplexity_rise(before, after, lengths, gate.confidence_percent)
    diverged = interval(divergence, float)
    agreed = interval(scores.choices[:, 0] == scores.original_choice, lambda mean: 100 * mean)
    most, least = gate.max_perplexity_increase_percent, gate.min_top1_agreement_percent
    increase = check("the rise in perplexity", "%", "gate.maxPerplexityIncreasePercent", most, rise)
    kl = check("KL divergence", "nats", "gate.maxKLDivergence", gate.max_kl_divergence, diverged)
    top1 = check("top-1 agreement", "%", "gate.minTop1AgreementPercent", least, agreed, floor=True)
    original, quantized = perplexity_of(before.mean()), perplexity_of(after.mean())
    ceiling = gate.max_perplexity or math.sqrt(vocabulary)
    problems = [check.against_limit() for check in (increase, kl, top1) if not check.passed]
    finite = all(np.isfinite(column).all() for column in raw)
    if not finite:
        which = "quantized" if np.isfinite(raw[0]).all() else "original"
        problems = [f"the {which} model computes NaN or infinity, so its weights are damaged"]
    elif original > ceiling or (quantized > ceiling and not problems):
        # Two models that are equally lost agree with each other.
        which, value = ("original", original) if original > ceiling else ("quantized", quantized)
        problems = [
            f"the {which} model's perplexity is {value:.6g}, above the {ceiling:.4g} of a sound model: it is "
            "damaged, or the tokenizer or the text is not its own. "
            "If the text is this hard, set gate.maxPerplexity"
        ]
    held = (
        f"perplexity went from {original:.2f} to {quantized:.2f}, with a KL divergence of "
        f"{kl.value:.4f} and top-1 agreement of {top1.value:.2f}%"
    )
    return LanguageModelGate(
        passed=not problems,
        reason="; ".join(problems) or held,
        original_perplexity=original,
        perplexity=quantized,
        max_perplexity=ceiling,
        tokens=len(after),
        samples=len(lengths),
        confidence_percent=gate.confidence_percent,
        perplexity_increase=increase,
        kl_divergence=kl,
        top1_agreement=top1,
        kl_percentiles={f"{p:g}": float(np.percentile(divergence, p)) for p in (50, 90, 99, 99.9, 100)},
        finite=finite,
    )


def finite_losses(losses: NDArray[Any]) -> NDArray[Any]:
    return np.where(np.isfinite(losses), losses, _WORST_LOSS)


def perplexity_rise(
    before: NDArray[Any], after: NDArray[Any], lengths: Sequence[int], percent: float
) -> list[float]:
    """In percent, with the two ends of its interval."""
    return _Bootstrap(lengths, percent)(after - before, lambda mean: 100 * (perplexity_of(mean) - 1))


def perplexity_of(loss: float) -> float:
    return math.exp(min(loss, _WORST_LOSS))


class _Bootstrap:
    """Resamples runs of neighbouring tokens: they err together, and taken singly would promise too much."""

    def __init__(self, lengths: Sequence[int], percent: float) -> None:
        total = sum(lengths)
        size = max(1, min(_LONGEST_BLOCK, total // _FEWEST_BLOCKS))
        ends = np.cumsum(lengths)
        self._starts = np.concatenate(
            [np.arange(end - n, end, size) for end, n in zip(ends, lengths, strict=True)]
        )
        self._sizes = np.diff(self._starts, append=total)
        self._ends = (50 - percent / 2, 50 + percent / 2)

    def __call__(self, values: NDArray[Any], figure: Callable[[float], float]) -> list[float]:
        """The figure of the mean, and of the interval's two ends."""
        sums, random = np.add.reduceat(values.astype(np.float64), self._starts), np.random.default_rng(0)
        picks = (random.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
        means = [sums[pick].sum() / self._sizes[pick].sum() for pick in picks]
        return [figure(float(mean)) for mean in (values.mean(), *np.percentile(means, self._ends))]
