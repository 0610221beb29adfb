"""What quantizing a graph came to, on any target: the recipe, and the search that led to it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field

from quantfleet_api.schema import Record
from quantfleet_runtime.core.artifact import Execution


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
