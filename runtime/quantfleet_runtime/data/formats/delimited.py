"""CSV and TSV: finds the separator and the header, below any title, or finds that there is none."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

from quantfleet_runtime.data.cells import number
from quantfleet_runtime.data.columns import IMAGE_SUFFIXES, LabelShape, is_known_name
from quantfleet_runtime.data.formats import conll
from quantfleet_runtime.data.formats.records import records, uses_quoting
from quantfleet_runtime.data.formats.text_file import TextFile
from quantfleet_runtime.data.table import (
    ABSENT,
    PREVIEW_ROWS,
    Reading,
    Rows,
    Table,
    Unreadable,
    listed,
    numbered,
)

_DELIMITERS = "\t;|,"
"""On a tie the earlier wins, since text and decimal commas hold the later ones more often."""
_MAX_TITLE_ROWS = 20
_MAX_TITLE_FIGURES = 3
"""Rows of a title that look like data, such as "Rows,200"."""


@dataclass(frozen=True)
class Shape:
    delimiter: str
    width: int
    evenness: float
    """The share of rows that have this width."""
    header: list[str] | None
    header_is_known: bool
    first_line: int
    """Of the data."""


def read(reading: Reading, name: str, path: Path) -> Table:
    file = TextFile(reading, name, path)
    if "tokens" in reading.needs.roles and reading.source.format is None and conll.has_tagged_words(file):
        return conll.table_of(reading, file)
    return table_of(reading, file, detect(reading, file, _DELIMITERS))


def detect(reading: Reading, file: TextFile, delimiters: str) -> Shape:
    head = list(islice(file.lines(), PREVIEW_ROWS * 2))
    declared = re.fullmatch(r'"?sep=(.)"?\n', head[0]) if head else None
    if declared:
        head[0] = "\n"
    if delimiter := reading.source.delimiter or (declared and declared[1]):
        return _shape(reading, head, delimiter)
    shapes = [_shape(reading, head, delimiter) for delimiter in delimiters]
    if known := [shape for shape in shapes if shape.header_is_known]:
        return max(known, key=lambda shape: (shape.width > 1, shape.evenness, shape.width))
    if wide := [shape for shape in shapes if shape.width > 1 and shape.evenness >= 0.6]:
        return max(wide, key=lambda shape: round(shape.evenness, 1))
    return _shape(reading, head, "\t" if ".tsv" in file.name.lower() else delimiters[-1], width=1)


def _filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _shape(reading: Reading, head: list[str], delimiter: str, width: int | None = None) -> Shape:
    found = [(line, cells) for line, cells in records(head, delimiter) if _filled(cells)]
    if not found:
        return Shape(delimiter, 1, 0, None, False, 1)
    rows = [cells for _, cells in found]
    # From the end, so that in a short file the data outvotes the title.
    width = width or Counter(map(len, reversed(rows))).most_common(1)[0][0]
    index, is_known = None, False
    if reading.source.header is not False:
        index = _known_header(reading, rows, width)
        is_known = index is not None
        if index is None:
            index = _unknown_header(reading, rows, width)
    if index is not None:
        width = len(rows[index])
    body = rows[index or 0 :]
    evenness = sum(len(cells) == width for cells in body) / len(body)
    if index is None:
        below_title = (line for line, cells in found[:_MAX_TITLE_ROWS] if len(cells) >= width)
        return Shape(delimiter, width, evenness, None, False, next(below_title, 1))
    return Shape(delimiter, width, evenness, rows[index], is_known, found[index][0] + 1)


def _known_header(reading: Reading, rows: list[list[str]], width: int) -> int | None:
    shape = LabelShape(reading)
    candidates = []
    like_data = 0
    for index, cells in enumerate(rows[:_MAX_TITLE_ROWS]):
        below = [row for row in rows[index + 1 :] if row != cells]
        names = [
            cell
            for position, cell in enumerate(cells)
            if is_known_name(reading, cell)
            and not shape.is_name(cell)
            and not any(row[position : position + 1] == [cell] for row in below)
        ]
        if len(names) > 1 or (names and not like_data and not _has_label(reading, shape, cells, below)):
            candidates.append((len(names) > 1, _filled(cells) > 1 and len(cells) == width, -index))
        like_data += any(map(shape.fits, cells)) and len(cells) == width and _filled(cells) > 1
        if like_data > (0 if candidates else _MAX_TITLE_FIGURES):
            break
    if not candidates:
        return None
    several, is_whole, position = max(candidates)
    # A lone known word heads a single column only from the top; further down it is just a short text.
    return -position if several or is_whole or position == 0 else None


def _has_label(reading: Reading, shape: LabelShape, cells: list[str], below: list[list[str]]) -> bool:
    """A class's name above numbers ("text,spam") is no label: it names their column."""
    if len(cells) < 2 or not shape.fits(cells[1]):
        return False
    under = [row[1] for row in below if len(row) > 1 and row[1].strip()]
    if is_known_name(reading, cells[1]):
        return bool(under) and all(map(shape.is_name, under))
    is_word = shape.is_name(cells[1]) and number(cells[1]) is None
    return not (is_word and under and all(number(cell) is not None for cell in under))


