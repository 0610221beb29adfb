"""Runs Furiosa's own kernels on the CPU, in the environment that has furiosa-torch.

python reference_worker.py JOBS RESULTS

Each job is a checkpoint's tensors and some tokens. The worker chains the kernels of a bundle as a server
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
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "num_attention_heads",
    "num_key_value_heads",
    "rms_norm_eps",
    "vocab_size",
)


def inputs_of(kernel):
    """Name, type and logical shape, from the signature of the kernel's last function."""
    signature = kernel.dsl[kernel.dsl.rindex("\ndef ") :].partition(") ->")[0]
    axes = dict(re.findall(r"(\w+)=(\d+)", signature))
    for name, kind in re.findall(r"^ +(\w+): (.*/\w+.*?),?$", signature, re.MULTILINE):
        shape = re.findall(r"\[([\w, ]*)\]", kind)[-1].split(", ")
        yield name, TYPES[re.search(r"[\])]/(\w+)", kind)[1]], [int(axes[axis]) for axis in shape]


class Run:
    def __init__(self, config, tensors, tokens, rope_table):
        self.config, self.tensors, self.used = config, tensors, set()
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
        count, layers = len(self.values["input_ids"]), self.config["num_hidden_layers"]
        values = self.values
        values["query"], values["hidden_states"] = self.call("first_tokenwise", 0, count, count)
        self.first_values = values["v_cache"].float().flatten(1)
        for layer in range(1, layers + 1):
            (values["weighted_v"],) = self.call("full_attention", layer, 1, count, count, count)
            if layer < layers:
                values["query"], values["hidden_states"] = self.call("mid_tokenwise", layer, count, count)
        return self.call("last_tokenwise_with_lm_head", layers, count)[0].float()

    def call(self, kind, layer, *sizes):
        """A kernel finishes the layer before `layer`, and starts `layer`."""
        family = self.config["model_type"]
        entry = getattr(importlib.import_module(f"furiosa.kernels.{family}"), f"{ENTRIES[family]}_{kind}")
        kernel = entry(*sizes, hf_config_overrides={key: self.config[key] for key in SHAPE})
        arguments = []
        for name, dtype, shape in inputs_of(kernel):
            if name.endswith("_cache") and kind != "full_attention":
                self.values[name] = torch.zeros(shape, dtype=dtype)
            tensor = self.values[name] if name in self.values else self.weight(name, layer)
            sizes_above_one = [[size for size in found if size != 1] for found in (tensor.shape, shape)]
            assert tensor.dtype == dtype, f"{name} is {tensor.dtype}, not {dtype}"
            assert sizes_above_one[0] == sizes_above_one[1], f"{name} is {tensor.shape}, not {shape}"
            arguments.append(tensor.view(shape))
        return TclModule(kernel)(*arguments)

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
    results = {}
    for name, job in torch.load(sys.argv[1]).items():
        run = Run(**job)
        results[name] = {"logits": run.logits(), "first_values": run.first_values, "used": sorted(run.used)}
    torch.save(results, sys.argv[2])


if __name__ == "__main__":
    main()
