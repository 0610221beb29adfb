"""Equalization, learned rounding and the correction of channels, apart from any target but the CPU."""

import numpy as np
import onnx
import onnxruntime
import pytest

from quantfleet_api.failures import Failure
from quantfleet_runtime.calibration.limits import UNLIMITED, limits_of
from quantfleet_runtime.quantization.channel_errors import correction
from quantfleet_runtime.quantization.equalization import equalize, groups_of, plan
from quantfleet_runtime.quantization.rounding import learned_steps, products_of
from tests.support import graphs
from tests.support.small_builds import graph, node
from tests.support.uneven import draw, uneven_network

ROWS = [{"x": draw(np.random.default_rng(seed))} for seed in range(8)]


def run(model, tensor="y"):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    model.graph.output.extend([] if tensor == "y" else [onnx.ValueInfoProto(name=tensor)])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return np.concatenate([session.run([tensor], row)[0] for row in ROWS])


def spread(tensor):
    peaks = np.abs(tensor).max(axis=(0, 2, 3))
    return peaks.max() / np.median(peaks)


@pytest.mark.parametrize(("kind", "added"), [("Relu", 0), ("Sigmoid", 1), ("HardSigmoid", 1)])
def test_equalizing_evens_the_channels_and_keeps_the_float_answers(kind, added):
    original, model = uneven_network(kind), uneven_network(kind)
    scalings = plan(model, ROWS)
    equalize(model.graph, scalings)
    onnx.checker.check_model(model, full_check=True)
    np.testing.assert_allclose(run(model), run(original), atol=1e-4)
    assert spread(run(model, "first")) < spread(run(original, "first")) / 4
    assert len(model.graph.node) == len(original.graph.node) + added
    assert ["project", "branch"] in [scaling.group.writers for scaling in scalings]


@pytest.mark.parametrize("kind", ["Relu", "Sigmoid"])
def test_any_factors_keep_the_float_answers_in_every_group(kind, monkeypatch):
    monkeypatch.setattr("quantfleet_runtime.quantization.equalization._WORTH_A_NODE", 0)
    model = uneven_network(kind)
    scalings = plan(model, ROWS)
    for scaling in scalings:
        scaling.factors[:] = np.random.default_rng(0).uniform(0.05, 1, len(scaling.factors))
    equalize(model.graph, scalings)
    assert [scaling.group.writers[0] for scaling in scalings] == ["stem", "depthwise", "project"]
    np.testing.assert_allclose(run(model), run(uneven_network(kind)), atol=1e-4)


def test_what_a_caller_or_another_operator_reads_is_not_scaled():
    assert [group.writers for group in groups_of(uneven_network("Tanh").graph)] == [["project", "branch"]]
    model = uneven_network("Relu")
    model.graph.output.append(onnx.ValueInfoProto(name="first"))
    assert [group.writers[0] for group in groups_of(model.graph)] == ["depthwise", "project"]


def test_layers_that_share_a_weight_are_scaled_apart():
    shared = np.random.default_rng(0).normal(size=(3, 3, 1, 1)) * np.array([30, 1, 1]).reshape(3, 1, 1, 1)
    nodes = [node("Conv", ["x", "w"], ["a"]), node("Relu", ["a"], ["b"]), node("Conv", ["b", "w"], ["y"])]
    original, model = (graph(nodes, {"x": [1, 3, 8, 8]}, {"y": [1, 3, 8, 8]}, {"w": shared}) for _ in "12")
    equalize(model.graph, plan(model, ROWS))
    assert spread(run(model, "a")) < spread(run(original, "a")) / 2
    np.testing.assert_allclose(run(model), run(original), rtol=1e-3, atol=1e-3)


def test_a_tensor_is_limited_only_where_all_its_readers_saturate():
    model = uneven_network()
    limits = limits_of(model.graph)
    low, high = limits["excite"]
    assert np.rint(255 / (1 + np.exp([-low, -high]))).tolist() == [0, 255]
    assert limits["stem"] == (low, np.inf)
    assert "first" not in limits
    model.graph.node.append(node("Abs", ["stem"], ["other"]))
    assert "stem" not in limits_of(model.graph)


@pytest.mark.parametrize(("groups", "width"), [(1, 150), (6, 9)])
def test_learned_rounding_beats_the_nearest_step_on_new_rows_and_keeps_the_scales(groups, width):
    random = np.random.default_rng(0)
    weights = random.normal(size=(24, width)).astype(np.float32)
    steps = 127 * weights / np.abs(weights).max(axis=1, keepdims=True)
    alike = random.normal(size=(groups, 2000, 2)) @ random.normal(size=(2, width))
    seen, new = np.split((alike + random.normal(0, 0.1, alike.shape)).astype(np.float32), 2, axis=1)
    learned = learned_steps(steps, products_of(seen))

    def error(whole):
        return np.std(new @ (whole - steps).reshape(groups, -1, width).transpose(0, 2, 1))

    assert error(learned) < error(np.rint(steps)) * 0.75
    assert (learned == np.rint(learned)).all()
    assert (np.abs(learned).max(axis=1) == 127).all()


