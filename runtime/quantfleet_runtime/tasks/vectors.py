"""What embeddings of texts and of pictures share: pooling, and comparing by the cosine."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_api.spec.model import Pooling
from quantfleet_runtime.core.tensors import TensorSpec
from quantfleet_runtime.tasks.base import Answer, Task
from quantfleet_runtime.tasks.scores import Floats, bounded

_POOLS: dict[Pooling, Callable[[Floats], Any]] = {
    "CLS": lambda tokens: tokens[0],
    "Max": lambda tokens: tokens.max(axis=0),
    "Mean": lambda tokens: tokens.mean(axis=0),
    "MeanSqrtLength": lambda tokens: tokens.sum(axis=0) / np.sqrt(len(tokens)),
    "WeightedMean": lambda tokens: np.average(tokens, axis=0, weights=np.arange(1, len(tokens) + 1)),
    "LastToken": lambda tokens: tokens[-1],
}


class VectorTask(Task):
    """An answer's `detail` has a row for each vector."""

    outputs = (TensorSpec(name="embedding", dtype="float32", shape=[-1, -1]),)
    agreement_name = "cosine"

    def distance(self, reference: Answer, answer: Answer) -> float:
        if np.array_equal(reference.detail, answer.detail):
            return 0.0
        pairs = zip(reference.detail, answer.detail, strict=False)  # One may be of a single text.
        return bounded(1 - np.mean([cosine(first, second) for first, second in pairs]))

    def vectors(self, answer: Answer) -> Sequence[NDArray[Any]]:
        return list(answer.detail)


def pooled(tokens: Floats, modes: Sequence[Pooling]) -> Floats:
    return np.concatenate([_POOLS[mode](tokens) for mode in modes])


def normalized(vectors: Floats) -> Floats:
    """Along the last axis."""
    unit: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return unit


def cosine(first: Floats, second: Floats) -> float:
    a, b = first.astype(np.float64), second.astype(np.float64)
    with np.errstate(all="ignore"):
        return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b)))
