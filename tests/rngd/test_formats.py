"""What a build writes for each family, as other libraries read it."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from quantfleet_runtime.core.artifact import read_info
from quantfleet_runtime.targets.rngd import fp8, scoring, streaming
from quantfleet_runtime.targets.rngd.checkpoint import Checkpoint
from quantfleet_runtime.targets.rngd.convert import convert
from quantfleet_runtime.targets.rngd.self_check import read_prompts
from quantfleet_runtime.targets.rngd.sequences import Passage
from quantfleet_runtime.targets.rngd.simulation import load_simulation
from tests.support.language_models import build, rngd_spec, tiny_artifact, tiny_model, tiny_tokenizer

FAMILIES = ("llama", "qwen3", "mistral")
BF16, F32 = torch.bfloat16, torch.float32
UP = "model.layers.1.mlp.up_proj"
TOKENS = tiny_tokenizer()("The fox hunts mice in the dark wood. The bee drinks honey under a barn.").input_ids


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return {family: tiny_artifact(tmp_path_factory.mktemp(family), family)[0] for family in FAMILIES}


def tensors_in(folder):
    return {name: t for shard in folder.glob("*.safetensors") for name, t in load_file(shard).items()}


def float_model(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=F32, **options)


@pytest.mark.parametrize(
    ("family", "beside_each_weight"),
    [
        ("qwen3", {"weight_scale_inv": (BF16, (2, 1))}),
        ("llama", {"weight_scale": (BF16, (256, 1))}),
        ("mistral", {"weight_scale": (F32, ()), "input_scale": (F32, ())}),
    ],
)
def test_tensors_have_the_names_shapes_and_types_of_furiosas_kernels(built, family, beside_each_weight):
    written, original = tensors_in(built[family] / "checkpoint"), tensors_in(built[family].parent / "model")
    assert ("lm_head.weight" in original) == (family != "qwen3")  # Whose embeddings are tied.
    original.setdefault("lm_head.weight", original["model.embed_tokens.weight"])
    linears = [name.removesuffix(".weight") for name in original if name.endswith("_proj.weight")]
    assert len(linears) == 14
    assert written.keys() == {*original, *(f"{n}.{scale}" for n in linears for scale in beside_each_weight)}
    for scale, expected in beside_each_weight.items():
        assert (written[f"{UP}.{scale}"].dtype, written[f"{UP}.{scale}"].shape) == expected
    for name, tensor in original.items():
        if name.endswith("_proj.weight"):
            assert (written[name].dtype, written[name].shape) == (torch.float8_e4m3fn, tensor.shape)
            assert written[name].float().abs().max() == 448
        else:
            assert torch.equal(written[name], tensor)
    for kept in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        given = built[family].parent / "model" / kept
        assert (built[family] / "checkpoint" / kept).read_bytes() == given.read_bytes()


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_transformers_own_loader_recovers_the_weights(built, family):
    loaded, found = float_model(built[family] / "checkpoint", output_loading_info=True)
    assert not found["missing_keys"]
    original = float_model(built[family].parent / "model")
    with torch.no_grad():
        logits = [model(torch.tensor([TOKENS])).logits for model in (loaded, original)]
    assert 0 < (logits[0] - logits[1]).norm() / logits[1].norm() < 0.05
    theirs, given = (model.get_submodule(UP).weight.float() for model in (loaded, original))
    assert 0 < (theirs - given).norm() / given.norm() < 0.04


def test_static_scales_cover_the_activations_of_the_calibration_text(built):
    folder = built["mistral"]
    written, model, seen = tensors_in(folder / "checkpoint"), float_model(folder.parent / "model"), []
    model.get_submodule(UP).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].abs().max()))
    for line in (folder.parent / "calibration.jsonl").read_text().splitlines():
        model(**tiny_tokenizer()(json.loads(line)["text"], return_tensors="pt"))
    assert float(written[f"{UP}.input_scale"]) * 448 == pytest.approx(max(seen).item(), rel=0.03)
    assert written[f"{UP}.input_scale"] == written[f"{UP.replace('up', 'gate')}.input_scale"]
    given = model.get_submodule(UP).weight
    assert (
        written[f"{UP}.weight"].float() * written[f"{UP}.weight_scale"] - given
    ).norm() < 0.04 * given.norm()
    index = json.loads((folder / "checkpoint/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == written.keys()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_streamed_scores_are_those_of_the_two_whole_models(built, family, tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "_WORDS_AT_ONCE", 100)
    monkeypatch.setattr(scoring, "_TOKENS_AT_ONCE", 7)
    monkeypatch.setattr(streaming, "_TOKENS_AT_ONCE", len(TOKENS))
    passages = [Passage(tokens=t, scored=list(range(2, len(t) - 1))) for t in (TOKENS, TOKENS[::-1])]
    given, quantized = built[family].parent / "model", built[family] / "checkpoint"
    scoring.record_reference(Checkpoint(given), "float", passages, tmp_path / "reference")
    scoring.score(Checkpoint(quantized), tmp_path / "reference", passages, tmp_path / "scores")
    scores = scoring.Scores.read(tmp_path / "scores")

    with torch.no_grad():
        before, after = (
            torch.cat([model(torch.tensor([p.tokens])).logits[0, 2:-1] for p in passages]).log_softmax(1)
            for model in (float_model(given), load_simulation(quantized))
        )
    targets = torch.tensor([token for passage in passages for token in passage.tokens[3:]])[:, None]
    assert scores.original_loss == pytest.approx(-before.gather(1, targets)[:, 0].numpy(), abs=1e-4)
    assert scores.loss == pytest.approx(-after.gather(1, targets)[:, 0].numpy(), abs=1e-4)
    assert scores.divergence == pytest.approx((before.exp() * (before - after)).sum(1).numpy(), abs=1e-5)
    assert scores.divergence.max() > 1e-4
    assert scores.original_choice.tolist() == before.argmax(1).tolist()
    assert scores.choices.tolist() == after.topk(5).indices.tolist()


def test_only_mistrals_attention_reads_keys_and_values_in_fp8(built):
    def changed_by_the_cache(family):
        model, tokens = load_simulation(built[family] / "checkpoint"), torch.tensor([TOKENS])
        simulated = model(tokens).logits
        model.set_attn_implementation("sdpa")
        return not torch.equal(simulated, model(tokens).logits)

    assert [family for family in FAMILIES if changed_by_the_cache(family)] == ["mistral"]


@pytest.mark.parametrize("family", FAMILIES)
def test_generation_reproduces_the_self_check(built, family):
    model, prompts = load_simulation(built[family] / "checkpoint"), read_prompts(built[family])
    assert len({prompt.expected[0] for prompt in prompts}) == 4
    for prompt in prompts:
        assert len(prompt.steps) > 1
        tokens = model.generate(
            torch.tensor([prompt.tokens]), max_new_tokens=len(prompt.steps), do_sample=False
        )
        assert prompt.distance(tokens[0, len(prompt.tokens) :].tolist()) == 0
        first, second = prompt.steps[0][:2]
        assert prompt.distance([second.token]) == first.probability - second.probability >= 0.49
        assert prompt.distance(prompt.expected[:-1]) == 1


def test_an_activation_beyond_its_static_scale_saturates():
    values = fp8.rounded_activations("static", torch.tensor([1.0, -1e6]), torch.tensor(0.5))
    assert values.tolist() == [1, -224]


@pytest.mark.parametrize("kind", ["block", "channel", "static"])
def test_shards_pieces_and_float32_change_no_weight(tmp_path, kind, monkeypatch):
    convert(Checkpoint(tiny_model(tmp_path / "whole", "qwen3")), kind, tmp_path / "expected")
    sharded = tiny_model(tmp_path / "sharded", "qwen3", shard_size="200KB")
    for shard in sharded.glob("*.safetensors"):
        save_file({name: tensor.float() for name, tensor in load_file(shard).items()}, shard)
    monkeypatch.setattr("quantfleet_runtime.targets.rngd.checkpoint._CHUNK_ELEMENTS", 1)
    convert(Checkpoint(sharded), kind, tmp_path / "found")
    assert len(list((tmp_path / "found").iterdir())) > 3
    expected, found = tensors_in(tmp_path / "expected"), tensors_in(tmp_path / "found")
    assert expected.keys() == found.keys()
    assert all(
        t.dtype == found[n].dtype and torch.equal(t.float(), found[n].float()) for n, t in expected.items()
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_in_the_right_format_passes_through(built, family, tmp_path):
    given, first = shutil.copytree(built[family] / "checkpoint", tmp_path / "fp8"), built[family].parent
    spec = rngd_spec(given, first / "text.jsonl", gate={"original": {"uri": str(first / "model")}})
    result = build(spec, tmp_path / "store", tmp_path / "artifact")
    assert result.summary.gate == read_info(built[family]).summary.gate
    for file in given.iterdir():
        assert (tmp_path / "artifact/checkpoint" / file.name).read_bytes() == file.read_bytes(), file.name


def test_a_shard_larger_than_the_machines_memory_is_read(tmp_path):
    """transformers 5 saves shards of up to 50 GB. This one is 512 GiB, nearly all of it a hole."""
    rows, width = 1 << 19, 1 << 19
    header = json.dumps(
        {
            "hole": {"dtype": "BF16", "shape": [rows, width], "data_offsets": [0, 2 * rows * width]},
            "last": {
                "dtype": "F32",
                "shape": [3, 2],
                "data_offsets": [2 * rows * width, 2 * rows * width + 24],
            },
        }
    ).encode()
    values = torch.arange(6.0).reshape(3, 2)
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(2 * rows * width, 1)
        file.write(values.numpy().tobytes())
    checkpoint = Checkpoint(tmp_path)
    assert [piece.tolist() for _, piece in checkpoint.rows("last", 2)] == [[[0, 1], [2, 3]], [[4, 5]]]
    assert torch.equal(checkpoint.read("last"), values)


@pytest.mark.parametrize("in_fp8", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "mistral"])
def test_a_large_shard_is_split_so_that_memory_never_holds_it(built, family, in_fp8, tmp_path, monkeypatch):
    monkeypatch.setattr("quantfleet_runtime.targets.rngd.convert._LARGEST_SHARD_BYTES", 150_000)
    first, expected = built[family].parent, tensors_in(built[family] / "checkpoint")
    calibration = {"data": {"uri": str(first / "calibration.jsonl")}, "samples": 16}
    spec = rngd_spec(
        built[family] / "checkpoint" if in_fp8 else first / "model",
        first / "text.jsonl",
        gate={"minTokens": 500, "maxTokens": 500},
        **({"calibration": calibration} if family == "mistral" else {}),
    )
    assert build(spec, tmp_path / "store", tmp_path / "artifact").cause is None
    written = tmp_path / "artifact/checkpoint"
    assert max(shard.stat().st_size for shard in written.glob("*.safetensors")) < 155_000
    places = json.loads((written / "model.safetensors.index.json").read_text())["weight_map"]
    assert places.keys() == expected.keys()
    for name, shard in places.items():
        assert torch.equal(load_file(written / shard)[name].float(), expected[name].float())
