"""Models that timm saved answer as timm does, with timm's own preprocessing."""

import io
import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from tests.support.models import write_image_data
from tests.support.preparing import ask, run_prepare

pytestmark = pytest.mark.slow

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (201, 333, 3), np.uint8))


def answer_and_pixels(folder, model, fields):
    PICTURE.save(file := io.BytesIO(), "PNG")
    prepared = run_prepare(folder, fields, write_image_data(folder / "photos", 20))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return ask(prepared, {"image": file.getvalue()})[0], transform(PICTURE)[None]


def saved(folder, architecture, classes):
    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=classes).eval().requires_grad_(False)
    config = {"architecture": architecture, "num_classes": classes, "pretrained_cfg": model.pretrained_cfg}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"label_names": ["disc", "rows", "columns"]}))
    save_file(model.state_dict(), folder / "model.safetensors")
    return model


def test_a_classifier_gives_timms_probabilities(tmp_path):
    model = saved(tmp_path / "model", "test_vit", 3)

    answer, pixels = answer_and_pixels(tmp_path, model, "model")

    np.testing.assert_allclose(answer.detail, model(pixels).softmax(1)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("architecture", "classes", "fields"),
    [("test_vit", 0, {}), ("test_resnet", 3, {"task": "ImageEmbedding"})],
)
def test_without_its_head_it_gives_timms_features(tmp_path, architecture, classes, fields):
    model = saved(tmp_path / "model", architecture, classes)
    model.reset_classifier(0)

    answer, pixels = answer_and_pixels(tmp_path, model, {"uri": "model", **fields})

    np.testing.assert_allclose(answer.outputs["embedding"], model(pixels)[0], atol=1e-5)
