"""Fits each layer to the rounded inputs that it will really get, from the first layer to the last.

Learned rounding makes up for each weight's rounding with the weights that are not rounded yet, as GPTQ does
(Frantar et al. 2022). The result is float weights that lie on the int8 grid, so rounding leaves them alone.
Bias correction then gives each channel the mean and the gain that it has in the float model. The gain
matters: noise and clipping take a little of the signal in each layer, and a corrected mean alone makes a deep
network less sure of every answer.
"""

import math
import time
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.calibration.limits import UNLIMITED
from quantfleet_runtime.calibration.wiring import Wiring, attribute
from quantfleet_runtime.core.engine import session_options
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.quantization.channel_errors import correction
from quantfleet_runtime.quantization.rounding import learned_steps, patches_of, products_of
from quantfleet_runtime.targets.warboy.config import Grid, Range
from quantfleet_runtime.targets.warboy.graph import pure_inputs, shape_of
from quantfleet_runtime.targets.warboy.simulation import channel_scales, grids_of

Rows = list[NDArray[Any]]

_FEWEST_ROWS, _MOST_ROWS = 4, 48
_MOST_VALUES = 40_000_000
"""Of the largest tensor, in all rows together. About six such are held at once."""
_PATCHES = 8192
_MOST_PATCH_VALUES = 1 << 24
_WIDEST_LEARNED = 4608


def fit(
    model: onnx.ModelProto,
    ranges: Mapping[str, Range],
    rows: Iterable[Tensors],
    *,
    rounding: bool,
    biases: bool,
    deadline: float,
) -> None:
    """Changes the weights of `model`. Raises TimeoutError after `deadline`, which leaves it half done."""
    wiring, grids = Wiring(model.graph), grids_of(model.graph, ranges)
    held = list(islice(rows, _rows_that_fit(model.graph)))
    exact = {value.name: [row[value.name] for row in held] for value in pure_inputs(model.graph)}
    rounded = {name: _on_grid(values, grids.get(name)) for name, values in exact.items()}
    last_read = {name: index for index, node in enumerate(model.graph.node) for name in node.input}
    for index, node in enumerate(model.graph.node):
        if time.monotonic() > deadline:
            raise TimeoutError
        exact |= _run(model, wiring, node, exact)
        if wiring.is_layer(node):
            weight, bias = wiring.weights(node)
            whole = _rounded_weights(node, weight, rounded[node.input[0]] if rounding else None)
            wiring.set_weights(node, whole, bias)
            results = _run(model, wiring, node, rounded)
            weight = whole if rounding else weight
            if biases:
                name = node.output[0]
                gain, shift = correction(exact[name], results[name], _passing(wiring, node, grids))
                for output in results[name]:
                    output *= _along(gain, output.ndim - 1)
                    output += _along(shift, output.ndim - 1)
                weight, bias = weight * _along(gain, weight.ndim), bias * gain + shift
            wiring.set_weights(node, weight, bias)
        else:
            results = _run(model, wiring, node, rounded)
        rounded |= {name: _on_grid(values, grids.get(name)) for name, values in results.items()}
        for name in [name for name in exact if last_read.get(name, 0) <= index]:
            del exact[name], rounded[name]


def _rows_that_fit(graph: onnx.GraphProto) -> int:
    largest = max(
        abs(math.prod(shape_of(value))) for value in (*graph.input, *graph.value_info, *graph.output)
    )
    return min(max(_MOST_VALUES // largest, _FEWEST_ROWS), _MOST_ROWS)


def _along(values: NDArray[Any], rank: int) -> NDArray[Any]:
    return values.reshape(-1, *[1] * (rank - 1))


def _rounded_weights(layer: onnx.NodeProto, weight: NDArray[Any], inputs: Rows | None) -> NDArray[Any]:
    """To the nearest step, or as `inputs` teach."""
    scales = _along(channel_scales(weight, 0), weight.ndim)
    steps = weight / scales
    learns = 1 < weight[0].size <= _WIDEST_LEARNED
    whole = learned_steps(steps, _products(layer, weight, inputs)) if inputs and learns else np.rint(steps)
    found: NDArray[Any] = whole * scales
    return found


def _run(
    model: onnx.ModelProto, wiring: Wiring, node: onnx.NodeProto, known: Mapping[str, Rows]
) -> dict[str, Rows]:
    try:
        return _run_alone(model, wiring, node, known)
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise Failure(
            Cause.UNSUPPORTED_OPTIONS,
            f'quantization: the {node.op_type} that writes "{node.output[0]}" cannot run alone ({error}); '
            "set biasCorrection and learnedRounding to false",
        ) from error


def _run_alone(
    model: onnx.ModelProto, wiring: Wiring, node: onnx.NodeProto, known: Mapping[str, Rows]
) -> dict[str, Rows]:
    """One node on every row."""
    sources, results = (list(dict.fromkeys(filter(None, names))) for names in (node.input, node.output))
    fed = [name for name in sources if name in known]
    graph = helper.make_graph(
        [node],
        "node",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(known[n][0].dtype), None)
            for n in fed
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
        [wiring.constants[name] for name in sources if name not in known],
    )
    alone = helper.make_model(graph, opset_imports=model.opset_import, ir_version=max(model.ir_version, 4))
    options = session_options({}, threads=1)
    options.enable_cpu_mem_arena = False
    session = onnxruntime.InferenceSession(alone.SerializeToString(), options, ["CPUExecutionProvider"])
    count = max(map(len, known.values()))
    answers = [session.run(results, {name: known[name][row] for name in fed}) for row in range(count)]
    return {name: [answer[place] for answer in answers] for place, name in enumerate(results)}


def _on_grid(rows: Rows, grid: Grid | None) -> Rows:
    if grid is None:
        return rows
    found = [np.asarray(row / np.float32(grid.scale)) for row in rows]
    for steps in found:
        np.nan_to_num(steps, copy=False)  # From a divisor that was rounded to zero. A grid holds no NaN.
        np.rint(steps, out=steps).clip(-grid.zero_point, 255 - grid.zero_point, out=steps)
        steps *= np.float32(grid.scale)
    return found


def _passing(wiring: Wiring, layer: onnx.NodeProto, grids: Mapping[str, Grid]) -> Range:
    """The results that are not clipped: by their own grid, or by that of the clamp which they go into."""
    names = [layer.output[0], *(reader.output[0] for reader in wiring.readers[layer.output[0]])]
    grid = next((grids[name] for name in names if name in grids), None)
    return (-grid.zero_point * grid.scale, (255 - grid.zero_point) * grid.scale) if grid else UNLIMITED


def _products(layer: onnx.NodeProto, weight: NDArray[Any], rows: Rows) -> NDArray[Any]:
    groups, random = attribute(layer, "group", 1), np.random.default_rng(0)
    each = max(min(_PATCHES, _MOST_PATCH_VALUES // (groups * weight[0].size)) // len(rows), 1)
    shape = (weight.shape[2:], attribute(layer, "dilations", None), groups)
    return products_of(np.concatenate([patches_of(row, *shape, each, random) for row in rows], axis=1))
