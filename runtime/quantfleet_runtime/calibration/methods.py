"""How each method turns a tensor's distribution into its 8-bit range."""

from collections.abc import Callable

import numpy as np

from quantfleet_runtime.calibration.histogram import Distribution, Floats

Range = tuple[float, float]
Cost = Callable[[Distribution, Floats, Floats], Floats]
"""Of each candidate range, given as a column of low ends and a column of high ends."""

_STEPS = 255
_COARSE = np.geomspace(1, 2.0**-8, 25)
_FINE = np.geomspace(2 ** (1 / 3), 2 ** (-1 / 3), 25)
_BINS_PER_LEVEL = 8
_ENTROPY_CLIPS_AT_MOST = 0.01


def percentile_range(values: Distribution, symmetric: bool, percentile: float) -> Range:
    """Keeps `percentile` percent of the values: by magnitude, or cutting both tails alike."""
    outside = (values.counts.sum() + values.zeros) * (1 - percentile / 100)
    if symmetric:
        limits = np.unique(np.abs(np.concatenate([[0.0], values.left, values.right])))
        beyond = values.counts.sum() - values.below(limits) + values.below(-limits)
        limit = float(np.interp(outside, beyond[::-1], limits[::-1]))
        return -limit, limit
    at = int(np.searchsorted(values.left, 0))
    left, right = np.insert(values.left, at, 0), np.insert(values.right, at, 0)
    counts = np.insert(values.counts, at, values.zeros)
    after = np.cumsum(counts)
    ranks = np.column_stack([after - counts, after]).ravel()
    low, high = np.interp(
        [outside / 2, after[-1] - outside / 2], ranks, np.column_stack([left, right]).ravel()
    )
    return max(float(low), values.low), min(float(high), values.high)


def squared_error(values: Distribution, low: Floats, high: Floats) -> Floats:
    """The total, from rounding and from clipping, with the zero point on a whole level."""
    step = (high - low) / _STEPS
    lowest = np.round(low / step) * step
    # Start with every value on the lowest level. Passing the threshold t between two levels then lowers a
    # value's squared error by 2 * step * (value - t), so a candidate costs 255 look-ups, whatever the bins.
    count, total, power = values.moments
    savings = values.excess(lowest + step * (np.arange(_STEPS) + 0.5)).sum(axis=1, keepdims=True)
    error: Floats = power - 2 * lowest * total + lowest * lowest * count - 2 * step * savings
    return error[:, 0]


def noise_to_signal(values: Distribution, low: Floats, high: Floats) -> Floats:
    """The error's power over that of the signal which survives clipping."""
    kept = np.clip((values.left + values.right) / 2, low, high)
    ratio: Floats = squared_error(values, low, high) / (kept * kept * values.counts).sum(axis=1)
    return ratio


def divergence(values: Distribution, low: Floats, high: Floats) -> Floats:
    """Kullback-Leibler, from the clipped distribution to the one that 256 levels can hold."""
    total = values.counts.sum()
    below = values.below(low + (high - low) * np.linspace(0, 1, (_STEPS + 1) * _BINS_PER_LEVEL + 1))
    inside = np.diff(below, axis=1)
    clipped = inside.copy()
    clipped[:, 0] += below[:, 0]
    clipped[:, -1] += total - below[:, -1]
    levels = (len(low), _STEPS + 1, _BINS_PER_LEVEL)
    occupied = clipped.reshape(levels) > 0
    spread = inside.reshape(levels).sum(axis=2, keepdims=True) / np.maximum(occupied.sum(2, keepdims=True), 1)
    kept = np.maximum(inside.sum(axis=1, keepdims=True), 1e-9)
    reference, quantized = clipped / total, (spread * occupied).reshape(clipped.shape) / kept
    floor = 1e-3 / total
    cost = (reference * np.log(np.maximum(reference, floor) / np.maximum(quantized, floor))).sum(axis=1)
    # A range that holds almost nothing is easy to represent, and would win.
    return np.where(kept[:, 0] < total * (1 - _ENTROPY_CLIPS_AT_MOST), np.inf, cost)


def cheapest_range(values: Distribution, symmetric: bool, cost: Cost) -> Range:
    """Moves one end at a time, coarsely and then finely: some hundred candidates, not every pair."""
    widest = np.array([min(values.low, 0.0), max(values.high, 0.0)])
    if symmetric:
        widest = np.array([-1.0, 1.0]) * np.abs(widest).max()
    moves = [[True, True]] if symmetric else [[False, True], [True, False]]
    best = widest
    for factors in (_COARSE, _FINE) if symmetric or not widest.all() else (_COARSE, _FINE, _FINE):
        for moving in moves:
            if not widest[moving].any():
                continue
            candidates = np.clip(np.where(moving, best * factors[:, None], best), widest[0], widest[1])
            candidates = np.unique(candidates, axis=0)
            best = candidates[np.argmin(cost(values, candidates[:, :1], candidates[:, 1:]))]
    return float(best[0]), float(best[1])


COSTS: dict[str, Cost] = {"MSE": squared_error, "SQNR": noise_to_signal, "Entropy": divergence}
