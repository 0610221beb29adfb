"""One module per file format, each with `read(reading, name, path) -> Table`."""

import importlib
import posixpath
from pathlib import Path

from quantfleet_runtime.data import features
from quantfleet_runtime.data.table import Reading, Table
from quantfleet_runtime.sources import archives

# By name, so that a format's library is imported only for its files.
_FORMATS = {
    "CSV": ("delimited", (".csv", ".tsv", ".tab")),
    "JSON": ("json_document", (".json",)),
    "JSONLines": ("json_lines", (".jsonl", ".ndjson")),
    "Parquet": ("parquet", (".parquet", ".parq", ".pq")),
    "Arrow": ("arrow", (".arrow", ".feather")),
    "Excel": ("workbook", (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")),
    "Text": ("plain", (".txt", ".text")),
    "CoNLL": ("conll", (".conll", ".conllu", ".iob", ".iob2", ".bio")),
    "NPZ": ("arrays", (".npz", ".npy")),
}
_MAGIC = {
    b"PAR1": "Parquet",
    b"ARROW1": "Arrow",
    b"\xff\xff\xff\xff": "Arrow",
    b"\x93NUMPY": "NPZ",
    b"PK\x03\x04": "NPZ",
    b"{": "JSON",
    b"[": "JSON",
}
_UNSUPPORTED = (".pkl", ".pickle", ".pt", ".h5", ".tfrecord", ".zst")


def _suffix(name: str) -> str:
    stem, suffix = posixpath.splitext(name.lower())
    return posixpath.splitext(stem)[1] if suffix in archives.COMPRESSIONS else suffix


def format_of(name: str) -> str | None:
    suffix = _suffix(name)
    return next((kind for kind, (_, suffixes) in _FORMATS.items() if suffix in suffixes), None)


def open_table(reading: Reading, name: str, path: Path) -> Table:
    path = archives.decompressed(reading.request, path)
    with path.open("rb") as file:
        start = file.read(200)
    if start.startswith(b"version https://git-lfs"):
        raise reading.invalid(f"{name} is a Git LFS pointer, not the data; run `git lfs pull`")
    if reading.source.format in ("COCO", "YOLO"):
        raise reading.invalid(
            f"format: {reading.source.format} is for a detector; remove it, or set model.task"
        )
    kind: str | None = reading.source.format or format_of(name)
    if kind is None and _suffix(name) in _UNSUPPORTED:
        raise reading.invalid(f"{name} is in a format that cannot be read; save it as CSV, Parquet or .npz")
    kind = kind or ("Excel" if archives.is_workbook(path) else None)
    kind = kind or next((kind for magic, kind in _MAGIC.items() if start.startswith(magic)), "Text")
    needs = reading.needs
    has_features = bool(needs.features) and kind not in ("NPZ", "CoNLL")
    if (kind == "NPZ") != (needs.tensors is not None) and not has_features:
        wanted = "an .npz file with an array per input" if kind != "NPZ" else " and ".join(needs.roles)
        raise reading.invalid(f"{name} is {kind}, but this model takes {wanted}; check uri and model.task")
    module = _FORMATS["CSV" if has_features and kind == "Text" else kind][0]
    table: Table = importlib.import_module(f"{__name__}.{module}").read(reading, name, path)
    return features.as_tensors(reading, table) if has_features else table
