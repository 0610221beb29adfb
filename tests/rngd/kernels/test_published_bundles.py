"""Furiosa's published kernels, from a mirror on loopback.

Three things stand in: the mirror for the Hub, a manifest around no real kernel for the bundle, and a script
for fxb. Qwen3-8B's own config.json goes as far as the kernels. A whole build has tiny weights in its place.
"""

import json
import re

import pytest
from huggingface_hub import constants

from quantfleet_api.spec.data import Source
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.store import open_store
from quantfleet_runtime.store.cache import StoreCache
from quantfleet_runtime.targets.rngd import families
from quantfleet_runtime.targets.rngd.bundle import Unsuitable
from quantfleet_runtime.targets.rngd.config import patched_config
from quantfleet_runtime.targets.rngd.published import take_published
from tests.rngd.kernels.mirror import REPOSITORY
from tests.support.language_models import build, rngd_spec, tiny_model, write_text
from tests.support.llm_configs import CONFIGS, LLAMA, QWEN3, QWEN3_MOE, saved_again

pytestmark = pytest.mark.usefixtures("mirror")

FINE_TUNE = saved_again({**QWEN3, "eos_token_id": [7, 8]})


@pytest.fixture
def take(plan_for, stand_in, tmp_path):
    def run(config=FINE_TUNE, model=None, **options):
        (scratch := tmp_path / "scratch").mkdir(exist_ok=True)
        source = Source.model_validate(model or {"uri": "s3://models/tuned"})
        access, cache = Access(scratch, mounts=tmp_path), StoreCache(open_store(str(tmp_path / "store")))
        (output := tmp_path / "taken").unlink(missing_ok=True)
        try:
            pin = take_published(plan_for(config, **options), source, access, cache, output)
        except Unsuitable as why:
            assert not output.exists()
            return str(why)
        finally:
            assert not list(scratch.iterdir())
        return pin, output.read_bytes()

    return run


@pytest.mark.parametrize("options", [{}, {"maxModelLength": 4096, "tensorParallelSize": 8}])
def test_a_fine_tune_of_qwen3_8b_gets_the_bundle_and_none_of_furiosas_weights(take, mirror, options):
    pin, bundle = take(**options)
    assert (pin.uri, pin.content) == (f"hf://{REPOSITORY}@v2026.4", mirror.commit)
    assert bundle == mirror.files["qwen3.fxb"]
    assert mirror.downloads() == {"config.json", "qwen3.fxb"}


def test_the_next_fine_tune_needs_no_hub(take, mirror):
    first = take()
    mirror.status = 503
    assert take(QWEN3) == first


@pytest.mark.parametrize(
    ("config", "options", "why"),
    [
        ({**QWEN3, "vocab_size": 151938}, {}, "its vocab_size is 151936, and the model's is 151938"),
        ({**QWEN3, "rms_norm_eps": 1e-5}, {}, "its rms_norm_eps is 1e-06"),
        ({**QWEN3, "tie_word_embeddings": True}, {}, "its tie_word_embeddings is false"),
        ({**QWEN3, "intermediate_size": 12416}, {"allowNearestEntry": True}, "does not list"),
        (QWEN3, {"optimizationLevel": "O0"}, "remove rngd.optimizationLevel"),
        (CONFIGS["Llama 70B"], {"tensorParallelSize": 16}, "remove rngd.tensorParallelSize"),
    ],
)
def test_no_bundle_is_downloaded_for_another_model_or_other_options(take, mirror, config, options, why):
    take()  # Nor does the store's copy pass for it.
    mirror.server.seen.clear()
    assert why in take(config, **options)
    assert "qwen3.fxb" not in mirror.downloads()


@pytest.mark.parametrize(
    ("manifest", "why"),
    [
        ({"elements": 32}, "tensor-parallel size of 32"),
        ({"context": 32768}, "set rngd.maxModelLength to 32768"),
        ({"vocab_size": 5}, "its vocab_size is 5"),
    ],
)
def test_the_bundle_itself_must_fit(take, mirror, manifest, why):
    mirror.publish(QWEN3, **manifest)
    assert why in take()


