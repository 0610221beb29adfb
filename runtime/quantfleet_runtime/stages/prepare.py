"""The prepare stage: the float graph, its task, and the rows for the later stages.

Everything that can be refused cheaply is refused before the export, and nothing imports torch when
the export is in the cache.
"""

import json
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import ModelSource
from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.models.adapter import BASE
from quantfleet_runtime.models.files import ModelFiles, fetch_model
from quantfleet_runtime.models.inspect import TEXT_TASKS, describe
from quantfleet_runtime.models.sentence_modules import unapplied
from quantfleet_runtime.report import latency
from quantfleet_runtime.samples import Sample
from quantfleet_runtime.stages.context import Context
from quantfleet_runtime.stages.prepared import Prepared, Provenance, SourcePin
from quantfleet_runtime.stages.rows import drop_refused, read_data, read_rows, split_rows, write_splits
from quantfleet_runtime.store import manifest
from quantfleet_runtime.targets import load_target
from quantfleet_runtime.targets.base import Target
from quantfleet_runtime.tasks import create_task, load_task
from quantfleet_runtime.tasks.base import Task
from quantfleet_runtime.tasks.settings import TaskSettings

if TYPE_CHECKING:
    from quantfleet_runtime.models.export import Exporter

__all__ = ["prepare", "read_rows"]

log = logging.getLogger(__name__)


def prepare(context: Context, output: Path) -> None:
    spec, prepared, target = context.spec, Prepared(output), load_target(context.spec.target)
    _check_options(spec, target)
    log.info("Fetching the model")
    files, pin = fetch_model(spec.model, context.access)
    described = describe(files, _with_task(spec, files))
    log.info("Its task is %s", described.task)
    target.check_build(context, described.task)

    task = create_task(described, prepared.task_folder)
    with _explaining_layout(files, described):
        data = read_data(context, task)
        if described.tensors:
            described = _with_shapes(described, data[0].samples[0]) if target.fixed_shapes else described
            drop_refused(data, create_task(described, prepared.task_folder))
    split_rows(spec, task, data)

    @cache
    def exporter() -> "Exporter":
        from quantfleet_runtime.models.export import Exporter

        return Exporter(
            files, spec.model, described, spec.optimization, target.max_opset, context.scratch / "work"
        )

    inputs = {
        "model": _identity(files, pin),
        "fields": spec.model.model_dump(mode="json", exclude={"uri", "secret_ref", "sha256"}),
        "graph": files.graph and str(files.graph.relative_to(files.folder)),
        "task": described.as_dict(),
        "optimization": spec.optimization.model_dump(mode="json"),
        "maxOpset": target.max_opset,
    }
    exported = context.scratch / "export"
    facts = _cached(
        context, "export", inputs, exported, lambda: exporter().export(data[0].samples, exported / "model")
    )
    output.mkdir(parents=True, exist_ok=True)
    shutil.move(exported / "model", prepared.model_folder)
    target.check_model(context, prepared.model)

    task = load_task(prepared.task_folder)
    latency.check_report(spec.report, task)
    if described.task in TEXT_TASKS:
        drop_refused(data, task)
    splits = split_rows(spec, task, data)
    write_splits(prepared, splits, data)
    if files.graph is None:
        facts["latency"] = _original_latency(context, prepared, task, inputs, exporter)
    warnings = [
        *files.warnings,
        *(unapplied(files, described.outputs[0]) if described.task == "Embedding" else ()),
        *(warning for part in data for warning in part.warnings),
        *splits.warnings,
        *_unfused(spec, facts),
    ]
    for warning in warnings:
        log.warning("%s", warning)
    sources = {"model": pin} | ({f"model.{BASE}": files.base} if files.base else {})
    sources |= {part.field: part.pin for part in data}
    prepared.provenance_file.write_text(
        Provenance(sources=sources, export=facts, warnings=warnings).as_json(1)
    )


