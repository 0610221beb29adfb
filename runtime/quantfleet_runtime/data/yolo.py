"""YOLO's folders: a text file of boxes for each picture, and a data.yaml that names classes and splits."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.data import cells, layout
from quantfleet_runtime.data.boxes import MAX_SHARE, Box, LabelFile, Objects
from quantfleet_runtime.data.classes import spelled
from quantfleet_runtime.data.columns import is_image
from quantfleet_runtime.data.formats.text_file import TextFile
from quantfleet_runtime.data.surroundings import Surroundings, joined, leads_out, tails
from quantfleet_runtime.data.table import Reading, Rows, Table, Unreadable, listed
from quantfleet_runtime.sources.base import common_folder, ignoring

_YAML = (".yaml", ".yml")
_USUAL = ("data.yaml", "dataset.yaml", "data.yml", "dataset.yml")
_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_NOT_SPLITS = ("path", "names", "nc", "download")
_MAX_YAML_FILES = 20
_FILES_TO_TRY = 10
_MAX_SUBFOLDERS = 2
"""Between images/ and the folder that `uri` names."""


@dataclass(frozen=True)
class _Description:
    name: str
    content: dict[str, Any]


def read(reading: Reading, files: Surroundings) -> tuple[Table, list[str]] | None:
    """With its pictures. None where the source is not in this layout."""
    if described := _description(reading, files):
        pictures, described = _split(reading, files, described)
    elif files.named_file:
        return None
    elif pictures := _labelled_pictures(reading, files):
        pictures, described = _description_above(reading, files, pictures)
    else:
        return None
    labels = _label_files(files, pictures) if reading.wants_labels else {}
    if reading.wants_labels and not labels:
        reading.warn(
            f"the pictures are read as unlabelled, since none has a file such as {_in_labels(pictures[0])}"
        )
    parse = partial(_objects, reading, bool(described and described.content.get("kpt_shape")))

    def rows(_: Collection[str]) -> Rows:
        for name in pictures:
            label = labels.get(name)
            cell = LabelFile(label, partial(parse, label)) if label else Objects((), "CXCYWH")
            yield name, {"image": name, "objects": cell}

    if not labels:
        return Table("", ["image"], rows), pictures
    names = _names(reading, described) if described else {}
    categories = names or _listed_names(reading, files, labels)
    return Table("", ["image", "objects"], rows, categories=categories), pictures


def _lines(reading: Reading, name: str, path: Path) -> list[str]:
    return list(TextFile(reading, name, path).lines()) if path.stat().st_size else []


def _load(reading: Reading, files: Surroundings, name: str) -> _Description | None:
    text = "".join(_lines(reading, name, files.peek(name)))
    try:
        # As text, or a class called "no" would be false.
        content = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        if name == files.named_file or posixpath.basename(name) in _USUAL:
            problem = " ".join(str(error).replace('in "<unicode string>", ', "in ").split())[:200]
            raise reading.invalid(f"{name} is not valid YAML ({problem}); repair it") from None
        return None
    if not isinstance(content, dict) or "backbone" in content:  # A network's own YAML has nc too.
        return None
    has_splits = all(content.get(key) not in (None, "true", "false") for key in ("train", "val"))
    return _Description(name, content) if has_splits or content.keys() & {"names", "nc"} else None


def _description(reading: Reading, files: Surroundings) -> _Description | None:
    if named := files.named_file:
        if not named.lower().endswith(_YAML) and reading.source.format != "YOLO":
            return None
        if found := _load(reading, files, named):
            return found
        raise reading.invalid(f"{named} names no classes; give YOLO's data.yaml, with names, train and val")
    if not any(map(is_image, files.sizes)):
        return None
    names = sorted((n for n in files.sizes if n.lower().endswith(_YAML)), key=lambda name: name.count("/"))
    every = [found for name in names[:_MAX_YAML_FILES] if (found := _load(reading, files, name))]
    every = [found for found in every if found.name.count("/") == every[0].name.count("/")]
    every = [found for found in every if posixpath.basename(found.name) in _USUAL] or every
    if len(every) > 1:
        raise reading.invalid(
            f"{reading.request.uri} describes several data sets ({listed(d.name for d in every)}); "
            "name one in uri"
        )
    return every[0] if every else None


def _split(reading: Reading, files: Surroundings, described: _Description) -> tuple[list[str], _Description]:
    files.get([described.name])
    splits = {
        key: [str(entry) for entry in (value if isinstance(value, list) else [value])]
        for key, value in described.content.items()
        if value not in ("", "null", "~", "None", [])
        and key not in _NOT_SPLITS
        and (layout.is_split(key) or key == reading.source.split)
    }
    if not splits:
        folder = posixpath.dirname(described.name)
        if pictures := list(filter(is_image, files.under(folder))):
            return layout.split_of_images(reading, pictures), described
        raise reading.invalid(
            f"{described.name} does not say where the pictures are; add train and val to it"
        )
    root, pictures = str(described.content.get("path") or "."), []
    for entry in splits[split := layout.choose_split(reading, list(splits))]:
        path, folder = joined(root, entry), posixpath.dirname(described.name)
        exact = files.relative(joined(folder, path))
        if levels := _levels_to(reading, files, exact):
            prefix = files.climb(levels)
            pictures = [prefix + name for name in pictures]
            described, folder = replace(described, name=prefix + described.name), prefix + folder
            exact = joined(prefix, exact)
        # The path is often one of another machine, and Roboflow's starts with a ../ too many.
        places = [exact, *(joined(folder, place) for place in (entry, *tails(path)))]
        found = next(filter(None, (_pictures(reading, files, place) for place in dict.fromkeys(places))), [])
        if not found:
            fix = "correct the path, relative to that file, or set split"
            raise reading.request.failure(
                Cause.SOURCE_NOT_FOUND,
                f"{described.name} has its {split} pictures in {path}, and none is found there; "
                + (fix if files.can_list else "a web address cannot list a folder, so give an archive"),
            )
        pictures += found
    return list(dict.fromkeys(pictures)), described


def _levels_to(reading: Reading, files: Surroundings, place: str) -> int:
    """How far to climb for pictures outside the folder of the data.yaml that `uri` names."""
    if not files.named_file or not (levels := place.split("/").count("..")):
        return 0
    wider = files.copy()
    with ignoring(Cause.SOURCE_DENIED):
        return levels if _pictures(reading, wider, joined(wider.climb(levels), place)) else 0
    return 0


def _pictures(reading: Reading, files: Surroundings, place: str) -> list[str]:
    """Those in a folder, or in a list of their paths."""
    if leads_out(place):
        return []
    if not place.lower().endswith(".txt"):
        return list(filter(is_image, files.under(place)))
    if not files.has(place):
        return []
    listing: defaultdict[str, list[str]] = defaultdict(list)
    for line in filter(str.strip, _lines(reading, place, files.get([place])[place])):
        written, name = posixpath.split(joined(line.strip()))
        listing[written].append(name)
    beside = posixpath.dirname(place)
    folders = {written: _folder(files, beside, written, names) for written, names in listing.items()}
    if not any(folders.values()):
        return []
    return [joined(folders[written] or written, name) for written, own in listing.items() for name in own]


def _folder(files: Surroundings, beside: str, written: str, names: Sequence[str]) -> str | None:
    """Where a list's pictures are. Only a few are looked for, since a look may be a download."""
    places = [
        joined(base, tail)
        for tail in (written, *tails(written))
        for base in (beside, posixpath.dirname(beside))
    ]
    tried = names[:_FILES_TO_TRY]
    return next((p for p in [*places, beside or "."] if any(files.has(joined(p, n)) for n in tried)), None)


