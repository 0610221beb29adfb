"""The columns of `gate.slices`, and their cells as text."""

import json
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from quantfleet_runtime.data import cells
from quantfleet_runtime.data.table import Reading, Unreadable, simplified

EMPTY = "(empty)"
_WHOLE = re.compile(r"(-?\d+)(?:\.0*|,00?)", re.ASCII)


def slice_columns(reading: Reading, columns: Sequence[str]) -> dict[str, str]:
    """By the manifest's name for it, each column that is among these."""
    loose = {simplified(column): column for column in reversed(columns)}
    found = {name: name if name in columns else loose.get(simplified(name)) for name in reading.slices}
    return {name: column for name, column in found.items() if column is not None}


def slice_value(cell: Any, names: Sequence[str] = ()) -> str:
    """One spelling for 1, 1.0 and "1". Codes such as "007" and "1.10" stay as they are.

    `names` is what the file says that the column's indices stand for.
    """
    if isinstance(cell, np.ndarray | np.generic):
        # By way of its text, or a float32 of 0.1 would read 0.10000000149.
        is_number = cell.size == 1 and cell.dtype.kind == "f"
        cell = float(str(cell.squeeze())) if is_number else cell.squeeze().tolist()
    if isinstance(cell, int) and 0 <= cell < len(names):
        return names[cell]
    if isinstance(cell, list | dict):
        return json.dumps(cell, sort_keys=True, default=str) if cell else EMPTY
    try:
        value = cells.text(str(cell) if isinstance(cell, Decimal) else cell)
    except Unreadable:
        return EMPTY
    if whole := _WHOLE.fullmatch(value):
        return whole[1]
    return value.lower() if value.lower() in ("true", "false") else unicodedata.normalize("NFC", value)
