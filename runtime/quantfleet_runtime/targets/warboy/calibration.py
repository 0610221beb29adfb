"""Warboy's calibrate stage, and the folder that it leaves for the quantize stage."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import onnx

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.calibration import collect
from quantfleet_runtime.core.prepared import Prepared
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.quantization.dataflow import Dataflow
from quantfleet_runtime.targets.warboy import sdk
from quantfleet_runtime.targets.warboy.config import Range
from quantfleet_runtime.targets.warboy.cut import host_nodes
from quantfleet_runtime.targets.warboy.graph import activations, pure_inputs
from quantfleet_runtime.targets.warboy.halves import joined, split
from quantfleet_runtime.targets.warboy.pixels import emit_pixels, take_pixels
from quantfleet_runtime.targets.warboy.ranges import validated
from quantfleet_runtime.tasks import load_task
from quantfleet_runtime.tasks.base import Task
from quantfleet_runtime.tasks.settings import TaskSettings

log = logging.getLogger(__name__)

_SLOW_METHODS = ("Entropy", "MSE", "SQNR")
_SLOW_SECONDS_PER_TENSOR = 20


@dataclass(frozen=True)
class Calibrated:
    folder: Path

    @property
    def model(self) -> Path:
        """What furiosa-optimizer made of the float graph's head, at batch size 1. Ranges name its tensors."""
        return self.folder / "optimized.onnx"

    @property
    def tail(self) -> Path:
        """The rest of the graph, for the host. Missing where the head is all of it."""
        return self.folder / "tail.onnx"

    def read_tail(self) -> onnx.ModelProto | None:
        return onnx.load(str(self.tail)) if self.tail.exists() else None

    def write_whole(self, head: onnx.ModelProto, file: Path) -> Path:
        """A float or simulated head with the tail after it: the graph that a task can feed and read."""
        file.write_bytes(joined(head, self.read_tail()).SerializeToString())
        return file

    @property
    def statistics(self) -> Path:
        """From our calibrator."""
        return self.folder / "statistics.npz"

    @property
    def ranges(self) -> Path:
        """From Furiosa's calibrator."""
        return self.folder / "ranges.json"

    @property
    def input_extremes(self) -> Path:
        return self.folder / "inputs.json"


def read_ranges(path: Path) -> dict[str, Range]:
    return {name: (low, high) for name, (low, high) in json.loads(path.read_text()).items()}


def calibrator_of(spec: BuildSpec) -> Literal["Furiosa", "QuantFleet"]:
    only_ours = spec.calibration.method in ("Auto", "MovingAverage")
    return spec.warboy.calibrator or ("QuantFleet" if only_ours else "Furiosa")


def optimized_model(
    spec: BuildSpec, prepared: Prepared, batch_size: int
) -> tuple[onnx.ModelProto, onnx.ModelProto | None]:
    """The head, which alone goes to Furiosa's tools, and the tail if there is one."""
    model = onnx.load(str(prepared.model))
    image = TaskSettings.load(prepared.task_folder).image
    host, tail = host_nodes(spec.warboy, Dataflow(model.graph)), None
    if spec.warboy.uint8_input and image:
        added = take_pixels(model, image)
        host = {place + added for place in host}
    if host:
        model, tail = split(model, host, batch_size)
    return sdk.optimize(model, batch_size), tail


def optimized_task(spec: BuildSpec, prepared: Prepared, scratch: Path) -> Task:
    """The task that feeds `optimized_model`."""
    settings = TaskSettings.load(prepared.task_folder)
    if not (spec.warboy.uint8_input and settings.image):
        return load_task(prepared.task_folder)
    emit_pixels(settings, scratch / "pixel-task", "float32")
    return load_task(scratch / "pixel-task")


def calibrate(spec: BuildSpec, prepared: Prepared, scratch: Path, output: Calibrated) -> None:
    log.info("Optimizing the graph with furiosa-optimizer")
    (model, tail), task = optimized_model(spec, prepared, 1), optimized_task(spec, prepared, scratch)
    output.folder.mkdir(parents=True, exist_ok=True)
    output.model.write_bytes(model.SerializeToString())
    if tail:
        log.info("The graph leaves the NPU at %s", ", ".join(value.name for value in model.graph.output))
        output.tail.write_bytes(tail.SerializeToString())
    tensors, inputs = activations(model.graph), [value.name for value in pure_inputs(model.graph)]

    # Furiosa's calibrator gives no extremes but with MinMax, and dies on inputs that are all zero.
    extremes = dict.fromkeys(inputs, (0.0, 0.0))
    for row in calibration_rows(task, prepared):
        for name, (low, high) in extremes.items():
            extremes[name] = (min(low, float(row[name].min())), max(high, float(row[name].max())))
    for name, bounds in extremes.items():
        if bounds == (0, 0):
            raise Failure(
                Cause.CALIBRATION_FAILED,
                f'calibration.data: the input "{name}" is zero in every row; calibrate on real inputs',
            )
    output.input_extremes.write_text(json.dumps(extremes))

    if calibrator_of(spec) == "QuantFleet":
        whole = output.write_whole(model, scratch / "whole.onnx")
        collect(whole, task, prepared.calibration(), set(tensors)).save(output.statistics)
        return
    options = spec.calibration
    if options.method in _SLOW_METHODS and not options.symmetric:
        log.warning(
            "Furiosa's asymmetric %s can take %d CPU-minutes for these %d tensors, and shows no progress; "
            "warboy.calibrator: QuantFleet takes seconds",
            options.method,
            max(1, len(tensors) * _SLOW_SECONDS_PER_TENSOR // 60),
            len(tensors),
        )
    rows = calibration_rows(task, prepared)
    ranges = sdk.calibrate(model, rows, options.method, bool(options.symmetric), options.percentile)
    output.ranges.write_text(json.dumps(validated(ranges, tensors)))


def calibration_rows(task: Task, prepared: Prepared) -> Iterator[Tensors]:
    for sample in prepared.calibration():
        try:
            yield task.encode(sample.inputs).tensors
        except Failure as failure:
            raise Failure(failure.cause, f"calibration.data: {sample.origin}: {failure}") from failure
