"""A user's own ONNX file: its task, its preprocessing, its batch axis and its external weights."""

import io
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from PIL import Image

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.tasks import load_task
from tests.support.models import tiny_image_onnx, tiny_text_onnx, write_image_data, write_text_data
from tests.support.preparing import ask, float_scores, run_prepare, write_graph

RANDOM = np.random.default_rng(0)
WEIGHTS = {"w": RANDOM.normal(size=(4, 300)).astype(np.float32)}
ROWS = RANDOM.normal(size=(30, 4))
PRODUCT = [make_node("MatMul", ["x", "w"], ["y"])]
EXTERNAL = {"save_as_external_data": True, "location": "weights.bin"}


@pytest.fixture
def tensors(tmp_path):
    np.savez(tmp_path / "rows.npz", x=ROWS)
    return tmp_path / "rows.npz"


@pytest.fixture
def photos(tmp_path):
    return {"uri": write_image_data(tmp_path / "photos", 24), "ignoreLabels": True}


def linear(path, batch="n", nodes=PRODUCT, weights=None, **options):
    return write_graph(
        path, nodes, {"x": [batch, 4]}, {"y": [batch, 300]}, WEIGHTS | (weights or {}), **options
    )


def assert_multiplies(prepared):
    answers = ask(prepared, *({"x": row[None]} for row in ROWS))
    np.testing.assert_allclose([answer.detail["y"][0] for answer in answers], ROWS @ WEIGHTS["w"], atol=1e-5)


def echo(path, shape, kind=TensorProto.FLOAT, last="Identity"):
    """A classifier whose scores are its pixels."""
    nodes = [
        make_node("Cast", ["x"], ["cast"], to=TensorProto.FLOAT),
        make_node("Flatten", ["cast"], ["flat"]),
        make_node(last, ["flat"], ["y"]),
    ]
    return write_graph(path, nodes, {"x": (kind, ["n", *shape])}, {"y": ["n", int(np.prod(shape))]})


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(np.array(pixels, np.uint8)).save(buffer, "PNG")
    return {"image": buffer.getvalue()}


def test_any_graph_runs_on_npz_rows(tmp_path, tensors):
    prepared = run_prepare(tmp_path, linear(tmp_path / "m.onnx"), tensors)

    assert load_task(prepared.task_folder).name == "Tensors"
    assert_multiplies(prepared)


def test_rows_of_another_shape_are_refused_by_name(tmp_path):
    np.savez(tmp_path / "rows.npz", x=np.zeros((30, 5)))

    with pytest.raises(Failure, match=r'calibration\.data: .*"x" has the shape \[1, 5\].*takes \[-1, 4\]'):
        run_prepare(tmp_path, linear(tmp_path / "m.onnx"), tmp_path / "rows.npz")


@pytest.mark.parametrize("batch", [1, 4])
def test_a_fixed_batch_axis_is_freed_where_that_changes_no_answer(tmp_path, tensors, batch):
    prepared = run_prepare(tmp_path, linear(tmp_path / "m.onnx", batch), tensors)

    assert OnnxEngine(prepared.model).inputs[0].shape == [-1, 4]
    assert_multiplies(prepared)


def test_a_graph_that_takes_only_one_row_runs_one_at_a_time(tmp_path, tensors):
    nodes = [make_node("Reshape", ["x", "shape"], ["row"]), make_node("MatMul", ["row", "w"], ["y"])]

    prepared = run_prepare(
        tmp_path, linear(tmp_path / "m.onnx", 1, nodes, {"shape": np.array([1, 4])}), tensors
    )

    assert load_task(prepared.task_folder).fixed_batch_size == 1
    assert_multiplies(prepared)


def test_a_graph_that_mixes_its_rows_never_gets_two_callers_rows_at_once(tmp_path, tensors):
    nodes = [make_node("MatMul", ["x", "w"], ["z"]), make_node("Softmax", ["z"], ["y"], axis=0)]

    prepared = run_prepare(tmp_path, linear(tmp_path / "m.onnx", "n", nodes), tensors)

    assert OnnxEngine(prepared.model).inputs[0].shape == [1, 4]


@pytest.mark.parametrize(
    ("own", "asked", "expected"), [(8, None, 13), (15, None, 15), (15, 19, 19), (17, 13, 13)]
)
def test_the_opset_is_converted_when_asked_or_too_old(tmp_path, tensors, own, asked, expected):
    path = linear(tmp_path / "m.onnx", opset=own)

    prepared = run_prepare(tmp_path, path, tensors, optimization={"opset": asked})

    assert onnx.load(prepared.model).opset_import[0].version == expected
    assert_multiplies(prepared)


