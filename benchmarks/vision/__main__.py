"""python -m benchmarks.vision [--quick] [NAME...]: accuracy in Warboy's simulation, beside two peers."""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.quantization.builds import Build, Spec, build, source, table
from benchmarks.server.environments import python_of
from quantfleet_api.schema import LOCAL
from quantfleet_api.spec.data import DataSource
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.artifact import TASK_FOLDER, Execution
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.core.samples import Sample
from quantfleet_runtime.data import read_dataset
from quantfleet_runtime.tasks import load_task
from quantfleet_runtime.tasks.base import Task
from quantfleet_runtime.tasks.evaluation import answer_all

_HERE = Path(__file__).parent
_ROOT = _HERE.parents[1]
# Furiosa's other three, the asymmetric Entropy, MSE and SQNR, take 20 CPU-seconds for each tensor.
_FURIOSA = ("MinMax", "Percentile", "MinMax-symmetric", "Percentile-symmetric")
_FURIOSA_SEARCHED = ("Entropy-symmetric", "MSE-symmetric", "SQNR-symmetric")
_ANY_LOSS = {"maxDropPoints": 100, "maxClassDropPoints": 100, "minSamples": 1}


@dataclass(frozen=True)
class Case:
    model: str
    calibration: str = "imagenet/calibration"
    gate: str = "imagenet/evaluation"
    splits: tuple[str, str] | None = None
    image: Spec = field(default_factory=dict)

    def spec(self, quick: bool) -> Spec:
        model = {"uri": self.model} if "://" in self.model else source(self.model)
        data = [source(self.calibration), source(self.gate)]
        for each, split in zip(data, self.splits or (), strict=False):
            each["split"] = split
        return {
            "target": "Warboy",
            "model": model | ({"image": self.image} if self.image else {}),
            "calibration": {"data": data[0], "samples": 16 if quick else 128},
            "gate": {"data": data[1], "maxSamples": 64 if quick else 1000, **_ANY_LOSS},
        }


_CASES = {
    "efficientnet": Case("hf://timm/efficientnet_b0.ra_in1k"),
    "mobilenet": Case("hf://timm/mobilenetv2_100.ra_in1k"),
    "detector": Case(
        "coco/detector.onnx", "coco", "coco", ("train", "val"), {"fit": "Stretch", "colors": "BGR"}
    ),
}


def _rows(data: Spec, task: Task, count: int, scratch: Path, *, labelled: bool) -> list[Sample]:
    written, access = DataSource.model_validate(data, context=LOCAL), Access(scratch, Path.cwd())
    options: Spec = {"count": count, "seed": 0, "distinct": True, "labelled_from": 0 if labelled else None}
    return list(read_dataset(written, "data", task.needs, access, **options).samples)


def _peers(spec: Spec, scratch: Path, quick: bool) -> dict[str, float]:
    """Each gets the same float graph, cut at the same place, and the same rows to calibrate on."""
    calibration = spec["calibration"]
    plain = build(spec | {"calibration": calibration | {"method": "MinMax"}}, scratch)
    task, folder = load_task(plain.folder / TASK_FOLDER), Path(tempfile.mkdtemp(dir=scratch))
    samples = _rows(calibration["data"], task, calibration["samples"], scratch, labelled=False)
    rows = [task.encode(sample.inputs).tensors for sample in samples]
    columns: Spec = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
    np.savez(folder / "rows.npz", **columns)

    environment = os.environ | {"PYTHONPATH": f"{_ROOT / 'api'}{os.pathsep}{_ROOT / 'runtime'}"}
    warboy, methods = os.environ["QUANTFLEET_WARBOY_PYTHON"], _FURIOSA + (() if quick else _FURIOSA_SEARCHED)
    for command in (
        [python_of("nncf"), _HERE / "nncf_run.py", plain.folder, folder],
        [warboy, _HERE / "furiosa_run.py", plain.folder, folder, *methods],
    ):
        subprocess.run(list(map(str, command)), check=True, env=environment, stdout=sys.stderr)

    samples = _rows(spec["gate"]["data"], task, spec["gate"]["maxSamples"], scratch, labelled=True)
    encoded, labels = (
        [task.encode(s.inputs) for s in samples],
        [s.label for s in samples if s.label is not None],
    )
    metric, scores = task.metrics[plain.report["gate"]["metric"]], {}
    for file in sorted((folder / "whole").iterdir()):
        # NNCF's signed weights would saturate in the integer kernels of a CPU without VNNI.
        engine = OnnxEngine(file, {"session.disable_quant_qdq": "1"} if "NNCF" in file.name else {})
        answers = answer_all(engine, task, encoded, Execution(independent_rows=False))
        scores[file.stem] = metric.score(metric.rows(answers, labels))
    return scores


def _steps(name: str, auto: Build) -> list[list[object]]:
    return [
        [name, each["name"], f"{each['distance']:.4f}", "chosen" if each["chosen"] else ""]
        for each in auto.report["search"]["candidates"]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(_CASES))
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(_CASES):
        parser.error(f"no case is called {min(unknown)}; choose from {', '.join(_CASES)}")
    if "QUANTFLEET_WARBOY_PYTHON" not in os.environ:
        parser.error("set QUANTFLEET_WARBOY_PYTHON to an interpreter with Furiosa's SDK, or use make bench")
    results: list[list[object]] = []
    steps = []
    for name in arguments.names or (["mobilenet"] if arguments.quick else _CASES):
        with tempfile.TemporaryDirectory() as scratch:
            spec = _CASES[name].spec(arguments.quick)
            auto = build(spec, Path(scratch))
            gate = auto.report["gate"]
            scores = {"Float": gate["float"], f"Auto: {auto.report['recipe']['name']}": gate["quantized"]}
            scores |= _peers(spec, Path(scratch), arguments.quick)
        results += [
            [name, gate["metric"], gate["samples"], by, f"{score:.2f}"] for by, score in scores.items()
        ]
        steps += _steps(name, auto)
    print(table(("Case", "Metric", "Rows", "Model", "Score"), results))
    print(table(("Case", "Recipe that Auto tried", "Distance on the tuning rows", ""), steps))


if __name__ == "__main__":
    main()
