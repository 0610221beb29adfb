"""More of a classifier's answer than its best label."""

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from quantfleet_api.failures import Failure
from quantfleet_runtime.serving.in_process import Predictor
from tests.serving import artifacts
from tests.serving.running import tensor, tokens

SURE = 1 / (1 + np.exp(-4))


@pytest.fixture(params=[tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
def infer(request):
    triton = request.param

    def call(server, inputs, counts, **options):
        given = [
            triton.InferInput(name, value.shape, np_to_triton_dtype(value.dtype)).set_data_from_numpy(value)
            for name, value in inputs.items()
        ]
        outputs = [triton.InferRequestedOutput(name, class_count=count) for name, count in counts.items()]
        with triton.InferenceServerClient(
            server.http if triton is tritonclient.http else server.grpc
        ) as client:
            result = client.infer("model", given, outputs=outputs, **options)
        return [result.as_numpy(name).tolist() for name in counts]

    return call


def test_top_k_adds_the_best_labels_and_keeps_the_old_answer(words):
    old = words.post("/predict", json={"text": "good"}).json()
    assert old == {"label": "positive", "score": pytest.approx(SURE)}
    more = {"labels": ["positive", "negative"], "scores": pytest.approx([SURE, 1 - SURE], abs=1e-6)}
    assert words.post("/predict", json={"text": "good", "topK": 5}).json() == old | more
    many = words.post("/predict", json={"text": ["good", "bad"], "topK": 1}).json()
    assert [answer["labels"] for answer in many] == [["positive"], ["negative"]]


def test_a_picture_names_top_k_in_its_url(colours):
    answer = colours.post("/predict?topK=2", data=artifacts.picture((0, 100, 200))).json()
    assert (answer["label"], answer["labels"]) == ("blue", ["blue", "lime"])
    assert colours.post("/predict?topK=two", data=artifacts.picture("red")).status_code == 400


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", True])
def test_top_k_must_be_a_count(words, count):
    refused = words.post("/predict", json={"text": "good", "topK": count})
    assert (refused.status_code, "whole number" in refused.json()["error"]) == (400, True)


def test_top_k_is_a_parameter_of_the_protocol(words, infer):
    texts = {"text": np.array(["good", "bad"], object)}
    (labels,) = infer(words, texts, {"labels": 0}, parameters={"topK": 2})
    assert labels == [[b"positive", b"negative"], [b"negative", b"positive"]]
    assert "classification" in words.post(json=tokens(3) | {"parameters": {"topK": 1}}).json()["error"]


def test_tritons_classification_gives_value_index_and_label(words, infer):
    ids = np.array([[3], [4]])
    (logits,) = infer(words, {"input_ids": ids, "attention_mask": np.ones_like(ids)}, {"logits": 3})
    assert logits == [
        [b"2.000000:1:positive", b"-2.000000:0:negative"],
        [b"2.000000:0:negative", b"-2.000000:1:positive"],
    ]
    answers = infer(words, {"text": np.array(["good"], object)}, {"score": 1, "label": 0})
    assert answers == [[[b"0.982014:1:positive"]], [b"positive"]]


def test_any_numbers_can_be_classified_and_text_cannot(echo, infer):
    inputs = {name: artifacts.extremes(name) for name in artifacts.DTYPES}
    assert infer(echo, inputs, {"same_INT8": 2, "same_UINT8": 1}) == [
        [[b"127:1", b"-128:0"], [b"1:1", b"0:0"]],
        [[b"255:1"], [b"1:1"]],
    ]
    with pytest.raises(InferenceServerException, match="holds no numbers"):
        infer(echo, inputs, {"same_BYTES": 1})


def test_a_multi_label_model_names_every_label_that_applies_and_none_that_does_not(start, tmp_path):
    server = start(artifacts.words(tmp_path, settings={"multi_label": True, "activation": "Sigmoid"}))
    one, none = server.post("/predict", json={"text": ["good", "film"]}).json()
    assert (one["labels"], one["scores"]) == (["positive"], [one["score"]])
    assert none == {"label": "negative", "score": 0.5, "labels": [], "scores": []}
    assert len(server.post("/predict", json={"text": "film", "topK": 2}).json()["labels"]) == 2
    outputs = server.post(json={"inputs": [tensor("text", "BYTES", [2], ["good", "film"])]}).json()["outputs"]
    assert [output["name"] for output in outputs] == ["label", "score", "labels", "scores"]
    assert (outputs[2]["shape"], outputs[2]["data"]) == ([2, 1], ["positive", ""])


def test_the_python_api_takes_top_k_and_a_regression_gives_each_output(words_artifact, tmp_path):
    answer = Predictor(words_artifact, False, 0.1).predict({"text": "bad", "topK": 2})
    assert answer["labels"] == ["negative", "positive"]
    settings = {"labels": [], "quantities": ["gloom", "cheer"]}
    regression = Predictor(artifacts.words(tmp_path, settings=settings), False, 0.1)
    assert regression.predict({"text": "good"}) == {"labels": ["gloom", "cheer"], "scores": [-2, 2]}
    with pytest.raises(Failure, match="need a model that names a class"):
        regression.predict({"text": "good", "topK": 1})
