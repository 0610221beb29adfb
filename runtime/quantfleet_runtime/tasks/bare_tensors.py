"""Any ONNX model: tensors in, tensors out, judged by how far its outputs move."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.samples import DataNeeds, Label, Value
from quantfleet_runtime.core.tensors import Tensors, TensorSpec
from quantfleet_runtime.tasks.base import Answer, Encoded, Findings, Metric, Rows, Task
from quantfleet_runtime.tasks.metrics import of_classes
from quantfleet_runtime.tasks.scores import bounded
from quantfleet_runtime.tasks.settings import TaskSettings


class TensorsTask(Task):
    model_fields = ("output",)
    inputs = ()
    outputs = ()
    agreement_name = "outputSimilarity"
    classes_need_labels = True

    def __init__(self, settings: TaskSettings, folder: Path) -> None:
        super().__init__(settings, folder)
        # These go by the order of the scores, so logits will do.
        offered = of_classes(len(settings.labels), only=("accuracy", "top5", "macroF1"))
        self.metrics = {name: _of_output(metric) for name, metric in offered.items() if settings.labels}
        self.classes = settings.labels
        self.needs = DataNeeds(
            (),
            label="class" if settings.labels else None,
            classes=tuple(settings.labels),
            tensors={spec.name: len(spec.shape) for spec in settings.tensors},
            features=settings.tensors if all(len(spec.shape) < 3 for spec in settings.tensors) else (),
            takes_missing=settings.takes_missing,
        )

    def encode(self, inputs: Mapping[str, Value]) -> Encoded:
        specs, gaps = self.settings.tensors, self.settings.takes_missing
        return Encoded({s.name: _fitted(inputs.get(s.name), s, takes_missing=gaps) for s in specs})

    def decode(self, encoded: Encoded, outputs: Tensors) -> Answer:
        # Copied, or each answer would keep its whole batch alive.
        kept = {name: np.array(outputs[name]) for name in self.settings.outputs or outputs}
        return Answer({}, kept)

    def distance(self, reference: Answer, answer: Answer) -> float:
        """The worst output's, so that a large output cannot hide a small one that broke."""
        return max(_error(tensor, answer.detail[name]) for name, tensor in reference.detail.items())

    def tensors(self, answer: Answer) -> Tensors:
        return dict(answer.detail)

    def findings(self, answer: Answer) -> Findings:
        outputs = answer.detail.values() if self.classes else ()
        return frozenset((int(scores.argmax()), None) for scores in outputs)

    def describe(self, answer: Answer) -> str:
        return "".join(f"largest: {self.classes[c]}" for c, _ in self.findings(answer))


def _of_output(metric: Metric) -> Metric:
    """For a model whose one output may be a score for each class."""

    def rows(answers: Sequence[Answer], labels: Sequence[Label]) -> Rows:
        scores = (next(iter(answer.detail.values())) for answer in answers)
        return metric.rows([Answer({}, row.reshape(-1).astype(float)) for row in scores], labels)

    return replace(metric, rows=rows)


def _error(expected: NDArray[Any], actual: NDArray[Any]) -> float:
    if expected.shape != actual.shape:
        return 1.0
    if np.array_equal(expected, actual):
        return 0.0
    if expected.dtype.kind != "f":
        return float(np.mean(expected != actual))
    # Masks and log-probabilities hold infinities on purpose.
    compared = ~(np.isinf(expected) & (expected == actual))
    first, second = expected[compared].astype(np.float64), actual[compared].astype(np.float64)
    with np.errstate(all="ignore"):
        return bounded(np.linalg.norm(first - second) / np.linalg.norm(first))


def _fitted(value: Value | None, spec: TensorSpec, *, takes_missing: bool) -> NDArray[Any]:
    if not isinstance(value, np.ndarray):
        raise Failure(Cause.INVALID_DATA, f'the tensor "{spec.name}" is missing')
    if value.ndim != len(spec.shape) or any(
        size not in (-1, actual) for size, actual in zip(spec.shape[1:], value.shape[1:], strict=True)
    ):
        raise Failure(
            Cause.INVALID_DATA,
            f'the tensor "{spec.name}" has the shape {list(value.shape)}, and the model takes {spec.shape}',
        )
    wanted = np.dtype(spec.dtype)
    if wanted.kind == "O":
        return value.astype(object)
    if value.dtype.kind not in "biuf":
        raise Failure(Cause.INVALID_DATA, f'the tensor "{spec.name}" must hold numbers, not {value.dtype}')
    with np.errstate(all="ignore"):
        converted = value.astype(wanted, copy=False)
    present = converted[~np.isnan(converted)] if takes_missing else converted
    if not (np.isfinite(present).all() if wanted.kind == "f" else np.array_equal(converted, value)):
        raise Failure(
            Cause.INVALID_DATA,
            f'the tensor "{spec.name}" holds values that are not finite {spec.dtype} numbers',
        )
    return converted
