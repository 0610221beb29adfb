"""COCO's JSON: one file that lists pictures, categories and boxes, with the pictures in a folder near it."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.data import boxes, layout
from quantfleet_runtime.data.boxes import Box, Objects
from quantfleet_runtime.data.classes import spelled
from quantfleet_runtime.data.columns import is_image
from quantfleet_runtime.data.formats import format_of
from quantfleet_runtime.data.formats.json_document import Cursor
from quantfleet_runtime.data.formats.text_file import TextFile
from quantfleet_runtime.data.sampling import sampling_key
from quantfleet_runtime.data.slices import slice_columns
from quantfleet_runtime.data.surroundings import Surroundings, joined, tails
from quantfleet_runtime.data.table import Reading, Rows, Table, Unreadable, listed
from quantfleet_runtime.sources import archives

_OTHER_TASKS = re.compile(r"(captions|person_keypoints|stuff|panoptic)_")
_USUAL_NAME = re.compile(r"(coco|instances|annotations).*\.json", re.IGNORECASE)
_MAX_FILES = 30
"""More than this are notes on single pictures."""
_PICTURES_TO_TRY = 5


@dataclass
class _Document:
    name: str
    images: list[Any] = field(default_factory=list)
    categories: list[Any] = field(default_factory=list)
    boxes: defaultdict[str, list[Box]] = field(default_factory=lambda: defaultdict(list))
    """By the picture's ID, as are `problems`."""
    problems: dict[str, str] = field(default_factory=dict)

    def add(self, annotation: Any) -> None:
        if not isinstance(annotation, dict):
            return
        picture = _id(annotation.get("image_id"))
        try:
            if not (category := _id(annotation.get("category_id"))):
                raise Unreadable("has no category_id")
            numbers = boxes.four_numbers(annotation.get("bbox") or _around(annotation.get("segmentation")))
            self.boxes[picture].append(Box(category, numbers, boxes.is_crowd(annotation.get("iscrowd"))))
        except Unreadable as problem:
            self.problems[picture] = f"annotation {annotation.get('id', '')} of {self.name} {problem}"


def _id(value: Any) -> str:
    """Exact for whole numbers of any length, which some tools make from hashes."""
    text = str(value).strip()
    return text if text.isdecimal() or isinstance(value, list | dict) else spelled(value)


def _around(polygons: Any) -> list[float] | None:
    try:
        xs, ys = ([float(n) for polygon in polygons for n in polygon[start::2]] for start in (0, 1))
        return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    except (TypeError, ValueError, KeyError):
        return None


def read(reading: Reading, files: Surroundings) -> tuple[Table, list[str]] | None:
    """With its pictures. None where the source has no such file."""
    quiet = replace(reading, warnings=[])
    names = _candidates(reading, files)
    chosen = layout.split_of_tables(quiet, names) if names else None
    documents = [found for name in chosen or names if (found := _load(quiet, files, name))]
    if not documents:
        return None
    reading.warnings.extend(quiet.warnings)
    if len(documents) > 1 and chosen is None:
        raise layout.no_such_split(reading, [document.name for document in documents])
    if len(documents) > 1:
        raise reading.invalid(
            f"{reading.request.uri} holds several COCO files ({listed(d.name for d in documents)}); name one "
            "in uri, or set split to a word in its name"
        )
    files.get([documents[0].name])
    table, pictures = _table(reading, files, documents[0])
    return replace(table, split_by_column=chosen is None), pictures


def _candidates(reading: Reading, files: Surroundings) -> list[str]:
    if named := files.named_file:
        return [named] if format_of(named) in ("JSON", None) or reading.source.format else []
    names = [
        name
        for name in layout.declared_files(replace(reading, warnings=[]), files)[0]
        if format_of(name) == "JSON"
    ]
    names = [name for name in names if not _OTHER_TASKS.match(posixpath.basename(name))] or names
    folders = Counter(map(posixpath.dirname, names))
    names = [name for name in names if folders[posixpath.dirname(name)] <= _MAX_FILES]
    is_likely = reading.source.format or files.folders[-1:] == ["annotations"]
    return names if is_likely or any(map(is_image, files.sizes)) else []


def _load(reading: Reading, files: Surroundings, name: str) -> _Document | None:
    """An entry at a time, since the masks of a large file would not fit in memory."""
    document, keys = _Document(name), set()
    keep = {"images": document.images.append, "categories": document.categories.append}
    if reading.wants_labels:
        keep["annotations"] = document.add
    path = files.peek(name)
    try:
        cursor = Cursor(reading, TextFile(reading, name, archives.decompressed(reading.request, path)))
        if cursor.peek() not in ("{", "["):
            raise cursor.invalid("expected {")
        for _ in cursor.members("}") if cursor.take("{") else ():
            keys.add(key := str(cursor.value()))
            if not cursor.take(":"):
                raise cursor.invalid("expected :")
            if not cursor.take("["):
                cursor.value()
                continue
            for _ in cursor.members("]"):
                entry = cursor.value()
                if key in keep:
                    keep[key](entry)
    except Failure:
        if keys & {"images", "annotations"} or _USUAL_NAME.search(posixpath.basename(name)):
            raise
        return None
    is_coco = keys & {"annotations", "categories"} and any(isinstance(i, dict) for i in document.images)
    return document if is_coco else None


