"""A float model at each level of equalization, with the statistics that go with it. For any target."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import onnx

from quantfleet_runtime.calibration import Statistics, collect
from quantfleet_runtime.calibration.limits import limits_of
from quantfleet_runtime.core.samples import SampleFile
from quantfleet_runtime.quantization.equalization import Scaling, changed_tensors, equalize, plan
from quantfleet_runtime.tasks.base import Task

MOST_ROWS = 256
"""To plan on, and to calibrate the scaled tensors again. Both take from the search's time."""


@dataclass(frozen=True)
class Equalized:
    model: onnx.ModelProto
    statistics: Statistics
    scalings: list[Scaling]


@dataclass
class Equalizer:
    """Levels are spelled as in a manifest."""

    model: onnx.ModelProto
    statistics: Statistics
    task: Task
    samples: SampleFile
    save: Callable[[onnx.ModelProto], Path]
    """Writes a form of `model` as a file that `task` can feed."""

    def adds_something(self, level: str) -> bool:
        """To the level below it."""
        return any(bool(scaling.group.gates) == (level == "Full") for scaling in self._plan)

    def at(self, level: str) -> Equalized:
        planned = [] if level == "None" else self._plan
        scalings = [scaling for scaling in planned if level == "Full" or not scaling.group.gates]
        if not scalings:
            return Equalized(self.model, self.statistics, [])
        model = copy.deepcopy(self.model)
        equalize(model.graph, scalings)
        samples = islice(self.samples, MOST_ROWS)
        changed = collect(self.save(model), self.task, samples, changed_tensors(scalings))
        limits = limits_of(model.graph)
        for scaling in scalings:
            limits |= scaling.limits
        return Equalized(model, Statistics({**self.statistics.tensors, **changed.tensors}, limits), scalings)

    @cached_property
    def _plan(self) -> list[Scaling]:
        samples = islice(self.samples, MOST_ROWS)
        return plan(self.model, (self.task.encode(sample.inputs).tensors for sample in samples))