def test_a_correction_restores_gain_and_mean_and_ignores_what_was_clipped():
    exact = np.random.default_rng(0).normal(1, 1, (8, 2, 32, 32)).astype(np.float32)
    exact[:, :, 0] = -300
    actual = 0.95 * exact.clip(-6) + 0.1
    gain, shift = correction(list(exact[:, None]), list(actual[:, None]), (-6, 6))
    corrected = actual * gain[:, None, None] + shift[:, None, None]
    assert np.abs(corrected - exact)[:, :, 1:].max() < 0.02


def test_a_constant_channel_gets_a_finite_correction():
    gain, shift = correction([np.zeros((1, 2))] * 4, [np.zeros((1, 2))] * 4, UNLIMITED)
    assert (gain.tolist(), shift.tolist()) == ([1, 1], [0, 0])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "level"), [("Relu", "Weights"), ("Sigmoid", "Full")])
def test_the_cpus_search_tries_equalization_and_a_recipe_can_name_it(tmp_path, kind, level):
    prepared = graphs.prepare(tmp_path, uneven_network(kind), lambda r: {"x": draw(r)}, rows=(32, 16, 200))
    searched = graphs.build(
        prepared, approach="Static", excludeNodes=[], operatorTypes=["Conv", "Relu", "Mul"]
    )
    tried = searched.result.search.candidates
    assert min(c.distance for c in tried if "equalized" in c.name) < tried[0].distance / 2

    plain, named = (graphs.build(prepared, equalization=each, searchSeconds=0) for each in ("None", level))
    assert named.result.recipe["quantization"]["equalization"] == level
    assert named.result.search.candidates[0].distance < plain.result.search.candidates[0].distance / 2


@pytest.fixture(scope="module")
def alike(tmp_path_factory):
    """Two convolutions, on pictures whose neighboring pixels are nearly the same, as in a photo."""
    random = np.random.default_rng(0)
    weights = {"first.w": random.normal(size=(16, 3, 4, 4)), "second.w": random.normal(size=(8, 16, 3, 3))}
    nodes = [
        node("Conv", ["x", "first.w"], ["first"], strides=[2, 2]),
        node("Conv", ["first", "second.w"], ["second"], name="second"),
        node("GlobalAveragePool", ["second"], ["y"]),
    ]
    model = graph(nodes, {"x": ["batch", 3, 32, 32]}, {"y": ["batch", 8, 1, 1]}, weights)

    def photo(random):
        pixels = random.uniform(-1, 1, (1, 3, 1, 1)) + random.normal(0, 0.1, (1, 3, 32, 32))
        return {"x": pixels.astype(np.float32)}

    return graphs.prepare(tmp_path_factory.mktemp("alike"), model, photo, rows=(32, 32, 100))


@pytest.mark.parametrize("engine", ["ONNXRuntime", "OpenVINO"])
def test_learned_rounding_brings_the_cpus_convolutions_closer_on_new_rows(alike, engine):
    pinned = {"engine": engine, "approach": "Static", "operatorTypes": ["Conv"], "searchSeconds": 0}
    nearest, learned = (
        graphs.build(alike, {"method": "MinMax"}, learnedRounding=each, **pinned) for each in (False, True)
    )
    assert learned.error() < nearest.error() / 2
    assert np.array_equal(learned.array("second.w_scale"), nearest.array("second.w_scale"))
    assert np.abs(learned.array("second.w_quantized")).max() == 64, "more would saturate without VNNI"


def test_the_search_finds_learned_rounding_and_its_recipe_gives_the_same_model(alike):
    searched = graphs.build(
        alike,
        gate={"minAgreementPercent": 99.9},
        approach="Static",
        engine="ONNXRuntime",
        reduceRange=True,
        operatorTypes=["Conv"],
        excludeNodes=[],
    )
    recipe = searched.result.recipe
    assert recipe["quantization"]["learnedRounding"] is True
    again = graphs.build(alike, recipe["calibration"], **recipe["quantization"])
    assert again.path.read_bytes() == searched.path.read_bytes()


def test_a_layer_in_float_keeps_its_own_weights_beside_learned_ones(alike):
    original = onnx.load(alike.model).graph
    options = {"learnedRounding": True, "excludeNodes": ["second"], "searchSeconds": 0}
    built = graphs.build(alike, {"method": "MinMax"}, **options)
    assert np.array_equal(built.array("second.w"), onnx.numpy_helper.to_array(original.initializer[1]))


def test_learned_rounding_is_refused_where_it_would_do_nothing(tmp_path):
    prepared = graphs.prepare(tmp_path, graphs.perceptron(layers=1), graphs.vectors, rows=(2, 2, 2))
    with pytest.raises(Failure, match="this model has none"):
        graphs.build(prepared, learnedRounding=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learnedRounding": True, "approach": "Dynamic"}, "learnedRounding: applies only to static"),
        ({"learnedRounding": True, "perChannel": False}, "learnedRounding: takes only symmetric Int8"),
        ({"learnedRounding": True, "weightType": "Int4"}, "learnedRounding: takes only symmetric Int8"),
        ({"tunedRanges": True}, "tunedRanges: applies only with target: Warboy"),
        ({"equalization": "Full", "overrides": [{"tensor": "first", "max": 1}]}, "equalization: rescales"),
    ],
)
def test_the_cpu_refuses_what_it_would_not_obey(tmp_path, options, message):
    prepared = graphs.prepare(tmp_path, uneven_network(), lambda r: {"x": draw(r)}, rows=(2, 2, 2))
    with pytest.raises(Failure, match=message):
        graphs.build(prepared, **options)
