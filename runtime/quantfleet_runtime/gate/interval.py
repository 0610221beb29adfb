"""Confidence intervals for the drop between two models that were scored on the same rows."""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from quantfleet_api.schema import Record
from quantfleet_runtime.tasks.base import Rows

_RESAMPLES = 2000


class Interval(Record):
    """Where the true drop lies, in points. A negative drop is a gain."""

    low: float
    high: float
    confidence_percent: float
    method: str


def paired_interval(before: Rows, after: Rows, score: Callable[[Rows], float], percent: float) -> Interval:
    count = len(before)
    z = NormalDist().inv_cdf(0.5 + percent / 200)
    if is_proportion(before, score) and is_proportion(after, score):
        lost, gained = int((before > after).sum()), int((before < after).sum())
        low, high = -_tango_limit(gained, lost, count, z), _tango_limit(lost, gained, count, z)
        return Interval(low=100 * low, high=100 * high, confidence_percent=percent, method="Tango score")

    random = np.random.default_rng(0)
    picks = (random.integers(count, size=count) for _ in range(_RESAMPLES))
    drops = np.array([score(before[pick]) - score(after[pick]) for pick in picks])
    # A resample with no score (a correlation of constants) counts as the worst case.
    drops = np.nan_to_num(drops, nan=100.0, posinf=100.0, neginf=100.0)
    low, high = (float(q) for q in np.percentile(drops, [50 - percent / 2, 50 + percent / 2]))
    if (before == after).reshape(count, -1).all(axis=1).mean() > 0.5:
        # Answers that change rarely and abruptly: a bootstrap cannot draw the changes that it never saw.
        drop, unseen = score(before) - score(after), 100 * _tango_limit(0, 0, count, z)
        low, high = min(low, drop - unseen), max(high, drop + unseen)
    return Interval(low=low, high=high, confidence_percent=percent, method="paired bootstrap")


def is_proportion(rows: Rows, score: Callable[[Rows], float]) -> bool:
    binary = rows.size == len(rows) and bool(np.isin(rows, (0, 1)).all())
    return binary and math.isclose(score(rows), 100 * rows.mean(), abs_tol=1e-9)


def _tango_limit(lost: int, gained: int, count: int, z: float) -> float:
    """The upper limit of Tango's (1998) score interval, which holds even when few rows differ.

    Without the continuity correction of half a row, it misses more often than its level allows.
    """
    low, high = (lost - gained) / count, 1.0
    for _ in range(60):
        drop = (low + high) / 2
        b = -lost - gained + (2 * count - lost + gained) * drop
        root = math.sqrt(max(0.0, b * b + 8 * count * gained * drop * (1 - drop)))
        variance = count * ((root - b) / (2 * count) + drop * (1 - drop))
        if count * drop - (lost - gained) - 0.5 > z * math.sqrt(max(0.0, variance)):
            high = drop
        else:
            low = drop
    return high
