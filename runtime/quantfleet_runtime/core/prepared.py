"""The folder that the prepare stage writes and the later stages read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from quantfleet_api.schema import Record
from quantfleet_runtime.core.artifact import MODEL, TASK_FOLDER
from quantfleet_runtime.core.samples import SampleFile


class SourcePin(Record):
    """A source, tied to the content that was read."""

    uri: str
    """Without credentials or a query."""
    content: str
    """A commit or a sha256 digest."""
    rows: int | None = None
    unreadable_rows: int | None = None


class Provenance(Record):
    sources: dict[str, SourcePin]
    """By field: model, calibration.data, gate.data."""
    export: dict[str, Any] = Field(default_factory=dict)
    """For the report: the opset, parity with the original, tool versions, the original's latency."""
    warnings: list[str] = Field(default_factory=list)


@dataclass(frozen=True)
class Prepared:
    folder: Path

    @property
    def model_folder(self) -> Path:
        """The float graph, its external weights and its task: all that depends on the model alone."""
        return self.folder / "model"

    @property
    def model(self) -> Path:
        return self.model_folder / MODEL

    @property
    def task_folder(self) -> Path:
        return self.model_folder / TASK_FOLDER

    @property
    def provenance_file(self) -> Path:
        return self.folder / "provenance.json"

    def provenance(self) -> Provenance:
        return Provenance.model_validate_json(self.provenance_file.read_text())

    def samples_file(self, purpose: str) -> Path:
        return self.folder / f"{purpose}.samples"

    def calibration(self) -> SampleFile:
        return SampleFile(self.samples_file("calibration"))

    def tuning(self) -> SampleFile:
        """For choosing a recipe: never the gate's rows, but calibration's if the source has no others."""
        return SampleFile(self.samples_file("tuning"))

    def gate(self) -> SampleFile:
        """Either every row has a label, or none has."""
        return SampleFile(self.samples_file("gate"))
