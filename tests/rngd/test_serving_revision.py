"""A tiny Llama against the revision that is serving."""

import json
import shutil

import pytest
import yaml
from safetensors.torch import load_file, save_file

from quantfleet_api.failures import Cause
from quantfleet_runtime.store.layout import Layout
from quantfleet_runtime.targets.rngd import baseline, finish
from tests.support.language_models import TEMPLATE, build, chats, damage, rngd_spec, tiny_model, write_text

FEW = {"minTokens": 500, "maxTokens": 500}
STRICT = {"baseline": {"maxDropPoints": 1}}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    spec = rngd_spec(tiny_model(folder / "model"), write_text(folder / "text.jsonl"), gate=FEW)
    return folder, build(spec, folder / "store")


@pytest.fixture
def model(first, tmp_path):
    return shutil.copytree(first[0] / "model", tmp_path / "model")


@pytest.fixture
def second(first, model, tmp_path):
    """Builds `model` while the first version serves. Returns the result and the report."""
    shutil.copytree(first[0] / "store", tmp_path / "store")

    def run(gate, data=first[0] / "text.jsonl"):
        spec = rngd_spec(model, data, gate=FEW | gate)
        result = build(spec, tmp_path / "store", tmp_path / "artifact", baseline=first[1].digest)
        return result, json.loads((tmp_path / "artifact/report.json").read_text())

    return run


def advised(report):
    return yaml.safe_load(report["advice"][0]["yaml"])["spec"]["gate"]


def test_a_worse_model_is_refused_or_warned_about_and_the_advice_leads_on(first, model, second, tmp_path):
    damage(model, 0.01)
    result, report = second(STRICT)
    found = report["gate"]["baseline"]
    assert (result.cause, result.message) == (Cause.GATE_FAILED, found["reason"])
    assert not (tmp_path / "artifact/checkpoint").exists()
    # The first build scored the same weights on the same text, by other code.
    assert found["serving"] == pytest.approx(first[1].summary.gate.quantized, abs=0.006)
    assert found["dropPoints"] == pytest.approx(100 * (found["quantized"] / found["serving"] - 1))
    assert 1 < found["interval"]["low"] < found["dropPoints"] < found["interval"]["high"]
    assert result.summary.advice == report["advice"][0]["text"]
    assert "What to try" in (tmp_path / "artifact/report.html").read_text()

    assert second(advised(report))[0].cause is None
    result, report = second({})
    assert (result.cause, report["advice"]) == (None, [])
    assert "worse than the one before it" in result.summary.warnings[0]


def test_the_disk_holds_one_models_weights_at_a_time(model, second, monkeypatch):
    held = []

    def watch(module, name):
        function = getattr(module, name)

        def watched(checkpoint, *rest):
            scratch = checkpoint.folder.parents[1]
            held.append([path.relative_to(scratch).parts[0] for path in scratch.rglob("model*.safetensors")])
            return function(checkpoint, *rest)

        monkeypatch.setattr(module, name, watched)

    watch(baseline, "token_losses")
    watch(finish, "score")
    damage(model, 0.001)
    second({})
    assert held == [["baseline"], ["prepare"]]


def test_the_same_weights_are_not_run_twice(second, monkeypatch):
    monkeypatch.delattr(baseline, "token_losses")
    result, report = second({"baseline": {"maxDropPoints": 0}, "requireConfidence": True})
    assert (result.cause, report["gate"]["baseline"]["dropPoints"]) == (None, 0)


def test_another_tokenizer_is_not_compared(model, second):
    document = json.loads((model / "tokenizer.json").read_text())
    vocabulary = document["model"]["vocab"]
    pair = [vocabulary["Ġfox"], vocabulary["Ġowl"]]
    vocabulary["Ġowl"], vocabulary["Ġfox"] = pair
    (model / "tokenizer.json").write_text(json.dumps(document))
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name][pair] = tensors[name][pair[::-1]]
    save_file(tensors, model / "model.safetensors")

    result, report = second(STRICT)
    assert (result.cause, report["gate"]["baseline"]["compared"]) == (Cause.GATE_FAILED, False)
    assert "another tokenizer" in result.message
    result, _ = second(advised(report))
    assert result.cause is None
    assert "another tokenizer" in result.summary.warnings[0]


def test_another_chat_template_matters_only_for_chats(model, second, tmp_path):
    (model / "chat_template.jinja").write_text(TEMPLATE.replace("{{ m.content }}", " {{ m.content }}"))
    assert second({})[1]["gate"]["baseline"]["compared"]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats(40)))
    assert "another chat template" in second({}, tmp_path / "chats.jsonl")[1]["gate"]["baseline"]["reason"]


def test_weights_that_the_store_has_lost_are_no_pass(first, model, second, tmp_path):
    store = Layout(tmp_path / "store")
    store.path_of(store.manifest(first[1].digest).files["checkpoint/model.safetensors"].digest).unlink()
    damage(model, 0.001)
    result, _ = second(STRICT)
    assert result.cause is Cause.GATE_FAILED
    assert "has lost checkpoint/model.safetensors" in result.message


@pytest.mark.parametrize(
    "gate", [{"maxKLDivergence": 0, "minTop1AgreementPercent": 100}, {"maxPerplexity": 1.01}]
)
def test_advice_on_the_gates_own_limits_leads_to_a_pass(second, gate):
    result, report = second(gate)
    assert result.cause is Cause.GATE_FAILED
    assert second(gate | advised(report))[0].cause is None
