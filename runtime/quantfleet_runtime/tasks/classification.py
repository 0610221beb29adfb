"""What text and image classifiers share: a label and its probability, or one number."""

from typing import Literal

import numpy as np

from quantfleet_runtime.core.tensors import Tensors, TensorSpec
from quantfleet_runtime.tasks import metrics
from quantfleet_runtime.tasks.base import Answer, Encoded, Findings, Metric, Task
from quantfleet_runtime.tasks.scores import bounded, probabilities, variation
from quantfleet_runtime.tasks.settings import TaskSettings

_LABEL = TensorSpec(name="label", dtype="object", shape=[-1])
_SCORE = TensorSpec(name="score", dtype="float32", shape=[-1])

_SMALLEST_SCALE = 0.1
"""A regression's error is relative to its answer, or to this near zero, where any error would be huge."""
_THRESHOLD = 0.5
"""Above it, a label of a multi-label model applies."""


class Classifier(Task):
    def __init__(self, settings: TaskSettings) -> None:
        self.settings = settings
        self.name = settings.task
        self.fixed_batch_size = settings.fixed_batch_size
        self.outputs = [_LABEL, _SCORE] if settings.labels else [_SCORE]
        self.metrics = _metrics(len(settings.labels))
        self.classes = settings.labels
        self.multi_label = settings.multi_label

    @property
    def label_kind(self) -> Literal["class", "number"]:
        return "class" if self.settings.labels else "number"

    def decode(self, encoded: Encoded, outputs: Tensors) -> Answer:
        logits = outputs[self.settings.outputs[0]].reshape(-1)
        if not self.settings.labels:
            return Answer({"score": np.array(logits[0], np.float32)}, float(logits[0]))
        scores = probabilities(logits, self.settings.activation)
        if len(scores) == 1:  # A binary classifier that gives the second class's probability alone.
            scores = np.array([1 - scores[0], scores[0]], np.float32)
        best = int(scores.argmax())
        label = np.array(self.settings.labels[best], object)
        return Answer({"label": label, "score": np.array(scores[best], np.float32)}, scores)

    def agreement(self, reference: Answer, answer: Answer) -> float:
        if not self.settings.labels:
            return 1 - self.distance(reference, answer)
        first, second = reference.detail, answer.detail
        same = np.isfinite(first).all() and np.isfinite(second).all() and first.argmax() == second.argmax()
        if self.settings.multi_label:
            same = same and np.array_equal(first > _THRESHOLD, second > _THRESHOLD)
        return float(same)

    def distance(self, reference: Answer, answer: Answer) -> float:
        first, second = reference.detail, answer.detail
        if not self.settings.labels:
            return bounded(abs(first - second) / max(abs(first), _SMALLEST_SCALE))
        if self.settings.multi_label:
            return bounded(np.abs(first - second).max())
        return bounded(variation(first, second))

    def findings(self, answer: Answer) -> Findings:
        named = np.flatnonzero(answer.detail > _THRESHOLD) if self.multi_label else [answer.detail.argmax()]
        return frozenset((int(index), None) for index in named)

    def describe(self, answer: Answer) -> str:
        if not self.classes:
            return super().describe(answer)
        named = sorted(index for index, _ in self.findings(answer))
        return (
            ", ".join(f"{self.classes[index]} ({answer.detail[index]:.2f})" for index in named) or "no label"
        )


def _metrics(classes: int) -> dict[str, Metric]:
    if not classes:
        return metrics.correlations(lambda answer: float(answer.detail))
    return {
        "accuracy": metrics.top_k(1),
        "top1": metrics.top_k(1),
        **({"top5": metrics.top_k(5)} if classes > 5 else {}),
        "f1": metrics.of_predictions(metrics.binary_f1 if classes == 2 else metrics.macro_f1),
        "macroF1": metrics.of_predictions(metrics.macro_f1),
        "matthews": metrics.of_predictions(metrics.matthews),
    }
