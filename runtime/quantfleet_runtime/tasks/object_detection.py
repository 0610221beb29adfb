"""The objects in a picture, each with a label, a score and a box."""

import json
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.samples import DataNeeds, Label, LabelledBox, Value
from quantfleet_runtime.core.tensors import Tensors, TensorSpec
from quantfleet_runtime.tasks.average_precision import COUNTED, detection_metrics
from quantfleet_runtime.tasks.base import Answer, Encoded, Findings
from quantfleet_runtime.tasks.boxes import MOST_DETECTIONS, Boxes
from quantfleet_runtime.tasks.detector_layouts import read_boxes
from quantfleet_runtime.tasks.picture import PictureTask
from quantfleet_runtime.tasks.pixels import Frame, frame_of
from quantfleet_runtime.tasks.scores import bounded
from quantfleet_runtime.tasks.settings import TaskSettings

DETECTIONS = "detections"
SCORE_THRESHOLD = "scoreThreshold"
OVERLAP_THRESHOLD = "overlapThreshold"

_FAINTEST = 0.001
"""Average precision counts detections down to this score, whatever a caller is given."""
_MOST_CANDIDATES = 3000
_SAME_OBJECT = 0.5
"""The overlap from which two boxes of a class are taken for the same object."""


@dataclass(frozen=True)
class _Request:
    size: tuple[int, int]
    frame: Frame
    score: float
    overlap: float | None
    faintest: float


