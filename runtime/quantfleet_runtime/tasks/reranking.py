"""How well a passage answers a query, from a cross-encoder."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from quantfleet_runtime.core.samples import PASSAGES, DataNeeds, Relevance, Value
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.tasks.base import Answer, Encoded
from quantfleet_runtime.tasks.ranking import best, ranking_metrics
from quantfleet_runtime.tasks.scores import bounded, probabilities, variation
from quantfleet_runtime.tasks.settings import TaskSettings
from quantfleet_runtime.tasks.text import Lengths, text_of
from quantfleet_runtime.tasks.text_classification import TextClassificationTask


class RerankingTask(TextClassificationTask):
    """A pair is asked and answered as in a regression, so that callers of one see no change. For a query
    with its passages, an answer's `detail` has each one's score."""

    model_fields = ("maxLength", "output")
    replaces = ("TextClassification",)

    def __init__(self, settings: TaskSettings, folder: Path) -> None:
        super().__init__(settings, folder)
        self.needs = DataNeeds(("text", "textPair"), label="number", passages="candidates")
        self.metrics_by_label = {dict: ranking_metrics(_rank, one_index=False)}

    def requests(self, inputs: Mapping[str, Value]) -> Sequence[Mapping[str, Value]]:
        if PASSAGES not in inputs:
            return [inputs]
        return [{"text": inputs["text"], "textPair": str(passage)} for passage in inputs[PASSAGES]]

    def encode(self, inputs: Mapping[str, Value]) -> Encoded:
        pairs = [
            (text_of(request, "text"), text_of(request, "textPair")) for request in self.requests(inputs)
        ]
        parts = [(pair, Encoded(*self.encoder.rows([pair]))) for pair in pairs]
        if PASSAGES not in inputs:
            return parts[0][1]
        # The most relevant passage and the least, so that calibration sees both ends of the scores.
        return Encoded(*self.encoder.rows([pairs[0], pairs[-1]]), parts)

    def decode(self, encoded: Encoded, outputs: Tensors) -> Answer:
        values = outputs[self.settings.outputs[0]].reshape(-1).astype(np.float32)
        # Of two classes, the second is the relevant one.
        is_logits = len(values) == 2 and self.settings.activation != "None"
        score = values[1] - values[0] if is_logits else values[-1]
        answer = Answer({"score": np.array(score, np.float32)}, float(score))
        if isinstance(lengths := encoded.context, Lengths):
            return replace(answer, tokens=sum(lengths.tokens), truncated=lengths.truncated)
        return answer

    def relevance(self, answer: Answer) -> float:
        """The score from 0 to 1."""
        activation = "None" if self.settings.activation == "None" else "Sigmoid"
        return float(probabilities(answer.outputs["score"], activation))

    def joined(self, answers: Sequence[Answer]) -> Answer:
        return Answer({}, np.array([answer.detail for answer in answers], np.float32))

    def agreement(self, reference: Answer, answer: Answer) -> float:
        if not np.ndim(reference.detail):
            return super().agreement(reference, answer)
        return float(np.isfinite(answer.detail).all() and reference.detail.argmax() == answer.detail.argmax())

    def distance(self, reference: Answer, answer: Answer) -> float:
        if not np.ndim(reference.detail):
            return super().distance(reference, answer)
        if self.settings.activation == "None":
            return bounded(2 * variation(reference.detail, answer.detail))
        return bounded(variation(probabilities(reference.detail), probabilities(answer.detail)))

    def describe(self, answer: Answer) -> str:
        if not np.ndim(answer.detail):
            return super().describe(answer)
        return f"passage {answer.detail.argmax() + 1} first ({answer.detail.max():.3g})"


def _rank(answers: Sequence[Answer], labels: Sequence[Relevance]) -> Iterator[list[str]]:
    return (best(list(label), answer.detail) for answer, label in zip(answers, labels, strict=True))
