"""What a target provides to the stages. Importing one must not import its vendor's SDK."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from quantfleet_api.schema import Record
from quantfleet_runtime.core.artifact import Execution
from quantfleet_runtime.core.prepared import Prepared
from quantfleet_runtime.core.samples import Sample
from quantfleet_runtime.targets.context import Context


class Candidate(Record):
    """A recipe that was tried on the tuning rows."""

    name: str
    agreement: float
    """With the float model, in percent."""
    score: float | None = None
    """The gate's metric, where the tuning rows have labels."""
    distance: float | None = None
    """How far it moves the answers: the mean of `Task.distance`."""
    relative_latency: float | None = None
    """1 is the float model's."""
    samples: int | None = None
    """How many rows its figures come from. A losing recipe is dropped early."""
    harms: str | None = None
    """The class, slice or output that it ruined there."""
    chosen: bool = False


class LayerSensitivity(Record):
    name: str
    distance: float
    """How far quantizing it moves the answers: the mean of `Task.distance`."""
    kept_in_float: bool = False


class Search(Record):
    candidates: list[Candidate] = Field(default_factory=list)
    sensitivity: list[LayerSensitivity] = Field(default_factory=list)

    def chose_a_recipe(self) -> bool:
        return any(candidate.chosen for candidate in self.candidates)


class OperatorUse(Record):
    """The nodes of one operator type that compute in the same way."""

    op_type: str
    count: int
    arithmetic: Literal["integer", "weights only", "float", "conversion", "indices", "not accelerated"]
    time_percent: float | None = None


@dataclass(frozen=True)
class Quantized:
    name: str
    """The recipe in a few words."""
    recipe: dict[str, Any]
    """Every choice, in the manifest's spelling."""
    execution: Execution = field(default_factory=Execution)
    search: Search = field(default_factory=Search)
    warnings: tuple[str, ...] = ()
    operators: tuple[OperatorUse, ...] = ()
    """From a simulated target, whose kernels cannot be profiled."""
    processing_elements: int | None = None


class Target(ABC):
    scored_on: Literal["Artifact", "Simulation"]
    max_opset: int | None = None
    fixed_shapes: bool = False
    """Whether every axis but the batch must have a fixed size."""

    @abstractmethod
    def check_build(self, context: Context, task: str) -> None:
        """Refuses, before the slow export, a task or options that the target cannot take."""

    @abstractmethod
    def check_model(self, context: Context, model: Path) -> None:
        """Refuses a float graph that the target cannot take. Runs without the vendor's SDK."""

    @abstractmethod
    def calibration_inputs(self, context: Context) -> dict[str, Any]:
        """The options that `calibrate` depends on, for its cache key."""

    @abstractmethod
    def calibrate(self, context: Context, prepared: Prepared, output: Path) -> None:
        """Reads only the float model, its task and the calibration rows."""

    @abstractmethod
    def quantize(self, context: Context, prepared: Prepared, calibrated: Path, output: Path) -> Quantized:
        """Writes `MODEL`, the graph for the gate to score, into `output`, which already holds a copy of
        the task. Never reads the gate's rows."""

    def blame(
        self, context: Context, prepared: Prepared, calibrated: Path, output: Path, rows: Sequence[Sample]
    ) -> list[LayerSensitivity]:
        """After a failed gate: the layers that moved these rows, unless the search has ranked them."""
        return []

    def compile(self, context: Context, output: Path) -> None:  # noqa: B027
        """Adds what the device runs to `output`, once the gate has passed."""
