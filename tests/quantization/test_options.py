"""Each option under `quantization`, seen in the graph that it produces."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.models import optimizer
from quantfleet_runtime.quantization.graph import FloatGraph
from quantfleet_runtime.quantization.groups import group_members
from tests.support import graphs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return graphs.prepare(tmp_path_factory.mktemp("text"), graphs.transformer(), graphs.sentences, (16, 8, 8))


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    return graphs.prepare(tmp_path_factory.mktemp("vision"), graphs.convnet(), graphs.images, (16, 8, 8))


def build(prepared, approach="Static", calibration=None, **options):
    return graphs.build(prepared, calibration, approach=approach, searchSeconds=0, **options)


def test_static_fixes_the_activation_scales(text):
    built = build(text)
    assert built.scale_and_zero("up")[0] > 0
    assert "DynamicQuantizeLinear" not in built.operators
    assert built.result.execution.independent_rows
    assert built.error() < 0.05


def test_static_leaves_the_residual_stream_unrounded(text):
    built = build(text)
    assert built.dequantizer("query")
    assert not built.dequantizer("residual1", 0)
    assert not built.dequantizer("residual2", 1)


def test_dynamic_measures_scales_on_each_request_and_runs_rows_alone(text):
    built = build(text, "Dynamic")
    assert built.operators["MatMulInteger"] == 5
    assert built.operators["DynamicQuantizeLinear"] == 3
    assert not built.result.execution.independent_rows
    assert built.error() < 0.05


def test_dynamic_quantizes_convolutions_and_gemm(vision):
    built = build(vision, "Dynamic")
    assert (built.operators["ConvInteger"], built.operators["MatMulInteger"]) == (2, 1)
    assert built.error() < 0.05


def test_none_serves_the_float_file(text):
    built = build(text, "None")
    assert built.path.read_bytes() == text.model.read_bytes()
    assert not built.result.warnings


@pytest.mark.parametrize(("written", "operator"), [("QDQ", "Conv"), ("QOperator", "QLinearConv")])
def test_format(vision, written, operator):
    built = build(vision, format=written)
    assert built.operators[operator] == 2
    assert built.error() < 0.05


@pytest.mark.parametrize(
    ("weights", "activations", "tolerance"),
    [
        ("Int8", "UInt8", 0.05),
        ("Int8", "Int8", 0.05),
        ("UInt8", "UInt8", 0.05),
        ("Int8", "UInt16", 0.05),
        ("Int16", "Int16", 0.01),
        ("Int4", "UInt8", 0.25),
        ("UInt4", "UInt8", 0.25),
        ("Float8", "Float8", 0.15),
    ],
)
@pytest.mark.parametrize(("model", "layer"), [("text", "up"), ("vision", "conv2")])
def test_types(request, model, layer, weights, activations, tolerance):
    built = build(request.getfixturevalue(model), weightType=weights, activationType=activations)
    for index, wanted in enumerate((activations, weights)):
        zero_point = built.constants[built.dequantizer(layer, index).input[2]]
        assert TensorProto.DataType.Name(zero_point.data_type).removesuffix("E4M3FN") == wanted.upper()
    assert built.error() < tolerance


@pytest.mark.parametrize(("weights", "inputs"), [("Int4", 3), ("UInt4", 4)])
def test_dynamic_four_bit_weights_are_packed_in_blocks(text, weights, inputs):
    built = build(text, "Dynamic", weightType=weights, excludeNodes=["down"])
    packed = [node for node in built.nodes.values() if node.op_type == "MatMulNBits"]
    assert [len(node.input) for node in packed] == [inputs] * 4
    assert {helper.get_node_attr_value(node, "bits") for node in packed} == {4}
    assert built.nodes["down"].op_type == "MatMul"
    assert built.error() < 0.2


@pytest.mark.parametrize("approach", ["Static", "Dynamic"])
@pytest.mark.parametrize(("per_channel", "scales"), [(True, 128), (False, 1)])
def test_per_channel(text, approach, per_channel, scales):
    assert build(text, approach, perChannel=per_channel).array("up.weight_scale").size == scales


def test_per_channel_raises_an_opset_that_lacks_it(tmp_path):
    built = build(graphs.prepare(tmp_path, graphs.convnet(opset=11), graphs.images), perChannel=True)
    assert built.array("conv2.weight_scale").size == 16
    assert built.error() < 0.05


@pytest.mark.parametrize("approach", ["Static", "Dynamic"])
@pytest.mark.parametrize(("reduced", "largest"), [(True, 64), (False, 127)])
def test_reduce_range(text, approach, reduced, largest):
    assert np.abs(build(text, approach, reduceRange=reduced).array("up.weight_quantized")).max() == largest


@pytest.mark.parametrize("approach", ["Static", "Dynamic"])
@pytest.mark.parametrize("symmetric", [True, False])
def test_symmetric_weights(text, approach, symmetric):
    built = build(text, approach, symmetricWeights=symmetric)
    zero_points = [built.array(f"{layer}.weight_zero_point") for layer in ("query", "up", "down")]
    assert any(zero.any() for zero in zero_points) != symmetric
    assert built.error() < 0.05


@pytest.mark.parametrize(("symmetric", "zero_point"), [(True, 128), (False, 0)])
def test_symmetric_activations(vision, symmetric, zero_point):
    built = build(vision, calibration={"symmetric": symmetric})
    assert built.scale_and_zero("conv2")[1] == zero_point
    assert built.error() < 0.05


def test_the_method_decides_the_scale(vision):
    scales = [
        build(vision, "Auto", calibration).scale_and_zero("conv1")[0]
        for calibration in (
            {"method": "Percentile", "percentile": 90},
            {"method": "MovingAverage"},
            {"method": "MinMax"},
        )
    ]
    assert scales[0] == pytest.approx(2 * 1.645 / 255, rel=0.05)
    assert scales[0] < scales[1] < scales[2]


def test_min_real_range_widens_narrow_ranges(vision):
    assert build(vision, minRealRange=51.0).scale_and_zero("conv2")[0] == pytest.approx(0.2)


def test_operator_types(vision):
    built = build(vision, operatorTypes=["Gemm"])
    assert built.dequantizer("head", 1)
    assert not built.dequantizer("conv1", 1)


def test_included_and_excluded_nodes(text):
    built = build(text, includeNodes=["*e*y", "up"], excludeNodes=["key"])
    assert [name for name in ("query", "key", "value", "up", "down") if built.dequantizer(name, 1)] == [
        "query",
        "up",
    ]


GROUPS = {
    "LayerNorm": "norm1.mean norm1.sub norm1.pow norm1.variance norm1.epsilon norm1.sqrt norm1.div "
    "norm1.mul norm1.add norm2",
    "Gelu": "gelu.div gelu.erf gelu.add gelu.mul gelu.half",
    "Residual": "residual1 residual2",
    "Gather": "embed",
    "Softmax": "softmax",
    "Attention": "scores context",
}


@pytest.mark.parametrize(
    ("group", "node"),
    [
        ("LayerNorm", "norm1.mul"),
        ("Gelu", "gelu.mul"),
        ("Residual", "residual1"),
        ("Gather", "embed"),
        ("Softmax", "softmax"),
        ("Attention", "scores"),
    ],
)
def test_groups(text, group, node):
    assert group_members(FloatGraph(text.model), group) == set(GROUPS[group].split())
    only = build(text, includeGroups=[group])
    assert only.dequantizer(node)
    assert not only.dequantizer("up", 1)
    types = ["MatMul", "Add", "Mul", "Gather", "Softmax"]
    everything, without = (
        build(text, format="QOperator", operatorTypes=types, excludeGroups=g) for g in ([], [group])
    )
    original = next(n for n in onnx.load(text.model).graph.node if n.name == node)
    assert without.nodes[node] == original
    assert everything.nodes.get(node) != original


def test_padding_stays_hidden_when_every_sum_is_quantized(text):
    engine = OnnxEngine(build(text, operatorTypes=["MatMul", "Add", "Mul", "Sub"]).path)
    mask = np.array([[[1, 1, 1, 0, 0]]])
    first, second = (engine.run({"ids": np.array([[1, 2, 3, pad, pad]]), "mask": mask}) for pad in (0, 9))
    np.testing.assert_array_equal(first["residual2"][:, :3], second["residual2"][:, :3])


def test_overrides(text):
    overrides = [
        {"tensor": "norm2", "min": -10.0, "max": 41.0},
        {"tensor": "gelu.half", "type": "Int16", "symmetric": True},
        {"tensor": "key.weight", "type": "Int16"},
    ]
    built = build(text, overrides=overrides)
    assert built.scale_and_zero("up") == (pytest.approx(0.2), 50)
    assert built.scale_and_zero("down")[1] == 0
    assert built.scale_and_zero("down")[1].dtype == built.array("key.weight_quantized").dtype == np.int16


def test_an_override_gives_the_scale_and_zero_point_outright(text):
    steps = [0.004 + channel / 10_000 for channel in range(32)]
    overrides = [
        {"tensor": "norm2", "scale": [0.05], "zeroPoint": [120]},
        {"tensor": "key.weight", "scale": steps, "zeroPoint": [0] * 32, "axis": 1},
        {"tensor": "value.weight", "scale": [0.005], "zeroPoint": [0]},
        {"tensor": "query.weight", "axis": -1},
    ]
    built = build(text, overrides=overrides, perChannel=False)
    assert built.scale_and_zero("up") == (pytest.approx(0.05), 120)
    assert built.array("key.weight_scale") == pytest.approx(steps)
    assert built.array("value.weight_scale") == pytest.approx(0.005)
    assert [built.array(f"{name}.weight_scale").size for name in ("query", "up")] == [32, 1]
    assert built.error() < 0.05


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"tensor": "norm2", "axis": 1}, "is an activation"),
        ({"tensor": "key.weight", "axis": 2}, "and so no axis 2"),
        ({"tensor": "key.weight", "axis": 1, "scale": [0.1], "zeroPoint": [0]}, "has 32 channels on axis 1"),
        ({"tensor": "norm2", "scale": [0.1], "zeroPoint": [-1]}, "must be from 0 to 255"),
    ],
)
def test_an_override_that_does_not_fit_its_tensor_is_refused(text, override, message):
    with pytest.raises(Failure, match=message):
        build(text, overrides=[{"tensor": "up.weight", "type": "Int8"}, override])


@pytest.mark.parametrize("force", [False, True])
def test_force_quantize_reaches_an_operator_whose_input_is_float(tmp_path, force):
    b = graphs.Builder()
    pooled = b.node("MaxPool", "pool", "image", kernel_shape=[2, 2])
    model = b.model({"image": (1, ["batch", 3, 8, 8])}, b.conv("conv", pooled, 3, 16))
    prepared = graphs.prepare(tmp_path, model, graphs.images, (16, 8, 8))
    built = build(prepared, operatorTypes=["Conv", "MaxPool"], forceQuantize=force)
    assert (built.nodes["pool"].input[0] != "image") == force
    assert built.error() < 0.05


@pytest.mark.parametrize("approach", ["Static", "Dynamic"])
def test_smoothing_tames_outliers(tmp_path, approach):
    prepared = graphs.prepare(tmp_path, graphs.perceptron(outliers_at=[2]), graphs.vectors)
    plain, smoothed = (build(prepared, approach, smoothing=smoothing) for smoothing in (False, True))
    assert smoothed.array("gain2_smoothed_factors").argmin() == 3
    assert smoothed.error() < 0.08 < 0.3 < plain.error()


@pytest.mark.parametrize(("subgraphs", "operator"), [(True, "MatMulInteger"), (False, "MatMul")])
def test_subgraphs(tmp_path, subgraphs, operator):
    outer, branches = graphs.Builder(), {}
    source = outer.dense("outer", "x", 32, 32)
    for name in ("then_branch", "else_branch"):
        inner = graphs.Builder()
        result = helper.make_tensor_value_info(inner.dense(name, source, 32, 32), TensorProto.FLOAT, None)
        branches[name] = helper.make_graph(inner.nodes, name, [], [result], inner.weights)
    positive = outer.node(
        "Greater", "positive", outer.node("ReduceMax", "top", "x"), outer.constant("zero", 0)
    )
    model = outer.model({"x": (1, [1, 4, 32])}, outer.node("If", "choice", positive, **branches))
    built = build(graphs.prepare(tmp_path, model, graphs.vectors, (4, 4, 4)), "Dynamic", subgraphs=subgraphs)
    for branch in built.nodes["choice"].attribute:
        assert operator in [node.op_type for node in branch.g.node]
    assert built.error() < 0.05


@pytest.mark.parametrize(("weights", "remedy"), [("Int8", "more coarsely"), ("UInt8", "clipped")])
def test_a_bias_that_overflows_int32_is_reported(tmp_path, vision, weights, remedy):
    prepared = graphs.prepare(tmp_path, graphs.convnet(first_scale=1e-9), graphs.images)
    [warning] = [w for w in build(prepared, weightType=weights).result.warnings if "int32" in w]
    assert "conv1.bias" in warning
    assert remedy in warning
    for healthy in (
        build(vision, weightType=weights),
        build(prepared, weightType=weights, minRealRange=1e-2),
    ):
        assert not any("int32" in warning for warning in healthy.result.warnings)


@pytest.mark.parametrize("approach", ["Static", "Dynamic", "None"])
def test_large_weights_stay_beside_the_graph(tmp_path, monkeypatch, approach):
    monkeypatch.setattr(optimizer, "EXTERNAL_ABOVE", 1000)
    built = build(graphs.prepare(tmp_path, graphs.transformer(), graphs.sentences, external=True), approach)
    assert sorted(path.name for path in built.path.parent.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert built.error() < 0.05


@pytest.mark.parametrize("approach", ["Static", "Dynamic"])
def test_the_reported_recipe_builds_the_same_bytes(text, approach):
    first = graphs.build(text, approach=approach)
    recipe = first.result.recipe
    again = graphs.build(text, recipe.get("calibration"), **recipe["quantization"])
    assert len(again.result.search.candidates) == 1
    assert again.path.read_bytes() == first.path.read_bytes()


def test_a_static_recipe_that_the_search_smoothed_can_be_written_into_a_manifest(tmp_path):
    prepared = graphs.prepare(tmp_path, graphs.perceptron(outliers_at=[0, 1], layers=2), graphs.vectors)
    first = graphs.build(prepared, approach="Static", excludeNodes=[])
    recipe = first.result.recipe
    assert (recipe["quantization"]["smoothing"], recipe["calibration"]["method"]) == (True, "MSE")
    again = graphs.build(prepared, recipe["calibration"], **recipe["quantization"])
    assert again.path.read_bytes() == first.path.read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "QOperator", "weightType": "Int4"}, "format: QOperator has only 8-bit"),
        ({"format": "QOperator", "operatorTypes": ["Erf"]}, "Erf has no integer operator"),
        ({"weightType": "UInt8", "activationType": "Int8"}, "no kernel multiplies"),
        ({"weightType": "Float8", "activationType": "UInt8"}, "Float8 must be the type of both"),
        ({"perChannel": True, "symmetricWeights": False}, "one zero point"),
        ({"approach": "Dynamic", "weightType": "Int16"}, "Int16 has no dynamic kernels"),
        ({"approach": "Dynamic", "weightType": "Int4", "perChannel": True}, "scaled in blocks"),
        ({"approach": "Dynamic", "operatorTypes": ["Softmax"]}, "Softmax cannot be quantized dynamically"),
        (
            {"approach": "Dynamic", "calibration": {"method": "MSE"}},
            "calibration.method: applies only to static",
        ),
        ({"approach": "Auto", "subgraphs": True, "format": "QDQ"}, "subgraphs: .* and quantization.format"),
        ({"approach": "None", "perChannel": True}, "perChannel: has no effect"),
        ({"smoothing": True, "overrides": [{"tensor": "norm2", "max": 1.0}]}, "smoothing: rescales"),
        ({"excludeNodes": ["qurey"]}, 'no node is named "qurey".* nearest are query'),
        ({"operatorTypes": ["Matmul"]}, 'no operator "Matmul".* nearest are MatMul'),
        ({"operatorTypes": ["Conv"]}, "leave no node to quantize"),
        ({"overrides": [{"tensor": "nrom2", "max": 1.0}]}, 'no tensor is named "nrom2"'),
        ({"overrides": [{"tensor": "gelu.erf", "max": 1.0}]}, "stays in float"),
    ],
)
def test_options_that_cannot_run_are_refused_with_the_reason(text, options, message):
    with pytest.raises(Failure, match=message) as refusal:
        build(text, **options)
    assert refusal.value.cause in (Cause.UNSUPPORTED_OPTIONS, Cause.INVALID_SPEC)


def test_a_model_that_is_quantized_already_is_refused(tmp_path, text):
    with pytest.raises(Failure, match="quantized already"):
        build(graphs.prepare(tmp_path, build(text).model, graphs.sentences), "Auto")
