"""Finds the column for each of a task's inputs and for its label: by the manifest, by name, or by content."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from quantfleet_runtime.data import cells
from quantfleet_runtime.data.chats import COLUMN_NAMES, chat_columns
from quantfleet_runtime.data.classes import NOT_AVAILABLE, ClassNames
from quantfleet_runtime.data.slices import slice_columns
from quantfleet_runtime.data.table import Reading, Table, listed, simplified

_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".pbm"),
    *(".heic", ".heif", ".jp2", ".jxl"),  # Not decoded, but counted as unreadable rather than overlooked.
)

# A role's or a label's own name wins. Among the others, two in one file are ambiguous.
_NAMES = {
    "text": "text sentence texts review content comment commenttext tweet message body document utterance "
    "query question input reviewtext",
    "textPair": "textpair",
    "image": "image filename img file path filepath imagepath imagename imagefile",
    "question": "question query",
    "context": "context passage paragraph document text",
    "tokens": "tokens words token word sentence text",
    "class": "label labels target class category sentiment goldlabel y classid classindex labelid intent",
    "number": "score label labels target similarity similarityscore relatednessscore rating y",
    "several": "labels tags categories topics classes targets scores",
    "tags": "nertags tags labels label tag ner",
    "answers": "answers answer answertext label",
    "objects": "objects annotations",
}
_PAIRS = (
    *(("text", "textpair"), ("sentence1", "sentence2"), ("premise", "hypothesis"), ("text1", "text2")),
    *(("question1", "question2"), ("texta", "textb"), ("sentencea", "sentenceb"), ("question", "sentence")),
    *(("query", "passage"), ("question", "passage"), ("query", "document"), ("anchor", "positive")),
    *(("sent1", "sent2"), ("1string", "2string")),
)
_REQUIRED_PAIRS = (("question", "context"), ("query", "context"), ("query", "positive"), ("query", "text"))
"""Where the second text is optional, these may be one text and something else."""
_CLASS_NAMES = ("labeltext", "labelname", "classname")
_BOOKKEEPING = re.compile(r"|id|idx|index|no|nr|row|rowid|split|unnamed\d*|indexlevel\d+|column\d+")
_KNOWN = {
    name for kind, names in _NAMES.items() if kind not in ("several", "objects") for name in names.split()
}
_KNOWN |= {name for pair in _PAIRS for name in pair}


def is_known_name(reading: Reading, cell: str) -> bool:
    name = simplified(cell)
    given = reading.source.columns.as_written()
    inputs = (spec.name for spec in reading.needs.features)
    written = (*given.pop("features", ()), *given.values(), *reading.slices, *inputs)
    if reading.needs.passage_characters and name in COLUMN_NAMES:
        return True
    return name in _KNOWN or (not name.isdecimal() and name in map(simplified, written))


def is_image(name: str) -> bool:
    return name.lower().endswith(_IMAGE_SUFFIXES)


def is_label_name(name: str) -> bool:
    return simplified(name) in (*_NAMES["class"].split(), "targets")


def is_bookkeeping(name: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(simplified(name)))


def label_array(reading: Reading, names: Sequence[str]) -> str | None:
    """Among the arrays of an NPZ file. Only its name tells, since any array holds numbers."""
    others = [name for name in names if name not in (reading.needs.tensors or ())]
    if written := reading.source.columns.label:
        return next((name for name in others if simplified(name) == simplified(written)), None)
    reserved = _reserved(reading, others)
    found = [name for name in others if is_label_name(name) and name not in reserved]
    return min(found, key=lambda name: not simplified(name).startswith("label"), default=None)


def mention_guess(reading: Reading, table: Table, column: str) -> None:
    if reading.wants_labels and table.named:
        reading.warn(f'the column "{column}" of {table.name} is taken for the label')


def mention_no_label(reading: Reading, table: Table, others: Sequence[str]) -> None:
    if reading.wants_labels and others:
        reading.warn(
            f"{table.name} is read as unlabelled; if one of its other columns ({listed(others)}) is the "
            "label, set columns.label"
        )


def _reserved(reading: Reading, columns: Sequence[str]) -> set[str]:
    """The slices. One that is called "label" or "text" is meant to be both."""
    own_names = ("label", "labels", *reading.needs.roles)
    return {c for c in slice_columns(reading, columns).values() if simplified(c) not in own_names}


class LabelShape:
    """Whether a cell could be a label of this task."""

    def __init__(self, reading: Reading) -> None:
        self._names = ClassNames([*reading.needs.classes, *reading.source.label_map, "true", "false"])

    def is_name(self, cell: Any) -> bool:
        return isinstance(cell, str) and bool(self._names.find(cell.strip()))

    def fits(self, cell: Any) -> bool:
        if isinstance(cell, str) and cell.strip().lower() in NOT_AVAILABLE:
            return True
        return cells.number(cell) is not None or self.is_name(cell)


def find_columns(reading: Reading, table: Table) -> tuple[dict[str, str], str | None]:
    """The inputs' columns by role, and the label's."""
    if reading.needs.features and not table.holds_arrays:  # `features.as_tensors` has named them.
        return {spec.name: spec.name for spec in reading.needs.features}, label_array(reading, table.columns)
    finder = _Finder(reading, table)
    if reading.needs.passage_characters and (chat := chat_columns(table, finder.found)):
        return chat, None
    if reading.needs.tensors is not None:
        return {name: name for name in reading.needs.tensors}, label_array(reading, table.columns)
    finder.find_inputs()
    sentences = table.values(finder.found["tokens"]) if "tokens" in finder.found else []
    if len(sentences) > 3 and all(
        isinstance(s, str) and len(s.split()) == 1 and s[0] != "[" for s in sentences
    ):
        raise reading.invalid(
            f"{table.name} has one word per row, so its sentences are lost; save it as CoNLL "
            "(word, tab, tag; a blank line between sentences), or with a sentence per row"
        )
    label = finder.find_label()
    finder.mention_second_text(label)
    return finder.found, label


class _Finder:
    def __init__(self, reading: Reading, table: Table) -> None:
        self._reading, self._table = reading, table
        self._roles = (*reading.needs.roles, *reading.needs.optional_roles)
        self._slices = _reserved(reading, table.columns)
        written = reading.source.columns.as_written()
        others = ("messages", "prompt", "completion") if reading.needs.passage_characters else ("label",)
        if unused := [role for role in written if role not in (*self._roles, *others)]:
            raise reading.invalid(
                f"columns.{unused[0]} does not apply to this model, which takes "
                f"{listed(self._roles) or 'tensors'}; remove it"
            )
        self.found = {role: self._written(role, name) for role, name in written.items()}
        self._label = self.found.pop("label", None)

    @cached_property
    def _shape(self) -> LabelShape:
        return LabelShape(self._reading)

    def _written(self, role: str, name: str) -> str:
        columns = self._table.columns
        if name in columns:
            return name
        if matches := [column for column in columns if simplified(column) == simplified(name)]:
            return self._only(role, matches)
        if name.isdecimal() and 1 <= int(name) <= len(columns):
            return columns[int(name) - 1]
        raise self._missing(role, name)

    def _missing(self, role: str, name: str) -> Exception:
        table = self._table
        if table.named:
            problem = f'has no column "{name}" (it has: {listed(table.columns)}); set columns.{role}'
            if name == "textPair" and name in self._reading.needs.roles:
                problem += ", or model.task: TextClassification if the model scores single texts"
        else:
            problem = (
                f"seems to have no header, and none of its {len(table.columns)} columns is clearly the "
                f'{role}; set columns.{role} to a position such as "1", or set header or delimiter'
            )
        return self._reading.invalid(f"{table.name} {problem}")

    def _only(self, role: str, columns: Sequence[str]) -> str:
        if len(columns) > 1:
            raise self._reading.invalid(
                f"{self._table.name} has several columns that could be the {role} ({listed(columns)}); "
                f"set columns.{role}" + ("" if self._table.named else " to one of these positions")
            )
        return columns[0]

    def _free(self) -> list[str]:
        taken = {self._label, *self.found.values(), *self._slices}
        return [column for column in self._table.columns if column not in taken]

    def _by_name(self, role: str, names: Sequence[str]) -> str | None:
        for tier in (names[:1], names[1:]):
            # A repeated name gets "#2" appended, and is as good a candidate as the first.
            if matches := [c for c in self._free() if simplified(re.sub(r"#\d+$", "", c)) in tier]:
                return self._only(role, matches)
        return None

    def find_inputs(self) -> None:
        if "text" in self._roles and "text" not in self.found:
            self._find_pair()
        for role in self._roles:
            if role not in self.found and (column := self._by_name(role, _NAMES.get(role, role).split())):
                self.found[role] = column
        missing = [role for role in self._reading.needs.roles if role not in self.found]
        if not missing:
            return
        role = missing[0]
        candidates = [column for column in self._free() if self._could_hold(role, column)]
        prose = [column for column in candidates if self._is_prose(column)]
        if role == "text" and len(prose) == 2 and "textPair" in self._roles and not self._table.named:
            self.found = {"text": prose[0], "textPair": prose[1]}
        elif len(missing) == 1 and candidates:
            self.found[role] = self._only(role, prose or candidates)
        else:
            raise self._missing(role, role)

    def _find_pair(self) -> None:
        free = {simplified(column): column for column in self._free()}
        for first, second in _PAIRS + (_REQUIRED_PAIRS if "textPair" in self._reading.needs.roles else ()):
            if first in free and second in free and "textPair" not in self.found:
                if "textPair" not in self._roles:
                    self._only("text", [free[first], free[second]])
                self.found.update(text=free[first], textPair=free[second])

    def _could_hold(self, role: str, column: str) -> bool:
        if is_bookkeeping(column):
            return False
        if self._reading.needs.several and simplified(column) in _NAMES["several"].split():
            return False  # A list of labels looks like text.
        values = self._table.values(column)
        if role == "image":
            fitting = [v for v in values if isinstance(v, bytes | dict) or is_image(str(v))]
        elif role == "tokens" and not self._table.named and values and isinstance(values[0], list):
            return False
        else:
            texts = [v for v in values if isinstance(v, str) and not self._shape.is_name(v)]
            fitting = [v for v in texts if cells.number(v) is None]
        return len(fitting) * 2 > len(values)

    def _is_prose(self, column: str) -> bool:
        values = [str(value).strip() for value in self._table.values(column)]
        # Chinese and Japanese have no spaces; dates and categories have them, but few letters or few values.
        wordy = [v for v in values if (" " in v or not v.isascii()) and sum(map(str.isalpha, v)) * 3 > len(v)]
        return len(wordy) * 2 > len(values) and (len(values) < 20 or len(set(values)) * 10 > len(values))

    def find_label(self) -> str | None:
        kind, table = self._reading.needs.label, self._table
        if kind is None or self._reading.source.ignore_labels:
            return None
        named = self._label or self._class_names() or self._by_name("label", _NAMES[kind].split())
        if column := named or self._label_lists():
            return column
        free = [c for c in self._free() if not is_bookkeeping(c) and table.values(c)]
        if kind in ("class", "number"):
            counters = [column for column in free if self._is_counter(column)]
            free = [column for column in free if column not in counters]
            # Under a name that we do not know, numbers could be anything, unless nothing else is there.
            could_be_numbers = not table.named or len(free) == 1
            if fitting := [column for column in free if self._holds_labels(column, could_be_numbers)]:
                mention_guess(self._reading, table, fitting[0])
                return self._only("label", fitting)
            # One row for each class looks like a row number.
            free += [c for c in counters if kind == "class" and self._holds_labels(c, could_be_numbers=True)]
        mention_no_label(self._reading, table, free + sorted(filter(is_label_name, self._slices)))
        return None

    def _label_lists(self) -> str | None:
        """Under a name that could mean something else, so a classifier's must also hold its classes."""
        needs, names = self._reading.needs, _NAMES["several"].split()
        named = [column for column in self._free() if needs.several and simplified(column) in names]
        fitting = [
            c
            for c in named
            if needs.label == "number" or any(map(self._lists_classes, self._table.values(c)))
        ]
        return self._only("label", fitting) if fitting else None

    def _lists_classes(self, cell: Any) -> bool:
        if isinstance(values := cells.structured(cell), list):
            return bool(values) and all(map(self._shape.fits, values))
        return any(map(self._shape.is_name, re.split("[|;,]", str(cell))))

    def _class_names(self) -> str | None:
        """Names beside the indices outrank them, since the model may number its classes otherwise."""
        needs = self._reading.needs
        if needs.label != "class" or self._reading.source.has("label_map", "first_class_index"):
            return None
        model = ClassNames(needs.classes)
        for column in self._free():
            values = self._table.values(column) if simplified(column) in _CLASS_NAMES else []
            if values and all(cells.number(v) is None and len(model.find(str(v))) == 1 for v in values):
                return column
        return None

    def mention_second_text(self, label: str | None) -> None:
        is_open = "textPair" in self._roles and "textPair" not in self.found
        if is_open and not self._reading.source.columns.text:
            others = [c for c in self._free() if c != label and self._could_hold("text", c)]
            if prose := [column for column in others if self._is_prose(column)]:
                self._reading.warn(
                    f'only the column "{self.found["text"]}" of {self._table.name} is read, not '
                    f"{listed(prose)}; set columns.text, and columns.textPair if the model takes pairs"
                )

    def _is_counter(self, column: str) -> bool:
        """Whole numbers without a repeat or a gap, in any order."""
        values = self._table.values(column)
        whole = {n for value in values if (n := cells.number(value)) is not None and n.is_integer()}
        is_first = column == self._table.columns[0] or len(self._free()) > 1
        return (
            is_first
            and len(whole) == len(values) > 2
            and max(whole) - min(whole) < self._table.filled(column)
        )

    def _holds_labels(self, column: str, could_be_numbers: bool) -> bool:
        values, needs = self._table.values(column), self._reading.needs
        numbers = [number for value in values if (number := cells.number(value)) is not None]
        if len(numbers) * 2 <= len(values):
            return needs.label == "class" and any(map(self._shape.is_name, values))
        if needs.label == "number":
            return could_be_numbers
        indices = [n for n in numbers if n.is_integer() and -1 <= n <= (len(needs.classes) or n)]
        return could_be_numbers and len(indices) * 2 > len(values)
