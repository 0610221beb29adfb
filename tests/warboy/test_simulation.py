"""The simulation against plain arithmetic, in ONNX Runtime's default session."""

import numpy as np
import onnx
import onnxruntime
import pytest

from quantfleet_runtime.targets.warboy.graph import activations
from quantfleet_runtime.targets.warboy.simulation import simulate
from tests.support.small_builds import graph, node

RANDOM = np.random.default_rng(0)


def run(model, x, fuse=True):
    options = onnxruntime.SessionOptions()
    if not fuse:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]


def pointwise(weight, bias=None):
    rows, columns = weight.shape
    weights = {"w": weight.reshape(rows, columns, 1, 1)} | ({} if bias is None else {"b": bias})
    conv = node("Conv", ["x", *weights], ["y"])
    return graph([conv], {"x": [1, columns, 2, 2]}, {"y": [1, rows, 2, 2]}, weights)


def test_the_largest_products_do_not_saturate():
    # 255 x 127, twice, overflows the 16 bits in which AVX2 adds pairs of unsigned by signed bytes.
    model = simulate(pointwise(np.ones((16, 64))), {"x": (0, 1), "y": (0, 64)})
    assert run(model, np.ones((1, 64, 2, 2), np.float32)) == pytest.approx(64, abs=0.01)
    # A CPU with VNNI never saturates, so there only the file can show it.
    assert onnx.TensorProto.INT8 not in {tensor.data_type for tensor in model.graph.initializer}


def test_each_channel_has_its_own_255_weight_levels():
    weight = np.array([[1, 0.003], [100, 0]])
    model = simulate(pointwise(weight), {"x": (0, 1), "y": (0, 1.02)})
    first, second = (
        np.eye(2, dtype=np.float32)[i].reshape(1, 2, 1, 1).repeat(2, 2).repeat(2, 3) for i in (0, 1)
    )
    assert run(model, first)[0, 0] == pytest.approx(1, abs=1e-3)  # One scale for all would give 0.79.
    assert run(model, second)[0, 0] == pytest.approx(0)  # Under half a step of 1/127.


def test_a_channel_of_dead_weights_keeps_its_bias():
    weight = np.array([[1e-12, 0], [0, 0], [1, 1]])
    model = simulate(pointwise(weight, np.array([2, 1, 0])), {"x": (0, 1), "y": (0, 2.55)})
    assert run(model, np.zeros((1, 2, 2, 2), np.float32))[0, :, 0, 0] == pytest.approx([2, 1, 0], abs=0.01)


@pytest.mark.parametrize(
    ("step", "weight", "shape"),
    [
        (node("Conv", ["x", "w"], ["y"], group=4), (4, 1, 3, 3), (1, 4, 6, 6)),
        (node("ConvTranspose", ["x", "w"], ["y"]), (4, 2, 2, 2), (1, 4, 6, 6)),
        (node("Gemm", ["x", "w"], ["y"]), (8, 5), (3, 8)),
        (node("Gemm", ["x", "w"], ["y"], transB=1), (5, 8), (3, 8)),
        (node("MatMul", ["x", "w"], ["y"]), (8, 5), (1, 3, 8)),
        (node("MatMul", ["x", "w"], ["y"]), (2, 8, 5), (2, 3, 8)),
        (node("MatMul", ["w", "x"], ["y"]), (5, 8), (8, 3)),
        (node("Mul", ["x", "w"], ["y"]), (), (1, 4, 6, 6)),
        (node("Add", ["x", "w"], ["y"]), (4, 1, 1), (1, 4, 6, 6)),
        (node("Softmax", ["x"], ["y"]), (), (3, 8)),
        (node("Sigmoid", ["x"], ["y"]), (), (3, 8)),
        (node("MaxPool", ["x"], ["y"], kernel_shape=[2, 2]), (), (1, 4, 6, 6)),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_integer_kernels_give_what_the_graph_says_and_stay_close_to_float(step, weight, shape):
    model = graph([step], {"x": shape}, {"y": None}, {"w": RANDOM.normal(size=weight)})
    x = RANDOM.normal(size=shape).astype(np.float32)
    expected = run(model, x)
    assert activations(model.graph) == ["x", "y"]
    simulation = simulate(model, {"x": (x.min(), x.max()), "y": (expected.min(), expected.max())})
    one_step = float(max(expected.max(), 0) - min(expected.min(), 0)) / 255
    simulated = run(simulation, x)
    assert simulated == pytest.approx(run(simulation, x, fuse=False), abs=1.01 * one_step)
    assert 0 < np.abs(simulated - expected).max() < 4 * one_step
