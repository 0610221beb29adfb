"""skl2onnx's exports, with their rows in CSV and Parquet files as pandas saves them."""

import json

import pytest

import quantfleet
from tests.serving.running import running, tensor


def manifest_of(init, folder):
    return init(
        folder / "model.onnx", "--data", folder / "train.csv", "--gate-data", folder / "test.parquet"
    )[0]


@pytest.mark.parametrize(
    "name", ["logistic", "forest", "perceptron", "unzipped", "machine", "columns", "ridge"]
)
def test_the_gate_scores_an_estimator_as_scikit_learn_does(written, init, build, name):
    gate = build(manifest_of(init, written / name))["gate"]
    assert gate["metric"] == ("r2" if name == "ridge" else "accuracy")
    assert gate["float"] == pytest.approx(json.loads((written / "scores.json").read_text())[name], abs=0.01)


def test_a_zipmap_is_served_as_a_tensor_beside_the_label(written, init, build, tmp_path):
    build(manifest_of(init, written / "columns"))
    inputs = [
        tensor("city", "BYTES", [2, 1], ["Bern", "Köln"]),
        tensor("age", "INT64", [2, 1], [22, 47]),
        tensor("income", "FP32", [2, 1], [0, 0]),
    ]
    with running(tmp_path / "out", tmp_path / "controls") as server:
        label, scores = server.post(json={"inputs": inputs}).json()["outputs"]
    assert (label["name"], label["data"]) == ("output_label", ["setosa", "virginica"])
    assert (scores["name"], scores["shape"]) == ("output_probability", [2, 3])
    assert min(scores["data"][0], scores["data"][5]) > 0.5


def test_a_quantized_estimator_is_gated_and_compared_with_what_is_serving(written, init, build, tmp_path):
    manifest = manifest_of(init, written / "perceptron")
    manifest["spec"]["quantization"] = {"approach": "Dynamic"}
    assert build(manifest)["recipe"]["quantization"]["approach"] == "Dynamic"
    manifest["spec"]["quantization"] = {
        "approach": "Static",
        "searchSeconds": 0,
        "overrides": [{"tensor": "coefficient", "scale": [10.0], "zeroPoint": [0]}],
    }
    ruined = quantfleet.build(manifest, tmp_path / "ruined", baseline=tmp_path / "out", cache=False)
    assert not ruined.passed
    assert ruined.report["gate"]["dropPoints"] > 30
    assert ruined.report["gate"]["baseline"]["dropPoints"] > 30
