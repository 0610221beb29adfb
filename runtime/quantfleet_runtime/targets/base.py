"""What a target provides to the stages. Importing one must not import its vendor's SDK."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from quantfleet_runtime.core.artifact import ArtifactInfo
from quantfleet_runtime.core.prepared import Prepared
from quantfleet_runtime.core.samples import Sample
from quantfleet_runtime.quantization.outcome import LayerSensitivity, Quantized
from quantfleet_runtime.targets.context import Context
from quantfleet_runtime.targets.run import Run


class Stages(ABC):
    """The three stages of a build. A target whose models have no ONNX graph brings its own."""

    @abstractmethod
    def prepare(self, run: Run) -> str:
        """Returns the digest of what it pushed for the later stages."""

    @abstractmethod
    def calibrate(self, run: Run) -> str:
        """Returns the digest of what it pushed for the last stage."""

    @abstractmethod
    def quantize(self, run: Run, output: Path) -> ArtifactInfo:
        """Judges the model, and fills `output` through `publish`. A failed gate returns normally."""


class GraphTarget(ABC):
    """A target for ONNX graphs. These share their stages, and differ only in the steps below."""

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
