"""Reading a repository of Furiosa. The mirror and the bundles stand in, and so does fxb unless marked."""

import json
import zipfile

import pytest

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.schema import LOCAL
from quantfleet_api.spec.data import Source
from quantfleet_api.spec.rngd import Rngd
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.targets.rngd.fxb import Fxb, require_fxb
from quantfleet_runtime.targets.rngd.repository import Repository
from tests.rngd.kernels.mirror import REPOSITORY
from tests.rngd.kernels.repositories import EMBEDDER, GPT_OSS, RERANKER, repository
from tests.support.folders import write
from tests.support.fxb import real_fxb, write_bundle
from tests.support.llm_configs import QWEN3

INDEX = "model.safetensors.index.json"
CLASSIFIER = {**GPT_OSS, "architectures": ["XLMRobertaForSequenceClassification"]}


@pytest.fixture
def read(mirror, stand_in, tmp_path):
    def run(changes=None, uri=f"hf://{REPOSITORY}", options=None, **more):
        mirror.files = repository(tmp_path, changes, **more)
        access = Access(tmp_path, local_root=tmp_path)
        found = Repository(Source.model_validate({"uri": uri}), access, "2026.4.0")
        kernels = found.kernels(Rngd.model_validate(options or {}, context=LOCAL), require_fxb())
        return found, kernels, found.pin()

    return run


def test_it_takes_what_the_engine_reads_unchanged_and_fetches_no_code_or_pickle(read, mirror):
    kept = {"LICENSE": b"terms", "preprocessor_config.json": b"{ }", "2_Dense/model.safetensors": b"x"}
    left = ("modeling.py", "pytorch_model.bin", "original/model.safetensors", "consolidated.safetensors")
    found, kernels, pin = read({**kept, **dict.fromkeys(left, b"x")}, elements=32)
    files = {str(p.relative_to(found.folder)): p.read_bytes() for p in found.folder.rglob("*") if p.is_file()}
    assert files == {n: c for n, c in mirror.files.items() if n not in (*left, "model-2.fxb")}
    assert not [seen.path for seen in mirror.server.seen if seen.path.endswith(left)]
    assert kernels.bundle.tensor_parallel_size == 32
    assert (pin.uri, pin.content) == (f"hf://{REPOSITORY}@v2026.4", mirror.commit)


def test_main_stands_in_for_the_releases_tag_but_not_for_a_named_revision(read, mirror):
    mirror.revision = "main"
    assert read()[2].uri == f"hf://{REPOSITORY}"
    with pytest.raises(Failure, match=r'no revision "v2026\.4"'):
        read(uri=f"hf://{REPOSITORY}@v2026.4")


def test_an_outage_does_not_turn_to_main(read, mirror):
    mirror.status = 503
    with pytest.raises(Failure) as raised:
        read()
    assert raised.value.cause is Cause.SOURCE_UNAVAILABLE
    assert not [seen for seen in mirror.server.seen if seen.path.endswith("/main")]


@pytest.mark.parametrize(
    ("changes", "task"),
    [
        ({}, "TextGeneration"),
        ({"chat_template.jinja": None, "tokenizer_config.json": {"chat_template": "x"}}, "TextGeneration"),
        ({"config.json": {"text_config": GPT_OSS}}, "TextGeneration"),
        (EMBEDDER, "Embedding"),
        (RERANKER, "Reranking"),
        ({"config.json": {**CLASSIFIER, "id2label": {"0": "LABEL_0"}}}, "Reranking"),
    ],
)
def test_the_task_is_the_one_that_furiosa_llm_would_serve(read, changes, task):
    assert read(changes)[0].task == task


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({"model-2.fxb": None}, {}, r"holds no \.fxb file.*rngd\.kernels"),
        ({"model-2.fxb": b"version https://git-lfs"}, {}, "is not a bundle"),
        ({"model.safetensors": None, "pytorch_model.bin": b"x"}, {}, r"has no model\.safetensors"),
        ({"tokenizer.json": None}, {}, r"has no tokenizer\.json"),
        ({"chat_template.jinja": None}, {}, "no chat template"),
        ({"adapter_model.safetensors": b"x"}, {}, "LoRA adapter"),
        ({"config.json": b"<html>"}, {}, "not valid JSON"),
        ({"config.json": {"text_config": 3}}, {}, "no max_position_embeddings"),
        ({INDEX: {"weight_map": {"a": "../b.safetensors"}}}, {}, r"lacks .*b\.safetensors"),
        ({INDEX: {"weight_map": []}}, {}, "no weight_map"),
        ({}, {"tensorParallelSize": 16}, r"size of 8; remove rngd\.tensorParallelSize"),
        ({}, {"maxModelLength": 4097}, r"takes 4096 tokens.*lower rngd\.maxModelLength"),
    ],
)
def test_what_cannot_be_served_is_refused_before_the_weights_are_fetched(
    read, mirror, changes, options, words
):
    with pytest.raises(Failure, match=words):
        read(changes, options=options, context=4096)
    assert "model.safetensors" not in mirror.downloads()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model.safetensors": b"version https://git-lfs.github.com"}, "git lfs pull"),
        ({INDEX: {"weight_map": {"scales": "model.safetensors"}}}, "shards lack .*scales"),
    ],
)
def test_damaged_weights_are_refused(read, changes, words):
    with pytest.raises(Failure, match=words):
        read(changes)


