"""A vector for a text, pooled as sentence-transformers pools it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import Pooling
from quantfleet_runtime.core.samples import DataNeeds, Value
from quantfleet_runtime.core.tensors import Tensors, TensorSpec
from quantfleet_runtime.tasks.base import Answer, Encoded
from quantfleet_runtime.tasks.metrics import correlations
from quantfleet_runtime.tasks.scores import Floats, bounded
from quantfleet_runtime.tasks.settings import EmbeddingSettings, TaskSettings
from quantfleet_runtime.tasks.text import TextTask, text_input, text_of

_POOLS: dict[Pooling, Callable[[Floats], Any]] = {
    "CLS": lambda tokens: tokens[0],
    "Max": lambda tokens: tokens.max(axis=0),
    "Mean": lambda tokens: tokens.mean(axis=0),
    "MeanSqrtLength": lambda tokens: tokens.sum(axis=0) / np.sqrt(len(tokens)),
    "WeightedMean": lambda tokens: np.average(tokens, axis=0, weights=np.arange(1, len(tokens) + 1)),
    "LastToken": lambda tokens: tokens[-1],
}


class EmbeddingTask(TextTask):
    """A sample with `textPair` takes two rows, whose cosine is scored against its label."""

    inputs = (text_input("text"),)
    outputs = (TensorSpec(name="embedding", dtype="float32", shape=[-1, -1]),)
    needs = DataNeeds(("text",), ("textPair",), "number")
    agreement_name = "cosine"

    def __init__(self, settings: TaskSettings, folder: Path) -> None:
        super().__init__(settings, folder)
        self.metrics = correlations(_similarity)
        self._embedding = settings.embedding or EmbeddingSettings()

    @cached_property
    def _weights(self) -> dict[str, Floats]:
        names = [name for layer in self._embedding.dense for name in (layer.weight, layer.bias) if name]
        return {name: np.load(self.folder / Path(name).name) for name in names}

    def load(self) -> None:
        super().load()
        _ = self._weights

    def encode(self, inputs: Mapping[str, Value]) -> Encoded:
        roles = ("text", "textPair") if "textPair" in inputs else ("text",)
        texts = [(self._embedding.prompt + text_of(inputs, role)).strip() for role in roles]
        rows = [(text.lower() if self._embedding.lower_case else text,) for text in texts]
        return Encoded(*self.encoder.rows(rows))

    def decode(self, encoded: Encoded, outputs: Tensors) -> Answer:
        rows = zip(outputs[self.settings.outputs[0]], encoded.context, strict=True)
        vectors = np.stack([self._vector(row, length) for row, length in rows])
        return Answer({"embedding": vectors[0]}, vectors)

    def _vector(self, row: NDArray[Any], length: int) -> Floats:
        vector = row.astype(np.float32)
        if row.ndim == 2:
            vector = np.concatenate([_POOLS[mode](vector[:length]) for mode in self._embedding.pooling])
            for layer in self._embedding.dense:
                vector = self._weights[layer.weight] @ vector + (
                    self._weights[layer.bias] if layer.bias else 0
                )
                vector = np.tanh(vector) if layer.tanh else vector
        if self._embedding.normalize:
            vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
        return vector.astype(np.float32)

    def agreement(self, reference: Answer, answer: Answer) -> float:
        return 1 - self.distance(reference, answer)

    def distance(self, reference: Answer, answer: Answer) -> float:
        if np.array_equal(reference.detail, answer.detail):
            return 0.0
        pairs = zip(reference.detail, answer.detail, strict=False)  # One may be of a single text.
        return bounded(1 - np.mean([_cosine(first, second) for first, second in pairs]))

    def vectors(self, answer: Answer) -> Sequence[NDArray[Any]]:
        return list(answer.detail)


def _cosine(first: Floats, second: Floats) -> float:
    a, b = first.astype(np.float64), second.astype(np.float64)
    with np.errstate(all="ignore"):
        return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b)))


def _similarity(answer: Answer) -> float:
    if len(answer.detail) != 2:
        raise Failure(
            Cause.INVALID_DATA,
            "an embedding model is scored on pairs of texts, and this data has single texts; "
            "set columns.textPair",
        )
    return _cosine(*answer.detail)
