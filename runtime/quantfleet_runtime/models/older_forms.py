"""Operators as opset 13 has them. Each function edits one node, and leaves one that is old enough alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from quantfleet_runtime.models.graph_edits import add_before, constant_before, constant_of, replace

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
_TO_THE_END = np.iinfo(np.int64).max


class NoOlderFormError(Exception):
    def __init__(self, given: str = "") -> None:
        self.detail = f" with {given}" if given else ""


def _input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def _take(node: ir.Node, attribute: str, default: Any = None) -> Any:
    return node.attributes.pop(attribute).value if attribute in node.attributes else default


def _shape(node: ir.Node) -> ir.Shape:
    if (value := node.inputs[0]) is None or value.shape is None:
        raise NoOlderFormError("an input of unknown rank")
    return value.shape


def _axes(node: ir.Node, index: int) -> list[int]:
    if (value := _input(node, index)) is None:
        return []
    if (axes := constant_of(value)) is None:
        raise NoOlderFormError("axes that are not constant")
    return [int(axis) for axis in axes.ravel()]


def _reduce(node: ir.Node) -> None:
    if axes := _axes(node, 1):
        node.attributes.add(ir.AttrInt64s("axes", axes))
        _take(node, "noop_with_empty_axes")
    node.resize_inputs(1)


def _split(node: ir.Node) -> None:
    """The last part may now be shorter than the others."""
    count, whole = _take(node, "num_outputs"), node.inputs[0]
    size = whole.shape[node.attributes.get_int("axis", 0)] if whole and whole.shape else None
    if count and isinstance(size, int):
        each = -(-size // count)
        node.resize_inputs(2)
        node.replace_input_with(1, constant_before(node, [each] * (count - 1) + [size - each * (count - 1)]))


def without_allowzero(node: ir.Node) -> None:
    """`allowzero` matters only for an empty tensor, and torch.export sets it on every Reshape."""
    shape = constant_of(node.inputs[1])
    if shape is None or shape.all():
        _take(node, "allowzero")


def _part_of_shape(node: ir.Node) -> None:
    bounds = _take(node, "start", 0), _take(node, "end", _TO_THE_END)
    if bounds != (0, _TO_THE_END):
        start, end = (constant_before(node, [bound]) for bound in bounds)
        replace(node, add_before(node, "Slice", add_before(node, "Shape", node.inputs[0]), start, end))


def _spread(node: ir.Node, index: int, places: list[int], others: ir.Value) -> None:
    """Gives an input that has entries for some axes one for every axis."""
    spread = add_before(node, "ScatterElements", others, constant_before(node, places), node.inputs[index])
    node.replace_input_with(index, spread)


def _pad(node: ir.Node) -> None:
    if axes := _axes(node, 3):
        rank = len(_shape(node))
        places = [side + axis % rank for side in (0, rank) for axis in axes]
        _spread(node, 1, places, constant_before(node, [0] * 2 * rank))
        node.resize_inputs(3)


def _resize(node: ir.Node) -> None:
    if node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize":
        return
    if axes := _take(node, "axes"):
        rank = len(_shape(node))
        places = [axis % rank for axis in axes]
        if _input(node, 3):
            _spread(node, 3, places, add_before(node, "Shape", node.inputs[0]))
        else:
            _spread(node, 2, places, constant_before(node, [1] * rank, np.float32))


def _roi_align(node: ir.Node) -> None:
    """Here alone, the new attribute's default is not what the operator did before."""
    mode = _take(node, "coordinate_transformation_mode", "half_pixel")
    if mode != "output_half_pixel" and (node.version or 16) >= 16:
        raise NoOlderFormError(f"coordinate_transformation_mode={mode}")


def _layer_normalization(node: ir.Node) -> None:
    """The standard's body takes the variance as a difference of squares, which rounding ruins."""
    if any(output.uses() or output.is_graph_output() for output in node.outputs[1:]):
        raise NoOlderFormError("its mean and deviation as outputs")
    add, (values, scale) = partial(add_before, node), node.inputs[:2]
    axis = _take(node, "axis", -1)
    axes = list(range(axis if axis < 0 else axis - len(_shape(node)), 0))
    dtype = scale.dtype.numpy() if scale and scale.dtype else np.float32
    centred = add("Sub", values, add("ReduceMean", values, axes=axes))
    variance = add("ReduceMean", add("Mul", centred, centred), axes=axes)
    deviation = add("Sqrt", add("Add", variance, constant_before(node, _take(node, "epsilon", 1e-5), dtype)))
    scaled = add("Mul", add("Div", centred, deviation), scale)
    replace(node, add("Add", scaled, bias) if (bias := _input(node, 2)) else scaled)


OLDER_FORMS: dict[str, Callable[[ir.Node], None]] = {
    **{f"Reduce{kind}": _reduce for kind in _REDUCTIONS},
    "LayerNormalization": _layer_normalization,
    "Pad": _pad,
    "Reshape": without_allowzero,
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "Shape": _part_of_shape,
    "Split": _split,
}
