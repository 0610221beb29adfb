"""A detector's data: YOLO's folders, COCO's JSON and Hugging Face's column of objects."""

import io
import json
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import ExifTags, Image

from quantfleet_runtime.core.images import decode_image
from quantfleet_runtime.core.samples import SampleFile, write_samples

BOX = [0.1, 0.2, 0.5, 0.8]
LINE, XYWH, XYXY = "0.3 0.5 0.4 0.6", [10, 10, 40, 30], [10, 10, 50, 40]
NAMES = "names: [dog, cat]\n"


def picture(shade, orientation=1, size=(100, 50)):
    """White within BOX, as it is stored."""
    image, file, exif = Image.new("L", size, shade), io.BytesIO(), Image.Exif()
    image.paste(255, (10, 10, 50, 40))
    exif[ExifTags.Base.Orientation] = orientation
    image.save(file, "PNG", exif=exif)
    return file.getvalue()


def found(index, box=BOX, crowd=False):
    return {"index": index, "box": box, "crowd": crowd}


DOG, CAT = found(2), found(1)


@pytest.fixture
def labels(read):
    return lambda content, **fields: read.labels(content, task="objects", **fields)


@pytest.fixture
def refusal(read):
    return lambda content, **fields: read.refusal(content, task="objects", **fields)


def yolo(description="train: images/train\nval: images/val\n" + NAMES, place="{kind}/{split}", val="val"):
    def at(kind, split, name):
        return f"{place.format(kind=kind, split=split)}/{name}"

    return {
        "data.yaml": description,
        at("images", "train", "a.png"): picture(0),
        at("labels", "train", "a.txt"): f"1 {LINE}\n",
        **{at("images", val, f"{name}.png"): picture(shade) for shade, name in enumerate("abc", 1)},
        at("labels", val, "a.txt"): f"0 {LINE}\n",
        at("labels", val, "b.txt"): "",
    }


@pytest.mark.parametrize("at", ["", "data.yaml", "images", "images/val"])
def test_a_yolo_picture_with_no_or_an_empty_label_file_has_no_objects(labels, at):
    assert labels(yolo(), at=at) == [[DOG], [], []]


@pytest.mark.parametrize("at", ["", "data.yaml", "valid", "valid/images"])
def test_roboflows_yolo_export(labels, at):
    files = yolo("train: ../train/images\nval: ../valid/images\nnc: 2\n" + NAMES, "{split}/{kind}", "valid")
    assert labels(files, at=at) == [[DOG], [], []]


@pytest.mark.parametrize("at", ["", "data.yaml"])
@pytest.mark.parametrize(
    "description",
    [
        "path: ../datasets/pets\ntrain: images/train\nval: images/val\ntest:\nnames: {1: cat, 0: dog}",
        "train: /content/pets/images/train\nval: C:\\pets\\images\\val\\\n" + NAMES,
        "train: [images/train]\nval: [images/val, val.txt]\n" + NAMES,
        "train: images/train\nval: val.txt\n" + NAMES,
        "\ufefftrain: images/train\r\nval: lists/elsewhere.txt\r\n" + NAMES,
    ],
)
def test_the_ways_in_which_data_yaml_names_its_pictures(labels, description, at):
    lists = {
        "val.txt": "".join(f"./images/val/{name}.png\n" for name in "abc"),
        "lists/elsewhere.txt": "".join(f"/home/me/pets/images/val/{name}.png\r\n" for name in "abc"),
    }
    assert labels(yolo(description) | lists, at=at) == [[DOG], [], []]
    assert labels(yolo(description) | lists, at=at, field="calibration.data") == [[CAT]]


def test_a_data_yaml_apart_from_its_pictures(labels):
    files = {f"sets/pets/{name}": content for name, content in yolo().items() if name != "data.yaml"}
    files["config/pets.yaml"] = "path: ../sets/pets\nval: images/val\n" + NAMES
    assert labels(files, at="config/pets.yaml") == labels(files) == [[DOG], [], []]


def test_a_path_that_exists_outranks_pictures_beside_data_yaml(labels, tmp_path):
    older = {f"v1/{name}": content for name, content in yolo().items()} | {"v1/labels/val/a.txt": ""}
    files = older | {f"v2/{name}": content for name, content in yolo().items()}
    for path in ("../v2", tmp_path / "1/v2"):
        files["v1/data.yaml"] = f"path: {path}\nval: images/val\n{NAMES}"
        assert labels(files, at="v1/data.yaml")[0] == [DOG]


