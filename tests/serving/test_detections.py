"""A detector from its manifest to boxes by REST, gRPC and the Python API."""

import base64
import json

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

import quantfleet
from tests.serving.running import running
from tests.support.detectors import COPIES, picture, png, write_detector, write_yolo_data

pytestmark = pytest.mark.slow

FILE = png(picture((192, 100), {"green": [20, 10, 120, 90]}))
EMPTY = png(picture((30, 60), {}))
TEXT = base64.b64encode(FILE).decode()


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    data = write_yolo_data(folder / "data")

    def build(name, layout="YOLOv8", baseline=None, **sections):
        spec = {
            "target": "CPU",
            "model": {"uri": write_detector(folder / f"{name}.onnx", layout)},
            "calibration": {"data": {"uri": data}, "samples": 16, "method": "MinMax"},
            "quantization": {"approach": "Static", "searchSeconds": 0},
            "gate": {"minSamples": 20},
            "report": {"batchSizes": [1]},
        }
        head = {"apiVersion": "quantfleet.dev/v1alpha1", "kind": "QuantizedModel", "metadata": {"name": name}}
        return quantfleet.build(head | {"spec": spec | sections}, folder / name, baseline=baseline)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTFLEET_CACHE", str(folder / "cache"))
        yield build


@pytest.fixture(scope="module")
def built(build):
    return build("good")


@pytest.fixture(scope="module")
def server(built, tmp_path_factory):
    with running(built.folder, tmp_path_factory.mktemp("server")) as server:
        yield server


def by_triton(client, address, **parameters):
    with client.InferenceServerClient(address) as connection:
        image = client.InferInput("image", [2], "BYTES").set_data_from_numpy(np.array([FILE, EMPTY], object))
        answer = connection.infer("model", [image], parameters=parameters)
    return [json.loads(row) for row in answer.as_numpy("detections")]


def test_every_way_in_gives_the_same_box(server, built):
    [found] = detections = server.post("/predict", data=FILE).json()["detections"]

    assert (found["label"], found["score"]) == ("green", pytest.approx(0.9, abs=0.01))
    np.testing.assert_allclose(found["box"], [20, 10, 120, 90], atol=1.5)
    assert server.post("/predict", json={"image": [TEXT]}).json() == [{"detections": detections}]
    assert by_triton(tritonclient.grpc, server.grpc) == [detections, []]
    assert by_triton(tritonclient.http, server.http) == [detections, []]
    assert quantfleet.load(built.folder).predict(image=FILE) == {"detections": detections}


@pytest.mark.parametrize(
    ("thresholds", "count"),
    [
        ({"scoreThreshold": 0.95}, 0),
        ({"overlapThreshold": 1}, COPIES),
        ({"overlapThreshold": 1.0, "scoreThreshold": 0.7}, 2),
    ],
)
def test_each_request_may_set_the_thresholds(server, built, thresholds, count):
    answers = [
        server.post("/predict", data=FILE, params=thresholds).json()["detections"],
        server.post("/predict", json={"image": TEXT, **thresholds}).json()["detections"],
        by_triton(tritonclient.grpc, server.grpc, **thresholds)[0],
        by_triton(tritonclient.grpc, server.grpc, **{name: str(n) for name, n in thresholds.items()})[0],
        by_triton(tritonclient.http, server.http, **thresholds)[0],
        quantfleet.load(built.folder).predict(image=FILE, **thresholds)["detections"],
    ]

    assert [len(answer) for answer in answers] == [count] * len(answers)


@pytest.mark.parametrize("value", ["25", "-0.1", "nan", "high"])
def test_a_threshold_that_is_no_share_is_the_callers_fault(server, value):
    response = server.post("/predict", data=FILE, params={"scoreThreshold": value})

    assert response.status_code == 400
    assert "scoreThreshold must be a number from 0 to 1" in response.json()["error"]
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*scoreThreshold"):
        by_triton(tritonclient.grpc, server.grpc, scoreThreshold=value)


def test_a_model_with_suppression_inside_answers_many_pictures(build, tmp_path):
    with running(build("suppressing", "YOLOv7").folder, tmp_path) as server:
        found = by_triton(tritonclient.grpc, server.grpc)

    assert [[one["label"] for one in row] for row in found] == [["green"], []]


def test_the_serving_detector_is_compared_by_the_names_of_its_classes(build, built, tmp_path):
    model = {"uri": write_detector(tmp_path / "m.onnx"), "labels": ["red", "blue", "green"]}

    revision = build("swapped", baseline=built.folder, model=model, gate={"minSamples": 20, "baseline": {}})

    swapped = revision.report["gate"]["baseline"]
    assert not swapped["passed"]
    assert swapped["serving"] > 95
    assert swapped["quantized"] < 40


def test_a_ruined_detector_fails_and_the_report_draws_what_changed(build):
    ruined = build("ruined", quantization={"approach": "Static", "searchSeconds": 0, "minRealRange": 1000})

    assert not ruined.passed
    assert ruined.report["gate"]["metric"] == "mAP"
    before, after = ruined.report["changedRows"][0]["drawings"]
    assert before != after
    page = (ruined.folder / "report.html").read_text()
    assert page.index(before) < page.index(after)
