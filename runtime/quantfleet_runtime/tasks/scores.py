"""Turning a graph's outputs into probabilities, and comparing two sets of them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def probabilities(logits: NDArray[Any], activation: str = "Softmax") -> Floats:
    """Over the last axis."""
    values: Floats = logits.astype(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        if activation == "Softmax":
            values = np.exp(values - values.max(axis=-1, keepdims=True))
            values /= values.sum(axis=-1, keepdims=True)
        elif activation == "Sigmoid":
            values = np.reciprocal(np.exp(-values) + np.float32(1))
    return values


def bounded(distance: Any) -> float:
    return min(max(float(distance), 0.0), 1.0) if np.isfinite(distance) else 1.0


def variation(first: Floats, second: Floats) -> Floats:
    """The share of probability that moved, over the last axis. Answers to texts of different lengths are
    compared at the positions that both have."""
    shared = tuple(map(slice, np.minimum(first.shape, second.shape)))
    moved: Floats = np.abs(first[shared] - second[shared]).sum(axis=-1) / 2
    return moved
