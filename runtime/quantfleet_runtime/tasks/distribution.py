"""distribution.json: how the signals of a build's rows fall into bins, for a server to compare with."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
from pydantic import Field

from quantfleet_api.schema import Record
from quantfleet_runtime.core.artifact import DISTRIBUTION
from quantfleet_runtime.core.samples import Sample
from quantfleet_runtime.tasks.base import Answer, Task
from quantfleet_runtime.tasks.signals import CONFIDENCE, Signals

CONFIDENCE_EDGES = (0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.99)

_MOST_INPUTS = 1024
_DECILES = np.linspace(0.1, 0.9, 9)


class Histogram(Record):
    edges: list[float]
    """A value on an edge belongs to the bin below it."""
    rows: list[int]
    """One more than there are edges."""


class Distribution(Record):
    classes: dict[str, float] = Field(default_factory=dict)
    answers: dict[str, Histogram] = Field(default_factory=dict)
    inputs: dict[str, Histogram] = Field(default_factory=dict)


def bin_of(edges: Sequence[float], value: float) -> int:
    """What is not a number goes with the largest values."""
    return len(edges) if math.isnan(value) else bisect_left(edges, value)


def bin_names(edges: Sequence[float]) -> list[str]:
    return [f"{low:g} to {high:g}" for low, high in pairwise([-math.inf, *edges, math.inf])]


def record(artifact: Path, task: Task, answers: Sequence[Answer], calibration: Iterable[Sample]) -> None:
    """`answers` are the quantized model's, to the gate's rows."""
    signals = Signals(task)
    classes: Counter[str] = Counter()
    for answer in answers:
        classes.update(signals.classes(answer))
    # Of a query with its passages, one of each.
    requests = (request for sample in calibration for request in task.requests(sample.inputs)[:2])
    encoded = map(task.encode, islice(requests, _MOST_INPUTS))
    found = Distribution(
        classes={name: round(classes[name], 3) for name in signals.class_bins},
        answers=_histograms(map(signals.of_answer, answers)),
        inputs=_histograms(signals.of_input(sample.tensors) for sample in encoded),
    )
    (artifact / DISTRIBUTION).write_text(found.as_json() + "\n", encoding="utf-8")


def read(artifact: Path) -> Distribution:
    file = artifact / DISTRIBUTION
    return Distribution.model_validate_json(file.read_bytes()) if file.exists() else Distribution()


def _histograms(rows: Iterable[Mapping[str, float]]) -> dict[str, Histogram]:
    columns = defaultdict(list)
    for row in rows:
        for signal, value in row.items():
            columns[signal].append(value)
    found = {}
    for signal, values in columns.items():
        edges = list(CONFIDENCE_EDGES) if signal == CONFIDENCE else _edges(values)
        counts = Counter(bin_of(edges, value) for value in values)
        found[signal] = Histogram(edges=edges, rows=[counts[index] for index in range(len(edges) + 1)])
    return found


def _edges(values: Sequence[float]) -> list[float]:
    """Deciles, and an edge just outside each end, so that a constant has a bin of its own too."""
    finite = [value for value in values if math.isfinite(value)] or [0.0]
    low, high = min(finite), max(finite)
    margin = max(0.01 * (high - low), 1e-4 * max(abs(low), abs(high)), 1e-6)
    edges = (low - margin, *np.quantile(finite, _DECILES), high + margin)
    # As a bin's name shows them, so that no two bins have one name.
    return sorted({float(f"{edge:g}") for edge in edges})
