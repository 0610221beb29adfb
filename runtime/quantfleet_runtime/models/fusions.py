"""Turning transformer blocks into ONNX Runtime's fused operators."""

import logging
from collections.abc import Collection
from pathlib import Path

import onnx_ir as ir

from quantfleet_api.spec.model import Fusion
from quantfleet_runtime.models.graph_edits import constant_of
from quantfleet_runtime.models.optimizer import save
from quantfleet_runtime.models.padding_mask import simplify_padding_masks

OPERATORS: dict[Fusion, tuple[str, ...]] = {
    "Attention": ("Attention", "MultiHeadAttention"),
    "EmbedLayerNorm": ("EmbedLayerNormalization",),
    "SkipLayerNorm": ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
    "LayerNorm": ("LayerNormalization", "SkipLayerNormalization", "SimplifiedLayerNormalization"),
    "Gelu": ("Gelu", "FastGelu", "BiasGelu"),
    "BiasGelu": ("BiasGelu", "FastGelu"),
}


def fuse(source: Path, destination: Path, fusions: Collection[Fusion]) -> dict[str, int]:
    """Returns how many of each fused operator the result has. A block that matches no pattern stays."""
    from onnxruntime.transformers import optimizer
    from onnxruntime.transformers.fusion_options import FusionOptions

    options = FusionOptions("bert")
    # An embedding block is recognised by the fused attention that follows it.
    options.enable_attention = bool({"Attention", "EmbedLayerNorm"} & {*fusions})
    options.enable_embed_layer_norm = "EmbedLayerNorm" in fusions
    options.enable_skip_layer_norm = options.enable_bias_skip_layer_norm = "SkipLayerNorm" in fusions
    options.enable_bias_gelu = "BiasGelu" in fusions
    # The larger patterns are written in terms of these two.
    options.enable_layer_norm = bool(
        {"LayerNorm", "Attention", "EmbedLayerNorm", "SkipLayerNorm"} & {*fusions}
    )
    options.enable_gelu = bool({"Gelu", "BiasGelu"} & {*fusions})
    options.enable_rotary_embeddings = options.enable_qordered_matmul = False
    options.use_raw_attention_mask()

    model = ir.external_data.load_to_model(ir.load(source))
    simplify_padding_masks(model)
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # Its modules log under bare names, about every pattern that misses.
    try:
        fused = optimizer.optimize_by_fusion(
            ir.to_proto(model), "bert", *_attention_size(model), optimization_options=options
        )
    finally:
        logging.disable(level)
    model = ir.from_proto(fused.model)
    for node in model.graph:
        model.opset_imports.setdefault(node.domain, 1)
    destination.with_name(f"{destination.name}.data").unlink(missing_ok=True)
    save(model, destination)
    types = [node.op_type for node in model.graph]
    return {op: types.count(op) for fusion in fusions for op in OPERATORS[fusion] if op in types}


def _attention_size(model: ir.Model) -> tuple[int, int]:
    """The heads and the hidden size, or zeros. transformers reshapes to [batch, length, -1, head size], from
    which ONNX Runtime cannot tell them."""
    for node in model.graph:
        if node.op_type != "Reshape" or len(node.predecessors()) != 2:
            continue
        bias, shape = node.predecessors()
        if (bias.op_type, shape.op_type, len(shape.inputs)) == ("Add", "Concat", 4):
            head = constant_of(shape.inputs[3])
            hidden = next((values for values in map(constant_of, bias.inputs) if values is not None), None)
            if head is not None and hidden is not None and head.item() > 0 and hidden.size % head.item() == 0:
                return hidden.size // head.item(), hidden.size
    return 0, 0
