"""Each exporter's layout gives boxes in the pixels of the picture that was sent."""

import json

import numpy as np
import onnx
import pytest
from PIL import ExifTags, Image

from quantfleet_api.failures import Failure
from quantfleet_runtime.tasks import load_task
from quantfleet_runtime.tasks.settings import TaskSettings
from tests.support import detectors
from tests.support.detectors import HEIGHT, NAMES, ULTRALYTICS, WIDTH, picture, png, write_detector
from tests.support.preparing import ask, float_scores, run_prepare

OBJECTS = {"red": [60, 150, 120, 230], "blue": [130, 160, 180, 240]}
TALL = picture((200, 400), OBJECTS)
YOLO_V5 = {"stride": "32", "names": ULTRALYTICS["names"]}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return detectors.write_yolo_data(tmp_path_factory.mktemp("data"), 30)


def detected(prepared, file):
    return json.loads(ask(prepared, {"image": file})[0].outputs["detections"].item())


def assert_finds_the_objects(prepared, file=None):
    found = detected(prepared, file or png(TALL))
    assert [one["label"] for one in found] == list(OBJECTS)
    np.testing.assert_allclose([one["box"] for one in found], list(OBJECTS.values()), atol=1.5)
    assert [one["score"] for one in found] == pytest.approx([0.9, 0.9])


@pytest.mark.parametrize("layout", detectors.LAYOUTS)
def test_every_layout_is_told_from_the_file(tmp_path, data, layout):
    model = write_detector(tmp_path / "m.onnx", layout, YOLO_V5 if layout == "YOLOv5" else ULTRALYTICS)

    prepared = run_prepare(tmp_path, model, data)

    assert_finds_the_objects(prepared)
    assert detected(prepared, png(picture((50, 50), {}))) == []
    assert float_scores(prepared)["mAP"] > 95


@pytest.mark.parametrize(
    "image", [{"fit": "Stretch"}, {"fit": "Letterbox"}, {"fit": "Crop"}, {"resizeShorterEdge": 100}]
)
def test_boxes_find_their_way_back_from_every_fit(tmp_path, data, image):
    model = write_detector(tmp_path / "m.onnx")

    assert_finds_the_objects(run_prepare(tmp_path, {"uri": model, "image": image}, data))


def test_a_letterbox_is_centred_on_grey_and_the_size_comes_from_the_metadata(tmp_path, data):
    prepared = run_prepare(tmp_path, write_detector(tmp_path / "m.onnx", free_size=True), data)

    tensor = load_task(prepared.task_folder).encode({"image": png(picture((200, 400), {}))}).tensors["images"]
    assert tensor.shape == (1, 3, HEIGHT, WIDTH)
    np.testing.assert_allclose(255 * tensor[0, 0, 0], [114] * 32 + [0] * 32 + [114] * 32, atol=1e-4)


def test_boxes_are_on_the_picture_turned_upright(tmp_path, data):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    on_its_side = png(TALL.transpose(Image.Transpose.ROTATE_90), exif=exif)

    assert_finds_the_objects(run_prepare(tmp_path, write_detector(tmp_path / "m.onnx"), data), on_its_side)


def test_a_box_is_clipped_only_when_asked(tmp_path, data):
    model, file = write_detector(tmp_path / "m.onnx"), png(picture((96, 64), {"red": [50, 0, 96, 64]}))

    def right_edge(**detection):
        source = {"uri": model, "detection": {"overlapThreshold": 1, **detection}}
        return max(one["box"][2] for one in detected(run_prepare(tmp_path, source, data), file))

    assert (right_edge(), right_edge(clip=True)) == (96.6, 96)


def test_a_layout_that_could_be_two_is_asked_for(tmp_path, data):
    model = {"uri": write_detector(tmp_path / "m.onnx", "YOLOv5", {}), "task": "ObjectDetection", "image": {}}

    with pytest.raises(Failure, match=r"set model\.detection\.layout to YOLOv5 or YOLOv8"):
        run_prepare(tmp_path, model, data)

    by_layout = run_prepare(tmp_path, model | {"detection": {"layout": "YOLOv5"}}, data)
    assert [one["label"] for one in detected(by_layout, png(TALL))] == ["0", "2"]
    assert_finds_the_objects(run_prepare(tmp_path, model | {"labels": NAMES}, data))


