"""Samples a source's rows, then fetches and checks only the sampled images."""

import hashlib
import logging
import math
import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, overload

import numpy as np

from quantfleet_api.failures import Failure
from quantfleet_api.spec.data import DataSource
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.images import decode_with_doubt
from quantfleet_runtime.core.pixel_depth import Doubt
from quantfleet_runtime.core.prepared import SourcePin
from quantfleet_runtime.core.samples import DataNeeds, Sample
from quantfleet_runtime.data import annotated_folders, beir, cells, layout, query_rows
from quantfleet_runtime.data.classes import ClassNames
from quantfleet_runtime.data.columns import is_image
from quantfleet_runtime.data.formats import open_table
from quantfleet_runtime.data.image_folders import ImageFinder, folder_table, tables_of_images
from quantfleet_runtime.data.queries import as_samples
from quantfleet_runtime.data.repeats import Copies, Settled
from quantfleet_runtime.data.scan import Part, Scan, Skipped, parts
from quantfleet_runtime.data.slices import slice_columns
from quantfleet_runtime.data.surroundings import Surroundings
from quantfleet_runtime.data.table import Reading, Table, Unreadable, listed
from quantfleet_runtime.sources.base import Request
from quantfleet_runtime.sources.fetching import Files, fetching_from

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    samples: Sequence[Sample]
    """In seeded random order. Image files are read on access, so keep the scratch folder until then."""
    pin: SourcePin
    warnings: list[str]
    repeats: Sequence[int] = ()
    """For each sample, how many more rows hold its input."""
    columns: Sequence[str] = ()
    """All that the source has."""
    passages: Mapping[str, str] | None = None
    """Where the samples are queries: what there is to search, by ID."""


def read_dataset(
    source: DataSource,
    field: str,
    needs: DataNeeds,
    access: Access,
    *,
    count: int,
    seed: int,
    distinct: bool = False,
    slices: Sequence[str] = (),
    labelled_from: int | None = None,
    queries: bool = False,
) -> Dataset:
    """At most `count` samples. A larger count only appends to a smaller one.

    With `distinct`, as in every build, each input comes once, and the order of the rows makes no difference.
    Samples get those of `slices` that the source has. Where not all rows fit into the sample and only some
    have a label, the samples from the position `labelled_from` on are drawn from those.
    With `queries`, or from BEIR's layout, each sample is a query with its passages.
    """
    reading = Reading(source, needs, Request(source, field, access, wants_data=True), slices=slices)
    with fetching_from(reading.request):
        files = (Surroundings if needs.label == "objects" else Files)(reading.request)
        if needs.passages and (searched := _read_queries(reading, files, count, seed, from_rows=queries)):
            return searched
        annotated, pictures = annotated_folders.find(reading, files) or (None, ())
        images = ImageFinder(files, pictures)

        def each_part() -> Iterator[Part]:
            return parts(reading, [annotated] if annotated else _tables(reading, files, seed))

        scan = Scan(reading, each_part, images, seed=seed, distinct=distinct)
        sampler = _Sampler(reading, scan, images, distinct)
        kept = sampler.draw(count, labelled_from)
        pin = _pin(reading, files, scan.rows, scan.skipped + sampler.broken)
    for doubt, origins in sampler.doubts.items():
        reading.warn(doubt.warning(len(origins), next(iter(origins.values()))))
    settled = [copies.settle(scan.resolve) for copies in kept]
    _mention_repeats(reading, kept, settled)
    if all(one.label is None for one in settled):
        _mention_no_labels(reading, scan.label_column, sampler.folders)
    found = slice_columns(reading, list(scan.columns))
    samples = [
        Sample(
            copies.inputs, one.label, one.version.origin, {name: one.version.slices[name] for name in found}
        )
        for copies, one in zip(kept, settled, strict=True)
    ]
    log.info("Sampled %d of the %d rows of %s", len(samples), scan.rows, field)
    warnings = list(dict.fromkeys(reading.warnings))
    return Dataset(_Samples(samples), pin, warnings, [c.repeats for c in kept], list(scan.columns))