def test_an_archive_is_not_climbed_out_of(labels, refusal):
    def packed(files):
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return {"pets.zip": file.getvalue()}

    assert labels(packed({f"pets/{name}": data for name, data in yolo().items()})) == [[DOG], [], []]
    outside = packed({"data.yaml": "val: ../../../images/val\n" + NAMES, "a.png": picture(0)})
    assert "none is found there" in refusal(yolo() | outside, at="pets.zip")


def test_labels_beside_their_pictures_are_told_from_captions(labels):
    pictures = {"a.png": picture(0), "b.png": picture(1)}
    assert labels(pictures | {"a.txt": f"0 {LINE}", "classes.txt": "dog\ncat\n"}) == [[DOG], []]
    assert labels(pictures | {"a.txt": "a dog that lies on 2 mats"}) == [None, None]


@pytest.mark.parametrize(
    ("line", "more"),
    [
        ("0 0.1 0.2 0.5 0.3 0.4 0.8", ""),
        (f"0 {LINE} 0.93", ""),
        (f"0 {LINE} 0.2 0.3 0.4 0.4", "kpt_shape: [2, 2]"),
        (f"\ufeff0.0\t{LINE.replace('.', ',')} \r\n\r\n0 {LINE}\r\n", ""),
    ],
)
def test_polygons_scores_keypoints_and_repeated_lines_give_one_box(labels, line, more):
    files = yolo(f"val: images/val\n{NAMES}{more}") | {"labels/val/a.txt": line}
    assert labels(files)[0] == [DOG]


@pytest.mark.parametrize(
    ("line", "problem"), [("0 30 25 40 30", "has numbers above 1"), (f"dog {LINE}", "is not a class index")]
)
def test_a_broken_label_file_makes_its_picture_unreadable(read, refusal, line, problem):
    files = yolo() | {"labels/val/a.txt": f"0 {LINE}\n{line}"}
    data = read.dataset(files, task="objects")
    assert (len(data.samples), data.pin.unreadable_rows) == (2, 1)
    assert f"labels/val/a.txt line 2 {problem}" in refusal(files, maxUnreadablePercent=0)


@pytest.mark.parametrize("at", ["", "data.yaml", "images/val"])
def test_the_pin_covers_labels_and_names(read, at):
    changes = [
        {},
        {"labels/val/a.txt": f"1 {LINE}"},
        {"labels/val/c.txt": f"1 {LINE}"},
        {"data.yaml": "val: images/val\nnames: [cat, dog]"},
        {"labels/train/a.txt": ""},
    ]
    pins = [read.dataset(yolo() | change, task="objects", at=at).pin.content for change in changes]
    assert len(set(pins)) == 4
    assert pins[0] == pins[-1]


def test_pictures_without_any_annotations_are_unlabelled(labels):
    assert labels({"cat/a.png": picture(0), "dog/b.png": picture(1), "c.png": picture(2)}) == [None] * 3
    assert labels({name: data for name, data in yolo().items() if "labels/val" not in name}) == [None] * 3
    assert labels(yolo("val: images/val\nnames: [unicorn]"), ignoreLabels=True) == [None] * 3
    assert labels(coco(annotations=[])) == [None] * 2


def test_copies_of_a_picture_count_once_and_survive_a_file(read, tmp_path):
    files = yolo() | {"images/val/copy.png": picture(1), "labels/val/copy.txt": f"0 {LINE}"}
    data = read.dataset(files, task="objects", distinct=True)
    write_samples(tmp_path / "rows", data.samples)
    assert sorted(zip(map(len, SampleFile(tmp_path / "rows").labels), data.repeats, strict=True)) == [
        *[(0, 0)] * 2,
        (1, 1),
    ]


def annotation(category=18, **more):
    return {"id": 1, "image_id": 7, "category_id": category, "bbox": XYWH, **more}


def coco(name="annotations/instances_val2017.json", folder="val2017", *, written="", names=None, **parts):
    document = {
        "info": {"year": 2017},
        "images": [
            {"id": 7, "file_name": f"{written}a.png", "width": 100, "height": 50, "weather": "rain"},
            {"id": 9, "file_name": f"{written}b.png", "width": 100, "height": 50, "weather": "sun"},
        ],
        "annotations": [annotation(), annotation(17, iscrowd=1, segmentation={"counts": [1]})],
        "categories": [
            {"id": key, "name": own} for key, own in (names or {17: "cat", 18: "dog", 90: "brush"}).items()
        ],
    }
    return {name: json.dumps(document | parts), f"{folder}/a.png": picture(0), f"{folder}/b.png": picture(1)}


IN_COCO = [[DOG, found(1, crowd=True)], []]


