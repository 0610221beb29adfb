"""Our checkpoints and our simulation, against Furiosa's own kernels interpreted on the CPU."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from hack.environments import RNGD_REFERENCE
from quantfleet_runtime.targets.rngd import fp8
from quantfleet_runtime.targets.rngd.checkpoint import Checkpoint, shard_name, write_shard
from quantfleet_runtime.targets.rngd.config import patched_config
from quantfleet_runtime.targets.rngd.convert import convert
from quantfleet_runtime.targets.rngd.families import family_of
from quantfleet_runtime.targets.rngd.sequences import Passage
from quantfleet_runtime.targets.rngd.simulation import load_simulation
from quantfleet_runtime.targets.rngd.streaming import input_scales
from tests.support.llm_configs import LLAMA, MISTRAL, QWEN3

pytestmark = pytest.mark.rngd

SMALL = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 16384,  # The kernels pad any other.
    "max_position_embeddings": 16384,
}
TOKENS = torch.arange(32) * 31


def float_model(config, folder):
    """Each row, block and norm has a size of its own, so that a scale in the wrong place shows."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(config))))
    for weight in model.parameters():
        weight.data *= torch.empty(len(weight), *[1] * (weight.ndim - 1)).uniform_(0.5, 1.5)
        if weight.ndim == 2:
            blocks = torch.empty([size // 128 for size in weight.shape]).uniform_(0.5, 1.5)
            weight.data *= blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)
    model.bfloat16().save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def quantized(source, folder):
    config = patched_config(json.loads((source / "config.json").read_text()))
    kind = family_of(config).format
    convert(Checkpoint(source), kind, folder)
    (folder / "config.json").write_text(json.dumps(config))
    if kind == "static":
        scales = input_scales(Checkpoint(folder), [Passage(tokens=TOKENS.tolist(), scored=[])])
        write_shard(scales, folder / shard_name(2, 2))
    return config, {
        name: t.clone() for file in folder.glob("*.safetensors") for name, t in load_file(file).items()
    }


def rope_table(model):
    angles = torch.arange(SMALL["max_position_embeddings"])[:, None] * model.model.rotary_emb.inv_freq
    rotations = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1)
    return rotations.unflatten(-1, (2, 2)).bfloat16()


@pytest.fixture(scope="module", params=[QWEN3, LLAMA, MISTRAL], ids=["block", "channel", "static"])
def run(request, tmp_path_factory):
    python = RNGD_REFERENCE / "bin/python"
    if not python.exists():
        pytest.skip("needs furiosa-torch, which `make test-rngd` installs")
    folder = tmp_path_factory.mktemp("reference")
    original = float_model({**request.param, **SMALL}, folder / "float")
    config, tensors = quantized(folder / "float", folder / "fp8")
    simulation = load_simulation(folder / "fp8")
    job = {"config": config, "tensors": tensors, "tokens": TOKENS, "rope_table": rope_table(simulation)}
    torch.save(job, folder / "job.pt")
    worker = [
        python,
        Path(__file__).with_name("reference_worker.py"),
        folder / "job.pt",
        folder / "result.pt",
    ]
    subprocess.run(worker, env={**os.environ, "PYTHONPATH": ""}, check=True)
    return {**job, **torch.load(folder / "result.pt"), "original": original, "simulation": simulation}


def distance(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


def bf16(values):
    return values.bfloat16().float()


def test_the_kernels_take_every_tensor_that_we_write_in_its_type_and_shape(run):
    """The worker has stopped at any that they miss or cannot take."""
    shared = [name for name in run["tensors"] if re.search(r"(k|v|up)_proj\.input_scale", name)]
    assert sorted(run["tensors"].keys() - shared) == run["used"]


@torch.no_grad()
def test_the_cached_values_are_the_kernels_bit_for_bit(run):
    """All but a few. For a cache in FP8 the kernel rounds once, and the simulation through bfloat16."""
    in_fp8 = family_of(run["config"]).fp8_kv_cache

    def equal_share(model):
        layer = model.model.layers[0]
        values = layer.self_attn.v_proj(layer.input_layernorm(model.model.embed_tokens(TOKENS)))
        return float(
            ((fp8.rounded(values) if in_fp8 else bf16(values)) == run["first_values"]).float().mean()
        )

    assert equal_share(run["simulation"]) > (0.95 if in_fp8 else 0.999)
    assert equal_share(run["original"]) < 0.8


@torch.no_grad()
def test_the_second_half_of_a_layer_matches(run):
    """From the kernels' own inputs, and rounded between the projections as they round."""

    def logits(model):
        layer = model.model.layers[-1]
        states = bf16(run["hidden_states"] + layer.self_attn.o_proj(run["weighted_v"]))
        mlp, normed = layer.mlp, layer.post_attention_layernorm(states)
        states = bf16(states + mlp.down_proj(bf16(mlp.act_fn(mlp.gate_proj(normed))) * mlp.up_proj(normed)))
        return bf16(model.lm_head(bf16(model.model.norm(states))))

    simulated, original = (distance(logits(run[m]), run["logits"]) for m in ("simulation", "original"))
    assert simulated < original / 10


@torch.no_grad()
def test_the_whole_simulation_loses_as_much_as_the_kernels_do(run):
    """Not their very logits: the last bit of a bfloat16 decides some FP8 roundings, and those spread."""
    simulated, original = (run[model](TOKENS[None]).logits[0] for model in ("simulation", "original"))
    assert distance(simulated, original) == pytest.approx(distance(run["logits"], original), rel=0.1)
    assert distance(simulated, run["logits"]) < 0.75 * distance(original, run["logits"])