def _read_queries(
    reading: Reading, files: Files, count: int, seed: int, *, from_rows: bool
) -> Dataset | None:
    with_candidates = reading.needs.passages == "candidates"
    reading = replace(reading, needs=query_rows.NEEDS)
    if found := beir.find_layout(reading, list(files.sizes)):
        read = beir.read_beir(reading, files, found, count, seed)
    elif from_rows:
        tables = partial(_tables, reading, files, seed)
        read = query_rows.read_query_rows(reading, tables, ImageFinder(files), count, seed)
    else:
        return None
    if not read.sampled:
        raise reading.invalid(f"{reading.request.uri} has no query with a passage; check uri")
    pin = _pin(reading, files, read.rows, read.skipped)
    if not read.all_passages and not with_candidates:
        reading.warn(
            f"only {len(read.passages)} of its passages are searched, which flatters a score on them; "
            "gate.maxSamples raises that number"
        )
    samples = as_samples(read, with_candidates=with_candidates)
    if reading.source.ignore_labels:
        samples = [replace(sample, label=None) for sample in samples]
    log.info(
        "Sampled %d queries and %d passages of %s", len(samples), len(read.passages), reading.request.field
    )
    warnings = list(dict.fromkeys(reading.warnings))
    return Dataset(samples, pin, warnings, [0] * len(samples), read.columns, read.passages)


def _pin(reading: Reading, files: Files, rows: int, skipped: Skipped) -> SourcePin:
    """Also warns of the rows that it counts as unreadable."""
    if skipped.count:
        reading.warn(f"unreadable rows were skipped: {skipped.count} ({'; '.join(skipped.examples)})")
    return files.pin().model_copy(update={"rows": rows, "unreadable_rows": skipped.count})


def _tables(reading: Reading, files: Files, seed: int) -> Iterator[Table]:
    names, declared = layout.declared_files(reading, files)
    images = []
    if "image" in reading.needs.roles:
        named = list(filter(is_image, names))
        images = named if files.tree.file else layout.image_files(reading, files, names)
    tables = names if files.tree.file else layout.data_files(reading, names)
    metadata = [name for name in tables if posixpath.basename(name).lower().startswith("metadata.")]
    if images:
        tables = metadata or tables_of_images(reading, files, tables)
        if not tables or reading.source.format == "ImageFolder":
            pictures = images if declared else layout.split_of_images(reading, images)
            yield folder_table(reading, pictures)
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
        yield replace(open_table(reading, name, path), split_by_column=chosen is None)


