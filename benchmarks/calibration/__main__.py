"""python -m benchmarks.calibration [--quick] [speed] [memory] [furiosa]. All on ResNet-50."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.calibration.one_run import CALIBRATORS
from benchmarks.quantization.builds import CASES, float_artifact, read_rows, table
from quantfleet_runtime.core.artifact import MODEL, TASK_FOLDER
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.core.samples import SampleFile, write_samples
from quantfleet_runtime.tasks import load_task

_OURS = next(iter(CALIBRATORS))


def _run(python: str, module: str, *arguments: object) -> Any:
    command = [python, "-m", f"benchmarks.calibration.{module}", *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def _runs(artifact: Path, photos: Path, runs: Sequence[tuple[str, int]]) -> str:
    rows = []
    for calibrator, count in runs:
        tensors, *figures = _run(sys.executable, "one_run", calibrator, artifact, photos, count)
        rows.append([calibrator, count, tensors, *(f"{figure:.1f}" for figure in figures)])
    return table(("Calibrator", "Photos", "Tensors", "Seconds", "CPU-seconds", "Peak MB"), rows)


def _speed(artifact: Path, photos: Path, quick: bool) -> str:
    return _runs(artifact, photos, [(calibrator, 8 if quick else 48) for calibrator in CALIBRATORS])


def _memory(artifact: Path, photos: Path, quick: bool) -> str:
    return _runs(artifact, photos, [(_OURS, count) for count in ((2, 20) if quick else (10, 100))])


def _furiosa(artifact: Path, photos: Path, quick: bool) -> str:
    """Furiosa's takes hours for all tensors, so this takes the inputs and outputs of a few Relus."""
    python = os.environ.get("QUANTFLEET_WARBOY_PYTHON")
    if not python:
        raise SystemExit(
            "set QUANTFLEET_WARBOY_PYTHON to a Python with furiosa-quantizer (make install-warboy)"
        )
    model, task = onnx.load(artifact / MODEL), load_task(artifact / TASK_FOLDER)
    inputs = [node.input[0] for node in model.graph.node if node.op_type == "Relu"]
    chosen = [len(inputs) // 2] if quick else [0, len(inputs) // 2, len(inputs) - 1]
    model.graph.output.extend(onnx.ValueInfoProto(name=inputs[index]) for index in chosen)
    onnx.save(model, photos.with_name("exposed.onnx"))
    engine = OnnxEngine(photos.with_name("exposed.onnx"))
    samples = list(SampleFile(photos))[: 8 if quick else 48]
    outputs = [engine.run(task.encode(sample.inputs).tensors) for sample in samples]
    rows, activation = [], photos.with_name("activation.npy")
    for index in chosen:
        np.save(activation, np.stack([output[inputs[index]] for output in outputs]))
        for method in ("MSE", "SQNR", "Entropy"):
            theirs, ours, *ratios = _run(python, "furiosa_run", activation, method)
            errors = ", ".join(f"{ratio:.3f}" for ratio in ratios)
            rows.append([index + 1, method, f"{theirs:.1f}", f"{ours:.3f}", f"{theirs / ours:.0f}", errors])
    header = ("Relu", "Asymmetric method", "Furiosa, CPU-seconds a tensor", "QuantFleet", "Times as fast")
    return table((*header, "Our error over Furiosa's: input, output"), rows)


_PARTS = {"speed": _speed, "memory": _memory, "furiosa": _furiosa}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(_PARTS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="fewer photos and tensors")
    parser.add_argument(
        "--artifact", type=Path, help="a float artifact of an image model, in place of ResNet-50"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(_PARTS):
        parser.error(f"there is no {', '.join(unknown)}; choose from {', '.join(_PARTS)}")
    with tempfile.TemporaryDirectory() as folder:
        case, scratch = CASES["resnet"], Path(folder)
        artifact, photos = arguments.artifact or float_artifact(case, scratch), scratch / "photos"
        write_samples(photos, read_rows(case.calibration, load_task(artifact / TASK_FOLDER), 100, scratch))
        for part in arguments.parts or _PARTS:
            print(_PARTS[part](artifact, photos, arguments.quick), flush=True)


if __name__ == "__main__":
    main()