def test_the_newest_bundle_of_this_compiler_is_taken(read, stand_in, tmp_path):
    other = write_bundle(tmp_path / "other", GPT_OSS).read_bytes()
    stale = "echo 'local  1 MiB  2026.5.0 (0a1b2c) — stale  x.fxb'; exit"
    stand_in.before("check", f'case $(readlink named.fxb) in *"$(cat "$here/stale")") {stale} ;; esac')
    (named := tmp_path / "named").mkdir()
    for name in ("m-1.fxb", "m-2.fxb", "m-3.fxb"):
        (named / name).write_bytes(other)
    stand_in.path.with_name("stale").write_text("m-3.fxb")
    _, kernels, _ = read(options={"kernels": {"uri": str(named)}})
    assert (kernels.file.name, kernels.pin.uri) == ("m-2.fxb", str(named))
    with pytest.raises(Failure, match=r"rngd\.kernels: m-3\.fxb comes from the compiler 2026\.5\.0"):
        read(options={"kernels": {"uri": str(named / "m-3.fxb")}})


def _bundle_for_fxb(path, architecture, compiler):
    """The least that the real fxb takes for a bundle. It has no kernels."""
    keys = (
        *("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "head_dim"),
        *("num_key_value_heads", "vocab_size", "max_position_embeddings", "rms_norm_eps", "rope_scaling"),
    )
    made_by = {"version": "2026.4.0", "revision": compiler}
    manifest = {
        "format_version": 2,
        "uuid": "00000000-0000-0000-0000-000000000000",
        "created_at": "2026-01-01T00:00:00Z",
        "versions": {"furiosa_compiler": made_by, "furiosa_llm": made_by},
        "model": {"architecture": architecture, **{key: QWEN3[key] for key in keys}},
        "parallel_config": {"tensor_parallel_size": 8, "pipeline_parallel_size": 1},
        "kernels": {},
    }
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", json.dumps(manifest))


@pytest.mark.rngd
@pytest.mark.parametrize(
    ("changes", "fitting"),
    [({}, "Qwen3ForCausalLM"), (EMBEDDER, "Qwen3Model"), (RERANKER, "Qwen3ForSequenceClassification")],
)
def test_the_real_fxb_takes_only_the_bundle_of_the_task_and_the_compiler(changes, fitting, tmp_path):
    folder = write(tmp_path / "copy", repository(tmp_path, {**changes, "model-2.fxb": None}, QWEN3))
    for architecture in ("Qwen3ForCausalLM", "Qwen3Model", "Qwen3ForSequenceClassification"):
        _bundle_for_fxb(folder / f"{architecture}.fxb", architecture, "ae27d44cd8")
    _bundle_for_fxb(folder / "newer.fxb", fitting, "0123456789")
    source = Source.model_validate({"uri": str(folder)}, context=LOCAL)
    found = Repository(source, Access(tmp_path, local_root=tmp_path), None)
    assert found.kernels(Rngd(), Fxb(real_fxb())).file.stem == fitting
