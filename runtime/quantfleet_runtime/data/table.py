"""What a reader is given, and the one shape in which every format hands over its rows."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.data import DataSource
from quantfleet_runtime.samples import DataNeeds
from quantfleet_runtime.sources.base import Request

PREVIEW_ROWS = 200


class Unreadable(Exception):
    """A row that is skipped and counted."""


ABSENT = object()
"""A cell that a short row lacks, as opposed to an empty one."""

Row = Mapping[str, Any]
Rows = Iterator[tuple[int | str, Row | Unreadable]]
"""Each with its place in the file. Blank rows are left out."""


@dataclass(frozen=True)
class Reading:
    source: DataSource
    needs: DataNeeds
    request: Request
    warnings: list[str] = field(default_factory=list)

    def warn(self, message: str) -> None:
        self.warnings.append(f"{self.request.field}: {message}")

    def invalid(self, message: str) -> Failure:
        return self.request.failure(Cause.INVALID_DATA, message)

    def mismatched(self, message: str) -> Failure:
        return self.request.failure(Cause.LABELS_MISMATCHED, message)


@dataclass(frozen=True)
class Table:
    name: str
    columns: Sequence[str]
    rows: Callable[[Collection[str]], Rows]
    """Starts a new pass. It may leave out the columns that are not asked for."""
    named: bool = True
    """False where the columns are only numbered, from "1"."""
    unit: str = "row"
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By column: what the file itself says that its indices stand for."""

    def origin(self, place: int | str) -> str:
        if isinstance(place, int):
            return f"{self.name} {self.unit} {place}"
        return f"{self.name} {place}".strip()

    @cached_property
    def preview(self) -> list[Row]:
        rows = islice(self.rows(self.columns), PREVIEW_ROWS)
        return [row for _, row in rows if not isinstance(row, Unreadable)]

    def values(self, column: str) -> list[Any]:
        """The column's first cells that hold something."""
        cells = (row.get(column) for row in self.preview)
        return [cell for cell in cells if cell is not None and cell is not ABSENT and cell != ""]


def numbered(width: int) -> list[str]:
    return [str(position + 1) for position in range(width)]


def simplified(name: str) -> str:
    """Equal for "Text Pair", "text_pair" and "textPair"."""
    return re.sub(r"[\W_]+", "", name.casefold())


def listed(names: Iterable[object], limit: int = 12) -> str:
    shown = [str(name)[:60] for name in islice(names, limit + 1)]
    return ", ".join(shown[:limit]) + (", ..." if len(shown) > limit else "")
