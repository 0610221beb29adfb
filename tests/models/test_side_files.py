"""The files around a model that change its answers: each is applied, or else named in a warning."""

import json

import numpy as np
import pytest
from huggingface_hub import constants
from onnx import TensorProto
from onnx.helper import make_node
from safetensors.numpy import save_file

from quantfleet_api.failures import Failure
from quantfleet_api.schema import LOCAL
from quantfleet_api.spec.model import ModelSource
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.models.files import fetch_model
from tests.support.models import write_text_data
from tests.support.preparing import ask, run_prepare, write_graph
from tests.support.training import VOCABULARY, tiny_tokenizer

RANDOM = np.random.default_rng(0)
TABLE, DENSE = RANDOM.random((len(VOCABULARY), 4), "f"), RANDOM.normal(size=(3, 4)).astype("f")
MODULES = {"Transformer": "", "Pooling": "pooling", "Dense": "layers/dense", "Normalize": "3_Normalize"}
COMMIT = "b" * 40


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def encoder(path):
    nodes = [make_node("Gather", ["table", "input_ids"], ["last_hidden_state"])]
    inputs, outputs = {"input_ids": (TensorProto.INT64, ["n", "t"])}, {"last_hidden_state": ["n", "t", 4]}
    tiny_tokenizer().save_pretrained(path.parent)
    return write_graph(path, nodes, inputs, outputs, {"table": TABLE})


def sentence_model(folder, graph):
    encoder(folder / graph)
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in MODULES.items()
    ]
    files = {
        "modules.json": modules,
        "pooling/config.json": {"pooling_mode_max_tokens": True},
        "layers/dense/config.json": {"activation_function": "torch.nn.modules.linear.Identity"},
        "sentence_roberta_config.json": {"max_seq_length": 5},
        "config_sentence_transformers.json": {"prompts": {"query": "today "}, "default_prompt_name": "query"},
    }
    write(folder, files)
    save_file({"linear.weight": DENSE}, folder / "layers/dense/model.safetensors")
    return folder


def assert_embeds_as_saved(prepared):
    ids = tiny_tokenizer()("today it was a wonderful film", truncation=True, max_length=5)["input_ids"]
    expected = DENSE @ TABLE[ids].max(axis=0)
    (answer,) = ask(prepared, {"text": "it was a wonderful film"})
    np.testing.assert_allclose(answer.outputs["embedding"], expected / np.linalg.norm(expected), atol=1e-6)
    assert not prepared.provenance().warnings


@pytest.fixture
def texts(tmp_path):
    return {"uri": write_text_data(tmp_path / "texts.csv", 30), "ignoreLabels": True}


@pytest.mark.parametrize(
    ("graph", "model"),
    [
        ("model.onnx", {"uri": "zoo/m/model.onnx"}),
        ("onnx/model.onnx", {"uri": "zoo/m/onnx/model.onnx"}),
        ("onnx/model.onnx", {"uri": "zoo/m/onnx/"}),
        ("onnx/model.onnx", {"uri": "zoo", "file": "m/onnx/model.onnx"}),
        ("model.onnx", {"uri": f"hf://acme/zoo@{COMMIT}/m/model.onnx"}),
        ("onnx/model.onnx", {"uri": f"hf://acme/zoo@{COMMIT}/m/onnx/model.onnx"}),
    ],
    ids=str,
)
def test_the_modules_apply_however_the_graph_is_named(tmp_path, texts, monkeypatch, graph, model):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    zoo = tmp_path / (f"hub/models--acme--zoo/snapshots/{COMMIT}" if "://" in model["uri"] else "zoo")
    sentence_model(zoo / "m", graph)
    (zoo / "README.md").touch()

    assert_embeds_as_saved(run_prepare(tmp_path, model, texts))


def fetched(tmp_path, uri, **fields):
    source = ModelSource.model_validate({"uri": uri, **fields}, context=LOCAL)
    return fetch_model(source, Access(tmp_path / "scratch", tmp_path, volumes=tmp_path))