def test_free_axes_take_the_datas_sizes_for_warboy(tmp_path):
    nodes, weights = [make_node("Conv", ["x", "k"], ["y"])], {"k": np.ones((2, 3, 1, 1), np.float32)}
    path = write_graph(
        tmp_path / "m.onnx", nodes, {"x": ["n", 3, "h", "w"]}, {"y": ["n", 2, "h", "w"]}, weights
    )
    np.savez(tmp_path / "rows.npz", x=RANDOM.normal(size=(20, 3, 6, 8)))

    prepared = run_prepare(tmp_path, path, tmp_path / "rows.npz", target="Warboy")

    assert OnnxEngine(prepared.model).inputs[0].shape == [-1, 3, 6, 8]
    assert onnx.load(prepared.model).ir_version == 8


@pytest.mark.parametrize("uri", ["model", "model/m.onnx", "model.zip"])
def test_external_weights_are_found(tmp_path, tensors, uri):
    linear(tmp_path / "model/m.onnx", **EXTERNAL)
    shutil.make_archive(tmp_path / "model", "zip", tmp_path, "model")

    assert_multiplies(run_prepare(tmp_path, uri, tensors))


def test_external_weights_are_found_in_a_hugging_face_cache(tmp_path, tensors):
    linear(tmp_path / "blobs/m.onnx", **EXTERNAL)
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}")

    assert_multiplies(run_prepare(tmp_path, "snapshot", tensors))


@pytest.mark.parametrize("uri", ["model", "model/m.onnx"])
@pytest.mark.parametrize("way", ["parent", "absolute", "link", "attribute"])
def test_external_weights_cannot_lie_outside_the_models_folder(tmp_path, tensors, uri, way):
    path = linear(tmp_path / "model/m.onnx", **EXTERNAL)
    outside = (tmp_path / "model/weights.bin").rename(tmp_path / "weights.bin")
    model = onnx.load(path, load_external_data=False)
    weight = model.graph.initializer[0]
    if way == "link":
        (tmp_path / "model/weights.bin").symlink_to(outside)
    else:
        weight.external_data[0].value = str(outside) if way == "absolute" else "../weights.bin"
    if way == "attribute":
        model.graph.node.insert(0, make_node("Constant", [], ["w"], value=model.graph.initializer.pop()))
    path.write_bytes(model.SerializeToString())

    with pytest.raises(Failure, match="outside its folder") as caught:
        run_prepare(tmp_path, uri, tensors)
    assert caught.value.cause == Cause.INVALID_MODEL


def test_missing_external_weights_are_named(tmp_path, tensors):
    path = linear(tmp_path / "model/m.onnx", **EXTERNAL)
    (tmp_path / "model/weights.bin").unlink()

    with pytest.raises(Failure, match=r"weights\.bin, which is missing"):
        run_prepare(tmp_path, path, tensors)


@pytest.mark.parametrize(
    ("content", "fix"),
    [(b"", "copied whole"), (b"<html>", "copied whole"), (b"version https://git-lfs", "git lfs")],
)
def test_a_file_that_is_not_onnx_gets_a_message(tmp_path, tensors, content, fix):
    (tmp_path / "m.onnx").write_bytes(content)

    with pytest.raises(Failure, match=f"not an ONNX model.*{fix}"):
        run_prepare(tmp_path, "m.onnx", tensors)


def test_one_of_several_files_must_be_chosen(tmp_path, tensors):
    linear(tmp_path / "model/onnx/a.onnx")
    echo(tmp_path / "model/onnx/b.onnx", [1])

    with pytest.raises(Failure, match=r"several ONNX files.*set model\.file"):
        run_prepare(tmp_path, "model", tensors)
    assert_multiplies(run_prepare(tmp_path, {"uri": "model", "file": "onnx/a.onnx"}, tensors))


def test_a_single_file_takes_its_tokenizer_and_labels_from_beside_it_and_pins_them(tmp_path):
    path, data = tiny_text_onnx(tmp_path / "model") / "model.onnx", write_text_data(tmp_path / "t.csv", 30)

    prepared = run_prepare(tmp_path, path, data)
    (tmp_path / "model/tokenizer_config.json").write_text('{"model_max_length": 9}')
    changed = run_prepare(tmp_path, path, data)

    assert float_scores(prepared)["accuracy"] == 100
    assert changed.provenance().sources["model"] != prepared.provenance().sources["model"]
    assert load_task(changed.task_folder).encode({"text": "a " * 30}).tensors["input_ids"].shape == (1, 9)


def test_a_text_graph_of_one_length_is_padded_to_it(tmp_path):
    path = tiny_text_onnx(tmp_path / "model") / "model.onnx"
    model = onnx.load(path)
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, (1, 32), strict=True):
            dim.dim_value = size
    onnx.save(model, path)

    prepared = run_prepare(tmp_path, path, write_text_data(tmp_path / "t.csv", 30))

    assert load_task(prepared.task_folder).encode({"text": "good"}).tensors["input_ids"].shape == (1, 32)
    assert float_scores(prepared)["accuracy"] == 100


