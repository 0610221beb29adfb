"""COCO's average precision, in a form that the gate can resample by picture.

pycocotools matches detections with objects. Its own summing takes a second, and an interval needs thousands
of sums, so that step is done here, with the same result.

A picture's row holds how many objects of each class it has, then a sort key for each detection, and then
for each detection one bit per overlap threshold that it hits at, and one per threshold that ignores it.
"""

import contextlib
import io
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.core.samples import Label, LabelledBox
from quantfleet_runtime.tasks.base import Answer, Metric, Rows
from quantfleet_runtime.tasks.boxes import MOST_DETECTIONS, Boxes

COUNTED = 100
"""COCO counts no more detections of a class in one picture."""

_OVERLAPS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_BITS = 1 << np.arange(2 * len(_OVERLAPS))
_NO_DETECTION = -1
_SOUND_ABOVE = 3.0
"""Labels of other classes score below 1, and small detectors on hard pictures not far above 5."""


def detection_metrics(classes: int) -> dict[str, Metric]:
    """Each answer's `detail` holds its `Boxes`, in shares of the picture."""

    def metric(overlaps: int) -> Metric:
        by_class = partial(_by_class, overlaps=overlaps)
        return Metric(
            rows=partial(_rows, classes=classes),
            score=lambda rows: _mean(by_class(rows)),
            needs="the boxes of objects",
            by_class=by_class,
            sound_above=_SOUND_ABOVE,
        )

    return {"mAP": metric(len(_OVERLAPS)), "AP50": metric(1)}


def _rows(answers: Sequence[Answer], labels: Sequence[Label], classes: int) -> Rows:
    rows = np.zeros((len(answers), classes + 2 * MOST_DETECTIONS))
    objects, keys, flags = _columns(rows)
    keys[:] = _NO_DETECTION
    for row, (answer, label) in enumerate(zip(answers, labels, strict=True)):
        filled = 0
        for match in _matches(answer.detail, cast(list[LabelledBox], label)):
            index, place = match["category_id"], slice(filled, filled := filled + len(match["dtScores"]))
            objects[row, index] = np.count_nonzero(match["gtIgnore"] == 0)
            keys[row, place] = 2 * index + 1 - np.array(match["dtScores"]).clip(0, 1)
            ignored = match["dtIgnore"].astype(bool)
            flags[row, place] = _BITS @ np.concatenate([(match["dtMatches"] > 0) & ~ignored, ignored])
    return rows


def _matches(found: Boxes, objects: Sequence[LabelledBox]) -> list[dict[str, Any]]:
    """For each class in one picture."""
    from pycocotools.cocoeval import COCOeval  # A server does not have it.

    with contextlib.redirect_stdout(io.StringIO()):
        truth = _coco(Boxes.of_labels(objects), [one["crowd"] for one in objects])
        evaluation = COCOeval(truth, _coco(found, [False] * len(found)), "bbox")
        options = evaluation.params
        options.imgIds, options.areaRng = [0], options.areaRng[:1]
        options.catIds = [*found.classes.tolist(), *(one["index"] for one in objects)]
        evaluation.evaluate()
    return [match for match in evaluation.evalImgs if match]


def _coco(boxes: Boxes, crowds: Sequence[bool]) -> Any:
    from pycocotools.coco import COCO

    each = zip(boxes.corners.tolist(), boxes.scores.tolist(), boxes.classes.tolist(), crowds, strict=True)
    coco = COCO()
    coco.dataset = {
        "annotations": [
            {"id": number, "image_id": 0, "category_id": index, "iscrowd": int(crowd), "score": score}
            | {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": abs((x1 - x0) * (y1 - y0))}
            for number, ((x0, y0, x1, y1), score, index, crowd) in enumerate(each, start=1)
        ],
        "categories": [],
    }
    coco.createIndex()
    return coco


def _columns(rows: Rows) -> list[Rows]:
    return np.split(rows, [-2 * MOST_DETECTIONS, -MOST_DETECTIONS], axis=1)


def _by_class(rows: Rows, overlaps: int) -> Rows:
    """Averaged over the first `overlaps` thresholds. NaN for a class with no object."""
    counts, keys, flags = _columns(rows)
    objects, present = counts.sum(axis=0), keys != _NO_DETECTION
    keys, flags = keys[present], flags[present]
    order = np.argsort(keys, kind="stable")
    ranked = (keys[order] // 2).astype(np.int64)

    # Precision peaks at the hits, so false alarms count only through the ranks that they take up.
    places = np.flatnonzero(flags[order])
    classes = ranked[places]
    marks = (flags[order[places]].astype(np.int64) & _BITS[:, None]) > 0
    hit, ignored = marks[:overlaps], marks[len(_OVERLAPS) :][:overlaps]
    hits = _count_in_class(hit, classes)
    judged = places + 1 - np.searchsorted(ranked, classes) - _count_in_class(ignored, classes)
    # The best precision from each hit onwards. The offset keeps later classes out of it.
    precision = hit * hits / np.maximum(judged, 1) - 2 * classes
    precision = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1] + 2 * classes

    # Each hit stands for the levels of recall that it is the first to reach.
    wanted = np.maximum(objects[classes], 1)
    reached, before = (np.searchsorted(_RECALLS, count / wanted, "right") for count in (hits, hits - 1))
    levels = hit * (reached - np.where(hits > 1, before, 0))
    sums = np.bincount(classes, (levels * precision).sum(axis=0), len(objects))
    return np.where(objects > 0, 100 * sums / (len(_RECALLS) * overlaps), np.nan)


def _count_in_class(marks: NDArray[Any], classes: NDArray[Any]) -> NDArray[Any]:
    """A running count along each row, which starts again with each class."""
    running = marks.cumsum(axis=1)
    counted: NDArray[Any] = running - (running - marks)[:, np.searchsorted(classes, classes)]
    return counted


def _mean(by_class: Rows) -> float:
    scored = by_class[~np.isnan(by_class)]
    return float(scored.mean()) if scored.size else float("nan")
