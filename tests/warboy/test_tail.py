"""Builds with a float tail, with the real furiosa-optimizer and furiosa-quantizer."""

import json
import os

import numpy as np
import onnx
import pytest

from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.targets.warboy.config import read_config
from tests.serving.running import running, tensor
from tests.support import decoders
from tests.support.small_builds import prepared_colours, prepared_tensors
from tests.warboy.test_compiling import stand_in_compiler

pytestmark = pytest.mark.slow

ONE_METHOD = {"quantization": {"searchSeconds": 0}}


def prepared(folder, network):
    return prepared_tensors(folder, network(), lambda random, shape: random.integers(0, 256, shape) / 255)


def report_of(artifact):
    return json.loads((artifact / "report.json").read_text())


def operators(path):
    return {each.op_type for each in onnx.load(path).graph.node}


@pytest.mark.parametrize("network", [decoders.with_anchors, decoders.with_keypoints])
def test_a_decoder_that_fails_the_gate_on_the_npu_passes_it_on_the_host(sdk, tmp_path, network):
    model = prepared(tmp_path, network)
    assert not report_of(sdk.build(model, warboy={"cutAt": []}, **ONE_METHOD))["gate"]["passed"]
    artifact = sdk.build(model, **ONE_METHOD)
    assert report_of(artifact)["gate"]["passed"]
    assert operators(artifact / "furiosa.onnx") == {"Conv", "Relu"}
    assert "QuantizeLinear" not in operators(artifact / "tail.onnx")


def test_the_report_says_where_the_cut_is_and_its_recipe_builds_the_same_model(sdk, tmp_path):
    model = prepared(tmp_path, decoders.with_masks)
    artifact = sdk.build(model, **ONE_METHOD)
    report = report_of(artifact)
    recipe = report["recipe"]
    assert recipe["warboy"]["cutAt"] == ["weights", "prototypes", "sides", "kinds"]
    assert recipe["onHost"]["Softmax"] == 1
    assert {"opType": "Softmax", "count": 1, "arithmetic": "float"} in report["operators"]
    assert not any("host" in warning for warning in report["warnings"])
    again = sdk.build(model, calibration=recipe["calibration"], warboy=recipe["warboy"])
    assert (again / "model.onnx").read_bytes() == (artifact / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    "network",
    [decoders.with_suppression, decoders.with_best_cells, decoders.with_a_branch, decoders.at_opset_11],
)
def test_what_the_npu_cannot_take_never_reaches_furiosas_tools(sdk, tmp_path, network):
    gate = {"minAgreementPercent": 0.0, "maxClassDropPoints": 100.0}
    artifact = sdk.build(prepared(tmp_path, network), calibration={"method": "MinMax"}, gate=gate)
    assert operators(artifact / "furiosa.onnx") == {"Conv", "Relu"}
    assert network().graph.node[-1].op_type in operators(artifact / "tail.onnx")


def test_a_tail_goes_with_a_batch_size_and_with_pixels_in_and_out(sdk, tmp_path):
    net = decoders.Network()
    picture = net("Sigmoid", net.layer("features", 3), name="picture")
    sizes = net("Mul", net("Sigmoid", net.layer("features", 2, "sizes")), 640.0)
    found = net("Concat", sizes, net("Sigmoid", net.layer("features", 2, "kinds")), axis=1, name="found")
    options = {"batchSize": 3, "uint8Input": True, "pixelOutputs": [picture]}
    artifact = sdk.build(prepared(tmp_path, lambda: net.model(found, picture)), warboy=options, **ONE_METHOD)
    config = read_config(artifact)
    assert [spec.name for spec in config.head.outputs] == ["picture", "sizes", "kinds"]
    assert list(config.device_grids) == ["x", "picture"]
    assert config.outputs == OnnxEngine(artifact / "model.onnx").outputs
    assert {spec.shape[0] for spec in config.outputs} == {3}


def test_a_named_cut_follows_a_normalization_that_moved_into_the_graph(sdk, tmp_path):
    options = {"uint8Input": True, "cutAt": ["pooled"]}
    artifact = sdk.build(prepared_colours(tmp_path), warboy=options, **ONE_METHOD)
    report = report_of(artifact)
    assert report["gate"]["quantized"] == 100
    assert any("leaves 1 of the model's layers to the host" in warning for warning in report["warnings"])
    assert OnnxEngine(artifact / "model.onnx").inputs[0].dtype == "uint8"


def test_the_server_gives_the_gated_answers_from_the_devices_head_and_its_own_tail(sdk, tmp_path):
    """No NPU takes part: the simulation's head stands in for the compiled one, under furiosa-serving."""
    model, path = prepared(tmp_path / "in", decoders.with_masks), stand_in_compiler(tmp_path, 'echo > "$3"')
    artifact = sdk.build(model, path, simulate=False, warboy={"batchSize": 2}, **ONE_METHOD)
    cut = [spec.name for spec in read_config(artifact).head.outputs]
    head = onnx.utils.Extractor(onnx.load(artifact / "model.onnx")).extract_model(["x"], cut)
    (artifact / "model.enf").write_bytes(head.SerializeToString())
    rows = np.random.default_rng(1).random((2, 3, 8, 8), np.float32)
    gated = OnnxEngine(artifact / "model.onnx").run({"x": rows})

    launch = {"python": os.environ["QUANTFLEET_WARBOY_PYTHON"], "module": "launch_warboy"}
    with running(artifact, tmp_path, **launch) as server:
        request = {"inputs": [tensor("x", "FP32", list(rows.shape), rows.ravel().tolist())]}
        served = server.post(json=request).json()["outputs"]
    assert [output["name"] for output in served] == ["found", "prototypes"]
    for output in served:
        found = np.reshape(output["data"], output["shape"])
        np.testing.assert_allclose(found, gated[output["name"]], rtol=1e-4, atol=1e-4)

    (artifact / "tail.onnx").unlink()
    with pytest.raises(AssertionError, match=r"has no tail\.onnx"), running(artifact, tmp_path, **launch):
        pass