def test_an_image_graph_takes_its_preprocessing_from_beside_it(tmp_path):
    prepared = run_prepare(tmp_path, tiny_image_onnx(tmp_path / "m"), write_image_data(tmp_path / "p", 30))

    assert float_scores(prepared)["accuracy"] == 100


@pytest.mark.parametrize(
    ("shape", "kind", "image", "expected"),
    [
        ([3, 1, 2], TensorProto.FLOAT, {"mean": [1, 0, 0], "std": [0.5]}, [0, -2, 0, 0.4, 0, 2]),
        ([2, 1, 3], TensorProto.FLOAT, {"colors": "BGR", "interpolation": "Nearest"}, [1, 0.2, 0] * 2),
        ([1, 1, 2], TensorProto.FLOAT, {"layout": "NCHW"}, [76 / 255, 59 / 255]),
        ([1, 2, 3], TensorProto.UINT8, {"layout": "NHWC"}, [255, 0, 0, 0, 51, 255]),
        ([3, 1, 1], TensorProto.FLOAT, {"resizeShorterEdge": 1}, [1, 0, 0]),
    ],
    ids=["normalized", "channels last", "greyscale", "raw pixels", "cropped"],
)
def test_the_manifest_can_describe_an_image_graphs_input(tmp_path, photos, shape, kind, image, expected):
    prepared = run_prepare(tmp_path, {"uri": echo(tmp_path / "m.onnx", shape, kind), "image": image}, photos)

    encoded = load_task(prepared.task_folder).encode(png([[[255, 0, 0], [0, 51, 255]]]))

    np.testing.assert_allclose(OnnxEngine(prepared.model).run(encoded.tensors)["y"][0], expected, atol=1e-6)


def test_probabilities_are_not_put_through_softmax_again(tmp_path, photos):
    path = echo(tmp_path / "m/m.onnx", [3, 1, 1], last="Softmax")
    (tmp_path / "m/labels.txt").write_text("red\ngreen\nblue\n")

    prepared = run_prepare(tmp_path, {"uri": path, "image": {}}, photos)

    (answer,) = ask(prepared, png([[[0, 255, 0]]]))
    assert answer.outputs == {"label": "green", "score": pytest.approx(np.e / (np.e + 2))}


def test_one_of_several_outputs_must_be_chosen(tmp_path, photos):
    nodes = [make_node("Flatten", ["x"], ["most"]), make_node("Neg", ["most"], ["least"])]
    path = write_graph(
        tmp_path / "m.onnx", nodes, {"x": ["n", 3, 1, 1]}, {"most": ["n", 3], "least": ["n", 3]}
    )
    model = {"uri": path, "image": {}, "labels": ["red", "green", "blue"]}

    with pytest.raises(Failure, match=r"set model\.output"):
        run_prepare(tmp_path, model, photos)
    prepared = run_prepare(tmp_path, model | {"output": "least"}, photos)
    assert ask(prepared, png([[[9, 9, 0]]]))[0].outputs["label"] == "blue"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, r"bare tensors; see model\.task"),
        ({"task": "ImageClassification"}, r"preprocessor_config\.json beside it, or set model\.image"),
        ({"image": {}, "labels": ["a", "b"]}, r"model\.labels: there are 2 names for the model's 12 scores"),
        ({"image": {"height": 4, "width": 4}}, r"gives 4 by 4.*takes \[-1, 3, 2, 2\]"),
        ({"image": {"mean": [0.1, 0.2]}}, "one for each of the model's 3 channels"),
        ({"image": {}, "maxLength": 64}, r"model\.maxLength does not apply"),
    ],
)
def test_a_graph_that_is_described_wrongly_or_not_at_all_gets_the_fix(tmp_path, photos, fields, message):
    with pytest.raises(Failure, match=message):
        run_prepare(tmp_path, {"uri": echo(tmp_path / "m.onnx", [3, 2, 2]), **fields}, photos)


def test_one_logit_with_two_labels_is_a_binary_classifier(tmp_path, photos):
    model = {
        "uri": echo(tmp_path / "m.onnx", [1, 1, 1]),
        "image": {"mean": [0.5]},
        "labels": ["dark", "light"],
    }

    answers = ask(run_prepare(tmp_path, model, photos), png([[0]]), png([[255]]))

    assert [answer.outputs["label"] for answer in answers] == ["dark", "light"]
    assert answers[0].outputs["score"] == pytest.approx(1 / (1 + np.exp(-0.5)))
