"""Whole builds of a tiny Llama: what passes, what fails, what is refused, and what is not done twice."""

import json
import logging
import shutil

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from quantfleet_api.failures import Cause
from quantfleet_api.jobs import JobRequest
from quantfleet_api.spec.gate import Gate
from quantfleet_cli.main import main
from quantfleet_runtime.sources.local import LocalTree
from quantfleet_runtime.stages.pipeline import run_stage
from quantfleet_runtime.store import open_store
from quantfleet_runtime.targets.rngd.scoring import Scores
from quantfleet_runtime.targets.rngd.verdict import judge
from tests.support.fxb import StandIn, write_bundle
from tests.support.language_models import build, damage, rngd_spec, tiny_artifact, tiny_model, write_text
from tests.support.registry import running_registry

FEW = {"minTokens": 500, "maxTokens": 500}
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    return folder, tiny_artifact(folder)[1]


@pytest.fixture
def registry(tmp_path):
    with running_registry(tmp_path / "registry") as host:
        yield host


@pytest.fixture
def model(first, tmp_path):
    return shutil.copytree(first[0] / "model", tmp_path / "model")


@pytest.fixture
def in_fp8(first, tmp_path):
    return shutil.copytree(first[0] / "artifact/checkpoint", tmp_path / "fp8")


@pytest.fixture
def attempt(first, tmp_path):
    def run(model, gate=None, **sections):
        spec = rngd_spec(model, first[0] / "text.jsonl", gate={**FEW, **(gate or {})}, **sections)
        return build(spec, tmp_path / "store", tmp_path / "artifact")

    return run


