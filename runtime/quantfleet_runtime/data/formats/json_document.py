"""One JSON document: an array of rows, bare or under a key (as in SQuAD), or an object of columns.

Arrays are decoded a row at a time, so their length costs no memory.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from quantfleet_runtime.data.columns import is_label_name
from quantfleet_runtime.data.formats import json_lines
from quantfleet_runtime.data.formats.text_file import MAX_RECORD_CHARACTERS, TextFile
from quantfleet_runtime.data.table import Reading, Table, listed

_ROW_KEYS = ("data", "rows", "records", "examples", "items", "samples", "instances")
_SPACE = re.compile(r"\s*")


class Cursor:
    def __init__(self, reading: Reading, file: TextFile) -> None:
        self._reading, self._file = reading, file
        self._chunks = file.chunks()
        self._decode = json.JSONDecoder(strict=False).raw_decode
        self._text, self._position, self._lines_before = "", 0, 0

    def _extend(self) -> bool:
        """At least doubles what is unread, so that a long value is decoded only a few times over."""
        unread, added = self._text[self._position :], ""
        while len(added) <= len(unread) and (chunk := next(self._chunks, None)) is not None:
            added += chunk
        if added:
            self._lines_before += self._text.count("\n", 0, self._position)
            self._text, self._position = unread + added, 0
        return bool(added)

    def peek(self) -> str:
        while True:
            self._position = space.end() if (space := _SPACE.match(self._text, self._position)) else 0
            if self._position < len(self._text) or not self._extend():
                return self._text[self._position : self._position + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._position += found
        return found

    def invalid(self, problem: str, position: int | None = None) -> Exception:
        line = self._lines_before + self._text.count("\n", 0, position or self._position) + 1
        return self._reading.invalid(
            f"{self._file.name} line {line} is not valid JSON ({problem}); repair it"
        )

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._text, self._position)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if is_cut and len(self._text) - self._position > MAX_RECORD_CHARACTERS:
                    raise self._file.too_long() from None
                if not is_cut or not self._extend():
                    raise self.invalid(error.msg, error.pos) from None
            except (RecursionError, ValueError):
                raise self.invalid("a value is too large or too deep") from None
            else:
                # A number may go on in the next chunk.
                if end < len(self._text) - 2 or not self._extend():
                    self._position = end
                    return value

    def members(self, closing: str) -> Iterator[None]:
        """Stops before each member of the array or object that was just opened."""
        while not self.take(closing):
            yield
            if not self.take(",") and self.peek() != closing:
                raise self.invalid(f"expected , or {closing}")


def read(reading: Reading, name: str, path: Path) -> Table:
    file = TextFile(reading, name, path)
    if _has_value_per_line(file):
        return json_lines.lines_table(reading, file)
    return json_lines.table_of(reading, name, lambda: enumerate(_rows(reading, file), 1), "row")


def _has_value_per_line(file: TextFile) -> bool:
    """Hugging Face and Spark call JSON Lines .json."""
    start = "".join(islice(file.chunks(), 16)).lstrip()
    first, _, rest = start.partition("\n")
    try:
        json.loads(first, strict=False)
    except (ValueError, RecursionError):
        return False
    return bool(rest.strip())


def _rows(reading: Reading, file: TextFile) -> Iterator[Any]:
    cursor = Cursor(reading, file)
    while cursor.peek():
        if cursor.take("["):
            yield from (cursor.value() for _ in cursor.members("]"))
        elif cursor.take("{"):
            yield from _rows_of_object(reading, file, cursor)
        else:
            raise cursor.invalid("expected [ or {")


def _rows_of_object(reading: Reading, file: TextFile, cursor: Cursor) -> Iterator[Any]:
    others: dict[str, Any] = {}
    streamed, count = False, 0
    for _ in cursor.members("}"):
        key = str(cursor.value())
        if not cursor.take(":"):
            raise cursor.invalid("expected :")
        if key in _ROW_KEYS and not streamed and cursor.take("["):
            streamed, names = True, others.get("columns")
            for _ in cursor.members("]"):
                row, count = cursor.value(), count + 1
                is_positional = isinstance(row, list) and isinstance(names, list)
                yield dict(zip(map(str, names or ()), row, strict=False)) if is_positional else row
        else:
            others[key] = cursor.value()
    if streamed:
        _mention_labels_apart(reading, file, others, count)
    else:
        yield from _rows_in_memory(reading, file, others)


def _mention_labels_apart(reading: Reading, file: TextFile, document: dict[str, Any], rows: int) -> None:
    """As in scikit-learn's {"data": [...], "target": [...]}."""
    if reading.wants_labels:
        for key, value in document.items():
            if is_label_name(key) and isinstance(value, list) and len(value) == rows:
                reading.warn(f'"{key}" in {file.name} is not read; if it holds labels, save each in its row')


def _rows_in_memory(reading: Reading, file: TextFile, document: dict[str, Any]) -> Iterator[Any]:
    values = list(document.values())
    arrays = [key for key, v in document.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    are_columns = all(isinstance(v, list) for v in values) and len(arrays) < len(values)
    if are_columns and len(set(map(len, values))) == 1:
        yield from (dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True))
    elif len(arrays) == 1 and arrays[0] != "answers":
        yield from (rows := document.pop(arrays[0]))
        _mention_labels_apart(reading, file, document, len(rows))
    elif arrays and arrays != ["answers"]:
        raise reading.invalid(
            f"{file.name} holds several arrays ({listed(arrays)}); save one of them by itself"
        )
    elif values and all(isinstance(v, dict) for v in values):
        # pandas writes {column: {row number: cell}} unless told otherwise.
        if all(key.isdecimal() for key in values[0]):
            yield from ({name: column.get(key) for name, column in document.items()} for key in values[0])
        else:
            yield from values
    else:
        yield document
