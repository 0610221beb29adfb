"""Valid graphs on which ONNX Runtime's quantizer, left alone, fails or changes the answers."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from quantfleet_api.failures import Cause, Failure
from tests.support import graphs

STATIC = [{}, {"format": "QOperator"}]
EVERY_WAY = [*STATIC, {"approach": "Dynamic"}]


def prepare(folder, builder, *shape, centre=1):
    def draw(random):
        return {"x": random.normal(centre, size=(1, *shape)).astype(np.float32)}

    return graphs.prepare(folder, builder.model({"x": (1, ["batch", *shape])}, "y"), draw, (32, 4, 8))


def build(prepared, approach="Static", **options):
    return graphs.build(prepared, approach=approach, searchSeconds=0, **options)


@pytest.mark.parametrize("options", STATIC, ids=str)
def test_the_bias_of_a_quantized_sum_does_not_wrap_around(tmp_path, options):
    b = graphs.Builder()
    b.node("Add", "y", b.dense("layer", "x", 32, 32), b.constant("bias", b.random.normal(size=32)))
    built = build(prepare(tmp_path, b, 32, centre=3), operatorTypes=["MatMul", "Add"], **options)
    assert built.array("bias_quantized").itemsize == 1
    assert built.error() < 0.05


@pytest.mark.parametrize("approach", ["Static", "Dynamic"])
def test_a_bias_may_be_added_inside_a_subgraph(tmp_path, approach):
    outer, then, otherwise = graphs.Builder(), graphs.Builder(), graphs.Builder()
    then.node("Add", "biased", outer.dense("layer", "x", 32, 32), then.constant("bias", [1] * 32))
    otherwise.node("Neg", "negated", "x")
    branches = {
        name: helper.make_graph(
            b.nodes, name, [], [helper.make_tensor_value_info(b.nodes[0].name, 1, None)], b.weights
        )
        for name, b in (("then_branch", then), ("else_branch", otherwise))
    }
    top = outer.node("ReduceMax", "top", "x")
    outer.node("If", "y", outer.node("Greater", "positive", top, outer.constant("zero", 0)), **branches)
    assert 0 < build(prepare(tmp_path, outer, 32), approach).error() < 0.05


@pytest.mark.parametrize("options", EVERY_WAY, ids=str)
def test_tied_weights_may_be_read_along_both_axes(tmp_path, options):
    b = graphs.Builder()
    weight = b.constant("weight", b.random.normal(size=(32, 32)) / 6)
    b.node("MatMul", "y", b.node("Gemm", "encoder", "x", weight, transB=1), weight)
    assert 0 < build(prepare(tmp_path, b, 32), **options).error() < 0.05


@pytest.mark.parametrize("options", EVERY_WAY, ids=str)
def test_a_head_may_be_tied_to_the_embeddings(tmp_path, options):
    b = graphs.Builder()
    table = b.constant("table", b.random.normal(size=(50, 32)))
    b.node("Gemm", "y", b.node("Gather", "embed", table, "x"), table, transB=1)
    model = b.model({"x": (TensorProto.INT64, ["batch"])}, "y")
    prepared = graphs.prepare(tmp_path, model, lambda random: {"x": random.integers(50, size=1)}, (32, 4, 8))
    assert 0 < build(prepared, **options).error() < 0.05


@pytest.mark.parametrize("options", EVERY_WAY, ids=str)
def test_layers_that_share_full_range_weights_load_on_a_cpu_without_vnni(tmp_path, options):
    b, x = graphs.Builder(), "x"
    weight = b.constant("weight", b.random.normal(size=(32, 32)) / 6)
    for name in ("first", "second", "y"):
        x = b.node("MatMul", name, x, weight)
    built = build(prepare(tmp_path, b, 32), reduceRange=False, **options)
    assert 0 < built.error() < 0.05
    session = onnxruntime.SessionOptions()
    for key, value in built.result.execution.session_config.items():
        session.add_session_config_entry(key, value)
    assert onnxruntime.InferenceSession(built.path, session).get_outputs()[0].name == "y"


def test_an_excluded_layer_keeps_its_tied_weights_in_float_and_the_others_still_share(tmp_path):
    b, x = graphs.Builder(), "x"
    weight = b.constant("weight", b.random.normal(size=(32, 32)) / 6)
    for name in ("first", "second", "y"):
        x = b.node("MatMul", name, x, weight)
    built = build(prepare(tmp_path, b, 32), excludeNodes=["y"])
    assert built.constants[built.nodes["y"].input[1]] == b.weights[0]
    assert built.dequantizer("first", 1).input[0] == built.dequantizer("second", 1).input[0]


@pytest.mark.parametrize("options", STATIC, ids=str)
@pytest.mark.parametrize(("low", "high", "kept"), [(0.5, 2, True), (-2, -0.5, True), (0, 6, False)])
def test_a_clip_is_dropped_only_where_a_range_can_do_its_work(tmp_path, options, low, high, kept):
    b = graphs.Builder()
    clip = b.node(
        "Clip", "clip", b.conv("first", "x", 3, 16), b.constant("low", low), b.constant("high", high)
    )
    b.conv("y", clip, 16, 16)
    built = build(prepare(tmp_path, b, 3, 6, 6), **options)
    assert ("Clip" in built.operators) == kept
    assert built.error() < 0.05


@pytest.mark.parametrize("options", STATIC, ids=str)
def test_a_scaled_gemm_keeps_its_answers(tmp_path, options):
    b = graphs.Builder()
    weight, bias = b.constant("weight", b.random.normal(size=(32, 8))), b.constant("bias", [5] * 8)
    b.node("Gemm", "y", b.dense("layer", "x", 32, 32), weight, bias, alpha=0.5, beta=2.0)
    assert 0 < build(prepare(tmp_path, b, 32), **options).error() < 0.05


@pytest.mark.parametrize("options", EVERY_WAY, ids=str)
@pytest.mark.parametrize("shape", [(32,), (4, 32, 8)], ids=str)
def test_a_weight_that_is_no_matrix_does_not_stop_the_other_layers(tmp_path, options, shape):
    b = graphs.Builder()
    b.node("MatMul", "y", b.dense("layer", "x", 32, 32), b.constant("weight", b.random.normal(size=shape)))
    built = build(prepare(tmp_path, b, 4, 5, 32), **options)
    assert built.array("layer.weight_scale").size == 32
    assert built.error() < 0.05


@pytest.mark.parametrize("options", STATIC, ids=str)
@pytest.mark.parametrize("shape", [(16,), (1, 16), (1,), ()], ids=str)
def test_a_bias_may_be_shared_or_broadcast(tmp_path, options, shape):
    b, x = graphs.Builder(), "x"
    bias = b.constant("bias", 2 + b.random.normal(size=shape))
    for name, spread in (("first", 0.3), ("y", 0.03)):
        x = b.node("Gemm", name, x, b.constant(f"{name}.weight", b.random.normal(0, spread, (16, 16))), bias)
    assert 0 < build(prepare(tmp_path, b, 16), **options).error() < 0.05


@pytest.mark.parametrize(
    ("side", "settings", "corrected"),
    [
        (1, {"pads": [1] * 4}, False),
        (1, {"auto_pad": "SAME_UPPER"}, False),
        (6, {"pads": [5] * 4, "dilations": [5, 5]}, False),
        (6, {"pads": [1] * 4, "strides": [2, 2]}, True),
    ],
    ids=str,
)
def test_a_convolution_that_reads_mostly_padding_keeps_its_bias(tmp_path, side, settings, corrected):
    b = graphs.Builder()
    weight = b.constant("weight", b.random.normal(size=(16, 16, 3, 3)))
    b.node("Conv", "y", "x", weight, b.constant("bias", [0] * 16), **settings)
    assert build(prepare(tmp_path, b, 16, side, side), "Dynamic").array("bias").any() == corrected


def test_an_override_that_the_quantizer_would_ignore_is_refused(tmp_path):
    b = graphs.Builder()
    b.conv("y", b.node("Relu", "relu", b.conv("first", "x", 3, 16)), 16, 16)
    prepared = prepare(tmp_path, b, 3, 6, 6)
    with pytest.raises(Failure, match="takes its scale from the tensor that it is computed from"):
        build(prepared, format="QOperator", overrides=[{"tensor": "relu", "max": 51.0}])
    built = build(prepared, format="QOperator", overrides=[{"tensor": "first", "max": 51.0}])
    assert built.array("first_scale") == pytest.approx(0.2)


def test_a_float16_model_is_told_to_come_as_float32(tmp_path):
    model = graphs.convnet()
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name)
        )
    for value in (*model.graph.input, *model.graph.value_info, *model.graph.output):
        value.type.tensor_type.elem_type = TensorProto.FLOAT16
    prepared = graphs.prepare(tmp_path, model, graphs.images, (4, 4, 4))
    with pytest.raises(Failure, match=r"float16.*give the float32 model") as refusal:
        build(prepared)
    assert refusal.value.cause == Cause.UNSUPPORTED_MODEL
    [warning] = build(prepared, "Auto").result.warnings
    assert "give the float32 model" in warning
