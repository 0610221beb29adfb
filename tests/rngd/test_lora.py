"""A language model's LoRA adapter is merged a tensor at a time, as the checkpoint is read."""

import json

import pytest
import torch
import transformers

from quantfleet_api.failures import Failure
from quantfleet_api.schema import LOCAL
from quantfleet_api.spec.data import Source
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.targets.rngd.model_files import ModelFiles
from quantfleet_runtime.targets.rngd.sequences import Passage
from quantfleet_runtime.targets.rngd.simulation import load_simulation
from quantfleet_runtime.targets.rngd.streaming import final_states
from tests.support.adapters import tuned
from tests.support.language_models import build, rngd_spec, tiny_model, tiny_tokenizer, write_text

TOKENS = tiny_tokenizer()("The fox hunts mice in the dark wood. The owl").input_ids


def given(folder, family="llama", **options):
    path = tiny_model(folder, family, **options)
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


def logits(model):
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0]


def opened(folder):
    source = Source.model_validate({"uri": str(folder)}, context=LOCAL)
    return ModelFiles(source, "model", Access(folder.parent / "scratch", folder.parent))


@pytest.mark.parametrize(
    ("family", "options", "new_tokens"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}, 0),
        ("llama", {"use_dora": True, "modules_to_save": ["lm_head", "norm"]}, 0),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}, 8),
        ("llama", {}, 8),
        ("qwen3", {"target_modules": ["embed_tokens", "q_proj"]}, 0),
        ("qwen3", {"target_modules": ["lm_head"]}, 0),
        ("qwen3", {"modules_to_save": ["embed_tokens"]}, 0),
    ],
    ids=str,
)
def test_the_checkpoint_reads_as_the_model_that_peft_tuned(tmp_path, family, options, new_tokens):
    model = given(tmp_path / "base", family)
    model.resize_token_embeddings(model.config.vocab_size + new_tokens)
    model = tuned(model, tmp_path / "adapter", 0.03, task_type="CAUSAL_LM", **options)

    checkpoint = opened(tmp_path / "adapter").checkpoint

    checkpoint.check(None)
    states = final_states(checkpoint, "float", [Passage(tokens=TOKENS, scored=list(range(len(TOKENS))))])
    torch.testing.assert_close(
        states @ checkpoint.read(checkpoint.head).float().T, logits(model), atol=1e-3, rtol=0
    )


def test_the_artifact_is_the_tuned_model_and_a_new_adapter_is_not_served_from_the_cache(tmp_path):
    model = given(tmp_path / "model", shard_size="100KB")
    before = logits(model)
    spec = rngd_spec(
        tmp_path / "model", write_text(tmp_path / "t.jsonl"), gate={"minTokens": 500, "maxTokens": 500}
    )
    assert build(spec, tmp_path / "store").cause is None
    after = logits(tuned(model, tmp_path / "model", 0.03, target_modules=["v_proj", "lm_head"]))

    result = build(spec, tmp_path / "store", tmp_path / "artifact")

    assert result.cause is None, result.message
    served = logits(load_simulation(tmp_path / "artifact/checkpoint"))
    assert (served - after).norm() < (before - after).norm() / 4


def test_another_base_is_another_model_to_the_cache(tmp_path):
    tuned(given(tmp_path / "base"), tmp_path / "adapter")
    first = opened(tmp_path / "adapter")
    identity = first.identity
    tiny_model(tmp_path / "base", "mistral")

    assert opened(tmp_path / "adapter").identity != identity
    assert first.pins["model.base"].uri == str(tmp_path / "base")


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("adapter/adapter_config.json", {"init_lora_weights": "pissa"}, "sets init_lora_weights"),
        ("base/config.json", {"quantization_config": {"quant_method": "fp8"}}, "use the float base model"),
        ("base/config.json", {"model_type": "qwen3_moe"}, "mixture of experts"),
    ],
)
def test_what_cannot_be_merged_while_streaming_is_refused(tmp_path, name, change, words):
    tuned(given(tmp_path / "base"), tmp_path / "adapter")
    (tmp_path / name).write_text(json.dumps(json.loads((tmp_path / name).read_text()) | change))

    with pytest.raises(Failure, match=words):
        opened(tmp_path / "adapter")