def _beside(picture: str) -> str:
    return f"{posixpath.splitext(picture)[0]}.txt"


def _in_labels(picture: str) -> str:
    """With labels/ for the last images/ of its path."""
    return re.sub(
        r"^(.*/|)([Ii])mages/", lambda m: f"{m[1]}{'l' if m[2] == 'i' else 'L'}abels/", _beside(picture)
    )


def _label_files(files: Surroundings, pictures: Sequence[str]) -> dict[str, str]:
    """By picture."""
    for place in (_in_labels, _beside):
        names = {picture: place(picture) for picture in pictures}
        if files.can_list:
            for folder in _holders(names.values()):
                files.under(folder)
            if found := {picture: name for picture, name in names.items() if name in files.sizes}:
                return found
        elif any(map(files.has, list(names.values())[:_FILES_TO_TRY])):
            return names
    return {}


def _holders(names: Iterable[str]) -> list[str]:
    """A few folders that hold all of these files, and little else."""
    by_top: defaultdict[str, list[str]] = defaultdict(list)
    for name in names:
        if not leads_out(name):
            by_top[name.rpartition("/")[0].partition("/")[0]].append(name)
    return [common_folder(own) for own in by_top.values()]


def _labelled_pictures(reading: Reading, files: Surroundings) -> list[str]:
    """Where nothing describes them. `uri` may name a folder inside images/."""
    pictures = list(filter(is_image, files.sizes))
    if not pictures:
        return []
    above = [folder.lower() for folder in files.folders[::-1][: _MAX_SUBFOLDERS + 1]]
    labels = _label_files(files, pictures)
    if not labels and "images" in above and (reading.wants_labels or reading.source.format):
        wider = files.copy()
        prefix = wider.climb(above.index("images") + 1)
        try:
            labels = _label_files(wider, [prefix + name for name in pictures])
        except Failure as failure:
            if failure.cause is not Cause.SOURCE_DENIED:
                raise
            reading.warn(
                "the pictures are read as unlabelled, since labels/ beside images/ may not be listed"
            )
        if labels:
            files.climb(above.index("images") + 1)
            pictures = [prefix + name for name in pictures]
    if not labels or not (reading.source.format or _hold_boxes(reading, files, labels)):
        return []
    return layout.split_of_images(reading, pictures)


