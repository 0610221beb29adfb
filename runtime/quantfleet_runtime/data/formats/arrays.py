"""NumPy arrays, one per model input, with the samples along the first axis. Never unpickles."""

import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.data.table import Reading, Rows, Table, listed, simplified
from quantfleet_runtime.sources import archives

_MAPPED_BYTES = 16 * 2**20
"""Larger arrays stay on disk. Each mapping holds a file open, so small ones are read."""
_LABELS = ("label", "labels", "y", "target", "targets")


def read(reading: Reading, name: str, path: Path) -> Table:
    ranks = reading.needs.tensors or {}
    paths = {"arr_0": path}
    if zipfile.is_zipfile(path):
        paths = {file.stem: file for file in sorted(archives.unpack(reading.request, path).glob("*.npy"))}
    written = reading.source.columns.label
    label = next(
        (key for key in paths if key not in ranks and (key == written or key.lower() in _LABELS)), None
    )
    keys = _keys(reading, name, [key for key in paths if key != label])
    arrays = {
        t: _with_batch_axis(reading, name, t, _load(reading, name, paths[key])) for t, key in keys.items()
    }
    labels = _load(reading, name, paths[label]) if label and reading.needs.label else None

    lengths = {tensor: len(array) for tensor, array in arrays.items()}
    if labels is not None:
        lengths[str(label)] = len(labels := np.atleast_1d(labels))
    if len(set(lengths.values())) > 1:
        counts = listed(f"{key}: {length}" for key, length in lengths.items())
        raise reading.invalid(
            f"the arrays in {name} differ in their number of rows ({counts}); save equally many"
        )

    def rows(_: Collection[str]) -> Rows:
        for index in range(min(lengths.values(), default=0)):
            row: dict[str, Any] = {tensor: array[index] for tensor, array in arrays.items()}
            if labels is not None:
                row[str(label)] = labels[index].squeeze().tolist()
            yield index + 1, row

    return Table(name, list(lengths), rows)


def _keys(reading: Reading, name: str, keys: list[str]) -> dict[str, str]:
    tensors = list(reading.needs.tensors or ())
    if len(tensors) == len(keys) == 1:
        return {tensors[0]: keys[0]}
    loose = {simplified(key): key for key in keys}
    found = {tensor: tensor if tensor in keys else loose.get(simplified(tensor), "") for tensor in tensors}
    if missing := [tensor for tensor, key in found.items() if not key]:
        raise reading.invalid(
            f'{name} has no array "{missing[0]}" (it has: {listed(keys)}); '
            f"name the arrays after the model's inputs ({listed(tensors)})"
        )
    return found


def _load(reading: Reading, name: str, path: Path) -> NDArray[Any]:
    try:
        mode: Any = "r" if path.stat().st_size > _MAPPED_BYTES else None
        return np.asarray(np.load(path, mmap_mode=mode, allow_pickle=False))
    except (ValueError, EOFError, MemoryError, SyntaxError):
        raise reading.invalid(
            f"{name} is damaged or holds Python objects; save plain arrays with numpy.savez, "
            "in a file per sample if their shapes differ"
        ) from None


def _with_batch_axis(reading: Reading, name: str, tensor: str, array: NDArray[Any]) -> NDArray[Any]:
    """Shaped (rows, 1, ...), so that each row is a batch of one."""
    rank = (reading.needs.tensors or {})[tensor]
    if array.ndim == rank + 1 and array.shape[1:2] == (1,):
        return array
    if array.ndim == rank > 0:
        return array[:, None]
    if array.ndim == rank - 1:
        return array[None, None]
    raise reading.invalid(
        f'"{tensor}" in {name} has the shape {array.shape}, but the model takes {rank} axes; '
        "stack the samples along the first"
    )
