"""From two models' answers to a verdict. Pure: nothing here runs a model."""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import Field

from quantfleet_api.schema import Record
from quantfleet_api.spec.gate import Gate
from quantfleet_runtime.gate.criterion import Criterion
from quantfleet_runtime.gate.interval import Interval, paired_interval
from quantfleet_runtime.gate.scoring import Scored
from quantfleet_runtime.samples import Label
from quantfleet_runtime.tasks.base import Rows, Task

_ROUNDING = 1e-9
"""A drop of exactly the limit passes, however its subtraction rounds."""


class Scores(Record):
    float_score: float = Field(alias="float")
    quantized: float


class Verdict(Scores):
    passed: bool
    reason: str
    metric: str
    samples: int
    drop_points: float
    max_drop_points: float
    interval: Interval
    conclusive: bool
    """Whether the whole interval lies on one side of the limit."""
    agreement: float
    other_metrics: dict[str, Scores] = Field(default_factory=dict)


def judge(
    gate: Gate,
    criterion: Criterion,
    task: Task,
    reference: Scored,
    candidate: Scored,
    labels: Sequence[Label],
    *,
    same_model: bool = False,
) -> Verdict:
    """`same_model` says that the float model itself is served, so no row could ever differ."""
    pairs = zip(reference.answers, candidate.answers, strict=True)
    agreed = np.array([task.agreement(a, b) for a, b in pairs], np.float64)
    if metric := criterion.metric:
        before, after = (metric.rows(scored.answers, labels) for scored in (reference, candidate))
        score = metric.score
    else:
        before, after, score = np.ones_like(agreed), agreed, _percent

    finite = candidate.finite and all(map(math.isfinite, (score(before), score(after), _percent(agreed))))
    float_score, quantized = _number(score(before)), _number(score(after))
    drop, limit = float_score - quantized, criterion.max_drop_points
    level = gate.confidence_percent
    if same_model or not finite:
        interval = Interval(low=drop, high=drop, confidence_percent=level, method="none")
    else:
        interval = paired_interval(before, after, score, level)

    scores = f"{criterion.name} is {quantized:.2f}"
    if metric:
        scores += f" against the float model's {float_score:.2f} on {len(agreed)} rows"
        allowed = f"gate.maxDropPoints allows a drop of {limit:g}"
    else:
        scores += f" with the float model on {len(agreed)} rows"
        allowed = f"gate.minAgreementPercent asks for {gate.min_agreement_percent:g}"

    if not finite:
        objection: str | None = "the quantized model's outputs or scores hold NaN or infinity"
    elif drop > limit + _ROUNDING:
        objection = f"{scores}, and {allowed}"
    elif gate.require_confidence and interval.high > limit + _ROUNDING:
        objection = (
            f"{scores}, but at {level:g}% confidence the drop may be {interval.high:.2f} points, and "
            f"{allowed}; gate.requireConfidence needs more rows or a closer model"
        )
    else:
        objection = None if same_model else _disagreement(gate, criterion, agreed)

    others = {name: m for name, m in task.metrics.items() if labels and name != criterion.name}
    return Verdict(
        passed=objection is None,
        reason=objection or f"{scores}, and {allowed}",
        metric=criterion.name,
        float_score=float_score,
        quantized=quantized,
        samples=len(agreed),
        drop_points=drop,
        max_drop_points=limit,
        interval=interval,
        conclusive=not interval.low <= limit + _ROUNDING < interval.high,
        agreement=_number(_percent(agreed)),
        other_metrics={
            name: Scores(
                float_score=_number(other.score(other.rows(reference.answers, labels))),
                quantized=_number(other.score(other.rows(candidate.answers, labels))),
            )
            for name, other in others.items()
        },
    )


def doubts(gate: Gate, criterion: Criterion, verdict: Verdict) -> list[str]:
    """What a reader should know before relying on the verdict."""
    found = []
    interval = verdict.interval
    if not verdict.conclusive:
        found.append(
            f"{verdict.samples} rows are too few to tell: the drop is {verdict.drop_points:.2f} points, its "
            f"{interval.confidence_percent:g}% interval is {interval.low:.2f} to {interval.high:.2f}, and "
            f"the limit is {verdict.max_drop_points:g}; give the gate more rows"
        )
    if gate.has("max_drop_points") and gate.has("min_agreement_percent"):
        if criterion.metric is None:
            found.append("gate.maxDropPoints did not apply, because the gate's rows have no labels")
        elif verdict.agreement < gate.min_agreement_percent - _ROUNDING:
            found.append(
                f"agreement is {verdict.agreement:.2f}, below gate.minAgreementPercent, which does not apply "
                "to labelled rows while gate.maxDropPoints is set"
            )
    return found


def _disagreement(gate: Gate, criterion: Criterion, agreed: Rows) -> str | None:
    if criterion.min_agreement_percent is None:
        return None
    agreement, bound = _percent(agreed), ""
    if gate.require_confidence:
        agreement = (
            100 - paired_interval(np.ones_like(agreed), agreed, _percent, gate.confidence_percent).high
        )
        bound = f" at worst, with {gate.confidence_percent:g}% confidence"
    if agreement >= criterion.min_agreement_percent - _ROUNDING:
        return None
    return (
        f"agreement with the float model is {agreement:.2f}{bound}, and gate.minAgreementPercent asks for "
        f"{criterion.min_agreement_percent:g}"
    )


def _percent(rows: Rows) -> float:
    return 100 * float(rows.mean())


def _number(score: float) -> float:
    """JSON has no NaN."""
    return float(score) if math.isfinite(score) else 0.0
