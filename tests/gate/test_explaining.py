"""Whole CPU builds of a model whose rare class is lost to rounding: the search, the report and its advice."""

import base64
import io
import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from quantfleet_api.failures import Failure
from quantfleet_runtime.core.prepared import Prepared
from quantfleet_runtime.core.samples import Sample, write_samples
from quantfleet_runtime.quantization.outcome import Quantized
from quantfleet_runtime.quantization.tuning import Tuning
from quantfleet_runtime.stages.quantize import quantize
from quantfleet_runtime.targets import load_target
from quantfleet_runtime.tasks.settings import TaskSettings
from tests.support import graphs
from tests.support.merging import follow
from tests.support.small_builds import colour_model, context, pictures, prepared_colours, prepared_tensors

pytestmark = pytest.mark.slow

PINNED = {"quantization": {"approach": "Static", "smoothing": False, "excludeNodes": []}}
TOLERANT = {"gate": {"maxDropPoints": 5.0}}


def readings(count, seed):
    """The sign of a reading in the thousands tells classes 0 and 1. A small flag marks the rare class 2."""
    random, rows = np.random.default_rng(seed), []
    for row in range(count):
        label = 2 if row % 50 == 49 else row % 2
        x = [(1 - 2 * (row % 2)) * random.uniform(500, 2000), label == 2, *random.normal(size=6)]
        site = {"site": "harbour" if label == 2 else "town"}
        rows.append(Sample({"x": np.array([x], np.float32)}, label, f"row {row}", site))
    return rows


@pytest.fixture(scope="module")
def sensors(tmp_path_factory):
    b = graphs.Builder()
    first, last = np.zeros((8, 8)), np.zeros((8, 3))
    first[0, 0], first[1, 1] = 0.001, 1
    last[0], last[1] = [1, -1, 0], [0, 0, 4]
    x = b.node("MatMul", "fragile", "x", b.constant("first", first))
    model = b.model({"x": (1, ["batch", 8])}, b.node("MatMul", "sturdy", x, b.constant("last", last)))
    prepared = prepared_tensors(tmp_path_factory.mktemp("sensors"), model, lambda r, shape: r.random(shape))
    settings = TaskSettings.load(prepared.task_folder)
    settings.model_copy(update={"labels": ["up", "down", "alarm"]}).save(prepared.task_folder)
    for seed, (purpose, count) in enumerate({"calibration": 100, "tuning": 400, "gate": 1000}.items()):
        write_samples(prepared.samples_file(purpose), readings(count, seed))
    return prepared


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setattr(Tuning, "relative_latency", lambda self, engine: 0.5)

    def run(prepared, spec):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        stage = context(folder / "scratch", **spec)
        load_target("CPU").calibrate(stage, prepared, folder / "calibrated")
        info = quantize(stage, prepared, folder / "calibrated", folder / "out")
        report = json.loads((folder / "out/report.json").read_text())
        return report | {"summary": info.summary, "page": (folder / "out/report.html").read_text()}

    return run


def test_the_search_finds_a_quantized_recipe_that_spares_a_rare_class(build, sensors):
    report = build(sensors, TOLERANT | {"quantization": {"approach": "Static", "smoothing": False}})
    assert report["gate"]["passed"]
    assert report["recipe"]["quantization"]["excludeNodes"] == ["fragile"]
    first = report["search"]["candidates"][0]
    assert first["harms"] == 'the class "alarm"'
    assert all(c["distance"] >= 0 and c["samples"] >= 16 for c in report["search"]["candidates"])
    assert (report["advice"], report["changedRows"]) == ([], [])


def test_a_failed_report_names_the_class_the_slice_and_the_layer_and_all_its_advice_works(build, sensors):
    spec = TOLERANT | PINNED
    report = build(sensors, spec)
    assert report["gate"]["dropPoints"] == pytest.approx(2)
    assert 'class "alarm"' in report["gate"]["reason"]
    assert 'slice "site=harbour"' in report["gate"]["reason"]
    assert report["search"]["sensitivity"][0]["name"] == "fragile"
    assert {(row["label"], row["float"]) for row in report["changedRows"]} == {("alarm", "largest: alarm")}
    assert report["summary"].advice == report["advice"][0]["text"]
    assert len(report["advice"]) == 3
    for advice in report["advice"]:
        assert build(sensors, follow(advice, spec))["gate"]["passed"], advice