def _unknown_header(reading: Reading, rows: list[list[str]], width: int) -> int | None:
    """A header has a word where the rows below it have numbers, class names or file names."""
    shape = LabelShape(reading)

    def is_typed(cell: str) -> bool:
        return shape.fits(cell) or cell.strip().lower().endswith(IMAGE_SUFFIXES)

    whole = [i for i, cells in enumerate(rows) if len(cells) == width and _filled(cells) >= min(width, 2)]
    if not whole:
        return 0 if reading.source.header else None
    lower = [rows[i] for i in whole[len(whole) // 4 + (len(whole) > 1) :]]
    typed = [p for p in range(width) if sum(is_typed(row[p]) for row in lower) >= len(lower) * 0.8]
    if typed:
        first_data = next(i for i in whole if any(is_typed(rows[i][p]) for p in typed))
        above = [i for i in range(min(first_data, _MAX_TITLE_ROWS)) if len(rows[i]) == width]
        above = [i for i in above if _filled(rows[i]) >= min(width, 2) or not rows[i][0].strip()]
        # Not a first row whose label is missing or mistyped.
        names = rows[above[-1]] if above else []
        is_short = all(len(cell.split()) <= 3 and not cell.endswith((".", "!")) for cell in names)
        if above and is_short and all(any(map(str.isalpha, names[p])) for p in typed if p):
            return above[-1]
    else:
        below = [rows[i] for i in whole[1:]]
        is_wordy = any(
            sum(" " in row[p].strip() for row in below) * 10 > len(below) * 9 for p in range(width)
        )
        if is_wordy and all(re.fullmatch(r"\w*", cell.strip()) for cell in rows[whole[0]]):
            return whole[0]
    return whole[0] if reading.source.header else None


def _column_names(header: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    names = []
    for position, cell in enumerate(header, 1):
        name = cell.strip() or f"column {position}"
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return names


def table_of(reading: Reading, file: TextFile, shape: Shape) -> Table:
    delimiter, width, header = shape.delimiter, shape.width, shape.header
    if header and not shape.header_is_known and reading.source.header is None:
        reading.warn(
            f"{file.name} line {shape.first_line - 1} ({listed(header, 5)}) is taken for the header; "
            "if it is data, set header: false"
        )
    columns = _column_names(header) if header else numbered(width)
    quoted = delimiter != "\t" or uses_quoting(file.lines())
    # Spreadsheets pad every row to the widest; a cell under such padding belongs to no column.
    while header and width > 1 and not header[width - 1].strip():
        width -= 1
    columns = columns[:width]

    def rows(_: Collection[str]) -> Rows:
        for line, cells in records(file.lines(), delimiter, quoted):
            if line < shape.first_line or cells == header or not (cells[0].strip() or _filled(cells)):
                continue
            if len(cells) <= width:
                yield line, dict(zip_longest(columns, cells, fillvalue=ABSENT))  # type: ignore[arg-type]
            elif not _filled(cells[width:]):
                yield line, dict(zip(columns, cells, strict=False))
            elif width == 1:
                yield line, {columns[0]: delimiter.join(cells)}
            else:
                yield (
                    line,
                    Unreadable(
                        f"it has {len(cells)} cells, not {width}; quote text that holds {delimiter!r}"
                    ),
                )

    return Table(file.name, columns, rows, named=header is not None, unit="line")