def test_a_bundle_of_another_release_is_not_taken(take, stand_in):
    take()
    stand_in.on("version", "echo 'fxb v2026.5.0 (0123456)'")
    assert 'has no revision "v2026.5"' in take()
    stand_in.on("version", "echo 'fxb v2026.4.1 (0123456)'")
    stand_in.on("check", "echo 'local  1 MiB  2026.4.0 (0a1b2c) — stale  x.fxb'")
    assert "comes from the compiler 2026.4.0" in take()


@pytest.mark.parametrize(
    ("name", "content", "why"),
    [
        ("qwen3.fxb", b"version https://git-lfs.github.com/spec/v1", "is not a bundle"),
        ("qwen3.fxb", None, "no .fxb file"),
        ("config.json", b"<html>", "could not be read"),
        ("config.json", b"[]", "could not be read"),
        ("config.json", None, 'has no "config.json"'),
    ],
)
def test_a_damaged_mirror_is_a_reason_to_compile_and_is_not_remembered(take, mirror, name, content, why):
    mirror.files = {n: c for n, c in {**mirror.files, name: content}.items() if c}
    assert why in take()
    mirror.publish(QWEN3)
    assert take()[1] == mirror.files["qwen3.fxb"]


def test_each_repository_of_a_size_is_tried_and_the_experts_must_match(take, mirror):
    later = {**QWEN3_MOE, "max_position_embeddings": 262_144}
    mirror.repository = "furiosa-ai/Qwen3-30B-A3B-Instruct-2507-FP8"
    mirror.publish(later, elements=16)
    assert mirror.repository in take(saved_again(later))[0].uri
    assert "its num_experts_per_tok is 8" in take({**later, "num_experts_per_tok": 4})


def test_a_bfloat16_model_takes_only_bfloat16_kernels(take, mirror, stand_in):
    mirror.repository = "furiosa-ai/Llama-3.1-8B-Instruct"
    mirror.publish(LLAMA, bfloat16=True)
    stand_in.on("dry-run", "true")
    assert "has kernels for FP8 weights" in take(LLAMA, precision="BF16")
    stand_in.on("inspect", "echo '[0] size=512  dtype=bf16'")
    assert take(LLAMA, precision="BF16")[1] == mirror.files["qwen3.fxb"]


def test_offline_mode_asks_no_one(take, mirror, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "could not be read" in take()
    assert not mirror.server.seen


@pytest.mark.parametrize(("uri", "sent"), [("hf://acme/tuned", "Bearer sesame"), ("s3://models/tuned", None)])
def test_only_a_secret_for_the_hub_goes_to_the_hub(take, mirror, tmp_path, uri, sent):
    (tmp_path / "secret/mine").mkdir(parents=True)
    (tmp_path / "secret/mine/token").write_text("sesame")
    take(model={"uri": uri, "secretRef": {"name": "mine"}})
    assert {seen.headers["Authorization"] for seen in mirror.server.seen} == {sent}


@pytest.mark.slow
def test_a_build_compiles_only_while_the_mirror_is_down(mirror, stand_in, tmp_path, monkeypatch):
    model = tiny_model(tmp_path / "model", "qwen3")
    config = json.loads((model / "config.json").read_text())
    as_8b = families.QWEN3.listed_size(QWEN3)
    monkeypatch.setattr(families.Family, "listed_size", lambda *_: as_8b)
    mirror.publish(config)
    compiled = stand_in.compiles(patched_config(config)).read_bytes()
    spec = rngd_spec(model, write_text(tmp_path / "text.jsonl"), gate={"minTokens": 500, "maxTokens": 500})

    def built(name, simulate=False):
        result = build(spec, tmp_path / f"{name}-store", tmp_path / name, simulate=simulate)
        assert result.cause is None, result.message
        return json.loads((tmp_path / name / "report.json").read_text())

    built("simulated", simulate=True)
    assert not mirror.server.seen

    assert built("taken")["sources"]["published kernels"]["content"] == mirror.commit
    assert (tmp_path / "taken/kernels.fxb").read_bytes() == mirror.files["qwen3.fxb"] != compiled
    assert not stand_in.calls("build")

    mirror.server.shutdown()
    mirror.server.server_close()
    assert re.search("must be compiled.*HF_ENDPOINT", " ".join(built("compiled")["warnings"]))
    assert (tmp_path / "compiled/kernels.fxb").read_bytes() == compiled
