"""The language models that furiosa-llm 2026.4 has kernels for, and the format that each must be in.

`fxb build --dry-run` cannot stand in for this table: it passes formats and tensor-parallel sizes that its
kernels do not implement. `make test-rngd` holds the table against the real tool.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from quantfleet_api.failures import Cause, Failure

Format = Literal["block", "channel", "static", "bfloat16"]
Config = Mapping[str, Any]


@dataclass(frozen=True)
class Size:
    name: str
    hidden_size: int
    intermediate_size: int
    tensor_parallel_sizes: tuple[int, ...]
    """Those that its kernels are written for and that hold its weights. The first is the default."""
    published: tuple[str, ...]
    """The repositories on the Hugging Face Hub that hold its kernels, under a tag for each release."""
    storage_format: str | None = None
    """Where Furiosa's reference model has another name for the same format. A bundle records that name."""


@dataclass(frozen=True)
class Family:
    name: str
    model_type: str
    architecture: str
    format: Format
    format_name: str
    quantization_config: Config
    is_in_format: Callable[[Config], bool]
    """Whether another tool's `quantization_config` describes the same tensors."""
    sizes: tuple[Size, ...]
    longest_context: int
    own_keys: frozenset[str]
    """The keys of config.json that its kernels accept besides those of every family."""
    fp8_kv_cache: bool = False
    """Whether keys and values are cached as e4m3, with no scale, rather than as bfloat16."""
    llama3_rope: bool = False
    """Whether its kernels take, and insist on, Llama 3's RoPE scaling."""
    kernel_keys: tuple[str, ...] = ()
    """The keys of its own that shape its kernels."""

    def listed_size(self, config: Config) -> Size | None:
        widths = (config["hidden_size"], config["intermediate_size"])
        return next((s for s in self.sizes if (s.hidden_size, s.intermediate_size) == widths), None)

    def nearest_size(self, config: Config) -> Size:
        hidden, intermediate = config["hidden_size"], config["intermediate_size"]
        return min(
            self.sizes, key=lambda s: (abs(s.hidden_size - hidden), abs(s.intermediate_size - intermediate))
        )


_E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}
_PER_CHANNEL = {**_E4M3, "strategy": "channel", "dynamic": False}
_PER_TOKEN = {**_E4M3, "strategy": "token", "dynamic": True}


def _includes(found: Any, wanted: Config) -> bool:
    return isinstance(found, dict) and all(found.get(key) == value for key, value in wanted.items())


def _is_plain_fp8(found: Config, activations: str, block: list[int] | None) -> bool:
    left_out = str([found.get("ignored_layers"), found.get("modules_to_not_convert")])
    return (
        _includes(
            found, {"quant_method": "fp8", "activation_scheme": activations, "weight_block_size": block}
        )
        and found.get("fmt") in (None, "e4m3")
        and found.get("scale_fmt") in (None, "float")
        and not found.get("kv_cache_scheme")
        and not re.search(r"_proj\b", left_out)
    )


def _is_per_channel(found: Config) -> bool:
    groups = found.get("config_groups")
    if not isinstance(groups, dict) or len(groups) != 1:
        return False
    (group,) = groups.values()
    return (
        _includes(found, {"quant_method": "compressed-tensors", "ignore": ["lm_head"]})
        and found.get("format") in ("naive-quantized", "float-quantized")
        and not any(found.get(key) for key in ("kv_cache_scheme", "sparsity_config", "transform_config"))
        and _includes(group, {"targets": ["Linear"], "output_activations": None})
        and _includes(group.get("weights"), _PER_CHANNEL)
        and _includes(group.get("input_activations"), _PER_TOKEN)
    )


