"""CSV and TSV: finds the separator and the header, below any title, or finds that there is none."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

from quantfleet_runtime.data.cells import number
from quantfleet_runtime.data.columns import LabelShape, is_image, is_known_name
from quantfleet_runtime.data.formats import conll
from quantfleet_runtime.data.formats.records import records, uses_quoting
from quantfleet_runtime.data.formats.text_file import TextFile
from quantfleet_runtime.data.sampling import Reservoir, sampling_key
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
_LONG_FILE_ROWS = 100
"""From here on, a title cannot outvote the data."""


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


@dataclass(frozen=True)
class _Body:
    """What all of a long file's rows look like, whichever come first."""

    widths: Counter[int]
    rows: list[list[str]]
    """Some with one cell filled and some with several, so that a rare label is among them."""


def read(reading: Reading, name: str, path: Path) -> Table:
    file = TextFile(reading, name, path)
    if "tokens" in reading.needs.roles and reading.source.format is None and conll.has_tagged_words(file):
        return conll.table_of(reading, file)
    return table_of(reading, file, detect(reading, file))


def detect(reading: Reading, file: TextFile, delimiters: str = _DELIMITERS) -> Shape:
    """A header of known names settles it. Otherwise every row has a say, at the cost of a pass."""
    head = list(islice(file.lines(), PREVIEW_ROWS * 2))
    declared = re.fullmatch(r'"?sep=(.)"?\n', head[0]) if head else None
    if declared:
        head[0] = "\n"
    given = reading.source.delimiter or (declared and declared[1])
    if known := _with_known_header([_shape(reading, head, d) for d in given or delimiters]):
        return known
    bodies = {delimiter: _body(file, delimiter) for delimiter in given or delimiters}
    shapes = [_shape(reading, head, delimiter, body) for delimiter, body in bodies.items()]
    if known := _with_known_header(shapes):
        return known
    wide = [shape for shape in shapes if shape.width > 1 and shape.evenness >= 0.6]
    if given or wide:
        shape = max(wide or shapes, key=lambda shape: round(shape.evenness, 1))
    else:
        delimiter = "\t" if ".tsv" in file.name.lower() else delimiters[-1]
        shape = _shape(reading, head, delimiter, bodies.get(delimiter), width=1)
    if shape.width == 1:
        _mention_some_labels(reading, file, bodies.values())
    return shape


def has_known_header(reading: Reading, file: TextFile, delimiter: str) -> bool:
    shape = _shape(reading, list(islice(file.lines(), PREVIEW_ROWS * 2)), delimiter)
    return shape.header_is_known and shape.width > 1


def _with_known_header(shapes: list[Shape]) -> Shape | None:
    known = [shape for shape in shapes if shape.header_is_known]
    return max(known, key=lambda shape: (shape.width > 1, shape.evenness, shape.width), default=None)


def _body(file: TextFile, delimiter: str) -> _Body | None:
    widths: Counter[int] = Counter()
    single: Reservoir[list[str]] = Reservoir(PREVIEW_ROWS)
    several: Reservoir[list[str]] = Reservoir(PREVIEW_ROWS)
    for _, cells in records(file.lines(), delimiter):
        if filled := _filled(cells):
            widths[len(cells)] += 1
            (several if filled > 1 else single).offer(sampling_key(delimiter.join(cells)), cells)
    return (
        _Body(widths, single.in_order() + several.in_order()) if widths.total() >= _LONG_FILE_ROWS else None
    )


def _mention_some_labels(reading: Reading, file: TextFile, bodies: Iterable[_Body | None]) -> None:
    """Where most lines lack even the separator, the others' labels would become part of their texts."""
    if not reading.wants_labels:
        return
    shape = LabelShape(reading)
    for body in filter(None, bodies):
        ends = [cells[-1] for cells in body.rows if len(cells) > 1 and cells[-1].strip()]
        if len(ends) > 2 and sum(map(shape.fits, ends)) >= len(ends) * 0.8:
            reading.warn(
                f"each line of {file.name} is read as one cell, though some seem to end in a label; "
                "if they do, give every line the separator, also where its label is empty"
            )


