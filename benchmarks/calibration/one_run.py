"""One calibrator in a process of its own, so that its time and peak memory are its alone."""

import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

from onnxruntime.quantization import CalibrationMethod, create_calibrator

from benchmarks.quantization.by_hand import Reader
from quantfleet_runtime.calibration import collect
from quantfleet_runtime.core.artifact import MODEL, TASK_FOLDER
from quantfleet_runtime.core.samples import Sample, SampleFile
from quantfleet_runtime.tasks import load_task
from quantfleet_runtime.tasks.base import Task

_STRIDE = 4


def _ours(model: Path, task: Task, samples: list[Sample]) -> int:
    statistics = collect(model, task, samples)
    for method in ("MinMax", "Entropy", "Percentile", "MSE", "SQNR"):
        for symmetric in (True, False):
            statistics.ranges(method, symmetric)
    return len(statistics.tensors)


def _onnx_runtimes(model: Path, task: Task, samples: list[Sample]) -> int:
    """What `quantize_static` does with `CalibStridedMinMax`."""
    with tempfile.TemporaryDirectory() as folder:
        calibrator = create_calibrator(
            model, None, f"{folder}/augmented.onnx", calibrate_method=CalibrationMethod.Percentile
        )
        for start in range(0, len(samples), _STRIDE):
            calibrator.collect_data(
                Reader([task.encode(s.inputs).tensors for s in samples[start:][:_STRIDE]])
            )
        return len(calibrator.compute_data().data)


CALIBRATORS: dict[str, Callable[[Path, Task, list[Sample]], int]] = {
    "QuantFleet, all ten methods": _ours,
    "ONNX Runtime, strided percentile": _onnx_runtimes,
}


def _peak_megabytes() -> float:
    """`ru_maxrss` would start from the parent's peak on Linux."""
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main(calibrator: str, artifact: str, rows: str, count: str) -> None:
    samples = list(islice(cycle(SampleFile(Path(rows))), int(count)))
    task = load_task(Path(artifact, TASK_FOLDER))
    began, cpu = time.monotonic(), time.process_time()
    tensors = CALIBRATORS[calibrator](Path(artifact, MODEL), task, samples)
    print(json.dumps([tensors, time.monotonic() - began, time.process_time() - cpu, _peak_megabytes()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
