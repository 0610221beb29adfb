"""Images in a folder per class, or loose, and the files that a table's rows name."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from quantfleet_api.failures import Failure
from quantfleet_runtime.data.classes import ClassNames
from quantfleet_runtime.data.columns import find_columns
from quantfleet_runtime.data.formats import format_of, open_table
from quantfleet_runtime.data.table import Reading, Rows, Table, listed
from quantfleet_runtime.sources.base import common_folder
from quantfleet_runtime.sources.fetching import Files

_MAX_TABLES = 10
"""More than this are notes on single images."""


def tables_of_images(reading: Reading, files: Files, names: list[str]) -> list[str]:
    """Of the tables that lie among images, those that list them."""
    if reading.source.format == "ImageFolder":
        return []
    if reading.source.columns.image or reading.source.format:
        return names
    chosen = [name for name in names if format_of(name) in ("Parquet", "Arrow")]
    if not chosen and len(names) <= _MAX_TABLES:
        quiet = replace(reading, warnings=[])
        for name, path in files.get(names).items():
            with suppress(Failure):
                if format_of(name) != "Text" and find_columns(quiet, open_table(quiet, name, path)):
                    chosen.append(name)
    if names and not chosen:
        reading.warn(
            f"{listed(names, 3)} is ignored; if it labels the images, name it in uri and set columns"
        )
    return chosen


def folder_table(reading: Reading, names: list[str]) -> Table:
    if reading.needs.label == "objects":  # A folder's name says nothing of where they are.
        return Table("", ["image"], lambda _: ((name, {"image": name}) for name in names))
    root = common_folder(names)
    loose = [name for name in names if posixpath.dirname(name) == root]
    nested = [name for name in names if posixpath.dirname(name) != root]
    if loose and len({posixpath.dirname(name) for name in nested}) > 1 and common_folder(nested) != root:
        # A preview beside train/cat and train/dog must not make "train" the class of them all.
        reading.warn(f"{listed(loose, 3)} is ignored, since it lies outside {common_folder(nested)}/")
        return folder_table(reading, nested)
    start = len(root) + bool(root)
    folders = {name: name[start:].split("/")[0] if "/" in name[start:] else None for name in names}
    distinct = sorted({folder for folder in folders.values() if folder})
    model = ClassNames(reading.needs.classes)
    labels: dict[str | None, str | None] = {folder: folder for folder in distinct}
    if not distinct:
        # One folder is a class only if it is named like one; "images" is not.
        only = posixpath.basename(root)
        labels[None] = (
            only if only.isdecimal() or model.find(only) or only in reading.source.label_map else None
        )
    elif _go_by_order(reading, model, distinct):
        labels = {folder: model.names[index] for index, folder in enumerate(distinct)}
        if len(set(model.names)) < len(model.names):
            labels = {folder: f"LABEL_{index}" for index, folder in enumerate(distinct)}
        reading.warn(
            f"the folders ({listed(distinct, 5)}) are numbered in alphabetical order, since the model has "
            "as many classes but not their names; set labelMap if it was trained otherwise"
        )

    def rows(_: Collection[str]) -> Rows:
        return ((name, {"image": name, "label": labels.get(folders[name])}) for name in names)

    is_labelled = any(labels.values()) or reading.source.columns.label
    return Table("", ["image", "label"] if is_labelled else ["image"], rows)


def _go_by_order(reading: Reading, model: ClassNames, folders: list[str]) -> bool:
    """torchvision's convention, which is safe only when every class has its folder."""
    if len(folders) != len(model.names) or reading.source.label_map or not reading.wants_labels:
        return False
    if any(folder.isdecimal() or model.find(folder) for folder in folders):
        return False
    return model.are_placeholders or all(re.fullmatch(r"n\d{8}", folder) for folder in folders)


class ImageFinder:
    """Looks beside the table, then from the source's top, then for the one file that has the name."""

    def __init__(self, files: Files, pictures: Collection[str] = ()) -> None:
        """`pictures` are those of the split, where its layout tells them."""
        self._files = files
        names = [(posixpath.basename(name), name) for name in files.sizes]
        names += [(posixpath.splitext(short)[0], name) for short, name in names]
        counts = Counter(short for short, _ in names)
        self._unique = {short: name for short, name in names if counts[short] == 1}
        self._wrapper = f"{common_folder(pictures or files.sizes)}/"

    def short_name(self, name: str) -> str:
        """The same in a folder and in an archive that wraps it in another."""
        return name.removeprefix(self._wrapper)

    def locate(self, table: str, name: str) -> str:
        beside = posixpath.normpath(posixpath.join(posixpath.dirname(table), name))
        listed_names = (n for n in (beside, posixpath.normpath(name)) if n in self._files.sizes)
        return next(listed_names, None) or self._unique.get(name, beside)

    def fetch(self, names: Iterable[str]) -> dict[str, Path]:
        return self._files.get(names, missing_ok=True)
