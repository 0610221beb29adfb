"""No NPU takes part: see launch_warboy.py for what stands in for it."""

import base64
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tritonclient.grpc as triton
from onnx import TensorProto, helper, numpy_helper

from quantfleet_runtime.targets.warboy.config import COMPILED, CONFIG, FuriosaConfig
from tests.serving import artifacts
from tests.serving.artifacts import picture
from tests.serving.running import eventually, running
from tests.serving.test_processes import TWO, connected_to, front_of

pytestmark = pytest.mark.slow


@pytest.fixture
def warboy():
    python = os.environ.get("QUANTFLEET_WARBOY_PYTHON")
    if not python:
        pytest.skip("needs Furiosa's SDK: set QUANTFLEET_WARBOY_PYTHON")
    return {"python": python, "module": "launch_warboy"}


@pytest.fixture
def compiled(tmp_path):
    """An artifact whose device model takes batches of two, as uint8."""
    folder = artifacts.colours(tmp_path / "artifact", target="Warboy", fixed_batch_size=2)
    model = onnx.load(folder / "model.onnx")
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("steps", TensorProto.UINT8, [2, 3, 8, 8]))
    model.graph.initializer.append(numpy_helper.from_array(np.array(1 / 64, np.float32), "scale"))
    model.graph.node.insert(0, helper.make_node("DequantizeLinear", ["steps", "scale"], ["pixels"]))
    (folder / COMPILED).write_bytes(model.SerializeToString())
    config = {
        "calibration": {"calibrator": "Furiosa", "method": "MinMax", "symmetric": False, "samples": 1},
        "quantization": {"uint8Input": True, "uint8PixelOutputs": False, "ranges": {}},
        "compiler": {"targetNpu": "warboy-2pe", "batchSize": 2},
        "inputs": [{"name": "pixels", "dtype": "float32", "shape": [2, 3, 8, 8]}],
        "outputs": [{"name": "logits", "dtype": "float32", "shape": [2, 3]}],
        "deviceGrids": {"pixels": {"scale": 1 / 64, "zeroPoint": 0}},
    }
    (folder / CONFIG).write_text(FuriosaConfig.model_validate(config).as_json())
    return folder


def events(server):
    return [json.loads(line) for line in (server.controls / "device").read_text().splitlines()]


def test_real_furiosa_serving_with_only_its_native_module_replaced_serves_and_drains(start, compiled, warboy):
    server = start(compiled, **warboy, devices=2)
    assert events(server)[0] == {"device": "warboy(2)*2", "worker_num": 8}
    assert server.get("/v2/models/model").json()["platform"] == "furiosa_warboy"
    assert not (server.controls / "runs").exists(), "nothing ran on the CPU engine"

    # furiosa-serving has registered its own copy of these messages in the same process.
    files = np.array([picture(colour) for colour in ("red", "lime", "blue")], object)
    with triton.InferenceServerClient(server.grpc) as client:
        result = client.infer("model", [triton.InferInput("image", [3], "BYTES").set_data_from_numpy(files)])
    assert result.as_numpy("label").tolist() == [b"red", b"lime", b"blue"]

    with ThreadPoolExecutor(6) as callers:
        with server.engine("hang"):
            waiting = [callers.submit(server.post, data=picture("lime")) for _ in range(6)]
            eventually(lambda: {"in_flight": 3} in events(server))
        assert [response.result().json()["label"] for response in waiting] == ["lime"] * 6

    with server.engine("fail"):
        assert server.post(data=picture("red")).status_code == 500
        eventually(lambda: server.get("/v2/health/ready").status_code == 503)

    server.process.terminate()
    assert server.process.wait(30) == 0
    assert events(server)[-1] == {"closed": True}
    assert all(json.loads(line)["model"] == "model" for line in server.log().splitlines())


def test_real_furiosa_serving_with_only_its_native_module_replaced_names_a_busy_device(
    compiled, warboy, tmp_path
):
    (tmp_path / "busy").touch()
    with (
        pytest.raises(AssertionError, match="cannot be loaded on npu3pe0-1: device busy"),
        running(compiled, tmp_path, **warboy, env={"NPU_DEVNAME": "npu3pe0-1"}),
    ):
        pass


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"deviceGrids": {}}, r"inputs are \[\('uint8', .* has \[\('float32', "),
        ({"outputs": [{"name": "logits", "dtype": "float32", "shape": [2, 4]}]}, r"outputs are .*\[2, 3\]"),
    ],
)
def test_a_compiled_model_that_is_not_the_gated_one_is_refused(compiled, warboy, tmp_path, change, says):
    (compiled / CONFIG).write_text(json.dumps(json.loads((compiled / CONFIG).read_text()) | change))
    with pytest.raises(AssertionError, match=says), running(compiled, tmp_path, **warboy):
        pass


def test_of_two_processes_only_one_opens_the_device(start, compiled, warboy):
    server = start(compiled, **warboy, **TWO)
    images = [base64.b64encode(picture(colour)).decode() for colour in ("blue", "red", "lime")]
    with connected_to(front_of(server), server) as ask:
        answers = json.loads(ask("/predict", {"image": images})[1])
    assert [answer["label"] for answer in answers] == ["blue", "red", "lime"]
    assert sum("device" in event for event in events(server)) == 1
