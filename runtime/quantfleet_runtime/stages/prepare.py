"""The prepare stage: the float graph, its task, and the rows for the later stages.

Everything that can be refused cheaply is refused before the export, and nothing imports torch when
the export is in the cache.
"""

import json
import logging
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.core.prepared import Prepared, Provenance, SourcePin
from quantfleet_runtime.models.adapter import BASE
from quantfleet_runtime.models.files import ModelFiles
from quantfleet_runtime.report import latency
from quantfleet_runtime.stages.intake import check_graph, check_task, exporter_for, take_inputs, take_model
from quantfleet_runtime.stages.pictures import choose_pixels
from quantfleet_runtime.stages.rows import split_rows, write_splits
from quantfleet_runtime.store import manifest
from quantfleet_runtime.targets import load_graph_target
from quantfleet_runtime.targets.context import Context
from quantfleet_runtime.tasks import load_task
from quantfleet_runtime.tasks.base import Task
from quantfleet_runtime.tasks.settings import TaskSettings

if TYPE_CHECKING:
    from quantfleet_runtime.models.export import Exporter

log = logging.getLogger(__name__)

_NOT_EXPORTED = {"uri", "secret_ref", "sha256", "image_preprocessing"}


def prepare(context: Context, output: Path) -> None:
    spec, prepared, target = context.spec, Prepared(output), load_graph_target(context.spec.target)
    given = take_inputs(context, take_model(context))
    files, pin, described, data = given.model.files, given.model.pin, given.model.described, given.data
    split_rows(spec, given.task, data)

    exporter = cache(lambda: exporter_for(context, given.model))
    inputs = {
        "model": _identity(files, pin),
        "fields": spec.model.model_dump(mode="json", exclude=_NOT_EXPORTED),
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
    check_graph(context, prepared, data[0].samples)

    task = load_task(prepared.task_folder)
    check_task(spec, task, data)
    splits = split_rows(spec, task, data)
    write_splits(prepared, splits, data)
    if files.graph is None:
        facts["latency"] = _original_latency(context, prepared, task, inputs, exporter)
    warnings = [*given.warnings(), *splits.warnings, *_unfused(spec, facts), *choose_pixels(spec, prepared)]
    for warning in warnings:
        log.warning("%s", warning)
    sources = {"model": pin} | ({f"model.{BASE}": files.base} if files.base else {})
    sources |= {part.field: part.pin for part in data}
    prepared.provenance_file.write_text(
        Provenance(sources=sources, export=facts, warnings=warnings).as_json(1)
    )


def _identity(files: ModelFiles, pin: SourcePin) -> str:
    """A commit names a whole repository, whose folders may hold different models."""
    is_whole = pin.content.startswith("sha256:") and not files.base
    return pin.content if is_whole else manifest.describe(files.folder).digest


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

    shapes = [(load.batch_size, load.input_length, load.seconds, load.warmup_runs) for load in loads]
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
