"""Chooses, from a source's file names, the ones that hold the wanted config and split."""

import fnmatch
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import yaml

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.images import decode_image
from quantfleet_runtime.data.columns import is_image
from quantfleet_runtime.data.formats import format_of
from quantfleet_runtime.data.sampling import sampling_key
from quantfleet_runtime.data.table import Reading, listed
from quantfleet_runtime.sources import archives
from quantfleet_runtime.sources.base import common_folder
from quantfleet_runtime.sources.fetching import Files

_SPLITS = {
    "calibration": ("calibration", "calib"),
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "evaluation", "eval"),
    "test": ("test", "testing"),
}
_GATE_PREFERS = ("validation", "test")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|copying|changelog|citation|requirements|dataset_infos?|dataset_dict|state"
    r"|classes|synsets?|cache-[0-9a-f]{16}\w*)(\.\w+)?",
    re.IGNORECASE,
)
_FILES_TO_TRY = 4
_EXTENSION = re.compile(r"\.\d?[a-z][a-z\d]{0,10}$", re.IGNORECASE)
_VERSION = re.compile(r"v\d+(\.\d+)*|(?!\d\d\.\d\d\.\d{2,4}$)\d{1,3}(\.\d+)+", re.IGNORECASE)
"""Not a date such as 24.01.05."""


def image_files(reading: Reading, files: Files, names: Sequence[str]) -> list[str]:
    """With the files that have no extension, but for those above the pictures, such as a Makefile."""
    named = [name for name in names if is_image(name)]
    bare = [n for n in names if not _EXTENSION.search(n) and not _NOT_DATA.fullmatch(posixpath.basename(n))]
    usual = [depth for depth, _ in Counter(name.count("/") for name in bare).most_common(1)]
    top = min([name.count("/") for name in named] or usual, default=0)
    by_folder: defaultdict[str, list[str]] = defaultdict(list)
    for name in bare:
        if name.count("/") >= top:
            by_folder[posixpath.dirname(name)].append(name)
    # Beside pictures that have an extension, they are as often annotations, checksums or scripts.
    others = {n for own in by_folder.values() if named and not _holds_a_picture(files, own) for n in own}
    if others:
        reading.warn(f"files with no extension are left out as no pictures: {listed(sorted(others), 3)}")
    return sorted({*named, *(name for own in by_folder.values() for name in own)} - others)


def _holds_a_picture(files: Files, names: Sequence[str]) -> bool:
    for name in sorted(names, key=sampling_key)[:_FILES_TO_TRY]:
        content = files.tree.download(name).read_bytes()
        with suppress(Failure):
            decode_image(content)
            return True
    return False


def same_split(wanted: str, name: str) -> bool:
    return name.strip().lower() in _spellings(wanted)


def is_split(name: str) -> bool:
    return any(same_split(kind, name) for kind in _SPLITS)


def _spellings(split: str) -> Sequence[str]:
    return next((names for names in _SPLITS.values() if split.lower() in names), (split.lower(),))


def data_files(reading: Reading, names: Sequence[str]) -> list[str]:
    """The files that could be tables, whatever else lies beside them."""
    usable = [name for name in names if not _NOT_DATA.fullmatch(posixpath.basename(name))]
    if wanted := reading.source.format:
        exact = [name for name in usable if format_of(name) == wanted]
        return exact or [name for name in usable if not is_image(name)]
    tables = [name for name in usable if format_of(name)]
    if reading.needs.tensors is not None and (arrays := [n for n in tables if format_of(n) == "NPZ"]):
        return arrays
    # A workbook or an Arrow file beside other tables is usually what they were exported from.
    return [name for name in tables if format_of(name) not in ("Arrow", "Excel")] or tables


