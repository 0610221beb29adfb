"""Named tensors, and joining them into batches."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from quantfleet_api.schema import Record

Tensors = dict[str, NDArray[Any]]
"""By name. The first axis of a model's inputs and outputs is the batch."""

_T = TypeVar("_T")


class TensorSpec(Record):
    name: str
    dtype: str
    """NumPy's name for it; "object" holds text or bytes."""
    shape: list[int]
    """-1 where any size goes."""


def rows_of(tensors: Tensors) -> int:
    return len(next(iter(tensors.values())))


def moved(axes: Sequence[_T], source: int, destination: int) -> list[_T]:
    """A shape after `numpy.moveaxis`."""
    rest = [*axes[:source], *axes[source + 1 :]]
    return [*rest[:destination], *axes[source : source + 1], *rest[destination:]]


def batch_first(tensors: Tensors, batch_axes: Mapping[str, int]) -> Tensors:
    """From the layout of a graph that has the batch of some tensors on another axis."""
    return {n: np.moveaxis(t, batch_axes[n], 0) if n in batch_axes else t for n, t in tensors.items()}


def as_declared(tensors: Tensors, batch_axes: Mapping[str, int]) -> Tensors:
    """Undoes `batch_first`."""
    return {n: np.moveaxis(t, 0, batch_axes[n]) if n in batch_axes else t for n, t in tensors.items()}


def collate(parts: Sequence[Tensors], pad_values: Mapping[str, int]) -> Tensors:
    """Joins along the batch axis, padding the inputs in `pad_values` on the right of their second axis."""
    if len(parts) == 1:
        return parts[0]
    batch = {}
    for name in parts[0]:
        tensors = [part[name] for part in parts]
        if name in pad_values:
            length = max(tensor.shape[1] for tensor in tensors)
            tensors = [_pad(tensor, length, pad_values[name]) for tensor in tensors]
        batch[name] = np.concatenate(tensors)
    return batch


def split(batch: Tensors, rows: Sequence[int]) -> list[Tensors] | None:
    """Into parts of so many rows. None if there are several, and a tensor has no batch axis."""
    if len(rows) == 1:
        return [batch]
    edges = [0, *accumulate(rows)]
    if any(tensor.shape[:1] != (edges[-1],) for tensor in batch.values()):
        return None
    return [{name: tensor[start:end] for name, tensor in batch.items()} for start, end in pairwise(edges)]


def _pad(tensor: NDArray[Any], length: int, value: int) -> NDArray[Any]:
    if tensor.shape[1] == length:
        return tensor
    padded = np.full((len(tensor), length, *tensor.shape[2:]), value, tensor.dtype)
    padded[:, : tensor.shape[1]] = tensor
    return padded
