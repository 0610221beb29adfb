"""Which pixels a build chooses, and what its gate compares."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest
from PIL import Image

from quantfleet_runtime.stages.quantize import quantize
from quantfleet_runtime.targets import cpu, load_target
from quantfleet_runtime.targets.serving_artifact import _same_float_model
from quantfleet_runtime.tasks import is_fast, load_task
from tests.support.preparing import run_prepare
from tests.support.small_builds import context, prepared_colours

BRIGHTEST_CHANNEL = """<ir_version: 8, opset_import: ["": 13]>
colours (float[N, 3, 8, 8] x) => (float[N, 3] logits) { logits = ReduceMax<axes=[2, 3], keepdims=0>(x) }"""


@pytest.fixture
def build(tmp_path):
    """On noise, the brightest channel depends on the last bit. A tint settles it."""

    def run(pinned=None, *, tint=0, suffix="jpg", **sections):
        onnx.save(onnx.parser.parse_model(BRIGHTEST_CHANNEL), tmp_path / "model.onnx")
        (tmp_path / "photos").mkdir()
        for row, pixels in enumerate(np.random.default_rng(0).integers(0, 150, (80, 64, 64, 3), np.uint8)):
            pixels[..., row % 3] += tint
            Image.fromarray(pixels).save(tmp_path / f"photos/{row}.{suffix}")
        model = {"uri": str(tmp_path / "model.onnx"), "image": {}, "imagePreprocessing": pinned}
        run.prepared = prepared = run_prepare(tmp_path, model, tmp_path / "photos", **sections)
        sections |= {"gate": {"minSamples": 8}, "report": {"batchSizes": [1]}}
        given = context(tmp_path / "scratch", model=model, **sections)
        load_target("CPU").calibrate(given, prepared, tmp_path / "calibrated")
        quantize(given, prepared, tmp_path / "calibrated", tmp_path / "artifact")
        report = json.loads((tmp_path / "artifact/report.json").read_text())
        way = report["recipe"]["model"]["imagePreprocessing"]
        if report["gate"]["passed"]:
            assert bool(load_task(tmp_path / "artifact/task").image.fast) == (way == "Fast")
        return way, report["gate"], " ".join(report["warnings"])

    return run


def test_jpegs_get_the_fast_pixels_from_calibration_on(build):
    way, gate, warnings = build(tint=100)
    assert (way, gate["passed"]) == ("Fast", True)
    assert load_task(build.prepared.task_folder).image.fast
    assert gate["interval"]["method"] != "none", "the same graph on other pixels is not the same model"
    assert "imagePreprocessing" not in warnings


@pytest.mark.parametrize(
    "options", [{"pinned": "Exact"}, {"suffix": "png"}, {"quantization": {"approach": "None"}}], ids=str
)
def test_the_exact_pixels_stay_where_the_fast_ones_are_not_wanted_or_not_scored(build, options):
    way, gate, warnings = build(**options)
    assert (way, gate["agreement"]) == ("Exact", 100)
    assert "imagePreprocessing" not in warnings


def test_a_model_that_only_the_fast_pixels_fail_is_published_with_the_exact_ones(build, tmp_path):
    way, gate, warnings = build()
    assert (way, gate["passed"], gate["agreement"]) == ("Exact", True, 100)
    assert "the fast way failed the gate (agreement is" in warnings
    assert _same_float_model(tmp_path / "artifact", build.prepared), "the next build compares with it"


def test_pinned_fast_pixels_are_scored_against_the_float_model_on_exact_ones(build, tmp_path):
    way, gate, warnings = build("Fast")
    assert (way, gate["passed"]) == ("Fast", False)
    assert not (tmp_path / "artifact/model.onnx").exists()
    assert "set model.imagePreprocessing: Exact" in warnings
    advice = json.loads((tmp_path / "artifact/report.json").read_text())["advice"]
    assert "exact pixels" in advice[0]["text"]
    assert all("Exact" in json.dumps(each) for each in advice if "float model" in each["text"])


def test_pinned_fast_pixels_that_the_gate_does_not_see_are_warned_of(build):
    way, _, warnings = build("Fast", suffix="png")
    assert way == "Fast"
    assert "applies to only 0 of the gate's" in warnings


@pytest.mark.parametrize("pinned", [None, "Fast"])
def test_the_search_aims_at_the_pixels_that_can_fail_the_build(tmp_path, monkeypatch, pinned):
    prepared = prepared_colours(tmp_path / "prepared")
    load_task(prepared.task_folder).settings.with_fast_pictures(True).save(prepared.task_folder)
    model = {"uri": "model", "imagePreprocessing": pinned}
    given = context(tmp_path / "scratch", model=model, quantization={"searchSeconds": 0})
    tuned_on, tuning = [], cpu.Tuning
    monkeypatch.setattr(cpu, "Tuning", lambda *given: tuned_on.append(is_fast(given[1])) or tuning(*given))
    cpu.TARGET.calibrate(given, prepared, tmp_path / "calibrated")
    cpu.TARGET.quantize(given, prepared, tmp_path / "calibrated", tmp_path / "artifact")
    assert tuned_on == [bool(pinned)]
