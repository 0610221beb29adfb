"""A model's answers to the gate's rows, through the server's preprocessing, engine and batching."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quantfleet_api.failures import Failure
from quantfleet_runtime.core.artifact import Execution
from quantfleet_runtime.core.engine import Engine
from quantfleet_runtime.core.samples import SampleFile
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.tasks.base import Answer, Encoded, Task
from quantfleet_runtime.tasks.evaluation import answer_each

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 10


@dataclass(frozen=True)
class Scored:
    answers: list[Answer]
    finite: bool = True
    """Whether every output was a number. A NaN still has an argmax, which may even be right."""


def score_rows(engine: Engine, task: Task, rows: SampleFile, execution: Execution, what: str) -> Scored:
    log.info("Scoring the %s on %d rows", what, len(rows))
    watched = _Watched(engine)
    answers: list[Answer] = []
    reported = time.monotonic()
    for answer in answer_each(watched, task, _encode(task, rows), execution):
        answers.append(answer)
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            log.info("Scoring the %s: %d of %d rows", what, len(answers), len(rows))
            reported = time.monotonic()
    return Scored(answers, watched.finite)


def _encode(task: Task, rows: SampleFile) -> Iterator[Encoded]:
    for sample in rows:
        try:
            yield task.encode(sample.inputs)
        except Failure as failure:
            raise Failure(failure.cause, f"{sample.origin or 'a gate row'}: {failure}") from failure


class _Watched:
    """Notes outputs that are not finite, and zeroes them so that the report can still be written."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.inputs, self.outputs = engine.inputs, engine.outputs
        self.finite = True

    def run(self, inputs: Tensors) -> Tensors:
        outputs = self._engine.run(inputs)
        for name, tensor in outputs.items():
            if tensor.dtype.kind == "f" and not np.isfinite(tensor).all():
                self.finite = False
                outputs[name] = np.nan_to_num(tensor, nan=0.0, posinf=0.0, neginf=0.0)
        return outputs
