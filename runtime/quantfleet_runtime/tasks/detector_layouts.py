"""From a detector's outputs to boxes in the pixels of its input, for each layout that exporters write."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.tasks.boxes import Boxes

_Outputs = Sequence[NDArray[Any]]
_Size = tuple[int, int]

_LARGEST_SHARE = 2
"""Some exports give shares of the input in place of pixels. No real box ends within so few pixels."""


def read_boxes(layout: str, outputs: _Outputs, classes: int, size: _Size) -> Boxes:
    """`outputs` are one picture's, and `size` is the input's width and height.

    Raises `ValueError` if they do not have this layout."""
    found = _LAYOUTS[layout]([output.astype(np.float32, copy=False) for output in outputs], classes)
    if layout == "DETR" or np.abs(found.corners).max(initial=0) <= _LARGEST_SHARE:
        return Boxes(found.corners * np.array(size * 2, np.float32), found.scores, found.classes)
    return found


def _yolo_v5(outputs: _Outputs, classes: int) -> Boxes:
    rows = _rows(outputs[0], 5 + classes)
    return _best_class(rows[:, :4], rows[:, 5:] * rows[:, 4:5])


def _yolo_v8(outputs: _Outputs, classes: int) -> Boxes:
    rows = _rows(outputs[0], 4 + classes)
    return _best_class(rows[:, :4], rows[:, 4:])


def _end_to_end(outputs: _Outputs, classes: int) -> Boxes:
    if len(outputs) == 3:
        corners, scores, indices = outputs[0].reshape(-1, 4), outputs[1].ravel(), outputs[2].ravel()
    elif outputs[0].shape[-1] == 7:  # YOLOv7's rows start with the picture's place in the batch.
        rows = outputs[0].reshape(-1, 7)
        corners, scores, indices = rows[:, 1:5], rows[:, 6], rows[:, 5]
    else:
        rows = _rows(outputs[0], 6)
        corners, scores, indices = rows[:, :4], rows[:, 4], rows[:, 5]
    if not len(corners) == len(scores) == len(indices):
        raise ValueError("it gives different numbers of boxes, scores and classes")
    # Rows that only fill the list have a score of 0, and any class.
    found = Boxes(corners, scores, np.rint(indices).astype(np.int64))[scores > 0]
    if (unknown := found.classes[(found.classes < 0) | (found.classes >= classes)]).size:
        raise ValueError(f"it gives the class {unknown[0]}, and there are names for {classes} classes")
    return found


def _detr(outputs: _Outputs, classes: int) -> Boxes:
    logits, corners = outputs[0].reshape(-1, outputs[0].shape[-1]), _corners(_rows(outputs[1], 4))
    if logits.shape[1] == classes + 1:  # The last is "no object".
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores = (powers / powers.sum(axis=1, keepdims=True))[:, :-1]
        return Boxes(corners, scores.max(axis=1), scores.argmax(axis=1))
    if logits.shape[1] != classes:
        raise ValueError(f"it gives {logits.shape[1]} scores for a box, and has {classes} classes")
    # Trained with a focal loss, as RT-DETR is: each class has its own score, and a box may have several.
    scores = np.exp(-np.logaddexp(0, -logits.ravel()))
    best = np.argsort(-scores, kind="stable")[: len(logits)]
    return Boxes(corners[best // classes], scores[best], best % classes)


def _rows(output: NDArray[Any], width: int) -> NDArray[Any]:
    """A row for each box, whichever axis the boxes lie along."""
    table = output[0] if output.ndim == 3 else output
    if table.ndim != 2 or width not in table.shape:
        raise ValueError(f"its shape is {list(output.shape)}, with no axis of {width} values for each box")
    return table if table.shape[1] == width else table.T


def _best_class(centred: NDArray[Any], scores: NDArray[Any]) -> Boxes:
    return Boxes(_corners(centred), scores.max(axis=1), scores.argmax(axis=1))


def _corners(centred: NDArray[Any]) -> NDArray[Any]:
    middle, half = centred[:, :2], centred[:, 2:] / 2
    return np.concatenate([middle - half, middle + half], axis=1)


_LAYOUTS: dict[str, Callable[[_Outputs, int], Boxes]] = {
    "YOLOv5": _yolo_v5,
    "YOLOv8": _yolo_v8,
    "EndToEnd": _end_to_end,
    "DETR": _detr,
}
