"""Which layers do the damage: how far the answers move when one layer alone is quantized.

One probe model serves for all layers. It is the float model with a switch on each layer's input and
with weights that can be fed, so no layer costs a build or a session.
"""

import heapq
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from quantfleet_runtime.calibration import Statistics
from quantfleet_runtime.core.cpus import cpu_limit
from quantfleet_runtime.models.optimizer import save
from quantfleet_runtime.quantization.graph import (
    FloatGraph,
    add_before,
    add_constant,
    array_of,
    has_outputs_first,
    is_layer,
    name_of,
    operand,
)
from quantfleet_runtime.quantization.learned_weights import Weights
from quantfleet_runtime.quantization.probe import Probe
from quantfleet_runtime.quantization.quantizer import rewritten
from quantfleet_runtime.quantization.recipe import FOUR_BITS, Recipe
from quantfleet_runtime.quantization.rewrites import Rewritten
from quantfleet_runtime.quantization.selection import select
from quantfleet_runtime.quantization.tuning import Tuning

_FEWEST_LAYERS = 4
_FINALISTS = 8
"""Of many layers, only the worst on a quarter of the rows are measured on all."""


def suspects(graph: FloatGraph, recipe: Recipe, statistics: Statistics) -> list[str]:
    """The recipe's layers, those first whose input has the largest outliers. Runs nothing."""

    def peak_to_mean(node: ir.Node) -> float:
        tensor = statistics.tensors.get(name_of(node.inputs[0]))
        if tensor is None or not len((values := tensor.distribution()).counts):
            return 0.0
        return (values.high - min(values.low, 0)) / float(
            np.average(np.abs(values.left), weights=values.counts)
        )

    layers = [node for node in select(graph, recipe) if is_layer(node) and node.op_type != "LSTM"]
    return [name_of(node) for node in sorted(layers, key=peak_to_mean, reverse=True)]


def measure(
    graph: FloatGraph,
    recipe: Recipe,
    statistics: Statistics,
    tuning: Tuning,
    layers: list[str],
    *,
    learned: Weights,
    rows: list[int],
    deadline: float,
    path: Path,
) -> dict[str, float]:
    """The mean distance by layer, largest first, for as many of `layers` as there is time for."""
    draft = rewritten(graph, recipe, statistics)
    nodes = {name_of(node): node for node in draft.model.graph if node.name in layers}
    draft.model.graph.inputs.extend(dict.fromkeys(operand(node, 1) for node in nodes.values()))
    for node in nodes.values():
        _add_switch(draft, node, recipe)
    save(draft.model, path)
    probe = Probe(path, threads=1)
    found: dict[str, float] = {}

    def damage(name: str, rows: list[int]) -> float:
        probe.switched = {
            name_of(nodes[name].inputs[1]): learned[name]
            if name in learned
            else _rounded(nodes[name], recipe),
            f"{name}_switch": np.array(recipe.options.activation_type in (None, "UInt8", "Int8", "Float8")),
        }
        return tuning.damage(probe, rows)

    screened = len(nodes) > 2 * _FINALISTS and len(rows) > _FINALISTS
    reserved = _FINALISTS * len(rows) * tuning.float_seconds / cpu_limit() if screened else 0.0
    for name in (name for name in layers if name in nodes):
        if len(found) >= _FEWEST_LAYERS and time.monotonic() > deadline - reserved:
            break
        found[name] = damage(name, rows[::4] if screened else rows)
    for name in heapq.nlargest(_FINALISTS if screened else 0, found, key=found.__getitem__):
        if time.monotonic() > deadline:
            break
        found[name] = damage(name, rows)
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def _add_switch(draft: Rewritten, layer: ir.Node, recipe: Recipe) -> None:
    graph, source = draft.model.graph, operand(layer, 0)
    switch = add_constant(graph, f"{layer.name}_switch", np.array(False))
    graph.inputs.append(switch)
    if recipe.static and (bounds := draft.ranges.get(name_of(source))):
        low, high = min(bounds[0], 0), max(bounds[1], 0)
        step = (high - low) / 255 or 1.0
        scale = add_constant(graph, f"{layer.name}_scale", np.array(step, np.float32))
        zero = add_constant(graph, f"{layer.name}_zero", np.array(round(-low / step), np.uint8))
        integers = add_before(layer, "QuantizeLinear", [source, scale, zero], f"{layer.name}_integers")
    else:
        layer.prepend(quantize := ir.node("DynamicQuantizeLinear", [source], num_outputs=3))
        integers, scale, zero = quantize.outputs
    rounded = add_before(layer, "DequantizeLinear", [integers, scale, zero], f"{layer.name}_rounded")
    layer.replace_input_with(0, add_before(layer, "Where", [switch, rounded, source], f"{layer.name}_chosen"))


def _rounded(layer: ir.Node, recipe: Recipe) -> NDArray[Any]:
    weight, options = array_of(operand(layer, 1)), recipe.options
    bits = 4 if options.weight_type in FOUR_BITS else 16 if options.weight_type == "Int16" else 8
    levels = 2 ** (bits - 1 - bool(options.reduce_range)) - 1
    channel = 0 if has_outputs_first(layer) else weight.ndim - 1
    axes = tuple(
        a for a in range(weight.ndim) if a != channel or not (options.per_channel or recipe.blockwise)
    )
    step = np.maximum(np.abs(weight).max(axis=axes, keepdims=True), 1e-30) / levels
    rounded: NDArray[Any] = (np.round(weight / step) * step).astype(weight.dtype)
    return rounded
