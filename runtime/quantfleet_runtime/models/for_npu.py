"""Rewrites that suit a graph to an NPU's compiler. None of them changes its answers."""

from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantfleet_api.spec.model import Optimization
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.models import fixed_shapes, optimizer
from quantfleet_runtime.models.graph_edits import add_before, replace

_ROUNDS = 4
"""A settled condition removes its If, which opens the shapes behind it to the next round."""


def rewrite(model: ir.Model, options: Optimization, example: Tensors, scratch: Path) -> None:
    if not options.enabled:
        return
    infer_shapes = passes.ShapeInferencePass(check_type=False, strict_mode=False)
    for _ in range(_ROUNDS):
        passes.NameFixPass()(model)
        infer_shapes(model)
        if not (options.fold_constants and fixed_shapes.settle(model, example, scratch)):
            break
        optimizer.simplify(model, options)
    if options.rewrite:
        for node in list(model.graph):
            _pool_globally(node)


def _pool_globally(node: ir.Node) -> None:
    """Warboy accelerates GlobalAveragePool, and not the ReduceMean that `x.mean((2, 3))` exports as."""
    if (node.domain, node.op_type) != ("", "ReduceMean") or (maps := node.inputs[0]) is None:
        return
    axes = {axis % 4 for axis in node.attributes.get_ints("axes", ())}
    if len(maps.shape or ()) == 4 and maps.dtype == ir.DataType.FLOAT and axes == {2, 3}:
        pooled = add_before(node, "GlobalAveragePool", maps)
        replace(
            node, pooled if node.attributes.get_int("keepdims", 1) else add_before(node, "Flatten", pooled)
        )
