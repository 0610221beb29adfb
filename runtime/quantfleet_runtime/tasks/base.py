"""What every task provides. The gate and the server both go through it, so they cannot disagree."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.core.samples import DataNeeds, Label, Value
from quantfleet_runtime.core.tensors import Tensors, TensorSpec
from quantfleet_runtime.tasks.settings import TaskSettings

Rows = NDArray[np.float64]

Findings = frozenset[tuple[int, Hashable]]
"""The classes that an answer names, by index, each with its place in the input if it has one."""


@dataclass(frozen=True)
class Encoded:
    """One sample as the model's inputs. A long document may take several rows of the batch axis."""

    tensors: Tensors
    context: Any = None
    """Whatever `decode` needs besides the outputs, such as character offsets."""
    parts: Sequence[tuple[Hashable, "Encoded"]] = ()
    """For a row that takes a caller several requests: each of them, after a key that equal requests
    share. `tensors` then holds only the first few, to calibrate and to time with."""


@dataclass(frozen=True)
class Answer:
    outputs: Tensors
    """What a caller gets, shaped as in `Task.outputs` without the batch axis."""
    detail: Any = None
    """What metrics and comparisons need besides, such as every class's probability."""
    tokens: int = 0
    """How many the model read, for the protocols that report it."""
    truncated: bool = False


@dataclass(frozen=True)
class Metric:
    """A score in two steps, so that the gate can resample rows for a confidence interval."""

    rows: Callable[[Sequence[Answer], Sequence[Label]], Rows]
    """One row of statistics per sample."""
    score: Callable[[Rows], float]
    """Percent; higher is better."""
    chance: Callable[[Sequence[Label]], float] = lambda labels: 0.0
    """What a model that ignores its input would score."""
    needs: str = "single labels"
    """The rows that it scores, in a few words."""
    searches: bool = False
    """Whether a row's score, from 0 to 1, comes from ranking passages for its query."""
    by_class: Callable[[Rows], Rows] | None = None
    """Where the score is a mean over classes: each one's, or NaN."""
    sound_above: float | None = None
    """Where good models score far from 100: the least that shows that the labels fit the model."""


class Task(ABC):
    """Safe to call from several threads. Needs neither torch nor transformers."""

    auto_class: ClassVar[str] = ""
    """The class of transformers that loads such a model. Empty if it must come as an ONNX file."""
    exported: ClassVar[tuple[str, ...]] = ("logits",)
    """The outputs that are kept of that model."""
    model_fields: ClassVar[tuple[str, ...]] = ()
    """The fields of `spec.model` that apply to it, among those that do not apply to every task."""
    replaces: ClassVar[tuple[str, ...]] = ()
    """Tasks whose artifacts it can read too, so that they serve as a baseline."""

    needs: DataNeeds
    inputs: Sequence[TensorSpec]
    """The raw inputs that the server takes (text, image); empty for a model of bare tensors. Those in
    `needs.optional_roles` or `options` may be left out."""
    options: Sequence[str] = ()
    """Inputs that a request may give, and that data does not."""
    outputs: Sequence[TensorSpec]
    """The answers that the server gives for raw inputs (label, score)."""
    metrics: Mapping[str, Metric]
    """Scores against labels. The first is the default."""
    metrics_by_label: Mapping[type, Mapping[str, Metric]] = {}
    """In their place, where the rows' labels are lists or dicts."""
    pad_values: Mapping[str, int] = {}
    """The model inputs that may be padded on the right, and with what. Where it is empty, only samples
    of equal shapes can share a batch."""
    mask_input: str | None = None
    """The model input that is 0 on padding."""
    agreement_name: str = "agreement"
    usual_agreement_percent: float | None = None
    """In place of the default of gate.minAgreementPercent."""
    agreement_metric: Metric | None = None
    """Scores agreement over all rows, with the float model's answers `as_label`, in place of their mean."""
    classes: Sequence[str] = ()
    """What `findings` can name. The gate judges each by itself."""
    classes_need_labels: bool = False
    """Whether only labels in the data show that the output is a score for each class."""
    multi_label: bool = False
    """Whether an answer names any number of classes. A row's label may give only one of them."""

    def __init__(self, settings: TaskSettings, folder: Path) -> None:
        self.settings, self.folder, self.name = settings, folder, settings.task
        self.fixed_batch_size = settings.fixed_batch_size
        """1 for a graph that takes one row at a time, which its input shapes show too."""

    def load(self) -> None:  # noqa: B027
        """Reads the files that `encode` and `decode` would otherwise read on first use."""

    @abstractmethod
    def encode(self, inputs: Mapping[str, Value]) -> Encoded:
        """Raises `Failure` (InvalidData or LimitExceeded) for input that a caller got wrong."""

    @abstractmethod
    def decode(self, encoded: Encoded, outputs: Tensors) -> Answer:
        """`outputs` holds this sample's rows alone, possibly with padding on the right."""

    def requests(self, inputs: Mapping[str, Value]) -> Sequence[Mapping[str, Value]]:
        """What a caller would send for a row of data."""
        return [inputs]

    def joined(self, answers: Sequence[Answer]) -> Answer:
        """The answer to a row, from those to its `requests`."""
        return answers[0]

    def metrics_for(self, label: Label | None) -> Mapping[str, Metric]:
        """For rows whose labels are of this one's kind."""
        return self.metrics_by_label.get(type(label), self.metrics)

    def agreement(self, reference: Answer, answer: Answer) -> float:
        """From 0 to 1: whether a user would call the two answers the same. The score without labels.
        By default it follows `distance`, which suits answers that are only numbers."""
        return 1 - self.distance(reference, answer)

    @abstractmethod
    def distance(self, reference: Answer, answer: Answer) -> float:
        """From 0 (equal) to 1 (unrelated, or not finite), and smooth: for self-checks and for tuning.
        The answers may be to different inputs."""

    def findings(self, answer: Answer) -> Findings:
        return frozenset()

    def expected_findings(self, label: Label) -> Findings:
        indices = label if isinstance(label, list) else [label]
        return frozenset((index, None) for index in indices if isinstance(index, int))

    def compared(
        self, reference: Answer, answer: Answer, label: Label | None
    ) -> tuple[Findings, Findings, Findings]:
        """Those of the truth and of both answers, with the same place for the same thing. Without a label,
        `reference` is the truth."""
        before = self.findings(reference)
        return before if label is None else self.expected_findings(label), before, self.findings(answer)

    def as_label(self, answer: Answer) -> Label:
        raise NotImplementedError

    def vectors(self, answer: Answer) -> Sequence[NDArray[Any]]:
        """What users search by nearness, so that the gate can check the neighbors."""
        return ()

    def tensors(self, answer: Answer) -> Tensors:
        """Outputs whose meaning is unknown, so that the gate must judge each channel."""
        return {}

    def describe(self, answer: Answer) -> str:
        """The answer in a few words, for the report. Empty where it is only numbers."""
        values = (value.item() for value in answer.outputs.values() if not value.ndim)
        return ", ".join(f"{value:.3g}" if isinstance(value, float) else str(value) for value in values)

    def describe_label(self, label: Label) -> str:
        if isinstance(label, dict):
            return f"relevant: {sum(grade > 0 for grade in label.values())} of its passages"
        if isinstance(label, list):
            parts = (one["index"] if isinstance(one, dict) else one for one in label)
            return ", ".join(one if isinstance(one, str) else self.describe_label(one) for one in parts)
        return self.classes[label] if self.classes and isinstance(label, int) else f"{label:g}"
