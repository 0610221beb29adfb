import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.targets.rngd import families
from quantfleet_runtime.targets.rngd.config import patched_config
from tests.support.llm_configs import LLAMA, MISTRAL, QWEN3, saved_again

TINY = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 8,
    "num_hidden_layers": 1,
    "vocab_size": 32,
    "initializer_range": 0.3,
}


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def logits(config):
    torch.manual_seed(0)
    plain = json.loads(json.dumps(without(config, "quantization_config")))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**plain), dtype=torch.float32)
    return model(torch.arange(64)[None] % 32).logits


@pytest.mark.parametrize("config", [QWEN3, LLAMA, MISTRAL], ids=["qwen3", "llama", "mistral"])
def test_a_published_config_gains_its_format_and_loses_nothing(config):
    patched = patched_config(config)
    assert config.items() <= patched.items()
    assert patched["quantization_config"] == families.family_of(config).quantization_config
    assert patched_config(patched) == patched


@pytest.mark.parametrize("config", [QWEN3, LLAMA, MISTRAL], ids=["qwen3", "llama", "mistral"])
def test_a_config_saved_by_transformers_5_is_written_as_it_was_published(config):
    saved = saved_again({**config, "torch_dtype": "float16"})
    assert {"rope_parameters", "unsloth_version"} <= saved.keys()
    patched = patched_config(saved)
    assert config.items() <= patched.items()
    assert not {"rope_parameters", "unsloth_version"} & patched.keys()
    assert (patched["pad_token_id"], patched["dtype"]) == (3, "bfloat16")


@pytest.mark.parametrize(
    "config",
    [
        saved_again({**LLAMA, **TINY}),
        saved_again({**QWEN3, **TINY, "rope_theta": 77}),
        {**LLAMA, **TINY, "rope_scaling": None, "max_position_embeddings": 64, "rope_interleaved": False},
        without({**LLAMA, **TINY}, "rope_scaling", "rope_theta", "rms_norm_eps", "num_key_value_heads"),
        {**QWEN3, **TINY, "sliding_window": 8},
        {**MISTRAL, **TINY, "sliding_window": 64, "max_position_embeddings": 64},
    ],
    ids=["llama3 rope", "own theta", "no scaling", "defaults", "unused window", "window of everything"],
)
def test_the_written_config_means_the_same_model(config):
    torch.testing.assert_close(logits(patched_config(config)), logits(config), atol=1e-4, rtol=1e-4)


def test_a_default_is_stated_because_the_kernels_have_another():
    patched = patched_config(without(LLAMA, "rope_scaling", "rope_theta", "rms_norm_eps"))
    assert (patched["rope_theta"], patched["rms_norm_eps"]) == (10_000, 1e-6)
    assert patched["rope_scaling"]["factor"] == 1


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "bert"}, "'bert'"),
        ({**QWEN3, "model_type": "qwen2_moe"}, "'qwen2_moe'"),
        (without(LLAMA, "model_type"), "no model_type"),
        ({**LLAMA, "architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({**LLAMA, "hidden_act": "gelu"}, "gelu"),
        ({**LLAMA, "mlp_bias": True}, "mlp_bias"),
        ({**QWEN3, "attention_bias": True}, "attention_bias"),
        ({**LLAMA, "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({**LLAMA, "head_dim": 64}, "head_dim of 64"),
        ({**LLAMA, "rope_scaling": {"type": "linear", "factor": 2.0}}, "'linear'"),
        ({**QWEN3, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "'yarn'"),
        ({**QWEN3, "use_sliding_window": True, "sliding_window": 512}, "sliding_window of 512"),
        (without(MISTRAL, "sliding_window"), "sliding_window of 4096"),
    ],
)
def test_what_the_kernels_cannot_compute_is_refused_with_the_supported_models(config, named):
    with pytest.raises(Failure) as refusal:
        patched_config(config)
    assert refusal.value.cause is Cause.UNSUPPORTED_MODEL
    assert named in refusal.value.message
    assert "Qwen3 4B, 8B, 32B; Llama 8B, 70B; Mistral NeMo 12B" in refusal.value.message


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (without(LLAMA, "hidden_size"), "hidden_size"),
        ({**LLAMA, "num_attention_heads": 0}, "num_attention_heads"),
        ({**LLAMA, "vocab_size": "many"}, "vocab_size"),
        ({**LLAMA, "rms_norm_eps": "small"}, "rms_norm_eps"),
        ({**LLAMA, "rope_scaling": {"rope_type": "llama3"}}, "factor"),
        ({**QWEN3, "rope_theta": "1e6"}, "rope_theta"),
        ({**MISTRAL, "num_key_value_heads": 0}, "num_key_value_heads"),
        (without(QWEN3, "eos_token_id"), "eos_token_id"),
    ],
)
def test_a_broken_config_is_refused_by_the_name_of_its_key(config, named):
    with pytest.raises(Failure, match=named) as refusal:
        patched_config(config)
    assert refusal.value.cause is Cause.INVALID_MODEL


def per_channel(weights=(), **more):
    found = json.loads(json.dumps(families.LLAMA.quantization_config))
    found["config_groups"]["group_0"]["weights"].update(weights)
    return {**found, **more}


BLOCK, STATIC = dict(families.QWEN3.quantization_config), dict(families.MISTRAL_NEMO.quantization_config)


@pytest.mark.parametrize(
    ("config", "found"),
    [
        (LLAMA, per_channel({"observer": "mse"}, format="float-quantized", version="0.12")),
        (QWEN3, {**without(BLOCK, "fmt"), "modules_to_not_convert": ["lm_head", "model.norm"]}),
        (MISTRAL, STATIC),
    ],
)
def test_another_tools_description_of_the_right_format_is_kept(config, found):
    assert patched_config({**config, "quantization_config": found})["quantization_config"] == found


@pytest.mark.parametrize(
    ("config", "found"),
    [
        (LLAMA, BLOCK),
        (LLAMA, per_channel({"type": "int"})),
        (LLAMA, per_channel({"strategy": "tensor"})),
        (LLAMA, per_channel(ignore=["lm_head", "re:.*down_proj"])),
        (LLAMA, per_channel(kv_cache_scheme={"num_bits": 8})),
        (LLAMA, {"quant_method": "bitsandbytes", "load_in_4bit": True}),
        (QWEN3, per_channel()),
        (QWEN3, {**BLOCK, "weight_block_size": [64, 64]}),
        (QWEN3, {**BLOCK, "modules_to_not_convert": ["model.layers.0.mlp.up_proj"]}),
        (MISTRAL, {**STATIC, "activation_scheme": "dynamic"}),
        (MISTRAL, "fp8"),
    ],
)
def test_a_model_in_any_other_format_is_refused(config, found):
    with pytest.raises(Failure, match=r"already quantized.*Use the model as it was before"):
        patched_config({**config, "quantization_config": found})
