"""Whether the vectors that the serving revision has made can stay in an index that the new model searches.

Two sound models may each search their own vectors well, and find nothing in the other's.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantfleet_api.spec.gate import Gate
from quantfleet_runtime.gate.comparison import OldIndex, allowed_drop
from quantfleet_runtime.gate.criterion import Criterion
from quantfleet_runtime.gate.neighbors import judge_neighbors
from quantfleet_runtime.gate.paired import Answered
from quantfleet_runtime.gate.part import ROUNDING
from quantfleet_runtime.tasks.base import Answer, Task

_RESCALED = 1.1
"""Vectors that are this many times as long or as short upset a search by distance or by dot product."""


def judge_old_index(gate: Gate, criterion: Criterion, both: Answered) -> OldIndex | None:
    """`both.reference` are the serving revision's answers. None for a model that gives no vectors."""
    task = both.task
    if not (old := task.vectors(both.reference[0])):
        return None
    if (size := len(task.vectors(both.answers[0])[0])) != len(old[0]):
        return OldIndex(rebuild=True, reason=_reason(f"its vectors have {size} values, not {len(old[0])}"))
    found = _searched(gate, criterion, both) if criterion.metric and criterion.metric.searches else None
    found = found or _by_neighbors(gate, both)
    scale = _length(task, both.answers) / _length(task, both.reference)
    if not 1 / _RESCALED < scale < _RESCALED and not (found and found.rebuild):
        why = f"its vectors are {scale:.2f} times as long, which only a search by cosine ignores"
        return OldIndex(rebuild=True, reason=_reason(why))
    return found


def _searched(gate: Gate, criterion: Criterion, both: Answered) -> OldIndex:
    mixed = [
        replace(old, detail=np.concatenate([new.detail[:1], old.detail[1:]])) for old, new in both.pairs()
    ]
    paired = replace(both, answers=mixed).scored_by(criterion)
    scores = paired.scores()
    interval = paired.interval(gate.confidence_percent)
    worst = max(scores.drop, interval.high) if gate.require_confidence else scores.drop
    rebuild = worst > allowed_drop(gate) + ROUNDING
    why = (
        f"in the serving revision's index, its queries' {paired.name} is {scores.quantized:.2f}, against "
        f"{scores.float_score:.2f} today"
    )
    return OldIndex(
        rebuild=rebuild,
        reason=_reason(why, rebuild),
        metric=paired.name,
        serving=scores.float_score,
        mixed=scores.quantized,
        interval=interval,
    )


def _by_neighbors(gate: Gate, both: Answered) -> OldIndex | None:
    found = judge_neighbors(both, gate.min_neighbors_percent, old_index=True)
    if found is None or found.quantized is None:
        return None
    rebuild = found.result == "failed"
    why = (
        f"in the serving revision's index, its vectors find {found.quantized:.1f}% of the {found.nearest} "
        "nearest neighbors that are found today"
    )
    return OldIndex(
        rebuild=rebuild, reason=_reason(why, rebuild), metric=found.name, serving=100, mixed=found.quantized
    )


def _length(task: Task, answers: Sequence[Answer]) -> float:
    lengths = [np.linalg.norm(vector) for answer in answers for vector in task.vectors(answer)]
    return max(float(np.median(lengths)), 1e-12)


def _reason(why: str, rebuild: bool = True) -> str:
    return f"{'rebuild your search index with this model' if rebuild else 'a search index can stay'}: {why}"
