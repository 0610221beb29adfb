"""Samples a source's rows in one pass, then fetches and checks only the sampled images."""

import logging
import math
import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import numpy as np

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.data import DataSource
from quantfleet_runtime.data import cells, chats, labels, layout
from quantfleet_runtime.data.columns import find_columns
from quantfleet_runtime.data.formats import open_table
from quantfleet_runtime.data.image_folders import ImageFinder, folder_table, tables_of_images
from quantfleet_runtime.data.sampling import Reservoir
from quantfleet_runtime.data.table import ABSENT, Reading, Row, Table, Unreadable, listed, simplified
from quantfleet_runtime.images import decode_image
from quantfleet_runtime.samples import DataNeeds, Label, Sample
from quantfleet_runtime.sources.base import Request
from quantfleet_runtime.sources.fetching import Files
from quantfleet_runtime.sources.trust import private_ca
from quantfleet_runtime.stages.context import Access
from quantfleet_runtime.stages.prepared import SourcePin

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    samples: Sequence[Sample]
    """In seeded random order. Image files are read on access, so keep the scratch folder until then."""
    pin: SourcePin
    warnings: list[str]


def read_dataset(
    source: DataSource, field: str, needs: DataNeeds, access: Access, *, count: int, seed: int
) -> Dataset:
    """At most `count` samples. A larger count only appends to a smaller one."""
    reading = Reading(source, needs, Request(source, field, access, wants_data=True))
    with reading.request.disk_errors(), private_ca(reading.request):
        files = Files(reading.request)
        scan = _Scan(reading, count, seed)
        for table, by_column in _tables(reading, files, seed):
            scan.read(table, by_column)
        samples = scan.samples(ImageFinder(files))
        pin = files.pin().model_copy(update={"rows": scan.rows, "unreadable_rows": scan.unreadable})
    log.info("Sampled %d of the %d rows of %s", len(samples), scan.rows, field)
    return Dataset(samples, pin, list(dict.fromkeys(reading.warnings)))


def _tables(reading: Reading, files: Files, seed: int) -> Iterator[tuple[Table, bool]]:
    """Each with whether the split must still be picked by a column."""
    names, declared = layout.declared_files(reading, files)
    images = [name for name in names if layout.is_image(name)] if "image" in reading.needs.roles else []
    tables = names if files.tree.file else layout.data_files(reading, names)
    metadata = [name for name in tables if posixpath.basename(name).lower().startswith("metadata.")]
    if images:
        tables = metadata or tables_of_images(reading, files, tables)
        if not tables or reading.source.format == "ImageFolder":
            yield (
                folder_table(reading, images if declared else layout.split_of_images(reading, images)),
                False,
            )
            return
    if not tables or reading.source.format == "ImageFolder":
        raise reading.invalid(
            f"{reading.request.uri} holds no data that this model can read (it has: {listed(files.sizes)}); "
            "check uri, or set format"
        )
    chosen = tables if declared else layout.split_of_tables(reading, tables)
    if chosen is None and len(tables) > 1:
        raise layout.no_such_split(reading, tables)
    if chosen and not declared and not (images and metadata):
        layout.require_one_table(reading, chosen)
    for name, path in files.get(layout.shards(reading, chosen or tables, files.sizes, seed)).items():
        yield open_table(reading, name, path), chosen is None


_Candidate = tuple[dict[str, Any], Any, Table, int | str]
"""Inputs, the noted label, and where they came from."""


