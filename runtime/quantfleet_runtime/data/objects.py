"""The label of a picture for a detector, and Hugging Face's column of objects."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from quantfleet_runtime.core.samples import Label, LabelledBox
from quantfleet_runtime.data import boxes, cells
from quantfleet_runtime.data.boxes import Box, LabelFile, Notation, Objects, Size
from quantfleet_runtime.data.classes import spelled
from quantfleet_runtime.data.labels import Labels
from quantfleet_runtime.data.object_classes import ObjectClasses
from quantfleet_runtime.data.table import Reading, Row, Table, Unreadable, first_named, is_blank, listed

_BOX_KEYS = ("bbox", "bboxes", "box", "boxes")
_CLASS_KEYS = (
    *("categoryname", "labelname", "classname", "category", "categories", "label", "labels"),
    *("categoryid", "categoryids", "class", "classes", "classid", "name"),
)
_CROWD_KEYS = ("iscrowd", "crowd")


def with_objects(table: Table, column: str) -> Table:
    """Reads the column's cells, each with the size that its row gives."""
    if table.categories is not None:  # Its reader has done so.
        return table
    sides = [first_named(table.columns, (side, f"image{side}")) for side in ("width", "height")]
    prefix = f"{column}."
    names = {
        key.removeprefix(prefix): own for key, own in table.class_names.items() if key.startswith(prefix)
    }
    class_key = first_named(names, _CLASS_KEYS)

    def convert(row: Row) -> Row:
        try:
            found = _boxes(row.get(column), class_key)
        except Unreadable as problem:
            raise Unreadable(f'column "{column}" {problem}') from None
        size = boxes.size_of(*(row.get(side or "") for side in sides))
        return {**row, column: None if found is None else Objects(found, size=size)}

    categories = dict(enumerate(names[class_key])) if class_key else {}
    return replace(table.converted(convert, sides), categories=categories)


def _boxes(cell: Any, class_key: str | None) -> tuple[Box, ...] | None:
    if is_blank(cell := cells.structured(cell)):
        return None
    if isinstance(cell, dict):
        if (key := first_named(cell, _BOX_KEYS)) is None and cell:
            raise Unreadable(f"has no bbox (it has: {listed(cell)})")
        if key and cell[key] is None:
            return None
        lists = {name: values for name, values in cell.items() if isinstance(values, list)}
        count = len(lists.get(key or "", ()))
        for name in filter(None, (key, class_key or first_named(cell, _CLASS_KEYS))):
            if name not in lists or len(lists[name]) != count:
                raise Unreadable(f'needs a list in "{name}", with an entry for each box')
        cell = [{name: own[i] for name, own in lists.items() if len(own) == count} for i in range(count)]
    if not isinstance(cell, list) or not all(isinstance(entry, dict) for entry in cell):
        raise Unreadable("holds no objects, each with a bbox and a category")
    return tuple(_box(entry, class_key) for entry in cell)


def _box(entry: dict[str, Any], class_key: str | None) -> Box:
    def value(keys: Iterable[str]) -> Any:
        return entry.get(first_named(entry, keys) or "")

    category = spelled(entry.get(class_key) if class_key else value(_CLASS_KEYS))
    if not category or value(_BOX_KEYS) is None:
        raise Unreadable(f"has an object without a bbox or a category (it has: {listed(entry)})")
    numbers = boxes.four_numbers(value(_BOX_KEYS))
    return Box(category, numbers, boxes.is_crowd(value(_CROWD_KEYS)), cells.number(value(["area"])))


class ObjectLabels(Labels):
    """A box means something only with its picture, so the sampled labels are completed later."""

    has_classes = True

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._declared: Mapping[int, str] = {}
        self._origins: dict[str, str] = {}
        self._sampled: list[tuple[str, Objects]] = []

    def start(self, table: Table, column: str) -> None:
        super().start(table, column)
        if self._declared and table.categories and table.categories != self._declared:
            raise self.reading.invalid(
                f"{table.name} numbers its classes otherwise than the files before it; name one file in uri"
            )
        self._declared = table.categories or self._declared

    def note(self, cell: Any, place: int | str, inputs: Mapping[str, Any]) -> Any:
        if isinstance(cell, Objects):
            self._see(cell, self.table.origin(place))
        return cell

    def _see(self, objects: Objects, origin: str) -> None:
        for box in objects.boxes:
            self._origins.setdefault(box.category, origin)

    def is_labelled(self, noted: Any) -> bool:
        return noted is not None

    def files(self, noted: Any) -> list[str]:
        return [noted.name] if isinstance(noted, LabelFile) else []

    def complete(self, noted: Any, origin: str, size: Size, image: bytes, paths: Mapping[str, Path]) -> Any:
        if isinstance(noted, LabelFile):
            # A web server's files are not listed, so only now does it show that there is none.
            origin, noted = noted.name, noted.read(paths[noted.name]) if noted.name in paths else Objects(())
            self._see(noted, origin)
        self._sampled.append((origin, placed := boxes.on_picture(noted, size, image)))
        return placed

    @cached_property
    def _indices(self) -> dict[str, int | None]:
        classes = ObjectClasses(self.reading, self._declared)
        return {category: classes.index(category, origin) for category, origin in self._origins.items()}

    @cached_property
    def _notation(self) -> Notation:
        pictures = [objects for _, objects in self._sampled if objects.boxes]
        in_shares = boxes.are_shares(pictures)
        known = self.reading.source.box_format or pictures[0].format
        if (found := known or boxes.evident_format(pictures, in_shares=in_shares)) is None:
            origin = next(origin for origin, objects in self._sampled if objects.boxes)
            raise self.reading.invalid(
                f"{origin}: the data does not show how to read a box such as "
                f"[{listed(f'{n:g}' for n in pictures[0].boxes[0].numbers)}]; set boxFormat to XYWH (left, "
                "top, width, height), XYXY (left, top, right, bottom) or CXCYWH (centre, width, height)"
            )
        self._check(notation := Notation(found, in_shares))
        return notation

    def _check(self, notation: Notation) -> None:
        every = [(origin, box, objects) for origin, objects in self._sampled for box in objects.boxes]
        if empty := [origin for origin, box, objects in every if notation.upright(box, objects) is None]:
            problem = (
                f"{len(empty)} of {len(every)} sampled boxes have no area within their picture when read as "
                f"{notation.format} ({listed(dict.fromkeys(empty), 3)})"
            )
            if len(empty) > self.reading.tolerated(len(every)) or len(empty) == len(every):
                raise self.reading.invalid(
                    f"{problem}; repair them, correct boxFormat, or raise maxUnreadablePercent"
                )
            self.reading.warn(f"{problem}, and are left out")

    def resolve(self, noted: Any) -> Label | None:
        indices = self._indices
        return [
            LabelledBox(index=index, box=corners, crowd=box.crowd)
            for box in noted.boxes
            if (index := indices[box.category]) is not None
            and (corners := self._notation.upright(box, noted))
        ]
