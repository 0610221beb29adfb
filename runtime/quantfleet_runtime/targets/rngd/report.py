"""A language model's report.json and report.html. Names here are API: add, but never rename."""

from pathlib import Path
from typing import Any

from quantfleet_api.schema import Record
from quantfleet_runtime.core.artifact import FORMAT_VERSION
from quantfleet_runtime.core.prepared import SourcePin
from quantfleet_runtime.report.advice import Advice
from quantfleet_runtime.report.document import Size, versions
from quantfleet_runtime.report.templates import write_report
from quantfleet_runtime.targets.rngd.fp8 import RECIPES
from quantfleet_runtime.targets.rngd.prepared import Facts
from quantfleet_runtime.targets.rngd.verdict import LanguageModelGate


class Report(Record):
    format_version: int = FORMAT_VERSION
    target: str = "RNGD"
    task: str = "TextGeneration"
    recipe: dict[str, Any]
    compared_with: str
    gate: LanguageModelGate
    size: Size
    warnings: list[str]
    advice: list[Advice]
    sources: dict[str, SourcePin]
    samples: dict[str, int]
    """Sequences by purpose: calibration, gate."""
    versions: dict[str, str]

    def write(self, folder: Path) -> None:
        write_report(folder, "language_model.html", self, gate=self.gate)


def report_of(
    facts: Facts, verdict: LanguageModelGate, advice: list[Advice], size_bytes: int, calibration_rows: int
) -> Report:
    plan = facts.plan
    return Report(
        recipe={
            "name": RECIPES[plan.format],
            **plan.model_dump(by_alias=True, exclude={"config", "warnings"}),
        },
        compared_with=facts.compared_with,
        gate=verdict,
        size=Size(float_bytes=facts.given_bytes, quantized_bytes=size_bytes),
        warnings=[*verdict.doubts(), *facts.warnings],
        advice=advice,
        sources=facts.sources,
        samples={"calibration": calibration_rows, "gate": verdict.samples},
        versions={name: version for name, version in versions().items() if not name.startswith("onnx")},
    )
