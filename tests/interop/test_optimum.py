"""`quantfleet init --from`, on configs that Optimum itself wrote."""

import json

import onnx

from tests.support.models import TEXT_LABELS


def integer_layers(path):
    graph = onnx.load(path).graph
    weights = {tensor.name for tensor in graph.initializer}
    return sum(node.op_type == "MatMulInteger" and node.input[1] in weights for node in graph.node)


def test_a_run_config_imports_and_builds_with_nothing_else(written, init, build):
    manifest, notes = init("--from", written / "run.json")
    spec = manifest["spec"]
    assert spec["calibration"] == {
        "data": {
            "uri": str(written / "reviews"),
            "columns": {"text": "words", "label": "gold"},
            "split": "train",
        },
        "method": "Percentile",
        "percentile": 99.999,
        "symmetric": False,
        "samples": 40,
    }
    assert spec["report"] == {"batchSizes": [2], "inputLengths": [8], "durationSeconds": 1, "warmupRuns": 2}
    assert [line for line in notes.splitlines() if "not carried over" in line] == [
        "note: not carried over: framework_args.opset (11); the lowest that QuantFleet exports at is 13"
    ]
    del spec["report"]["durationSeconds"]
    report = build(manifest)
    recipe = report["recipe"]["quantization"]
    assert (recipe["operatorTypes"], recipe["activationType"]) == (["Add", "MatMul"], "Int8")
    assert recipe["excludeGroups"] == ["LayerNorm", "Gelu", "Residual", "Gather", "Softmax"]
    # The folder that save_to_disk wrote numbers its classes unlike the model, and holds a cache file.
    assert sorted(TEXT_LABELS)[::-1] != list(TEXT_LABELS)
    assert report["gate"]["metric"] == "accuracy"
    assert report["gate"]["float"] > 95
    assert [report["sources"][field]["rows"] for field in ("calibration.data", "gate.data")] == [400, 400]


def test_a_dynamic_ort_config_quantizes_the_layers_that_optimum_did(written, init, build, tmp_path):
    manifest, notes = init(written / "onnx", "--from", written / "dynamic", "--data", written / "train.csv")
    assert "not carried over" not in notes
    assert build(manifest)["recipe"]["quantization"]["weightType"] == "UInt8"
    theirs = integer_layers(written / "dynamic/model_quantized.onnx")
    assert integer_layers(tmp_path / "out/model.onnx") == theirs > 0


def test_a_static_ort_config_builds_with_its_long_list_of_operators(written, init, build):
    config = written / "static/ort_config.json"
    manifest, notes = init(written / "onnx", "--from", config, "--data", written / "train.csv")
    assert "calibration.method is searched" in notes
    recipe = build(manifest)["recipe"]["quantization"]
    assert recipe["operatorTypes"] == json.loads(config.read_text())["quantization"]["operators_to_quantize"]
    assert (recipe["approach"], recipe["format"], recipe["perChannel"]) == ("Static", "QDQ", True)


def test_an_optimizers_config_gives_its_fusions_and_names_the_rest(written, init):
    manifest, notes = init(written / "onnx", "--from", written / "O3", "--data", written / "train.csv")
    assert manifest["spec"]["optimization"] == {
        "fusions": ["Attention", "SkipLayerNorm", "LayerNorm", "Gelu", "BiasGelu"]
    }
    assert [line.split()[4] for line in notes.splitlines() if "not carried over" in line] == [
        "optimization.optimization_level",
        "optimization.enable_gelu_approximation",
    ]
