"""Splits lines into cells, so that one stray quote never swallows the rows after it."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator

from quantfleet_runtime.data.formats.text_file import MAX_RECORD_CHARACTERS

_MAX_LINES_PER_RECORD = 2000

csv.field_size_limit(MAX_RECORD_CHARACTERS)


def records(lines: Iterable[str], delimiter: str, quoted: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Each with the number of its first line. A line whose quotes do not pair up is split as it stands."""
    source = iter(lines)
    ahead: deque[str] = deque()

    def record_lines(first: str) -> Iterator[str]:
        yield first
        for position in range(_MAX_LINES_PER_RECORD):
            if position == len(ahead):
                if (following := next(source, None)) is None:
                    return
                ahead.append(following)
            yield ahead[position]

    number = 0
    while (line := ahead.popleft() if ahead else next(source, None)) is not None:
        number += 1
        if quoted and '"' in line:
            reader = csv.reader(
                record_lines(line), delimiter=delimiter, strict=True, skipinitialspace=delimiter != " "
            )
            try:
                cells = next(reader)
            except csv.Error:
                cells = _loosely_quoted(line, delimiter)
            else:
                continued = [ahead[i] for i in range(reader.line_num - 1)]
                if not _are_rows(line, continued, delimiter, len(cells)):
                    yield number, cells
                    for _ in continued:
                        ahead.popleft()
                    number += len(continued)
                    continue
                cells = line.rstrip("\n").split(delimiter)
            yield number, cells
        else:
            yield number, line.rstrip("\n").split(delimiter)


def _are_rows(first: str, continued: list[str], delimiter: str, width: int) -> bool:
    """Whether a quote that opens on one row and closes on a later one joined rows that are each whole."""
    if not continued or width < 2:
        return False
    rows = [line.rstrip("\n").split(delimiter) for line in (first, *continued) if line.strip()]
    if any(len(cells) != width or not all(map(str.strip, cells)) for cells in rows):
        return False
    # Prose has a space after its commas, where the row itself has none.
    spaced = f"{delimiter} "
    if spaced not in first.partition('"')[0] and any(spaced in line.partition('"')[0] for line in continued):
        return False
    columns = list(zip(*rows, strict=True))
    if any(re.fullmatch(r'"[^"]*"', cell) for cell in rows[-1]):
        return False
    if any(len({cell[0].isdigit() for cell in column}) > 1 and _are_words(column[-1:]) for column in columns):
        return False
    # Prose over several lines has commas too, but no column of labels.
    return delimiter == "\t" or any(map(_are_words, columns))


def _are_words(cells: Iterable[str]) -> bool:
    return all(re.fullmatch(r"[\w.-]+", cell) for cell in cells)


def _loosely_quoted(line: str, delimiter: str) -> list[str]:
    """Reads spaces after a closing quote, and quotes escaped with a backslash."""
    mark = re.escape(delimiter)
    cell = re.compile(rf' *"((?:\\"|""|[^"])*)" *(?:{mark}|$)|([^{mark}]*)(?:{mark}|$)')
    line, cells, position = line.rstrip("\n"), [], 0
    while position < len(line) and (match := cell.match(line, position)):
        cells.append(match[2] if match[1] is None else re.sub(r'[\\"]"', '"', match[1]))
        position = match.end()
    return [*cells, ""] if line.endswith(delimiter) else cells


def uses_quoting(lines: Iterable[str]) -> bool:
    """Whether a TSV file's quotes are CSV quoting, as spreadsheets and pandas write, or part of its text."""
    cell = r'(?:"[^"]*(?:""[^"]*)*"|[^"\t\n]*)'
    well_formed = re.compile(rf"{cell}(?:\t{cell})*\n?")
    record = ""
    for line in lines:
        if not record and '"' not in line:
            continue
        record += line
        if record.count('"') % 2 == 0:
            if not well_formed.fullmatch(record):
                return False
            record = ""
        if record.count("\n") > _MAX_LINES_PER_RECORD:
            break
    return not record
