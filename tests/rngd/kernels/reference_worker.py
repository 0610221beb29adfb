"""Runs Furiosa's own kernels on the CPU, in the environment that has furiosa-torch.

python reference_worker.py JOB RESULT

The job is a checkpoint's tensors and some tokens. The worker chains the kernels of a bundle as a server
would, and gives each of their inputs the tensor of that name. So a tensor of the wrong name, type or size
stops it. What it cannot show is that furiosa-llm's loader, which needs a device, pairs the names likewise.
"""

import importlib
import re
import sys

import torch
from furiosa.torch import TclModule

ENTRIES = {
    "llama": "llama3_1_8b_w8fa8fdkv16",
    "mistral": "mistral_nemo_w8fa8fkv8f",
    "qwen3": "qwen3_8b_w8fa8fdkv16",
}
TYPES = {
    "bf16": torch.bfloat16,
    "bool": torch.bool,
    "f32": torch.float32,
    "f8_e4": torch.float8_e4m3fn,
    "i32": torch.int32,
}
GLOBAL = {
    "embedding_table": "model.embed_tokens.weight",
    "final_norm_weight": "model.norm.weight",
    "lm_head_weight": "lm_head.weight",
}
NORMS = {
    "input_norm_weight": "input_layernorm.weight",
    "post_attention_norm_weight": "post_attention_layernorm.weight",
    "rms_norm_weight_k": "self_attn.k_norm.weight",
    "rms_norm_weight_q": "self_attn.q_norm.weight",
}
SHAPE = (
    "head_dim",
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "num_attention_heads",
    "num_key_value_heads",
    "rms_norm_eps",
    "vocab_size",
)


class Port:
    """An input of a kernel, from its type in the kernel's source: `[T, D]/bf16`, or
    `dram([F @ 512 / 256] | [T, F @ 512 % 256])/bf16 @ original=[T, F]` if spread over devices."""

    def __init__(self, text, axes):
        self.text = text
        self.dtype = TYPES[re.search(r"[\])]/(\w+)", text)[1]]
        self.shape = [axes[axis] for axis in re.findall(r"\[(.*?)\]", text)[-1].split(", ")]

    def viewed(self, tensor, as_in_memory):
        if "dram" in self.text and as_in_memory:
            return tensor.squeeze()[None] if "Broadcast" in self.text else tensor.squeeze()
        return tensor.view(self.shape)


def inputs_of(source):
    """Those of the last function, by name."""
    head = source[source.rindex("\ndef ") :].partition("\n) -> ")[0]
    axes = {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", head)}
    return {name: Port(text, axes) for name, text in re.findall(r"^ +(\w+): (.*/.*)$", head, re.MULTILINE)}


class Run:
    def __init__(self, config, tensors, tokens, rope_table):
        self.config, self.tensors, self.used, self.first_values = config, tensors, set(), None
        places = torch.arange(len(tokens), dtype=torch.int32)
        self.values = {
            "input_ids": tokens.int(),
            "position_ids": places,
            "kv_scatter_index": places[None],
            "kv_gather_index": places[None],
            "attention_mask": (places[:, None] >= places)[None],
            "rope_table": rope_table,
        }

    def logits(self):
        values, layers = self.values, self.config["num_hidden_layers"]
        count = len(values["input_ids"])
        values["query"], values["hidden_states"] = self.call("first_tokenwise", 0, count, count)
        self.first_values = values["v_cache"].float().flatten(1).clone()
        for layer in range(1, layers + 1):
            (values["weighted_v"],) = self.call("full_attention", layer, 1, count, count, count)
            if layer < layers:
                values["query"], values["hidden_states"] = self.call("mid_tokenwise", layer, count, count)
        return self.call("last_tokenwise_with_lm_head", layers, count)[0].float()

    def call(self, kind, layer, *sizes):
        """A kernel finishes the layer before `layer`, and starts `layer`."""
        family = self.config["model_type"]
        entry = getattr(importlib.import_module(f"furiosa.kernels.{family}"), f"{ENTRIES[family]}_{kind}")
        shape = {key: self.config[key] for key in SHAPE if key in self.config}
        # Mistral's are written for two devices, whose attention the interpreter cannot run.
        devices = {"num_chips": 1} if family == "mistral" else {}
        as_in_memory = family != "mistral" or kind == "full_attention"  # The shapes that it insists on.
        source, arguments = entry(*sizes, hf_config_overrides=shape, **devices).dsl, []
        for name, port in inputs_of(source).items():
            if name.endswith("_cache") and name not in self.values:
                self.values[name] = torch.zeros(port.shape, dtype=port.dtype)
            tensor = self.values[name] if name in self.values else self.weight(name, layer)
            found, wanted = ([size for size in sizes if size != 1] for sizes in (tensor.shape, port.shape))
            assert (tensor.dtype, found) == (port.dtype, wanted), f"{name} must be {port.dtype} {port.shape}"
            arguments.append(port.viewed(tensor, as_in_memory))
        return [result.squeeze() for result in TclModule(source)(*arguments)]

    def weight(self, name, layer):
        if name in GLOBAL:
            stored = GLOBAL[name]
        else:
            inner = NORMS.get(name) or re.sub(r"^(attn|mlp)_(\w+_proj)_", r"\1.\2.", name)
            inner = re.sub(r"^attn", "self_attn", inner).replace("qkv_", "q_").replace("gateup_", "gate_")
            if self.config["model_type"] == "qwen3":
                inner = inner.replace("weight_scale", "weight_scale_inv")
            finishing = inner.startswith(("mlp", "post_attention", "self_attn.o_proj"))
            stored = f"model.layers.{layer - finishing}.{inner}"
        self.used.add(stored)
        return self.tensors[stored]


def main():
    run = Run(**torch.load(sys.argv[1]))
    logits = run.logits()
    last_inputs = {name: run.values[name].float() for name in ("weighted_v", "hidden_states")}
    result = {"logits": logits, "first_values": run.first_values, "used": sorted(run.used), **last_inputs}
    torch.save(result, sys.argv[2])


if __name__ == "__main__":
    main()
