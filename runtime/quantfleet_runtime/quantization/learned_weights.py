"""Learned rounding for the CPU: convolutions' weights as floats that lie on their grid already.

The quantizer then rounds them to the very steps that were learned. With seven bits, the weights of a few
early layers can do more harm than all the activations together.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.calibration.extremes import observe
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.quantization.graph import FloatGraph, array_of, dims_of, is_layer, name_of, operand
from quantfleet_runtime.quantization.rounding import learned_steps, patches_of, products_of
from quantfleet_runtime.quantization.whole_weights import channel_scales

Weights = dict[str, NDArray[Any]]
"""By the name of the layer."""

MOST_ROWS = 32
_PLACES = 256
"""Of each row."""
_WIDEST = 1200
"""Inputs to one output. The time grows with the cube of this, and a wider layer averages its errors out."""


def learnable(graph: FloatGraph) -> list[ir.Node]:
    def suits(weight: ir.Value) -> bool:
        is_own = len(weight.uses()) == 1 and weight.dtype == ir.DataType.FLOAT
        return is_own and 1 < math.prod(dims_of(weight)[1:]) <= _WIDEST

    return [n for n in graph.nodes if n.op_type == "Conv" and is_layer(n) and suits(operand(n, 1))]


def require_learnable(graph: FloatGraph) -> None:
    if not learnable(graph):
        raise Failure(
            Cause.UNSUPPORTED_OPTIONS,
            f"quantization.learnedRounding: on the CPU it covers float32 convolutions with up to {_WIDEST:,} "
            "inputs to an output, and this model has none; remove it",
        )


class Learner:
    def __init__(self, graph: FloatGraph, model: onnx.ModelProto, rows: Iterable[Tensors]) -> None:
        """`model` is the graph with all its weights."""
        self._products: dict[ir.Node, Any] = dict.fromkeys(learnable(graph), 0)
        self._learned: dict[bool, Weights] = {}
        sources = list(dict.fromkeys(name_of(layer.inputs[0]) for layer in self._products))
        random = np.random.default_rng(0)
        for seen in observe(model, sources, rows):
            for layer in self._products:
                kernel, settings = dims_of(operand(layer, 1))[2:], layer.attributes
                shape = (kernel, settings.get_ints("dilations"), settings.get_int("group", 1))
                patches = patches_of(seen[name_of(layer.inputs[0])], *shape, _PLACES, random)
                self._products[layer] += products_of(patches)

    def weights(self, *, reduce_range: bool) -> Weights:
        if reduce_range not in self._learned:
            self._learned[reduce_range] = {
                name_of(layer): _on_grid(array_of(operand(layer, 1)), products, reduce_range)
                for layer, products in self._products.items()
                if np.isfinite(products).all()
            }
        return self._learned[reduce_range]


def _on_grid(weight: NDArray[Any], products: NDArray[Any], reduce_range: bool) -> NDArray[Any]:
    scales = channel_scales(weight, 0, reduce_range).reshape(-1, *[1] * (weight.ndim - 1))
    found: NDArray[Any] = learned_steps(weight / scales, products) * scales
    return found
