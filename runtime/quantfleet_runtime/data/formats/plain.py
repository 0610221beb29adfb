"""A text per line, or running text for a language model.

CoNLL files and spreadsheets' tab-separated exports are called .txt as well.
"""

from collections.abc import Collection
from itertools import chain
from pathlib import Path

from quantfleet_runtime.data.formats import conll, delimited
from quantfleet_runtime.data.formats.text_file import TextFile
from quantfleet_runtime.data.table import Reading, Rows, Table


def read(reading: Reading, name: str, path: Path) -> Table:
    file = TextFile(reading, name, path)
    roles = reading.needs.roles
    size, source = reading.needs.passage_characters, reading.source
    if size and (source.format or not source.has("columns", "delimiter", "header")):
        if source.format is None and delimited.has_known_header(reading, file, source.delimiter or "\t"):
            return delimited.table_of(reading, file, delimited.detect(reading, file, "\t"))
        return Table(name, ["text"], lambda _: _passages(file, size), unit="line")
    if source.format is None:
        if "tokens" in roles and conll.is_conll(file):
            return conll.table_of(reading, file)
        shape = delimited.detect(reading, file)
        # A sentence has commas and semicolons too, so those need a header to be believed.
        is_marked = shape.header_is_known or shape.delimiter == "\t" or reading.source.delimiter
        if (shape.width > 1 and is_marked) or len(roles) > 1:
            return delimited.table_of(reading, file, shape)
        if shape.width > 1 and shape.evenness == 1:
            reading.warn(f"each line of {name} is read as one text; if it is a table, set format: CSV")

    def rows(_: Collection[str]) -> Rows:
        return ((number, {roles[0]: line}) for number, line in enumerate(file.lines(), 1) if line.strip())

    return Table(name, [roles[0]], rows, unit="line")


def _passages(file: TextFile, size: int) -> Rows:
    """Pieces of about `size` characters, cut between paragraphs, else lines, else words."""
    line, held = 1, ""
    for chunk in chain(file.chunks(), [None]):
        held += chunk or ""
        while len(held) > (size if chunk is not None else 0):
            breaks = (held.rfind(mark, size // 2, size) for mark in ("\n\n", "\n", " "))
            end = size if len(held) <= size else next((at + 1 for at in breaks if at > 0), size)
            passage, held = held[:end], held[end:]
            if passage.strip():
                yield line, {"text": passage}
            line += passage.count("\n")
