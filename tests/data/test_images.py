import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.images import decode_image


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


CAT, DOG = (saved(Image.new("RGB", (2, 2), colour)) for colour in ("red", "blue"))
SIXTEEN_BIT = Image.fromarray(np.full((4, 4), 100 * 257, np.uint16))


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(Image.new("L", (4, 4), 100), "JPEG"), (100, 100, 100)),
        (saved(Image.new("1", (4, 4), 1), "BMP"), (255, 255, 255)),
        (saved(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (saved(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("RGBA", (4, 4), (9, 8, 7, 255)), "WEBP", lossless=True), (9, 8, 7)),
        (saved(Image.new("LA", (4, 4), (0, 128))), (127, 127, 127)),
        (saved(Image.new("P", (4, 4), 0), "GIF", transparency=0), (255, 255, 255)),
        (saved(SIXTEEN_BIT), (100, 100, 100)),
        (saved(SIXTEEN_BIT, "TIFF"), (100, 100, 100)),
        (saved(Image.new("F", (4, 4), 0.4), "TIFF"), (102, 102, 102)),
        (saved(Image.new("L", (4, 4), 100), "JPEG", exif=b"Exif\0\0damaged"), (100, 100, 100)),
    ],
    ids="grey bitmap cmyk clear opaque half-clear palette 16-bit-png 16-bit-tiff float bad-exif".split(),  # noqa: SIM905
)
def test_every_kind_of_pixel_becomes_the_colour_that_a_viewer_shows(data, colour):
    image = decode_image(data)
    assert (image.mode, image.getpixel((1, 1))) == ("RGB", colour)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_a_photo_taken_sideways_is_turned_upright(kind):
    upright = Image.new("L", (16, 32))
    upright.paste(255, (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = 6
    image = decode_image(saved(upright.rotate(90, expand=True), kind, exif=exif))
    assert (image.size, image.getpixel((8, 4)), image.getpixel((8, 28))) == ((16, 32), (255,) * 3, (0,) * 3)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", Cause.INVALID_DATA),
        (saved(Image.effect_noise((30, 30), 50), "JPEG")[:-200], Cause.INVALID_DATA),
        (saved(Image.new("L", (4, 4)), "EPS"), Cause.INVALID_DATA),
        (saved(Image.new("L", (40, 40))), Cause.LIMIT_EXCEEDED),
    ],
    ids=["empty", "cut-short", "postscript", "too-large"],
)
def test_a_bad_image_is_refused(data, cause):
    with pytest.raises(Failure) as caught:
        decode_image(data, max_pixels=1000)
    assert caught.value.cause is cause


def parquet_of(images):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"img": images, "label": [1, 2]}), file)
    return file.getvalue()


LOOSE = {"a.png": CAT, "b.png": DOG}
FOLDERS = {
    "some classes only": {"Cat/a.PNG": CAT, "dog/deeper/b.JPEG": DOG},
    "litter": {
        "pets/cat/a.png": CAT,
        "pets/dog/b.png": DOG,
        "pets/.DS_Store": "",
        "pets/dog/Thumbs.db": "",
        "__MACOSX/pets/cat/._a.png": "",
        "pets/.ipynb_checkpoints/c.png": CAT,
        "notes.txt": "hi",
    },
    "an unrelated table": {
        "cat/a.png": CAT,
        "dog/b.png": DOG,
        "labels.json": '{"0": "cat"}',
        "x.csv": "a,b\n1,2",
    },
    "indices": {"001/a.png": CAT, "2/b.png": DOG},
    "metadata.csv": {**LOOSE, "unlisted.png": CAT, "metadata.csv": "file_name,label\na.png,1\n./b.png,dog\n"},
    "metadata.jsonl": {
        **LOOSE,
        "metadata.jsonl": "\n".join(json.dumps({"file_name": n, "label": i}) for i, n in enumerate(LOOSE, 1)),
    },
    "no header": {**LOOSE, "metadata.csv": "a.png;cat\nb.png;dog\n"},
    "backslashes": {"x/a.png": CAT, "x/b.png": DOG, "labels.csv": "path,class\nx\\a.png,1\nx\\b.png,2\n"},
    "bare names": {"x/a.png": CAT, "x/b.png": DOG, "labels.csv": "image,label\na.png,1\nb,2\n"},
    "parquet of bytes": {"rows.parquet": parquet_of([CAT, DOG])},
    "parquet from the hub": {"rows.parquet": parquet_of([{"bytes": b, "path": "x"} for b in (CAT, DOG)])},
    "splits": {"train/ant/a.png": DOG, "val/cat/a.png": CAT, "val/dog/b.png": DOG},
}


@pytest.mark.parametrize("layout", FOLDERS)
def test_every_layout_gives_the_same_images_and_indices(read, layout):
    assert read(FOLDERS[layout], task="images") == [(CAT, 1), (DOG, 2)]


