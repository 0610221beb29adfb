"""From a cell, as any format stores it, to a value."""

import ast
import base64
import binascii
import json
import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from quantfleet_runtime.data.table import ABSENT, Unreadable, is_blank

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_GROUPED = re.compile(r"[-+]?\d{1,3}(?P<mark>[.,' ])\d{3}((?P=mark)\d{3})*([.,]\d+)?", re.ASCII)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ARRAY = re.compile(rf"\[\s*(?:(?:{_QUOTED}|-?\d+)(?:\s+|(?=\])))*\]")


@dataclass(frozen=True)
class FileName:
    """An image that is fetched only if its row is sampled."""

    name: str


def number(cell: Any) -> float | None:
    """Reads "4.75", "4,75" and "1,234.5". In "1,234" the comma counts as a decimal one."""
    if isinstance(cell, str):
        cell = unicodedata.normalize("NFKC", cell).strip().replace("\N{MINUS SIGN}", "-")
        if not _NUMBER.fullmatch(cell):
            if not (grouped := _GROUPED.fullmatch(cell)):
                return None
            cell = cell.replace(grouped["mark"], "")
        cell = cell.replace(",", ".")
    try:
        value = float(cell)
    except (TypeError, ValueError, OverflowError):
        return None
    return value if math.isfinite(value) else None


def text(cell: Any) -> str:
    if isinstance(cell, str):
        value = cell.strip()
    elif isinstance(cell, bytes):
        value = cell.decode(errors="replace").strip()
    elif cell is None or cell is ABSENT or (isinstance(cell, float) and math.isnan(cell)):
        value = ""
    elif isinstance(cell, int | float):
        value = str(cell)
    else:
        raise Unreadable(f"holds a {type(cell).__name__}, not text")
    if not value:
        raise Unreadable("is empty")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:  # Half an emoji, from a JSON escape; tokenizers refuse it.
            return value.encode(errors="replace").decode()
    return value


def structured(cell: Any) -> Any:
    """The list or mapping that JSON, Python or NumPy printed into a cell, or else the cell."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    printed = re.sub(r"array\((\[.*?\])(?:,\s*dtype=\w+)?\)", r"\1", cell.strip(), flags=re.DOTALL)
    # NumPy prints no commas, and Python would join the neighbouring strings into one.
    if _ARRAY.fullmatch(printed):
        printed = f"[{','.join(re.findall(rf'{_QUOTED}|-?[0-9]+', printed))}]"
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(printed)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return cell


def sequence(cell: Any) -> list[Any]:
    cell = structured(cell)
    if isinstance(cell, str):
        cell = cell.split()
    if not isinstance(cell, list) or not cell:
        raise Unreadable("holds no list of words")
    return cell


def words(cell: Any) -> list[str]:
    return [str(word) for word in sequence(cell)]


def passages(cell: Any) -> list[str]:
    """One text, or a list of them."""
    found = structured(cell)
    is_list = isinstance(cell, list) or (isinstance(found, list) and all(isinstance(v, str) for v in found))
    return [text(value) for value in (found if is_list else [cell])]


def optional_passages(cell: Any) -> list[str]:
    return [] if is_blank(cell) else passages(cell)


def image(cell: Any) -> bytes | FileName:
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes):
        return cell
    name = text(cell)
    if name.startswith("data:"):
        try:
            return base64.b64decode(name.partition(",")[2])
        except binascii.Error:
            raise Unreadable("is not valid base64") from None
    if "://" in name:
        raise Unreadable("is a URL; put the image beside the table and give its file name")
    return FileName(name.replace("\\", "/"))


BY_ROLE: dict[str, Callable[[Any], Any]] = {
    "image": image,
    "tokens": words,
    "passages": passages,
    "negatives": optional_passages,
}
"""Every other role is text."""
