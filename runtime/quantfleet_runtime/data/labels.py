"""One reader per kind of label. `note` sees every row; `resolve` is asked only once all were seen,
because what a label means can depend on the others."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantfleet_runtime.core.samples import Label
from quantfleet_runtime.data import cells
from quantfleet_runtime.data.classes import NOT_AVAILABLE, Classes, spelled
from quantfleet_runtime.data.table import Reading, Table, Unreadable

_TAG = re.compile(r"([BIESLU])[-_](.+)", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class Labels(ABC):
    has_classes = False

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        if reading.source.has("label_map", "first_class_index") and not self.has_classes:
            raise reading.invalid("labelMap and firstClassIndex need a model with classes; remove them")

    def start(self, table: Table, column: str) -> None:
        self.table = table

    @abstractmethod
    def note(self, cell: Any, place: int | str, inputs: Mapping[str, Any]) -> Any:
        """What `resolve` needs. Raises `Unreadable`."""

    def finish(self) -> None:  # noqa: B027
        """Raises `Failure` for labels that do not fit the model."""

    def is_labelled(self, noted: Any) -> bool:
        return self.resolve(noted) is not None

    def files(self, noted: Any) -> list[str]:
        """Those to fetch if the row is sampled."""
        return []

    def complete(
        self, noted: Any, origin: str, size: tuple[int, int], image: bytes, paths: Mapping[str, Path]
    ) -> Any:
        """What `resolve` needs, given the picture, its upright size and `files`. Raises `Unreadable`."""
        return noted

    def resolve(self, noted: Any) -> Label | None:
        label: Label | None = noted
        return label


class ClassLabels(Labels):
    has_classes = True

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._classes = Classes(reading)
        self._spellings: dict[str, str] = {}

    def start(self, table: Table, column: str) -> None:
        super().start(table, column)
        self._classes.own_names = table.class_names.get(column, self._classes.own_names)

    def note(self, cell: Any, place: int | str, inputs: Mapping[str, Any]) -> Any:
        if not isinstance(cell, str):
            label = spelled(cell)
        elif (label := self._spellings.get(cell, "")) == "":
            if _SPREADSHEET_ERROR.fullmatch(cell):
                raise Unreadable(f"holds the error {cell}")
            label = self._spellings[cell] = spelled(cell)
        if self._classes.is_new(label):
            self._classes.first_seen(label, self.table.origin(place))
        return label

    def finish(self) -> None:
        self._decided = self._classes.decide()

    def resolve(self, noted: Any) -> Label | None:
        return self._decided[noted]


class TagLabels(ClassLabels):
    """Gives IOB2 to a model that speaks it, whether the data is IOB1, IOB2 or BIOES."""

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._names = reading.needs.classes
        self._known = {name.upper().replace("_", "-", 1): name for name in self._names}
        self._mapped = {key.upper() for key in reading.source.label_map}
        self._marks_ends = any(name.startswith(("E-", "L-")) for name in self._known)

    def note(self, cell: Any, place: int | str, inputs: Mapping[str, Any]) -> Any:
        if cell is None or cell in ("", []):
            return None
        tags = cells.sequence(cell)
        if isinstance(words := inputs.get("tokens"), list) and len(words) != len(tags):
            raise Unreadable(f"has {len(tags)} tags for {len(words)} words")
        return [super(TagLabels, self).note(self._in_scheme(tag), place, inputs) for tag in tags]

    def _in_scheme(self, tag: Any) -> Any:
        match = _TAG.fullmatch(tag) if isinstance(tag, str) else None
        if not match or tag.upper() in self._known or tag.upper() in self._mapped:
            return tag
        prefixes = "BI" if match[1].upper() in "BSU" else "IB"
        spellings = [*(f"{prefix}-{match[2].upper()}" for prefix in prefixes), match[2].upper()]
        return next((self._known[name] for name in spellings if name in self._known), tag)

    def resolve(self, noted: Any) -> Label | None:
        indices = [self._decided[tag] for tag in noted or ()]
        if all(index is None for index in indices):
            return None
        tags = [self._known.get("O", "O") if index is None else self._names[index] for index in indices]
        previous = None
        for position, tag in enumerate(tags):
            match = _TAG.fullmatch(tag)
            entity = match[2].upper() if match else None
            if match and match[1].upper() == "I" and entity != previous and not self._marks_ends:
                tags[position] = self._known.get(f"B-{entity}", tag)
            previous = entity
        return tags


class NumberLabels(Labels):
    _doubtful: str | None = None
    _has_decimal_commas = False
    _all_minus_one = True

    def note(self, cell: Any, place: int | str, inputs: Mapping[str, Any]) -> Any:
        value = cells.number(cell)
        if value is None:
            if spelled(cell).lower() in ("", *NOT_AVAILABLE):
                return None
            raise Unreadable(f'is "{str(cell)[:40]}", not a number')
        if isinstance(cell, str) and "," in cell:
            if _THOUSANDS.fullmatch(cell.strip()):
                self._doubtful = self._doubtful or f'{self.table.origin(place)}: "{cell.strip()}"'
            elif cell.count(",") == 1 and "." not in cell.partition(",")[2]:
                self._has_decimal_commas = True
        self._all_minus_one &= value == -1
        return value

    def finish(self) -> None:
        if self._doubtful and not self._has_decimal_commas:
            raise self.reading.invalid(
                f"{self._doubtful} could have a decimal comma or a thousands separator; "
                "save the numbers with a decimal point and no grouping"
            )

    def resolve(self, noted: Any) -> Label | None:
        # -1 is a score like any other, unless a test split hides all its scores behind it.
        return None if self._all_minus_one else super().resolve(noted)


class AnswerLabels(Labels):
    """An empty list marks a question that the passage does not answer."""

    def note(self, cell: Any, place: int | str, inputs: Mapping[str, Any]) -> Any:
        if cell is None or cell == "":
            return None
        quotes_passage = isinstance(cell, str) and cell != "[]" and cell in str(inputs.get("context"))
        answers = cell if quotes_passage else cells.structured(cell)
        if isinstance(answers, dict):
            answers = answers.get("text")
        if not isinstance(answers, list):
            answers = [answers]
        texts = (cells.text(answer.get("text") if isinstance(answer, dict) else answer) for answer in answers)
        return list(dict.fromkeys(texts))


BY_KIND: dict[str, type[Labels]] = {
    "class": ClassLabels,
    "tags": TagLabels,
    "number": NumberLabels,
    "answers": AnswerLabels,
}
