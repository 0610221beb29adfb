"""Each value of a `gate.slices` column by itself, with the gate's own score."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantfleet_runtime.gate.interval import is_proportion
from quantfleet_runtime.gate.paired import Paired
from quantfleet_runtime.gate.part import ROUNDING, SUSPICIOUS, Part, Result
from quantfleet_runtime.gate.significance import (
    Evidence,
    binomial_test,
    corrected,
    permutation_test,
    sign_test,
)
from quantfleet_runtime.tasks.base import Rows

_FEWEST_ROWS = 8
"""Even if every answer of a smaller slice broke, that could be chance."""


class SliceScores(Part):
    column: str
    value: str


@dataclass(frozen=True)
class Limit:
    points: float
    setting: str
    """Where it comes from, as a clause."""
    margin: float = 0.0
    """The fall that labelled rows must prove. A limit meant for all rows is within a slice's noise."""


def judge_slices(
    paired: Paired, slices: Sequence[Mapping[str, str]], limit: Limit, level: float
) -> list[SliceScores]:
    members = defaultdict(list)
    for row, values in enumerate(slices):
        for key in values.items():
            members[key].append(row)
    groups = {key: paired.of_rows(members[key]) for key in sorted(members)}
    shuffles = math.ceil(2 * len(groups) / level)
    evidence = {key: _evidence(group, limit, shuffles) for key, group in groups.items()}
    proof = corrected(level, list(evidence.values()))
    found = []
    for (column, value), group in groups.items():
        name, scores, p_value = f"{column}={value}", group.scores(), evidence[column, value].p_value
        result: Result = "held" if len(group) >= _FEWEST_ROWS else "untested"
        reason = None
        if scores.drop > limit.points + ROUNDING and p_value <= SUSPICIOUS:
            result = "failed" if p_value <= proof else "fell"
            reason = (
                f'the {paired.name} of the slice "{name}" fell from {scores.float_score:.1f} to '
                f"{scores.quantized:.1f} on {len(group)} rows, "
            ) + (
                f"and {limit.setting}"
                if result == "failed"
                else "which are too few to rule out chance; give the gate more rows of it"
            )
        found.append(
            SliceScores(
                **dict(scores),
                name=name,
                column=column,
                value=value,
                samples=len(group),
                result=result,
                reason=reason,
            )
        )
    return found


def _evidence(group: Paired, limit: Limit, shuffles: int) -> Evidence:
    before, after = group.before, group.after
    if not group.labelled and after.ndim == 1:
        return _beyond_limit(1 - after, limit.points / 100)
    if is_proportion(before, group.score) and is_proportion(after, group.score):
        return sign_test(
            int((before > after).sum()), int((before < after).sum()), limit.margin * len(group) / 100
        )
    if group.scores().drop > limit.points:
        return permutation_test(before, after, group.score, shuffles, limit.margin)
    # It is within its limit, so its p-value is never read. It still counts towards the correction.
    return Evidence(1.0, 0.5 ** int((before != after).reshape(len(group), -1).any(axis=1).sum()))


def _beyond_limit(changes: Rows, limit: float) -> Evidence:
    """Either some answers change wholly, as labels do, or most change a little, as vectors do."""
    wholly = binomial_test(math.floor(changes.sum() + ROUNDING), len(changes), limit)
    if np.isin(changes, (0, 1)).all():
        return wholly
    mostly = sign_test(int((changes > limit).sum()), int((changes <= limit).sum()))
    return Evidence(min(1.0, 2 * min(wholly.p_value, mostly.p_value)), 2 * min(wholly.floor, mostly.floor))
