"""Lets a network's first convolution run on the fast integer kernel.

That kernel takes channels in fours, and a picture has three. A convolution with stride 2 gives the same
answers at stride 1 once each square of four pixels is folded into the channels, which makes twelve.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from quantfleet_runtime.quantization.graph import add_before, array_of, dims_of, is_layer, name_of, operand
from quantfleet_runtime.quantization.rewrites import Rewritten

_FILTERS_AT_ONCE = 16


def fold_pixels(draft: Rewritten, spared: Collection[str]) -> None:
    for node in draft.nodes():
        if node.op_type != "Conv" or not is_layer(node):
            continue
        picture, weight, source = operand(node, 0), operand(node, 1), name_of(node.inputs[0])
        if not picture.is_graph_input() or source in spared or len(weight.uses()) > 1:
            continue
        if source in draft.ranges and _fold(node, weight, dims_of(picture)[2:]):
            folded = f"{node.name}_folded"
            node.replace_input_with(0, add_before(node, "SpaceToDepth", [picture], folded, blocksize=2))
            draft.ranges[folded] = draft.ranges[source]
            if source in draft.means:
                draft.means[folded] = np.tile(draft.means[source], 4)


def _fold(node: ir.Node, weight: ir.Value, sizes: list[int]) -> bool:
    """Changes the node and its weights, or returns False and leaves them."""
    settings, dims = node.attributes, dims_of(weight)
    if (
        list(settings.get_ints("strides", ())) != [2, 2]
        or list(settings.get_ints("dilations", (1, 1))) != [1, 1]
        or settings.get_int("group", 1) != 1
        or settings.get_string("auto_pad", "NOTSET") != "NOTSET"
        or weight.dtype != ir.DataType.FLOAT
        or dims[0] % _FILTERS_AT_ONCE
        or dims[1] >= 4
        or len(sizes) != 2
        or any(size == 0 or size % 2 for size in sizes)
    ):
        return False
    kernel, size = np.array(dims[2:]), np.array(sizes)
    before, after = np.reshape(settings.get_ints("pads", [0] * 4), (2, 2))
    outputs = (size + before + after - kernel) // 2 + 1
    # The kernel grows with zeros until it starts and ends on the edge of a square.
    lead = before % 2
    squares = (lead + kernel + 1) // 2
    new_before = (before + lead) // 2
    new_after = outputs - 1 + squares - new_before - size // 2
    if (new_after < 0).any():
        return False
    grown = np.pad(array_of(weight), [(0, 0), (0, 0), *zip(lead, 2 * squares - kernel - lead, strict=True)])
    weight.const_value = ir.tensor(_space_to_depth(grown))
    weight.shape = ir.Shape(array_of(weight).shape)
    settings.clear()
    settings.add(ir.AttrInt64s("pads", [*new_before.tolist(), *new_after.tolist()]))
    return True


def _space_to_depth(kernels: NDArray[Any]) -> NDArray[Any]:
    filters, channels, height, width = kernels.shape
    split = kernels.reshape(filters, channels, height // 2, 2, width // 2, 2)
    return split.transpose(0, 3, 5, 1, 2, 4).reshape(filters, 4 * channels, height // 2, width // 2)
