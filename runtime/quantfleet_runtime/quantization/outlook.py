"""The chance that a recipe passes the gate, judged from the tuning rows.

The gate gets one try, on other rows. Tuning rows are few and may be easier, and a labelled score on them
moves by whole rows, so the estimate rests on how far the answers moved and how many changed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from quantfleet_api.spec.gate import Gate
from quantfleet_runtime.gate.criterion import Criterion
from quantfleet_runtime.gate.paired import Answered
from quantfleet_runtime.gate.parts import judge_parts

_DISTANCE_ROWS = 100
"""The mean distance forecasts the share of changed answers, and counts as this many rows of evidence."""
_OTHER_SOURCE = 1.25
"""How much more often answers are assumed to change on gate rows from another source."""
_UNSEEN_ROWS = 25
"""The same at worst: a model is far surer of its training data, and so far harder to sway on it."""
_SAFE = 0.99
_HARM_UNCERTAINTY = 0.2
"""Of the share of changed answers."""
_SUSPICION = 0.15
"""The level of the tests on the tuning rows. They hold fewer rows of a rare class than the gate's do, and a
false alarm costs only a slower recipe."""
_MORE_NEIGHBORS_LOST = 1.2
"""The gate may have more texts, among which neighbors lie closer together and are lost more easily."""


@dataclass(frozen=True)
class Outlook:
    gate: Gate
    criterion: Criterion
    gate_rows: int

    def chance(self, agreements: Sequence[float], distances: Sequence[float], drop: float | None) -> float:
        """`drop` is the metric's fall on the same rows, as a share, where they have labels."""
        changes = 1 - np.asarray(agreements)
        changed = (changes.sum() + _DISTANCE_ROWS * np.mean(distances)) / (len(changes) + _DISTANCE_ROWS)
        return self._chance(changes, float(changed) * (_OTHER_SOURCE if self.gate.data else 1), drop)

    def harm(self, rows: Answered) -> str | None:
        """The class, slice, output or neighborhood that the gate would probably fail."""
        allowed = (100 - self.gate.min_neighbors_percent) / _MORE_NEIGHBORS_LOST
        gate = self.gate.model_copy(update={"min_neighbors_percent": round(100 - allowed, 1)})
        # The float model's answers show a lost class on more rows than its labels do.
        parts = judge_parts(gate, self.criterion, rows, by_labels=False, level=_SUSPICION)
        return next(iter(parts.failed_names()), None)

    def is_safe(self, agreements: Sequence[float], distances: Sequence[float]) -> bool:
        """Whether it would pass even if the tuning rows turn out to be the model's training data."""
        changes = 1 - np.asarray(agreements)
        changed = float(max(changes.mean(), np.mean(distances)))
        return self._chance(changes, changed * (_UNSEEN_ROWS if self.gate.data else 1.5), None) >= _SAFE

    def _chance(self, changes: NDArray[np.float64], changed: float, drop: float | None) -> float:
        """`changed` is the share of the gate's answers that is expected to change."""
        rows = len(changes)
        # A changed label counts as 1; a cosine changes by a little on every row, and so varies far less.
        size = float((changes @ changes) / changes.sum()) if changes.any() else 1.0
        variance = max(changed * size, 1e-12)
        evidence = rows + min(rows, _DISTANCE_ROWS)

        def within(limit: float, expected: float, uncertainty: float) -> float:
            noise = variance / self.gate_rows
            if self.gate.require_confidence:
                limit -= NormalDist().inv_cdf(0.5 + self.gate.confidence_percent / 200) * math.sqrt(noise)
            # Scores move in steps, and one that lands on the limit passes.
            return NormalDist(expected, math.sqrt(noise + uncertainty)).cdf(limit + size / self.gate_rows / 2)

        criterion = self.criterion
        if criterion.metric is None:
            return within(criterion.max_drop_points / 100, changed, variance / evidence)
        # Slight noise mends nearly as many answers as it breaks; heavy noise only breaks them.
        expected = changed * min(1.0, 0.1 + 2 * changed)
        uncertainty = (_HARM_UNCERTAINTY * changed) ** 2 + 1e-12
        if drop is not None:
            trust = uncertainty / (uncertainty + variance / rows)
            expected, uncertainty = expected + trust * (drop - expected), uncertainty * (1 - trust)
        chance = within(criterion.max_drop_points / 100, expected, uncertainty)
        if criterion.min_agreement_percent is not None:
            chance *= within(1 - criterion.min_agreement_percent / 100, changed, variance / evidence)
        return chance
