"""Detectors of transformers give the boxes of their own post-processing."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.support.detectors import NAMES, png, write_yolo_data
from tests.support.preparing import ask, run_prepare

pytestmark = pytest.mark.slow

SMALL = {
    "backbone_config": transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], out_features=["stage1"]
    ),
    "id2label": dict(enumerate(NAMES)),
    "num_queries": 6,
    "d_model": 32,
    "init_std": 0.3,
    **{f"{part}_layers": 1 for part in ("encoder", "decoder")},
    **{f"{part}_ffn_dim": 16 for part in ("encoder", "decoder")},
}
SIZE = {"shortest_edge": 40, "longest_edge": 64}


@pytest.mark.parametrize(
    "family", ["Detr", "ConditionalDetr"], ids=["with a class for no object", "with a score for each class"]
)
def test_boxes_are_those_of_transformers_at_each_shape(tmp_path, family):
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForObjectDetection")(
        getattr(transformers, f"{family}Config")(**SMALL)
    ).eval()
    processor = getattr(transformers, f"{family}ImageProcessorPil")(size=SIZE)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    source = {"uri": "model", "detection": {"scoreThreshold": 0.01}}

    prepared = run_prepare(tmp_path, source, write_yolo_data(tmp_path / "data", 20))

    for shape in ((90, 120, 3), (211, 70, 3)):
        picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
        with torch.no_grad():
            outputs = model(**processor(picture, return_tensors="pt"))
        [theirs] = processor.post_process_object_detection(outputs, 0.01, [shape[:2]])
        best = theirs["scores"].argsort(descending=True)[: SMALL["num_queries"]]
        ours = json.loads(ask(prepared, {"image": png(picture)})[0].outputs["detections"].item())
        assert len(ours) == len(best) > 1
        assert [one["label"] for one in ours] == [NAMES[index] for index in theirs["labels"][best]]
        np.testing.assert_allclose([one["score"] for one in ours], theirs["scores"][best], atol=1e-4)
        np.testing.assert_allclose([one["box"] for one in ours], theirs["boxes"][best], atol=0.02)
