"""Latency and throughput over batch sizes and input lengths.

Everything runs on one thread and is timed in CPU time, so the figures depend neither
on a Job's CPU limit nor on what else the node is doing.
"""

import logging
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.schema import Record
from quantfleet_api.spec.report import Report
from quantfleet_runtime.core.samples import Sample
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.tasks.base import Task

log = logging.getLogger(__name__)

PYTORCH, FLOAT, QUANTIZED = "PyTorch", "Float ONNX", "Quantized"

_SECONDS_PER_WORKLOAD = 1.5
_MIN_RUNS, _MAX_RUNS = 3, 50
_MAX_RUNS_OF_A_DURATION = 1_000_000


class Timing(Record):
    model: str
    batch_size: int
    input_length: int | None = None
    milliseconds: float
    """The median, for the whole batch."""
    rows_per_second: float


@dataclass(frozen=True)
class Workload:
    batch_size: int
    input_length: int | None
    row: Tensors
    seconds: int | None = None
    """For each model."""
    warmup_runs: int = 1

    def tensors(self) -> Tensors:
        return {name: np.repeat(tensor, self.batch_size, axis=0) for name, tensor in self.row.items()}

    def __str__(self) -> str:
        return f"batch size {self.batch_size}" + (
            f", length {self.input_length}" if self.input_length else ""
        )


def check_report(options: Report, task: Task) -> None:
    if options.input_lengths and not task.pad_values:
        raise Failure(
            Cause.INVALID_SPEC,
            f"report.inputLengths: this {task.name} model's inputs have no length; remove it",
        )


def typical_workload(task: Task, samples: Iterable[Sample]) -> Workload:
    """One real row, of the median length."""
    encoded = (
        task.encode(sample.inputs).tensors for sample in islice(samples, 256 if task.pad_values else 1)
    )
    rows = sorted(encoded, key=lambda tensors: _length(task, tensors) or 0)
    row = {name: tensor[:1] for name, tensor in rows[len(rows) // 2].items()}
    return Workload(1, _length(task, row), row)


def workloads(options: Report, task: Task, typical: Workload) -> list[Workload]:
    rows = [typical.row]
    if options.input_lengths:
        rows = [_stretch(task, typical.row, length) for length in sorted(set(options.input_lengths))]
    return [
        Workload(size, _length(task, row), row, options.duration_seconds, options.warmup_runs)
        for row in rows
        for size in sorted(set(options.batch_sizes))
    ]


def measure(
    models: Mapping[str, Callable[[Tensors], object]], loads: Sequence[Workload]
) -> tuple[list[Timing], list[str]]:
    """Also returns a warning per workload that cannot run."""
    timings, warnings = [], []
    for load in loads:
        log.info("Measuring latency at %s", load)
        try:
            seconds = _take_turns(models, load)
        except Exception as error:  # Such as a length beyond the model's positions; not worth the build.
            warnings.append(f"report: the model does not run at {load}: {str(error)[:120]}")
            continue
        timings += [
            Timing(
                model=name,
                batch_size=load.batch_size,
                input_length=load.input_length,
                milliseconds=round(1000 * median, 4),
                rows_per_second=round(load.batch_size / median, 2),
            )
            for name, median in seconds.items()
        ]
    return timings, warnings


def _take_turns(models: Mapping[str, Callable[[Tensors], object]], load: Workload) -> dict[str, float]:
    """Alternating spreads a drift in the CPU's speed over all models alike."""
    tensors = load.tensors()
    for run in [*models.values()] * load.warmup_runs:
        run(tensors)
    times: dict[str, list[float]] = {name: [] for name in models}
    deadline = time.process_time() + (load.seconds * len(models) if load.seconds else _SECONDS_PER_WORKLOAD)
    for turn in range(_MAX_RUNS_OF_A_DURATION if load.seconds else _MAX_RUNS):
        if turn >= _MIN_RUNS and time.process_time() > deadline:
            break
        for name, run in models.items():
            start = time.process_time()
            run(tensors)
            times[name].append(time.process_time() - start)
    return {name: max(statistics.median(values), 1e-6) for name, values in times.items()}


def _length(task: Task, tensors: Tensors) -> int | None:
    return max((tensor.shape[1] for name, tensor in tensors.items() if name in task.pad_values), default=None)


def _stretch(task: Task, row: Tensors, length: int) -> Tensors:
    return {
        name: tensor[:, np.arange(length) % tensor.shape[1]] if name in task.pad_values else tensor
        for name, tensor in row.items()
    }
