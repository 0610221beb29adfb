"""Named tensors, and joining them into batches."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_api.schema import Record

Tensors = dict[str, NDArray[Any]]
"""By name. The first axis of a model's inputs and outputs is the batch."""


class TensorSpec(Record):
    name: str
    dtype: str
    """NumPy's name for it; "object" holds text or bytes."""
    shape: list[int]
    """-1 where any size goes."""


def rows_of(tensors: Tensors) -> int:
    return len(next(iter(tensors.values())))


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


def _pad(tensor: NDArray[Any], length: int, value: int) -> NDArray[Any]:
    if tensor.shape[1] == length:
        return tensor
    padded = np.full((len(tensor), length, *tensor.shape[2:]), value, tensor.dtype)
    padded[:, : tensor.shape[1]] = tensor
    return padded
