"""From two models' answers to a verdict. Pure: nothing here runs a model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import Field

from quantfleet_api.spec.gate import Gate
from quantfleet_runtime.core.samples import Label
from quantfleet_runtime.gate.classes import with_scores
from quantfleet_runtime.gate.comparison import Comparison
from quantfleet_runtime.gate.criterion import Criterion
from quantfleet_runtime.gate.interval import Interval
from quantfleet_runtime.gate.paired import Answered, Paired
from quantfleet_runtime.gate.part import ROUNDING, Scores, listed
from quantfleet_runtime.gate.parts import Parts, judge_parts
from quantfleet_runtime.gate.scoring import Scored
from quantfleet_runtime.gate.significance import LEVEL, binomial_test
from quantfleet_runtime.tasks.base import Task

Check = Literal["finite", "drop", "confidence", "agreement", "parts", "minScore", "baseline"]


class Verdict(Parts, Scores):
    passed: bool
    reason: str
    failed_checks: list[Check] = Field(default_factory=list)
    metric: str
    samples: int
    drop_points: float
    max_drop_points: float
    interval: Interval
    conclusive: bool
    """Whether the whole interval lies on one side of the limit, and in a pass every class held."""
    agreement: float
    agreement_at_worst: float = 0.0
    """The worse end of its interval, under `requireConfidence`. Otherwise the same."""
    other_metrics: dict[str, Scores] = Field(default_factory=dict)
    baseline: Comparison | None = None


def judge(
    gate: Gate,
    criterion: Criterion,
    task: Task,
    reference: Scored,
    candidate: Scored,
    labels: Sequence[Label],
    *,
    same_model: bool = False,
    slices: Sequence[Mapping[str, str]] = (),
    baseline: Comparison | None = None,
) -> Verdict:
    """`same_model` says that the float model itself is served, so no row could ever differ."""
    rows = Answered(task, reference.answers, candidate.answers, labels, slices)
    agreed, paired = rows.agreement(), rows.scored_by(criterion)
    finite = candidate.finite and paired.is_finite() and agreed.is_finite()
    parts = judge_parts(gate, criterion, rows) if finite else Parts()
    if not paired.labelled:
        agreed = paired = _capped(agreed, parts)
    if paired.by_class:
        parts = parts.model_copy(update={"classes": with_scores(parts.classes, paired)})
    scores, level = paired.scores(), gate.confidence_percent
    if same_model or not finite:
        interval = Interval(low=scores.drop, high=scores.drop, confidence_percent=level, method="none")
    else:
        interval = paired.interval(level)

    agreement = at_worst = agreed.scores().quantized
    if gate.require_confidence and finite and not same_model:
        at_worst = 100 - (agreed.interval(level) if paired.labelled else interval).high

    figures, allowed = _figures(criterion, scores, len(paired))
    limit = criterion.max_drop_points + ROUNDING
    objections: dict[Check, str | None] = {"parts": "; ".join(parts.reasons("failed"))}
    if not finite:
        objections["finite"] = "the quantized model's outputs or scores hold NaN or infinity"
    elif scores.drop > limit:
        objections["drop"] = f"{figures}, and {allowed}"
    elif gate.require_confidence and interval.high > limit:
        objections["confidence"] = (
            f"{figures}, but at {level:g}% confidence the drop may be {interval.high:.2f} points, and "
            f"{allowed}; gate.requireConfidence needs more rows or a closer model"
        )
    if finite and not same_model:
        objections["agreement"] = _disagreement(gate, criterion, agreed, at_worst)
    if finite and gate.min_score is not None and scores.quantized < gate.min_score - ROUNDING:
        objections["minScore"] = f"{figures}, and gate.minScore asks for {gate.min_score:g}"
    if baseline and not baseline.passed:
        objections["baseline"] = baseline.reason
    failed = {check: text for check, text in objections.items() if text}

    offered = task.metrics_for(labels[0]) if labels else {}
    others = {name: metric for name, metric in offered.items() if name != criterion.name}
    unseen = not (failed or same_model) and any(part.result != "held" for part in parts.classes)
    return Verdict(
        **dict(parts),
        **dict(scores),
        passed=not failed,
        reason="; ".join(failed.values()) or f"{figures}, and {allowed}",
        failed_checks=list(failed),
        metric=criterion.name,
        samples=len(paired),
        drop_points=scores.drop,
        max_drop_points=criterion.max_drop_points,
        interval=interval,
        conclusive=not (interval.low <= limit < interval.high or unseen),
        agreement=agreement,
        agreement_at_worst=at_worst,
        other_metrics={name: rows.by_labels(name, metric).scores() for name, metric in others.items()},
        baseline=baseline,
    )


def doubts(gate: Gate, criterion: Criterion, verdict: Verdict) -> list[str]:
    """What a reader should know before relying on the verdict, the gravest first."""
    found = []
    baseline, interval = verdict.baseline, verdict.interval
    if baseline and baseline.passed and (baseline.worse or not baseline.compared):
        found.append(baseline.reason)
    if verdict.passed and baseline and baseline.index and baseline.index.rebuild:
        found.append(baseline.index.reason)
    found += verdict.reasons("fell")
    if interval.low <= verdict.max_drop_points + ROUNDING < interval.high:
        found.append(
            f"{verdict.samples} rows are too few to tell: the drop is {verdict.drop_points:.2f} points, its "
            f"{interval.confidence_percent:g}% interval is {interval.low:.2f} to {interval.high:.2f}, and "
            f"the limit is {verdict.max_drop_points:g}; give the gate more rows"
        )
    if missing := [part.name for part in verdict.classes if not (part.samples or part.reason)]:
        whose = "the gate has no row of" if criterion.metric else "on the gate's rows, no answer names"
        found.append(
            f"{whose} {len(missing)} of the {len(verdict.classes)} classes, so it cannot tell whether they "
            f"survived: {listed(missing)}"
        )
    if small := [part.name for part in verdict.slices if part.result == "untested"]:
        found.append(f"gate.slices: too few rows to judge {listed(small)}")
    return found + _unheld_limits(gate, criterion, verdict)


def _unheld_limits(gate: Gate, criterion: Criterion, verdict: Verdict) -> list[str]:
    both = gate.has("max_drop_points") and gate.has("min_agreement_percent")
    if criterion.metric is None:
        return ["gate.maxDropPoints did not apply, because the gate's rows have no labels"] if both else []
    if verdict.agreement >= gate.min_agreement_percent - ROUNDING:
        return []
    if criterion.min_agreement_percent is not None and verdict.passed:
        return [
            f"the set of labels changed on {100 - verdict.agreement:.1f}% of the rows; "
            "gate.minAgreementPercent can refuse this"
        ]
    if both and criterion.min_agreement_percent is None:
        return [
            f"agreement is {verdict.agreement:.2f}, below gate.minAgreementPercent, which does not apply "
            "to labelled rows while gate.maxDropPoints is set"
        ]
    return []


def _capped(agreed: Paired, parts: Parts) -> Paired:
    """A model is no closer to its original than an output that it ruined, however small that one's values."""
    ruined = [(part.quantized or 0) / 100 for part in parts.outputs if part.result == "failed"]
    return replace(agreed, after=np.minimum(agreed.after, min(ruined))) if ruined else agreed


