"""How fast the quantized model is beside its float original, and why."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from quantfleet_api.spec.report import Report
from quantfleet_runtime.core.artifact import Execution
from quantfleet_runtime.core.engine import open_engine
from quantfleet_runtime.core.prepared import Prepared
from quantfleet_runtime.core.tensors import Tensors, rows_of
from quantfleet_runtime.quantization.outcome import OperatorUse, Quantized
from quantfleet_runtime.report.latency import FLOAT, QUANTIZED, Timing, measure, typical_workload, workloads
from quantfleet_runtime.report.operators import profile_openvino, profile_operators
from quantfleet_runtime.tasks.base import Task
from quantfleet_runtime.tasks.evaluation import run_rows


@dataclass(frozen=True)
class Performance:
    speedup: float | None
    note: str
    latency: list[Timing]
    operators: list[OperatorUse]
    warnings: list[str]


def measure_simulated(options: Report, task: Task, prepared: Prepared, quantized: Quantized) -> Performance:
    loads = workloads(options, task, typical_workload(task, prepared.calibration()))
    latency, warnings = measure({FLOAT: _as_served(prepared.model, Execution())}, loads)
    note = (
        "There is no speedup to give: the build has no NPU, and a simulation's speed says nothing about one."
    )
    return Performance(None, note, latency, list(quantized.operators), warnings)


def measure_artifact(
    options: Report, task: Task, prepared: Prepared, quantized: Quantized, model: Path, scratch: Path
) -> Performance:
    typical = typical_workload(task, prepared.calibration())
    loads = workloads(options, task, typical)
    if not any((load.batch_size, load.input_length) == (1, typical.input_length) for load in loads):
        loads.insert(0, replace(typical, seconds=options.duration_seconds, warmup_runs=options.warmup_runs))
    execution = quantized.execution
    # Unnamed, so that both sessions are gone before the profiler opens a third.
    latency, warnings = measure(
        {FLOAT: _as_served(prepared.model, Execution()), QUANTIZED: _as_served(model, execution)}, loads
    )
    alone = {
        timing.model: timing.milliseconds
        for timing in latency
        if (timing.batch_size, timing.input_length) == (1, typical.input_length)
    }
    try:
        if execution.engine == "OpenVINO":
            operators = profile_openvino(model, typical.row)
        else:
            operators = profile_operators(model, execution.session_config, typical.row, scratch)
    except Exception as error:  # Such as a node name that breaks the profiler's JSON; not worth the build.
        operators = []
        warnings.append(f"report: the engine could not profile the model: {str(error)[:120]}")
    speedup = round(alone[FLOAT] / alone[QUANTIZED], 2) if alone else None
    # From the figure that the report shows, and not the search's own timing, which may contradict it.
    if speedup and speedup < 1 and quantized.search.chose_a_recipe():
        warnings.append(
            f"the quantized model is slower than the float model (the speedup is {speedup:.2f}); "
            "quantization.approach: None serves the float model"
        )
    return Performance(
        speedup=speedup,
        note=f"The speedup is against the float ONNX model on ONNX Runtime at {typical}, on one thread.",
        latency=latency,
        operators=operators,
        warnings=warnings,
    )


def _as_served(model: Path, execution: Execution) -> Callable[[Tensors], None]:
    engine = open_engine(model, execution, threads=1)

    def run(tensors: Tensors) -> None:
        rows = rows_of(tensors)
        step = rows if execution.independent_rows else 1
        for start in range(0, rows, step):
            run_rows(engine, {name: t[start : start + step] for name, t in tensors.items()}, execution)

    return run
