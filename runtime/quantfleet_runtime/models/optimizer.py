"""Simplifying the float graph with onnxscript, and saving it in a form that the target reads."""

import logging
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import Optimization
from quantfleet_runtime.models import lowering
from quantfleet_runtime.models.graph_edits import constant_before
from quantfleet_runtime.models.loading import brief
from quantfleet_runtime.models.older_forms import without_allowzero

EXTERNAL_ABOVE = 1800 << 20
"""In bytes of weights. One protobuf holds at most 2 GiB, and later stages add to the graph."""
_LARGEST_COMPARED = 1 << 24
"""In elements. Comparing larger weights costs more memory than finding a rare copy would save."""


def simplify(model: ir.Model, options: Optimization) -> None:
    """onnxscript's own pipeline, with each of its passes up to the user."""
    if not options.enabled:
        return
    for library in ("onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    if options.inline_functions:
        passes.InlinePass()(model)
    names = {output.name: node.name for node in model.graph for output in node.outputs}
    for _ in range(options.iterations):
        if not _one_round(model, options):
            break
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)
    if options.deduplicate_initializers:
        passes.DeduplicateHashedInitializersPass(size_limit=_LARGEST_COMPARED)(model)
    if options.eliminate_common_subexpressions:
        passes.CommonSubexpressionEliminationPass()(model)
    passes.OutputFixPass()(model)
    _restore_names(model, names)


def _restore_names(model: ir.Model, names: dict[str | None, str | None]) -> None:
    """A rewrite drops a layer's name. Its node takes that of the one that computed its output before."""
    taken = {node.name for node in model.graph}
    before = set(names.values())
    for node in model.graph:
        name = names.get(node.outputs[0].name)
        if node.name not in before and name and name not in taken:
            node.name = name


def _one_round(model: ir.Model, options: Optimization) -> bool:
    from onnxscript import optimizer, rewriter  # Slow to import, and `save` does not need it.

    results: list[Any] = []
    if options.fold_constants:
        results.append(
            optimizer.fold_constants_ir(
                model,
                onnx_shape_inference=True,
                input_size_limit=options.fold_input_size_limit,
                output_size_limit=options.fold_output_size_limit,
            )
        )
    if options.rewrite:
        results.append(rewriter.RewritePass(rewriter._DEFAULT_REWRITE_RULES)(model))
        _mend_reshapes(model)
    if options.remove_dead_code:
        cleaners = (
            passes.RemoveUnusedNodesPass,
            passes.RemoveUnusedFunctionsPass,
            passes.RemoveUnusedOpsetsPass,
        )
        results += [cleaner()(model) for cleaner in cleaners]
    return any(result.modified for result in results)


def _mend_reshapes(model: ir.Model) -> None:
    """onnxscript's rules write those of opset 14 into any graph. They also give two Flattens of one tensor
    shapes of one name, of which the graph keeps only the last."""
    for node in list(model.graph.all_nodes()):
        if (node.domain, node.op_type) != ("", "Reshape"):
            continue
        shape = node.inputs[1]
        if shape and shape.const_value is not None and not (shape.is_initializer() or shape.producer()):
            node.replace_input_with(1, constant_before(node, shape.const_value.numpy()))
        if opset_of(model) <= lowering.OPSET:
            without_allowzero(node)


def opset_of(model: ir.Model) -> int:
    return int(model.opset_imports.get("", 0))


def convert_opset(model: ir.Model, opset: int) -> None:
    from onnxscript import version_converter

    before, reason = opset_of(model), "one of its operators has no form there"
    logging.getLogger("onnxscript").setLevel(logging.ERROR)
    if opset == lowering.OPSET < before:
        logging.getLogger("onnx_ir").setLevel(logging.ERROR)
        lowering.lower(model)
        return
    try:
        version_converter.convert_version(model, opset, fallback=True)
    except Exception as error:  # The converters raise every kind, or just leave the model as it was.
        reason = brief(error)
    if opset_of(model) != opset:
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            f"model: cannot convert it from opset {before} to {opset} ({reason}); export it at opset {opset}",
        )


def save(model: ir.Model, path: Path) -> None:
    """With a name for every node, so that options and reports can point at them."""
    passes.NameFixPass()(model)
    passes.ClearMetadataAndDocStringPass()(model)  # Stack traces, with the paths of this build.
    path.parent.mkdir(parents=True, exist_ok=True)
    weights = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    if sum(tensor.nbytes for tensor in weights if tensor is not None) > EXTERNAL_ABOVE:
        ir.save(model, path, external_data=f"{path.name}.data")
    else:
        ir.external_data.load_to_model(model)
        ir.save(model, path)
