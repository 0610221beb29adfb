"""Every part of the answers that is judged by itself. The gate and the recipe search both ask here."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import Field

from quantfleet_api.schema import Record
from quantfleet_api.spec.gate import Gate
from quantfleet_runtime.gate.classes import ClassScores, judge_classes, judge_objects
from quantfleet_runtime.gate.criterion import Criterion, least_agreement
from quantfleet_runtime.gate.neighbors import Neighbors, judge_neighbors
from quantfleet_runtime.gate.outputs import OutputScores, judge_outputs
from quantfleet_runtime.gate.paired import Answered
from quantfleet_runtime.gate.part import Part, Result, explain, worst_first
from quantfleet_runtime.gate.significance import LEVEL
from quantfleet_runtime.gate.slices import Limit, SliceScores, judge_slices
from quantfleet_runtime.tasks.base import Task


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
    limit, allowed = gate.max_class_drop_points, 100 - gate.min_agreement_percent
    # An output that labels score is judged by its classes.
    by_classes = criterion.metric and rows.task.classes_need_labels
    outputs = [] if by_classes else judge_outputs(rows, limit, allowed)
    found = judge_labelled_parts(gate, criterion, rows, by_labels=by_labels, level=level)
    neighbors = judge_neighbors(rows, gate.min_neighbors_percent)
    judged = rows if by_labels and criterion.metric else replace(rows, labels=())
    objects = judge_objects(judged, limit, level) if rows.task.agreement_metric else None
    return found.model_copy(update={"outputs": outputs, "neighbors": neighbors, "objects": objects})


def judge_labelled_parts(
    gate: Gate, criterion: Criterion, rows: Answered, *, by_labels: bool = True, level: float = LEVEL
) -> Parts:
    """The parts that labels can judge, where there are any: classes and slices."""
    task, classes, slices = rows.task, [], []
    if criterion.metric or not task.classes_need_labels:
        judged = rows if by_labels and criterion.metric else replace(rows, labels=())
        classes = judge_classes(judged, gate.max_class_drop_points, level)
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