def _check_options(spec: BuildSpec, target: Target) -> None:
    options = spec.optimization
    if target.max_opset and (options.opset or 0) > target.max_opset:
        raise Failure(
            Cause.UNSUPPORTED_OPTIONS,
            f"optimization.opset: {spec.target} reads no opset above {target.max_opset}; remove it",
        )
    if options.fusions and spec.target != "CPU":
        raise Failure(
            Cause.UNSUPPORTED_OPTIONS,
            f"optimization.fusions: only ONNX Runtime has these operators, so {spec.target} cannot run them; "
            "remove it",
        )


def _with_task(spec: BuildSpec, files: ModelFiles) -> ModelSource:
    """Arrays suit no task but Tensors, whatever lies beside the graph."""
    data = spec.calibration.data
    if files.graph and not spec.model.task and (data.format == "NPZ" or data.uri.endswith((".npz", ".npy"))):
        return spec.model.model_copy(update={"task": "Tensors"})
    return spec.model


@contextmanager
def _explaining_layout(files: ModelFiles, described: TaskSettings) -> Iterator[None]:
    axes = files.header.batch_axes if files.header else {}
    try:
        yield
    except Failure as failure:
        moved = [f"{spec.name} as {spec.shape}" for spec in described.tensors if spec.name in axes]
        if failure.cause is not Cause.INVALID_DATA or not moved:
            raise
        hint = (
            f"Data has its rows on the first axis, wherever the model has its batch: save {', '.join(moved)}"
        )
        raise Failure(failure.cause, f"{failure}. {hint}") from failure


def _identity(files: ModelFiles, pin: SourcePin) -> str:
    """A commit names a whole repository, whose folders may hold different models."""
    is_whole = pin.content.startswith("sha256:") and not files.base
    return pin.content if is_whole else manifest.describe(files.folder).digest


def _with_shapes(settings: TaskSettings, sample: Sample) -> TaskSettings:
    """Axes that the model leaves free take the data's sizes."""
    tensors = []
    for spec in settings.tensors:
        sizes = zip(spec.shape[1:], np.shape(sample.inputs[spec.name])[1:], strict=True)
        tensors.append(
            spec.model_copy(update={"shape": [-1, *(own if own > 0 else seen for own, seen in sizes)]})
        )
    return settings.model_copy(update={"tensors": tensors})


def _original_latency(
    context: Context,
    prepared: Prepared,
    task: Task,
    inputs: dict[str, Any],
    exporter: Callable[[], "Exporter"],
) -> Any:
    """Only this stage has PyTorch. Cached apart from the export, which other batch sizes do not repeat."""
    loads = latency.workloads(
        context.spec.report, task, latency.typical_workload(task, prepared.calibration())
    )

    def measure() -> list[dict[str, Any]]:
        original = exporter().original
        if text := TaskSettings.load(prepared.task_folder).text:
            original.pad_with(text.pad_id)
        with original.timed():
            timings, _ = latency.measure({latency.PYTORCH: original.run}, loads)
        return [timing.as_dict() for timing in timings]

    shapes = [(load.batch_size, load.input_length) for load in loads]
    return _cached(context, "latency", inputs | {"shapes": shapes}, context.scratch / "latency", measure)


def _cached(context: Context, step: str, inputs: dict[str, Any], folder: Path, run: Callable[[], Any]) -> Any:
    """What `run` returned, kept as JSON beside whatever it wrote into `folder`."""
    result = folder / "result.json"
    folder.mkdir(parents=True)
    context.cache(step, inputs, folder, lambda: result.write_text(json.dumps(run())))
    return json.loads(result.read_text())


def _unfused(spec: BuildSpec, facts: dict[str, Any]) -> list[str]:
    if not spec.optimization.fusions:
        return []
    from quantfleet_runtime.models.fusions import OPERATORS

    missed = [name for name in spec.optimization.fusions if not set(OPERATORS[name]) & set(facts["fused"])]
    return (
        [f"optimization.fusions: the model has no block that matches {', '.join(missed)}"] if missed else []
    )
