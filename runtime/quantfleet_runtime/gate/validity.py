"""Whether the gate's rows can support a verdict at all."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.gate import Gate
from quantfleet_runtime.core.samples import Label, Sample
from quantfleet_runtime.gate.criterion import AGREEMENT, Criterion
from quantfleet_runtime.gate.part import ROUNDING
from quantfleet_runtime.gate.scoring import Scored
from quantfleet_runtime.tasks.base import Answer, Metric, Task

_SHUFFLES = 8


def require_enough(gate: Gate, count: int) -> None:
    if count < gate.min_samples:
        raise Failure(
            Cause.TOO_FEW_SAMPLES,
            f"the gate has {count} rows, and gate.minSamples is {gate.min_samples}; point gate.data at more "
            "rows, or lower gate.minSamples and accept a less certain verdict",
        )


def require_findings(task: Task, reference: Scored) -> None:
    if task.agreement_metric and not any(map(task.as_label, reference.answers)):
        raise Failure(
            Cause.INVALID_DATA,
            "gate.data: the float model is sure of nothing in these pictures, so nothing can be compared; "
            "give it pictures of its objects, check model.image, or lower model.detection.scoreThreshold",
        )


def require_sound_reference(criterion: Criterion, reference: Scored, labels: Sequence[Label]) -> None:
    """A float model that only guesses has nothing to lose, so any quantized model would pass."""
    if not reference.finite:
        raise Failure(
            Cause.INVALID_MODEL,
            "the float model's outputs on the gate's rows hold NaN or infinity, so nothing can be compared "
            "with them; check the model and the range of its inputs",
        )
    if (metric := criterion.metric) is None:
        return
    score = metric.score(metric.rows(reference.answers, labels))
    if not math.isfinite(score):
        raise Failure(
            Cause.INVALID_DATA,
            f"gate.data: {criterion.name} is undefined on these rows; check that their labels vary",
        )
    chance = _chance(metric, reference.answers, labels)
    if metric.searches and chance >= 100 - ROUNDING:
        raise Failure(
            Cause.INVALID_DATA,
            f"gate.data: {criterion.name} is 100 for any order of so few passages; give the queries more "
            "passages that do not answer them, or choose another gate.metric",
        )
    # Three standard errors above chance, but between a tenth and a third of the way to a perfect score.
    headroom = 100 - chance
    noise = 3 * math.sqrt(max(0.0, chance * headroom) / len(labels))
    if score < (metric.sound_above or chance + min(max(noise, headroom / 10), headroom / 3)):
        suspects = "columns.label, and that class names or numbers are the model's"
        if metric.searches:
            suspects = "that columns.text is the query and columns.textPair a passage that answers it"
        elif metric.by_class:
            suspects = "model.image, model.detection.layout, and that the classes are the model's"
        raise Failure(
            Cause.LABELS_MISMATCHED,
            f"gate.data: the float model's {criterion.name} is {score:.2f}, and guessing gives {chance:.2f}, "
            f"so the labels probably do not mean what the model's outputs mean. Check {suspects}; or set "
            f"gate.metric to {AGREEMENT} to ignore the labels",
        )


def _chance(metric: Metric, answers: Sequence[Answer], labels: Sequence[Label]) -> float:
    chance = metric.chance(labels)
    if not isinstance(labels[0], int):
        return chance
    # Where one class dominates, a useful model may score below always naming that class. What it scores
    # on shuffled labels is then the fair mark.
    random = np.random.default_rng(0)
    shuffles = ([labels[i] for i in random.permutation(len(labels))] for _ in range(_SHUFFLES))
    return min(chance, float(np.mean([metric.score(metric.rows(answers, s)) for s in shuffles])))


def count_overlap(scored: Iterable[Sample], tuned_on: Iterable[Sample]) -> int:
    """By content, because a copy under another name is the same row."""
    seen = {sample.fingerprint() for sample in tuned_on}
    return sum(sample.fingerprint() in seen for sample in scored)
