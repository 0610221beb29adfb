"""NumPy arrays, one per model input, with the samples along the first axis. Never unpickles."""

import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.data.columns import label_array
from quantfleet_runtime.data.slices import slice_columns
from quantfleet_runtime.data.table import Reading, Rows, Table, listed, simplified
from quantfleet_runtime.sources import archives

_MAPPED_BYTES = 16 * 2**20
"""Larger arrays stay on disk. Each mapping holds a file open, so small ones are read."""


def read(reading: Reading, name: str, path: Path) -> Table:
    ranks = reading.needs.tensors or {}
    paths = {"arr_0": path}
    if zipfile.is_zipfile(path):
        paths = {file.stem: file for file in sorted(archives.unpack(reading.request, path).glob("*.npy"))}
    label, slices = label_array(reading, list(paths)), slice_columns(reading, list(paths)).values()
    keys = _keys(reading, name, [key for key in paths if key in ranks or key not in (label, *slices)])
    arrays = {
        t: _with_batch_axis(reading, name, t, _load(reading, name, paths[key])) for t, key in keys.items()
    }
    others = [key for key in paths if key not in (*keys, *keys.values())]
    if not reading.source.ignore_labels:
        _mention_unused(reading, label, [key for key in others if key not in slices])
    scored = label if reading.wants_labels else None
    count = min(map(len, arrays.values()), default=0)
    for key in others:
        if key == scored or key in slices:
            array = _load(reading, name, paths[key])
            # A file of one sample needs no axis for its rows.
            arrays[key] = array[None] if count == 1 and array.shape[:1] != (1,) else np.atleast_1d(array)

    if any(len(array) != count for array in arrays.values()):
        counts = listed(f"{key}: {len(array)}" for key, array in arrays.items())
        raise reading.invalid(
            f"the arrays in {name} differ in their number of rows ({counts}); save equally many"
        )

    def rows(_: Collection[str]) -> Rows:
        for index in range(count):
            row: dict[str, Any] = {key: array[index] for key, array in arrays.items()}
            if scored:
                row[scored] = _label(row[scored], len(reading.needs.classes))
            yield index + 1, row

    return Table(name, [*keys, *others], rows, holds_arrays=True)


def _mention_unused(reading: Reading, label: str | None, others: list[str]) -> None:
    """Without the file's name, since a folder may have a file for each sample."""
    if label and not reading.needs.label:
        reading.warn(
            f'the array "{label}" is not scored, because the model is not known to give one score for each '
            "class; its outputs are compared with the float model's. Set ignoreLabels to confirm"
        )
    elif others and reading.needs.label and not label:
        reading.warn(
            f"the rows are read as unlabelled; if one of the other arrays ({listed(others)}) is the label, "
            "set columns.label"
        )


def _label(cell: NDArray[Any], classes: int) -> Any:
    """A class may be one-hot, as Keras saves it."""
    cell = cell.squeeze()
    if cell.shape == (classes,) and np.count_nonzero(cell) == np.count_nonzero(cell == 1) == 1:
        return int(cell.argmax())
    return cell.tolist() if cell.size == 1 else []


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