def edit_tensors(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


def assert_failed(result, tmp_path, words):
    assert (result.cause, result.summary.gate.passed) == (Cause.GATE_FAILED, False)
    assert words in result.message
    assert {file.name for file in (tmp_path / "artifact").iterdir()} == {
        "artifact.json",
        "report.json",
        "report.html",
    }
    assert "Failed the gate" in (tmp_path / "artifact/report.html").read_text()
    json.loads((tmp_path / "artifact/report.json").read_text(), parse_constant=pytest.fail)


def test_a_sound_model_passes_and_its_report_has_the_intervals(first):
    gate = json.loads((first[0] / "artifact/report.json").read_text())["gate"]
    assert gate["passed"]
    assert gate["tokens"] > 4096
    assert (
        0 < gate["klDivergence"]["low"] < gate["klDivergence"]["value"] < gate["klDivergence"]["high"] < 0.01
    )
    assert "Passed the gate" in (first[0] / "artifact/report.html").read_text()


def test_the_same_manifest_gives_the_same_digest_in_an_empty_store(first, tmp_path):
    spec = rngd_spec(first[0] / "model", first[0] / "text.jsonl")
    assert build(spec, tmp_path / "store").digest == first[1]


def test_the_float_weights_never_enter_the_store(first):
    weights = load_file(first[0] / "model/model.safetensors")[UP].view(torch.uint8).numpy().tobytes()
    assert not any(weights in blob.read_bytes() for blob in (first[0] / "store/blobs/sha256").iterdir())


@pytest.mark.parametrize(
    ("change", "reused"),
    [({"maxKLDivergence": 0.04}, {"weights", "reference", "score"}), (FEW, {"weights"})],
)
def test_a_change_of_the_gate_does_not_quantize_again(first, tmp_path, change, reused, monkeypatch):
    found = []
    monkeypatch.setattr(
        logging.getLogger("quantfleet_runtime.store.cache"), "info", lambda _, step: found.append(step)
    )
    store = shutil.copytree(first[0] / "store", tmp_path / "store")
    assert build(rngd_spec(first[0] / "model", first[0] / "text.jsonl", gate=change), store).cause is None
    assert set(found) - {"calibrate"} == reused


def test_a_model_that_misses_a_limit_leaves_only_its_report(model, attempt, tmp_path):
    assert_failed(attempt(model, {"maxKLDivergence": 0}), tmp_path, "gate.maxKLDivergence is 0")


def test_an_original_near_chance_fails_although_its_copy_agrees_with_it(model, attempt, tmp_path):
    loose = {"maxKLDivergence": 100, "minTop1AgreementPercent": 0, "maxPerplexityIncreasePercent": 1000}
    assert_failed(attempt(damage(model), loose), tmp_path, "the original model's perplexity")


def test_an_original_that_overflows_fails(model, attempt, tmp_path):
    edit_tensors(model, lambda tensors: tensors["model.norm.weight"].fill_(3e38))
    assert_failed(attempt(model), tmp_path, "computes NaN or infinity")


def test_a_model_that_fp8_ruins_fails(model, attempt, tmp_path):
    def hide_an_outlier(tensors):
        """The same function in float, but one activation now takes all of FP8's range."""
        for layer in ("model.layers.0.mlp", "model.layers.1.mlp"):
            tensors[f"{layer}.up_proj.weight"][0] *= 2.0**24
            tensors[f"{layer}.down_proj.weight"][:, 0] /= 2.0**24

    edit_tensors(model, hide_an_outlier)
    result = attempt(model)
    assert_failed(result, tmp_path, "KL divergence")
    assert result.summary.gate.float_score < 2


def test_a_damaged_fp8_checkpoint_fails_against_its_original(in_fp8, model, attempt, tmp_path):
    edit_tensors(in_fp8, lambda tensors: tensors["model.layers.0.mlp.down_proj.weight_scale"].mul_(0.1))
    assert_failed(attempt(in_fp8, {"original": {"uri": str(model)}}), tmp_path, "KL divergence")


def test_with_no_original_an_fp8_checkpoint_passes_with_a_warning_unless_it_is_broken(
    in_fp8, attempt, tmp_path
):
    result = attempt(in_fp8)
    assert result.cause is None
    assert "gate.original is not set" in result.summary.warnings[0]
    shutil.rmtree(tmp_path / "artifact")
    assert_failed(attempt(damage(in_fp8)), tmp_path, "of a sound model")


def _pickled(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def _cut_short(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-10])


def _lost_shard(folder):
    (folder / "model.safetensors").unlink()
    next(tiny_model(folder, shard_size="300KB").glob("model-00002*")).unlink()


def _unseen_nan(tensors):
    tensors["model.embed_tokens.weight"][200, 3] = torch.nan


REFUSED = {
    "a pickle": _pickled,
    "LoRA adapter": lambda f: (f / "config.json").rename(f / "adapter_config.json"),
    "not a whole safetensors file": _cut_short,
    "git lfs pull": lambda f: (f / "model.safetensors").write_text("version https://git-lfs.github.com/spec"),
    "model-00002-of": _lost_shard,
    "config.json is not valid JSON": lambda f: (f / "config.json").write_text("{"),
    "no chat template": lambda f: (f / "chat_template.jinja").unlink(),
    "no tokenizer.json": lambda f: (f / "tokenizer.json").unlink(),
    "tokenizer cannot be loaded": lambda f: (f / "tokenizer.json").write_text("{}"),
    "vocab_size is 300": lambda f: edit_config(f, vocab_size=300),
    "already quantized (gptq)": lambda f: edit_config(f, quantization_config={"quant_method": "gptq"}),
    "where config.json calls for [512, 128]": lambda f: edit_config(f, intermediate_size=512),
    "set tie_word_embeddings to false": lambda f: edit_config(f, tie_word_embeddings=True),
    "no place for its tensors model.layers.1": lambda f: edit_config(f, num_hidden_layers=1),
    f"lack {UP}": lambda f: edit_tensors(f, lambda t: t.pop(UP)),
    "stored as I8": lambda f: edit_tensors(f, lambda t: t.update({UP: t[UP].to(torch.int8)})),
    f"{UP} holds NaN": lambda f: edit_tensors(f, lambda t: t[UP][0].fill_(torch.inf)),
    "embed_tokens.weight holds NaN": lambda f: edit_tensors(f, _unseen_nan),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_model_that_cannot_be_built_is_refused_with_the_reason(model, attempt, words):
    REFUSED[words](model)
    result = attempt(model)
    assert result.cause in (Cause.INVALID_MODEL, Cause.UNSUPPORTED_MODEL)
    assert words in result.message


def test_options_that_do_not_suit_the_model_are_refused(model, in_fp8, attempt, tmp_path):
    assert "its own original" in attempt(model, {"original": {"uri": str(model)}}).message
    assert "is quantized too" in attempt(in_fp8, {"original": {"uri": str(in_fp8)}}).message
    assert "at most 1024 tokens" in attempt(model, {"sequenceLength": 2048}).message
    assert "set calibration.data" in attempt(tiny_model(tmp_path / "mistral", "mistral")).message


def test_too_little_text_is_refused_before_the_weights_are_read(model, tmp_path):
    _cut_short(model)
    result = build(rngd_spec(model, write_text(tmp_path / "few.jsonl", 10)), tmp_path / "store")
    assert result.cause is Cause.TOO_FEW_SAMPLES
    assert "gate.minTokens is 4096" in result.message


@pytest.mark.parametrize("change", [{"model_type": "gemma2"}, {"hidden_act": "gelu"}, None])
def test_no_weights_are_fetched_for_a_model_that_is_refused(model, attempt, change, monkeypatch):
    fetched, download = [], LocalTree.download
    monkeypatch.setattr(
        LocalTree, "download", lambda tree, name: fetched.append(name) or download(tree, name)
    )
    edit_config(model, **(change or {}))
    assert attempt(model, rngd={"allowNearestEntry": bool(change)}).cause is Cause.UNSUPPORTED_MODEL
    assert fetched == ["config.json"]


def test_an_adapter_beside_the_weights_is_not_left_out_in_silence(model, attempt):
    (model / "adapter_config.json").write_text("{}")
    assert "adapter" in attempt(model).summary.warnings[0]


def test_remote_code_is_neither_run_nor_kept(model, attempt, tmp_path):
    (model / "custom.py").write_text("raise SystemExit('it ran')")
    edit_config(model, auto_map={"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"})
    assert attempt(model).cause is None
    assert not list((tmp_path / "artifact").rglob("*.py"))


@pytest.fixture
def for_devices(model, first, tmp_path, monkeypatch):
    """Builds that are not simulated, with a stand-in for Furiosa's compiler."""
    fxb = StandIn(tmp_path / "fxb")
    monkeypatch.setenv("QUANTFLEET_FXB", str(fxb.path))
    config = json.loads((first[0] / "artifact/checkpoint/config.json").read_text())
    bundle = write_bundle(fxb.path.with_name("compiled.fxb"), config)

    def run(gate=None, **sections):
        spec = rngd_spec(model, first[0] / "text.jsonl", gate={**FEW, **(gate or {})}, **sections)
        return build(spec, tmp_path / "store", tmp_path / "artifact", simulate=False)

    return run, fxb, bundle


def test_a_retried_compile_runs_neither_model_again(for_devices, tmp_path, monkeypatch):
    run, fxb, bundle = for_devices
    working = fxb.path.with_name("build.sh").read_text()
    fxb.on("build", "exit 1")
    assert run({"maxKLDivergence": 0}).cause is Cause.GATE_FAILED
    assert run().cause is Cause.COMPILE_FAILED
    fxb.on("build", working)
    monkeypatch.delattr("quantfleet_runtime.targets.rngd.scoring.final_states")
    result = run()
    assert (result.cause, result.summary.simulation_only) == (None, False)
    assert result.summary.language_model.release == "2026.4.0"
    assert (tmp_path / "artifact/kernels.fxb").read_bytes() == bundle.read_bytes()


def test_a_named_bundle_takes_the_place_of_compiling(for_devices, tmp_path):
    run, fxb, bundle = for_devices
    fxb.on("build", "exit 1")
    assert run(rngd={"kernels": {"uri": str(bundle)}}).cause is None
    assert (tmp_path / "artifact/kernels.fxb").read_bytes() == bundle.read_bytes()


def scores_with(divergence):
    tokens = len(divergence)
    ones, choices = np.ones(tokens), np.zeros((tokens, 5), int)
    return Scores(ones, ones, divergence, choices[:, 0], choices, np.zeros((tokens, 5)))


def test_the_interval_allows_for_tokens_that_err_together():
    random, lengths = np.random.default_rng(0), [100] * 40
    hits = 0
    for _ in range(30):
        found = judge(
            Gate(), scores_with(random.uniform(0, 0.08, 40).repeat(100)), lengths, 1000
        ).kl_divergence
        hits += found.low < 0.04 < found.high
    assert hits >= 25  # An interval over single tokens would hold it about five times.


def test_a_narrow_pass_is_a_warning_or_with_require_confidence_a_failure():
    scores, lengths = scores_with(np.tile([0.0, 0.098], 20).repeat(100)), [100] * 40
    lenient = judge(Gate(), scores, lengths, 1000)
    assert lenient.passed
    assert "not with 95% confidence" in lenient.doubts()[0]
    assert not judge(Gate.model_validate({"requireConfidence": True}), scores, lengths, 1000).passed


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"loss": np.full(400, 1.06)}, "maxPerplexityIncreasePercent"),
        ({"original_choice": np.tile([0, 0, 0, 0, 1], 80)}, "minTop1AgreementPercent"),
    ],
)
def test_each_limit_decides_by_itself(change, field):
    verdict = judge(Gate(), Scores(**vars(scores_with(np.zeros(400))) | change), [400], 1000)
    assert not verdict.passed
    assert verdict.reason.count("gate.") == verdict.reason.count(f"gate.{field}") == 1


