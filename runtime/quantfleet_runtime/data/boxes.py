"""A picture's objects as the data wrote them, and the way from there to shares of the upright picture."""

import io
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from quantfleet_api.spec.data import BoxFormat
from quantfleet_runtime.data import cells
from quantfleet_runtime.data.table import Unreadable

Size = tuple[float, float]
Corners = tuple[float, float, float, float]

MAX_SHARE = 1.5
"""Boxes may reach a little beyond their picture. A larger number counts pixels."""
_SLACK = 0.02
_MISFITS_TOLERATED = 0.1
_CLEAR_LEAD = 5


@dataclass(frozen=True, slots=True)
class Box:
    category: str
    """An ID or a name."""
    numbers: tuple[float, ...]
    crowd: bool = False
    area: float | None = None


@dataclass(frozen=True)
class Objects:
    boxes: tuple[Box, ...]
    format: BoxFormat | None = None
    """Where the kind of file fixes it."""
    size: Size | None = None
    """Of the picture that the boxes were drawn on."""
    orientation: int = 1
    """The EXIF turn that the boxes still need."""


@dataclass(frozen=True)
class LabelFile:
    """Objects that are fetched only if their picture is sampled."""

    name: str
    read: Callable[[Path], Objects] = field(repr=False)


def four_numbers(cell: Any) -> tuple[float, ...]:
    numbers = [cells.number(value) for value in cell] if isinstance(cell, list) else []
    if len(numbers) != 4 or None in numbers:
        raise Unreadable(f"has the box {str(cell)[:60]}, which is not four numbers")
    return tuple(number or 0.0 for number in numbers)


def is_crowd(cell: Any) -> bool:
    return bool(cells.number(cell)) or str(cell).lower() == "true"


def size_of(width: Any, height: Any) -> Size | None:
    across, down = cells.number(width) or 0, cells.number(height) or 0
    return (across, down) if across > 0 and down > 0 else None


def on_picture(objects: Objects, upright: Size, content: bytes) -> Objects:
    """Boxes are on the upright picture, unless the size that the data gives is that of the stored one."""
    if objects.size is None or not objects.boxes:
        return replace(objects, size=upright)
    straight, turned = _distortion(objects.size, upright), _distortion(objects.size, upright[::-1])
    if turned < min(straight, _SLACK) and (orientation := _orientation(content)) in (5, 6, 7, 8):
        return replace(objects, orientation=orientation)
    if straight > _SLACK:
        raise Unreadable(
            "its boxes are for a picture of {:g}x{:g}, but it is {:g}x{:g}".format(*objects.size, *upright)
        )
    return objects


def _distortion(first: Size, second: Size) -> float:
    return abs(math.log(first[0] / first[1] * second[1] / second[0]))


def _orientation(content: bytes) -> int:
    with suppress(Exception):  # Damaged EXIF fails in many ways.
        return int(Image.open(io.BytesIO(content)).getexif()[ExifTags.Base.Orientation])
    return 1


@dataclass(frozen=True)
class Notation:
    """What a box's four numbers mean."""

    format: BoxFormat
    in_shares: bool

    def corners(self, box: Box, objects: Objects) -> Corners:
        """As shares of the picture that the box was drawn on."""
        assert objects.size
        width, height = (1, 1) if self.in_shares else objects.size
        x, y, third, fourth = box.numbers
        if self.format == "CXCYWH":
            x, y = x - third / 2, y - fourth / 2
        right, bottom = (third, fourth) if self.format == "XYXY" else (x + third, y + fourth)
        return x / width, y / height, right / width, bottom / height

    def upright(self, box: Box, objects: Objects) -> list[float] | None:
        """Cut to the picture. None where nothing is left of it."""
        left, top, right, bottom = (min(1.0, max(0.0, share)) for share in self.corners(box, objects))
        if right <= left or bottom <= top:
            return None
        if objects.orientation > 4:
            left, top, right, bottom = top, left, bottom, right
        if objects.orientation in (6, 7):
            left, right = 1 - right, 1 - left
        if objects.orientation in (7, 8):
            top, bottom = 1 - bottom, 1 - top
        return [round(share, 8) for share in (left, top, right, bottom)]

    def fits(self, box: Box, objects: Objects) -> bool:
        left, top, right, bottom = self.corners(box, objects)
        return -_SLACK <= left < right <= 1 + _SLACK and -_SLACK <= top < bottom <= 1 + _SLACK

    def gives_area(self, box: Box) -> bool:
        x, y, third, fourth = box.numbers
        area = (third - x) * (fourth - y) if self.format == "XYXY" else third * fourth
        return box.area is not None and math.isclose(area, box.area, rel_tol=1e-3)


def are_shares(pictures: Iterable[Objects]) -> bool:
    return all(max(box.numbers) <= MAX_SHARE for objects in pictures for box in objects.boxes)


def evident_format(pictures: Sequence[Objects], *, in_shares: bool) -> BoxFormat | None:
    """The one by which the boxes lie within their pictures and have their areas, if no other comes close."""
    formats: list[BoxFormat] = ["XYWH", "XYXY", "CXCYWH"] if in_shares else ["XYWH", "XYXY"]
    misfits = {Notation(name, in_shares): 0 for name in formats}
    boxes = [(box, objects) for objects in pictures for box in objects.boxes]
    for box, objects in boxes:
        fitting = [notation for notation in misfits if notation.fits(box, objects)]
        # An area may be that of a mask, so it counts only where it is exactly a box's.
        fitting = [notation for notation in fitting if notation.gives_area(box)] or fitting
        for notation in misfits:
            misfits[notation] += notation not in fitting
    best, second = sorted(misfits, key=misfits.__getitem__)[:2]
    is_clear = misfits[second] > max(_CLEAR_LEAD * misfits[best], _SLACK * len(boxes))
    return best.format if is_clear and misfits[best] <= _MISFITS_TOLERATED * len(boxes) else None
