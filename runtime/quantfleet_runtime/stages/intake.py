"""Taking in a build's model and rows, and refusing those that cannot be built.

The prepare stage and `quantfleet init` both go through here, so that they refuse the same things.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import ModelSource
from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.core.prepared import Prepared, SourcePin
from quantfleet_runtime.core.samples import Sample
from quantfleet_runtime.data.columns import is_image
from quantfleet_runtime.models.files import ModelFiles, fetch_model
from quantfleet_runtime.models.inspect import TEXT_TASKS, describe, task_of
from quantfleet_runtime.models.sentence_modules import unapplied
from quantfleet_runtime.models.tokenizer import require_tokenizer
from quantfleet_runtime.report import latency
from quantfleet_runtime.sources.base import Request
from quantfleet_runtime.sources.fetching import Files, fetching_from
from quantfleet_runtime.stages.rows import Data, drop_refused, read_data
from quantfleet_runtime.targets import load_graph_target
from quantfleet_runtime.targets.base import GraphTarget
from quantfleet_runtime.targets.context import Context
from quantfleet_runtime.tasks import create_task, load_task
from quantfleet_runtime.tasks.base import Task
from quantfleet_runtime.tasks.object_detection import ObjectDetectionTask
from quantfleet_runtime.tasks.settings import TaskSettings

if TYPE_CHECKING:
    from quantfleet_runtime.models.export import Exporter

log = logging.getLogger(__name__)

_ARRAYS = (".npz", ".npy")
_CHECKED_PICTURES = 4


@dataclass(frozen=True)
class Model:
    files: ModelFiles
    pin: SourcePin
    described: TaskSettings


@dataclass(frozen=True)
class Inputs:
    model: Model
    task: Task
    """It has no tokenizer or preprocessing yet."""
    data: list[Data]

    def warnings(self) -> list[str]:
        files, described = self.model.files, self.model.described
        return [
            *files.warnings,
            *(unapplied(files, described.outputs[0]) if described.task == "Embedding" else ()),
            *(warning for part in self.data for warning in part.warnings),
        ]


def take_model(context: Context) -> Model:
    spec, target = context.spec, load_graph_target(context.spec.target)
    _check_options(spec, target)
    log.info("Fetching the model")
    files, pin = fetch_model(spec.model, context.access)
    described = describe(files, _with_task(context, files))
    log.info("Its task is %s", described.task)
    target.check_build(context, described.task)
    if described.task in TEXT_TASKS:  # Now, or the data would be blamed for a graph that came alone.
        require_tokenizer(files, described.task)
    return Model(files, pin, described)


def take_inputs(context: Context, model: Model) -> Inputs:
    described = model.described
    task = create_task(described, context.scratch)
    with _explaining_layout(model.files, described):
        data = read_data(context, task)
        if described.tensors:
            if load_graph_target(context.spec.target).fixed_shapes:
                described = _with_shapes(described, data[0].samples[0])
            drop_refused(data, create_task(described, context.scratch))
    return Inputs(replace(model, described=described), task, data)


def exporter_for(context: Context, model: Model) -> "Exporter":
    from quantfleet_runtime.models.export import Exporter

    spec, max_opset = context.spec, load_graph_target(context.spec.target).max_opset
    return Exporter(
        model.files, spec.model, model.described, spec.optimization, max_opset, context.scratch / "work"
    )


def check_task(spec: BuildSpec, task: Task, data: Sequence[Data]) -> None:
    """With its preprocessing. Drops the rows that it cannot take."""
    latency.check_report(spec.report, task)
    if task.name in TEXT_TASKS:
        drop_refused(data, task)


def check_graph(context: Context, prepared: Prepared, rows: Sequence[Sample]) -> None:
    load_graph_target(context.spec.target).check_model(context, prepared.model)
    if isinstance(task := load_task(prepared.task_folder), ObjectDetectionTask):
        engine = OnnxEngine(prepared.model)
        for row in rows[:_CHECKED_PICTURES]:
            encoded = task.encode(row.inputs)
            task.check_outputs(encoded, engine.run(encoded.tensors))


def try_model(context: Context, given: Inputs) -> Task:
    """Refuses all that the prepare stage would, short of tracing a PyTorch model, which is the slow part."""
    exporter, prepared = exporter_for(context, given.model), Prepared(context.scratch / "trial")
    if given.model.files.graph:
        exporter.export(given.data[0].samples, prepared.model_folder)
        check_graph(context, prepared, given.data[0].samples)
    else:
        _ = exporter.original
        prepared.task_folder.mkdir(parents=True)
        exporter.preprocessing(prepared.task_folder).save(prepared.task_folder)
    task = load_task(prepared.task_folder)
    check_task(context.spec, task, given.data)
    return task


def _check_options(spec: BuildSpec, target: GraphTarget) -> None:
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


def _with_task(context: Context, files: ModelFiles) -> ModelSource:
    """Arrays suit no task but Tensors, whatever lies beside the graph."""
    model, data = context.spec.model, context.spec.calibration.data
    if not files.header or model.task:
        return model
    has_arrays = data.format == "NPZ" or data.uri.endswith(_ARRAYS)
    if not has_arrays and task_of(files, model) in ("ObjectDetection", "ImageEmbedding"):
        # Manifests that serve such a graph as Tensors need not say so, and may name a folder of arrays.
        request = Request(data, "calibration.data", context.access, wants_data=True)
        with fetching_from(request):
            names = Files(request).sizes
        has_arrays = any(name.endswith(_ARRAYS) for name in names) and not any(map(is_image, names))
    return model.model_copy(update={"task": "Tensors"}) if has_arrays else model


@contextmanager
def _explaining_layout(files: ModelFiles, described: TaskSettings) -> Iterator[None]:
    axes = files.header.batch_axes if files.header else {}
    try:
        yield
    except Failure as failure:
        if failure.cause is not Cause.INVALID_DATA or not described.tensors or described.estimator:
            raise
        arrays = ", ".join(f"{spec.name} as {spec.shape}" for spec in described.tensors)
        where = ", wherever the model has its batch" if axes else ""
        hint = f"The task Tensors reads an .npz file with the rows on the first axis{where}: save {arrays}"
        raise Failure(failure.cause, f"{failure}. {hint}") from failure


def _with_shapes(settings: TaskSettings, sample: Sample) -> TaskSettings:
    """Axes that the model leaves free take the data's sizes."""
    tensors = []
    for spec in settings.tensors:
        sizes = zip(spec.shape[1:], np.shape(sample.inputs[spec.name])[1:], strict=True)
        tensors.append(
            spec.model_copy(update={"shape": [-1, *(own if own > 0 else seen for own, seen in sizes)]})
        )
    return settings.model_copy(update={"tensors": tensors})
