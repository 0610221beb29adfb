"""Each class by itself, because a rare one can vanish while the overall score barely moves.

A class has two scores: recall, for what it misses, and precision, for its false alarms. They are tested
apart, or a model that never names a class would make up for the misses with the false alarms that it spares.
Without labels, the float model's answers stand in for them.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantfleet_runtime.gate.paired import Answered, Paired
from quantfleet_runtime.gate.part import ROUNDING, SUSPICIOUS, Part, Result, Scores
from quantfleet_runtime.gate.significance import NONE, Evidence, binomial_test, corrected, sign_test

_ALL = "all objects"
_NOTABLE_POINTS = 10.0
SOUND_CHURN = 1 / 3
"""The largest share of a class's answers that a sound model changes, however hard the class is."""


class ClassScores(Part):
    """`float` and `quantized` are its recall. `samples` counts its rows, or for tags its entities."""

    precision: Scores | None = None
    f1: Scores | None = None
    score: Scores | None = None
    """By the gate's metric, where that is a mean over classes."""


@dataclass(frozen=True)
class _Counts:
    """How often a class was named by both models, or by one alone."""

    both: int
    float_only: int
    quantized_only: int

    @property
    def before(self) -> int:
        return self.both + self.float_only

    @property
    def after(self) -> int:
        return self.both + self.quantized_only


@dataclass(frozen=True)
class _Measure:
    name: str
    scores: Scores
    worst: Scores
    """What the scores would be if every changed answer had changed for the worse."""
    lost: int
    gained: int
    out_of: int

    def breaks(self, limit: float | None) -> bool:
        return _exceeds(self.scores, limit)

    def evidence(self, limit: float | None, labelled: bool) -> Evidence:
        if labelled:
            return sign_test(self.lost, self.gained) if _exceeds(self.worst, limit) else NONE
        # The float model cannot be bettered at agreeing with itself, so the test is of a rate.
        return binomial_test(self.lost, self.out_of, SOUND_CHURN if limit is None else limit / 100)


def judge_classes(answered: Answered, limit: float | None, level: float) -> list[ClassScores]:
    """With no `limit`, a class fails when over half of its recall or its precision is gone."""
    task, labels = answered.task, answered.labels
    if not task.classes:
        return []
    # One label of a multi-label row does not say that the others are wrong.
    labelled = bool(labels) and (not task.multi_label or isinstance(labels[0], list))
    tally = _tally(answered if labelled else replace(answered, labels=()))
    counted = [_counted(tally, index) for index in range(len(task.classes))]
    measures = [_measures(*counts) for counts in counted]
    proof = corrected(level, [m.evidence(limit, labelled) for each in measures for m in each])
    found = []
    for name, (rows, hits, alarms), each in zip(task.classes, counted, measures, strict=True):
        if not rows:
            invented = task.agreement_metric and _invented(name, alarms, len(answered.answers), limit, proof)
            found.append(invented or ClassScores(name=name, samples=0, result="untested"))
            continue
        f1 = Scores(
            float_score=200 * hits.before / (rows + hits.before + alarms.before),
            quantized=200 * hits.after / (rows + hits.after + alarms.after),
        )
        judged = _judged(name, f'the class "{name}"', each, limit, labelled, proof)
        found.append(judged.model_copy(update={"f1": f1}))
    return found


def judge_objects(answered: Answered, limit: float | None, level: float) -> ClassScores:
    """A detector's classes as one. mAP cannot see scores that all sink below the threshold, or false alarms
    of a class with no objects, and no single class may have enough objects to prove it."""
    pooled: Counter[tuple[int, bool, bool, bool]] = Counter()
    for (_, truth, before, after), count in _tally(answered).items():
        pooled[0, truth, before, after] += count
    if not (measures := _measures(*_counted(pooled, 0))):
        return ClassScores(name=_ALL, samples=0, result="untested")
    for points in (None, _NOTABLE_POINTS) if limit is None else (limit,):
        judged = _judged(_ALL, _ALL, measures, points, bool(answered.labels), level)
        if judged.result == "failed":
            break
    return judged


def _judged(
    name: str, what: str, measures: Sequence[_Measure], limit: float | None, labelled: bool, proof: float
) -> ClassScores:
    """`what` names it in a sentence."""
    recall, (result, blamed) = measures[0], _result(measures, limit, labelled, proof)
    return ClassScores(
        name=name,
        samples=recall.out_of,
        **dict(recall.scores),
        precision=measures[1].scores if len(measures) > 1 else None,
        result=result,
        reason=blamed and _reason(what, recall.out_of, blamed, labelled, result, limit),
    )


