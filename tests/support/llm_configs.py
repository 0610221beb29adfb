"""The config.json of each size that RNGD supports, as transformers 4 wrote them."""

import json

from transformers import AutoConfig

_COMMON = {
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_act": "silu",
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "use_cache": True,
}


def _sized(config, hidden, intermediate, heads, layers, **more):
    shape = {"hidden_size": hidden, "intermediate_size": intermediate}
    return {**_COMMON, **config, **shape, "num_attention_heads": heads, "num_hidden_layers": layers, **more}


_QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_scaling": None,
    "rope_theta": 1000000,
    "sliding_window": None,
    "use_sliding_window": False,
    "vocab_size": 151936,
}
_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_scaling": {
        "factor": 8.0,
        "high_freq_factor": 4.0,
        "low_freq_factor": 1.0,
        "original_max_position_embeddings": 8192,
        "rope_type": "llama3",
    },
    "rope_theta": 500000.0,
    "vocab_size": 128256,
}
_MISTRAL = {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "head_dim": 128,
    "max_position_embeddings": 1024000,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000000.0,
    "sliding_window": None,
    "vocab_size": 131072,
}
_EXAONE = {
    **_LLAMA,
    "architectures": ["Exaone4ForCausalLM"],
    "model_type": "exaone4",
    "head_dim": 128,
    "layer_types": (["sliding_attention"] * 3 + ["full_attention"]) * 16,
    "rope_scaling": {**_LLAMA["rope_scaling"], "factor": 16.0},
    "rope_theta": 1000000,
    "sliding_window": 4096,
    "sliding_window_pattern": "LLLG",
    "vocab_size": 102400,
}
_QWEN3_MOE = {
    **_QWEN3,
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_key_value_heads": 4,
}

CONFIGS = {
    "Qwen3 4B": _sized(_QWEN3, 2560, 9728, 32, 36, tie_word_embeddings=True),
    "Qwen3 8B": _sized(_QWEN3, 4096, 12288, 32, 36),
    "Qwen3 32B": _sized(_QWEN3, 5120, 25600, 64, 64),
    "Llama 8B": _sized(_LLAMA, 4096, 14336, 32, 32),
    "Llama 70B": _sized(_LLAMA, 8192, 28672, 64, 80, head_dim=128),
    "Mistral NeMo 12B": _sized(_MISTRAL, 5120, 14336, 32, 40),
    "EXAONE 4.0 32B": _sized(_EXAONE, 5120, 27392, 40, 64),
    "Qwen3 MoE 30B-A3B": _sized(_QWEN3_MOE, 2048, 6144, 32, 48),
}
EXAONE, QWEN3_MOE = CONFIGS["EXAONE 4.0 32B"], CONFIGS["Qwen3 MoE 30B-A3B"]
QWEN3, LLAMA, MISTRAL = CONFIGS["Qwen3 8B"], CONFIGS["Llama 8B"], CONFIGS["Mistral NeMo 12B"]


def saved_again(config):
    """As transformers 5 writes it after a fine-tuning, with a training tool's own keys."""
    loaded = AutoConfig.for_model(**json.loads(json.dumps(config)), pad_token_id=3, unsloth_version="2026.1")
    return json.loads(loaded.to_json_string())
