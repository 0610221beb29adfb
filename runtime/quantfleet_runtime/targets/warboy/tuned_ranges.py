"""Gives each layer's tensors the ranges that move the answers least, when they alone are rounded.

No one method suits a whole network: the rare extremes are noise in one layer and the signal in another.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from quantfleet_runtime.quantization.probe import Probe
from quantfleet_runtime.quantization.tuning import Tuning
from quantfleet_runtime.targets.warboy.config import Grid, Range
from quantfleet_runtime.targets.warboy.simulation import WEIGHTED, grids_of
from quantfleet_runtime.targets.warboy.switches import switched, with_switches

Ranges = dict[str, Range]

_RANKING_ROWS = 8
_NEGLIGIBLE = 0.03
"""Of the damage that all layers do together."""
_CLEARLY_LESS = 0.9


def tune_ranges(
    model: onnx.ModelProto,
    choices: Sequence[Ranges],
    rows: Tuning,
    save: Callable[[onnx.ModelProto], Path],
    deadline: float,
) -> Ranges:
    """Layers that do little harm keep the first of `choices`. Raises TimeoutError once it is plain that the
    work would go past `deadline`: a result that depended on the clock could not be built again."""
    start, began = choices[0], time.monotonic()
    options = {
        layer: _distinct(layer, choices) for layer in _by_layer(model.graph, grids_of(model.graph, start))
    }
    layers = [layer for layer in options if len(options[layer]) > 1]

    def damage(layer: Sequence[str], tried: Sequence[Ranges], count: int) -> list[float]:
        probe, found = Probe(save(with_switches(model, layer)), threads=1), []
        for ranges in tried:
            if time.monotonic() > deadline:
                raise TimeoutError
            probe.switched = switched({name: Grid.over(ranges[name]) for name in layer})
            found.append(rows.damage(probe, range(min(count, len(rows)))))
        return found

    harm: dict[tuple[str, ...], float] = {}
    for layer in layers:
        (harm[layer],) = damage(layer, [start], _RANKING_ROWS)
        # Choosing takes longer than ranking.
        if len(harm) > 2 and began + 2 * len(layers) * (time.monotonic() - began) / len(harm) > deadline:
            raise TimeoutError
    chosen, total = dict(start), math.hypot(*harm.values())
    for layer in layers:
        if harm[layer] > total * _NEGLIGIBLE:
            costs = damage(layer, options[layer], len(rows))
            if min(costs) < costs[0] * _CLEARLY_LESS:
                chosen |= options[layer][int(np.argmin(costs))]
    return chosen


def _by_layer(graph: onnx.GraphProto, rounded: Mapping[str, Grid]) -> list[tuple[str, ...]]:
    """A layer's result goes with what is made of it before the next layer: to widen one of them is no
    use while another clips the same values."""
    origin: dict[str, str] = {}
    for node in graph.node:
        source = next((name for name in node.input if name in origin), None)
        for name in node.output:
            origin[name] = name if source is None or node.op_type in (*WEIGHTED, "Add") else origin[source]
    layers: dict[str, list[str]] = {}
    for name in origin:
        if name in rounded:
            layers.setdefault(origin[name], []).append(name)
    return [tuple(tensors) for tensors in layers.values()]


def _distinct(tensors: Sequence[str], choices: Sequence[Ranges]) -> list[Ranges]:
    found: list[Ranges] = []
    for ranges in choices:
        ends = [ranges[name] for name in tensors]
        if not any(np.allclose(ends, list(kept.values()), rtol=0.05, atol=0) for kept in found):
            found.append(dict(zip(tensors, ends, strict=True)))
    return found
