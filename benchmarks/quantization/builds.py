"""The public models and data, and `quantfleet build` run on them as a user would."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantfleet_api import GROUP, KIND, VERSION
from quantfleet_api.schema import LOCAL
from quantfleet_api.spec.data import DataSource
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.samples import Sample
from quantfleet_runtime.data import read_dataset
from quantfleet_runtime.tasks.base import Task

QUANTFLEET = (sys.executable, "-c", "import sys; from quantfleet_cli.main import main; sys.exit(main())")

Spec = dict[str, Any]


@dataclass(frozen=True)
class Case:
    model: str
    calibration: str
    gate: str | None = None
    """Paths under QUANTFLEET_DATA. Without `gate`, the build holds rows back for it."""
    target: str = "CPU"

    def spec(self) -> Spec:
        return {
            "target": self.target,
            "model": {"uri": f"hf://{self.model}"},
            "calibration": {"data": source(self.calibration)},
            "gate": {"data": source(self.gate)} if self.gate else {},
        }


_PHOTOS = ("imagenet/calibration", "imagenet/evaluation")
CASES = {
    "sst2": Case(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sst2/train.tsv", "sst2/dev.tsv"
    ),
    "resnet": Case("microsoft/resnet-50", *_PHOTOS),
    "ner": Case("dslim/bert-base-NER", "conll2003/valid.txt"),
    "squad": Case("distilbert/distilbert-base-cased-distilled-squad", "squad/xquad.en.json"),
    "embedding": Case("sentence-transformers/all-MiniLM-L6-v2", "stsb/stsb-en-dev.csv"),
    "vit": Case("google/vit-base-patch16-224", *_PHOTOS),
    "warboy": Case("microsoft/resnet-50", *_PHOTOS, target="Warboy"),
}


@dataclass(frozen=True)
class Build:
    folder: Path
    report: dict[str, Any]
    seconds: float
    log: list[str]

    def says(self, text: str) -> bool:
        return any(text in line for line in self.log)

    def search_seconds(self) -> float | None:
        """In CPU time."""
        found = re.search(r"The search took (\d+) CPU-seconds", "\n".join(self.log))
        return float(found[1]) if found else None


def source(path: str) -> Spec:
    if "QUANTFLEET_DATA" not in os.environ:
        raise SystemExit("set QUANTFLEET_DATA to the folder of public data; docs/performance.md describes it")
    return {"uri": str(Path(os.environ["QUANTFLEET_DATA"], path).resolve())}


def build(spec: Spec, scratch: Path) -> Build:
    """A failed gate is a result too."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    manifest = {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "metadata": {"name": "bench"}, "spec": spec}
    (folder / "manifest.yaml").write_text(json.dumps(manifest))
    command = [*QUANTFLEET, "build", str(folder / "manifest.yaml"), "--output", str(folder / "artifact")]
    command += ["--simulate-npus"] if spec["target"] != "CPU" else []
    began, log = time.monotonic(), []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout or ():
            log.append(line.rstrip())
            print(line, end="", file=sys.stderr, flush=True)
    report = folder / "artifact" / "report.json"
    if not report.exists():
        raise RuntimeError(log[-1] if log else f"quantfleet build exited with {process.returncode}")
    return Build(report.parent, json.loads(report.read_text()), time.monotonic() - began, log)


def float_artifact(case: Case, scratch: Path) -> Path:
    """The very graph that `Auto` starts from, with its task."""
    spec: Spec = case.spec() | {"quantization": {"approach": "None"}}
    spec["calibration"]["samples"] = 8
    spec["gate"] = {"metric": "agreement", "minSamples": 1, "maxSamples": 1}
    return build(spec, scratch).folder


def read_rows(path: str, task: Task, count: int, scratch: Path) -> Sequence[Sample]:
    written = DataSource.model_validate(source(path), context=LOCAL)
    access = Access(scratch, Path.cwd())
    return read_dataset(written, path, task.needs, access, count=count, seed=0, distinct=True).samples


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines: list[Sequence[object]] = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n"
