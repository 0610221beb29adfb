"""A few numbers that sum up an input or an answer. A build and a server measure with the same code.

Their number and their cost are bounded, whatever the model and the request.
"""

import zlib
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.tasks.base import Answer, Task
from quantfleet_runtime.tasks.settings import ImageSettings, TextSettings

CONFIDENCE = "confidence"

_NO_CLASS = "(none)"
_MOST_CLASSES = 100
_LONGEST_NAME = 48
_MOST_TENSORS = 4
_MOST_VALUES = 4096
_PIXELS_ACROSS = 32


class Signals:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._bin_of_class = [_class_bin(name, len(task.classes)) for name in task.classes]
        self.class_bins = list(dict.fromkeys([*self._bin_of_class, _NO_CLASS])) if task.classes else []

    def classes(self, answer: Answer) -> dict[str, float]:
        """Shares that add up to one, so that a text with many entities weighs as much as any other."""
        if not self.class_bins:
            return {}
        named = Counter(
            [self._bin_of_class[index] for index, _ in self._task.findings(answer)] or [_NO_CLASS]
        )
        return {name: count / named.total() for name, count in named.items()}

    def of_answer(self, answer: Answer) -> dict[str, float]:
        score = answer.outputs.get("score")
        if score is None or score.size != 1:
            return {}
        return {CONFIDENCE if self.class_bins else "score": float(score.item())}

    def of_input(self, tensors: Tensors) -> dict[str, float]:
        """From the model's own inputs, of which the first row counts."""
        settings = self._task.settings
        if settings.image:
            return _of_picture(tensors[settings.image.input][0], settings.image)
        if settings.text:
            return _of_text(tensors, settings.text)
        found = {}
        numeric = [name for name in sorted(tensors) if tensors[name].dtype.kind in "biuf"]
        for name in numeric[:_MOST_TENSORS]:
            tensor = tensors[name]
            if (row := tensor[:1] if tensor.ndim else tensor).size:
                # An even step would visit only some columns of the usual widths.
                values = row.flat[:: row.size // _MOST_VALUES | 1]
                found[f"{name} mean"], found[f"{name} deviation"] = _moments(values)
        return found


def _class_bin(name: str, classes: int) -> str:
    """Many classes are grouped by name, not by frequency, so that two revisions have the same bins."""
    if classes > _MOST_CLASSES:
        return f"group {zlib.crc32(name.encode()) % _MOST_CLASSES}"
    return " ".join(name.split())[:_LONGEST_NAME]


def _of_picture(tensor: NDArray[Any], image: ImageSettings) -> dict[str, float]:
    """In pixel values, from 0 to 255."""
    pixels = tensor.transpose(1, 2, 0) if image.layout == "NCHW" else tensor
    pixels = pixels[:: len(pixels) // _PIXELS_ACROSS or 1, :: pixels.shape[1] // _PIXELS_ACROSS or 1]
    with np.errstate(all="ignore"):
        if pixels.dtype.kind == "f":
            pixels = (pixels - np.array(image.offset)) / np.array(image.scale)
        return dict(zip(("brightness", "contrast"), _moments(pixels.mean(axis=2)), strict=True))


def _of_text(tensors: Tensors, text: TextSettings) -> dict[str, float]:
    rows = {spec.holds: tensors[spec.name][0] for spec in text.inputs}
    ids = rows["ids"]
    mask = rows.get("mask")
    ids = ids[mask != 0] if mask is not None and mask.shape == ids.shape else ids[ids != text.pad_id]
    # A vocabulary is roughly in the order of frequency, so another language or jargon moves the mean.
    return {"tokens": float(ids.size), "mean token id": float(ids.mean()) if ids.size else 0.0}


def _moments(values: NDArray[Any]) -> tuple[float, float]:
    with np.errstate(all="ignore"):
        return float(values.mean(dtype=np.float64)), float(values.std(dtype=np.float64))
