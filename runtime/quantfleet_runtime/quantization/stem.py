"""Lets a network's first convolution run on the fast integer kernel.

That kernel takes channels in fours, and a picture has three. A convolution with stride 2 gives the same
answers at stride 1 once each square of four pixels is folded into the channels, which makes twelve.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from quantfleet_runtime.quantization.graph import FloatGraph
from quantfleet_runtime.quantization.rewrites import Rewritten, insert_before

_FILTERS_AT_ONCE = 16


def fold_pixels(draft: Rewritten, graph: FloatGraph, spared: Collection[str]) -> None:
    model = draft.model
    pictures = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    added = {}
    for node in model.graph.node:
        if node.op_type != "Conv" or node.name not in draft.selected or not graph.is_layer(node):
            continue
        source, weight = node.input[0], weights[node.input[1]]
        if source not in pictures or source in spared or len(graph.consumers[weight.name]) > 1:
            continue
        sizes = [size.dim_value for size in pictures[source][2:]]
        if source not in draft.ranges or not _fold(node, weight, sizes):
            continue
        for value in model.graph.value_info:
            if value.name == weight.name:
                value.type.tensor_type.ClearField("shape")
        node.input[0] = folded = f"{node.name}_folded"
        added[node.name] = [helper.make_node("SpaceToDepth", [source], [folded], folded, blocksize=2)]
        draft.ranges[folded] = draft.ranges[source]
        if source in draft.means:
            draft.means[folded] = np.tile(draft.means[source], 4)
    insert_before(model, added)


def _fold(node: onnx.NodeProto, weight: onnx.TensorProto, sizes: list[int]) -> bool:
    """Changes the node and its weights, or returns False and leaves them."""
    found = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    usual = {"group": 1, "dilations": [1, 1], "auto_pad": b"NOTSET"}
    if (
        found.get("strides") != [2, 2]
        or any(found.get(name, value) != value for name, value in usual.items())
        or weight.data_type != onnx.TensorProto.FLOAT
        or weight.dims[0] % _FILTERS_AT_ONCE
        or weight.dims[1] >= 4
        or len(sizes) != 2
        or any(size == 0 or size % 2 for size in sizes)
    ):
        return False
    kernel, size = np.array(weight.dims[2:]), np.array(sizes)
    before, after = np.reshape(found.get("pads", [0] * 4), (2, 2))
    outputs = (size + before + after - kernel) // 2 + 1
    # The kernel grows with zeros until it starts and ends on the edge of a square.
    lead = before % 2
    squares = (lead + kernel + 1) // 2
    new_before = (before + lead) // 2
    new_after = outputs - 1 + squares - new_before - size // 2
    if (new_after < 0).any():
        return False
    grown = np.pad(
        numpy_helper.to_array(weight), [(0, 0), (0, 0), *zip(lead, 2 * squares - kernel - lead, strict=True)]
    )
    weight.CopyFrom(numpy_helper.from_array(_space_to_depth(grown), weight.name))
    del node.attribute[:]
    node.attribute.append(helper.make_attribute("pads", [*new_before.tolist(), *new_after.tolist()]))
    return True


def _space_to_depth(kernels: NDArray[Any]) -> NDArray[Any]:
    filters, channels, height, width = kernels.shape
    split = kernels.reshape(filters, channels, height // 2, 2, width // 2, 2)
    return split.transpose(0, 3, 5, 1, 2, 4).reshape(filters, 4 * channels, height // 2, width // 2)
