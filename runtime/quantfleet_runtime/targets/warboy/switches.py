"""The float model with a switch after some of its tensors, so that any of them can be rounded alone."""

import copy
from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.targets.warboy.config import Grid
from quantfleet_runtime.targets.warboy.graph import pure_inputs


def with_switches(model: onnx.ModelProto, tensors: Collection[str]) -> onnx.ModelProto:
    """Every switch is off until it is fed what `switched` returns."""
    source = model.graph
    renamed = {value.name: f"{value.name}/chosen" for value in pure_inputs(source) if value.name in tensors}
    nodes = [node for name, chosen in renamed.items() for node in _switch(name, name, chosen)]
    for node in map(copy.deepcopy, source.node):
        node.input[:] = [renamed.get(name, name) for name in node.input]
        nodes.append(node)
        for place, name in enumerate(node.output):
            if name in tensors:
                node.output[place] = f"{name}/exact"
                nodes += _switch(name, node.output[place], name)
    off = switched(dict.fromkeys(tensors, Grid(scale=1, zero_point=0)), on=False)
    defaults = [numpy_helper.from_array(value, name) for name, value in off.items()]
    inputs = [*source.input, *(helper.make_tensor_value_info(d.name, d.data_type, []) for d in defaults)]
    graph = helper.make_graph(nodes, "probe", inputs, source.output, [*source.initializer, *defaults])
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=max(model.ir_version, 4))


def switched(grids: Mapping[str, Grid], *, on: bool = True) -> Tensors:
    """What to feed so that these tensors are rounded to these grids."""
    fed: Tensors = {}
    for name, grid in grids.items():
        fed[f"{name}/switch"] = np.array(on)
        fed[f"{name}/scale"] = np.array(grid.scale, np.float32)
        fed[f"{name}/zero_point"] = np.array(grid.zero_point, np.uint8)
    return fed


def _switch(name: str, source: str, result: str) -> list[onnx.NodeProto]:
    grid = [f"{name}/scale", f"{name}/zero_point"]
    return [
        helper.make_node("QuantizeLinear", [source, *grid], [f"{name}/steps"]),
        helper.make_node("DequantizeLinear", [f"{name}/steps", *grid], [f"{name}/rounded"]),
        helper.make_node("Where", [f"{name}/switch", f"{name}/rounded", source], [result]),
    ]