def _figures(criterion: Criterion, scores: Scores, rows: int) -> tuple[str, str]:
    """The scores, and the limit that holds for them, as clauses."""
    score = f"{criterion.name} is {scores.quantized:.2f}"
    if criterion.metric:
        return (
            f"{score} against the float model's {scores.float_score:.2f} on {rows} rows",
            f"gate.maxDropPoints allows a drop of {criterion.max_drop_points:g}",
        )
    return (
        f"{score} with the float model on {rows} rows",
        f"gate.minAgreementPercent asks for {100 - criterion.max_drop_points:g}",
    )


def _disagreement(gate: Gate, criterion: Criterion, agreed: Paired, at_worst: float) -> str | None:
    if (least := criterion.min_agreement_percent) is None:
        return None
    agreement, bound = agreed.scores().quantized, ""
    if not gate.has("min_agreement_percent"):
        # Nobody asked for this limit, so chance alone must not break it.
        changed = int((agreed.after < 1).sum())
        if binomial_test(changed, len(agreed), 1 - least / 100).p_value > LEVEL:
            return None
    elif gate.require_confidence:
        agreement, bound = at_worst, f" at worst, with {gate.confidence_percent:g}% confidence"
    if agreement >= least - ROUNDING:
        return None
    return (
        f"agreement with the float model is {agreement:.2f}{bound}, and gate.minAgreementPercent asks for "
        f"{least:g}"
    )
