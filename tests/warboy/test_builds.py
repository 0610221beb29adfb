"""Builds with the real furiosa-optimizer and furiosa-quantizer."""

import json

import numpy as np
import onnx
import pytest
import yaml
from onnx import numpy_helper

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.artifact import read_info, require_servable
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.targets.warboy.config import read_config
from quantfleet_runtime.tasks import load_task, self_check
from quantfleet_runtime.tasks.evaluation import run_rows
from tests.support.small_builds import graph, node, pictures, prepared_colours, prepared_tensors

ANY_AGREEMENT = {"minAgreementPercent": 0.0}


def report_of(artifact):
    return json.loads((artifact / "report.json").read_text())


def vendor_metadata(artifact):
    model = onnx.load(artifact / "furiosa.onnx")
    return {entry.key.partition(".")[2]: entry.value for entry in model.metadata_props}


def vendor_ranges(artifact):
    found = yaml.safe_load(vendor_metadata(artifact)["CalibrationResult"])
    return {name: [float(end) for end in bounds] for name, bounds in found.items()}


def pass_self_check(artifact):
    engine, execution = OnnxEngine(artifact / "model.onnx"), read_info(artifact).execution
    self_check.verify(artifact, load_task(artifact / "task"), lambda t: run_rows(engine, t, execution), 1e-3)


def image_filter():
    weights = {"w": np.full((3, 3, 1, 1), 0.1) + 0.6 * np.eye(3).reshape(3, 3, 1, 1)}
    shape = ["batch", 3, 8, 8]
    return graph([node("Conv", ["x", "w"], ["y"])], {"x": shape}, {"y": shape}, weights)


@pytest.fixture(scope="module")
def auto(sdk, colours):
    return sdk.build(colours)


def test_auto_passes_on_a_simulation_and_claims_no_speedup(auto):
    report, info = report_of(auto), read_info(auto)
    assert (report["gate"]["passed"], report["gate"]["scoredOn"]) == (True, "Simulation")
    assert report["gate"]["quantized"] == report["gate"]["float"] == 100
    assert report["speedup"] is None
    assert "no NPU" in report["speedupNote"]
    assert "Quantized" not in {timing["model"] for timing in report["latency"]}
    assert (info.summary.processing_elements, info.execution.fixed_batch_size) == (2, 1)
    pass_self_check(auto)


def test_auto_keeps_the_method_closest_to_float(auto):
    candidates = report_of(auto)["search"]["candidates"]
    (chosen,) = (candidate for candidate in candidates if candidate["chosen"])
    assert len({candidate["distance"] for candidate in candidates}) > 2
    assert chosen["distance"] == min(candidate["distance"] for candidate in candidates)
    assert read_config(auto).calibration.calibrator == "QuantFleet"


def test_the_reported_recipe_builds_the_same_model_without_a_search(sdk, colours, auto):
    recipe = report_of(auto)["recipe"]
    again = sdk.build(colours, **{name: recipe[name] for name in ("calibration", "quantization", "warboy")})
    assert (again / "model.onnx").read_bytes() == (auto / "model.onnx").read_bytes()
    assert report_of(again)["search"]["candidates"] == []


def test_auto_tries_one_method_when_it_has_no_time(sdk, colours):
    artifact = sdk.build(colours, quantization={"searchSeconds": 0})
    assert len(report_of(artifact)["search"]["candidates"]) == 1


def test_a_simulated_build_is_not_compiled_and_no_real_npu_serves_it(auto):
    assert not (auto / "model.enf").exists()
    require_servable(read_info(auto), simulate=True)
    with pytest.raises(Failure, match="holds no compiled model"):
        require_servable(read_info(auto), simulate=False)


def test_the_simulation_rounds_to_the_ranges_that_the_vendor_got(auto):
    model = onnx.load(auto / "model.onnx")
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    scales = {
        n.input[0].removesuffix("/exact"): constants[n.input[1]]
        for n in model.graph.node
        if n.op_type == "QuantizeLinear"
    }
    ranges = vendor_ranges(auto)
    assert set(ranges) - set(scales) == {"c1"}  # Rounded after its Relu.
    for name, scale in scales.items():
        assert scale == pytest.approx((ranges[name][1] - ranges[name][0]) / 255, rel=1e-5)


