"""Labels of several values: the classes that apply to a row, or a number for each of a model's outputs.

They come as a list in one cell, or as a column for each.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from quantfleet_runtime.core.samples import Label
from quantfleet_runtime.data import cells
from quantfleet_runtime.data.classes import NOT_AVAILABLE, UNLABELLED, ClassNames, spelled
from quantfleet_runtime.data.labels import ClassLabels, Labels, NumberLabels
from quantfleet_runtime.data.table import ABSENT, Reading, Row, Table, Unreadable, listed, simplified

_JOINED = "labels"
_YES = ("1", "true", "yes", "y", "x")
_NO = ("0", "false", "no", "n", "")
_DECIMAL_COMMA = re.compile(r"\d+,0+")


@dataclass(frozen=True)
class _ByColumn:
    """A row's cells by the index of their class or output."""

    cells: Mapping[int, Any]


def _indices(reading: Reading, names: Collection[str]) -> dict[str, int]:
    """Those of `names` that are the model's, by themselves or through labelMap."""
    model, found = ClassNames(reading.needs.classes), {}
    mapped = {simplified(key): to for key, to in reading.source.label_map.items()}
    for name in names:
        to = mapped.get(simplified(name), name)
        indices = {to} if isinstance(to, int) else model.find(to)
        if len(indices) == 1 and 0 <= min(indices) < len(model.names):
            found[name] = min(indices)
    return found


def with_label_column(reading: Reading, table: Table) -> Table:
    """Joins a column for each class or output into one."""
    source, classes = reading.source, reading.needs.classes
    has_own = source.columns.label or any(simplified(c) in ("label", _JOINED) for c in table.columns)
    if not reading.needs.several or not table.named or has_own:
        return table
    inputs = {*map(simplified, map(str, source.columns.as_written().values())), *reading.needs.roles}
    joined = _indices(reading, [column for column in table.columns if simplified(column) not in inputs])
    if sorted(joined.values()) != list(range(len(classes))):
        if len(joined) > 1 and not source.ignore_labels:
            counts = {name: list(joined.values()).count(index) for index, name in enumerate(classes)}
            reading.warn(
                f"{table.name} has a column for some labels, but not exactly one for "
                f"{listed(name for name, count in counts.items() if count != 1)}, so they are not read as "
                "one label; add or rename the columns"
            )
        return table

    def with_label(row: Row) -> Row:
        return {**row, _JOINED: _ByColumn({index: row.get(name) for name, index in joined.items()})}

    slices = set(map(simplified, reading.slices))
    kept = [column for column in table.columns if column not in joined or simplified(column) in slices]
    return replace(table.converted(with_label, joined), columns=[*kept, _JOINED])


def _by_index(reading: Reading, cell: Any) -> list[Any] | None:
    """The values of a cell that names its classes or outputs, in the model's order."""
    if isinstance(cell, dict):
        indices = _indices(reading, list(map(str, cell)))
        cell = _ByColumn({indices[str(key)]: value for key, value in cell.items() if str(key) in indices})
    if not isinstance(cell, _ByColumn):
        return None
    classes = reading.needs.classes
    if missing := [name for index, name in enumerate(classes) if cell.cells.get(index, ABSENT) is ABSENT]:
        raise Unreadable(f"has no value for {listed(missing, 3)}")
    return [cell.cells[index] for index in range(len(classes))]


def _pieces(text: str) -> list[str]:
    """Of a list that was typed by hand, or printed without quotes."""
    text = text.strip()
    text = text[1:-1] if text[:1] + text[-1:] in ("[]", "()", "{}") else text
    separator = next((mark for mark in "|;\n," if mark in text), None)
    return [piece for part in text.split(separator) if (piece := part.strip().strip("'\""))]


@dataclass(frozen=True)
class _Marks:
    """A 0 or a 1 for each class."""

    applies: tuple[bool, ...]


