"""Whether two forms of a model compute the same, on the user's own rows."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.core.tensors import Tensors, collate, rows_of
from quantfleet_runtime.tasks.base import Task

Run = Callable[[Tensors], Tensors]

TOLERANCE = 2e-3
"""Of the largest output. Reordered float32 sums stay a hundred times below; a wrong graph is far above."""


def probes(task: Task, rows: Sequence[Tensors]) -> list[Tensors]:
    """The shortest and the longest row alone, and a batch: shapes that an export was not traced with."""
    by_size = sorted(rows, key=lambda row: sum(tensor.size for tensor in row.values()))
    return [by_size[0], by_size[-1], collate(rows_for_batch(task, rows, 3), task.pad_values)]


def rows_for_batch(task: Task, rows: Sequence[Tensors], count: int) -> list[Tensors]:
    """`count` rows that can share a batch, repeated if there are too few."""

    def rigid(row: Tensors) -> list[tuple[int, ...]]:
        return [tensor.shape for name, tensor in row.items() if name not in task.pad_values]

    return list(islice([row for row in rows if rigid(row) == rigid(rows[0])] * count, count))


def largest_error(expected: Sequence[Tensors], actual: Sequence[Tensors]) -> float:
    return max(
        _error(tensor, outputs[name])
        for reference, outputs in zip(expected, actual, strict=True)
        for name, tensor in reference.items()
    )


def _error(expected: NDArray[Any], actual: NDArray[Any]) -> float:
    if expected.shape != actual.shape:
        return float("inf")
    if expected.dtype.kind != "f":
        return float(np.mean(expected != actual)) if expected.size else 0.0
    finite = np.isfinite(expected)
    if not np.array_equal(finite, np.isfinite(actual)):
        return float("inf")
    first, second = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
    return float(np.abs(first - second).max(initial=0) / max(np.abs(first).max(initial=0), 1e-6))


def rows_are_independent(run: Run, rows: Sequence[Tensors]) -> bool:
    """Whether rows of one shape get the same outputs in a batch as alone."""
    try:
        alone, together = collate([run(row) for row in rows], {}), run(collate(rows, {}))
    except Exception:  # ONNX Runtime's errors share no narrower base.
        return False
    return rows_of(together) == len(rows) and largest_error([alone], [together]) <= TOLERANCE


def ignores_padding(run: Run, task: Task, row: Tensors, length: int) -> bool:
    """Not so for a model with no mask, or one that convolves over tokens or reads the last position."""
    longer = {name: np.zeros((0, length), tensor.dtype) for name, tensor in row.items()}
    alone, padded = run(row), run(collate([row, longer], task.pad_values))
    trimmed = {name: padded[name][tuple(map(slice, tensor.shape))] for name, tensor in alone.items()}
    return largest_error([alone], [trimmed]) <= TOLERANCE
