"""The rows whose answers changed most, for the report. They are the user's data."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from quantfleet_api.schema import Record
from quantfleet_runtime.core.samples import Sample, Value
from quantfleet_runtime.gate.outputs import Scales
from quantfleet_runtime.gate.paired import Answered
from quantfleet_runtime.gate.parts import Parts
from quantfleet_runtime.report import drawing
from quantfleet_runtime.tasks.object_detection import ObjectDetectionTask

_ROWS = 12
_CHARACTERS = 300


class ChangedRow(Record):
    origin: str
    inputs: dict[str, str] = Field(default_factory=dict)
    """By role: a text's beginning, or a tensor's shape."""
    thumbnail: str | None = None
    """A JPEG in base64."""
    drawings: list[str] | None = None
    """For a detector, likewise: the picture with the float model's boxes, and with the quantized one's."""
    label: str | None = None
    float_answer: str = Field(alias="float")
    quantized: str
    distance: float


def most_changed(rows: Answered, parts: Parts) -> dict[int, float]:
    """By row: how far its answer moved. Changed answers of a failed class or slice come first."""
    task, scales = rows.task, Scales(rows.task, rows.reference)
    classes = {index for index, part in enumerate(parts.classes) if part.result == "failed"}
    slices = {(part.column, part.value) for part in parts.slices if part.result == "failed"}
    distances = [scales.distance(row, answer) for row, answer in enumerate(rows.answers)]

    def rank(row: int) -> tuple[bool, bool, bool, float]:
        before, after = rows.reference[row], rows.answers[row]
        changed = task.agreement(before, after) < 1
        blamed = False
        if classes:
            _, old, new = task.compared(before, after, None)
            blamed = any(index in classes for index, _ in old ^ new)
        blamed |= bool(slices and slices & set(rows.slices[row].items()))
        was_right = bool(rows.labels and task.classes) and (
            task.expected_findings(rows.labels[row]) == task.findings(before)
        )
        return changed and blamed, changed, was_right, distances[row]

    moved = [row for row, distance in enumerate(distances) if distance > 0]
    return {row: distances[row] for row in sorted(moved, key=rank, reverse=True)[:_ROWS]}


def show(rows: Answered, distances: dict[int, float], samples: Sequence[Sample]) -> list[ChangedRow]:
    """`samples` are the rows of `distances`, in its order."""
    task, shown = rows.task, []
    for (row, distance), sample in zip(distances.items(), samples, strict=True):
        picture = next((value for value in sample.inputs.values() if isinstance(value, bytes)), None)
        shown.append(
            ChangedRow(
                origin=sample.origin,
                inputs={k: _text(v) for k, v in sample.inputs.items() if not isinstance(v, bytes)},
                thumbnail=drawing.thumbnail(picture) if picture else None,
                drawings=_drawings(rows, row, picture) if picture else None,
                label=None if sample.label is None else _text(task.describe_label(sample.label)),
                float_answer=_text(task.describe(rows.reference[row])),
                quantized=_text(task.describe(rows.answers[row])),
                distance=distance,
            )
        )
    return shown


def _drawings(rows: Answered, row: int, picture: bytes) -> list[str] | None:
    if not isinstance(task := rows.task, ObjectDetectionTask):
        return None
    answers = (rows.reference[row], rows.answers[row])
    return [drawing.with_boxes(picture, task.shown(answer), task.classes) for answer in answers]


def _text(value: Value) -> str:
    if not isinstance(value, str | list):
        return f"a tensor of the shape {list(np.shape(value))}"
    text = value if isinstance(value, str) else " ".join(value)
    return text if len(text) <= _CHARACTERS else text[:_CHARACTERS] + "..."
