"""Every part of the answers that is judged by itself. The gate and the recipe search both ask here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from quantfleet_api.schema import Record
from quantfleet_api.spec.gate import Gate
from quantfleet_runtime.core.samples import Label
from quantfleet_runtime.gate.classes import ClassScores, judge_classes, judge_objects
from quantfleet_runtime.gate.criterion import Criterion, least_agreement
from quantfleet_runtime.gate.neighbors import Neighbors, judge_neighbors
from quantfleet_runtime.gate.outputs import OutputScores, judge_outputs
from quantfleet_runtime.gate.paired import Paired
from quantfleet_runtime.gate.part import Part, Result, explain, worst_first
from quantfleet_runtime.gate.significance import LEVEL
from quantfleet_runtime.gate.slices import Limit, SliceScores, judge_slices
from quantfleet_runtime.tasks.base import Answer, Task


@dataclass(frozen=True)
class Answered:
    """Both models' answers to the same rows."""

    task: Task
    reference: Sequence[Answer]
    answers: Sequence[Answer]
    labels: Sequence[Label] = ()
    slices: Sequence[Mapping[str, str]] = ()

    def of_rows(self, rows: Sequence[int]) -> "Answered":
        columns: list[Sequence[Any]] = [self.reference, self.answers, self.labels, self.slices]
        return Answered(self.task, *([column[row] for row in rows] if column else () for column in columns))

    def agreement(self) -> Paired:
        return Paired.by_agreement(self.task, self.reference, self.answers)

    def scored_by(self, criterion: Criterion) -> Paired:
        if criterion.metric is None or not self.labels:
            return self.agreement()
        return Paired.by_labels(criterion.name, criterion.metric, self.reference, self.answers, self.labels)


class Parts(Record):
    classes: list[ClassScores] = Field(default_factory=list)
    slices: list[SliceScores] = Field(default_factory=list)
    outputs: list[OutputScores] = Field(default_factory=list)
    neighbors: Neighbors | None = None
    objects: ClassScores | None = None

    def reasons(self, result: Result) -> list[str]:
        """One clause for each kind of part."""
        return [reason for parts in self._kinds().values() if (reason := explain(parts, result))]

    def failed_names(self) -> list[str]:
        """As a sentence would name them, the worst of each kind first."""
        kinds = self._kinds().items()
        return [form.format(part.name) for form, parts in kinds for part in worst_first(parts, "failed")]

    def _kinds(self) -> dict[str, Sequence[Part]]:
        return {
            "{}": [self.objects] if self.objects else [],
            'the class "{}"': self.classes,
            'the slice "{}"': self.slices,
            'the output "{}"': self.outputs,
            "the nearest neighbors": [self.neighbors] if self.neighbors else [],
        }


def judge_parts(
    gate: Gate, criterion: Criterion, rows: Answered, *, by_labels: bool = True, level: float = LEVEL
) -> Parts:
    """Without `by_labels`, classes are judged by the float model's answers even where there are labels."""
    task, pair = rows.task, (rows.reference, rows.answers)
    limit, allowed = gate.max_class_drop_points, 100 - gate.min_agreement_percent
    # An output that labels score is judged by its classes.
    by_classes = criterion.metric and task.classes_need_labels
    outputs = [] if by_classes else judge_outputs(task, *pair, limit, allowed)
    found = judge_labelled_parts(gate, criterion, rows, by_labels=by_labels, level=level)
    neighbors = judge_neighbors(task, *pair, gate.min_neighbors_percent)
    labels = rows.labels if by_labels and criterion.metric else ()
    objects = judge_objects(task, *pair, labels, limit, level) if task.agreement_metric else None
    return found.model_copy(update={"outputs": outputs, "neighbors": neighbors, "objects": objects})


def judge_labelled_parts(
    gate: Gate, criterion: Criterion, rows: Answered, *, by_labels: bool = True, level: float = LEVEL
) -> Parts:
    """The parts that labels can judge, where there are any: classes and slices."""
    task, classes, slices = rows.task, [], []
    if criterion.metric or not task.classes_need_labels:
        labels = rows.labels if by_labels and criterion.metric else ()
        classes = judge_classes(task, rows.reference, rows.answers, labels, gate.max_class_drop_points, level)
    if any(rows.slices):
        paired = rows.scored_by(criterion)
        slices = judge_slices(paired, rows.slices, _slice_limit(gate, task, paired.labelled), level)
    return Parts(classes=classes, slices=slices)


def _slice_limit(gate: Gate, task: Task, labelled: bool) -> Limit:
    if (points := gate.max_class_drop_points) is not None:
        return Limit(points, f"gate.maxClassDropPoints allows a drop of {points:g}")
    if labelled:
        points = gate.max_drop_points
        return Limit(points, f"the limit for all rows is a drop of {points:g}", margin=points)
    least = least_agreement(gate, task)
    return Limit(100 - least, f"gate.minAgreementPercent asks for {least:g}")