def test_the_gate_scores_the_simulation_and_not_the_vendors_float_graph(sdk, colours):
    artifact = sdk.build(colours, calibration={"method": "Percentile", "percentile": 51.0})
    gate = report_of(artifact)["gate"]
    assert not gate["passed"]
    assert gate["quantized"] < 90 < gate["float"]
    assert {file.name for file in artifact.iterdir()} == {"artifact.json", "report.json", "report.html"}


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("method", "vendors"),
    [
        ("MinMax", "MIN_MAX"),
        ("Entropy", "ENTROPY"),
        ("Percentile", "PERCENTILE"),
        ("MSE", "MSE"),
        ("SQNR", "SQNR"),
    ],
)
def test_each_named_method_gives_the_ranges_of_furiosas_calibrator(sdk, tmp_path, method, vendors, symmetric):
    # The slow methods search both ends of a signed tensor for many seconds, and one end at once.
    slow = not symmetric and method in ("Entropy", "MSE", "SQNR")
    model = graph([node("Relu", ["x"], ["y"])], {"x": ["batch", 2048]}, {"y": ["batch", 2048]})
    prepared = prepared_tensors(tmp_path, model, lambda r, s: r.exponential(size=s) - (0 if slow else 0.5))
    percentile = {"percentile": 99.5} if method == "Percentile" else {}

    artifact = sdk.build(
        prepared, calibration={"method": method, "symmetric": symmetric, **percentile}, gate=ANY_AGREEMENT
    )

    assert any("CPU-minutes" in warning for warning in sdk.warnings) == slow
    name = f"{vendors}_{'SYM' if symmetric else 'ASYM'}"
    expected = sdk.call(
        "vendor_ranges", folder=sdk.last, prepared=prepared.folder, method=name, percentile=99.5
    )
    ranges = vendor_ranges(artifact)
    assert ranges["x"] == pytest.approx(expected["x"], rel=1e-6)
    assert (ranges["x"][0] == -ranges["x"][1]) == symmetric
    settings = read_config(artifact).calibration
    assert (settings.calibrator, settings.method, settings.symmetric) == ("Furiosa", method, symmetric)


@pytest.mark.parametrize("symmetric", [True, False])
def test_our_calibrator_can_stand_in_for_furiosas(sdk, colours, symmetric):
    calibration = {"method": "MinMax", "symmetric": symmetric}
    theirs = vendor_ranges(sdk.build(colours, calibration=calibration))
    artifact = sdk.build(colours, calibration=calibration, warboy={"calibrator": "QuantFleet"})
    assert read_config(artifact).calibration.calibrator == "QuantFleet"
    assert vendor_ranges(artifact) == {name: pytest.approx(r, abs=1e-4) for name, r in theirs.items()}


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_uint8_input_takes_raw_pixels_and_normalizes_on_the_device(sdk, tmp_path, layout):
    artifact = sdk.build(prepared_colours(tmp_path, layout=layout), warboy={"uint8Input": True})
    assert (
        onnx.load(artifact / "model.onnx").graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
    )
    assert vendor_metadata(artifact)["WithoutQuantize"] == "0"
    assert vendor_ranges(artifact)["pixels"] == [0, 255]
    assert report_of(artifact)["gate"]["quantized"] == 100

    picture = pictures(1, 9)[0].inputs
    pixels = load_task(artifact / "task").encode(picture).tensors
    assert read_config(artifact).to_device(pixels)["pixels"].dtype == np.uint8
    expected = OnnxEngine(tmp_path / "model/model.onnx").run(
        load_task(tmp_path / "model/task").encode(picture).tensors
    )
    logits = OnnxEngine(artifact / "model.onnx").run(pixels)["logits"]
    assert logits == pytest.approx(expected["logits"], abs=0.15)
    pass_self_check(artifact)


