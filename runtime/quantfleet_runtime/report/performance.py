"""How fast the quantized model is beside its float original, and why."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from quantfleet_api.spec.report import Report
from quantfleet_runtime.artifact import Execution
from quantfleet_runtime.engine import OnnxEngine
from quantfleet_runtime.evaluation import run_rows
from quantfleet_runtime.report.latency import FLOAT, QUANTIZED, Timing, measure, typical_workload, workloads
from quantfleet_runtime.report.operators import profile_operators
from quantfleet_runtime.stages.prepared import Prepared
from quantfleet_runtime.targets.base import OperatorUse, Quantized
from quantfleet_runtime.tasks.base import Task
from quantfleet_runtime.tensors import Tensors


@dataclass(frozen=True)
class Performance:
    speedup: float | None
    note: str
    latency: list[Timing]
    operators: list[OperatorUse]
    warnings: list[str]


def measure_simulated(options: Report, task: Task, prepared: Prepared, quantized: Quantized) -> Performance:
    loads = workloads(options, task, typical_workload(task, prepared.calibration()))
    original = partial(run_rows, OnnxEngine(prepared.model, threads=1), execution=Execution())
    latency, warnings = measure({FLOAT: original}, loads)
    note = "Not measured: the build has no NPU, and a simulation's speed on a CPU says nothing about one."
    return Performance(None, note, latency, list(quantized.operators), warnings)


def measure_artifact(
    options: Report, task: Task, prepared: Prepared, quantized: Quantized, model: Path, scratch: Path
) -> Performance:
    execution = quantized.execution
    typical = typical_workload(task, prepared.calibration())
    engine = OnnxEngine(model, execution.session_config, threads=1)

    def as_served(tensors: Tensors) -> None:
        if execution.independent_rows:
            run_rows(engine, tensors, execution)
            return
        for row in range(len(next(iter(tensors.values())))):
            run_rows(engine, {name: tensor[row : row + 1] for name, tensor in tensors.items()}, execution)

    original = partial(run_rows, OnnxEngine(prepared.model, threads=1), execution=Execution())
    loads = workloads(options, task, typical)
    if not any((load.batch_size, load.input_length) == (1, typical.input_length) for load in loads):
        loads.insert(0, typical)
    latency, warnings = measure({FLOAT: original, QUANTIZED: as_served}, loads)
    alone = {
        timing.model: timing.milliseconds
        for timing in latency
        if (timing.batch_size, timing.input_length) == (1, typical.input_length)
    }
    rows = max([1, *(spec.shape[0] for spec in engine.inputs if spec.shape)])
    batch = {name: tensor.repeat(rows, axis=0) for name, tensor in typical.row.items()}
    return Performance(
        speedup=round(alone[FLOAT] / alone[QUANTIZED], 2) if alone else None,
        note=f"Against the float ONNX model at {typical}, on one thread of the machine that built it.",
        latency=latency,
        operators=profile_operators(model, execution.session_config, batch, scratch),
        warnings=warnings,
    )
