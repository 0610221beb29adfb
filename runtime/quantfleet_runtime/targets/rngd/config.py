"""The config.json of an artifact's checkpoint: the user's own, in the spelling that Furiosa's kernels read.

The kernels lay a config over that of the family's reference model. So they refuse every key that the
reference lacks, such as the `rope_parameters` that transformers 5 writes, and they take the reference's value
for every key that is left out. This module therefore asks transformers what the file means, states all of
that outright, and drops the rest. What cannot be stated, it refuses.
"""

import math
from copy import deepcopy
from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.targets.rngd.families import (
    EXAONE4,
    QWEN3_MOE,
    Config,
    Family,
    family_of,
    unsupported,
)

SHAPE_KEYS = (
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "vocab_size",
)
_STATED = (*SHAPE_KEYS, "eos_token_id", "hidden_act", "rms_norm_eps", "tie_word_embeddings")
_KEPT = {
    *_STATED,
    "_name_or_path",
    "architectures",
    "attention_dropout",
    "bos_token_id",
    "dtype",
    "initializer_range",
    "model_type",
    "pad_token_id",
    "quantization_config",
    "rope_theta",
    "tokenizer_class",
    "torch_dtype",
    "transformers_version",
    "use_cache",
}
_LLAMA3_KEYS = ("factor", "high_freq_factor", "low_freq_factor", "original_max_position_embeddings")


def patched_config(original: Config, bfloat16: bool = False) -> dict[str, Any]:
    family = family_of(original, bfloat16)
    meant = _as_transformers_reads(original)
    _check_layers(meant)
    config = {
        **original,
        **{key: getattr(meant, key) for key in _STATED},
        **_rope(meant, family),
        "architectures": [family.architecture],
        "head_dim": _head_size(meant, family),
        **(_hybrid_attention(meant) if family is EXAONE4 else _full_attention(meant)),
        **(_experts(meant) if family is QWEN3_MOE else {}),
        "torch_dtype": "bfloat16",
        "quantization_config": _quantization_config(original, family) or None,
    }
    if "dtype" in config:
        config["dtype"] = "bfloat16"
    # A null is a type of its own to the kernels, and only these two may be one.
    return deepcopy(
        {
            key: value
            for key, value in config.items()
            if key in _KEPT | family.own_keys
            and (value is not None or key in ("rope_scaling", "sliding_window"))
        }
    )


def _as_transformers_reads(original: Config) -> Any:
    from transformers import AutoConfig  # Slow to import, and a model of another family is refused sooner.

    for key in ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size"):
        _require_positive(key, original.get(key))
    try:
        meant = AutoConfig.for_model(
            **deepcopy({k: v for k, v in original.items() if k != "quantization_config"})
        )
    except Exception as error:  # Its validators raise types of several libraries.
        raise _invalid(f"is not one that transformers accepts: {' '.join(str(error).split())}") from error
    if not hasattr(meant, "head_dim"):
        meant.head_dim = meant.hidden_size // meant.num_attention_heads
    for key in ("head_dim", "max_position_embeddings", "num_key_value_heads", "rms_norm_eps"):
        _require_positive(key, getattr(meant, key))
    _require_positive("rope_theta", meant.rope_parameters["rope_theta"])
    if meant.eos_token_id in (None, []):
        raise _invalid("has no eos_token_id, without which furiosa-llm does not start; add it")
    return meant


def _require_positive(key: str, value: Any) -> None:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise _invalid(f"needs a positive number as {key}, and has {value!r}")


def _invalid(what: str) -> Failure:
    return Failure(Cause.INVALID_MODEL, f"config.json {what}")


def _not_implemented(setting: str) -> Failure:
    return unsupported(f"config.json has {setting}, which Furiosa's kernels for this family do not implement")


def _check_layers(meant: Any) -> None:
    """The dry run passes all of these, and the kernels would compute another model."""
    if meant.hidden_act not in ("silu", "swish"):
        raise _not_implemented(f"the hidden_act {meant.hidden_act!r}")
    for bias in ("attention_bias", "mlp_bias"):
        if hasattr(type(meant), bias) and getattr(meant, bias):
            raise _not_implemented(bias)


def _full_attention(meant: Any) -> dict[str, Any]:
    window = meant.sliding_window if hasattr(type(meant), "sliding_window") else None
    layers = getattr(meant, "layer_types", None) or ["sliding_attention"]
    if window and window < meant.max_position_embeddings and "sliding_attention" in layers:
        raise _not_implemented(f"a sliding_window of {window} tokens")
    return {"sliding_window": None, "use_sliding_window": False}


def _hybrid_attention(meant: Any) -> dict[str, Any]:
    """Three layers with a window and RoPE, then one with neither. Without a window, all would have RoPE."""
    layers = [
        "sliding_attention" if (n + 1) % 4 else "full_attention" for n in range(meant.num_hidden_layers)
    ]
    if not meant.sliding_window or meant.layer_types != layers:
        raise _not_implemented("layer_types other than three sliding windows before each full attention")
    return {"sliding_window": meant.sliding_window, "sliding_window_pattern": "LLLG", "layer_types": layers}


def _experts(meant: Any) -> dict[str, Any]:
    assumed = {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
    for key, value in assumed.items():
        if getattr(meant, key) != value:
            raise _not_implemented(f"a {key} of {getattr(meant, key)}")
    sizes = {key: getattr(meant, key) for key in QWEN3_MOE.kernel_keys}
    for key, size in sizes.items():
        _require_positive(key, size)
    if meant.num_experts_per_tok > meant.num_experts:
        raise _invalid("has more num_experts_per_tok than num_experts")
    return assumed | sizes


def _head_size(meant: Any, family: Family) -> int:
    implied = meant.hidden_size // meant.num_attention_heads
    size: int = meant.head_dim or implied
    if "head_dim" not in family.own_keys and size != implied:
        raise _not_implemented(f"a head_dim of {size} rather than hidden_size / num_attention_heads")
    return size


def _rope(meant: Any, family: Family) -> dict[str, Any]:
    rope = meant.rope_parameters
    kind, scaling = rope["rope_type"], None
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise _not_implemented("a partial_rotary_factor")
    if family.llama3_rope and kind == "llama3":
        scaling = {key: rope[key] for key in _LLAMA3_KEYS}
    elif kind != "default":
        raise _not_implemented(f"the RoPE scaling {kind!r}")
    elif family.llama3_rope:
        # A factor of 1 leaves every frequency as it is.
        neutral = (1.0, 4.0, 1.0, max(1, meant.max_position_embeddings // 2))
        scaling = dict(zip(_LLAMA3_KEYS, neutral, strict=True))
    return {"rope_theta": rope["rope_theta"], "rope_scaling": scaling and {**scaling, "rope_type": "llama3"}}


def _quantization_config(original: Config, family: Family) -> Config:
    found = original.get("quantization_config")
    if not found:
        size = family.listed_size(original)
        renamed = {"format": size.storage_format} if size and size.storage_format else {}
        return {**family.quantization_config, **renamed}
    if isinstance(found, dict) and family.is_in_format(found):
        return found
    method = found.get("quant_method") if isinstance(found, dict) else found
    raise Failure(
        Cause.UNSUPPORTED_MODEL,
        f"the model is already quantized ({method}), but not in the format that RNGD runs {family.name} "
        f"in: {family.format_name}, in every projection. Use the model as it was before it was quantized",
    )
