"""A vector for a text, pooled as sentence-transformers pools it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.samples import PASSAGES, DataNeeds, Relevance, Value
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.tasks.base import Answer, Encoded
from quantfleet_runtime.tasks.metrics import correlations
from quantfleet_runtime.tasks.ranking import best, ranking_metrics
from quantfleet_runtime.tasks.scores import Floats
from quantfleet_runtime.tasks.settings import EmbeddingSettings, TaskSettings
from quantfleet_runtime.tasks.text import Lengths, TextTask, text_input, text_of
from quantfleet_runtime.tasks.vectors import VectorTask, cosine, normalized, pooled

PROMPT = "promptName"
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
"""sentence-transformers takes the first of these that a model has."""
_QUERIES_AT_ONCE = 250


class EmbeddingTask(TextTask, VectorTask):
    """An answer's `detail` has a vector for each text: one, a pair, or a query and its passages."""

    auto_class = "AutoModel"
    exported = ("last_hidden_state",)
    model_fields = ("maxLength", "pooling", "normalize", "prompts", "output")
    inputs = (text_input("text"), text_input(PROMPT))
    options = (PROMPT,)
    needs = DataNeeds(("text",), ("textPair",), "number", passages="index")

    def __init__(self, settings: TaskSettings, folder: Path) -> None:
        super().__init__(settings, folder)
        self.metrics = correlations(_similarity)
        self.metrics_by_label = {dict: ranking_metrics(self._search, one_index=True)}
        self._embedding = embedding = settings.embedding or EmbeddingSettings()
        own = embedding.prompts
        document = next((own[name] for name in _DOCUMENT_PROMPTS if name in own), embedding.prompt)
        self._prompts = {"query": embedding.prompt, **dict.fromkeys(_DOCUMENT_PROMPTS[:2], document), **own}

    @cached_property
    def _weights(self) -> dict[str, Floats]:
        names = [name for layer in self._embedding.dense for name in (layer.weight, layer.bias) if name]
        return {name: np.load(self.folder / Path(name).name) for name in names}

    def load(self) -> None:
        super().load()
        _ = self._weights

    def encode(self, inputs: Mapping[str, Value]) -> Encoded:
        if PASSAGES in inputs:
            rows = [self._row(request, "text") for request in self.requests(inputs)]
            parts = [(row, Encoded(*self.encoder.rows([row]))) for row in rows]
            return Encoded(*self.encoder.rows(rows[:2]), parts)
        roles = ("text", "textPair") if "textPair" in inputs else ("text",)
        return Encoded(*self.encoder.rows([self._row(inputs, role) for role in roles]))

    def _row(self, inputs: Mapping[str, Value], role: str) -> tuple[str]:
        name = text_of(inputs, PROMPT) if PROMPT in inputs else ""
        if name and name not in self._prompts:
            message = f'the model has no prompt "{name[:60]}"; choose one of {", ".join(self._prompts)}'
            raise Failure(Cause.INVALID_DATA, message)
        text = (self._prompts.get(name, self._embedding.prompt) + text_of(inputs, role)).strip()
        return (text.lower() if self._embedding.lower_case else text,)

    def requests(self, inputs: Mapping[str, Value]) -> Sequence[Mapping[str, Value]]:
        if PASSAGES not in inputs:
            return [inputs]
        documents = ({"text": str(passage), PROMPT: "document"} for passage in inputs[PASSAGES])
        return [{"text": inputs["text"], PROMPT: "query"}, *documents]

    def joined(self, answers: Sequence[Answer]) -> Answer:
        return Answer(answers[0].outputs, np.concatenate([answer.detail for answer in answers]))

    def _search(self, answers: Sequence[Answer], labels: Sequence[Relevance]) -> Iterator[list[str]]:
        index: dict[str, Floats] = {}
        for answer, label in zip(answers, labels, strict=True):
            index.update(zip(label, answer.detail[1:], strict=True))
        ids, passages = list(index), np.stack(list(index.values()))
        if not self._embedding.dot_product:
            passages = normalized(passages)
        for start in range(0, len(answers), _QUERIES_AT_ONCE):
            queries = np.stack([answer.detail[0] for answer in answers[start : start + _QUERIES_AT_ONCE]])
            yield from (best(ids, scores) for scores in queries @ passages.T)

    def decode(self, encoded: Encoded, outputs: Tensors) -> Answer:
        lengths: Lengths = encoded.context
        rows = zip(outputs[self.settings.outputs[0]], lengths.tokens, strict=True)
        vectors = np.stack([self._vector(row, length) for row, length in rows])
        return Answer({"embedding": vectors[0]}, vectors, sum(lengths.tokens), lengths.truncated)

    def _vector(self, row: NDArray[Any], length: int) -> Floats:
        vector = row.astype(np.float32)
        if row.ndim == 2:
            vector = pooled(vector[:length], self._embedding.pooling)
            for layer in self._embedding.dense:
                vector = self._weights[layer.weight] @ vector + (
                    self._weights[layer.bias] if layer.bias else 0
                )
                vector = np.tanh(vector) if layer.tanh else vector
        if self._embedding.normalize:
            vector = normalized(vector)
        return vector.astype(np.float32)


def _similarity(answer: Answer) -> float:
    if len(answer.detail) != 2:
        raise Failure(
            Cause.INVALID_DATA,
            "an embedding model is scored on pairs of texts, and this data has single texts; "
            "set columns.textPair",
        )
    return cosine(*answer.detail)
