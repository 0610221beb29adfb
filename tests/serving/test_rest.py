import base64
import gzip
import json

import numpy as np
import pytest

from tests.serving import artifacts
from tests.serving.artifacts import picture
from tests.serving.running import INFER, tensor, tokens


def outputs(response):
    assert response.status_code == 200, response.text
    return {output["name"]: output["data"] for output in response.json()["outputs"]}


def test_health_and_metadata_describe_the_model(words):
    assert words.get("/v2/health/live").json() == {"live": True}
    assert words.get("/v2/health/ready").json() == {"ready": True}
    assert words.get("/v2/models/model/ready").json() == {"name": "model", "ready": True}
    assert words.get("/v2").json()["extensions"] == ["binary_tensor_data", "classification"]
    metadata = words.get("/v2/models/model").json()
    assert metadata["platform"] == "onnxruntime_onnx"
    assert {"name": "text", "datatype": "BYTES", "shape": [-1]} in metadata["inputs"]
    assert {"name": "input_ids", "datatype": "INT64", "shape": [-1, -1]} in metadata["inputs"]
    assert [output["name"] for output in metadata["outputs"]] == ["label", "score", "logits"]


def test_a_simulated_npu_says_so(colours):
    metadata = colours.get("/v2/models/model").json()
    assert metadata["platform"] == "furiosa_warboy_simulated"
    assert metadata["properties"]["simulated"] == "true"


@pytest.mark.parametrize("shape", [[40], [40, 1]])
def test_texts_get_labels_in_their_order(words, shape):
    texts = ["good " * (n % 7 + 1) if n % 3 else "bad film" for n in range(40)]
    response = words.post(json={"id": "7", "inputs": [tensor("text", "BYTES", shape, texts)]})
    assert outputs(response)["label"] == ["positive" if n % 3 else "negative" for n in range(40)]
    assert outputs(response)["score"][0] == pytest.approx(1 / (1 + np.exp(-4)))
    assert (response.json()["id"], response.json()["model_version"]) == ("7", "r1")


def test_raw_tensors_get_raw_outputs(words):
    assert outputs(words.post(json=tokens(3, 3, 4))) == {"logits": [-2, 2]}


def test_only_the_requested_outputs_come_back(words):
    request = {"inputs": [tensor("text", "BYTES", [1], ["bad"])], "outputs": [{"name": "label"}]}
    assert outputs(words.post(json=request)) == {"label": ["negative"]}


@pytest.mark.parametrize(("version", "status"), [("1", 200), ("r1", 200), ("r0", 404)])
def test_a_version_is_1_or_the_revision(words, version, status):
    base = f"/v2/models/model/versions/{version}"
    responses = [words.get(base), words.get(f"{base}/ready"), words.post(f"{base}/infer", json=tokens(3))]
    assert [response.status_code for response in responses] == [status] * 3


def test_a_compressed_body_is_understood(words):
    body = gzip.compress(json.dumps(tokens(3)).encode())
    assert outputs(words.post(data=body, headers={"Content-Encoding": "gzip"})) == {"logits": [-2, 2]}


def test_images_in_json_are_base64(colours):
    images = [base64.b64encode(picture(colour)).decode() for colour in ("blue", "lime")]
    images[1] = f"data:image/png;base64,{images[1]}"
    response = colours.post(json={"inputs": [tensor("image", "BYTES", [2], images)]})
    assert outputs(response)["label"] == ["blue", "lime"]


@pytest.mark.parametrize("path", ["/predict", INFER])
def test_curl_with_json_text_gets_a_plain_answer(words, path):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    answer = words.post(path, data='{"text": "good film"}', headers=form).json()
    assert answer == {"label": "positive", "score": pytest.approx(0.982, abs=0.001)}


def test_a_client_that_offers_http2_is_answered_in_http1(words):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    assert words.post("/predict", json={"text": "bad"}, headers=offer).json()["label"] == "negative"


def test_a_list_of_texts_gets_a_list_of_answers(words):
    answers = words.post("/predict", json={"text": ["good", "film"], "textPair": "bad bad"}).json()
    assert [answer["label"] for answer in answers] == ["negative", "negative"]


def test_a_plain_text_body_is_the_text(words):
    assert (
        words.post("/predict", data="bad", headers={"Content-Type": "text/plain"}).json()["label"]
        == "negative"
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_an_image_file_is_a_body(colours, kind):
    assert colours.post("/predict", data=picture("lime", kind)).json()["label"] == "lime"


def test_plain_tensors_get_plain_tensors(words):
    request = {"input_ids": [[3, 5, 5], [4, 4, 3]], "attention_mask": [[1, 1, 1], [1, 1, 0]]}
    assert words.post("/predict", json=request).json() == {"logits": [[-2, 2], [4, -4]]}


@pytest.mark.parametrize(
    ("task", "request_body", "check"),
    [
        ("Embedding", {"text": "good"}, lambda a: a == {"embedding": [-1, 1]}),
        ("TokenClassification", {"text": "bad good"}, lambda a: [e["start"] for e in a["entities"]] == [4]),
        (
            "QuestionAnswering",
            {"question": "film", "context": "bad good bad"},
            lambda a: a["answer"] == "good",
        ),
    ],
)
def test_every_task_has_the_easy_way_in(start, tmp_path, task, request_body, check):
    server = start(artifacts.words(tmp_path, task))
    answer = server.post("/predict", json=request_body).json()
    assert check(answer), answer
    many = server.post("/predict", json={name: [text] * 3 for name, text in request_body.items()}).json()
    assert many == [answer] * 3


def test_every_route_of_the_openapi_document_exists(words):
    api = words.get("/openapi.json").json()
    assert "text" in api["components"]["schemas"]["PlainRequest"]["required"]
    page = words.get("/docs").text
    for path, item in api["paths"].items():
        url = path.replace("{version}", "1")
        response = words.post(url, json={"text": "good"}) if "post" in item else words.get(url)
        assert response.status_code == 200, path
        assert path in page
