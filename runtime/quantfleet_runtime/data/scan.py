"""One pass over a source's tables, which counts their rows and keeps a sample of them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from quantfleet_api.failures import Cause
from quantfleet_runtime.core.samples import Label
from quantfleet_runtime.data import cells, chats, label_lists, labels, layout, objects
from quantfleet_runtime.data.columns import find_columns
from quantfleet_runtime.data.image_folders import ImageFinder
from quantfleet_runtime.data.repeats import Copies, Version, identity
from quantfleet_runtime.data.sampling import Reservoir, sampling_key
from quantfleet_runtime.data.slices import EMPTY, slice_columns, slice_value
from quantfleet_runtime.data.table import ABSENT, Reading, Row, Table, Unreadable, simplified

log = logging.getLogger(__name__)

_EXAMPLES = 3
_LABELS = labels.BY_KIND | {"objects": objects.ObjectLabels}


@dataclass(frozen=True)
class Part:
    table: Table
    inputs: dict[str, str]
    """The columns, by role."""
    label: str | None


def parts(reading: Reading, tables: Iterable[Table]) -> Iterator[Part]:
    """Shards find their columns together, so that it does not matter which rows lie in which."""
    tables = (label_lists.with_label_column(reading, table) for table in tables)
    filled = (table for table in tables if not table.is_empty())
    if reading.needs.tensors is not None:  # One at a time, because each holds its arrays.
        yield from (Part(table, *find_columns(reading, table)) for table in filled)
        return
    groups: list[list[Table]] = []
    for table in sorted(filled, key=lambda table: -len(table.columns)):
        if group := next((group for group in groups if _covers(group[0], table)), None):
            group.append(table)
        else:
            groups.append([table])
    has_objects = reading.needs.label == "objects"
    for group in groups:
        inputs, label = find_columns(reading, _joined(group))
        for table in group:
            yield Part(objects.with_objects(table, label) if label and has_objects else table, inputs, label)


def _covers(widest: Table, table: Table) -> bool:
    return widest.named == table.named and set(table.columns) <= set(widest.columns)


def _joined(tables: list[Table]) -> Table:
    return replace(tables[0], rows=lambda columns: chain.from_iterable(t.select(columns) for t in tables))


@dataclass
class Skipped:
    """Unreadable rows: how many, and the first few."""

    count: int = 0
    examples: list[str] = field(default_factory=list)

    def __add__(self, other: "Skipped") -> "Skipped":
        return Skipped(self.count + other.count, (self.examples + other.examples)[:_EXAMPLES])

    def add(self, origin: str, problem: str) -> None:
        self.count += 1
        if len(self.examples) < _EXAMPLES:
            self.examples.append(f"{origin}: {problem}")

    def refuse_if_many(self, reading: Reading, examined: int, what: str) -> None:
        if self.count > reading.tolerated(examined) or 0 < self.count == examined:
            raise reading.invalid(
                f"{self.count} of {examined} {what} are unreadable ({'; '.join(self.examples)}); "
                "repair them, or raise maxUnreadablePercent"
            )


class Scan:
    def __init__(
        self,
        reading: Reading,
        parts: Callable[[], Iterable[Part]],
        images: ImageFinder,
        *,
        seed: int,
        distinct: bool,
    ) -> None:
        self._reading, self._parts, self._images = reading, parts, images
        self._seed, self._distinct = seed, distinct
        kind = None if reading.source.ignore_labels else reading.needs.label
        readers = label_lists.BY_KIND if reading.needs.several else _LABELS
        self._labels = readers[kind](reading) if kind else None
        self.rows = 0
        self.skipped = Skipped()
        self.columns: dict[str, None] = {}
        self.label_column: str | None = None

    def resolve(self, noted: Any) -> Label | None:
        return self._labels.resolve(noted) if self._labels and noted is not None else None

    def is_labelled(self, noted: Any) -> bool:
        return self._labels is not None and noted is not None and self._labels.is_labelled(noted)

    def label_files(self, copies: Copies) -> list[str]:
        noted = (version.noted for version in copies.versions.values())
        return [name for one in noted for name in self._labels.files(one)] if self._labels else []

    def complete(
        self, copies: Copies, size: tuple[int, int], image: bytes, paths: Mapping[str, Path]
    ) -> None:
        """Shows the labels of a sampled row its picture. Raises `Unreadable`."""
        versions = [
            replace(one, noted=self._labels.complete(one.noted, one.origin, size, image, paths))
            if self._labels and one.noted is not None
            else one
            for one in copies.versions.values()
        ]
        copies.versions = {}
        for version in versions:
            copies.add(version)

    def sample(self, size: int, *, after: int = -1, labelled_only: bool = False) -> Reservoir[Copies]:
        """The inputs whose keys follow `after`. What is labelled is known only from the second pass on."""
        is_first, self.rows, self.skipped = not self.rows, 0, Skipped()
        reservoir: Reservoir[Copies] = Reservoir(size)
        for part in self._parts():
            table, slices = part.table, slice_columns(self._reading, part.table.columns)
            for place, row, inputs, noted in self._read(part, slices.values()):
                key = sampling_key(self._identity(inputs), self._seed)
                if key <= after or (labelled_only and not self.is_labelled(noted)):
                    continue
                if copies := reservoir.offer(key, Copies(key, inputs)):
                    copies.add(Version(noted, self._slices(table, slices, row), table.origin(place)))
                    copies.add_spelling(inputs)
        if is_first:
            self._finish()
        return reservoir

    def each(self) -> Iterator[tuple[dict[str, Any], Version]]:
        """Every readable row, for a reader that samples them in a way of its own."""
        for part in self._parts():
            table, slices = part.table, slice_columns(self._reading, part.table.columns)
            for place, row, inputs, noted in self._read(part, slices.values()):
                yield inputs, Version(noted, self._slices(table, slices, row), table.origin(place))
        self._finish()

    def _slices(self, table: Table, columns: dict[str, str], row: Row) -> dict[str, str]:
        values = dict.fromkeys(self._reading.slices, EMPTY)
        for name, column in columns.items():
            values[name] = slice_value(row.get(column), table.class_names.get(column, ()))
        return values

    def _identity(self, inputs: dict[str, Any]) -> bytes | str:
        if not self._distinct:
            return str(self.rows)
        # By name, or every picture would have to be fetched. Those that are sampled are compared later.
        image = inputs.get("image")
        return self._images.short_name(image.name) if isinstance(image, cells.FileName) else identity(inputs)

    def _read(
        self, part: Part, slices: Iterable[str]
    ) -> Iterator[tuple[int | str, Row, dict[str, Any], Any]]:
        """The split's readable rows, each with its place, its inputs and its noted label."""
        reading, table = self._reading, part.table
        self.columns |= dict.fromkeys(table.columns)
        by_role: dict[str, Callable[[Any], Any]] = cells.BY_ROLE | chats.BY_ROLE
        readers = [
            (role, column, by_role.get(role, cells.text) if reading.needs.tensors is None else np.asarray)
            for role, column in part.inputs.items()
        ]
        if self._labels and part.label:
            self._labels.start(table, part.label)
            self.label_column = part.label
        split = self._split_column(table)
        for place, row in table.select({*part.inputs.values(), part.label, split, *slices}):
            if isinstance(row, Unreadable):
                self.rows += 1
                self.skipped.add(table.origin(place), str(row))
            elif split is None or layout.same_split(str(reading.source.split), str(row.get(split))):
                self.rows += 1
                if self.rows % 1_000_000 == 0:
                    log.info("Read %d rows of %s", self.rows, reading.request.field)
                try:
                    yield place, row, *self._parse(part, readers, place, row)
                except Unreadable as problem:
                    self.skipped.add(table.origin(place), str(problem))
        if split and not self.rows:
            raise layout.no_such_split(reading, sorted(set(map(str, table.values(split)))))

    def _split_column(self, table: Table) -> str | None:
        columns = () if table.holds_arrays else table.columns
        column = next((column for column in columns if simplified(column) == "split"), None)
        if table.split_by_column and column is None:
            raise layout.no_such_split(self._reading, [])
        if column and self._reading.source.split is None:
            self._reading.warn(
                f"{table.name} is read whole, whatever its split column says; set split to choose"
            )
        return column if table.split_by_column else None

    def _parse(
        self, part: Part, readers: list[tuple[str, str, Callable[[Any], Any]]], place: int | str, row: Row
    ) -> tuple[dict[str, Any], Any]:
        inputs, noted, column = {}, None, ""
        try:
            for role, column, read in readers:
                inputs[role] = read(row.get(column))
            if self._labels and part.label:
                column = part.label
                if (cell := row.get(column)) is ABSENT:
                    raise Unreadable("is missing")
                noted = self._labels.note(cell, place, inputs)
        except Unreadable as problem:
            raise Unreadable(f'column "{column}" {problem}') from None
        if isinstance(image := inputs.get("image"), cells.FileName):
            inputs["image"] = cells.FileName(self._images.locate(part.table.name, image.name))
        return inputs, noted

    def _finish(self) -> None:
        if not self.rows:
            message = f"{self._reading.request.uri} has no rows; check uri"
            raise self._reading.request.failure(Cause.TOO_FEW_SAMPLES, message)
        self.skipped.refuse_if_many(self._reading, self.rows, "rows")
        if self._labels:
            self._labels.finish()
