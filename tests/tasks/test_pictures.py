"""Preparing pictures as transformers does."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import ModelSource
from quantfleet_runtime.models.files import ModelFiles
from quantfleet_runtime.models.image_processor import image_settings
from quantfleet_runtime.tasks import create_task
from quantfleet_runtime.tasks.settings import TaskSettings

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
PROCESSORS = {
    "ResNet, as the Hub has it": {
        "feature_extractor_type": "ConvNextFeatureExtractor",
        "size": 224,
        "crop_pct": 0.875,
        "resample": 3,
        **IMAGENET,
    },
    "ConvNeXt at 384": {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 384}},
    **{
        name: {"image_processor_type": f"{name}ImageProcessor"}
        for name in (
            "ViT",
            "DeiT",
            "Bit",
            "CLIP",
            "MobileNetV2",
            "MobileViT",
            "EfficientNet",
            "Levit",
            "PoolFormer",
        )
    },
}


def image_task(folder, saved, **fields):
    (folder / "preprocessor_config.json").write_text(json.dumps(saved))
    image = image_settings(ModelFiles(folder), ModelSource.model_validate({"uri": "hf://a/b", **fields}))
    return create_task(TaskSettings(task="ImageClassification", image=image), folder)


def pixels(task, picture):
    buffer = io.BytesIO()
    picture.save(buffer, "PNG", compress_level=0)
    return task.encode({"image": buffer.getvalue()}).tensors["pixel_values"]


def noise(*shape):
    return Image.fromarray(np.random.default_rng(1).integers(0, 256, shape, np.uint8))


def theirs(folder, picture):
    from transformers import AutoImageProcessor

    return np.asarray(AutoImageProcessor.from_pretrained(folder, backend="pil")(picture)["pixel_values"])


@pytest.mark.parametrize("name", PROCESSORS)
def test_pictures_become_the_tensors_that_transformers_makes(tmp_path, name):
    task = image_task(tmp_path, PROCESSORS[name])

    for picture in (noise(375, 500, 3), noise(333, 101, 3), noise(20, 31, 3), noise(240, 240)):
        expected = theirs(tmp_path, picture.convert("RGB"))
        np.testing.assert_allclose(pixels(task, picture), expected, atol=1e-5, strict=True)


def test_a_thin_strip_is_not_blown_up_whole_before_it_is_cropped(tmp_path):
    task = image_task(tmp_path, PROCESSORS["Bit"])
    strip = noise(30, 900, 3)

    # Within two of 255 levels: the filter's taps fall a rounding error apart.
    np.testing.assert_allclose(pixels(task, strip), theirs(tmp_path, strip), atol=2.1 * max(task.image.scale))
    assert pixels(task, noise(1, 200_000, 3)).shape == (1, 3, 224, 224)


def test_a_processor_that_does_more_than_we_can_is_refused_until_it_is_described(tmp_path):
    padding = {**PROCESSORS["ViT"], "do_pad": True, "pad_size": {"height": 256, "width": 256}}
    with pytest.raises(Failure, match=r"does more than resize.*model\.image") as caught:
        image_task(tmp_path, padding)
    assert caught.value.cause == Cause.UNSUPPORTED_MODEL

    task = image_task(tmp_path, padding, image={"height": 8, "width": 6, "mean": [0.0], "std": [0.5]})

    np.testing.assert_allclose(
        pixels(task, Image.new("RGB", (9, 9), "white")), np.full((1, 3, 8, 6), 2), 1e-6
    )


def test_another_size_keeps_the_rest_of_the_models_preprocessing(tmp_path):
    saved = PROCESSORS["ResNet, as the Hub has it"]
    task, picture = image_task(tmp_path, saved, image={"height": 112, "width": 112}), noise(200, 300, 3)

    (tmp_path / "preprocessor_config.json").write_text(json.dumps(saved | {"size": 112}))

    np.testing.assert_allclose(pixels(task, picture), theirs(tmp_path, picture), atol=1e-5)


@pytest.mark.parametrize("inputs", [{}, {"image": "cat.jpg"}, {"image": b"not a picture"}])
def test_what_is_not_a_picture_is_the_callers_error(tmp_path, inputs):
    with pytest.raises(Failure) as caught:
        image_task(tmp_path, PROCESSORS["ViT"]).encode(inputs)
    assert caught.value.cause == Cause.INVALID_DATA
