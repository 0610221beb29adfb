"""Each value of an integer or boolean output, such as a label or a mask, as a class of its own."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.gate.classes import SOUND_CHURN
from quantfleet_runtime.gate.part import ROUNDING, Part
from quantfleet_runtime.gate.significance import LEVEL, binomial_test, corrected

_MOST_VALUES = 30_000
"""More than this are quantities rather than classes."""


def judge_values(name: str, pairs: Sequence[tuple[NDArray[Any], NDArray[Any]]], limit: float | None) -> Part:
    """By the worst value. `pairs` hold each row's two outputs. With no `limit`, a value may lose half."""
    losses: dict[Any, list[float]] = defaultdict(list)
    for expected, actual in pairs:
        values, places, counts = np.unique(expected.ravel(), return_inverse=True, return_counts=True)
        changed = np.bincount(places, weights=(expected != actual).ravel())
        for value, share in zip(values.tolist(), (changed / counts).tolist(), strict=True):
            losses[value].append(share)
        if len(losses) > _MOST_VALUES:
            return Part(name=name, samples=len(pairs), result="untested")
    most, rate = (0.5, SOUND_CHURN) if limit is None else (limit / 100, limit / 100)
    # By rows, because the pixels of one picture stand or fall together.
    evidence = {v: binomial_test(int(sum(shares)), len(shares), rate) for v, shares in losses.items()}
    proof = corrected(LEVEL, list(evidence.values()))
    failed = [v for v in losses if fmean(losses[v]) > most + ROUNDING and evidence[v].p_value <= proof]
    value = max(failed or losses, key=lambda v: (fmean(losses[v]) if failed else 0, -evidence[v].p_value))
    kept, rows = 100 * (1 - fmean(losses[value])), len(losses[value])
    reason = f'in the output "{name}", the value {value} keeps {kept:.1f}% of its places, on {rows} rows'
    return Part(
        name=name,
        samples=len(pairs),
        float_score=100,
        quantized=kept,
        result="failed" if failed else "held",
        reason=reason if failed else None,
    )
