"""Which nodes do the damage on Warboy: how far the answers move when one node alone computes in INT8."""

import logging
import time
from collections.abc import Mapping, Sequence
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
from quantfleet_runtime.targets.warboy.halves import joined
from quantfleet_runtime.targets.warboy.simulation import WEIGHTED, grids_of, weight_scales
from quantfleet_runtime.tasks.base import Task
from quantfleet_runtime.tasks.evaluation import answer_all

log = logging.getLogger(__name__)

_SECONDS = 180


def blame(
    model: onnx.ModelProto,
    tail: onnx.ModelProto | None,
    ranges: Mapping[str, Range],
    task: Task,
    rows: Sequence[Sample],
    file: Path,
) -> list[LayerSensitivity]:
    """The largest distance first. Consumes `model`, and writes the probe to `file`."""
    layers = _add_switches(model.graph, grids_of(model.graph, ranges))
    log.info("Measuring the sensitivity of %d layers", len(layers))
    file.write_bytes(joined(model, tail).SerializeToString())
    probe, encoded = Probe(file), [task.encode(row.inputs) for row in rows]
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


def _add_switches(graph: onnx.GraphProto, grids: Mapping[str, Grid]) -> list[tuple[str, Tensors]]:
    """Returns each layer's name, and what to feed so that its weights and its result are rounded."""
    weights = {w.name: w for w in graph.initializer if w.data_type == onnx.TensorProto.FLOAT}
    layers, nodes, renamed = [], [], {}
    for name in (value.name for value in pure_inputs(graph) if value.name in grids):
        renamed[name] = f"{name}/chosen"
        nodes += _switch(graph, name, name, renamed[name], grids[name])
        layers.append((f"{name} (input)", {f"{name}/switch": np.array(True)}))
    for node in [onnx.NodeProto.FromString(node.SerializeToString()) for node in graph.node]:
        title, fed = f"{node.name or node.output[0]} ({node.op_type})", {}
        node.input[:] = [renamed.get(name, name) for name in node.input]
        nodes.append(node)
        if node.op_type in WEIGHTED and (weight := weights.get(node.input[1])) and len(weight.dims) > 1:
            fed[weight.name] = _rounded(node, numpy_helper.to_array(weight))
            if all(value.name != weight.name for value in graph.input):
                graph.input.append(helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
        for place, name in enumerate(node.output):
            if name in grids:
                node.output[place] = f"{name}/exact"
                nodes += _switch(graph, name, node.output[place], name, grids[name])
                fed[f"{name}/switch"] = np.array(True)
        if fed:
            layers.append((title, fed))
    del graph.node[:]
    graph.node.extend(nodes)
    return layers


def _switch(graph: onnx.GraphProto, name: str, source: str, result: str, grid: Grid) -> list[onnx.NodeProto]:
    switch, scale, zero, steps, rounded = (
        f"{name}/{part}" for part in ("switch", "scale", "zero_point", "steps", "rounded")
    )
    constants = {switch: np.bool_(False), scale: np.float32(grid.scale), zero: np.uint8(grid.zero_point)}
    graph.initializer.extend(numpy_helper.from_array(np.array(v), key) for key, v in constants.items())
    graph.input.append(helper.make_tensor_value_info(switch, onnx.TensorProto.BOOL, []))
    return [
        helper.make_node("QuantizeLinear", [source, scale, zero], [steps]),
        helper.make_node("DequantizeLinear", [steps, scale, zero], [rounded]),
        helper.make_node("Where", [switch, rounded, source], [result]),
    ]


def _rounded(node: onnx.NodeProto, weight: NDArray[Any]) -> NDArray[Any]:
    axis, scales = weight_scales(node, weight)
    steps = np.expand_dims(scales, tuple(a for a in range(weight.ndim) if a != axis))
    rounded: NDArray[Any] = (np.rint(weight / steps) * steps).astype(weight.dtype)
    return rounded
