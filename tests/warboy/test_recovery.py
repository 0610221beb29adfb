"""Winning accuracy back by changing what furiosa-quantizer gets, with the real SDK."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from quantfleet_api.failures import Failure
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.targets import load_target
from quantfleet_runtime.targets.warboy.simulation import simulate
from tests.support.small_builds import context, graph, node, prepared_tensors
from tests.support.uneven import draw, uneven_network
from tests.warboy.test_builds import ANY_AGREEMENT, report_of, vendor_ranges

pytestmark = pytest.mark.slow

EVERYTHING = {"equalization": "Full", "biasCorrection": True, "learnedRounding": True, "tunedRanges": True}
NOTHING = {"equalization": "None", "biasCorrection": False, "learnedRounding": False, "tunedRanges": False}
OURS = {"calibrator": "QuantFleet"}


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    return prepared_tensors(tmp_path_factory.mktemp("uneven"), uneven_network(), draw)


@pytest.fixture(scope="module")
def auto(sdk, uneven):
    return sdk.build(uneven, gate=ANY_AGREEMENT)


def loss(artifact):
    return 100 - report_of(artifact)["gate"]["quantized"]


def stored(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def test_auto_recovers_what_no_method_can_and_says_how(sdk, uneven, auto):
    without = sdk.build(uneven, gate=ANY_AGREEMENT, quantization=NOTHING)
    assert loss(auto) < loss(without) / 3
    assert report_of(without)["recipe"]["quantization"] == NOTHING
    report = report_of(auto)
    assert report["recipe"]["quantization"]["equalization"] == "Full"
    assert "fully equalized" in report["recipe"]["name"]
    assert any("equalization added 1 depthwise" in warning for warning in report["warnings"])
    assert {use["arithmetic"] for use in report["operators"]} == {"integer"}


def test_the_advice_against_added_nodes_adds_none(sdk, uneven):
    artifact = sdk.build(uneven, gate=ANY_AGREEMENT, quantization={"equalization": "Weights"})
    assert len(onnx.load(artifact / "furiosa.onnx").graph.node) == len(uneven_network().graph.node)


def test_the_reported_recipe_gives_the_same_files_without_a_search(sdk, uneven, auto):
    recipe = {name: report_of(auto)["recipe"][name] for name in ("calibration", "quantization", "warboy")}
    again = sdk.build(uneven, gate=ANY_AGREEMENT, **recipe)
    assert (again / "model.onnx").read_bytes() == (auto / "model.onnx").read_bytes()
    assert onnx.load(again / "furiosa.onnx").graph == onnx.load(auto / "furiosa.onnx").graph
    assert report_of(again)["search"]["candidates"] == []


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize(
    "remedies", [EVERYTHING, {"equalization": "Full"}, {"biasCorrection": True}], ids=str
)
def test_the_compiler_gets_the_weights_and_ranges_that_the_gate_scored(sdk, uneven, remedies, batch_size):
    artifact = sdk.build(
        uneven,
        gate=ANY_AGREEMENT,
        calibration={"method": "MinMax"},
        quantization=remedies,
        warboy={"batchSize": batch_size, **OURS},
    )
    compiled, gated = (onnx.load(artifact / name) for name in ("furiosa.onnx", "model.onnx"))
    optimized = onnx.load(sdk.last / "calibrated" / "optimized.onnx")
    assert compiled.graph.initializer != optimized.graph.initializer
    expected = simulate(compiled, vendor_ranges(artifact))
    assert gated.graph.node == expected.graph.node
    np.testing.assert_equal(stored(gated), stored(expected))
    assert OnnxEngine(artifact / "model.onnx").inputs[0].shape[0] == batch_size


def test_learned_weights_lie_on_the_grid_so_that_rounding_them_changes_nothing(sdk, uneven):
    remedies = {"biasCorrection": True, "learnedRounding": True}
    artifact = sdk.build(uneven, gate=ANY_AGREEMENT, calibration={"method": "MinMax"}, quantization=remedies)
    kernels = [w for w in stored(onnx.load(artifact / "furiosa.onnx")).values() if w.ndim == 4]
    assert len(kernels) == 5
    for weight in kernels:
        steps = 127 * weight / np.abs(weight).max(axis=(1, 2, 3), keepdims=True)
        np.testing.assert_allclose(steps, np.rint(steps), atol=1e-3)


def test_tuned_ranges_widen_the_layers_that_a_method_clips_too_much(sdk, uneven):
    options = {
        "calibration": {"method": "Percentile", "percentile": 90.0},
        "gate": {**ANY_AGREEMENT, "maxClassDropPoints": 100.0},
        "warboy": OURS,
    }
    plain, tuned = (sdk.build(uneven, quantization={"tunedRanges": on}, **options) for on in (False, True))
    assert loss(tuned) < loss(plain) / 2
    assert vendor_ranges(tuned)["sum"][1] > vendor_ranges(plain)["sum"][1]


def test_the_search_goes_on_without_a_remedy_that_the_graph_does_not_allow(sdk, tmp_path):
    shape = ["batch", 3, 8, 8]
    nodes = [
        node("Conv", ["x", "w"], ["c"]),
        node("SplitToSequence", ["c"], ["planes"], axis=1),
        node("ConcatFromSequence", ["planes"], ["joined"], axis=1),
        node("Conv", ["joined", "w"], ["y"]),
    ]
    model = graph(nodes, {"x": shape}, {"y": shape}, {"w": np.eye(3).reshape(3, 3, 1, 1) + 0.1})
    prepared = prepared_tensors(tmp_path, model, draw)
    assert not report_of(sdk.build(prepared))["recipe"]["quantization"]["biasCorrection"]
    with pytest.raises(Failure, match="set biasCorrection and learnedRounding to false"):
        sdk.build(prepared, quantization={"biasCorrection": True})


def test_a_failed_gate_blames_the_layers_of_the_equalized_model(sdk, uneven):
    calibration = {"method": "Percentile", "percentile": 60.0}
    report = report_of(
        sdk.build(uneven, calibration=calibration, quantization={"equalization": "Full"}, warboy=OURS)
    )
    assert not report["gate"]["passed"]
    assert any("unscaled" in layer["name"] for layer in report["search"]["sensitivity"])


@pytest.mark.parametrize("remedy", [{"equalization": "Weights"}, {"tunedRanges": True}], ids=str)
def test_a_remedy_that_needs_our_calibrator_says_so(tmp_path, remedy):
    def check(folder, **sections):
        options = {"calibration": {"method": "MinMax"}, "quantization": remedy, **sections}
        load_target("Warboy").check_build(context(tmp_path / folder, "Warboy", **options), "Tensors")

    with pytest.raises(Failure, match=r"set warboy\.calibrator to QuantFleet"):
        check("theirs")
    check("ours", warboy=OURS)


def test_a_divisor_that_rounds_to_zero_leaves_the_fitted_weights_finite(sdk, tmp_path):
    """As in a spelled-out LayerNorm, where a flat patch has no spread."""
    shape = ["batch", 3, 8, 8]
    nodes = [
        node("Conv", ["x", "w"], ["c"]),
        node("Mul", ["c", "c"], ["square"]),
        node("Add", ["square", "epsilon"], ["variance"]),
        node("Sqrt", ["variance"], ["spread"]),
        node("Div", ["c", "spread"], ["normal"]),
        node("Conv", ["normal", "w"], ["y"]),
    ]
    weights = {"w": np.eye(3).reshape(3, 3, 1, 1) + 0.1, "epsilon": np.array(1e-5)}
    prepared = prepared_tensors(tmp_path, graph(nodes, {"x": shape}, {"y": shape}, weights), draw)
    remedies = {"biasCorrection": True, "learnedRounding": True}
    artifact = sdk.build(
        prepared, gate=ANY_AGREEMENT, calibration={"method": "MinMax"}, quantization=remedies
    )
    assert all(np.isfinite(w).all() for w in stored(onnx.load(artifact / "furiosa.onnx")).values())