class ObjectDetectionTask(PictureTask):
    """An answer's `detail` holds its `Boxes` in shares of the upright picture, as labels are."""

    auto_class = "AutoModelForObjectDetection"
    exported = ("logits", "pred_boxes")
    model_fields = ("labels", "image", "imagePreprocessing", "output", "detection")
    outputs = (TensorSpec(name=DETECTIONS, dtype="object", shape=[-1]),)
    usual_agreement_percent = 80.0
    """mAP counts a box as lost at its strictest overlaps when it moves by a few pixels."""

    def __init__(self, settings: TaskSettings, folder: Path) -> None:
        super().__init__(settings, folder)
        if settings.detection is None:
            raise ValueError("it does not say how boxes are read")
        self.detection = settings.detection
        self.classes = settings.labels
        self.needs = DataNeeds(("image",), label="objects", classes=tuple(settings.labels))
        self.metrics = detection_metrics(len(settings.labels))
        self.agreement_metric = self.metrics["mAP"]

    def encode(self, inputs: Mapping[str, Value]) -> Encoded:
        """A server always gives the score threshold, which spares it the faint detections."""
        (tensors, size), own = self.tensors_of(inputs), self.detection
        given = {name: float(np.asarray(value)) for name, value in inputs.items() if name != "image"}
        request = _Request(
            size,
            frame_of(size, self.image),
            score=given.get(SCORE_THRESHOLD, own.score_threshold),
            overlap=given.get(OVERLAP_THRESHOLD, own.overlap_threshold),
            faintest=min(given.get(SCORE_THRESHOLD, _FAINTEST), own.score_threshold),
        )
        return Encoded(tensors, request)

    def decode(self, encoded: Encoded, outputs: Tensors) -> Answer:
        request: _Request = encoded.context
        found = self._read(outputs, request.frame).above(request.faintest).best(_MOST_CANDIDATES)
        found = found if request.overlap is None else found.suppressed(request.overlap)
        corners = request.frame.shares(found.corners)
        inside = corners.clip(0, 1)
        visible = np.flatnonzero((inside[:, 2:] > inside[:, :2]).all(axis=1))  # Not wholly in the padding.
        found = replace(found, corners=inside if self.detection.clip else corners)[visible[:MOST_DETECTIONS]]
        shown = found.above(request.score)
        pixels = (shown.corners * (request.size * 2)).round(2)
        detections = [
            {"label": self.classes[index], "score": round(score, 6), "box": box}
            for index, score, box in zip(shown.classes, shown.scores.tolist(), pixels.tolist(), strict=True)
        ]
        return Answer({DETECTIONS: np.array(json.dumps(detections), object)}, found)

    def check_outputs(self, encoded: Encoded, outputs: Tensors) -> None:
        """For the float model: refuses outputs that are not what the layout says."""
        found = self._read(outputs, encoded.context.frame)
        faults = {
            "its boxes have negative sizes": found.corners[:, 2:] < found.corners[:, :2],
            "its scores do not lie between 0 and 1": np.abs(found.scores - 0.5) > 0.501,
        }
        for fault, where in faults.items():
            if where.any():
                raise Failure(
                    Cause.INVALID_MODEL,
                    f"model: read as {self.detection.layout}, {fault}; check model.detection.layout, or "
                    "export it with its box decoder",
                )

    def _read(self, outputs: Tensors, frame: Frame) -> Boxes:
        names, layout = self.settings.outputs, self.detection.layout
        try:
            return read_boxes(layout, [outputs[name] for name in names], len(self.classes), frame.size)
        except ValueError as error:
            raise Failure(
                Cause.INVALID_MODEL,
                f"model: its output {names[0]} does not have the layout {layout}: {error}; check "
                "model.detection.layout and model.labels",
            ) from error

    def shown(self, answer: Answer) -> Boxes:
        """What a caller gets who sets no threshold."""
        found: Boxes = answer.detail
        return found.above(self.detection.score_threshold)

    def as_label(self, answer: Answer) -> Label:
        """Only boxes well clear of the threshold: the others come and go at the slightest change."""
        threshold = self.detection.score_threshold
        sure = self.shown(answer).above(min(2 * threshold, (1 + threshold) / 2))[:COUNTED]
        return [
            LabelledBox(index=index, box=box, crowd=False)
            for index, box in zip(sure.classes.tolist(), sure.corners.tolist(), strict=True)
        ]

    def distance(self, reference: Answer, answer: Answer) -> float:
        """The share of both answers' boxes that have no like in the other. Faint boxes weigh little, and
        one at the threshold always agrees, or an empty picture would be all noise."""
        first, second = reference.detail, answer.detail
        ours, theirs, overlap = first.scores[:, None], second.scores[None], first.overlaps(second)
        # Both factors are flat near 1, since no user minds a box that moves by a pixel.
        alike = overlap**2 * (3 - 2 * overlap) * 2 * ours * theirs / np.maximum(ours**2 + theirs**2, 1e-12)
        weights = np.concatenate([first.scores, second.scores]) ** 2
        unlike = 1 - np.concatenate([alike.max(axis=1, initial=0), alike.max(axis=0, initial=0)])
        return bounded(weights @ unlike / (weights.sum() + 2 * self.detection.score_threshold**2))

    def findings(self, answer: Answer) -> Findings:
        return frozenset((index, place) for place, index in enumerate(self.shown(answer).classes.tolist()))

    def compared(
        self, reference: Answer, answer: Answer, label: Label | None
    ) -> tuple[Findings, Findings, Findings]:
        objects = cast(list[LabelledBox], self.as_label(reference) if label is None else label)
        truth = Boxes.of_labels([one for one in objects if not one["crowd"]])
        crowds = Boxes.of_labels([one for one in objects if one["crowd"]])
        (before, old_alarms), (after, alarms) = (
            _sorted_out(self.shown(each), truth, crowds) for each in (reference, answer)
        )
        repeated = alarms.matches(old_alarms, _SAME_OBJECT)
        return (
            _named(truth, {place: place for place in range(len(truth))}),
            before | _named(old_alarms, {place: ("old", place) for place in range(len(old_alarms))}),
            after
            | _named(alarms, {place: ("old", old) for place, old in repeated.items()})
            | _named(alarms, {place: ("new", place) for place in set(range(len(alarms))) - set(repeated)}),
        )

    def describe(self, answer: Answer) -> str:
        shown = self.shown(answer)
        named = zip(shown.classes, shown.scores, strict=True)
        return ", ".join(f"{self.classes[index]} ({score:.2f})" for index, score in named) or "nothing"


def _sorted_out(found: Boxes, truth: Boxes, crowds: Boxes) -> tuple[Findings, Boxes]:
    """The objects that were found, and the false alarms. A box that touches a crowd is neither."""
    hits = found.matches(truth, _SAME_OBJECT)
    is_alarm = found.overlaps(crowds).sum(axis=1) == 0
    is_alarm[list(hits)] = False
    return _named(found, hits), found[is_alarm]


def _named(boxes: Boxes, places: Mapping[int, Hashable]) -> Findings:
    return frozenset((int(boxes.classes[index]), place) for index, place in places.items())
