"""Each option under `optimization`, seen in the graph that comes out."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.helper import make_node
from pydantic import ValidationError

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import Optimization
from quantfleet_runtime.models import optimizer
from tests.support.models import tiny_image_onnx, tiny_text_onnx, write_text_data
from tests.support.preparing import float_scores, operators, run_prepare, write_graph

ONES = np.ones(16, np.float32)


@pytest.fixture
def optimized(tmp_path):
    """Prepares a graph that holds one chance for each optimization."""
    body = [make_node("Tanh", ["a"], ["b"])]
    function = helper.make_function("own", "Squash", ["a"], ["b"], body, [helper.make_opsetid("", 17)])
    nodes = [
        make_node("Squash", ["x"], ["squashed"], domain="own"),
        make_node("Sqrt", ["twos"], ["root"]),
        make_node("Tile", ["one", "sixteen"], ["tiled"]),
        make_node("Relu", ["x"], ["once"]),
        make_node("Relu", ["once"], ["twice"], name="layer"),
        make_node("Exp", ["x"], ["unused"]),
        make_node("Sin", ["x"], ["sine"]),
        make_node("Sin", ["x"], ["same"]),
        make_node("Sum", ["squashed", "root", "tiled", "twice", "sine", "same", "threes", "copy"], ["y"]),
    ]
    weights = {
        "twos": 2 * ONES,
        "threes": 3 * ONES,
        "copy": 3 * ONES,
        "one": ONES[:1],
        "sixteen": np.array([16]),
    }
    path = write_graph(
        tmp_path / "m.onnx", nodes, {"x": ["n", 16]}, {"y": ["n", 16]}, weights, functions=[function]
    )
    np.savez(tmp_path / "rows.npz", x=np.random.default_rng(0).normal(size=(20, 16)))
    return lambda **options: run_prepare(tmp_path, path, tmp_path / "rows.npz", optimization=options)


def test_by_default_everything_is_simplified_and_layers_keep_their_names(optimized):
    prepared = optimized()

    assert sorted(operators(prepared)) == ["Relu", "Sin", "Sum", "Tanh"]
    assert "layer" in [node.name for node in onnx.load(prepared.model).graph.node]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"enabled": False}, ["Exp", "Relu", "Sin", "Sqrt", "Squash", "Tile"]),
        ({"inlineFunctions": False}, ["Squash"]),
        ({"foldConstants": False}, ["Sqrt", "Tile"]),
        ({"foldInputSizeLimit": 8}, ["Sqrt"]),
        ({"foldOutputSizeLimit": 8}, ["Tile"]),
        ({"rewrite": False}, ["Relu"]),
        ({"removeDeadCode": False, "rewrite": False}, ["Exp", "Relu"]),
        ({"eliminateCommonSubexpressions": False}, ["Sin"]),
    ],
    ids=str,
)
def test_an_option_keeps_just_its_own_nodes(optimized, options, kept):
    found = [operator for operator in operators(optimized(**options)) if operator != "Tanh"]

    assert sorted(found) == sorted(["Relu", "Sin", "Sum", *kept])


@pytest.mark.parametrize(("wanted", "copies"), [(True, 1), (False, 2)])
def test_equal_weights_are_stored_once_unless_told_otherwise(optimized, wanted, copies):
    graph = onnx.load(optimized(deduplicateInitializers=wanted).model).graph

    assert len({"threes", "copy"} & {weight.name for weight in graph.initializer}) == copies


@pytest.mark.parametrize(("iterations", "expected"), [(1, 2), (3, 1)])
def test_more_iterations_simplify_what_the_first_uncovered(tmp_path, iterations, expected):
    # Two transposes that cancel are rewritten to an Identity, which hides the Relus from each other.
    nodes = [
        make_node("Relu", ["x"], ["a"]),
        make_node("Transpose", ["a"], ["b"], perm=[1, 0]),
        make_node("Transpose", ["b"], ["c"], perm=[1, 0]),
        make_node("Relu", ["c"], ["y"]),
    ]
    path = write_graph(tmp_path / "m.onnx", nodes, {"x": ["n", 4]}, {"y": ["n", 4]})
    np.savez(tmp_path / "rows.npz", x=np.random.default_rng(0).normal(size=(20, 4)))

    prepared = run_prepare(tmp_path, path, tmp_path / "rows.npz", optimization={"iterations": iterations})

    assert operators(prepared).count("Relu") == expected


def test_an_optimization_that_changes_the_answers_stops_the_build(optimized, monkeypatch):
    def miscompile(model, options):
        next(node for node in model.graph if node.op_type == "Sin").op_type = "Cos"

    monkeypatch.setattr(optimizer, "simplify", miscompile)

    with pytest.raises(Failure, match=r"differs from the original.*optimization\.enabled") as caught:
        optimized()
    assert caught.value.cause == Cause.EXPORT_FAILED


@pytest.mark.parametrize(
    ("fusion", "expected"),
    [
        ("Attention", {"Attention"}),
        ("EmbedLayerNorm", {"EmbedLayerNormalization", "Attention"}),
        ("SkipLayerNorm", {"SkipLayerNormalization"}),
        ("Gelu", {"Gelu"}),
        ("BiasGelu", {"BiasGelu"}),
    ],
)
def test_a_berts_blocks_are_fused_as_asked(tmp_path, fusion, expected):
    model, data = tiny_text_onnx(tmp_path / "model"), write_text_data(tmp_path / "t.csv", 30)

    prepared = run_prepare(tmp_path, model, data, optimization={"fusions": [fusion]})

    assert {node.op_type for node in onnx.load(prepared.model).graph.node if node.domain} == expected
    onnx.checker.check_model(prepared.model)
    assert float_scores(prepared)["accuracy"] == 100
    assert not prepared.provenance().warnings


def test_a_spelled_out_layer_normalization_is_fused(tmp_path):
    nodes = [
        make_node("Relu", ["x"], ["a"]),
        make_node("ReduceMean", ["a"], ["mean"], axes=[-1]),
        make_node("Sub", ["a", "mean"], ["centred"]),
        make_node("Pow", ["centred", "two"], ["squares"]),
        make_node("ReduceMean", ["squares"], ["variance"], axes=[-1]),
        make_node("Add", ["variance", "epsilon"], ["padded"]),
        make_node("Sqrt", ["padded"], ["deviation"]),
        make_node("Div", ["centred", "deviation"], ["unit"]),
        make_node("Mul", ["unit", "scale"], ["scaled"]),
        make_node("Add", ["scaled", "bias"], ["y"]),
    ]
    weights = {"two": np.float32(2), "epsilon": np.float32(1e-5), "scale": 2 * ONES, "bias": ONES}
    path = write_graph(tmp_path / "m.onnx", nodes, {"x": ["n", 16]}, {"y": ["n", 16]}, weights, opset=14)
    np.savez(tmp_path / "rows.npz", x=np.random.default_rng(0).normal(size=(20, 16)))

    prepared = run_prepare(tmp_path, path, tmp_path / "rows.npz", optimization={"fusions": ["LayerNorm"]})

    assert operators(prepared) == ["Relu", "LayerNormalization"]


def test_a_tensor_may_be_flattened_twice(tmp_path):
    """As in DETR."""
    nodes = [
        make_node("Flatten", ["x"], ["a"]),
        make_node("Flatten", ["x"], ["b"]),
        make_node("Add", ["a", "b"], ["y"]),
    ]
    path = write_graph(tmp_path / "m.onnx", nodes, {"x": ["n", 2, 3]}, {"y": ["n", 6]})
    np.savez(tmp_path / "rows.npz", x=np.random.default_rng(0).normal(size=(20, 2, 3)))

    assert operators(run_prepare(tmp_path, path, tmp_path / "rows.npz")) == ["Reshape", "Add"]


def test_a_fusion_that_matches_nothing_is_reported(optimized):
    assert optimized(fusions=["Attention"]).provenance().warnings == [
        "optimization.fusions: the model has no block that matches Attention"
    ]


@pytest.mark.parametrize("options", [{"fusions": ["Gelu"]}, {"opset": 17}], ids=str)
def test_what_warboy_cannot_run_is_refused_before_anything_is_read(tmp_path, options):
    with pytest.raises(Failure, match=rf"optimization\.{next(iter(options))}: .*Warboy") as caught:
        run_prepare(
            tmp_path, tiny_image_onnx(tmp_path / "m"), "nowhere", target="Warboy", optimization=options
        )
    assert caught.value.cause == Cause.UNSUPPORTED_OPTIONS


@pytest.mark.parametrize(
    "options",
    [
        {"enabled": False, "rewrite": True},
        {"foldConstants": False, "foldInputSizeLimit": 1},
        {"removeDeadCode": False},
    ],
    ids=str,
)
def test_an_option_that_would_do_nothing_is_refused(options):
    with pytest.raises(ValidationError, match="without effect"):
        Optimization.model_validate(options)
