"""What a language model's prepare stage leaves for the later ones. The float weights are no part of it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from quantfleet_api.schema import Record
from quantfleet_runtime.core.artifact import CHECKPOINT_FOLDER
from quantfleet_runtime.core.prepared import SourcePin
from quantfleet_runtime.targets.rngd.preflight import Plan
from quantfleet_runtime.targets.run import Run

FACTS = "prepared.json"
CALIBRATION = "calibration.json"
GATE = "gate.json"
REFERENCE_FOLDER = "reference"


class Facts(Record):
    plan: Plan
    compared_with: Literal["the float model", "gate.original", "its own weights with float activations"]
    given_bytes: int
    sources: dict[str, SourcePin]
    warnings: list[str]


class Prepared:
    """Pulls only the files that a stage turns out to need."""

    def __init__(self, run: Run) -> None:
        self._store, self._digest = run.cache.store, run.request.inputs["prepare"]
        self._files = self._store.manifest(self._digest).files
        self._folder = run.folder / "prepare"
        self.facts = Facts.model_validate_json(self.pull(FACTS).read_bytes())

    def digests(self, *parts: str) -> Mapping[str, str]:
        """Of the files with these names, or in these folders: for a cache key."""
        return {path: blob.digest for path, blob in self._files.items() if path.split("/")[0] in parts}

    def pull(self, part: str) -> Path:
        if not (self._folder / part).exists():
            self._store.pull(self._digest, self._folder, only=self.digests(part).keys())
        return self._folder / part

    def checkpoint(self) -> Path:
        return self.pull(CHECKPOINT_FOLDER)