def test_a_table_among_the_folders_can_be_set_aside(read):
    files = {"cat/a.png": CAT, "dog/b.png": DOG, "predictions.csv": "image,label\na.png,ant\n"}
    assert read.labels(files, task="images") == [0]
    assert read.labels(files, task="images", format="ImageFolder") == [1, 2]


def test_a_folder_is_a_class_only_if_it_can_be_one(read):
    assert read.labels(LOOSE, task="images") == [None, None]
    assert read.labels({"photos/a.png": CAT}, task="images") == [None]
    assert read.labels({"dog/a.png": DOG}, task="images") == [2]
    assert read.labels({"cat/a.png": CAT, "train/b.png": DOG}, task="images") == [1, 3]
    by_month = {"june/a.png": CAT, "may/b.png": DOG}
    assert 'june/a.png: "june" is none of the model\'s classes' in read.refusal(by_month, task="images")
    assert read.labels(by_month, task="images", ignoreLabels=True) == [None, None]


def test_folders_go_by_order_only_if_all_are_there_and_the_model_has_no_names(read):
    folders = {"cats/a.png": CAT, "dogs/b.png": DOG}
    assert read.labels(folders, task="images", classes=["LABEL_0", "LABEL_1"]) == [0, 1]
    assert "labelMap" in read.refusal(folders, task="images", classes=["LABEL_0", "LABEL_1", "LABEL_2"])
    assert "labelMap" in read.refusal(folders, task="images", classes=["dog", "cat"])
    assert read.labels({"n01440764/a.png": CAT, "n01443537/b.png": DOG}, task="images", classes="xx") == [
        0,
        1,
    ]


def test_a_damaged_or_missing_image_is_replaced_and_counted(read):
    files = {f"{i}.png": CAT for i in range(58)} | {"58.png": CAT[:40]}
    files["metadata.csv"] = "file_name\n" + "".join(f"{i}.png\n" for i in range(60))
    whole = read.dataset(files, task="images")
    assert (len(whole.samples), whole.pin.unreadable_rows) == (58, 2)
    assert "metadata.csv line 61: there is no file 59.png" in whole.warnings[0]
    assert list(read.dataset(files, task="images", count=55).samples) == list(whole.samples[:55])
    assert "2 of 60 sampled rows are unreadable" in read.refusal(files, task="images", maxUnreadablePercent=0)


def test_the_pin_changes_with_an_image_or_its_class(read):
    layouts = [{"cat/a.png": CAT}, {"cat/a.png": CAT}, {"cat/a.png": DOG}, {"dog/a.png": CAT}]
    first, *others = (read.dataset(files, task="images").pin.content for files in layouts)
    assert [pin == first for pin in others] == [True, False, False]


def test_photos_in_a_format_that_cannot_be_decoded_are_not_overlooked(read):
    photos = {"cat/1.png": CAT, **{f"dog/{i}.HEIC": b"\0\0\0\x18ftypheic" for i in range(3)}}
    assert "3 of 4 sampled rows are unreadable (dog/" in read.refusal(photos, task="images")


def test_a_loose_picture_does_not_turn_a_split_into_a_class(read):
    photos = {"preview.png": CAT, "train/cat/1.png": CAT, "train/dog/1.png": DOG}
    assert read(photos, task="images") == [(CAT, 1), (DOG, 2)]


def test_a_damaged_avif_is_unreadable_and_no_crash():
    whole = saved(Image.linear_gradient("L").resize((16, 16)), "AVIF")
    causes = set()
    for position in range(0, len(whole), 3):
        try:
            decode_image(whole[:position] + b"\xff\xff" + whole[position + 2 :])
        except Failure as failure:
            causes.add(failure.cause)
    assert Cause.INVALID_DATA in causes


@pytest.mark.parametrize("dog", ["photos/dog/2.png", "photos/dog/2024.05.01"])
def test_pictures_without_an_extension_are_read(read, dog):
    files = {"photos/cat/0a1b": CAT, dog: DOG, "photos/cat/LICENSE": "MIT", "Makefile": "all:"}
    files["photos/dog/0c2d"] = saved(Image.new("RGB", (2, 2), "green"), "JPEG")
    assert sorted(read.labels(files, task="images")) == [1, 2, 2]


def test_a_file_without_an_extension_that_is_no_picture_is_counted(read):
    data = read.dataset({"cat/1.png": CAT, "dog/2": DOG, "dog/notes": "blurred"}, task="images")
    assert (len(data.samples), data.pin.unreadable_rows) == (2, 1)
    assert "dog/notes" in data.warnings[0]


@pytest.mark.parametrize(
    "others", [("Annotation/cat/1", "Annotation/dog/2"), ("Images/cat/a", "Images/cat/b")]
)
def test_files_without_an_extension_are_left_out_where_none_of_a_folder_is_a_picture(read, others):
    files = {"Images/cat/1.png": CAT, "Images/dog/2.png": DOG} | dict.fromkeys(others, "<annotation/>")
    assert read.labels(files, task="images") == [1, 2]
    assert others[0] in read.dataset(files, task="images").warnings[0]
