"""What a reader is given, and the one shape in which every format hands over its rows."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.data import DataSource
from quantfleet_runtime.core.samples import DataNeeds
from quantfleet_runtime.data.sampling import Reservoir, sampling_key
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
    slices: Sequence[str] = ()
    """Further columns to read, as the manifest names them."""

    @property
    def wants_labels(self) -> bool:
        return bool(self.needs.label) and not self.source.ignore_labels

    def with_source(self, **fields: Any) -> "Reading":
        """As if the manifest had set these. The warnings stay shared."""
        return replace(self, source=self.source.model_copy(update=fields))

    def tolerated(self, examined: int) -> int:
        """How many of so many may be unreadable."""
        return math.ceil(self.source.max_unreadable_percent / 100 * examined)

    def warn(self, message: str) -> None:
        self.warnings.append(f"{self.request.field}: {message}")

    def invalid(self, message: str) -> Failure:
        return self.request.failure(Cause.INVALID_DATA, message)

    def mismatched(self, message: str) -> Failure:
        return self.request.failure(Cause.LABELS_MISMATCHED, message)


# An image's size stands in for its bytes, which would be slow to print.
_print_row = json.JSONEncoder(
    sort_keys=True, default=lambda cell: len(cell) if isinstance(cell, bytes) else str(cell)
).encode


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
    holds_arrays: bool = False
    categories: Mapping[int, str] | None = None
    """Where a column's cells are a picture's objects: the names of their classes, by ID."""
    split_by_column: bool = False
    """Whether a column must still pick the split, since no file's name did."""

    def origin(self, place: int | str) -> str:
        if isinstance(place, int):
            return f"{self.name} {self.unit} {place}"
        return f"{self.name} {place}".strip()

    def is_empty(self) -> bool:
        return next(self.rows(self.columns[:1]), None) is None

    def select(self, columns: Collection[str | None]) -> Rows:
        """A pass that asks only for those of `columns` that the table has."""
        wanted = set(columns)
        return self.rows([column for column in self.columns if column in wanted])

    def converted(self, convert: Callable[[Row], Row], reads: Collection[str | None] = ()) -> "Table":
        """With its rows as `convert` changes them, which needs `reads` too and may raise `Unreadable`."""

        def rows(columns: Collection[str]) -> Rows:
            for place, row in self.select([*columns, *reads]):
                try:
                    yield place, row if isinstance(row, Unreadable) else convert(row)
                except Unreadable as problem:
                    yield place, problem

        return replace(self, rows=rows)

    @cached_property
    def _preview(self) -> tuple[dict[str, list[Any]], Counter[str]]:
        """A pass of its own, made only where the columns' names do not settle what they hold."""
        drawn: defaultdict[str, Reservoir[Any]] = defaultdict(lambda: Reservoir(PREVIEW_ROWS))
        counts: Counter[str] = Counter()
        known = set(self.columns)
        for _, row in self.rows(self.columns):
            if not isinstance(row, Unreadable):
                filled = {name: cell for name, cell in row.items() if name in known and not is_blank(cell)}
                key = sampling_key(_print_row(filled))
                for column, cell in filled.items():
                    drawn[column].offer(key, cell)
                    counts[column] += 1
        return {column: cells.in_order() for column, cells in drawn.items()}, counts

    def values(self, column: str) -> list[Any]:
        """Some of the column's cells that hold something, from anywhere in it, whatever the rows' order."""
        return self._preview[0].get(column, [])

    def filled(self, column: str) -> int:
        """How many of the column's cells hold something."""
        return self._preview[1][column]


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell is ABSENT or cell != cell


def numbered(width: int) -> list[str]:
    return [str(position + 1) for position in range(width)]


def simplified(name: str) -> str:
    """Equal for "Text Pair", "text_pair" and "textPair"."""
    return re.sub(r"[\W_]+", "", name.casefold())


def first_named(columns: Iterable[str], names: Iterable[str]) -> str | None:
    """The column that has the earliest of these simplified names."""
    by_name = {simplified(column): column for column in columns}
    return next((by_name[name] for name in names if name in by_name), None)


def listed(names: Iterable[object], limit: int = 12) -> str:
    shown = [str(name)[:60] for name in islice(names, limit + 1)]
    return ", ".join(shown[:limit]) + (", ..." if len(shown) > limit else "")
