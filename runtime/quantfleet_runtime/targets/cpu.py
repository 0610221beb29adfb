"""The CPU target: the gate scores the very file that is served, on the engine that serves it."""

import logging
import shutil
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.calibration import Statistics, collect
from quantfleet_runtime.core import openvino_engine
from quantfleet_runtime.core.artifact import MODEL, Execution
from quantfleet_runtime.core.prepared import Prepared
from quantfleet_runtime.gate.criterion import check_gate
from quantfleet_runtime.quantization import for_openvino, space
from quantfleet_runtime.quantization.graph import FloatGraph, is_layer, is_table
from quantfleet_runtime.quantization.learned_weights import require_learnable
from quantfleet_runtime.quantization.options import approaches, asks_for_quantization
from quantfleet_runtime.quantization.outcome import Candidate, LayerSensitivity, Quantized, Search
from quantfleet_runtime.quantization.outlook import Outlook
from quantfleet_runtime.quantization.search import search
from quantfleet_runtime.quantization.selection import check_names
from quantfleet_runtime.quantization.subjects import Subjects
from quantfleet_runtime.quantization.trials import ABOUT_EQUAL, Trial, Trials
from quantfleet_runtime.quantization.tuning import Tuning
from quantfleet_runtime.targets.base import GraphTarget
from quantfleet_runtime.targets.context import Context
from quantfleet_runtime.tasks import load_task, with_exact_pixels

log = logging.getLogger(__name__)

_STATISTICS = "statistics.npz"
_REFERENCE_SHARE = 0.1
"""Of the search's time, for the float model's answers. It bounds the tuning rows of a slow model."""


class Cpu(GraphTarget):
    scored_on = "Artifact"

    def check_build(self, context: Context, task: str) -> None:
        approaches(context.spec)
        if context.spec.quantization.engine == "OpenVINO":
            openvino_engine.require_installed()

    def check_model(self, context: Context, model: Path) -> None:
        spec = context.spec
        if spec.quantization.engine == "OpenVINO":
            for_openvino.check_graph(FloatGraph(model))
        if not approaches(spec):
            return
        graph = FloatGraph(model)
        graph.require_float()
        check_names(graph, spec.quantization)
        if spec.quantization.learned_rounding:
            require_learnable(graph)
        if asks_for_quantization(spec) and not space.starts(spec, graph):
            raise _nothing_to_quantize(graph)

    def calibration_inputs(self, context: Context) -> dict[str, Any]:
        return space.calibration_key(context.spec)

    def calibrate(self, context: Context, prepared: Prepared, output: Path) -> None:
        statistics = Statistics({})
        if tensors := space.calibrated_tensors(context.spec, FloatGraph(prepared.model)):
            task = load_task(prepared.task_folder)
            statistics = collect(
                prepared.model, task, prepared.calibration(), tensors, takes_missing=task.needs.takes_missing
            )
        output.mkdir(parents=True, exist_ok=True)
        statistics.save(output / _STATISTICS)

    def quantize(self, context: Context, prepared: Prepared, calibrated: Path, output: Path) -> Quantized:
        spec = context.spec
        began, cpu_began = time.monotonic(), time.process_time()
        deadline = began + spec.quantization.search_seconds
        output.mkdir(parents=True, exist_ok=True)
        if not approaches(spec):
            return _float(spec, prepared, output, Search())
        float_allowed = not asks_for_quantization(spec)
        graph = FloatGraph(prepared.model)
        starts = space.starts(spec, graph)
        if not starts and float_allowed:
            return _float(spec, prepared, output, Search(), "it has no layer that can be quantized")
        if not starts:
            raise _nothing_to_quantize(graph)
        trials = _trials(context, prepared, graph, Statistics.load(calibrated / _STATISTICS), deadline)
        starts += space.on_other_engine(spec, graph, starts, trials.tuning.float_seconds)
        sensitivity = search(spec, trials, starts, float_allowed=float_allowed)
        spent = time.process_time() - cpu_began, time.monotonic() - began
        log.info("The search took %.0f CPU-seconds in %.0f seconds", *spent)
        best = trials.best
        if float_allowed and (best is None or best.merit < ABOUT_EQUAL or best.chance < 0.5):
            return _float(spec, prepared, output, _record(trials, None, sensitivity), _why_float(trials))
        if best is None:
            raise trials.failures[0]
        for path in best.folder.iterdir():
            shutil.move(path, output / path.name)
        recipe, record = best.recipe, _record(trials, best, sensitivity)
        return Quantized(
            name=recipe.name,
            recipe=recipe.as_written(),
            execution=recipe.execution(),
            search=record,
            warnings=tuple(best.warnings),
        )