def _invented(name: str, alarms: _Counts, rows: int, limit: float | None, proof: float) -> ClassScores | None:
    """For a class with no objects, whose precision cannot fall."""
    more = 100 * (alarms.after - 2 * alarms.before) / rows
    if min(more, 100) <= (_NOTABLE_POINTS if limit is None else limit):
        return None
    if sign_test(alarms.quantized_only, alarms.float_only).p_value > proof:
        return None
    reason = (
        f'the false alarms of the class "{name}" rose from {alarms.before} to {alarms.after} on {rows} rows'
    )
    return ClassScores(name=name, samples=0, result="failed", reason=reason)


def with_scores(classes: Sequence[ClassScores], paired: Paired) -> list[ClassScores]:
    assert paired.by_class
    pairs = zip(classes, paired.by_class(paired.before), paired.by_class(paired.after), strict=False)
    return [
        part if math.isnan(a) else part.model_copy(update={"score": Scores(float_score=a, quantized=b)})
        for part, a, b in pairs
    ]


def _tally(answered: Answered) -> Counter[tuple[int, bool, bool, bool]]:
    """By class, and by whether the truth, the float model and the quantized model name it."""
    tally: Counter[tuple[int, bool, bool, bool]] = Counter()
    for row, pair in enumerate(answered.pairs()):
        label = answered.labels[row] if answered.labels else None
        truth, before, after = answered.task.compared(*pair, label)
        tally.update((f[0], f in truth, f in before, f in after) for f in truth | before | after)
    return tally


def _counted(tally: Counter[tuple[int, bool, bool, bool]], index: int) -> tuple[int, _Counts, _Counts]:
    """A class's rows, hits and false alarms."""
    rows = sum(tally[index, True, a, b] for a in (True, False) for b in (True, False))
    named = ((True, True), (True, False), (False, True))
    hits, alarms = (_Counts(*(tally[index, right, a, b] for a, b in named)) for right in (True, False))
    return rows, hits, alarms


def _measures(rows: int, hits: _Counts, alarms: _Counts) -> list[_Measure]:
    """Recall, and precision if both models name the class at all."""
    if not rows:
        return []

    def recall(before: int, after: int) -> Scores:
        return Scores(float_score=100 * before / rows, quantized=100 * after / rows)

    def precision(before: int, after: int) -> Scores:
        return Scores(
            float_score=100 * hits.before / max(hits.before + before, 1),
            quantized=100 * hits.after / max(hits.after + after, 1),
        )

    found = [
        _Measure(
            "recall",
            recall(hits.before, hits.after),
            recall(hits.before + hits.quantized_only, hits.both),
            *(hits.float_only, hits.quantized_only, rows),
        )
    ]
    if hits.before + alarms.before and (named := hits.after + alarms.after):
        found.append(
            _Measure(
                "precision",
                precision(alarms.before, alarms.after),
                precision(alarms.both, alarms.after + alarms.float_only),
                *(alarms.quantized_only, alarms.float_only, named),
            )
        )
    return found


def _exceeds(scores: Scores, limit: float | None) -> bool:
    return scores.drop > (scores.float_score / 2 if limit is None else limit) + ROUNDING


def _result(
    measures: Sequence[_Measure], limit: float | None, labelled: bool, proof: float
) -> tuple[Result, _Measure | None]:
    notable = _NOTABLE_POINTS if limit is None else limit
    checks: list[tuple[Result, float | None, float]] = [
        ("failed", limit, proof),
        ("fell", notable, SUSPICIOUS),
    ]
    for result, points, p_value in checks:
        for measure in measures:
            if measure.breaks(points) and measure.evidence(points, labelled).p_value <= p_value:
                return result, measure
    for measure in measures:
        # Even the loss of all its rows would prove nothing. One row is not worth a warning.
        if measure.breaks(limit) and measure.evidence(limit, labelled).floor > SUSPICIOUS:
            return ("fell", measure) if measure.lost > 1 else ("untested", None)
    return "held", None


def _reason(
    what: str, rows: int, measure: _Measure, labelled: bool, result: Result, limit: float | None
) -> str:
    scores = measure.scores
    reason = (
        f"the {measure.name} of {what} fell from {scores.float_score:.1f} to "
        f"{scores.quantized:.1f} on {rows} rows{'' if labelled else ', by the answers of the float model'}"
    )
    if result == "failed":
        return reason if limit is None else f"{reason}, and gate.maxClassDropPoints allows {limit:g}"
    if measure.breaks(limit):
        return f"{reason}, which are too few to rule out chance; give the gate more rows of it"
    return f"{reason}; gate.maxClassDropPoints can refuse this"
