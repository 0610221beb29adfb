"""What Warboy cannot take is refused before calibration, in an environment without Furiosa's SDK."""

import math

import onnx
import pytest

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.targets import load_target
from quantfleet_runtime.targets.warboy.ranges import validated
from tests.support.small_builds import colour_model, context, graph, node


def relu(shape, opset=13, element=onnx.TensorProto.FLOAT, op_type="Relu", domain=""):
    model = graph([node("Relu", ["x"], ["y"])], {"x": shape}, {"y": shape}, opset=opset)
    model.graph.input[0].type.tensor_type.elem_type = element
    model.graph.node[0].op_type, model.graph.node[0].domain = op_type, domain
    return model


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("TextClassification", {}, "Warboy runs vision models.*target: CPU"),
        ("ImageClassification", {"quantization": {"perChannel": False}}, "quantization.perChannel"),
        ("ImageClassification", {"warboy": {"calibrator": "Furiosa"}}, "has no method Auto"),
        ("ImageClassification", {"warboy": {"uint8PixelOutputs": True}}, "scores, not pixels"),
    ],
)
def test_tasks_and_options_are_refused_with_the_reason(tmp_path, task, options, message):
    with pytest.raises(Failure, match=message):
        load_target("Warboy").check_build(context(tmp_path / "s", "Warboy", **options), task)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (relu(["n", 4], opset=14), {}, "opset 14"),
        (relu(["n", 4], element=onnx.TensorProto.INT64), {}, '"x" is int64'),
        (relu(["n", 3, "height", "width"]), {}, "fixed size on every axis"),
        (relu([1, 4]), {"batchSize": 2}, "fixed batch size of 1"),
        (relu(["n", 4], op_type="Gelu", domain="com.microsoft"), {}, "com.microsoft.Gelu"),
        (relu(["n", 4], op_type="Loop"), {}, "inside its Loop"),
        (relu(["n", 4], op_type="QuantizeLinear"), {}, "quantized already"),
        (relu(["n", 4]), {"uint8Input": True}, "warboy.uint8Input"),
        (relu(["n", 4]), {"uint8PixelOutputs": True}, "warboy.uint8PixelOutputs"),
        (relu(["n", 4]), {"pixelOutputs": ["mask"]}, 'the model has no output "mask"'),
    ],
)
def test_graphs_are_refused_with_the_reason(tmp_path, model, options, message):
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(Failure, match=message):
        load_target("Warboy").check_model(
            context(tmp_path / "s", "Warboy", warboy=options), tmp_path / "model.onnx"
        )


def test_outside_the_sdks_environment_calibration_says_how_to_install_it(tmp_path, colours):
    build = context(tmp_path / "s", "Warboy", simulate=True)
    onnx.save(colour_model(), tmp_path / "model.onnx")
    load_target("Warboy").check_model(build, tmp_path / "model.onnx")
    with pytest.raises(Failure, match="QUANTFLEET_WARBOY_PYTHON") as caught:
        load_target("Warboy").calibrate(build, colours, tmp_path / "out")
    assert caught.value.cause is Cause.TOOL_MISSING


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ({}, "has no range"),
        ({"t": (1, -1)}, "inverted"),
        ({"t": (0, math.nan)}, "not finite"),
        ({"t": (-math.inf, 0)}, "not finite"),
        ({"t": (-3.4e38, 0)}, "8 bits cannot resolve"),
    ],
)
def test_ranges_that_the_vendor_would_accept_are_refused(ranges, message):
    with pytest.raises(Failure, match=f'"t" .*{message}'):
        validated(ranges, ["t"])


def test_a_range_holds_zero_and_is_never_empty():
    ranges = validated({"high": (2, 3), "dead": (0, 0)}, ["high", "dead"])
    assert ranges["high"] == (0, 3)
    assert ranges["dead"][0] == 0 < ranges["dead"][1]