def _hold_boxes(reading: Reading, files: Surroundings, labels: dict[str, str]) -> bool:
    """A text file beside a picture is as often its caption."""
    if any(posixpath.dirname(picture) != posixpath.dirname(label) for picture, label in labels.items()):
        return True
    for name in sorted(labels.values(), key=lambda name: not files.sizes.get(name))[:_FILES_TO_TRY]:
        with suppress(Failure):
            words = "".join(_lines(reading, name, files.peek(name))).split()
            if len(words) >= 5 and None not in map(cells.number, words):
                return True
    return False


def _description_above(
    reading: Reading, files: Surroundings, pictures: list[str]
) -> tuple[list[str], _Description | None]:
    """For its class names. Roboflow's lies above the split's folder."""
    for levels in (0, int(bool(files.folders) and layout.is_split(files.folders[-1]))):
        prefix = files.climb(levels)
        pictures = [prefix + name for name in pictures]
        if (name := next(filter(files.has, _USUAL), None)) and (found := _load(reading, files, name)):
            files.get([name])
            return pictures, found
    return pictures, None


def _names(reading: Reading, described: _Description) -> dict[int, str]:
    names = described.content.get("names") or []
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(k.isdecimal() and isinstance(n, str) for k, n in names.items()):
        raise reading.invalid(
            f"the names in {described.name} are neither a list nor a map from index to name; write them as "
            "names: [cat, dog]"
        )
    return {int(index): name.strip() for index, name in names.items()}


def _listed_names(reading: Reading, files: Surroundings, labels: dict[str, str]) -> dict[int, str]:
    """Darknet's and LabelImg's file of a name per line, beside the labels or above them."""
    folders = next(iter(labels.values())).split("/")[:-1]
    places = (
        "/".join([*folders[:depth], name]) for depth in range(len(folders), -1, -1) for name in _NAME_LISTS
    )
    if (name := next(filter(files.has, places), None)) is None:
        return {}
    lines = _lines(reading, name, files.get([name])[name])
    return dict(enumerate(line.strip() for line in lines if line.strip()))


def _objects(reading: Reading, has_keypoints: bool, name: str, path: Path) -> Objects:
    found = []
    for number, line in enumerate(_lines(reading, name, path), 1):
        if words := line.partition("#")[0].replace("\x1a", "").split():
            try:
                found.append(_box(words, has_keypoints))
            except Unreadable as problem:
                raise Unreadable(f"{name} line {number} {problem}") from None
    return Objects(tuple(dict.fromkeys(found)), "CXCYWH")


def _box(words: list[str], has_keypoints: bool) -> Box:
    numbers = [number for word in words[1:] if (number := cells.number(word)) is not None]
    category, count = spelled(words[0]), len(numbers)
    if count < max(4, len(words) - 1) or not category.isdecimal():
        raise Unreadable("is not a class index, the box's centre, its width and its height")
    if count >= 6 and count % 2 == 0 and not has_keypoints:
        xs, ys = numbers[::2], numbers[1::2]
        numbers = [(min(xs) + max(xs)) / 2, (min(ys) + max(ys)) / 2, max(xs) - min(xs), max(ys) - min(ys)]
    elif count > 5 and not has_keypoints:  # A fifth number is a score or a track's ID.
        raise Unreadable("is neither a box nor a polygon; for keypoints, set kpt_shape in data.yaml")
    if max(numbers[:4]) > MAX_SHARE:
        raise Unreadable("has numbers above 1; divide them by the picture's width and height")
    return Box(category, tuple(numbers[:4]))