def test_init_writes_a_manifest_that_builds(first, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("quantfleet_cli.build.show_progress", lambda: None)
    monkeypatch.setattr("quantfleet_cli.build.signal.signal", lambda *_: None)
    data = str(first[0] / "text.jsonl")
    assert not main(["init", str(first[0] / "model"), "--data", data, "--target", "RNGD", "-o", "m.yaml"])
    spec = yaml.safe_load((tmp_path / "m.yaml").read_text())["spec"]
    assert (spec["gate"]["data"], spec["gate"]["maxKLDivergence"]) == ({"uri": data}, 0.05)
    assert not main(["build", "m.yaml", "--simulate-npus", "--no-cache", "-o", "out"])
    assert "passed: perplexity" in capsys.readouterr().out
    assert (tmp_path / "out/checkpoint/model.safetensors").is_file()


def test_another_cluster_imports_the_artifact_but_only_to_simulate(first, tmp_path, registry):
    open_store(str(first[0] / "store")).copy(first[1], open_store(f"http://{registry}/models"), "v1")
    spec = {"target": "RNGD", "artifact": {"uri": f"oci://{registry}/models@{first[1]}", "plainHttp": True}}
    simulated, real = (
        run_stage(JobRequest(stage="import", spec=spec, simulate=simulate, repository=str(tmp_path)))
        for simulate in (True, False)
    )
    assert (simulated.digest, simulated.summary.language_model.devices) == (first[1], 1)
    assert real.cause is Cause.ARTIFACT_REFUSED