def _file_name(image: Any) -> str:
    """LVIS gives only the address, which ends in the folder and the name."""
    if not isinstance(image, dict):
        return ""
    name = image.get("file_name") or "/".join(str(image.get("coco_url") or "").split("/")[-2:])
    return joined(str(name)) if name else ""


def _table(reading: Reading, files: Surroundings, document: _Document) -> tuple[Table, list[str]]:
    written = [_file_name(image) for image in document.images]
    paths = _locate(reading, files, document.name, [name for name in written if name])
    entries = [image for image in document.images if isinstance(image, dict)]
    ids = Counter(_id(image.get("id")) for image in entries)
    if strays := sorted(document.boxes.keys() - ids.keys()):
        problem = f"{document.name} annotates pictures that it does not list (image_id {listed(strays, 3)})"
        if len(strays) == len(document.boxes):
            raise reading.invalid(f"{problem}; correct the IDs")
        reading.warn(problem)

    def rows(_: Collection[str]) -> Rows:
        for position, (image, name) in enumerate(zip(document.images, written, strict=True), 1):
            if not name:
                yield f"{document.name} image {position}", Unreadable("it has no file_name")
            elif problem := document.problems.get(key := _id(image.get("id"))):
                yield paths[name], Unreadable(problem)
            elif ids[key] > 1 and key in document.boxes:
                yield paths[name], Unreadable(f"{document.name} gives its id {key} to several pictures")
            else:
                size = boxes.size_of(image.get("width"), image.get("height"))
                objects = Objects(tuple(document.boxes.get(key, ())), "XYWH", size)
                yield paths[name], {**image, "image": paths[name], "objects": objects}

    own = ["image", "objects"] if document.boxes or document.problems else ["image"]
    if reading.wants_labels and "objects" not in own:
        reading.warn(f"{document.name} has no annotations, so its pictures are read as unlabelled")
    others = sorted({key for image in entries for key in image} - {"image", "objects"})
    columns = [*own, *slice_columns(reading, others).values(), *(key for key in others if key == "split")]
    table = Table("", list(dict.fromkeys(columns)), rows, categories=_categories(reading, document))
    return table, list(paths.values())


def _categories(reading: Reading, document: _Document) -> dict[int, str]:
    if not reading.wants_labels:
        return {}
    entries = [entry for entry in document.categories if isinstance(entry, dict)]
    used = {box.category for own in document.boxes.values() for box in own}
    parents = [entry.get("supercategory") for entry in entries[1:]]
    if (
        parents
        and _id(entries[0].get("id")) not in used
        and all(p == entries[0].get("name") for p in parents)
    ):
        entries = entries[1:]  # Roboflow lists the parent of all classes as the first of them.
    names = {_id(entry.get("id")): str(entry.get("name") or "").strip() for entry in entries}
    if not all(key.removeprefix("-").isdecimal() for key in names):
        raise reading.invalid(
            f"the categories of {document.name} have the IDs {listed(names, 5)}; number them"
        )
    return {int(key): name for key, name in names.items()}


def _locate(reading: Reading, files: Surroundings, document: str, names: Sequence[str]) -> dict[str, str]:
    """Each picture's path, by the name that the document gives it."""
    tried = sorted(names, key=sampling_key)[:_PICTURES_TO_TRY]
    found = _best_place(files, document, tried)
    if found is None and (files.named_file or not any(map(is_image, files.sizes))):
        document = files.climb(1) + document
        found = _best_place(files, document, tried)
    if found is None:
        raise reading.request.failure(
            Cause.SOURCE_NOT_FOUND,
            f"the pictures of {document} ({listed(tried, 2) or 'none has a file_name'}) are not found; put "
            "them beside it, or name in uri a folder that holds both",
        )
    folders, depth = found
    if len(folders) > 1:
        raise reading.invalid(
            f"the pictures of {document} could be those in {listed(folders)}; put it beside the right ones, "
            "or name it after their folder"
        )
    return {name: _path(folders[0], name, depth) for name in names}


def _path(folder: str, name: str, dropped: int) -> str:
    """Without the first parts of a name that was written on another machine."""
    return joined(folder, (tails(name) or [name])[: dropped + 1][-1])


def _best_place(files: Surroundings, document: str, tried: Sequence[str]) -> tuple[list[str], int] | None:
    """The folders that could hold the pictures, and how many parts to drop from each name."""
    folder, stem = posixpath.dirname(document), posixpath.basename(document).partition(".")[0]
    words = stem.split("_")
    splits = dict.fromkeys(["_".join(words[start:]) for start in range(len(words))][::-1][:3])
    inner = [place for split in splits if split for place in (split, f"images/{split}", f"{split}/images")]
    bases = dict.fromkeys([folder, posixpath.dirname(folder)])
    usual = [joined(base, place) for base in bases for place in (*inner, ".", "images", "data")]
    for dropped in range(max((len(tails(name)) for name in tried), default=0)):
        for place in usual:
            if any(files.has(_path(place, name, dropped)) for name in tried):
                return [place], dropped
        endings = [f"/{_path('.', name, dropped)}" for name in tried]
        hits = Counter(n.removesuffix(e) for n in files.sizes for e in endings if n.endswith(e))
        best = sorted(place for place, count in hits.items() if count == max(hits.values()))
        if best:
            return layout.of_same_split(document, best) or best, dropped
    return None
