"""Which outputs a request wants, and in what form: by name, `topK`, thresholds, or Triton's classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.serving.errors import invalid, too_large
from quantfleet_runtime.serving.signature import Signature
from quantfleet_runtime.tasks.base import Answer, Task
from quantfleet_runtime.tasks.classification import Classifier
from quantfleet_runtime.tasks.object_detection import OVERLAP_THRESHOLD, SCORE_THRESHOLD

TOP_K = "topK"
THRESHOLDS = (SCORE_THRESHOLD, OVERLAP_THRESHOLD)
LISTS = ("labels", "scores")
"""Outputs that hold a list for each row. Short ones are filled up with "" and 0."""

_MOST_ENTRIES = 1 << 20
"""Each is a Python string, and a small request could ask for a thousand classes of 65,536 rows."""


@dataclass(frozen=True)
class Wanted:
    names: Sequence[str] = ()
    """All outputs if empty."""
    top_k: int | None = None
    classification: Mapping[str, int] = field(default_factory=dict)
    """By output: how many of its largest values to give, as text."""
    thresholds: Mapping[str, float] = field(default_factory=dict)


EVERYTHING = Wanted()


class Selection:
    def __init__(self, task: Task, signature: Signature) -> None:
        self._signature = signature
        self._classifier = task if isinstance(task, Classifier) and task.classes else None
        self._classes = task.classes
        self._detection = task.settings.detection

    def check(self, wanted: Wanted, rows: int, *, for_task: bool) -> None:
        """Before the model runs."""
        names = wanted.names
        for name, value in wanted.thresholds.items():
            if not (for_task and self._detection):
                raise invalid(f"{name} applies only to an image that is sent to a detector; remove it")
            if not 0 <= value <= 1:
                raise invalid(f"{name} must be a number from 0 to 1")
        if counts := [*wanted.classification.values(), *([] if wanted.top_k is None else [wanted.top_k])]:
            if min(counts) < 1:
                raise invalid(f"{TOP_K} and classification must be whole numbers from 1")
            if for_task and not self._classifier:
                raise invalid(f"{TOP_K} and classification need a model that names a class; remove them")
            if for_task:
                _require_few(rows * min(max(counts), len(self._classes)))
        if wanted.top_k is not None:
            if not for_task:
                raise invalid(f"{TOP_K} does not apply to tensors; set an output's classification parameter")
            names = [name for name in names if name not in LISTS]
        self._signature.check_outputs(names, for_task=for_task)

    def options(self, wanted: Wanted) -> Tensors:
        """What the task gets beside each sample's inputs."""
        own = {SCORE_THRESHOLD: self._detection.score_threshold} if self._detection else {}
        return {name: np.array(value) for name, value in {**own, **wanted.thresholds}.items()}

    def of_answers(self, answers: Sequence[Answer], wanted: Wanted) -> Tensors:
        rows = [answer.outputs for answer in answers]
        if wanted.top_k and (classifier := self._classifier):
            rows = [answer.outputs | classifier.top(answer.detail, wanted.top_k) for answer in answers]
        outputs = {name: _stacked(name, [row[name] for row in rows]) for name in wanted.names or rows[0]}
        for name, count in wanted.classification.items():
            outputs[name] = _classified(np.stack([answer.detail for answer in answers]), count, self._classes)
        return outputs

    def of_tensors(self, outputs: Tensors, wanted: Wanted, *, has_batch_axis: bool) -> Tensors:
        """`outputs` have the batch first."""
        chosen = self._signature.callers_layout(outputs)
        for name, count in wanted.classification.items():
            if (tensor := outputs[name]).dtype.kind not in "iuf":
                raise invalid(f"output {name!r} holds no numbers, so it has no classification")
            values = tensor.reshape(len(tensor) if has_batch_axis else 1, -1)
            _require_few(len(values) * min(count, values.shape[1]))
            is_scores = name in self._signature.answering_outputs and values.shape[1] == len(self._classes)
            texts = _classified(values, count, self._classes if is_scores else ())
            chosen = chosen | {name: texts if has_batch_axis else texts[0]}
        return {name: chosen[name] for name in wanted.names} if wanted.names else chosen


def _require_few(entries: int) -> None:
    if entries > _MOST_ENTRIES:
        raise too_large(
            f"the answer would name over {_MOST_ENTRIES} classes; ask for fewer, or send fewer rows"
        )


def _stacked(name: str, rows: list[NDArray[Any]]) -> NDArray[Any]:
    if name not in LISTS:
        return rows[0][None] if len(rows) == 1 else np.stack(rows)
    # Never empty, which not every client can read.
    filled = np.full((len(rows), max(1, *map(len, rows))), "" if name == "labels" else 0, rows[0].dtype)
    for target, row in zip(filled, rows, strict=True):
        target[: len(row)] = row
    return filled


def _classified(values: NDArray[Any], count: int, classes: Sequence[str]) -> NDArray[Any]:
    """As Triton writes them: VALUE:INDEX, then :LABEL if the class has a name."""

    def text(value: float, index: int) -> str:
        label = f":{classes[index]}" if classes and classes[index] != str(index) else ""
        return f"{value:f}:{index}{label}" if isinstance(value, float) else f"{value}:{index}{label}"

    # Inverting the bits reverses the order of integers, where negation would overflow.
    order = np.argsort(-values if values.dtype.kind == "f" else ~values, kind="stable")[:, :count]
    best = zip(np.take_along_axis(values, order, axis=1).tolist(), order.tolist(), strict=True)
    return np.array([list(map(text, *row)) for row in best], object)
