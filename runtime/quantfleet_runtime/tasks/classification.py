"""What text and image classifiers share: a label and its probability, several labels, or numbers."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.core.samples import DataNeeds
from quantfleet_runtime.core.tensors import Tensors, TensorSpec
from quantfleet_runtime.tasks import metrics, several_labels
from quantfleet_runtime.tasks.base import Answer, Encoded, Findings, Task
from quantfleet_runtime.tasks.scores import Floats, bounded, probabilities, variation
from quantfleet_runtime.tasks.settings import TaskSettings
from quantfleet_runtime.tasks.several_labels import THRESHOLD

_LABEL = TensorSpec(name="label", dtype="object", shape=[-1])
_SCORE = TensorSpec(name="score", dtype="float32", shape=[-1])
_LISTS = (
    TensorSpec(name="labels", dtype="object", shape=[-1, -1]),
    TensorSpec(name="scores", dtype="float32", shape=[-1, -1]),
)

_SMALLEST_SCALE = 0.1
"""A regression's error is relative to its answer, or to this near zero, where any error would be huge."""


class Classifier(Task):
    roles: ClassVar[tuple[str, ...]]
    optional_roles: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: TaskSettings, folder: Path) -> None:
        super().__init__(settings, folder)
        if settings.labels:
            self.outputs, self.metrics = [_LABEL, _SCORE], metrics.of_classes(len(settings.labels))
        else:
            self.outputs, self.metrics = [_SCORE], metrics.correlations(lambda answer: float(answer.detail))
        self.classes = settings.labels
        self.multi_label = settings.multi_label
        if settings.multi_label:
            of_sets = several_labels.f1_of_sets(len(settings.labels))
            self.outputs = [*self.outputs, *_LISTS]
            self.metrics = {**self.metrics, "microF1": of_sets["microF1"]}
            self.metrics_by_label = {list: of_sets}
        elif settings.quantities:
            self.outputs, self.metrics = _LISTS, several_labels.mean_correlations(len(settings.quantities))
        self.needs = DataNeeds(
            self.roles,
            self.optional_roles,
            label="class" if settings.labels else "number",
            classes=tuple(settings.labels or settings.quantities),
            several=settings.multi_label or bool(settings.quantities),
        )

    def decode(self, encoded: Encoded, outputs: Tensors) -> Answer:
        logits = outputs[self.settings.outputs[0]].reshape(-1)
        if names := self.settings.quantities:
            values = logits.astype(np.float32)
            return Answer({"labels": np.array(names, object), "scores": values}, values)
        if not self.settings.labels:
            return Answer({"score": np.array(logits[0], np.float32)}, float(logits[0]))
        scores = probabilities(logits, self.settings.activation)
        if len(scores) == 1:  # A binary classifier that gives the second class's probability alone.
            scores = np.array([1 - scores[0], scores[0]], np.float32)
        best = int(scores.argmax())
        label = np.array(self.settings.labels[best], object)
        applying = self.top(scores, int((scores > THRESHOLD).sum())) if self.multi_label else {}
        return Answer({"label": label, "score": np.array(scores[best], np.float32), **applying}, scores)

    def top(self, scores: Floats, count: int) -> Tensors:
        """The `count` likeliest classes, the best first."""
        order: NDArray[Any] = np.argsort(-scores, kind="stable")[:count]
        return {"labels": np.array([self.classes[index] for index in order], object), "scores": scores[order]}

    def agreement(self, reference: Answer, answer: Answer) -> float:
        if not self.settings.labels:
            return 1 - self.distance(reference, answer)
        first, second = reference.detail, answer.detail
        same = np.isfinite(first).all() and np.isfinite(second).all() and first.argmax() == second.argmax()
        if self.settings.multi_label:
            same = same and np.array_equal(first > THRESHOLD, second > THRESHOLD)
        return float(same)

    def distance(self, reference: Answer, answer: Answer) -> float:
        first, second = reference.detail, answer.detail
        if not self.settings.labels:
            # The worst output's, so that the others cannot hide one that broke.
            return bounded(np.max(np.abs(first - second) / np.maximum(np.abs(first), _SMALLEST_SCALE)))
        if self.settings.multi_label:
            return bounded(np.abs(first - second).max())
        return bounded(variation(first, second))

    def findings(self, answer: Answer) -> Findings:
        named = np.flatnonzero(answer.detail > THRESHOLD) if self.multi_label else [answer.detail.argmax()]
        return frozenset((int(index), None) for index in named)

    def tensors(self, answer: Answer) -> Tensors:
        return {"scores": answer.detail[None]} if self.settings.quantities else {}

    def describe(self, answer: Answer) -> str:
        if self.settings.quantities:
            return ", ".join(f"{value:.3g}" for value in answer.detail)
        if not self.classes:
            return super().describe(answer)
        named = sorted(index for index, _ in self.findings(answer))
        return (
            ", ".join(f"{self.classes[index]} ({answer.detail[index]:.2f})" for index in named) or "no label"
        )
