"""Where graphs are cut, and that their halves compute what they did. Needs no SDK."""

import numpy as np
import onnx
import onnxruntime
import pytest

from quantfleet_api.failures import Failure
from quantfleet_api.spec.warboy import Warboy
from quantfleet_runtime.quantization.dataflow import Dataflow
from quantfleet_runtime.targets import load_target
from quantfleet_runtime.targets.warboy.cut import crossing, host_nodes
from quantfleet_runtime.targets.warboy.halves import joined, split
from tests.support import decoders
from tests.support.small_builds import context

CUTS = {
    decoders.with_anchors: ["level1", "level2"],
    decoders.with_distributions: ["sides", "kinds"],
    decoders.with_keypoints: ["points", "sides", "kinds"],
    decoders.with_masks: ["weights", "prototypes", "sides", "kinds"],
    decoders.with_suppression: ["sides", "kinds"],
    decoders.with_best_cells: ["heat"],
    decoders.with_a_branch: ["raw"],
    decoders.with_a_computed_grid: ["offsets", "scores"],
    decoders.with_the_pictures_size: ["raw"],
    decoders.at_opset_11: ["kinds", "sides"],
}


def on_host(model, **options):
    return host_nodes(Warboy.model_validate(options), Dataflow(model.graph))


def check(tmp_path, model, **options):
    onnx.save(model, tmp_path / "model.onnx")
    build = context(tmp_path / str(len(list(tmp_path.iterdir()))), "Warboy", warboy=options)
    load_target("Warboy").check_model(build, tmp_path / "model.onnx")


def run(model, known):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    results = session.run(None, {value.name: known[value.name] for value in session.get_inputs()})
    return {value.name: result for value, result in zip(session.get_outputs(), results, strict=True)}


@pytest.mark.parametrize("network", CUTS)
def test_the_cut_follows_the_last_learned_layers_and_naming_it_changes_nothing(tmp_path, network):
    model = network()
    assert crossing(Dataflow(model.graph), on_host(model)) == CUTS[network]
    assert on_host(model, cutAt=CUTS[network]) == on_host(model)
    check(tmp_path, model)


@pytest.mark.parametrize("network", CUTS)
def test_the_halves_compute_what_the_graph_did(network):
    model = network()
    rows = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value or 2
    inputs = {
        "x": np.random.default_rng(0).random((rows, 3, 8, 8), np.float32),
        "size": np.full((rows, 2), 9),
    }
    head, tail = split(model, on_host(model), rows)
    expected, found = run(model, inputs), run(tail, inputs | run(head, inputs))
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert tensor.size
        np.testing.assert_allclose(found[name], tensor, rtol=1e-5, atol=1e-4, strict=True)
    onnx.checker.check_model(joined(onnx.version_converter.convert_version(head, 13), tail))


@pytest.mark.parametrize(
    "network", [decoders.classifier, decoders.encoder, decoders.upscaler, decoders.denoiser]
)
def test_other_vision_models_get_no_tail(network):
    assert not on_host(network())


def test_a_cut_in_one_branch_takes_the_other_branches_where_they_meet_it():
    model = decoders.with_anchors()
    level, other = crossing(Dataflow(model.graph), on_host(model, cutAt=["level1"]))
    assert (level, other.rstrip("0123456789")) == ("level1", "Reshape")


def test_an_output_of_pixels_stays_on_the_device(tmp_path):
    model = decoders.at_opset_11()
    assert not on_host(model, pixelOutputs=["found"])
    with pytest.raises(Failure, match='the host would compute "found"'):
        check(tmp_path, model, pixelOutputs=["found"], cutAt=["kinds"])


@pytest.mark.parametrize("name", ["side", "x", "constant0"])
def test_a_cut_at_no_computed_tensor_is_refused_with_those_that_exist(tmp_path, name):
    with pytest.raises(Failure, match=rf'cutAt: .* no tensor "{name}".*nearest are \w.*is at sides, kinds'):
        check(tmp_path, decoders.with_distributions(), cutAt=[name])


@pytest.mark.parametrize("network", [decoders.with_suppression, decoders.with_a_branch])
def test_what_the_npu_cannot_take_is_refused_when_the_tail_is_turned_off(tmp_path, network):
    with pytest.raises(Failure, match=r"its (NonMaxSuppression|If).*remove warboy\.cutAt"):
        check(tmp_path, network(), cutAt=[])


def test_learned_layers_go_to_the_host_only_when_the_manifest_says_so(tmp_path):
    with pytest.raises(Failure, match=r'NonZero.*warboy\.cutAt: \["heat"\]'):
        check(tmp_path, decoders.two_stages())
    check(tmp_path, decoders.two_stages(), cutAt=["heat"])
