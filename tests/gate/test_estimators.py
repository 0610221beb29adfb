"""Graphs in the form that skl2onnx writes, built from tables."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import quantfleet
from quantfleet_api.failures import Failure

FLATTENED = {
    "approach": "Static",
    "searchSeconds": 0,
    "operatorTypes": ["MatMul", "Add"],
    "overrides": [{"tensor": "logits", "min": -0.05, "max": 0.05}],
}


def save_classifier(path, imputes):
    weights = {"weights": np.float32([[-2, 2], [-2, 2]]), "bias": np.float32([0.01, -0.01])}
    ml = {"domain": "ai.onnx.ml"}
    nodes = [
        helper.make_node(
            "Imputer", ["X"], ["x"], imputed_value_floats=[0.0], replaced_value_float=np.nan, **ml
        )
        if imputes
        else helper.make_node("Identity", ["X"], ["x"]),
        helper.make_node("MatMul", ["x", "weights"], ["product"]),
        helper.make_node("Add", ["product", "bias"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["probabilities"]),
        helper.make_node("ArgMax", ["probabilities"], ["best"], axis=1),
        helper.make_node("ArrayFeatureExtractor", ["classes", "best"], ["picked"], **ml),
        helper.make_node("Reshape", ["picked", "flat"], ["label"]),
    ]
    weights |= {"classes": np.int64([0, 1]), "flat": np.int64([-1])}
    graph = helper.make_graph(
        nodes,
        "classifier",
        [helper.make_tensor_value_info("X", TensorProto.FLOAT, [None, 2])],
        [
            helper.make_tensor_value_info("label", TensorProto.INT64, [None]),
            helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, [None, 2]),
        ],
        [numpy_helper.from_array(values, name) for name, values in weights.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


@pytest.fixture
def build(tmp_path):
    def run(quantization, gate=None, imputes=False, gaps=False):
        save_classifier(tmp_path / "model.onnx", imputes)
        random, lines = np.random.default_rng(0), ["a,b,target"]
        for row in range(400):
            a, b = random.uniform(0.2, 2, 2) * (1 if row % 2 else -1)
            lines.append(f"{a},{'' if gaps and row % 5 == 0 else b},{row % 2}")
        (tmp_path / "rows.csv").write_text("\n".join(lines))
        spec = {
            "target": "CPU",
            "model": {"uri": str(tmp_path / "model.onnx")},
            "calibration": {"data": {"uri": str(tmp_path / "rows.csv")}, "samples": 32},
            "quantization": quantization,
            "gate": gate or {},
            "report": {"batchSizes": [1]},
        }
        manifest = {"apiVersion": "quantfleet.dev/v1alpha1", "kind": "QuantizedModel", "spec": spec}
        return quantfleet.build(manifest | {"metadata": {"name": "m"}}, tmp_path / "out", cache=False)

    return run


def test_scores_that_all_become_a_half_fail_though_every_label_stays(build):
    result = build(FLATTENED)
    gate = result.report["gate"]
    assert (gate["metric"], gate["quantized"], result.passed) == ("accuracy", 100, False)
    assert [(output["name"], output["result"]) for output in gate["outputs"]] == [("probabilities", "failed")]


def test_a_classifier_can_be_gated_on_output_similarity_as_any_graph_of_tensors(build):
    gate = build(FLATTENED, {"metric": "outputSimilarity"}).report["gate"]
    assert (gate["metric"], gate["quantized"] < 60) == ("outputSimilarity", True)


@pytest.mark.parametrize("approach", ["Static", "Dynamic"])
def test_rows_with_missing_values_are_scored_where_the_model_fills_them_in(build, approach):
    result = build({"approach": approach, "searchSeconds": 0}, imputes=True, gaps=True)
    assert (result.passed, result.report["gate"]["float"]) == (True, 100)
    assert not any("unreadable" in warning for warning in result.report["warnings"])


def test_missing_values_are_refused_where_it_does_not(build):
    with pytest.raises(Failure, match=r'80 of 400 rows are unreadable .* column "b" is empty'):
        build({"approach": "None"}, gaps=True)
