"""The gate's mAP is pycocotools' own, on all pictures and on any resample of them."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from quantfleet_runtime.tasks.average_precision import detection_metrics
from quantfleet_runtime.tasks.base import Answer
from quantfleet_runtime.tasks.boxes import Boxes

CLASSES = 6
METRICS = detection_metrics(CLASSES)


def scene(random, detections):
    """With crowds, equal scores, wrong classes, and a class that is detected but never there."""
    count = random.integers(0, 6)
    starts = random.uniform(0, 0.6, (count + 1, 2))
    corners = np.hstack([starts, starts + random.uniform(0.1, 0.4, starts.shape)])
    classes = random.integers(0, CLASSES - 1, count + 1)
    label = [
        {"index": int(index), "box": box.tolist(), "crowd": bool(random.random() < 0.15)}
        for index, box in zip(classes[:count], corners, strict=False)
    ]
    near = random.integers(0, count + 1, detections)
    moved = corners[near] + random.normal(0, 0.015, (detections, 4))
    named = np.where(random.random(detections) < 0.8, classes[near], random.integers(0, CLASSES, detections))
    found = Boxes(moved, random.integers(1, 20, detections).astype(np.float32) / 20, named)
    return Answer({}, found.best(detections)), label


def by_pycocotools(answers, labels):
    def xywh(x0, y0, x1, y1):
        return [640 * x0, 480 * y0, 640 * (x1 - x0), 480 * (y1 - y0)]

    objects = [(image, one) for image, label in enumerate(labels) for one in label]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(labels))],
        "categories": [{"id": index} for index in range(CLASSES)],
        "annotations": [
            {"id": number + 1, "image_id": image, "category_id": one["index"], "bbox": xywh(*one["box"])}
            | {"iscrowd": one["crowd"], "area": 1}
            for number, (image, one) in enumerate(objects)
        ],
    }
    truth.createIndex()
    results = [
        {"image_id": image, "category_id": index, "bbox": xywh(*box), "score": score}
        for image, found in enumerate(answer.detail for answer in answers)
        for index, box, score in zip(found.classes, found.corners, found.scores, strict=True)
    ]
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return 100 * evaluation.stats[:2], 100 * evaluation.eval["precision"][..., 0, -1].mean(axis=(0, 1))


@pytest.mark.parametrize("seed", range(4))
def test_it_equals_pycocotools(seed):
    random = np.random.default_rng(seed)
    scenes = [scene(random, detections) for detections in (0, 300, *random.integers(0, 12, 30))]
    rows = METRICS["mAP"].rows(*zip(*scenes, strict=True))

    for pick in (range(len(scenes)), random.integers(len(scenes), size=len(scenes))):
        overall, by_class = by_pycocotools(*zip(*(scenes[row] for row in pick), strict=True))
        assert [metric.score(rows[pick]) for metric in METRICS.values()] == pytest.approx(overall)
        np.testing.assert_allclose(METRICS["mAP"].by_class(rows[pick]), [*by_class[:-1], np.nan])


def test_finding_nothing_scores_nothing_and_no_objects_give_no_score():
    nothing = Answer({}, Boxes.of_labels([]))
    metric = METRICS["mAP"]

    assert metric.score(metric.rows([nothing], [[{"index": 0, "box": [0, 0, 1, 1], "crowd": False}]])) == 0
    assert np.isnan(metric.score(metric.rows([nothing], [[]])))
