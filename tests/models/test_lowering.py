"""What a graph becomes for Warboy: opset 13, with the original's answers in ONNX's reference runtime."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_graph, make_node, make_tensor_value_info
from onnx.reference import ReferenceEvaluator

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.engine import OnnxEngine
from tests.support.preparing import operators, run_prepare, write_graph

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(20, 4, 5, 6)).astype(np.float32)
WEIGHTS = {
    **{f"floats{size}": RANDOM.normal(size=size).astype(np.float32) for size in (4, 6)},
    "plane": RANDOM.normal(size=(5, 6)).astype(np.float32),
    "spatial": np.array([-2, -1]),
    "channels": np.array([1]),
    "pads": np.array([1, 0, 2, 3]),
    "sizes": np.array([7, 9]),
    "twice": np.array([2, 2], np.float32),
    "rest": np.array([-1]),
    "zero": np.array(0, np.float32),
}


def node(op_type, inputs="x", outputs="y", **attributes):
    names = [name.strip("-") for name in inputs.split()]
    return make_node(op_type, names, outputs.split(), name=f"the {outputs}", **attributes)


def prepared_for_warboy(folder, opset, *nodes, batch=5, **sections):
    used = {name: WEIGHTS[name] for one in nodes for name in one.input if name in WEIGHTS}
    path = write_graph(folder / "m.onnx", nodes, {"x": ["n", 4, 5, 6]}, {"y": None}, used, opset=opset)
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load(path)), path)
    np.savez(folder / "rows.npz", x=ROWS)
    prepared = run_prepare(folder, path, "rows.npz", target="Warboy", **sections)

    model = onnx.load(prepared.model)
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 13)]
    onnx.checker.check_model(model, full_check=True)
    rows = {"x": ROWS[-batch:]}
    (expected,) = ReferenceEvaluator(str(path)).run(None, rows)
    np.testing.assert_allclose(OnnxEngine(prepared.model).run(rows)["y"], expected, atol=2e-5)
    return prepared


def branch(op_type):
    result = make_tensor_value_info(op_type, TensorProto.FLOAT, None)
    return make_graph([node(op_type, "x", op_type)], op_type, [], [result])


FLATTENING = (
    node("Shape", "x", "lead", end=2),
    node("Concat", "lead rest", "shape", axis=0),
    node("Reshape", "x shape", allowzero=1),
)
NEWER = {
    "HardSwish": (14, node("HardSwish", "x", "a"), node("HardSwish", "a")),
    "Mish": (18, node("Mish")),
    "Gelu": (20, node("Gelu", "x", "a"), node("Gelu", "a", approximate="tanh")),
    "LayerNormalization": (17, node("LayerNormalization", "x floats6 floats6")),
    "LayerNormalization of two axes": (19, node("LayerNormalization", "x plane", axis=2, epsilon=0.1)),
    "GroupNormalization": (21, node("GroupNormalization", "x floats4 floats4", num_groups=2)),
    "RMSNormalization": (23, node("RMSNormalization", "x floats6")),
    "Attention": (23, node("Attention", "x x x")),
    "ReduceMax": (18, node("ReduceMax", "x channels", keepdims=0)),
    "uneven Split": (18, node("Split", "x", "a y", axis=2, num_outputs=2)),
    "Pad": (19, node("Pad", "x pads - spatial", mode="edge")),
    "Resize by scales": (19, node("Resize", "x - twice", axes=[2, 3], antialias=0)),
    "Resize to sizes": (18, node("Resize", "x - - sizes", axes=[2, 3], mode="linear")),
    "AveragePool": (19, node("AveragePool", kernel_shape=[2, 2], dilations=[1, 1])),
    "inside a branch": (
        18,
        node("Relu", "x", "a"),
        node("ReduceMax", "a", "most", keepdims=0),
        node("Greater", "most zero", "any"),
        node("If", "any", "b", then_branch=branch("HardSwish"), else_branch=branch("Mish")),
        node("Add", "a b"),
    ),
}


@pytest.mark.parametrize("case", NEWER)
def test_a_newer_operator_is_lowered(tmp_path, case):
    prepared_for_warboy(tmp_path, *NEWER[case])


def test_lowering_needs_no_optimizing(tmp_path):
    prepared = prepared_for_warboy(tmp_path, 17, node("HardSwish"), optimization={"enabled": False})

    assert operators(prepared) == ["HardSigmoid", "Mul"]


@pytest.mark.parametrize(
    ("opset", "last", "named"),
    [
        (14, node("Trilu"), r'Trilu \(node "the y"\)'),
        (19, node("Pad", "x pads - spatial", mode="wrap"), "Pad.*mode=wrap"),
        (18, node("Resize", "x - twice", axes=[2, 3], mode="linear", antialias=1), "Resize.*antialias=1"),
    ],
)
def test_what_cannot_be_lowered_is_refused_by_name(tmp_path, opset, last, named):
    with pytest.raises(Failure, match=named) as caught:
        prepared_for_warboy(tmp_path, opset, last)
    assert caught.value.cause == Cause.UNSUPPORTED_MODEL


@pytest.mark.parametrize(
    ("opset", "mean", "expected"),
    [
        (12, node("ReduceMean", axes=[3, 2]), ["GlobalAveragePool"]),
        (18, node("ReduceMean", "x spatial", keepdims=0), ["GlobalAveragePool", "Flatten"]),
        (13, node("ReduceMean", axes=[1, 2]), ["ReduceMean"]),
    ],
)
def test_only_a_mean_over_height_and_width_becomes_a_pool(tmp_path, opset, mean, expected):
    assert operators(prepared_for_warboy(tmp_path, opset, mean)) == expected


def test_arithmetic_on_shapes_is_settled_and_the_batch_stays_free(tmp_path):
    assert operators(prepared_for_warboy(tmp_path, 15, *FLATTENING)) == ["Reshape"]


def test_a_size_that_depends_on_the_data_stays_computed(tmp_path):
    prepared = prepared_for_warboy(
        tmp_path,
        17,
        node("Relu", "x", "positive"),
        node("NonZero", "positive", "places"),
        node("Size", "places", "count"),
        node("Cast", "count", "offset", to=TensorProto.FLOAT),
        node("Add", "positive offset"),
        batch=1,
    )

    assert "NonZero" in operators(prepared)
