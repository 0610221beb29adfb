"""One module per file format, each with `read(reading, name, path) -> Table`."""

import importlib
import posixpath
from pathlib import Path

from quantfleet_runtime.data.table import Reading, Table
from quantfleet_runtime.sources import archives

# By name, so that only Parquet imports pyarrow.
_FORMATS = {
    "CSV": ("delimited", (".csv", ".tsv", ".tab")),
    "JSON": ("json_document", (".json",)),
    "JSONLines": ("json_lines", (".jsonl", ".ndjson")),
    "Parquet": ("parquet", (".parquet", ".parq", ".pq")),
    "Text": ("plain", (".txt", ".text")),
    "CoNLL": ("conll", (".conll", ".conllu", ".iob", ".iob2", ".bio")),
    "NPZ": ("arrays", (".npz", ".npy")),
}
_MAGIC = {b"PAR1": "Parquet", b"\x93NUMPY": "NPZ", b"PK\x03\x04": "NPZ", b"{": "JSON", b"[": "JSON"}
_UNSUPPORTED = (
    ".xlsx",
    ".xls",
    ".ods",
    ".arrow",
    ".feather",
    ".pkl",
    ".pickle",
    ".pt",
    ".h5",
    ".tfrecord",
    ".zst",
)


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
    kind: str | None = reading.source.format or format_of(name)
    if kind is None and _suffix(name) in _UNSUPPORTED:
        raise reading.invalid(f"{name} is in a format that cannot be read; save it as CSV, Parquet or .npz")
    kind = kind or next((kind for magic, kind in _MAGIC.items() if start.startswith(magic)), "Text")
    if (kind == "NPZ") != (reading.needs.tensors is not None):
        wanted = (
            "an .npz file with an array per input" if kind != "NPZ" else " and ".join(reading.needs.roles)
        )
        raise reading.invalid(f"{name} is {kind}, but this model takes {wanted}; check uri and model.task")
    table: Table = importlib.import_module(f"{__name__}.{_FORMATS[kind][0]}").read(reading, name, path)
    return table