def test_files_above_a_graph_are_pinned_and_never_sought_outside_its_volume(tmp_path):
    folder = sentence_model(tmp_path / "pvc/claim", "onnx/model.onnx")
    encoder(tmp_path / "pvc/onnx/model.onnx")
    write(tmp_path / "pvc", {"modules.json": []})

    files, before = fetched(tmp_path, "pvc://claim/onnx/model.onnx")
    assert files.read("pooling/config.json") == {"pooling_mode_max_tokens": True}
    write(folder, {"pooling/config.json": {"pooling_mode_cls_token": True}})

    assert fetched(tmp_path, "pvc://claim/onnx/model.onnx")[1] != before
    assert not fetched(tmp_path, "pvc://onnx/model.onnx")[0].find("modules.json")


def test_an_encoder_in_a_modules_folder_keeps_the_modules_above_it(tmp_path):
    write(tmp_path / "m", {"modules.json": [{"path": "1_Pooling", "type": "Pooling"}], "config.json": {}})
    write(tmp_path / "m/1_Pooling", {"config.json": {"pooling_mode": "cls"}})
    write(tmp_path / "m/0_Transformer", {"config.json": {"model_type": "bert"}, "model.safetensors": ""})

    files, _ = fetched(tmp_path, "m/0_Transformer")

    assert files.read("1_Pooling/config.json") == {"pooling_mode": "cls"}
    assert files.read("config.json") == {"model_type": "bert"}


def test_a_module_cannot_lie_outside_the_models_folder(tmp_path):
    encoder(tmp_path / "m/model.onnx")
    write(tmp_path / "m", {"modules.json": [{"path": "../other", "type": "Pooling"}]})

    with pytest.raises(Failure, match="needs a path inside"):
        fetched(tmp_path, "m/model.onnx")


def test_the_tokenizers_configuration_outranks_its_file_as_in_transformers(tmp_path, texts):
    from transformers import AutoTokenizer

    path = encoder(tmp_path / "m/model.onnx")
    saved = json.loads((tmp_path / "m/tokenizer_config.json").read_text())
    write(tmp_path / "m", {"tokenizer_config.json": saved | {"do_lower_case": False}})
    ids = AutoTokenizer.from_pretrained(tmp_path / "m")("FILM")["input_ids"]
    assert ids != tiny_tokenizer()("FILM")["input_ids"]

    (answer,) = ask(run_prepare(tmp_path, path, texts), {"text": "FILM"})

    np.testing.assert_allclose(answer.outputs["embedding"], TABLE[ids].mean(axis=0), atol=1e-6)


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"m/adapter_config.json": {}}, "LoRA adapter"),
        ({"modules.json": []}, "modules.json in the folder above"),
        ({"m/config_sentence_transformers.json": {"prompts": {"query": "q: "}}}, "prompts (query)"),
        ({"m/config_sentence_transformers.json": {"truncate_dim": 2}}, "truncate_dim"),
        ({"m/sentence_bert_config.json": {"tokenizer_args": {"add_eos_token": True}}}, "tokenizer_args"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_applied_to_a_graph_is_named(tmp_path, texts, files, named):
    write(tmp_path, files)

    (warning,) = run_prepare(tmp_path, encoder(tmp_path / "m/model.onnx"), texts).provenance().warnings

    assert named in warning


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("model_head.pkl", ["model_head.pkl"]),
        ("tuned/adapter_config.json", ["tuned/"]),
        ("adapter_config.json", ["has no adapter_model.safetensors"]),
        ("checkpoint-500/adapter_config.json", []),
        ("training_args.bin", []),
        ("pytorch_model.bin", []),
    ],
)
def test_what_is_left_out_beside_pytorch_weights_is_named_unless_it_has_no_effect(tmp_path, name, named):
    write(tmp_path / "m", {"config.json": {}, "model.safetensors": "never read", name: {}})

    warnings = fetched(tmp_path, "m")[0].warnings

    assert all(words in warning for words, warning in zip(named, warnings, strict=True))
