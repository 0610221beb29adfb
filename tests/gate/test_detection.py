"""A detector's verdict: with labels and without, for each class and slice."""

from dataclasses import replace

import numpy as np
import pytest

from quantfleet_api.failures import Failure
from quantfleet_api.spec.gate import Gate
from quantfleet_runtime.gate.criterion import check_gate
from quantfleet_runtime.gate.scoring import Scored
from quantfleet_runtime.gate.validity import require_findings, require_sound_reference
from quantfleet_runtime.gate.verdict import judge
from quantfleet_runtime.tasks import create_task
from quantfleet_runtime.tasks.base import Answer
from quantfleet_runtime.tasks.boxes import Boxes
from quantfleet_runtime.tasks.settings import DetectionSettings, TaskSettings

NAMES = ["car", "bus", "van"]
TASK = create_task(
    TaskSettings(
        task="ObjectDetection",
        labels=NAMES,
        detection=DetectionSettings(layout="YOLOv8", score_threshold=0.25),
    ),
    None,
)
ROWS = 60
LABELS = [
    [
        {"index": index, "box": [0.3 * index, 0.1, 0.3 * index + 0.25, 0.6], "crowd": False}
        for index in range(3 if row % 2 else row % 3)
    ]
    for row in range(ROWS)
]


def answers(change=lambda boxes, row: boxes):
    random = np.random.default_rng(0)
    each = (Boxes.of_labels(label) for label in LABELS)
    scored = (replace(boxes, scores=random.uniform(0.6, 0.9, len(boxes))) for boxes in each)
    return Scored([Answer({}, change(boxes, row)) for row, boxes in enumerate(scored)])


def moved(by):
    return lambda boxes, row: replace(boxes, corners=boxes.corners + np.array([by, 0, by, 0]))


def verdict(change, labelled, slices=(), **fields):
    gate = Gate.model_validate(fields)
    criterion = check_gate(gate, TASK, labelled=labelled)
    return judge(gate, criterion, TASK, answers(), answers(change), LABELS if labelled else [], slices=slices)


@pytest.mark.parametrize("labelled", [True, False])
def test_boxes_that_barely_move_pass_and_boxes_that_slip_fail(labelled):
    assert verdict(moved(0.002), labelled).passed

    slipped = verdict(moved(0.05), labelled)
    # They overlap by two thirds, which is a hit at four of the ten thresholds.
    assert slipped.quantized == pytest.approx(40)
    assert slipped.failed_checks == ["drop"]
    assert slipped.interval.low == pytest.approx(60)
    assert [part.score.quantized for part in slipped.classes] == pytest.approx([40] * 3)
    assert ("allows a drop of 1" if labelled else "asks for 80") in slipped.reason


@pytest.mark.parametrize("labelled", [True, False])
def test_a_class_whose_scores_sink_below_the_threshold_fails_though_map_holds(labelled):
    def fade(boxes, row):
        return replace(boxes, scores=np.where(boxes.classes == 2, boxes.scores / 10, boxes.scores))

    found = verdict(fade, labelled)

    assert found.drop_points == pytest.approx(0)
    assert not found.passed
    assert [part.result for part in found.classes] == ["held", "held", "failed"]


def test_new_false_alarms_fail_their_class_unless_they_lie_in_a_crowd():
    alarm = Boxes(np.array([[0.1, 0.7, 0.2, 0.8]]), np.array([0.3]), np.array([1]))
    nothing, crowd = Answer({}, alarm[:0]), [{"index": 1, "box": [0, 0.6, 1, 1], "crowd": True}]

    def alarmed(boxes, row):
        return Boxes(*(np.concatenate([a, b, b]) for a, b in zip(*map(_fields, (boxes, alarm)), strict=True)))

    assert 'the precision of the class "bus"' in verdict(alarmed, labelled=True).reason
    assert TASK.compared(nothing, Answer({}, alarm), crowd) == (frozenset(),) * 3


MANY = create_task(TASK.settings.model_copy(update={"labels": list(map(str, range(41)))}), None)


def among_many_classes(change, labelled):
    """Two objects of each of forty classes, too few for any class to prove a thing."""
    labels = [[{"index": row % 40, "box": [0.1, 0.1, 0.5, 0.5], "crowd": False}] for row in range(80)]
    before, after = (
        Scored([Answer({}, each(Boxes.of_labels(label))) for label in labels])
        for each in (lambda b: b, change)
    )
    criterion = check_gate(Gate(), MANY, labelled=labelled)
    return judge(Gate(), criterion, MANY, before, after, labels if labelled else [])


@pytest.mark.parametrize("labelled", [True, False])
def test_a_detector_that_shows_nothing_fails_however_many_classes_it_has(labelled):
    found = among_many_classes(lambda boxes: replace(boxes, scores=boxes.scores / 10), labelled)

    assert (found.quantized, found.passed) == (pytest.approx(100), False)
    assert "the recall of all objects fell from 100.0 to 0.0" in found.reason


@pytest.mark.parametrize("labelled", [True, False])
def test_invented_objects_fail_though_their_class_has_none_to_score(labelled):
    ghost = Boxes(np.array([[0.6, 0.6, 0.9, 0.9]]), np.array([0.99]), np.array([40]))

    def haunted(boxes):
        return Boxes(*map(np.concatenate, zip(_fields(boxes), _fields(ghost), strict=True)))

    found = among_many_classes(haunted, labelled)

    assert (found.quantized, found.passed) == (pytest.approx(100), False)
    assert found.failed_names() == ["all objects", 'the class "40"']


def _fields(boxes):
    return boxes.corners, boxes.scores, boxes.classes


@pytest.mark.parametrize("labelled", [True, False])
def test_a_slice_is_judged_by_its_own_map(labelled):
    slices = [{"camera": "night" if row < 24 else "day"} for row in range(ROWS)]
    lenient = {"maxDropPoints": 50} if labelled else {"minAgreementPercent": 50}

    def at_night(boxes, row):
        return moved(0.05 * (row < 24))(boxes, row)

    found = verdict(at_night, labelled, slices, maxClassDropPoints=10, **lenient)

    assert found.failed_names() == ['the slice "camera=night"']


def test_a_float_model_that_finds_nothing_or_other_things_gives_no_verdict():
    with pytest.raises(Failure, match=r"lower model\.detection\.scoreThreshold"):
        require_findings(TASK, answers(lambda boxes, row: replace(boxes, scores=boxes.scores / 10)))

    renumbered = answers(lambda boxes, row: replace(boxes, classes=(boxes.classes + 1) % 3))
    with pytest.raises(Failure, match=r"model\.image.*the classes are the model's"):
        require_sound_reference(check_gate(Gate(), TASK, labelled=True), renumbered, LABELS)
