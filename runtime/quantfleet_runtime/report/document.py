"""The contents of report.json. Names here are API: add, but never rename."""

import json
import platform
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from quantfleet_api.schema import Record
from quantfleet_runtime.core.artifact import FORMAT_VERSION, REPORT, Execution
from quantfleet_runtime.core.prepared import SourcePin
from quantfleet_runtime.gate.verdict import Verdict
from quantfleet_runtime.quantization.outcome import OperatorUse, Search
from quantfleet_runtime.report.advice import Advice
from quantfleet_runtime.report.changed_rows import ChangedRow
from quantfleet_runtime.report.latency import Timing
from quantfleet_runtime.store.cache import tool_versions


class GateReport(Verdict):
    scored_on: Literal["Artifact", "Simulation"]
    overlapping_samples: int
    """How many of the scored rows also served to calibrate or to choose the recipe."""


class Size(Record):
    float_bytes: int
    quantized_bytes: int


class BuildReport(Record):
    format_version: int = FORMAT_VERSION
    target: str
    task: str
    recipe: dict[str, Any]
    speedup: float | None
    speedup_note: str
    """How the speedup was measured, or why there is none."""
    gate: GateReport
    advice: list[Advice] = Field(default_factory=list)
    """After a failed gate: what to try, the most promising first."""
    changed_rows: list[ChangedRow] = Field(default_factory=list)
    """After a failed gate, unless `report.showRows` is false."""
    size: Size
    execution: Execution
    search: Search
    operators: list[OperatorUse]
    latency: list[Timing]
    warnings: list[str]
    sources: dict[str, SourcePin]
    samples: dict[str, int]
    """By purpose: calibration, tuning, gate."""
    export: dict[str, Any] = Field(default_factory=dict)
    versions: dict[str, str]
    machine: str

    def write(self, folder: Path) -> None:
        # Readers rely on `speedup` being present, if only as null. `as_json` turns NaN into null, too.
        document = {**json.loads(self.as_json()), "speedup": self.speedup}
        (folder / REPORT).write_text(json.dumps(document, indent=2) + "\n")


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), **tool_versions("quantfleet")}


def describe_machine() -> str:
    """The CPU, with the instruction sets that decide how fast integer kernels are."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = (fields.get("flags") or fields.get("Features", "")).split()
    notable = [f for f in ("avx2", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm") if f in flags]
    return ", ".join([fields.get("model name") or platform.machine(), *notable])
