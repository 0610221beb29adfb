"""An ONNX file is a classifier only where nothing else is likely, and the advice for the others works."""

import json

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from quantfleet_api.failures import Failure
from quantfleet_api.schema import LOCAL
from quantfleet_api.spec.model import ModelSource
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.models.files import fetch_model
from quantfleet_runtime.models.inspect import describe
from tests.support.models import write_image_data, write_text_data
from tests.support.preparing import ask, run_prepare, write_graph
from tests.support.training import VOCABULARY, tiny_tokenizer

TABLE = np.random.default_rng(0).random((len(VOCABULARY), 3), "f")
THREE = {"id2label": {"0": "a", "1": "b", "2": "c"}}


def pictures(folder, output, last="Identity"):
    nodes = [make_node("Flatten", ["x"], ["flat"]), make_node(last, ["flat"], [output])]
    write_graph(folder / "model.onnx", nodes, {"x": ["n", 3, 1, 1]}, {output: ["n", 3]})
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


def texts(folder, output, last="Identity"):
    nodes = [
        make_node("Gather", ["table", "input_ids"], ["tokens"]),
        make_node("ReduceMax", ["tokens"], ["most"], axes=[1], keepdims=0),
        make_node(last, ["most"], [output]),
    ]
    inputs = {"input_ids": (TensorProto.INT64, ["n", "t"])}
    write_graph(folder / "model.onnx", nodes, inputs, {output: ["n", 3]}, {"table": TABLE})
    tiny_tokenizer().save_pretrained(folder)
    return folder


def tokens(folder, output, width=3):
    inputs, table = {"input_ids": (TensorProto.INT64, ["n", "t"])}, np.zeros((len(VOCABULARY), width), "f")
    nodes = [make_node("Gather", ["table", "input_ids"], [output])]
    write_graph(folder / "model.onnx", nodes, inputs, {output: ["n", "t", width]}, {"table": table})
    tiny_tokenizer().save_pretrained(folder)
    return folder


def task_of(folder, files, fields):
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    source = ModelSource.model_validate({"uri": str(folder), **fields}, context=LOCAL)
    return describe(fetch_model(source, Access(folder / ".scratch", folder))[0], source).task


@pytest.mark.parametrize(
    ("make", "graph", "files", "fields", "task"),
    [
        (pictures, ["logits"], {}, {}, "ImageClassification"),
        (pictures, ["y", "Softmax"], {}, {}, "ImageClassification"),
        (pictures, ["y"], {"labels.txt": "a\nb\nc"}, {}, "ImageClassification"),
        (pictures, ["y"], {"config.json": THREE}, {}, "ImageClassification"),
        (pictures, ["y"], {}, {"image": {}}, "ImageClassification"),
        (pictures, ["features"], {}, {"labels": ["a", "b", "c"]}, "ImageClassification"),
        (texts, ["probabilities"], {}, {}, "TextClassification"),
        (texts, ["sentence_embedding"], {}, {}, "Embedding"),
        (tokens, ["logits"], {}, {}, "TokenClassification"),
        (tokens, ["last_hidden_state"], {}, {}, "Embedding"),
    ],
)
def test_a_plain_case_needs_no_task(tmp_path, make, graph, files, fields, task):
    assert task_of(make(tmp_path, *graph), files, fields) == task


@pytest.mark.parametrize(
    ("make", "graph", "files", "fields"),
    [
        (pictures, ["image_embeds"], {}, {}),
        (pictures, ["output"], {}, {}),
        (pictures, ["output", "Sigmoid"], {}, {}),
        (pictures, ["features"], {}, {"image": {}}),
        (pictures, ["y", "LpNormalization"], {}, {"image": {}}),
        (pictures, ["image_embeds"], {"labels.txt": "a\nb\nc"}, {}),
        (
            pictures,
            ["pooler_output"],
            {"config.json": {"architectures": ["ViTForImageClassification"], **THREE}},
            {},
        ),
        (texts, ["text_embeds"], {}, {}),
        (texts, ["output_0"], {"config.json": {"model_type": "bert"}}, {}),
        (tokens, ["output"], {}, {}),
        (tokens, ["logits", len(VOCABULARY)], {}, {}),
        (tokens, ["logits"], {"config.json": {"architectures": ["BertForMaskedLM"]}}, {}),
    ],
)
def test_an_output_that_could_be_something_else_needs_a_task(tmp_path, make, graph, files, fields):
    with pytest.raises(Failure, match=rf"cannot tell.*{graph[0]}.*set model\.task to .*Tensors"):
        task_of(make(tmp_path, *graph), files, fields)


@pytest.mark.parametrize("fields", [{"task": "Tensors"}, {}], ids=["as advised", "by the data alone"])
def test_arrays_serve_an_image_embedding_as_it_is(tmp_path, fields):
    np.savez(tmp_path / "rows.npz", x=np.random.default_rng(0).random((30, 3, 1, 1)))

    prepared = run_prepare(tmp_path, {"uri": pictures(tmp_path / "m", "image_embeds"), **fields}, "rows.npz")

    (answer,) = ask(prepared, {"x": np.array([1, 2, 3]).reshape(1, 3, 1, 1)})
    assert answer.detail["image_embeds"].tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("task", "fix"),
    [("Tensors", r"\.npz file.*save x as \[-1, 3, 1, 1\]"), ("Embedding", "takes text.*Tensors")],
)
def test_a_task_that_takes_no_pictures_says_what_it_takes(tmp_path, task, fix):
    model = {"uri": pictures(tmp_path / "m", "image_embeds"), "task": task}

    with pytest.raises(Failure, match=fix):
        run_prepare(tmp_path, model, write_image_data(tmp_path / "photos", 3))


def test_a_text_embedding_builds_as_advised(tmp_path):
    model = {"uri": texts(tmp_path / "m", "text_embeds"), "task": "Embedding"}

    prepared = run_prepare(tmp_path, model, write_text_data(tmp_path / "t.csv", 30))

    expected = TABLE[tiny_tokenizer()("film")["input_ids"]].max(axis=0)
    np.testing.assert_allclose(ask(prepared, {"text": "film"})[0].outputs["embedding"], expected)
