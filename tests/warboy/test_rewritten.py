"""Furiosa's own optimizer and quantizer take what the prepare stage has rewritten for them."""

import json

import onnx
import torch
import transformers

from tests.support.models import write_image_data
from tests.support.preparing import run_prepare


def test_swin_builds_with_no_arithmetic_on_shapes_left(sdk, tmp_path):
    torch.manual_seed(0)
    sizes = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "window_size": 4}
    config = transformers.SwinConfig(depths=[2, 1], num_heads=[2, 2], num_labels=3, **sizes)
    transformers.SwinForImageClassification(config).save_pretrained(tmp_path / "model")
    model = {"uri": "model", "image": {"height": 16, "width": 16, "mean": [0.5], "std": [0.5]}}
    data = {"uri": write_image_data(tmp_path / "photos", 30), "ignoreLabels": True}
    prepared = run_prepare(tmp_path, model, data, target="Warboy")

    artifact = sdk.build(
        prepared,
        calibration={"method": "MinMax"},
        quantization={"searchSeconds": 0},
        warboy={"batchSize": 2},
        gate={"minSamples": 8, "minAgreementPercent": 0.0},
    )

    assert "Shape" not in {node.op_type for node in onnx.load(artifact / "furiosa.onnx").graph.node}
    assert json.loads((artifact / "report.json").read_text())["gate"]["samples"] >= 8