@pytest.mark.parametrize("names_the_file", [False, True])
@pytest.mark.parametrize(
    ("name", "folder", "written"),
    [
        ("annotations/instances_val2017.json", "val2017", ""),
        ("annotations/instances_val2017.json", "images/val2017", ""),
        ("annotations/instances_default.json", "images", ""),
        ("valid/_annotations.coco.json", "valid", ""),
        ("labels.json", "data", ""),
        ("result.json", "images", "images\\"),
        ("result.json", "images", "/home/me/upload/"),
    ],
)
def test_cocos_layouts(labels, name, folder, written, names_the_file):
    assert labels(coco(name, folder, written=written), at=name if names_the_file else "") == IN_COCO


def test_cocos_splits_and_other_files(labels, refusal):
    files = coco() | coco("annotations/instances_train2017.json", "train2017", annotations=[annotation(17)])
    files |= coco("annotations/captions_val2017.json", annotations=[{"image_id": 7, "caption": "a dog"}])
    assert labels(files) == labels(files, at="annotations") == IN_COCO
    assert labels(files, field="calibration.data") == labels(files, split="train") == [[CAT], []]
    assert 'has no split "test"' in refusal(files, split="test")
    assert "several COCO files" in refusal(files | coco("annotations/instances_val2014.json", "val2014"))


def test_a_coco_pictures_fields_are_slices(read):
    samples = read.dataset(coco(), task="objects", slices=["weather"]).samples
    assert {s.origin: s.slices["weather"] for s in samples} == {
        "val2017/a.png": "rain",
        "val2017/b.png": "sun",
    }


@pytest.mark.parametrize("classes", [("dog", "cat"), ("0", "1")])
def test_roboflows_first_category_is_no_class(labels, classes):
    categories = [
        {"id": number, "name": name, "supercategory": "pets" if number else "none"}
        for number, name in enumerate(["pets", "dog", "cat"])
    ]
    files = coco("test/_annotations.coco.json", "test", categories=categories, annotations=[annotation(2)])
    assert labels(files, classes=classes) == [[found(1)], []]


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        (coco(annotations=[annotation(bbox=[1, 2, 3])]), "not four numbers"),
        (coco(annotations=[annotation(image_id=8)]), "pictures that it does not list"),
        (coco(annotations=[annotation(bbox=[200, 10, 5, 5])]), "no area within their picture"),
        (coco(annotations=[annotation(5)]), "none of those that the data declares"),
        (coco() | {"val2017/a.png": picture(0, size=(60, 60))}, "for a picture of 100x50, but it is 60x60"),
        (coco(written="x"), "are not found"),
        (coco() | {"annotations/instances_val2017.json": '{"images": [{"id": 1'}, "not valid JSON"),
        (coco() | {"annotations/instances_val2017.json": "<html>"}, "not valid JSON"),
        (yolo("names: [dog"), "data.yaml is not valid YAML"),
        (yolo("val: images/gone\n" + NAMES), "in images/gone, and none is found there"),
    ],
)
def test_broken_annotations_are_refused(refusal, files, problem):
    assert problem in refusal(files, maxUnreadablePercent=0)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_for_the_stored_size_are_turned_with_their_picture(read, orientation):
    files = coco() | {"val2017/a.png": picture(0, orientation)}
    (image, objects), _ = read(files, task="objects")
    upright = decode_image(image).convert("L")
    assert objects[0]["box"] == pytest.approx(np.divide(upright.getbbox(), upright.size * 2))


def test_other_boxes_are_on_the_upright_picture(labels):
    turned = picture(0, 6, size=(50, 100))
    assert labels(coco() | {"val2017/a.png": turned}) == IN_COCO
    assert labels(coco() | {"val2017/a.png": picture(0, size=(200, 100))}) == IN_COCO
    assert labels(yolo() | {"images/val/a.png": turned})[0] == [DOG]


def test_classes_go_by_name(labels, refusal):
    detr = ["N/A", "ant", "N/A", "Dog", "cat"]
    assert labels(yolo(), classes=detr)[0] == [found(3)]
    other = yolo("val: images/val\nnames: [hound, cat]")
    assert '"hound" is none of the model\'s classes' in refusal(other)
    assert labels(other, labelMap={"hound": "dog"})[0] == labels(other, labelMap={0: 2})[0] == [DOG]
    assert labels(other, labelMap={"hound": -1})[0] == []
    assert labels(other, firstClassIndex=0)[0] == [found(0)]


