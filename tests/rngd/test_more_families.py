"""Whole builds of a tiny EXAONE 4.0, Qwen3 MoE and bfloat16 Llama, held against transformers' own models."""

import pytest
import torch

from quantfleet_api.failures import Cause
from quantfleet_runtime.targets.rngd.checkpoint import Checkpoint
from quantfleet_runtime.targets.rngd.sequences import Passage
from quantfleet_runtime.targets.rngd.simulation import load_simulation
from quantfleet_runtime.targets.rngd.streaming import final_states
from tests.rngd.test_formats import TOKENS, float_model, tensors_in
from tests.support.language_models import build, damage, rngd_spec, tiny_model, write_text

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["exaone4", "qwen3_moe", "llama"])
def built(request, tmp_path_factory):
    folder, precision = tmp_path_factory.mktemp(request.param), "BF16" if request.param == "llama" else "FP8"
    spec = rngd_spec(
        tiny_model(folder / "model", request.param),
        write_text(folder / "text.jsonl"),
        gate={"minTokens": 500, "maxTokens": 500},
        rngd={"precision": precision},
    )
    result = build(spec, folder / "store", folder / "artifact")
    assert result.cause is None, result.message
    return folder, spec, precision == "FP8"


def test_only_projections_are_rounded_and_each_keeps_its_name(built):
    folder, _, in_fp8 = built
    given, written = tensors_in(folder / "model"), tensors_in(folder / "artifact/checkpoint")
    rounded = {name for name in given if in_fp8 and name.endswith("_proj.weight")}
    assert written.keys() == {*given, *(f"{name}_scale_inv" for name in rounded)}
    assert {name for name, tensor in written.items() if tensor.dtype == torch.float8_e4m3fn} == rounded
    assert all(torch.equal(written[name], given[name]) for name in given.keys() - rounded)
    assert ("quantization_config" in Checkpoint(folder / "artifact/checkpoint").config) == in_fp8


@torch.no_grad()
def test_the_gates_original_is_transformers_own_model_and_the_simulation_is_near_it(built):
    folder, _, in_fp8 = built
    tokens, passage = torch.tensor([TOKENS]), Passage(tokens=TOKENS, scored=list(range(len(TOKENS))))
    expected = float_model(folder / "model").model(tokens).last_hidden_state[0]
    streamed = final_states(Checkpoint(folder / "model"), "float", [passage])
    torch.testing.assert_close(streamed, expected, atol=1e-4, rtol=0)
    simulation = load_simulation(folder / "artifact/checkpoint")
    simulated = simulation.model(tokens).last_hidden_state[0]
    assert 1e-4 < (simulated - expected).norm() / expected.norm() < (0.1 if in_fp8 else 0.01)
    # One token at a time, through the cache, as it is served.
    written = simulation.generate(
        tokens, max_new_tokens=2, min_new_tokens=2, output_logits=True, return_dict_in_generate=True
    )
    at_once = simulation(written.sequences[:, :-1]).logits[0, -1]
    assert (written.logits[-1][0] - at_once).norm() / at_once.norm() < 0.02


def test_a_ruined_model_fails_its_gate(built):
    folder, spec, _ = built
    family = Checkpoint(folder / "model").config["model_type"]
    ruined = damage(tiny_model(folder / "ruined", family))
    assert build({**spec, "model": {"uri": str(ruined)}}, folder / "store").cause is Cause.GATE_FAILED
