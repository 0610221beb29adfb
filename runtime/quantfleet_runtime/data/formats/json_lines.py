"""A JSON value per line, and how a stream of JSON values becomes a table."""

import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from quantfleet_runtime.data.chats import is_chat
from quantfleet_runtime.data.formats.text_file import TextFile
from quantfleet_runtime.data.table import Reading, Row, Rows, Table, Unreadable, numbered

_MAX_KEYS = 10_000
"""Beyond this the keys are data, and no names of columns."""

Values = Iterator[tuple[int | str, Any]]


def read(reading: Reading, name: str, path: Path) -> Table:
    return lines_table(reading, TextFile(reading, name, path))


def lines_table(reading: Reading, file: TextFile) -> Table:
    def values() -> Values:
        for number, line in enumerate(file.lines(), 1):
            if line.strip():
                try:
                    yield number, json.loads(line.rstrip().removesuffix(","), strict=False)
                except (ValueError, RecursionError) as error:
                    yield number, Unreadable(f"it is not valid JSON ({getattr(error, 'msg', 'too deep')})")

    return table_of(reading, file.name, values, "line")


def table_of(reading: Reading, name: str, values: Callable[[], Values], unit: str) -> Table:
    def rows(_: Collection[str]) -> Rows:
        for place, value in values():
            if isinstance(value, dict) and isinstance(value.get("paragraphs"), list):
                yield from _squad_questions(value, place)
            else:
                yield place, _row(reading, value)

    # From every row, because a label may first appear in the last.
    positions: dict[str, int] = {}
    first = None
    for _, row in rows(()):
        first = row if first is None else first
        for position, key in enumerate(() if isinstance(row, Unreadable) else row):
            if key in positions or len(positions) < _MAX_KEYS:
                positions[key] = max(position, positions.get(key, 0))
    columns = sorted(positions, key=lambda key: (positions[key], key))
    if first is not None and not columns:
        raise reading.invalid(
            f"{name} has no readable row ({first}); give one JSON object per line, "
            "or set format: JSON for a single document"
        )
    return Table(name, columns, rows, named=columns != numbered(len(columns)), unit=unit)


def _row(reading: Reading, value: Any) -> Row | Unreadable:
    if isinstance(value, dict | Unreadable):
        return value
    roles = reading.needs.roles
    if (isinstance(value, str) and roles) or (isinstance(value, list) and roles == ("tokens",)):
        return {roles[0]: value}
    if reading.needs.passage_characters and is_chat(value):
        return {"messages": value}
    if isinstance(value, list):
        return dict(zip(numbered(len(value)), value, strict=True))
    return Unreadable("it is not a JSON object")


def _squad_questions(article: dict[str, Any], place: int | str) -> Rows:
    try:
        for paragraph in article["paragraphs"]:
            for position, entry in enumerate(paragraph["qas"], 1):
                answers = [] if entry.get("is_impossible") else entry.get("answers")
                row = {"question": entry.get("question"), "context": paragraph["context"], "answers": answers}
                yield f"question {entry.get('id', f'{position} of article {place}')}", row
    except (KeyError, TypeError, AttributeError):
        yield place, Unreadable("it has a paragraph without context or qas")
