"""A text per line. CoNLL files and spreadsheets' tab-separated exports are called .txt as well."""

from collections.abc import Collection
from pathlib import Path

from quantfleet_runtime.data.formats import conll, delimited
from quantfleet_runtime.data.formats.text_file import TextFile
from quantfleet_runtime.data.table import Reading, Rows, Table


def read(reading: Reading, name: str, path: Path) -> Table:
    file = TextFile(reading, name, path)
    roles = reading.needs.roles
    if reading.source.format is None:
        if "tokens" in roles and conll.is_conll(file):
            return conll.table_of(reading, file)
        shape = delimited.detect(reading, file, "\t;|,")
        # A sentence has commas and semicolons too, so those need a header to be believed.
        is_marked = shape.header_is_known or shape.delimiter == "\t" or reading.source.delimiter
        if (shape.width > 1 and is_marked) or len(roles) > 1:
            return delimited.table_of(reading, file, shape)
        if shape.width > 1 and shape.evenness == 1:
            reading.warn(f"each line of {name} is read as one text; if it is a table, set format: CSV")

    def rows(_: Collection[str]) -> Rows:
        return ((number, {roles[0]: line}) for number, line in enumerate(file.lines(), 1) if line.strip())

    return Table(name, [roles[0]], rows, unit="line")