def declared_files(reading: Reading, files: Files) -> tuple[list[str], bool]:
    """The config's files, and whether they are already those of one split.

    Follows the `configs` of a Hugging Face data set card, or else a folder with the config's name.
    """
    names, wanted = list(files.sizes), reading.source.config
    configs = _card_configs(files)
    if not configs:
        chosen = [name for name in names if wanted is None or wanted in name.split("/")[:-1]]
        chosen = chosen or [name for name in names if _is_workbook(files, name)]  # Its configs are sheets.
        if not chosen:
            folders = sorted({name.split("/")[0] for name in names if "/" in name})
            raise _not_found(reading, "config", str(wanted), folders)
        return chosen, False
    defaults = [
        name
        for name, c in configs.items()
        if str(c.get("default")).lower() in ("true", "yes") or name == "default" or len(configs) == 1
    ]
    if wanted is None and not defaults:
        raise reading.invalid(f"{reading.request.uri} has several configs ({listed(configs)}); set config")
    if (config := configs.get(wanted or defaults[0])) is None:
        raise _not_found(reading, "config", str(wanted), list(configs))

    def matching(patterns: Any) -> list[str]:
        paths = [posixpath.join(str(config.get("data_dir", "")), str(p)) for p in _as_list(patterns)]
        paths = [posixpath.normpath(path).replace("**/", "*") for path in paths]
        return [name for name in names if any(fnmatch.fnmatchcase(name, path) for path in paths)]

    own = f"{config['config_name']}/"
    entries = _as_list(config.get("data_files", f"{own}*" if any(n.startswith(own) for n in names) else "*"))
    splits = {str(e.get("split")): matching(e.get("path")) for e in entries if isinstance(e, dict)}
    if not splits:
        return matching(entries), False
    return splits[choose_split(reading, list(splits))], True


def choose_split(reading: Reading, splits: Sequence[str]) -> str:
    """Of those that a file declares."""
    split = reading.source.split or _default_split(reading, splits)
    found = [split] if split in splits else [name for name in splits if same_split(split, name)]
    if not found:
        raise _not_found(reading, "split", split, splits)
    return found[0]


def _is_workbook(files: Files, name: str) -> bool:
    is_download = name == files.tree.file
    return format_of(name) == "Excel" or (is_download and archives.is_workbook(files.get([name])[name]))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _card_configs(files: Files) -> dict[str, dict[str, Any]]:
    if "README.md" not in files.sizes or files.tree.file:
        return {}
    card = files.tree.download("README.md").read_text("utf-8-sig", "replace")
    front = re.match(r"\s*---\n(.*?)\n---", card, re.DOTALL)
    try:
        # As text, or the config 1.10 would be the number 1.1.
        configs = yaml.load(front[1], yaml.BaseLoader)["configs"] if front else []
        return {str(config["config_name"]): config for config in configs}
    except (yaml.YAMLError, KeyError, TypeError):
        return {}


def _not_found(reading: Reading, field: str, wanted: str, known: Sequence[str]) -> Exception:
    fix = f"it has: {listed(known)}); correct {field}" if known else f"it has none); remove {field}"
    return reading.request.failure(
        Cause.SOURCE_NOT_FOUND, f'{reading.request.uri} has no {field} "{wanted}" ({fix}'
    )


def no_such_split(reading: Reading, known: Sequence[str]) -> Exception:
    return _not_found(reading, "split", str(reading.source.split), known)


def _default_split(reading: Reading, splits: Sequence[str]) -> str:
    if len(splits) == 1:
        return splits[0]
    preferred = _GATE_PREFERS if "gate" in reading.request.field else tuple(_SPLITS)
    chosen = next((name for kind in preferred for name in splits if same_split(kind, name)), None)
    if chosen is None:
        raise reading.invalid(f"{reading.request.uri} has several splits ({listed(splits)}); set split")
    reading.warn(f'reading the split "{chosen}" (of {listed(splits)}); set split to choose')
    return chosen


def _mentions(name: str, word: str) -> bool:
    return bool(re.search(rf"(?<![a-z]){re.escape(word)}(?![a-z])", name.lower()))


