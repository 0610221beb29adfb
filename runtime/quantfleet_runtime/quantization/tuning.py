"""The tuning rows, and how a model's answers and speed on them compare with the float model's."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import count, islice
from pathlib import Path

import numpy as np

from quantfleet_runtime.core.artifact import Execution
from quantfleet_runtime.core.cpus import cpu_limit
from quantfleet_runtime.core.engine import Engine, OnnxEngine
from quantfleet_runtime.core.samples import SampleFile
from quantfleet_runtime.gate.outputs import Scales
from quantfleet_runtime.gate.paired import Answered
from quantfleet_runtime.tasks.base import Answer, Encoded, Metric, Task
from quantfleet_runtime.tasks.evaluation import answer_all, run_rows

_ALONE = Execution(independent_rows=False)
_MOST_ROWS = 512
_ROWS_AT_ONCE = 32
_MOST_BYTES = 256 << 20
_TIMED_SECONDS = 0.1
_TIMED_ROWS = 16
_ENOUGH_TIMING = ((4, 2.0), (8, 0.25), (40, 0.0))
"""After how many rounds and CPU-seconds."""
_FAR_SLOWER = 1.5
"""Than the fastest so far. Two rounds show that."""


class Tuning:
    """Engines run on one thread, and rows in parallel: one session then serves for timing too."""

    def __init__(
        self,
        model: Path,
        task: Task,
        samples: SampleFile,
        metric: Metric | None,
        seconds: float,
        fewest: int = _ROWS_AT_ONCE,
    ) -> None:
        """Takes as many rows as the float model answers in `seconds`, or the `fewest`."""
        self.task = task
        self._float = OnnxEngine(model, threads=1)
        self._encoded: list[Encoded] = []
        self.reference: list[Answer] = []
        deadline, held = time.monotonic() + seconds, 0
        remaining = islice(samples, _MOST_ROWS)
        while more := [task.encode(sample.inputs) for sample in islice(remaining, _ROWS_AT_ONCE)]:
            self._encoded += more
            self.reference += self.answers(self._float, len(self.reference), len(self._encoded))
            held += sum(tensor.nbytes for row in more for tensor in row.tensors.values())
            if (time.monotonic() > deadline and len(self) >= fewest) or held > _MOST_BYTES:
                break
        labels = [label for label in samples.labels[: len(self)] if label is not None]
        self._labels, self._metric = (labels, metric) if len(labels) == len(self) else ([], None)
        self._slices = samples.slices[: len(self)]
        self._fastest = np.inf
        self._timed: list[Encoded] = []
        spent = 0.0
        while spent < _TIMED_SECONDS and len(self._timed) < min(len(self), _TIMED_ROWS):
            self._timed.append(self._encoded[len(self._timed)])
            spent += self._cpu_seconds(self._float, self._timed[-1])
        self.float_seconds = max(spent, 1e-9) / max(len(self._timed), 1)
        """For one row."""

    def __len__(self) -> int:
        return len(self._encoded)

    def answers(self, engine: Engine, start: int, stop: int) -> list[Answer]:
        return self._answers(engine, self._encoded[start:stop])

    def _answers(self, engine: Engine, rows: Sequence[Encoded]) -> list[Answer]:
        with ThreadPoolExecutor(cpu_limit()) as pool:
            return list(pool.map(lambda row: answer_all(engine, self.task, [row], _ALONE)[0], rows))

    def answered(self, answers: Sequence[Answer]) -> Answered:
        rows = len(answers)
        return Answered(self.task, self.reference[:rows], answers, self._labels[:rows], self._slices[:rows])

    @cached_property
    def _scales(self) -> Scales:
        return Scales(self.task, self.reference)

    def damage(self, engine: Engine, rows: Sequence[int]) -> float:
        """The mean distance on these rows, with an output's small channels on their own scale."""
        answers = self._answers(engine, [self._encoded[row] for row in rows])
        return float(np.mean([self._scales.distance(*pair) for pair in zip(rows, answers, strict=True)]))

    def distances(self, answers: Sequence[Answer]) -> list[float]:
        return [self.task.distance(*pair) for pair in zip(self.reference, answers, strict=False)]

    def agreements(self, answers: Sequence[Answer]) -> list[float]:
        if (metric := self._metric) and metric.searches:
            # Vectors can stay close and still swap two passages, and only the swap moves the gate's score.
            labels = self._labels[: len(answers)]
            moved = metric.rows(answers, labels) - metric.rows(self.reference[: len(answers)], labels)
            return [1 - abs(float(change)) for change in moved.ravel()]
        return [self.task.agreement(*pair) for pair in zip(self.reference, answers, strict=False)]

    def score(self, answers: Sequence[Answer]) -> float | None:
        """The gate's metric on the first rows, if all have labels."""
        if self._metric is None:
            return None
        score = self._metric.score(self._metric.rows(answers, self._labels[: len(answers)]))
        return score if np.isfinite(score) else None

    def relative_latency(self, engine: Engine) -> float:
        """In CPU time, taking turns with the float model and keeping each row's best, so that other work on
        the node slows both alike or neither."""
        best = np.full((2, len(self._timed)), np.inf)
        began = time.process_time()
        for finished in count(1):
            turn = [[self._cpu_seconds(each, row) for row in self._timed] for each in (self._float, engine)]
            best = np.minimum(best, turn)
            float_seconds, seconds = np.maximum(best.sum(axis=1), 1e-9)
            latency, spent = float(seconds / float_seconds), time.process_time() - began
            if any(finished >= rounds and spent >= least for rounds, least in _ENOUGH_TIMING) or (
                finished >= 2 and spent >= _TIMED_SECONDS and latency > self._fastest * _FAR_SLOWER
            ):
                break
        self._fastest = min(self._fastest, latency)
        return latency

    @staticmethod
    def _cpu_seconds(engine: Engine, row: Encoded) -> float:
        began = time.process_time()
        run_rows(engine, row.tensors, _ALONE)
        return time.process_time() - began
