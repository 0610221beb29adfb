"""Whether an embedding's nearest neighbors stay its neighbors.

Some models put all texts in a narrow cone, where a vector can keep a cosine of 0.96 with its original and
still find other texts. So the gate searches its own rows, with each model's vectors.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.gate.paired import Answered
from quantfleet_runtime.gate.part import ROUNDING, Part, Result
from quantfleet_runtime.tasks.scores import Floats
from quantfleet_runtime.tasks.vectors import normalized

_NEIGHBORS = 10
_TEXTS_PER_NEIGHBOR = 4
"""Among few texts, ten would be most of them, and would stay by chance."""
_MOST_QUERIES = 2000
_QUERIES_AT_ONCE = 250
_TIE = 1e-6


class Neighbors(Part):
    """`quantized` is the share of each text's nearest that stayed so, and `samples` counts the texts."""

    nearest: int


def judge_neighbors(rows: Answered, minimum: float, *, old_index: bool = False) -> Neighbors | None:
    """With `old_index`, the vectors of `rows.answers` search those of `rows.reference`, not each other."""
    sides = (rows.reference, rows.answers)
    before, after = ([v for answer in side for v in rows.task.vectors(answer)] for side in sides)
    if not before:
        return None
    # A text that stands in several pairs would be its own nearest neighbor. Sorting also undoes row order.
    _, distinct = np.unique(_unit(before).round(4), axis=0, return_index=True)
    count = len(distinct)
    nearest = min(_NEIGHBORS, count // _TEXTS_PER_NEIGHBOR)
    if not nearest:
        return Neighbors(name="neighbors", samples=count, nearest=0, result="untested")
    old, new = _unit(before)[distinct], _unit(after)[distinct]
    kept = 100 * _overlap(old, new, old if old_index else new, nearest)
    result: Result = "failed" if kept < minimum - ROUNDING else "held"
    reason = (
        f"only {kept:.1f}% of each row's {nearest} nearest neighbors among {count} stay so, and "
        f"gate.minNeighborsPercent asks for {minimum:g}"
    )
    return Neighbors(
        name="neighbors",
        samples=count,
        nearest=nearest,
        float_score=100,
        quantized=kept,
        result=result,
        reason=reason if result == "failed" else None,
    )


def _unit(vectors: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
    return normalized(np.nan_to_num(np.stack(vectors)))


def _overlap(before: Floats, after: Floats, index: Floats, nearest: int) -> float:
    queries = np.linspace(0, len(before) - 1, min(len(before), _MOST_QUERIES)).astype(int)
    kept = 0
    for chunk in np.split(queries, range(_QUERIES_AT_ONCE, len(queries), _QUERIES_AT_ONCE)):
        old, new = before[chunk] @ before.T, after[chunk] @ index.T
        for similarity in (old, new):
            similarity[np.arange(len(chunk)), chunk] = -np.inf
        found = np.argpartition(new, -nearest, axis=1)[:, -nearest:]
        # A text that ties with the last of the float model's neighbors is as good as it.
        last = np.partition(old, -nearest, axis=1)[:, -nearest, None]
        kept += int((np.take_along_axis(old, found, axis=1) >= last - _TIE).sum())
    return kept / (len(queries) * nearest)
