"""The files of an artifact, and the checks that stand between one and traffic."""

import json
import shutil
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from quantfleet_api import llm_server
from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import ArtifactSummary
from quantfleet_api.schema import Record

FORMAT_VERSION = 1

INFO = "artifact.json"
MODEL = "model.onnx"
"""Always the graph that the gate scored. Weights over 2 GB lie beside it."""
TASK_FOLDER = "task"
"""Preprocessing and labels, for `load_task`."""
CHECKPOINT_FOLDER = llm_server.CHECKPOINT_FOLDER
"""For RNGD, in place of the graph and the task: a Hugging Face folder in FP8."""
KERNELS = llm_server.KERNELS
"""For RNGD, unless it was built for a simulation."""
SELF_CHECK_FOLDER = "self-check"
DISTRIBUTION = "distribution.json"
"""What the gate's answers and calibration's inputs were like. Older artifacts and RNGD's have none."""
REPORT = "report.json"
REPORT_PAGE = "report.html"


class Execution(Record):
    """How the gate ran the model, and so how the server must."""

    engine: Literal["ONNXRuntime", "OpenVINO"] = "ONNXRuntime"
    """On a CPU."""
    session_config: dict[str, str] = Field(default_factory=dict)
    """For ONNX Runtime, which also stands in where there is no OpenVINO to run a baseline."""
    independent_rows: bool = True
    """False where an answer depends on the other rows in the batch, as with dynamic quantization. Each
    sample runs alone then."""
    fixed_batch_size: int | None = None
    """The only batch size that the compiled model takes."""


class ArtifactInfo(Record):
    format_version: int = FORMAT_VERSION
    target: str
    summary: ArtifactSummary
    execution: Execution = Execution()
    verdict: str = ""
    """Why the gate passed or failed, in a sentence."""


def publish(info: ArtifactInfo, staged: Path, output: Path) -> None:
    """The only way from a build into an artifact: everything, or after a failed gate only the report.

    artifact.json comes last, so a stage that dies half way leaves nothing that a server would accept.
    """
    output.mkdir(parents=True, exist_ok=True)
    for path in sorted(staged.iterdir()):
        if info.summary.servable or path.name in (REPORT, REPORT_PAGE):
            shutil.move(path, output / path.name)
    (output / INFO).write_text(info.as_json(indent=2) + "\n")


def read_info(folder: Path) -> ArtifactInfo:
    try:
        document = json.loads((folder / INFO).read_text())
        version = document.get("formatVersion")
        if version != FORMAT_VERSION:
            raise Failure(
                Cause.UNKNOWN_FORMAT,
                f"the artifact has format version {version}, and this release reads {FORMAT_VERSION}; "
                "upgrade QuantFleet",
            )
        return ArtifactInfo.model_validate(document)
    except (OSError, ValueError, AttributeError, ValidationError) as error:
        raise Failure(
            Cause.ARTIFACT_REFUSED, f"this is not a QuantFleet artifact: it has no readable {INFO}"
        ) from error


def require_servable(info: ArtifactInfo, *, simulate: bool) -> None:
    gate = info.summary.gate
    if gate and not gate.passed:
        raise Failure(
            Cause.ARTIFACT_REFUSED,
            f"the model failed its gate ({gate.metric} {gate.float_score:.2f} float, "
            f"{gate.quantized:.2f} quantized) and cannot be served; see its {REPORT}",
        )
    if info.summary.simulation_only and not simulate:
        raise Failure(
            Cause.ARTIFACT_REFUSED,
            f"the artifact was built for a simulated {info.target} and holds no compiled model; build it "
            "with simulation off, or serve it simulated (--simulate-npus, or the chart's simulateNPUs)",
        )