def _trials(
    context: Context, prepared: Prepared, graph: FloatGraph, statistics: Statistics, deadline: float
) -> Trials:
    spec, task = context.spec, load_task(prepared.task_folder)
    # Of the gate's rows, only their number and whether they have labels: that decides what it will demand.
    labels = prepared.gate().labels
    criterion = check_gate(spec.gate, task, labelled=None not in labels, example=labels[0])
    seconds = spec.quantization.search_seconds * _REFERENCE_SHARE
    # Unless the fast pixels are pinned, a build fails only if it fails on the exact ones.
    judged = task if spec.model.image_preprocessing else with_exact_pixels(task)
    tuning = Tuning(prepared.model, judged, prepared.tuning(), criterion.metric, seconds)
    graph.infer_types()
    outlook = Outlook(spec.gate, criterion.within(context.headroom), len(labels))
    subjects = Subjects(graph, statistics, task, prepared.calibration(), context.scratch / "equalized")
    return Trials(graph, subjects, tuning, outlook, context.scratch / "search", deadline)


def _float(
    spec: BuildSpec, prepared: Prepared, output: Path, record: Search, reason: str | None = None
) -> Quantized:
    for path in prepared.model_folder.iterdir():
        if path.is_file() and (path.name.startswith(MODEL) or path.suffix == ".data"):
            shutil.copyfile(path, output / path.name)
    engine = spec.quantization.engine
    return Quantized(
        name="Float, not quantized",
        recipe={"quantization": {"approach": "None", **({"engine": engine} if engine else {})}},
        execution=Execution(engine=engine) if engine else Execution(),
        search=record,
        warnings=(f"the model is served in float, because {reason}",) if reason else (),
    )


def _why_float(trials: Trials) -> str:
    if not trials.done:
        return f"no recipe could be applied: {trials.failures[0].message}"
    if all(trial.latency * ABOUT_EQUAL > 1 for trial in trials.done):
        return "no quantized recipe was faster; set quantization.approach to quantize it anyway"
    harm = trials.best and trials.best.harm
    lack = f"spared {harm}" if harm else "was likely enough to pass the gate"
    advice = (
        "loosen the gate or give it more rows" if trials.has_time() else "raise quantization.searchSeconds"
    )
    return f"no faster recipe {lack}; {advice}, or set quantization.approach"


def _record(trials: Trials, chosen: Trial | None, sensitivity: dict[str, float]) -> Search:
    kept = (chosen.recipe.options.exclude_nodes or ()) if chosen else sensitivity
    return Search(
        candidates=[
            Candidate(
                name=trial.recipe.name,
                agreement=trial.agreement,
                score=trial.score,
                distance=fmean(trial.distances),
                relative_latency=trial.latency,
                samples=len(trial.distances),
                harms=trial.harm,
                chosen=trial is chosen,
            )
            for trial in trials.done
        ],
        sensitivity=[
            LayerSensitivity(name=name, distance=distance, kept_in_float=name in kept)
            for name, distance in sensitivity.items()
        ],
    )


def _nothing_to_quantize(graph: FloatGraph) -> Failure:
    layers = sorted({node.op_type for node in graph.all_nodes if is_layer(node) or is_table(node)})
    return Failure(
        Cause.UNSUPPORTED_OPTIONS,
        "quantization: the options leave no node to quantize (the model's layers with integer kernels: "
        f"{', '.join(layers) or 'none'}); change the approach, operatorTypes or the nodes named",
    )


TARGET = Cpu()