def test_an_image_to_image_model_crosses_the_bus_as_pixels(sdk, tmp_path):
    prepared = prepared_tensors(tmp_path, image_filter(), lambda r, shape: r.integers(0, 250, shape) / 255)
    artifact = sdk.build(prepared, warboy={"uint8Input": True, "uint8PixelOutputs": True})
    assert vendor_metadata(artifact)["WithoutDequantize"] == "[(0,U8,Some((0.0,1.0)))]"
    config, pixels = read_config(artifact), np.arange(192, dtype=np.uint8).reshape(1, 3, 8, 8)
    image = (pixels / 255).astype(np.float32)
    assert np.array_equal(config.to_device({"x": image})["x"], pixels)
    assert config.from_device({"y": pixels})["y"] == pytest.approx(image)
    simulated = 255 * OnnxEngine(artifact / "model.onnx").run({"x": image})["y"]
    assert simulated == pytest.approx(simulated.round(), abs=1e-3)


def test_only_the_named_outputs_become_pixels(sdk, tmp_path):
    shape, weights = ["batch", 3, 8, 8], {"w": np.full((3, 3, 1, 1), 0.3), "v": np.full((3, 3, 1, 1), -5)}
    nodes = [node("Conv", ["x", "v"], ["depth"]), node("Conv", ["x", "w"], ["y"])]
    model = graph(nodes, {"x": shape}, {"depth": shape, "y": shape}, weights)
    prepared = prepared_tensors(tmp_path, model, lambda r, shape: r.integers(0, 250, shape) / 255)
    artifact = sdk.build(prepared, warboy={"pixelOutputs": ["y"]})
    assert report_of(artifact)["gate"]["passed"]
    assert vendor_metadata(artifact)["WithoutDequantize"] == "[(1,U8,Some((0.0,1.0)))]"
    assert list(read_config(artifact).device_grids) == ["y"]


def test_pixel_outputs_that_would_be_clipped_fail_the_gate(sdk, tmp_path):
    prepared = prepared_tensors(tmp_path, image_filter(), lambda r, shape: r.uniform(0, 255, shape))
    assert report_of(sdk.build(prepared))["gate"]["passed"]
    assert not report_of(sdk.build(prepared, warboy={"uint8PixelOutputs": True}))["gate"]["passed"]


def test_the_simulation_has_the_compiled_batch_size(sdk, colours):
    artifact = sdk.build(colours, calibration={"method": "MinMax"}, warboy={"batchSize": 3})
    assert OnnxEngine(artifact / "model.onnx").inputs[0].shape == read_config(artifact).inputs[0].shape
    assert read_config(artifact).inputs[0].shape[0] == read_info(artifact).execution.fixed_batch_size == 3
    assert report_of(artifact)["gate"]["quantized"] == 100
    pass_self_check(artifact)


def test_blank_calibration_data_is_named_as_the_cause(sdk, tmp_path):
    with pytest.raises(Failure, match=r'calibration\.data: the input "x" is zero in every row'):
        sdk.build(prepared_tensors(tmp_path, image_filter(), lambda r, shape: np.zeros(shape)))


def test_a_panic_in_the_sdk_becomes_a_failure(sdk, tmp_path):
    nodes = [node("Relu", ["x"], ["dead"]), node("Add", ["x", "dead"], ["y"])]
    model = graph(nodes, {"x": ["batch", 16]}, {"y": ["batch", 16]})
    prepared = prepared_tensors(tmp_path, model, lambda r, shape: r.uniform(-1, 0, shape))
    with pytest.raises(Failure, match="PanicException") as caught:
        sdk.build(prepared, calibration={"method": "Percentile"})
    assert caught.value.cause is Cause.CALIBRATION_FAILED
    advised = sdk.build(prepared, calibration={"method": "Percentile"}, warboy={"calibrator": "QuantFleet"})
    assert report_of(advised)["gate"]["passed"]


def test_operators_that_warboy_does_not_accelerate_are_named(sdk, tmp_path):
    model = graph([node("Sin", ["x"], ["y"])], {"x": ["batch", 16]}, {"y": ["batch", 16]})
    report = report_of(sdk.build(prepared_tensors(tmp_path, model, lambda r, shape: r.uniform(size=shape))))
    assert report["operators"] == [{"opType": "Sin", "count": 1, "arithmetic": "not accelerated"}]
    assert any("does not list Sin" in warning for warning in report["warnings"])