def test_six_values_for_one_class_could_be_objectness_or_a_class(tmp_path, data):
    def prepare(**metadata):
        model = write_detector(tmp_path / "m.onnx", "EndToEnd", {"names": "{0: 'red'}", **metadata})
        graph = onnx.load(model)
        for node in list(graph.graph.node):  # As in YOLOv10, which needs no suppression.
            if node.output[0] in ("kept", "which", "out"):
                graph.graph.node.remove(node)
        graph.graph.node.append(onnx.helper.make_node("Identity", ["table"], ["out"]))
        onnx.save(graph, model)
        return run_prepare(tmp_path, model, {"uri": data, "ignoreLabels": True})

    with pytest.raises(Failure, match="YOLOv5 or EndToEnd"):
        prepare(task="detect", imgsz="[64, 96]")
    # The layout is settled, so the fault that is left shows.
    with pytest.raises(Failure, match="there are names for 1 classes"):
        prepare(task="detect", imgsz="[64, 96]", end2end="True")
    with pytest.raises(Failure, match="read as YOLOv5"):
        prepare(stride="32")


@pytest.mark.parametrize(
    ("metadata", "fields", "advice"),
    [
        ({"task": "pose"}, {"task": "ObjectDetection"}, r"exported to pose.*model\.task: Tensors"),
        ({"names": "{1: 'a'"}, {}, r"set model\.labels"),
        ({}, {"labels": ["a", "b", "c", "d"]}, r"of 4 classes; check model\.labels"),
        ({}, {"detection": {"layout": "DETR"}}, "cannot be DETR"),
        ({}, {"detection": {"layout": "YOLOv5"}}, "no axis of 8 values"),
        ({}, {"task": "Tensors", "detection": {}}, r"model\.detection does not apply"),
    ],
)
def test_what_does_not_fit_is_refused_before_calibration(tmp_path, data, metadata, fields, advice):
    model = write_detector(tmp_path / "m.onnx", metadata=ULTRALYTICS | metadata)

    with pytest.raises(Failure, match=advice):
        run_prepare(tmp_path, {"uri": model, **fields}, data)


def test_boxes_that_were_never_decoded_are_refused(tmp_path, data):
    raw = onnx.load(write_detector(tmp_path / "m.onnx"))
    moves = next(weight for weight in raw.graph.initializer if weight.name == "moves")
    moves.CopyFrom(onnx.numpy_helper.from_array(np.full((12, 4), -1, np.float32), "moves"))
    onnx.save(raw, tmp_path / "m.onnx")

    with pytest.raises(Failure, match="export it with its box decoder"):
        run_prepare(tmp_path, "m.onnx", data)


@pytest.mark.parametrize("layout", ["EndToEnd", "YOLOv7", "lists"])
def test_a_list_of_objects_is_never_taken_for_a_batch(tmp_path, layout):
    (tmp_path / "single").mkdir()
    for row in range(20):
        picture((96, 64), {"red": [row, 5, row + 30, 40]}).save(tmp_path / f"single/{row}.png")

    prepared = run_prepare(tmp_path, write_detector(tmp_path / "m.onnx", layout), "single")

    answers = ask(prepared, {"image": png(TALL)}, {"image": png(picture((50, 50), {}))})
    assert [len(answer.detail) for answer in answers] == [2, 0]


def test_a_name_too_many_does_not_turn_objectness_into_a_class(tmp_path, data):
    model = {"uri": write_detector(tmp_path / "m.onnx", "YOLOv5", {}), "task": "ObjectDetection", "image": {}}

    with pytest.raises(Failure, match=r"of 4 classes; set model\.detection\.layout to YOLOv5 or YOLOv8"):
        run_prepare(tmp_path, model | {"labels": ["background", *NAMES]}, data)


def test_the_rt_detr_of_ultralytics_is_stretched_and_not_suppressed(tmp_path, data):
    metadata = ULTRALYTICS | {"description": "Ultralytics rt-detr-l model"}

    prepared = run_prepare(tmp_path, write_detector(tmp_path / "m.onnx", "YOLOv8, in shares", metadata), data)

    assert not TaskSettings.load(prepared.task_folder).image.letterbox
    assert len(detected(prepared, png(TALL))) == len(OBJECTS) * detectors.COPIES


def test_names_in_the_manifest_replace_damaged_ones(tmp_path, data):
    model = write_detector(tmp_path / "m.onnx", metadata=ULTRALYTICS | {"names": "{1: 'a'"})

    assert_finds_the_objects(run_prepare(tmp_path, {"uri": model, "labels": NAMES}, data))


def test_a_detector_with_a_folder_of_arrays_is_still_served_as_tensors(tmp_path):
    (tmp_path / "arrays").mkdir()
    np.savez(tmp_path / "arrays/a.npz", images=np.random.default_rng(0).random((20, 3, HEIGHT, WIDTH), "f"))

    prepared = run_prepare(tmp_path, write_detector(tmp_path / "m.onnx"), "arrays")

    assert TaskSettings.load(prepared.task_folder).task == "Tensors"