def split_of_tables(reading: Reading, names: list[str]) -> list[str] | None:
    """None if a split is wanted that no file's name mentions."""
    split, start = reading.source.split, len(common_folder(names))
    if split is None:
        words = [word for spellings in _SPLITS.values() for word in spellings]
        present = [word for word in words if any(_mentions(name[start:], word) for name in names)]
        if len(names) == 1 or len(present) < 2:
            return names
        split = _default_split(reading, present)
    # The folders that all files share count last: test_data/ may hold train.csv and test.csv.
    for skipped, word in product((start, 0), (split.lower(), *_spellings(split))):
        if chosen := [name for name in names if _mentions(name[skipped:], word)]:
            return chosen
    return None


def split_of_images(reading: Reading, names: list[str]) -> list[str]:
    """Splits are the top folders. "train" among other names is a class: the kind that runs on rails."""
    root = common_folder(names)
    start = len(root) + bool(root)
    folders = sorted({name[start:].split("/")[0] for name in names if "/" in name[start:]})
    split = reading.source.split
    if split is None:
        if sum(map(is_split, folders)) < 2:
            return names
        split = _default_split(reading, folders)
    if found := [split] if split in folders else [folder for folder in folders if same_split(split, folder)]:
        return [name for name in names if name[start:].startswith(f"{found[0]}/")]
    if any(same_split(split, folder) for folder in root.split("/")):
        return names
    raise no_such_split(reading, folders)


def shards(reading: Reading, names: list[str], sizes: dict[str, int], seed: int) -> list[str]:
    """All of them, or a seeded choice that fits the budget."""
    budget = reading.source.max_read_megabytes * 10**6
    if len(names) == 1 or sum(sizes[name] for name in names) <= budget:
        return names
    chosen: list[str] = []
    for name in sorted(names, key=lambda name: sampling_key(name, seed)):
        budget -= sizes[name]
        if budget < 0 and chosen:
            break
        chosen.append(name)
    reading.warn(
        f"sampling from {len(chosen)} of {len(names)} shards; "
        "if they are sorted by class, raise maxReadMegabytes"
    )
    return sorted(chosen)


def require_one_table(reading: Reading, names: list[str]) -> None:
    """Files that differ in more than their numbers are different things, such as data and predictions."""
    is_text = all((reading.source.format or format_of(name)) == "Text" for name in names)
    if is_text and reading.needs.passage_characters:  # A folder of documents.
        return
    parts = [name.split("/")[:-1] for name in names]
    versions = sorted({part for own in parts for part in own if _VERSION.fullmatch(part)})
    if differing := [version for version in versions if not all(version in own for own in parts)]:
        raise reading.invalid(f"{reading.request.uri} has several configs ({listed(differing)}); set config")
    if all(format_of(name) == "Text" for name in names) and reading.needs.label == "class":
        folders = sorted({posixpath.basename(posixpath.dirname(name)) for name in names})
        is_marked = reading.source.ignore_labels or reading.source.format
        if len(folders) > 1 and all(map(str.isdecimal, folders)) and not is_marked:
            raise reading.invalid(
                f"{reading.request.uri} seems to hold a folder of texts per class ({listed(folders)}); save "
                "them as a table of text and label, or set format: Text to read each line without a label"
            )
    stems = {re.sub(r"[0-9a-f-]{16,}|\d+", "", name) for name in names}
    if len(stems) > 1 and not all(format_of(name) == "NPZ" for name in names):
        raise reading.invalid(
            f"{reading.request.uri} holds several data files ({listed(names)}); name one in uri, "
            "or set split or config to a word in its name"
        )
    folders = sorted({posixpath.dirname(name) for name in names})
    if len(folders) > 1 and not any(format_of(name) == "NPZ" or "=" in name for name in names):
        reading.warn(f"the folders {listed(folders, 5)} are read as one table; set config to read only one")


def of_same_split(name: str, others: Sequence[str]) -> list[str]:
    """Those that mention a split that this name mentions, in any spelling."""
    words = [word for own in _SPLITS.values() if any(_mentions(name, w) for w in own) for word in own]
    return [other for other in others if any(_mentions(other, word) for word in words)]