QWEN3 = Family(
    name="Qwen3",
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    format="block",
    format_name="FP8 in blocks of 128 by 128 with dynamic activations",
    quantization_config={
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
    is_in_format=lambda found: _is_plain_fp8(found, "dynamic", [128, 128]),
    sizes=(
        Size("4B", 2560, 9728, (8,), ("furiosa-ai/Qwen3-4B-FP8",)),
        Size("8B", 4096, 12288, (8,), ("furiosa-ai/Qwen3-8B-FP8",)),
        Size("32B", 5120, 25600, (32,), ("furiosa-ai/Qwen3-32B-FP8",)),
    ),
    longest_context=40_960,
    own_keys=frozenset(
        {
            "attention_bias",
            "head_dim",
            "max_window_layers",
            "rope_scaling",
            "sliding_window",
            "use_sliding_window",
        }
    ),
)

LLAMA = Family(
    name="Llama",
    model_type="llama",
    architecture="LlamaForCausalLM",
    format="channel",
    format_name="compressed-tensors FP8 per channel with dynamic activations per token",
    quantization_config={
        "quant_method": "compressed-tensors",
        "format": "naive-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": _PER_CHANNEL,
                "input_activations": _PER_TOKEN,
                "output_activations": None,
            }
        },
    },
    is_in_format=_is_per_channel,
    sizes=(
        Size("8B", 4096, 14336, (8,), ("furiosa-ai/Meta-Llama-3.1-8B-Instruct-FP8-dynamic",)),
        Size(
            "70B",
            8192,
            28672,
            (32, 16, 64),
            ("furiosa-ai/Llama-3.3-70B-Instruct-FP8-dynamic",),
            "float-quantized",
        ),
    ),
    longest_context=131_072,
    own_keys=frozenset({"attention_bias", "mlp_bias", "pretraining_tp", "rope_scaling"}),
    llama3_rope=True,
)

LLAMA_BFLOAT16 = replace(
    LLAMA,
    format="bfloat16",
    format_name="bfloat16, as rngd.precision says",
    quantization_config={},
    is_in_format=lambda _: False,
    sizes=(Size("8B", 4096, 14336, (8,), ("furiosa-ai/Llama-3.1-8B-Instruct",)),),
)

MISTRAL_NEMO = Family(
    name="Mistral NeMo",
    model_type="mistral",
    architecture="MistralForCausalLM",
    format="static",
    format_name="FP8 per tensor with static activations",
    quantization_config={"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
    is_in_format=lambda found: _is_plain_fp8(found, "static", None),
    sizes=(Size("12B", 5120, 14336, (16,), ("furiosa-ai/Mistral-Nemo-Instruct-2407-FP8",)),),
    longest_context=131_072,
    own_keys=frozenset({"head_dim", "sliding_window"}),
    fp8_kv_cache=True,
)

EXAONE4 = replace(
    QWEN3,
    name="EXAONE 4.0",
    model_type="exaone4",
    architecture="Exaone4ForCausalLM",
    quantization_config={
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
    sizes=(Size("32B", 5120, 27392, (32,), ("furiosa-ai/EXAONE-4.0-32B-FP8",)),),
    longest_context=131_072,
    own_keys=frozenset(
        {"head_dim", "layer_types", "rope_scaling", "sliding_window", "sliding_window_pattern"}
    ),
    llama3_rope=True,
    kernel_keys=("sliding_window",),
)

_EXPERT_KEYS = ("moe_intermediate_size", "num_experts", "num_experts_per_tok")
QWEN3_MOE = replace(
    QWEN3,
    name="Qwen3 MoE",
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    sizes=(
        Size(
            "30B-A3B",
            2048,
            6144,
            (16,),
            ("furiosa-ai/Qwen3-30B-A3B-FP8", "furiosa-ai/Qwen3-30B-A3B-Instruct-2507-FP8"),
        ),
    ),
    longest_context=262_144,
    own_keys=QWEN3.own_keys | {*_EXPERT_KEYS, "decoder_sparse_step", "mlp_only_layers", "norm_topk_prob"},
    kernel_keys=_EXPERT_KEYS,
)

FAMILIES = (QWEN3, LLAMA, MISTRAL_NEMO, EXAONE4, QWEN3_MOE)


def unsupported(why: str) -> Failure:
    listed = "; ".join(f"{f.name} {', '.join(size.name for size in f.sizes)}" for f in FAMILIES)
    return Failure(
        Cause.UNSUPPORTED_MODEL,
        f"{why}. RNGD builds take these and their fine-tunes: {listed}. "
        "rngd.asPublished serves Furiosa's other models, unscored",
    )


def family_of(config: Config, bfloat16: bool = False) -> Family:
    model_type, architectures = config.get("model_type"), config.get("architectures")
    family = next((family for family in FAMILIES if family.model_type == model_type), None)
    if family is None:
        raise unsupported(
            f"config.json has the model_type {model_type!r}"
            if model_type
            else "config.json has no model_type"
        )
    if architectures and architectures != [family.architecture]:
        raise unsupported(f"config.json has the architectures {architectures}, not {family.architecture}")
    if bfloat16 and family is not LLAMA:
        message = f"rngd.precision: only Llama is built in BF16, and this is {family.name}; remove it"
        raise Failure(Cause.UNSUPPORTED_OPTIONS, message)
    return LLAMA_BFLOAT16 if bfloat16 else family