class _Sampler:
    def __init__(self, reading: Reading, scan: Scan, images: ImageFinder, distinct: bool) -> None:
        self._reading, self._scan, self._images, self._distinct = reading, scan, images, distinct
        self.broken = Skipped()
        self.folders: set[str] = set()
        """The names of those that hold the sampled images."""
        self.doubts: dict[Doubt, dict[int, str]] = {}
        """The origins of the pictures that may not look as they were meant to."""

    def draw(self, count: int, labelled_from: int | None) -> list[Copies]:
        kept, is_all = self._fill(count)
        rest = list(kept.values())[labelled_from:]
        unlabelled = (not any(self._scan.is_labelled(v.noted) for v in c.versions.values()) for c in rest)
        if labelled_from is None or is_all or not self._scan.label_column or not any(unlabelled):
            return list(kept.values())
        first, broken = dict(list(kept.items())[:labelled_from]), self.broken
        labelled, _ = self._fill(count - len(first), labelled_only=True, without=first)
        if not labelled:
            self.broken = broken
            return list(kept.values())
        self._reading.warn("not all rows have a label, so the gate's are sampled from those that do")
        return [*first.values(), *labelled.values()]

    def _fill(
        self, count: int, *, labelled_only: bool = False, without: Collection[bytes | int] = ()
    ) -> tuple[dict[bytes | int, Copies], bool]:
        """By their content, and whether the source has no more."""
        kept: dict[bytes | int, Copies] = {}
        self.broken, examined, after = Skipped(), 0, -1
        # With enough spare rows to replace as many unreadable images as are tolerated.
        tolerated = self._reading.source.max_unreadable_percent / 100
        size = math.ceil((count + len(without) + 2) / (1 - tolerated))
        while True:
            reservoir = self._scan.sample(size, after=after, labelled_only=labelled_only)
            waiting = reservoir.in_order()
            while waiting and (wanted := count - len(kept)):
                batch, waiting = waiting[:wanted], waiting[wanted:]
                examined += len(batch)
                for content, copies in self._load(batch):
                    if content not in without and (known := kept.setdefault(content, copies)) is not copies:
                        for version in copies.versions.values():
                            known.add(version)
            self.broken.refuse_if_many(self._reading, examined, "sampled rows")
            if len(kept) == count or not reservoir.overflowed:
                return kept, not waiting and not reservoir.overflowed
            # Some pictures were copies of others, which only their pixels showed.
            size, after = size * 2, reservoir.largest_key

    def _load(self, batch: list[Copies]) -> Iterator[tuple[bytes | int, Copies]]:
        images = [copies.inputs.get("image") for copies in batch]
        names = [image.name for image in images if isinstance(image, cells.FileName)]
        paths = self._images.fetch([*names, *(name for c in batch for name in self._scan.label_files(c))])
        for copies, image in zip(batch, images, strict=True):
            try:
                if isinstance(image, cells.FileName):
                    if image.name not in paths:
                        raise Unreadable(f"there is no file {image.name}")
                    copies.inputs["image"] = paths[image.name]
                    self.folders.add(posixpath.basename(posixpath.dirname(image.name)))
                pixels = self._check(copies, paths)
            except (Unreadable, Failure) as problem:
                self.broken.add(copies.origin, str(problem))
            else:
                yield pixels if pixels and self._distinct else copies.key, copies

    def _check(self, copies: Copies, paths: Mapping[str, Path]) -> bytes | None:
        """For a picture, a digest of its pixels: the same under any name and in any lossless format."""
        for name, value in copies.inputs.items():
            if isinstance(value, bytes | Path):
                picture, doubt = decode_with_doubt(content := _loaded(value))
                self._scan.complete(copies, picture.size, content, paths)
                if doubt:
                    self.doubts.setdefault(doubt, {})[copies.key] = copies.origin
                return hashlib.sha256(b"%d " % picture.width + picture.tobytes()).digest()
            if isinstance(value, np.ndarray) and value.dtype.kind == "f":
                odd = np.isinf(value) if self._reading.needs.takes_missing else ~np.isfinite(value)
                if odd.any():
                    raise Unreadable(f'"{name}" holds NaN or infinity')
        return None


def _mention_repeats(reading: Reading, kept: list[Copies], settled: list[Settled]) -> None:
    if repeats := sum(copies.repeats for copies in kept):
        most = max(kept, key=lambda copies: copies.repeats)
        reading.warn(
            f"{repeats} of {repeats + len(kept)} sampled rows were left out, because they repeat others "
            f"({most.origin} is there {most.repeats + 1} times)"
        )
    if disputed := [one.version.origin for one in settled if one.is_disputed]:
        reading.warn(
            f"{len(disputed)} of the repeated rows have different labels in different places "
            f"({listed(disputed, 3)}), and each got its most frequent one; correct them"
        )


def _mention_no_labels(reading: Reading, column: str | None, folders: set[str]) -> None:
    if not reading.wants_labels:
        return
    model = ClassNames(reading.needs.classes)
    classes = sorted(folder for folder in folders if model.find(folder))
    if len(classes) > 1 and reading.needs.label != "objects":
        reading.warn(
            f"the images lie in folders that are named like classes ({listed(classes, 5)}), but the table "
            "that lists them gives no labels; add a label column, or set format: ImageFolder"
        )
    elif column:
        reading.warn(
            f'the column "{column}" holds no label, so the rows are read as unlabelled; if another column '
            "does, set columns.label"
        )


def _loaded(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return np.array(value, dtype=value.dtype.newbyteorder("="), order="C")
    return value.read_bytes() if isinstance(value, Path) else value


class _Samples(Sequence[Sample]):
    """Holds paths rather than photos, a thousand of which may not fit in memory."""

    def __init__(self, rows: list[Sample]) -> None:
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
        row = self._rows[index]
        return replace(row, inputs={role: _loaded(value) for role, value in row.inputs.items()})