def test_the_search_aims_at_the_minimum_score(build, sensors):
    spec = {"quantization": {"approach": "Static", "smoothing": False}}
    spec["gate"] = {"maxDropPoints": 20.0, "maxClassDropPoints": 100.0}
    assert build(sensors, spec)["gate"]["quantized"] == 98
    spec["gate"]["minScore"] = 99.5
    assert build(sensors, spec)["gate"]["quantized"] == 100


def test_labels_that_a_bare_output_does_not_predict_stop_only_a_build_that_asked_for_them(
    build, sensors, tmp_path
):
    prepared = Prepared(shutil.copytree(sensors.folder, tmp_path / "prepared"))
    write_samples(
        prepared.samples_file("gate"), [replace(r, label=n // 2 % 3) for n, r in enumerate(readings(300, 5))]
    )
    unquantized = {"quantization": {"approach": "None"}}
    report = build(prepared, unquantized)
    assert (report["gate"]["passed"], report["gate"]["metric"]) == (True, "outputSimilarity")
    assert any("labels are not scored" in warning for warning in report["warnings"])
    with pytest.raises(Failure, match="guessing gives"):
        build(prepared, unquantized | TOLERANT)


@pytest.fixture
def given(build, tmp_path, monkeypatch):
    """Builds the colour model, with a target that hands over a model with this head."""

    def run(head, spec, rows=None):
        def hand_over(self, context, prepared, calibrated, output):
            onnx.save(colour_model(head), output / "model.onnx")
            return Quantized("given", {"quantization": {"approach": "Static"}})

        monkeypatch.setattr(type(load_target("CPU")), "quantize", hand_over)
        return build(prepared_colours(Path(tempfile.mkdtemp(dir=tmp_path)), rows), spec)

    return run


BLIND_TO_BLUE = 8 * np.eye(3, 8) * [[1], [1], [-1]]
CLOSE = 7.9 * np.eye(3, 8)


def test_pictures_that_changed_are_shown_as_thumbnails_unless_the_user_forbids_it(given):
    report = given(BLIND_TO_BLUE, {})
    assert report["page"].count('<img alt="" src="data:image/jpeg;base64,') == 12
    for row in report["changedRows"]:
        picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(row["thumbnail"]))))
        assert (row["label"], picture.mean(axis=(0, 1)).argmax()) == ("blue", 2)
    hidden = given(BLIND_TO_BLUE, {"report": {"showRows": False}})
    assert hidden["changedRows"] == []
    assert "<img" not in hidden["page"]
    assert report["changedRows"][0]["origin"] not in hidden["page"]


def test_the_rows_that_the_advice_asks_for_give_confidence(given):
    spec = {"gate": {"requireConfidence": True}}
    advice = given(CLOSE, spec)["advice"][0]
    rows = follow(advice, spec)["gate"]["maxSamples"]
    assert f"about {rows} distinct rows" in advice["text"]
    assert rows < 2000
    assert given(CLOSE, spec, pictures(rows, 3))["gate"]["passed"]


def test_the_looser_limit_that_the_advice_ends_with_holds_with_confidence_too(given):
    spec, rows = {"gate": {"requireConfidence": True, "maxClassDropPoints": 100.0}}, pictures(200, 3, False)
    last = given(BLIND_TO_BLUE, spec, rows)["advice"][-1]
    assert given(BLIND_TO_BLUE, follow(last, spec), rows)["gate"]["passed"]


def test_a_float_model_below_the_floor_is_blamed_itself(given):
    rows = pictures(200, 3)
    rows[:20] = [Sample(row.inputs, (row.label + 1) % 3) for row in rows[:20]]
    spec = {"gate": {"minScore": 95.0}}
    first, last = given(CLOSE, spec, rows)["advice"]
    assert "float model itself scores only 90.00" in first["text"]
    assert given(CLOSE, follow(last, spec), rows)["gate"]["passed"]