def _filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _shape(
    reading: Reading, head: list[str], delimiter: str, body: _Body | None = None, width: int | None = None
) -> Shape:
    found = [(line, cells) for line, cells in records(head, delimiter) if _filled(cells)]
    if not found:
        return Shape(delimiter, 1, 0, None, False, 1)
    rows = [cells for _, cells in found]
    body = body if len(rows) >= _MAX_TITLE_ROWS else None  # The head may be a few rows of many lines.
    if body:
        width = width or max(body.widths, key=lambda width: (body.widths[width], width))
        rows = rows[:_MAX_TITLE_ROWS] + [cells for cells in body.rows if cells not in rows[:_MAX_TITLE_ROWS]]
    # From the end, so that in a short file the data outvotes the title.
    width = width or Counter(map(len, reversed(rows))).most_common(1)[0][0]
    index, is_known = None, False
    if reading.source.header is not False:
        index = _known_header(reading, rows, width)
        is_known = index is not None
        if index is None:
            index = _unknown_header(reading, rows, width, body)
    if index is not None:
        width = len(rows[index])
    widths = body.widths if body else Counter(map(len, rows[index or 0 :]))
    evenness = widths[width] / widths.total()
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
        single = [
            c for place, c in enumerate(cells) if not any(row[place : place + 1] == [c] for row in below)
        ]
        names = [cell for cell in single if is_known_name(reading, cell) and not shape.is_name(cell)]
        if reading.needs.several:  # It may have a column for each label.
            labels = [cell for cell in single if shape.is_name(cell) and number(cell) is None]
            names += labels if len(labels) >= len(reading.needs.classes) else []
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


def _unknown_header(reading: Reading, rows: list[list[str]], width: int, body: _Body | None) -> int | None:
    """A header has a word where the rows below it have numbers, class names or file names."""
    shape = LabelShape(reading)

    def is_typed(cell: str) -> bool:
        return shape.fits(cell) or is_image(cell.strip())

    def is_whole(cells: list[str]) -> bool:
        return len(cells) == width and _filled(cells) >= min(width, 2)

    whole = [i for i, cells in enumerate(rows) if is_whole(cells)]
    if not whole or (body and whole[0] >= _MAX_TITLE_ROWS):
        return 0 if reading.source.header else None
    lower = [rows[i] for i in whole[len(whole) // 4 + (len(whole) > 1) :]]
    below = [rows[i] for i in whole[1:]]
    if body:
        lower = below = [cells for cells in body.rows if is_whole(cells) and cells != rows[whole[0]]]
    filled = [[row[p] for row in lower if row[p].strip()] for p in range(width)]
    typed = [p for p, cells in enumerate(filled) if cells and sum(map(is_typed, cells)) >= len(cells) * 0.8]
    if typed:
        first_data = next(i for i in whole if any(is_typed(rows[i][p]) for p in typed))
        above = [i for i in range(min(first_data, _MAX_TITLE_ROWS)) if len(rows[i]) == width]
        above = [i for i in above if _filled(rows[i]) >= min(width, 2) or not rows[i][0].strip()]
        # pandas leaves its index unnamed. Any other empty cell is a row's missing label.
        has_index = sum(not cells[0].strip() for cells in rows) == 1
        above = [i for i in above if all(rows[i][p].strip() for p in typed if p or not has_index)]
        # Not a first row whose label is missing or mistyped.
        names = rows[above[-1]] if above else []
        is_short = all(len(cell.split()) <= 3 and not cell.endswith((".", "!")) for cell in names)
        if above and is_short and all(any(map(str.isalpha, names[p])) for p in typed if p):
            return above[-1]
    else:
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
                problem = f"it has {len(cells)} cells, not {width}; quote text that holds {delimiter!r}"
                yield line, Unreadable(problem)

    return Table(file.name, columns, rows, named=header is not None, unit="line")
