"""Keeps padding out of the statistics: its activations are never read, and would distort the ranges."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.core.tensors import Tensors, rows_of
from quantfleet_runtime.tasks.base import Task

Mask = NDArray[np.bool_]


def unpadded_rows(tensors: Tensors, task: Task, fixed_length: bool) -> Iterator[tuple[Tensors, Mask | None]]:
    """Each row alone, cut to its length. Where padding must stay, the real positions come with it."""
    if task.mask_input not in tensors or tensors[task.mask_input].ndim != 2:
        yield tensors, None
        return
    for index in range(rows_of(tensors)):
        row = {name: tensor[index : index + 1] for name, tensor in tensors.items()}
        real = row[task.mask_input][0] != 0
        if not real.any():
            continue
        if not fixed_length and task.mask_input in task.pad_values:
            length = int(np.flatnonzero(real)[-1]) + 1
            row = {name: t[:, :length] if name in task.pad_values else t for name, t in row.items()}
            real = real[:length]
        yield row, None if real.all() else real


def real_positions(activation: NDArray[Any], real: Mask) -> NDArray[Any]:
    """Drops the padded positions. An axis as long as the input is taken for the sequence: the first such,
    or the last two in attention scores."""
    axes = [axis for axis, size in enumerate(activation.shape) if size == len(real)]
    for axis in axes[-2:] if activation.ndim == 4 else axes[:1]:
        activation = np.compress(real, activation, axis)
    return activation
