"""The fast way from a JPEG to a tensor, beside the exact one."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.jpeg import read_jpeg
from quantfleet_runtime.tasks import create_task, fast_pixels
from quantfleet_runtime.tasks.settings import DetectionSettings, ImageSettings, TaskSettings

FITS = {
    "crop": {},
    "crop, rounded as torchvision does": {"resize": 71, "crop_rounding": "Nearest", "resample": 2},
    "crop beyond the picture": {"resize": 40},
    "stretch": {"resize": (48, 64), "resample": 1},
    "letterbox": {"resize": (48, 64), "letterbox": True},
    "its own shape": {"resize": 50, "longest_edge": 70},
    "grey": {"colors": "Greyscale", "scale": [1], "offset": [0]},
    "grey letterbox": {"colors": "Greyscale", "scale": [1], "offset": [0], "letterbox": True},
    "raw BGR": {"colors": "BGR", "layout": "NHWC", "dtype": "uint8"},
}


def image_of(**fields):
    usual = {"height": 48, "width": 64, "resize": 72, "resample": 3, "scale": [1] * 3, "offset": [0] * 3}
    return ImageSettings(input="x", **usual | fields)


def tensor(file, **fields):
    task = create_task(TaskSettings(task="ImageClassification", image=image_of(**fields)), Path())
    return task.encode({"image": file}).tensors["x"]


def gap(file, **fields):
    assert fast_pixels.fast_pixels(file, image_of(**fields)), "it went the exact way"
    fast, exact = tensor(file, fast=True, **fields), tensor(file, **fields)
    assert (fast.shape, fast.dtype) == (exact.shape, exact.dtype)
    return np.abs(fast.astype(float) - exact)


def jpeg(size, mode="RGB", orientation=None, cells=(9, 7), **options):
    """Smooth, and with no symmetry."""
    colours = np.random.default_rng(0).integers(40, 215, (cells[1], cells[0], 3), np.uint8)
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][274] = orientation
    picture = Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC).convert(mode)
    picture.save(file := io.BytesIO(), "JPEG", quality=95, **{"subsampling": 0} | options)
    return file.getvalue()


@pytest.fixture(params=["vectorized", "Pillow"])
def resizer(request, monkeypatch):
    if request.param == "Pillow":
        monkeypatch.setattr(fast_pixels, "simd", None)
    elif fast_pixels.simd is None:
        pytest.skip("cykooz-resizer has no wheel for this platform")


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("size", [(75, 67), (61, 79), (20, 13), (90, 9)])
def test_a_picture_that_is_decoded_whole_differs_only_by_rounding(resizer, fit, size):
    assert gap(jpeg(size, cells=(30, 30)), **FITS[fit]).max() <= 2


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("size", [(201, 163), (333, 501), (1001, 803)])
def test_a_reduced_picture_stays_in_its_place(resizer, fit, size):
    assert gap(jpeg(size), **FITS[fit]).mean() < 0.8


def test_an_input_whose_first_column_lies_on_a_pixel_of_the_picture():
    """The resizer crashes on it if it does both axes in one call."""
    assert gap(jpeg((56, 164))).max() <= 2


@pytest.mark.parametrize("orientation", range(1, 10))
def test_a_photo_is_turned_upright(orientation):
    # Each side ends one pixel into a block, so a mirrored picture starts seven eighths into its first.
    assert gap(jpeg((801, 601), orientation=orientation)).mean() < 0.8


def test_an_orientation_in_xmp_counts_too():
    file = jpeg((801, 601), xmp=b'<rdf:Description tiff:Orientation="6"/>')
    assert read_jpeg(file).size == (601, 801)
    assert gap(file).mean() < 0.8


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "L"},
        {"progressive": True},
        {"subsampling": 2},
        {"keep_rgb": True},
        {"exif": b"Exif\0\0II*\0!"},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_other_kinds_of_jpeg_go_the_fast_way(options):
    assert gap(jpeg((400, 300), **options)).mean() < 1


@pytest.mark.parametrize(("needed", "decoded"), [((240, 135), 135), ((241, 10), 270), ((10, 541), 1080)])
def test_it_is_reduced_as_far_as_leaves_nothing_to_enlarge(needed, decoded):
    assert len(read_jpeg(jpeg((1920, 1080))).decode(at_least=needed).pixels) == decoded


def test_what_the_fast_way_cannot_take_gets_the_exact_pixels():
    Image.open(io.BytesIO(plain := jpeg((400, 300)))).save(png := io.BytesIO(), "PNG")
    stray_bytes = plain.replace(b"\xff\xdb", b"stray\xff\xdb", 1)
    for file in (png.getvalue(), jpeg((400, 300), "CMYK"), jpeg((3, 2)), stray_bytes):
        np.testing.assert_array_equal(tensor(file, fast=True), tensor(file))
    np.testing.assert_array_equal(tensor(plain, fast=True, resample=0), tensor(plain, resample=0))


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("share", [0, 0.002, 0.02, 0.5, 0.99])
def test_a_truncated_file_is_refused_as_on_the_exact_way(progressive, share):
    file, messages = jpeg((400, 300), progressive=progressive), set()
    for fast in (True, None):
        with pytest.raises(Failure) as caught:
            tensor(file[: int(share * len(file))], fast=fast)
        messages.add((caught.value.cause, caught.value.message))
    assert [cause for cause, _ in messages] == [Cause.INVALID_DATA]


def test_a_picture_over_the_limit_is_refused_although_an_eighth_of_it_would_fit():
    Image.new("L", (9000, 8900)).save(file := io.BytesIO(), "JPEG")
    with pytest.raises(Failure, match="more than 80,000,000 pixels"):
        tensor(file.getvalue(), fast=True)


def test_boxes_are_in_the_pixels_of_the_picture_that_was_sent():
    settings = TaskSettings(
        task="ObjectDetection",
        labels=["thing"],
        outputs=["y"],
        image=image_of(fast=True, **FITS["letterbox"]),
        detection=DetectionSettings(layout="EndToEnd", score_threshold=0.25),
    )
    task = create_task(settings, Path())
    # Upright it is 600 by 800, and covers the input from 14 to 50.
    encoded = task.encode({"image": jpeg((800, 600), orientation=6)})
    answer = task.decode(encoded, {"y": np.array([[[14, 12, 32, 48, 0.9, 0]]], np.float32)})
    assert '"box": [0.0, 200.0, 300.0, 800.0]' in answer.outputs["detections"].item()
