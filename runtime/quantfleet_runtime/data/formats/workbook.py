"""A spreadsheet's sheet, read like the CSV file that it would be saved as."""

import csv
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from quantfleet_api.failures import Cause
from quantfleet_runtime.data.formats import delimited
from quantfleet_runtime.data.formats.text_file import TextFile
from quantfleet_runtime.data.table import Reading, Rows, Table, Unreadable, listed, simplified

_LINE_BREAK = "\x1e"
"""Stands for one inside a cell, so that the CSV file's lines keep the numbers of the sheet's rows."""


def read(reading: Reading, name: str, path: Path) -> Table:
    as_csv = reading.with_source(delimiter=",", encoding="utf-8")
    files = {sheet: TextFile(as_csv, name, saved) for sheet, saved in _sheets(reading, name, path).items()}
    if not files:
        raise reading.request.failure(Cause.TOO_FEW_SAMPLES, f"{name} has no rows; check uri")
    tables = list(files)
    if len(files) > 1:
        tables = [sheet for sheet, file in files.items() if delimited.has_known_header(as_csv, file, ",")]
        if len(tables) != 1:
            raise reading.invalid(f"{name} has several sheets ({listed(files)}); set config to one of them")
        reading.warn(f'reading the sheet "{tables[0]}" of {name} (of {listed(files)}); set config to choose')
    file = files[tables[0]]
    table = delimited.table_of(as_csv, file, delimited.detect(as_csv, file, ","))

    def rows(columns: Collection[str]) -> Rows:
        for place, row in table.rows(columns):
            if isinstance(row, Unreadable):
                yield place, Unreadable("it has a cell outside the table's columns")
            else:
                yield place, {column: _with_line_breaks(cell) for column, cell in row.items()}

    return replace(table, rows=rows, unit="row")


def _sheets(reading: Reading, name: str, path: Path) -> dict[str, Path]:
    """The sheet that `config` names, or all that are visible, as CSV files. Empty ones are left out."""
    wanted, folder = reading.source.config, reading.request.new_folder()
    try:
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        chosen = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
        if wanted and wanted not in name.split("/")[:-1]:
            chosen = [sheet.name for sheet in sheets if simplified(sheet.name) == simplified(wanted)]
            if not chosen:
                known = listed(sheet.name for sheet in sheets)
                message = f'{name} has no sheet "{wanted}" (it has: {known}); correct config'
                raise reading.request.failure(Cause.SOURCE_NOT_FOUND, message)
        saved = {}
        for index, title in enumerate(chosen):
            if (sheet := book.get_sheet_by_name(title)).start:
                saved[title] = _save(sheet.iter_rows(), folder / f"{index}.csv")
        return saved
    except CalamineError as error:
        message = f"{name} is not a readable workbook ({error}); save it again, without a password"
        raise reading.invalid(message) from None


def _save(rows: Iterable[Iterable[Any]], path: Path) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(map(_as_text, row) for row in rows)
    return path


def _as_text(cell: Any) -> str:
    # A sheet has no integers.
    text = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n", _LINE_BREAK)


def _with_line_breaks(cell: Any) -> Any:
    return cell.replace(_LINE_BREAK, "\n") if isinstance(cell, str) else cell
