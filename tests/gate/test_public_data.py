"""Real models on public labelled data, through the command that users run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def data():
    if not os.environ.get("QUANTFLEET_DATA"):
        pytest.skip("QUANTFLEET_DATA does not name the folder of public data")
    return Path(os.environ["QUANTFLEET_DATA"]).resolve()


def build(folder, spec, *flags):
    manifest = {"apiVersion": "quantfleet.dev/v1alpha1", "kind": "QuantizedModel", "metadata": {"name": "m"}}
    (folder / "m.yaml").write_text(json.dumps({**manifest, "spec": spec}))
    command = [
        sys.executable,
        "-m",
        "quantfleet_cli.main",
        "build",
        folder / "m.yaml",
        "--output",
        folder / "out",
    ]
    result = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads((folder / "out" / "report.json").read_text())


def test_distilbert_scores_its_known_accuracy_on_sst2_and_quantized_stays_within_a_point(data, tmp_path):
    spec = {
        "target": "CPU",
        "model": {"uri": "hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english"},
        "calibration": {"data": {"uri": str(data / "sst2/train.tsv")}},
        # One recipe, as a timed search would make this test depend on the machine's speed.
        "quantization": {"approach": "Dynamic", "perChannel": True, "reduceRange": True, "searchSeconds": 0},
        "gate": {"data": {"uri": str(data / "sst2/dev.tsv")}},
    }
    report = build(tmp_path, spec)
    gate = report["gate"]
    assert (gate["passed"], gate["metric"], gate["samples"]) == (True, "accuracy", 872)
    assert round(gate["float"], 2) == 91.06
    assert gate["quantized"] >= gate["float"] - 1
    assert report["size"]["quantizedBytes"] < 0.6 * report["size"]["floatBytes"]
    assert {timing["model"] for timing in report["latency"]} == {"PyTorch", "Float ONNX", "Quantized"}


def test_resnet_50_for_warboy_stays_within_one_and_a_half_points(data, tmp_path):
    if not os.environ.get("QUANTFLEET_WARBOY_PYTHON"):
        pytest.skip("QUANTFLEET_WARBOY_PYTHON does not name an interpreter with Furiosa's SDK")
    spec = {
        "target": "Warboy",
        "model": {"uri": "hf://microsoft/resnet-50"},
        "calibration": {"data": {"uri": str(data / "imagenet/calibration")}},
        # With these two the search runs out of time, and its recipe depends on the machine's speed.
        "quantization": {"learnedRounding": False, "tunedRanges": False},
        "gate": {"data": {"uri": str(data / "imagenet/evaluation")}, "maxDropPoints": 1.5},
    }
    gate = build(tmp_path, spec, "--simulate-npus")["gate"]
    assert (gate["passed"], gate["scoredOn"], gate["samples"]) == (True, "Simulation", 400)
    assert gate["float"] > 85
    assert gate["quantized"] >= gate["float"] - 1.5
    assert gate["agreement"] < 100, "the gate scored a float graph"
