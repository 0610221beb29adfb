"""Turning transformer blocks into ONNX Runtime's fused operators."""

import logging
from collections.abc import Collection
from pathlib import Path

import onnx

from quantfleet_api.spec.model import Fusion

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
    options.enable_attention = "Attention" in fusions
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

    external = source.with_name(f"{source.name}.data").exists()
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # Its modules log under bare names, about every pattern that misses.
    try:
        fused = optimizer.optimize_by_fusion(onnx.load(source), "bert", optimization_options=options)
    finally:
        logging.disable(level)
    data = destination.with_name(f"{destination.name}.data")
    data.unlink(missing_ok=True)
    onnx.save(fused.model, destination, save_as_external_data=external, location=data.name)
    types = [node.op_type for node in fused.model.graph.node]
    return {op: types.count(op) for fusion in fusions for op in OPERATORS[fusion] if op in types}