def test_one_other_spelling_among_the_same_classes_goes_by_its_place(read):
    data = read.dataset(yolo("val: images/val\nnames: [emmet, cat, dog]"), task="objects")
    assert [found(0)] in [sample.label for sample in data.samples]
    assert '"emmet" is taken for the model\'s "ant"' in data.warnings[0]


def test_without_names_classes_go_by_index_unless_the_ids_are_sparse(labels, refusal):
    def unnamed(count):
        return [f"LABEL_{index}" for index in range(count)]

    assert labels(yolo(), classes=unnamed(2))[0] == labels(yolo("val: images/val\nnc: 3"))[0] == [found(0)]
    assert "is not an index" in refusal(yolo("val: images/val\nnc: 2"), classes=["N/A", "dog", "cat"])
    assert labels(coco(), classes=unnamed(91))[0][0] == found(18)
    assert "name the model's classes in model.labels" in refusal(coco(), classes=unnamed(80))
    assert labels(coco(), classes=unnamed(80), firstClassIndex=1)[0][0] == found(17)


def rows(*objects):
    lines = [json.dumps({"file_name": f"{n}.png", "objects": cell}) for n, cell in enumerate(objects)]
    return {"metadata.jsonl": "\n".join(lines)} | {f"{n}.png": picture(n) for n in range(len(objects))}


@pytest.mark.parametrize(
    "cell",
    [
        {"bbox": [XYWH], "category": [2]},
        {"bbox": [XYWH], "categories": ["dog"], "id": [4]},
        [{"bbox": XYWH, "label": "Dog"}],
        json.dumps([{"box": XYWH, "category_id": 2}]),
    ],
)
def test_a_column_of_objects(labels, cell):
    assert labels(rows(cell, {"bbox": [], "category": []}, [], None), boxFormat="XYWH") == [
        [DOG],
        [],
        [],
        None,
    ]


@pytest.mark.parametrize(
    ("objects", "last"),
    [
        ({"bbox": [XYWH, [60, 5, 20, 10]]}, [0.6, 0.1, 0.8, 0.3]),
        ({"bbox": [XYXY, [60, 5, 80, 15]]}, [0.6, 0.1, 0.8, 0.3]),
        ({"bbox": [XYWH, XYWH], "area": [1200, 1200]}, BOX),
        ({"bbox": [XYXY, XYXY], "area": [1200, 1200]}, BOX),
        ({"bbox": [[0.3, 0.5, 0.4, 0.6], [0.9, 0.9, 0.2, 0.2]]}, [0.8, 0.8, 1, 1]),
    ],
)
def test_the_boxes_show_their_format(labels, objects, last):
    assert labels(rows(objects | {"category": [2, 2]})) == [[DOG, found(2, last)]]


def test_boxes_that_fit_two_formats_need_the_field(labels, refusal):
    files = rows({"bbox": [XYXY], "category": [2], "area": [777]})
    assert "such as [10, 10, 50, 40]; set boxFormat" in refusal(files)
    assert labels(files, boxFormat="XYXY") == [[DOG]]
    assert "correct boxFormat" in refusal(rows([{"bbox": [60, 5, 20, 10], "label": 1}]), boxFormat="XYXY")


@pytest.mark.parametrize("as_lists", [False, True])
def test_parquets_class_names_outrank_its_indices(labels, as_lists):
    names = {"_type": "ClassLabel", "names": ["dog", "cat"]}
    if as_lists:
        cell, feature = {"bbox": [XYWH], "category": [0]}, {"category": {"_type": "List", "feature": names}}
    else:
        cell, feature = [{"bbox": XYWH, "category": 0}], [{"category": names}]
    table = pyarrow.Table.from_pylist([{"image": {"bytes": picture(0)}, "width": 100, "objects": cell}])
    about = json.dumps({"info": {"features": {"image": {"_type": "Image"}, "objects": feature}}})
    pyarrow.parquet.write_table(table.replace_schema_metadata({"huggingface": about}), file := io.BytesIO())
    assert labels({"data/test-00000.parquet": file.getvalue()}, boxFormat="XYWH") == [[DOG]]


def test_the_gate_draws_from_the_labelled_rows(read):
    files = rows(*[None] * 20, *[[{"bbox": XYWH, "label": "dog"}]] * 3)
    data = read.dataset(files, task="objects", count=3, labelled_from=0, boxFormat="XYWH")
    assert [sample.label for sample in data.samples] == [[DOG]] * 3


@pytest.mark.parametrize("fields", [{"format": "COCO"}, {"boxFormat": "XYXY"}])
def test_a_detectors_fields_are_refused_for_other_models(read, fields):
    assert "is for a detector" in read.refusal("text\nhello", **fields)
