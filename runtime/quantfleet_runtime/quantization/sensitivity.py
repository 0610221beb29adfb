"""Which layers do the damage: how far the answers move when one layer alone is quantized.

One probe model serves for all layers. It is the float model with a switch on each layer's input and
with weights that can be fed, so no layer costs a build or a session.
"""

import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from quantfleet_runtime.calibration import Statistics
from quantfleet_runtime.calibration.methods import Range
from quantfleet_runtime.quantization.graph import FloatGraph, has_outputs_first, save
from quantfleet_runtime.quantization.probe import Probe
from quantfleet_runtime.quantization.quantizer import rewritten
from quantfleet_runtime.quantization.recipe import FOUR_BITS, Recipe
from quantfleet_runtime.quantization.rewrites import insert_before
from quantfleet_runtime.quantization.selection import select
from quantfleet_runtime.quantization.tuning import Tuning

_FEWEST_LAYERS = 4


def suspects(graph: FloatGraph, recipe: Recipe, statistics: Statistics) -> list[str]:
    """The recipe's layers, those first whose input has the largest outliers. Runs nothing."""

    def peak_to_mean(node: onnx.NodeProto) -> float:
        if node.input[0] not in statistics.tensors:
            return 0.0
        values = statistics.tensors[node.input[0]].distribution()
        if not len(values.counts):
            return 0.0
        return (values.high - min(values.low, 0)) / float(
            np.average(np.abs(values.left), weights=values.counts)
        )

    layers = [node for node in select(graph, recipe) if graph.is_layer(node) and node.op_type != "LSTM"]
    return [node.name for node in sorted(layers, key=peak_to_mean, reverse=True)]


def measure(
    graph: FloatGraph,
    recipe: Recipe,
    statistics: Statistics,
    tuning: Tuning,
    layers: list[str],
    *,
    rows: list[int],
    deadline: float,
    path: Path,
) -> dict[str, float]:
    """The mean distance by layer, largest first, for as many of `layers` as there is time for."""
    draft = rewritten(graph, recipe, statistics)
    model, ranges = draft.model, draft.ranges
    nodes = {node.name: node for node in model.graph.node if node.name in layers}
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    weights = {name: numpy_helper.to_array(tensors[node.input[1]]) for name, node in nodes.items()}
    fed = [tensors[name] for name in dict.fromkeys(node.input[1] for node in nodes.values())]
    model.graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in fed)
    insert_before(model, {name: _switch(model, node, recipe, ranges) for name, node in nodes.items()})
    save(model, path)
    probe = Probe(path, threads=1)
    found: dict[str, float] = {}
    for name in (name for name in layers if name in nodes):
        if len(found) >= _FEWEST_LAYERS and time.monotonic() > deadline:
            break
        probe.switched = {
            nodes[name].input[1]: _rounded(weights[name], nodes[name], recipe),
            f"{name}_switch": np.array(recipe.options.activation_type in (None, "UInt8", "Int8", "Float8")),
        }
        found[name] = tuning.damage(probe, rows)
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def _switch(
    model: onnx.ModelProto, layer: onnx.NodeProto, recipe: Recipe, ranges: dict[str, Range]
) -> list[onnx.NodeProto]:
    source = layer.input[0]
    switch, integers, scale, zero, rounded, chosen = (
        f"{layer.name}_{part}" for part in ("switch", "integers", "scale", "zero", "rounded", "chosen")
    )
    model.graph.initializer.append(numpy_helper.from_array(np.array(False), switch))
    model.graph.input.append(helper.make_tensor_value_info(switch, onnx.TensorProto.BOOL, []))
    if recipe.static and source in ranges:
        low, high = min(ranges[source][0], 0), max(ranges[source][1], 0)
        step = (high - low) / 255 or 1.0
        model.graph.initializer.append(numpy_helper.from_array(np.array(step, np.float32), scale))
        model.graph.initializer.append(numpy_helper.from_array(np.array(round(-low / step), np.uint8), zero))
        first = helper.make_node("QuantizeLinear", [source, scale, zero], [integers])
    else:
        first = helper.make_node("DynamicQuantizeLinear", [source], [integers, scale, zero])
    layer.input[0] = chosen
    return [
        first,
        helper.make_node("DequantizeLinear", [integers, scale, zero], [rounded]),
        helper.make_node("Where", [switch, rounded, source], [chosen]),
    ]


def _rounded(weight: NDArray[Any], layer: onnx.NodeProto, recipe: Recipe) -> NDArray[Any]:
    options = recipe.options
    bits = 4 if options.weight_type in FOUR_BITS else 16 if options.weight_type == "Int16" else 8
    levels = 2 ** (bits - 1 - bool(options.reduce_range)) - 1
    channel = 0 if has_outputs_first(layer) else weight.ndim - 1
    axes = tuple(
        a for a in range(weight.ndim) if a != channel or not (options.per_channel or recipe.blockwise)
    )
    step = np.maximum(np.abs(weight).max(axis=axes, keepdims=True), 1e-30) / levels
    rounded: NDArray[Any] = (np.round(weight / step) * step).astype(weight.dtype)
    return rounded