class _Scan:
    def __init__(self, reading: Reading, count: int, seed: int) -> None:
        self._reading, self._count = reading, count
        self._tolerated = reading.source.max_unreadable_percent / 100
        # With enough spare rows to replace as many unreadable images as are tolerated.
        self._reservoir: Reservoir[_Candidate] = Reservoir(
            math.ceil((count + 2) / (1 - self._tolerated)), seed
        )
        kind = None if reading.source.ignore_labels else reading.needs.label
        self._labels = labels.BY_KIND[kind](reading) if kind else None
        self._examples: list[str] = []
        self.rows = 0
        self.unreadable = 0

    def read(self, table: Table, split_by_column: bool) -> None:
        if next(table.rows(table.columns[:1]), None) is None:
            return
        columns, label = find_columns(self._reading, table)
        tensors = self._reading.needs.tensors is not None
        readers: list[tuple[str, str, Callable[[Any], Any]]] = [
            (role, column, np.asarray if tensors else (cells.BY_ROLE | chats.BY_ROLE).get(role, cells.text))
            for role, column in columns.items()
        ]
        if self._labels and label:
            self._labels.start(table, label)
        split = self._split_column(table) if split_by_column else None
        if self._reading.source.split is None and any(simplified(c) == "split" for c in table.columns):
            self._reading.warn(
                f"{table.name} is read whole, whatever its split column says; set split to choose"
            )
        for place, row in table.rows([c for c in (*columns.values(), label, split) if c is not None]):
            if isinstance(row, Unreadable):
                self.rows += 1
                self._skip(table.origin(place), str(row))
            elif split is None or layout.same_split(str(self._reading.source.split), str(row.get(split))):
                self.rows += 1
                self._offer(table, place, row, readers, label)
                if self.rows % 1_000_000 == 0:
                    log.info("Read %d rows of %s", self.rows, self._reading.request.field)
        if split and not self.rows:
            raise layout.no_such_split(self._reading, sorted(set(map(str, table.values(split)))))

    def _split_column(self, table: Table) -> str:
        for column in table.columns:
            if simplified(column) == "split":
                return column
        raise layout.no_such_split(self._reading, [])

    def _offer(
        self,
        table: Table,
        place: int | str,
        row: Row,
        readers: list[tuple[str, str, Callable[[Any], Any]]],
        label: str | None,
    ) -> None:
        inputs, noted, column = {}, None, ""
        try:
            for role, column, read in readers:
                inputs[role] = read(row.get(column))
            if self._labels and label:
                column = label
                if (cell := row.get(label)) is ABSENT:
                    raise Unreadable("is missing")
                noted = self._labels.note(cell, place, inputs)
        except Unreadable as problem:
            self._skip(table.origin(place), f'column "{column}" {problem}')
        else:
            self._reservoir.offer((inputs, noted, table, place))

    def _skip(self, origin: str, problem: str) -> None:
        self.unreadable += 1
        if len(self._examples) < 3:
            self._examples.append(f"{origin}: {problem}")

    def _refuse_if_many(self, unreadable: int, examined: int, what: str) -> None:
        if unreadable > math.ceil(self._tolerated * examined) or 0 < unreadable == examined:
            raise self._reading.invalid(
                f"{unreadable} of {examined} {what} are unreadable ({'; '.join(self._examples)}); "
                "repair them, or raise maxUnreadablePercent"
            )

    def samples(self, images: ImageFinder) -> Sequence[Sample]:
        if not self.rows:
            message = f"{self._reading.request.uri} has no rows; check uri"
            raise self._reading.request.failure(Cause.TOO_FEW_SAMPLES, message)
        self._refuse_if_many(self.unreadable, self.rows, "rows")
        if self._labels:
            self._labels.finish()
        waiting, before = self._reservoir.in_order(), self.unreadable
        kept: list[tuple[dict[str, Any], Label | None, str]] = []
        while waiting and (wanted := self._count - len(kept)):
            batch, waiting = waiting[:wanted], waiting[wanted:]
            kept += self._load(batch, images)
        self._refuse_if_many(self.unreadable - before, self.unreadable - before + len(kept), "sampled rows")
        if self.unreadable:
            self._reading.warn(
                f"unreadable rows were skipped: {self.unreadable} ({'; '.join(self._examples)})"
            )
        return _Samples(kept)

    def _load(
        self, batch: list[_Candidate], images: ImageFinder
    ) -> Iterator[tuple[dict[str, Any], Label | None, str]]:
        names = {
            position: images.locate(table.name, inputs["image"].name)
            for position, (inputs, _, table, _) in enumerate(batch)
            if isinstance(inputs.get("image"), cells.FileName)
        }
        paths = images.fetch(names.values())
        for position, (inputs, noted, table, place) in enumerate(batch):
            try:
                if position in names:
                    if names[position] not in paths:
                        raise Unreadable(f"there is no file {names[position]}")
                    inputs["image"] = paths[names[position]]
                _check(inputs)
            except (Unreadable, Failure) as problem:
                self._skip(table.origin(place), str(problem))
            else:
                label = self._labels.resolve(noted) if self._labels and noted is not None else None
                yield inputs, label, table.origin(place)


def _check(inputs: dict[str, Any]) -> None:
    for name, value in inputs.items():
        if isinstance(value, bytes | Path):
            decode_image(_loaded(value))
        elif isinstance(value, np.ndarray) and value.dtype.kind == "f" and not np.isfinite(value).all():
            raise Unreadable(f'"{name}" holds NaN or infinity')


def _loaded(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return np.array(value, dtype=value.dtype.newbyteorder("="), order="C")
    return value.read_bytes() if isinstance(value, Path) else value


class _Samples(Sequence[Sample]):
    """Holds paths rather than photos, a thousand of which may not fit in memory."""

    def __init__(self, rows: list[tuple[dict[str, Any], Label | None, str]]) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | Sequence[Sample]:
        if isinstance(index, slice):
            return _Samples(self._rows[index])
        inputs, label, origin = self._rows[index]
        return Sample({role: _loaded(value) for role, value in inputs.items()}, label, origin)
