"""From a model's files to a float graph that is proven equal to them, and its task."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import ModelSource, Optimization
from quantfleet_runtime.core.artifact import MODEL, TASK_FOLDER
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.core.samples import Sample
from quantfleet_runtime.core.tensors import Tensors, as_declared, batch_first, collate
from quantfleet_runtime.models import (
    for_npu,
    fusions,
    image_encoder,
    lowering,
    onnx_file,
    optimizer,
    parity,
    text_length,
)
from quantfleet_runtime.models.files import ModelFiles
from quantfleet_runtime.models.image_processor import image_settings
from quantfleet_runtime.models.inspect import TEXT_TASKS
from quantfleet_runtime.models.loading import brief
from quantfleet_runtime.models.sentence_modules import embedding_settings
from quantfleet_runtime.models.tokenizer import save_tokenizer
from quantfleet_runtime.tasks import create_task, task_class
from quantfleet_runtime.tasks.base import Task
from quantfleet_runtime.tasks.settings import TaskSettings

if TYPE_CHECKING:
    from quantfleet_runtime.models.original import Original

log = logging.getLogger(__name__)

_DEFAULT_OPSET = 17
"""The first with LayerNormalization as one operator."""
_OLD_IR_VERSION = 8
"""For targets whose tools stop at an old opset: they refuse newer files whatever these hold."""
_ROWS = 8
_LONG_PROBE = 300
"""In words: past the windows of local attention, and still cheap."""


@dataclass
class Exporter:
    files: ModelFiles
    source: ModelSource
    described: TaskSettings
    options: Optimization
    max_opset: int | None
    scratch: Path

    @cached_property
    def original(self) -> "Original":
        from quantfleet_runtime.models.original import Original

        return Original(self.files, self.source, self.described)

    @cached_property
    def _given_graph(self) -> Path:
        assert self.files.graph
        assert self.files.header
        return onnx_file.plain_copy(self.files.graph, self.files.header, self.scratch / "given")

    @cached_property
    def _given_engine(self) -> OnnxEngine:
        return OnnxEngine(self._given_graph)

    def export(self, samples: Sequence[Sample], output: Path) -> dict[str, Any]:
        """Fills `output`, and returns facts for the report. The samples serve only to check the result."""
        folder, path = output / TASK_FOLDER, output / MODEL
        folder.mkdir(parents=True)
        self.scratch.mkdir(parents=True, exist_ok=True)
        settings = self._within_reach(self._run_given, self.preprocessing(folder), folder)
        task = create_task(settings, folder)
        rows = _rows(task, samples)
        if self.files.graph:
            facts, settings = self._take_in(task, settings, rows, path)
        else:
            facts = self._export_original(task, settings, rows, path)
        engine = OnnxEngine(path)
        # An export may hold a table that the original would have grown.
        settings = self._within_reach(engine.run, settings, folder, path)
        text = settings.text
        if text and not text.fixed_length and not _ignores_padding(engine.run, task, rows, text.max_length):
            log.info("Padding changes this model's answers, so only texts of one length will share a batch")
            settings = settings.model_copy(update={"text": text.model_copy(update={"paddable": False})})
        _check_outputs(engine.run(rows[0]), settings, self.files, self.source)
        settings.save(folder)
        return facts

    def preprocessing(self, folder: Path) -> TaskSettings:
        """The task's whole settings. Saves the files that they name in `folder`."""
        files, source, task = self.files, self.source, self.described.task
        parts: dict[str, Any] = {}
        if "image" in task_class(task).model_fields:
            parts["image"] = image_settings(files, source, self.described.detection)
        if task == "ImageEmbedding":
            parts["embedding"] = image_encoder.image_embedding_settings(source)
        if task == "Embedding":
            parts["embedding"] = embedding_settings(files, source, folder)
        if task in TEXT_TASKS:
            accepted = () if files.graph else self.original.accepted_inputs
            parts["text"] = save_tokenizer(files, source, task, folder, accepted)
            if not files.graph:
                self.original.pad_with(parts["text"].pad_id)
        return self.described.model_copy(update=parts)

    def _run_given(self, inputs: Tensors) -> Tensors:
        """The model as the user gave it, on inputs that have the batch first."""
        if header := self.files.header:
            return self._given_engine.run(as_declared(inputs, header.batch_axes))
        return self.original.run(inputs)

    def _expected(self, probes: Sequence[Tensors]) -> list[Tensors]:
        try:
            return [self._run_given(probe) for probe in probes]
        except (Failure, MemoryError):
            raise
        except Exception as error:  # torch and ONNX Runtime raise every kind.
            raise Failure(
                Cause.INVALID_MODEL,
                f"model: it does not run on the calibration data ({brief(error)}); check that its tokenizer, "
                "model.maxLength or model.image belong to it",
            ) from error

    def _within_reach(
        self, run: parity.Run, settings: TaskSettings, folder: Path, graph: Path | None = None
    ) -> TaskSettings:
        """With a length that the model runs at. Very long ones are settled only on the prepared `graph`."""
        text = settings.text
        if text is None or text.fixed_length:
            return settings
        row = _made_up(create_task(settings, folder), "one two three")
        tried = min(text.max_length, text_length.LONGEST_RUN)
        longest = text_length.longest_input(run, row, text, tried)
        if longest == tried < text.max_length:
            longest = text.max_length
            if graph:
                longest = text_length.longest_input(
                    text_length.lookups(graph, self.scratch), row, text, longest
                )
        if longest == text.max_length:
            return settings
        if self.source.max_length:
            raise Failure(Cause.INVALID_SPEC, f"model.maxLength: the model takes at most {longest} tokens")
        log.info("The model runs on at most %d tokens", longest)
        return settings.model_copy(update={"text": text.model_copy(update={"max_length": longest})})

    def _take_in(
        self, task: Task, settings: TaskSettings, rows: Sequence[Tensors], path: Path
    ) -> tuple[dict[str, Any], TaskSettings]:
        header = self.files.header
        assert header
        _ = self._given_engine  # ONNX Runtime says best what is wrong with a graph.
        model = onnx_file.load(self._given_graph, header, settings, self.options.opset, self.max_opset)
        same_shape = [row for row in rows if _shapes(row) == _shapes(rows[0])]
        batch = parity.rows_for_batch(task, same_shape, 3)
        fixed, axes = onnx_file.settle_batch_axis(model, header, settings, batch, self.scratch / "batched")
        declared = max(spec.shape[0] for spec in header.inputs)
        if declared > 1:
            probes = [collate(parity.rows_for_batch(task, rows, declared), task.pad_values)]
        else:
            probes = parity.probes(task, rows)[: 2 if fixed or declared == 1 else 3]
        expected = [batch_first(outputs, axes) for outputs in self._expected(probes)]
        facts = {"exporter": "none", **self._finish(model, path, probes, expected)}
        return facts, settings.model_copy(update={"fixed_batch_size": fixed, "batch_axes": axes or None})

    def _export_original(
        self, task: Task, settings: TaskSettings, rows: Sequence[Tensors], path: Path
    ) -> dict[str, Any]:
        from quantfleet_runtime.models.original import FIRST_DYNAMO_OPSET, LAST_TRACED_OPSET

        example, probes = _example(task, settings), parity.probes(task, rows)
        if settings.text:
            # A tracer keeps the branch that its short example took, and a long request may need the other.
            probes.append(
                _made_up(task, "one two three " * (min(settings.text.max_length, _LONG_PROBE) // 3))
            )
        if (image := settings.image) and image.longest_edge:
            # The data's pictures may all have the example's shape, which a tracer may have kept.
            shape = (1, len(image.scale), image.height * 2 // 3, image.width + 17)
            probes.append({image.input: np.random.default_rng(0).standard_normal(shape, np.float32)})
        expected = self._expected(probes)
        chosen = self.options.opset or self.max_opset
        # The tracer is several times as fast, names nodes after their layers, and gives the patterns that
        # ONNX Runtime fuses. torch.export handles what it cannot.
        attempts = []
        if (chosen or _DEFAULT_OPSET) <= LAST_TRACED_OPSET:
            attempts.append(("TorchScript", chosen or _DEFAULT_OPSET))
        if (chosen or FIRST_DYNAMO_OPSET) >= FIRST_DYNAMO_OPSET:
            attempts.append(("torch.export", chosen or FIRST_DYNAMO_OPSET))
        if chosen == lowering.OPSET:  # What PyTorch cannot write there may still be lowered to it.
            attempts += [("TorchScript", _DEFAULT_OPSET), ("torch.export", FIRST_DYNAMO_OPSET)]
        problems = []
        for exporter, opset in attempts:
            log.info("Exporting to ONNX opset %d with %s", opset, exporter)
            raw = self.scratch / f"{exporter}-{opset}" / MODEL
            raw.parent.mkdir()
            try:
                self.original.export(
                    example, raw, opset, dynamo=exporter == "torch.export", axes=_free_axes(settings)
                )
                model = ir.load(raw)
                for node in model.graph:  # The scope of the wrapper that passes the inputs by name.
                    node.name = re.sub(r"^/model(?=/)", "", node.name or "")
                if optimizer.opset_of(model) != (chosen or opset):
                    optimizer.convert_opset(model, chosen or opset)
                return {"exporter": exporter, **self._finish(model, path, probes, expected)}
            except (MemoryError, OSError):
                raise
            except Exception as error:  # The exporters raise every kind.
                problems.append(f"{exporter} at opset {opset}: {brief(error)}")
                log.info("That failed: %s", brief(error))
        raise Failure(
            Cause.EXPORT_FAILED,
            f"model: cannot export it to ONNX ({'; '.join(problems)}); try another optimization.opset, or "
            "export it yourself and name the ONNX file",
        )

    def _finish(
        self, model: ir.Model, path: Path, probes: Sequence[Tensors], expected: Sequence[Tensors]
    ) -> dict[str, Any]:
        facts: dict[str, Any] = {"opset": optimizer.opset_of(model), "nodesBefore": model.graph.num_nodes()}
        if self.max_opset:
            model.ir_version = min(model.ir_version, _OLD_IR_VERSION)
        try:
            if self.options.fusions:
                # First, because the patterns are those of a graph as it was exported.
                unfused, fused = (self.scratch / f"{name}.onnx" for name in ("unfused", "fused"))
                optimizer.save(model, unfused)
                facts["fused"] = fusions.fuse(unfused, fused, self.options.fusions)
                model = ir.load(fused)
            optimizer.simplify(model, self.options)
            if self.max_opset:
                for_npu.rewrite(model, self.options, probes[0], self.scratch)
            optimizer.save(model, path)
            log.info("Checking the graph against the original")
            engine = OnnxEngine(path)
            error = parity.largest_error(expected, [engine.run(probe) for probe in probes])
        except (MemoryError, OSError):
            raise
        except Exception as problem:  # onnxscript and ONNX Runtime raise every kind.
            raise self._differs(f"does not run ({brief(problem)})") from problem
        if error > parity.TOLERANCE:
            raise self._differs(f"differs from the original by {error:.2%} of its largest output")
        return facts | {"nodesAfter": model.graph.num_nodes(), "largestRelativeError": float(f"{error:.2g}")}

    def _differs(self, how: str) -> Failure:
        fix = "remove optimization.fusions" if self.options.fusions else "set optimization.enabled: false"
        advice = f"; {fix} to tell whether optimizing is the cause" if self.options.enabled else ""
        return Failure(Cause.EXPORT_FAILED, f"model: the prepared ONNX graph {how}{advice}")


def _rows(task: Task, samples: Sequence[Sample]) -> list[Tensors]:
    """Single rows of real inputs. A sample that cannot be encoded is reported later, with the others."""
    rows, problem = [], None
    for sample in islice(samples, 8 * _ROWS):
        try:
            rows.append({name: tensor[:1] for name, tensor in task.encode(sample.inputs).tensors.items()})
        except Failure as failure:
            problem = problem or Failure(failure.cause, f"calibration.data: {sample.origin}: {failure}")
        if len(rows) == _ROWS:
            break
    if problem and not rows:
        raise problem
    return rows


def _free_axes(settings: TaskSettings) -> dict[int, str]:
    if settings.image and settings.image.longest_edge:
        return {0: "batch", 2: "height", 3: "width"}
    return {0: "batch", 1: "length"} if settings.text else {0: "batch"}


def _example(task: Task, settings: TaskSettings) -> Tensors:
    """Made up, so that the graph never depends on the data. With padding, or a tracer drops the mask."""
    if image := settings.image:
        return {image.input: np.zeros((2, len(image.scale), image.height, image.width), np.float32)}
    return collate(
        [_made_up(task, text) for text in ("one two three four five six seven", "one")], task.pad_values
    )


def _made_up(task: Task, text: str) -> Tensors:
    pair = {"textPair": "one"} if "textPair" in task.needs.roles else {}
    tensors = task.encode({"text": text, "question": "one", "context": text} | pair).tensors
    return {name: tensor[:1] for name, tensor in tensors.items()}


def _ignores_padding(run: parity.Run, task: Task, rows: Sequence[Tensors], max_length: int) -> bool:
    """On short texts, where padding lies nearest to every token."""
    short = [_made_up(task, "one"), *sorted(rows, key=_length)[:2]]
    return all(parity.ignores_padding(run, task, row, min(_length(row) + 16, max_length)) for row in short)


def _check_outputs(outputs: Tensors, settings: TaskSettings, files: ModelFiles, source: ModelSource) -> None:
    """A graph need not declare its shapes, so only running it shows whether it suits the task."""
    tensor, classes = outputs[settings.outputs[0]], len(settings.labels or settings.quantities)
    suits = {
        "TokenClassification": tensor.ndim == 3 and tensor.shape[-1] == classes,
        "QuestionAnswering": tensor.ndim == 2,
        "Embedding": tensor.ndim == 3 or (tensor.ndim == 2 and not source.pooling),
        "Reranking": tensor.size <= 2,
        "ObjectDetection": True,  # Its layout is checked where it is recognised.
        "Tensors": True,
    }.get(settings.task, tensor.size == classes or (tensor.size == 1 and classes <= 2))
    if settings.task == "ImageEmbedding":
        suits = image_encoder.check_vector(tensor.shape, files, source)
    if not suits:
        raise Failure(
            Cause.INVALID_SPEC,
            f"model: its output {settings.outputs[0]} has the shape {list(tensor.shape)} for one row, which "
            f"does not suit {settings.task}; check model.task, output, labels and pooling",
        )


def _shapes(row: Tensors) -> list[tuple[int, ...]]:
    return [tensor.shape for tensor in row.values()]


def _length(row: Tensors) -> int:
    return int(next(iter(row.values())).shape[1])
