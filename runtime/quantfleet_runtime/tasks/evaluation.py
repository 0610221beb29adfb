"""Running many samples through an engine, batched and padded as the server does."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

import numpy as np

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.artifact import Execution
from quantfleet_runtime.core.engine import Engine
from quantfleet_runtime.core.tensors import Tensors, collate, rows_of, split
from quantfleet_runtime.tasks.base import Answer, Encoded, Task

_T = TypeVar("_T")

_BATCH_ROWS = 8
_WINDOW = 64
"""How many samples are held at once, and sorted so that a batch has little padding."""


def answer_all(engine: Engine, task: Task, encoded: Iterable[Encoded], execution: Execution) -> list[Answer]:
    """One answer per sample, in order."""
    return list(answer_each(engine, task, encoded, execution))


def answer_each(
    engine: Engine, task: Task, encoded: Iterable[Encoded], execution: Execution
) -> Iterator[Answer]:
    known: dict[Hashable, Answer] = {}  # A passage may stand in many rows.
    remaining = iter(encoded)
    while window := list(islice(remaining, _WINDOW)):
        fresh = {key: part for sample in window for key, part in sample.parts if key not in known}
        known.update(zip(fresh, _answer(engine, task, list(fresh.values()), execution), strict=True))
        whole = iter(_answer(engine, task, [sample for sample in window if not sample.parts], execution))
        for sample in window:
            yield task.joined([known[key] for key, _ in sample.parts]) if sample.parts else next(whole)


def _answer(engine: Engine, task: Task, window: Sequence[Encoded], execution: Execution) -> list[Answer]:
    limit = (_fixed_size(engine, execution) or _BATCH_ROWS) if execution.independent_rows else 1
    answers: dict[int, Answer] = {}
    for batch in _batches(window, task, limit):
        parts = [window[index].tensors for index in batch]
        for index, outputs in zip(batch, _run_together(engine, task, parts, execution), strict=True):
            answers[index] = task.decode(window[index], outputs)
    return [answers[index] for index in range(len(window))]


def run_rows(engine: Engine, inputs: Tensors, execution: Execution) -> Tensors:
    """Runs any number of rows, even on a model that takes one batch size only."""
    size = _fixed_size(engine, execution)
    if size is None or (rows := rows_of(inputs)) == size:
        return engine.run(inputs)
    parts = []
    for start in range(0, rows, size):
        # The last row fills a short batch, because zeros are not valid input for every model.
        chosen = np.minimum(np.arange(start, start + size), rows - 1)
        parts.append(engine.run({name: tensor[chosen] for name, tensor in inputs.items()}))
    return {name: tensor[:rows] for name, tensor in collate(parts, {}).items()}


def _fixed_size(engine: Engine, execution: Execution) -> int | None:
    declared = {spec.shape[0] for spec in engine.inputs if spec.shape}
    return execution.fixed_batch_size or (
        max(declared) if len(declared) == 1 and -1 not in declared else None
    )


def _batches(window: Sequence[Encoded], task: Task, limit: int) -> Iterator[list[int]]:
    if limit == 1:
        yield from ([index] for index in range(len(window)))
        return
    groups: dict[tuple[tuple[int, ...], ...], list[int]] = {}
    for index, sample in enumerate(window):
        rigid = tuple(t.shape[2 if name in task.pad_values else 1 :] for name, t in sample.tensors.items())
        groups.setdefault(rigid, []).append(index)
    for group in groups.values():
        group.sort(key=lambda i: sum(t.size for t in window[i].tensors.values()))
        yield from packed(group, lambda i: rows_of(window[i].tensors), limit)


def packed(items: Iterable[_T], size_of: Callable[[_T], int], limit: int) -> Iterator[list[_T]]:
    """In order, in groups whose sizes add up to at most `limit`. A larger item is a group by itself."""
    group: list[_T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if group and total + size > limit:
            yield group
            group, total = [], 0
        group.append(item)
        total += size
    if group:
        yield group


def _run_together(
    engine: Engine, task: Task, parts: Sequence[Tensors], execution: Execution
) -> list[Tensors]:
    try:
        outputs = run_rows(engine, collate(parts, task.pad_values), execution)
    except (Failure, MemoryError):
        raise
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise Failure(Cause.INVALID_MODEL, f"the model cannot run on the data: {error}") from error
    together = split(outputs, [rows_of(part) for part in parts])
    # An output without a batch axis cannot be handed back to its rows.
    return together or [_run_together(engine, task, [part], execution)[0] for part in parts]
