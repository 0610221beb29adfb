"""ort_config.json, which Optimum's `ORTQuantizer` and `ORTOptimizer` save beside their result."""

from quantfleet_cli.optimum.settings import Imported, Settings, take_opset
from quantfleet_runtime.quantization.options import DYNAMIC_TYPES

_TYPES = {
    **{f"Q{name}": name for name in ("Int8", "UInt8", "Int16", "UInt16", "Int4", "UInt4")},
    "QFLOAT8E4M3FN": "Float8",
}
# By our name: the key that turns it off, without the "_fusion" that later releases added, and its default.
_FUSIONS = {
    "Attention": ("disable_attention", False),
    "EmbedLayerNorm": ("disable_embed_layer_norm", True),
    "SkipLayerNorm": ("disable_skip_layer_norm", False),
    "LayerNorm": ("disable_layer_norm", False),
    "Gelu": ("disable_gelu", False),
    "BiasGelu": ("disable_bias_gelu", False),
}
_OFF_UNLESS_SET = (
    *("optimize_for_gpu", "fp16", "enable_gelu_approximation", "enable_gemm_fast_gelu_fusion"),
    *("use_mask_index", "no_attention_mask", "use_raw_attention_mask", "use_multi_head_attention"),
    *("disable_bias_skip_layer_norm", "disable_bias_skip_layer_norm_fusion", "disable_shape_inference"),
    "optimize_with_onnxruntime_only",
)
_FOR_GENERATIVE_MODELS = (
    *("disable_rotary_embeddings", "disable_skip_group_norm_fusion", "disable_bias_splitgelu_fusion"),
    *("disable_bias_add_fusion", "disable_group_norm_fusion", "disable_packed_kv", "disable_packed_qkv"),
    *("use_group_norm_channels_first", "disable_nhwc_conv"),
)


def read(config: Settings, imported: Imported) -> None:
    config.ignore("use_external_data_format", "one_external_file")  # A model's size decides that here.
    take_opset(config, imported)
    if optimization := config.section("optimization"):
        _optimization(optimization, imported)
    if quantization := config.section("quantization"):
        _quantization(quantization, imported)


def _optimization(config: Settings, imported: Imported) -> None:
    config.ignore(*_FOR_GENERATIVE_MODELS)
    config.usually(**dict.fromkeys(_OFF_UNLESS_SET, False))
    level = config.get_or("optimization_level", int, 1)
    fusions = []
    for name, (key, default) in _FUSIONS.items():
        older, newer = config.get(key, bool), config.get_or(f"{key}_fusion", bool, default)
        if not (newer if older is None else older):
            fusions.append(name)
    if config.get_or("enable_transformers_specific_optimizations", bool, True) and fusions:
        imported.put("optimization.fusions", fusions)
    elif level == 0:
        imported.put("optimization.enabled", False)
    if level > 1:
        config.drop("optimization_level", "the server's ONNX Runtime optimizes for its own CPU at start-up")


def _quantization(config: Settings, imported: Imported) -> None:
    static = config.get("is_static", bool)
    if static is None:
        raise config.invalid("is_static", "it must be true or false")
    imported.put("quantization.approach", "Static" if static else "Dynamic")
    config.ignore("mode")  # It follows from is_static.
    config.usually(
        qdq_add_pair_to_weight=False,
        qdq_dedicated_pair=False,
        qdq_op_type_per_channel_support_to_axis={"MatMul": 1},
    )
    if static:
        imported.put(
            "quantization.format", config.choice("format", {n: n for n in ("QDQ", "QOperator")}, "QDQ")
        )
        imported.put("quantization.activationType", config.choice("activations_dtype", _TYPES, "QUInt8"))
        imported.put("calibration.symmetric", config.get_or("activations_symmetric", bool, False))
        imported.notes.append("Optimum does not save its calibration, so calibration.method is searched")
    else:
        config.ignore("format")
        config.usually(activations_dtype="QUInt8", activations_symmetric=False)
    imported.put("quantization.weightType", config.choice("weights_dtype", _TYPES, "QInt8"))
    imported.put("quantization.symmetricWeights", config.get_or("weights_symmetric", bool, True))
    imported.put("quantization.perChannel", config.get_or("per_channel", bool, False))
    imported.put("quantization.reduceRange", config.get_or("reduce_range", bool, False))
    imported.put("quantization.includeNodes", config.get("nodes_to_quantize", list[str]) or None)
    imported.put("quantization.excludeNodes", config.get("nodes_to_exclude", list[str]) or None)
    take_operators(config, imported, static=static, default=[])


def take_operators(config: Settings, imported: Imported, *, static: bool, default: list[str]) -> None:
    operators = config.get_or("operators_to_quantize", list[str], default)
    if not static:
        if ignored := [name for name in operators if name not in DYNAMIC_TYPES]:
            config.drop("operators_to_quantize", "dynamic quantization skips them in Optimum too", ignored)
        # ONNX Runtime's dynamic quantizer takes each Gemm for a MatMul.
        operators = [*operators, *(["Gemm"] if "MatMul" in operators else [])]
        operators = [name for name in operators if name not in ignored]
    imported.put("quantization.operatorTypes", list(dict.fromkeys(operators)) or None)
