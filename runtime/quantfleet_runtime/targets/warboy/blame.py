"""Which nodes do the damage on Warboy: how far the answers move when one node alone computes in INT8."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from quantfleet_runtime.core.artifact import Execution
from quantfleet_runtime.core.samples import Sample
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.gate.outputs import Scales
from quantfleet_runtime.quantization.outcome import LayerSensitivity
from quantfleet_runtime.quantization.probe import Probe
from quantfleet_runtime.targets.warboy.config import Grid, Range
from quantfleet_runtime.targets.warboy.graph import pure_inputs
from quantfleet_runtime.targets.warboy.simulation import WEIGHTED, grids_of, weight_scales
from quantfleet_runtime.targets.warboy.switches import switched, with_switches
from quantfleet_runtime.tasks.base import Task
from quantfleet_runtime.tasks.evaluation import answer_all

log = logging.getLogger(__name__)

_SECONDS = 180


def blame(
    model: onnx.ModelProto,
    ranges: Mapping[str, Range],
    task: Task,
    rows: Sequence[Sample],
    save: Callable[[onnx.ModelProto], Path],
) -> list[LayerSensitivity]:
    """The largest distance first. Consumes `model`. `save` writes a form of it that `task` can feed."""
    grids = grids_of(model.graph, ranges)
    layers = _layers(model.graph, grids)
    log.info("Measuring the sensitivity of %d layers", len(layers))
    probe, encoded = Probe(save(with_switches(model, grids))), [task.encode(row.inputs) for row in rows]
    scales = Scales(task, answer_all(probe, task, encoded, Execution()))
    found: list[LayerSensitivity] = []
    deadline = time.monotonic() + _SECONDS
    # From the outputs backwards, where joins of unlike scales are, in case the time runs out.
    for name, probe.switched in reversed(layers):
        answers = answer_all(probe, task, encoded, Execution())
        distance = fmean(scales.distance(row, answer) for row, answer in enumerate(answers))
        found.insert(0, LayerSensitivity(name=name, distance=distance))
        if time.monotonic() > deadline:
            log.info("Measured only the last %d layers", len(found))
            break
    # Of equals, the earliest is the cause: a Reshape only repeats the rounding of the Concat before it.
    return sorted(found, key=lambda layer: -layer.distance)


def _layers(graph: onnx.GraphProto, grids: Mapping[str, Grid]) -> list[tuple[str, Tensors]]:
    """Each layer's name, and what to feed to round its result and its weights, which become inputs."""
    weights = {w.name: w for w in graph.initializer if w.data_type == onnx.TensorProto.FLOAT}
    inputs = [value.name for value in pure_inputs(graph) if value.name in grids]
    layers = [(f"{name} (input)", switched({name: grids[name]})) for name in inputs]
    for node in graph.node:
        fed = switched({name: grids[name] for name in node.output if name in grids})
        if node.op_type in WEIGHTED and (weight := weights.get(node.input[1])) and len(weight.dims) > 1:
            fed[weight.name] = _rounded(node, numpy_helper.to_array(weight))
            if all(value.name != weight.name for value in graph.input):
                graph.input.append(helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
        if fed:
            layers.append((f"{node.name or node.output[0]} ({node.op_type})", fed))
    return layers


def _rounded(node: onnx.NodeProto, weight: NDArray[Any]) -> NDArray[Any]:
    axis, scales = weight_scales(node, weight)
    steps = np.expand_dims(scales, tuple(a for a in range(weight.ndim) if a != axis))
    rounded: NDArray[Any] = (np.rint(weight / steps) * steps).astype(weight.dtype)
    return rounded