class ClassSets(ClassLabels):
    """Data with one class in every row reads as for any classifier, since it does not say that the others
    are wrong. Once a row holds a list, each row names all that apply, and an empty cell names none."""

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._size = len(reading.needs.classes)
        self._known = ClassNames([*reading.needs.classes, *reading.source.label_map])
        self._has_sets = False
        self._first_names: str | None = None
        """Where a row first named its classes, or gave their indices."""
        self._marks: dict[tuple[str, ...], tuple[int | str, Table]] = {}
        """The lists of one 0 or 1 for each class, and where each first stood."""
        self._as_indices = False

    def note(self, cell: Any, place: int | str, inputs: Mapping[str, Any]) -> Any:
        cell = cells.structured(cell)
        if cell is None:
            return None
        if (marks := _by_index(self.reading, cell)) is not None:
            self._has_sets = True
            return self._marked([spelled(mark).lower() for mark in marks])
        if isinstance(cell, str) and _DECIMAL_COMMA.fullmatch(cell.strip()):
            # One index from a spreadsheet, or two. The other rows tell.
            label = super().note(cell, place, inputs)
            is_list = label != "0" or self._size == 2
            return self._list(_pieces(cell), place) if is_list else [label], label
        if (values := self._values(cell)) is not None:
            self._has_sets = True
            return self._list(values, place)
        if label := super().note(cell, place, inputs):
            self._first_names = self._first_names or self.table.origin(place)
        return label

    def _values(self, cell: Any) -> list[Any] | None:
        """None for a single label."""
        if isinstance(cell, list):
            return cell
        if isinstance(cell, set) or cell == "set()":  # As pandas saves a column of sets.
            return sorted(cell, key=str) if isinstance(cell, set) else []
        if not isinstance(cell, str) or self._known.find(cell.strip()):
            return None
        pieces = _pieces(cell)
        is_words = len(pieces) > 1 and not re.search("[|;\n,]", cell)
        if is_words and not all(self._known.find(p) or cells.number(p) is not None for p in pieces):
            return None
        return None if pieces == [cell.strip()] or not cell.strip() else pieces

    def _marked(self, marks: list[str]) -> _Marks | None:
        if any(mark in (UNLABELLED, *NOT_AVAILABLE) for mark in marks):
            return None
        if odd := [mark for mark in marks if mark not in (*_YES, *_NO)]:
            raise Unreadable(f'holds "{odd[0][:40]}", which is neither 0 nor 1')
        return _Marks(tuple(mark in _YES for mark in marks))

    def _list(self, values: list[Any], place: int | str) -> list[str]:
        labels = [label for value in values if (label := spelled(value))]
        if labels and set(labels) <= {"0", "1", "true", "false"}:
            if len(labels) == self._size:
                self._marks.setdefault(tuple(labels), (place, self.table))
                return labels
            if len(set(labels)) < len(labels):
                raise Unreadable(f"holds {len(labels)} marks, and the model has {self._size} classes")
        for label in labels:
            super().note(label, place, {})
            self._first_names = self._first_names or self.table.origin(place)
        return labels

    def finish(self) -> None:
        self._as_indices = self._first_names is not None
        for labels, (place, table) in self._marks.items() if self._as_indices else ():
            self.table = table
            if len(set(labels)) < len(labels) and self._has_sets:
                raise self.reading.mismatched(
                    f"{self.table.origin(place)} has a 0 or 1 for each class, and {self._first_names} lists "
                    "classes; write all rows in one way"
                )
            for label in labels:
                super().note(label, place, {})
        super().finish()

    def resolve(self, noted: Any) -> Label | None:
        if isinstance(noted, tuple):
            noted = noted[0] if self._has_sets else noted[1]
        if not self._has_sets:
            return super().resolve(noted)
        if isinstance(noted, str):
            noted = [noted] if noted else []
        if isinstance(noted, list) and tuple(noted) in self._marks and not self._as_indices:
            noted = self._marked(noted)
        if isinstance(noted, _Marks):
            return [index for index, applies in enumerate(noted.applies) if applies]
        indices = sorted({index for label in noted if (index := self._decided[label]) is not None})
        return indices if indices or not noted else None


class NumberLists(NumberLabels):
    def note(self, cell: Any, place: int | str, inputs: Mapping[str, Any]) -> Any:
        cell, size = cells.structured(cell), len(self.reading.needs.classes)
        values = _by_index(self.reading, cell)
        if values is None:
            values = cell if isinstance(cell, list) else _pieces(spelled(cell))
        numbers = []
        for name, value in zip_longest(self.reading.needs.classes[: len(values)], values):
            try:
                numbers.append(super().note(value, place, inputs))
            except Unreadable as problem:
                raise Unreadable(f"for {name or 'no output'} {problem}") from None
        if all(number is None for number in numbers):
            return None
        if len(numbers) != size:
            raise Unreadable(f"holds {len(numbers)} numbers, and the model gives {size}")
        return None if None in numbers else numbers


BY_KIND: dict[str, type[Labels]] = {"class": ClassSets, "number": NumberLists}
