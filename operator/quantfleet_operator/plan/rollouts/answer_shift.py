"""How far two revisions' answers lie apart: the share that would have to change class to make them alike.

That is the total variation distance. Few answers always lie apart by chance, and many classes more so,
which is why a revision is judged by a lower bound and not by the distance itself.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

Classes = Mapping[str, float]
"""Answers by class, with the classes that were never named."""

_RISK = 1e-4
"""That the bound is too high, at one look. It is this small because a rollout looks every few seconds."""


@dataclass(frozen=True)
class Shift:
    """In percentage points."""

    live: float
    at_least: float
    at_the_gate: float
    """0 where an artifact has no distribution."""
    example: str

    @property
    def unexplained(self) -> float:
        return self.at_least - self.at_the_gate

    def __str__(self) -> str:
        return (
            f"its answers differ from the old revision's by {self.live:.0f} points (at least "
            f"{self.at_least:.0f}), where the gates saw {self.at_the_gate:.0f}: {self.example}"
        )


def measure(new: Classes, old: Classes, new_gate: Classes, old_gate: Classes) -> Shift | None:
    """None unless both revisions have answered."""
    answers, answers_before = sum(new.values()), sum(old.values())
    if min(answers, answers_before) < 1:
        return None
    gains = _gains(new, old)
    name = max(sorted(gains), key=gains.__getitem__)
    return Shift(
        live=100 * _distance(gains),
        at_least=100 * _least_distance(gains, 1 / answers + 1 / answers_before),
        at_the_gate=100 * _distance(_gains(new_gate, old_gate)),
        example=(
            f'"{name}" is {new.get(name, 0) / answers:.0%} of {answers:.0f} answers, against '
            f"{old.get(name, 0) / answers_before:.0%} of {answers_before:.0f}"
        ),
    )


def _gains(new: Classes, old: Classes) -> dict[str, float]:
    size, size_before = sum(new.values()), sum(old.values())
    if not (size and size_before):
        return {}
    return {name: new.get(name, 0) / size - old.get(name, 0) / size_before for name in {*new, *old}}


def _distance(gains: Mapping[str, float]) -> float:
    return math.fsum(gain for gain in gains.values() if gain > 0)


def _least_distance(gains: Mapping[str, float], inverse_sizes: float) -> float:
    """The distance is the largest gain of any set of classes. Hoeffding's inequality bounds each set's.

    Every size of set gets an equal part of the risk, so a move to one class, or away from one, needs
    little evidence however many classes there are.
    """
    count = len(gains)
    bounds = (
        gain - math.sqrt(inverse_sizes * (math.log(count * math.comb(count, size)) - math.log(_RISK)) / 2)
        for size, gain in enumerate(accumulate(sorted(gains.values(), reverse=True)), 1)
    )
    return max(0.0, *bounds)
