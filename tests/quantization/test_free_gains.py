"""What makes a recipe faster or more exact without giving anything up."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper

from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.quantization.graph import FloatGraph
from quantfleet_runtime.quantization.rewrites import Rewritten
from quantfleet_runtime.quantization.stem import fold_pixels
from quantfleet_runtime.report.operators import profile_operators
from tests.support import graphs

pytestmark = pytest.mark.slow

WIDTH = 64


def build(prepared, approach="Static", **options):
    return graphs.build(prepared, approach=approach, searchSeconds=0, **options)


def kernels(built, row):
    uses = profile_operators(built.path, built.result.execution.session_config, row, built.path.parent)
    return {use.op_type: use.count for use in uses}


def one_layer(kind):
    b = graphs.Builder()
    bias = b.constant("bias", b.random.normal(size=WIDTH))
    square = b.random.normal(size=(WIDTH, WIDTH)) / 8
    if kind == "MatMul":
        b.node("Add", "y", b.node("MatMul", "layer", "x", b.constant("weight", square)), bias)
    elif kind.startswith("Gemm"):
        b.node("Gemm", "y", "x", b.constant("weight", square), bias, transB=int(kind == "Gemm transposed"))
    else:
        group = 4 if kind == "Conv grouped" else 1
        weight = b.constant("weight", b.random.normal(size=(WIDTH, WIDTH // group, 3, 3)) / 24)
        b.node("Conv", "y", "x", weight, bias, group=group)
    shape = [1, WIDTH, 3, 3] if kind.startswith("Conv") else [1, WIDTH]
    return b.model({"x": (1, shape)}, "y"), shape


def mean_shift(built):
    rows = [sample.inputs for sample in built.prepared.gate()]
    original = OnnxEngine(built.prepared.model)
    quantized = OnnxEngine(built.path, built.result.execution.session_config)
    errors = [quantized.run(row)["y"] - original.run(row)["y"] for row in rows]
    return np.abs(np.mean(errors, axis=0)).mean()


@pytest.mark.parametrize("kind", ["MatMul", "Gemm", "Gemm transposed", "Conv", "Conv grouped"])
@pytest.mark.parametrize(
    "options",
    [{"approach": "Dynamic"}, {}, {"format": "QOperator"}, {"weightType": "Int4"}, {"smoothing": True}],
    ids=str,
)
def test_bias_correction_removes_the_shift_that_rounded_weights_cause(tmp_path, kind, options):
    model, shape = one_layer(kind)
    centres = np.random.default_rng(2).uniform(1, 3, WIDTH).reshape(shape[:2] + [1] * (len(shape) - 2))
    centres[0, 5] = 20 if options.get("smoothing") else 4

    def draw(random):
        return {"x": (centres + random.normal(size=shape) / 2).astype(np.float32)}

    prepared = graphs.prepare(tmp_path, model, draw, rows=(100, 8, 400))
    plain, corrected = build(prepared, biasCorrection=False, **options), build(prepared, **options)
    assert corrected.result.recipe["quantization"]["biasCorrection"]
    assert mean_shift(corrected) < mean_shift(plain) / 4


def test_the_mean_of_an_outlier_that_few_rows_have_shifts_no_other_row(tmp_path):
    def draw(random):
        row = random.normal(size=(1, WIDTH)).astype(np.float32)
        row[0, 5] = 500 * (random.random() < 0.1)
        return {"x": row}

    prepared = graphs.prepare(tmp_path, one_layer("MatMul")[0], draw, rows=(100, 8, 8))
    plain, corrected = (build(prepared, "Dynamic", biasCorrection=on) for on in (False, True))
    np.testing.assert_array_equal(corrected.array("bias"), plain.array("bias"))


def test_a_bias_that_two_layers_share_is_left_alone(tmp_path):
    b = graphs.Builder()
    bias = b.constant("bias", b.random.normal(size=32))
    x = b.node("Add", "first.add", b.dense("first", "x", 32, 32), bias)
    model = b.model({"x": (1, ["batch", 4, 32])}, b.node("Add", "y", b.dense("second", x, 32, 32), bias))
    built = build(graphs.prepare(tmp_path, model, graphs.vectors), "Dynamic")
    np.testing.assert_array_equal(built.array("bias"), numpy_helper.to_array(b.weights[0]))


def stem(kernel, pads, size=(12, 16), channels=3):
    b = graphs.Builder()
    weight = b.constant("weight", b.random.normal(size=(16, channels, *kernel)))
    bias = b.constant("bias", b.random.normal(size=16))
    b.node("Conv", "stem", "image", weight, bias, strides=[2, 2], pads=pads, kernel_shape=kernel)
    return b.model({"image": (1, ["batch", channels, *size])}, "stem")


@pytest.mark.parametrize(
    ("kernel", "pads", "size", "channels", "folds"),
    [
        ([7, 7], [3, 3, 3, 3], (12, 16), 3, True),
        ([3, 3], [1, 1, 1, 1], (12, 16), 1, True),
        ([3, 5], [0, 2, 1, 2], (12, 16), 3, True),
        ([3, 3], [0, 0, 0, 0], (12, 16), 3, True),
        ([2, 4], [0, 1, 0, 1], (12, 16), 3, True),
        ([3, 3], [1, 1, 1, 1], (13, 16), 3, False),
        ([3, 3], [1, 1, 1, 1], ("height", "width"), 3, False),
        ([3, 3], [1, 1, 1, 1], (12, 16), 4, False),
    ],
)
def test_folding_pixels_changes_no_answer(tmp_path, kernel, pads, size, channels, folds):
    onnx.save(stem(kernel, pads, size, channels), tmp_path / "float.onnx")
    graph = FloatGraph(tmp_path / "float.onnx")
    draft = Rewritten(graph.model, {"stem"}, {"image": (-1, 1)}, {})
    fold_pixels(draft, spared=())
    assert (draft.model.graph[0].op_type == "SpaceToDepth") == folds
    ir.save(draft.model, tmp_path / "folded.onnx")
    shape = (2, channels, *(side if isinstance(side, int) else 10 for side in size))
    row = {"image": np.random.default_rng(0).normal(size=shape).astype(np.float32)}
    expected, actual = (
        OnnxEngine(tmp_path / name).run(row)["stem"] for name in ("float.onnx", "folded.onnx")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_folded_stem_runs_in_integers(tmp_path, form):
    prepared = graphs.prepare(tmp_path, stem([7, 7], [3] * 4, (8, 8)), graphs.images)
    built = build(prepared, format=form)
    assert built.array("weight_quantized").shape == (16, 12, 4, 4)
    assert kernels(built, next(iter(prepared.gate())).inputs)["QLinearConv"] == 1
    assert built.error() < 0.05


def test_a_layer_kept_in_float_runs_in_float_between_quantized_ones(tmp_path):
    b = graphs.Builder()
    x = b.conv("last", b.conv("middle", b.conv("first", "image", 3, 16), 16, 16), 16, 16)
    prepared = graphs.prepare(tmp_path, b.model({"image": (1, ["batch", 3, 8, 8])}, x), graphs.images)
    built = build(prepared, excludeNodes=["middle"])
    assert kernels(built, next(iter(prepared.gate())).inputs)["QLinearConv"] == 2


def test_a_sum_and_its_layer_norm_are_not_fused_into_the_slower_kernel(tmp_path):
    b = graphs.Builder()
    x = b.node("Add", "residual", "x", b.dense("layer", "x", 32, 32))
    y = b.node("LayerNormalization", "y", x, b.constant("gain", [1] * 32), b.constant("shift", [0] * 32))
    prepared = graphs.prepare(tmp_path, b.model({"x": (1, ["batch", 4, 32])}, y), graphs.vectors)
    built, row = build(prepared, "Dynamic"), next(iter(prepared.gate())).inputs
    assert "SkipLayerNormalization" in [
        use.op_type for use in profile_operators(built.path, {}, row, tmp_path)
    ]
    assert "SkipLayerNormalization" not in kernels(built, row)
