"""Vectors for pictures equal those of transformers, from a manifest to a server's answer."""

import base64
import io
import json

import numpy as np
import pytest
import torch
import transformers
import tritonclient.grpc
from PIL import Image

import quantfleet
from quantfleet_api.failures import Failure
from tests.serving.running import running
from tests.support.models import write_image_data
from tests.support.preparing import ask, run_prepare

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VISION = {**SMALL, "image_size": 32, "patch_size": 8}
PROCESSOR = transformers.BitImageProcessorPil(
    size={"shortest_edge": 36}, crop_size={"height": 32, "width": 32}
)
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8))
PIXELS = PROCESSOR(PICTURE, return_tensors="pt")["pixel_values"]


def dinov2():
    return transformers.Dinov2Model(transformers.Dinov2Config(**VISION))


def clip():
    config = transformers.CLIPConfig(text_config=SMALL, vision_config=VISION, projection_dim=12)
    return transformers.CLIPModel(config)


def clip_tower():
    config = transformers.CLIPVisionConfig(**VISION, projection_dim=12)
    return transformers.CLIPVisionModelWithProjection(config)


def vit_classifier():
    return transformers.ViTForImageClassification(transformers.ViTConfig(**VISION))


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    return transformers.ResNetModel(config)


def saved(make, folder):
    torch.manual_seed(0)
    model = make().eval().requires_grad_(False)
    model.save_pretrained(folder)
    PROCESSOR.save_pretrained(folder)
    return model


def png():
    PICTURE.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def vector_of(prepared):
    return ask(prepared, {"image": png()})[0].outputs["embedding"]


def unit(vectors):
    return torch.nn.functional.normalize(vectors, dim=-1)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_image_data(tmp_path_factory.mktemp("photos"), 30)


@pytest.mark.parametrize(
    ("make", "fields", "expected"),
    [
        (dinov2, {}, lambda model: model(PIXELS).pooler_output),
        (dinov2, {"pooling": "Mean"}, lambda model: model(PIXELS).last_hidden_state.mean(1)),
        (clip, {"normalize": True}, lambda model: model(torch.tensor([[1]]), PIXELS).image_embeds),
        (clip_tower, {}, lambda model: model(PIXELS).image_embeds),
        (resnet, {}, lambda model: model(PIXELS).pooler_output.flatten(1)),
        (vit_classifier, {"task": "ImageEmbedding"}, lambda model: model.vit(PIXELS).last_hidden_state[:, 0]),
    ],
)
def test_a_vector_is_that_of_transformers(tmp_path, photos, make, fields, expected):
    model = saved(make, tmp_path / "model")

    prepared = run_prepare(tmp_path, {"uri": tmp_path / "model", **fields}, photos)

    np.testing.assert_allclose(vector_of(prepared), expected(model)[0], atol=1e-5)


def test_tokens_are_pooled_only_in_a_way_that_is_known(tmp_path, photos):
    model = saved(dinov2, tmp_path / "model")
    by_token = run_prepare(tmp_path, {"uri": tmp_path / "model", "pooling": "CLS"}, photos)
    (tmp_path / "model/model.safetensors").unlink()
    (tmp_path / "model/model.onnx").write_bytes(by_token.model.read_bytes())
    expected = model(PIXELS).pooler_output[0]

    np.testing.assert_allclose(vector_of(run_prepare(tmp_path, "model", photos)), expected, atol=1e-5)

    (tmp_path / "model/config.json").unlink()
    with pytest.raises(Failure, match=r"model\.pooling.*CLS"):
        run_prepare(tmp_path, {"uri": "model", "task": "ImageEmbedding"}, photos)
    advised = run_prepare(tmp_path, {"uri": "model", "pooling": "CLS"}, photos)
    np.testing.assert_allclose(vector_of(advised), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("architecture", "fields", "advice"),
    [
        ("Dinov2Model", {"task": "Embedding"}, "set ImageEmbedding"),
        ("ViTForMaskedImageModeling", {}, "set model.task: ImageEmbedding"),
        ("BertForSequenceClassification", {"task": "ImageEmbedding"}, "remove model.task"),
    ],
)
def test_the_wrong_task_gets_the_right_advice(tmp_path, photos, architecture, fields, advice):
    saved(dinov2, tmp_path / "model")
    (tmp_path / "model/config.json").write_text(json.dumps({"architectures": [architecture]}))

    with pytest.raises(Failure, match=advice):
        run_prepare(tmp_path, {"uri": "model", **fields}, photos)


def test_it_is_gated_by_its_neighbors_and_served(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTFLEET_CACHE", str(tmp_path / "cache"))
    expected = unit(saved(dinov2, tmp_path / "model")(PIXELS).pooler_output)[0].numpy()
    spec = {
        "target": "CPU",
        "model": {"uri": tmp_path / "model", "normalize": True},
        "calibration": {"data": {"uri": write_image_data(tmp_path / "photos", 120)}, "samples": 16},
        "gate": {"minSamples": 50},
        "report": {"batchSizes": [1]},
    }

    def build(name, **quantization):
        head = {"apiVersion": "quantfleet.dev/v1alpha1", "kind": "QuantizedModel", "metadata": {"name": name}}
        sections = {"quantization": {"searchSeconds": 0, **quantization}}
        return quantfleet.build(head | {"spec": spec | sections}, tmp_path / name)

    ruined = build("ruined", approach="Static", minRealRange=1000)
    assert not ruined.passed
    assert ruined.report["gate"]["neighbors"]["result"] == "failed"

    built = build("good", approach="Dynamic")
    assert built.passed
    with running(built.folder, tmp_path) as server:
        rest = server.post("/predict", json={"image": base64.b64encode(png()).decode()}).json()
        with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
            image = tritonclient.grpc.InferInput("image", [1], "BYTES")
            answer = client.infer("model", [image.set_data_from_numpy(np.array([png()], object))])
        for_texts = server.post("/v1/embeddings", json={"model": "any", "input": "a cat"})
    assert expected @ rest["embedding"] > 0.999
    np.testing.assert_allclose(answer.as_numpy("embedding"), [rest["embedding"]], atol=1e-6)
    assert for_texts.status_code == 404
    assert "ImageEmbedding" in for_texts.json()["error"]["message"]
