"""What NNCF's defaults give on OpenVINO, timed beside an artifact."""

from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.quantization.builds import Build, Case, float_artifact, read_rows, table
from benchmarks.quantization.timing import cpu_seconds
from benchmarks.server.environments import python_of
from hack.host import run
from quantfleet_runtime.core.artifact import MODEL, TASK_FOLDER, read_info
from quantfleet_runtime.core.engine import OnnxEngine, open_engine
from quantfleet_runtime.core.openvino_engine import OpenVinoEngine
from quantfleet_runtime.tasks import load_task

_ROUNDS = 10


@dataclass(frozen=True)
class Comparison:
    name: str
    speedup: float
    peer_speedup: float
    peer_seconds: float
    """NNCF's CPU time to quantize."""


def compare(name: str, case: Case, auto: Build, scratch: Path) -> Comparison:
    original, folder, result = float_artifact(case, scratch), scratch / "rows", scratch / "nncf.xml"
    task = load_task(original / TASK_FOLDER)
    samples = read_rows(case.calibration, task, auto.report["samples"]["calibration"], scratch)
    rows = [task.encode(sample.inputs).tensors for sample in samples]
    folder.mkdir()
    for number, row in enumerate(rows):
        np.savez(folder / f"{number}.npz", allow_pickle=False, **row)
    printed = run(
        python_of("nncf"), Path(__file__).with_name("nncf_run.py"), original / MODEL, folder, result
    )
    engines = (
        OnnxEngine(original / MODEL, threads=1),
        open_engine(auto.folder / MODEL, read_info(auto.folder).execution, threads=1),
        OpenVinoEngine(result, threads=1),
    )
    # Few lengths, so that OpenVINO keeps the kernels of each.
    plain, ours, theirs = cpu_seconds(engines, rows[: 6 if task.pad_values else 2], _ROUNDS)
    return Comparison(name, plain / ours, plain / theirs, float(printed.split()[-1]))


def summary(found: list[Comparison], machine: str) -> str:
    ratios = [each.speedup / each.peer_speedup for each in found]
    rows = [
        [
            each.name,
            f"{each.speedup:.2f}",
            f"{each.peer_speedup:.2f}",
            f"{ratio:.2f}",
            f"{each.peer_seconds:.0f}",
        ]
        for each, ratio in zip(found, ratios, strict=True)
    ]
    rows.append(["Geometric mean", "", "", f"{geometric_mean(ratios):.2f}", ""])
    header = ("Case", "Speedup: Auto", "NNCF on OpenVINO", "Ratio", "NNCF (CPU-s)")
    return f"{table(header, rows)}\nOn {machine}.\n"
