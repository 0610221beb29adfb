"""Runs the float model over the calibration rows, and keeps only a histogram of each tensor."""

import logging
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx.external_data_helper import load_external_data_for_model

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.calibration.histogram import Histogram
from quantfleet_runtime.calibration.means import ChannelMeans
from quantfleet_runtime.calibration.padding import Mask, real_positions, unpadded_rows
from quantfleet_runtime.calibration.statistics import Statistics, TensorStatistics
from quantfleet_runtime.core.engine import session_options
from quantfleet_runtime.core.samples import Sample
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.tasks.base import Task

log = logging.getLogger(__name__)

_FLOATS = ("tensor(float)", "tensor(float16)")
_PROGRESS_SECONDS = 10


def collect(
    model: Path,
    task: Task,
    samples: Iterable[Sample],
    tensors: Collection[str] | None = None,
    *,
    takes_missing: bool = False,
) -> Statistics:
    """Of `tensors`, or of every float input and node output. Holds one row's activations at a time."""
    observer = _Observer(model, tensors, takes_missing=takes_missing)
    fixed_length = observer.has_fixed_length(task.mask_input)
    count, reported = 0, time.monotonic()
    for count, sample in enumerate(samples, 1):
        try:
            for row, real in unpadded_rows(task.encode(sample.inputs).tensors, task, fixed_length):
                observer.observe(row, real)
        except Failure as failure:
            where = sample.origin or f"row {count}"
            raise Failure(failure.cause, f"calibration.data: {where}: {failure.message}") from failure
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            log.info("Calibrating: %d rows so far", count)
            reported = time.monotonic()
    if not count:
        raise Failure(Cause.TOO_FEW_SAMPLES, "calibration.data: there are no rows to calibrate on")
    statistics = observer.statistics()
    log.info("Calibrated %d tensors on %d rows", len(statistics.tensors), count)
    return statistics


class _Observer:
    def __init__(self, path: Path, tensors: Collection[str] | None, *, takes_missing: bool) -> None:
        model = onnx.load(str(path), load_external_data=False)
        graph = model.graph
        weights = {weight.name for weight in graph.initializer}
        constants = weights | {node.output[0] for node in graph.node if node.op_type == "Constant"}
        produced = [name for node in graph.node for name in node.output if name]
        names = [value.name for value in graph.input if value.name not in weights] + produced
        self._wanted = [name for name in names if tensors is None or name in tensors]
        wanted = set(self._wanted)
        relus = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Relu"}
        self._rectified = {out: source for out, source in relus.items() if source in wanted - relus.keys()}
        self._by_channel = {
            node.input[0]
            for node in graph.node
            if node.op_type in ("MatMul", "Attention") and node.input[1] in constants
        } & wanted
        self._means = ChannelMeans(graph.node, constants, wanted)
        counted = wanted - (self._rectified.keys() - self._by_channel)
        self._results = {output.name for output in graph.output}
        graph.output.extend(
            onnx.ValueInfoProto(name=name)
            for name in produced
            if (name in counted or name in self._means) and name not in self._results
        )
        self._session = _open(model, path.parent)
        self._fetched = [out.name for out in self._session.get_outputs() if out.type in _FLOATS]
        fed = [value.name for value in self._session.get_inputs() if value.type in _FLOATS]
        self._results.update(() if takes_missing else fed)
        self._histograms = {name: Histogram() for name in (*fed, *self._fetched) if name in counted}
        self._channels: dict[str, NDArray[Any]] = {}

    def has_fixed_length(self, mask: str | None) -> bool:
        shapes = [value.shape for value in self._session.get_inputs() if value.name == mask]
        return any(len(shape) > 1 and isinstance(shape[1], int) for shape in shapes)

    def observe(self, row: Tensors, real: Mask | None) -> None:
        try:
            outputs = self._session.run(self._fetched, row) if self._fetched else []
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise Failure(Cause.CALIBRATION_FAILED, f"the model cannot run on this row: {error}") from error
        for name, tensor in (*row.items(), *zip(self._fetched, outputs, strict=True)):
            if name in self._results and np.isnan(tensor).any():
                raise Failure(Cause.CALIBRATION_FAILED, f'"{name}" holds NaN; fix or remove the row')
            values = tensor if real is None else real_positions(tensor, real)
            self._means.add(name, tensor, values)
            if name not in self._histograms:
                continue
            self._histograms[name].add(values)
            if name in self._by_channel and values.size and values.shape[-1] == tensor.shape[-1]:
                flat = values.reshape(-1, values.shape[-1])
                seen = self._channels.setdefault(name, np.zeros((2, flat.shape[1]), np.float32))
                np.minimum(seen[0], flat.min(axis=0), out=seen[0])
                np.maximum(seen[1], flat.max(axis=0), out=seen[1])

    def statistics(self) -> Statistics:
        found = {}
        for name in self._wanted:
            if name in self._histograms:
                histogram = self._histograms[name]
            elif self._rectified.get(name) in self._histograms:
                histogram = self._histograms[self._rectified[name]].rectified()
            else:
                continue
            found[name] = TensorStatistics.of(histogram, self._channels.get(name), self._means.of(name))
        return Statistics(found)


def _open(model: onnx.ModelProto, folder: Path) -> "onnxruntime.InferenceSession":
    options = session_options({})
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # ONNX Runtime would keep one memory plan for every input length that it meets.
    options.enable_mem_pattern = False
    if tuple(int(part) for part in onnxruntime.__version__.split(".")[:2]) >= (1, 21):
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    else:
        load_external_data_for_model(model, str(folder))
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:
        raise Failure(Cause.CALIBRATION_FAILED, f"model: ONNX Runtime cannot load it: {error}") from error
