"""The quantize stage, around a target that hands it a given file."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import StageResult
from quantfleet_runtime.core.artifact import Execution, read_info, require_servable
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.quantization.outcome import Candidate, Quantized, Search
from quantfleet_runtime.report import latency, performance
from quantfleet_runtime.stages import quantize as stage
from quantfleet_runtime.targets import load_target
from quantfleet_runtime.tasks import distribution, load_task, self_check
from tests.support.small_builds import COLOURS, colour_model, context, node, pictures, prepared_colours

CLOSE = 7.9 * np.eye(3, 8)
SWAPPED = 8 * np.eye(3, 8)[[1, 0, 2]]


@pytest.fixture
def build(tmp_path, monkeypatch):
    def run(model, rows=None, float_model=None, result=None, **options):
        def hand_over(self, context, prepared, calibrated, output):
            onnx.save(model, output / "model.onnx")
            return result or Quantized("given", {"approach": "Static"})

        monkeypatch.setattr(type(load_target("CPU")), "quantize", hand_over)
        prepared = prepared_colours(tmp_path / "prepared", rows, float_model)
        stage.quantize(context(tmp_path / "scratch", **options), prepared, tmp_path, tmp_path / "artifact")
        return tmp_path / "artifact"

    return run


def report_of(artifact):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads((artifact / "report.json").read_text(), parse_constant=refuse)


def batch_dependent():
    """Right alone, but in a batch every row gets the batch's mean."""
    model = colour_model()
    model.graph.node[-1].output[0] = "own"
    model.graph.node.extend(
        [
            node("ReduceMean", ["own"], ["mean"], axes=[0]),
            node("Shape", ["own"], ["shape"]),
            node("Expand", ["mean", "shape"], ["logits"]),
        ]
    )
    return model


def test_a_model_that_passes_becomes_a_servable_artifact_with_its_report(build):
    artifact = build(colour_model(CLOSE))
    assert {f.name for f in artifact.iterdir()} == {
        *(
            "artifact.json",
            "distribution.json",
            "model.onnx",
            "report.html",
            "report.json",
            "self-check",
            "task",
        )
    }
    recorded = distribution.read(artifact)
    assert (sum(recorded.classes.values()), all(recorded.classes[name] for name in COLOURS)) == (200, True)
    assert sum(recorded.inputs["brightness"].rows) == report_of(artifact)["samples"]["calibration"]
    assert onnx.load(artifact / "model.onnx") == colour_model(CLOSE)
    require_servable(read_info(artifact), simulate=False)
    report = report_of(artifact)
    expected = {"passed": True, "metric": "accuracy", "float": 100, "quantized": 100, "samples": 200}
    assert report["gate"].items() >= expected.items()
    assert report["recipe"] == {
        "name": "given",
        "approach": "Static",
        "model": {"imagePreprocessing": "Exact"},
    }
    assert report["speedup"] > 0
    assert report["size"]["quantizedBytes"] == (artifact / "model.onnx").stat().st_size
    assert report["sources"]["model"]["content"].startswith("sha256:")
    assert read_info(artifact).summary.origin.commit == report["sources"]["model"]["content"]
    assert report["versions"]["onnx"] == onnx.__version__


def test_a_model_that_fails_leaves_its_report_and_no_model(build):
    artifact = build(colour_model(SWAPPED), pictures(201, 3))
    assert {f.name for f in artifact.iterdir()} == {"artifact.json", "report.html", "report.json"}
    info = read_info(artifact)
    assert report_of(artifact)["gate"]["quantized"] == pytest.approx(100 / 3, abs=1e-9)
    assert info.summary.gate.quantized == 33.33
    assert "gate.maxDropPoints" in info.verdict
    with pytest.raises(Failure, match="failed its gate"):
        require_servable(info, simulate=False)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_outputs_that_are_not_finite_fail_even_a_gate_that_allows_any_drop(build, value):
    head = CLOSE.copy()
    head[0, 0] = value
    gate = report_of(build(colour_model(head), gate={"maxDropPoints": 100}))["gate"]
    assert not gate["passed"]
    assert "NaN or infinity" in gate["reason"]


@pytest.mark.parametrize("independent", [True, False])
def test_the_gate_batches_as_the_server_will(build, independent):
    result = Quantized("given", {}, Execution(independent_rows=independent))
    info = read_info(build(batch_dependent(), result=result))
    assert info.execution.independent_rows == independent
    assert info.summary.gate.passed != independent


def test_the_gate_opens_the_model_with_the_servers_session_options(build):
    result = Quantized("given", {}, Execution(session_config={"session.load_model_format": "ORT"}))
    with pytest.raises(Failure, match=r"cannot load model\.onnx"):
        build(colour_model(CLOSE), result=result)


def test_an_odd_node_name_does_not_cost_a_passed_build(build):
    model = colour_model(CLOSE)
    model.graph.node[-1].name = 'a "quoted\\ name'
    assert report_of(build(model))["gate"]["passed"]


def test_the_float_model_itself_needs_no_confidence(build):
    report = report_of(build(colour_model(), gate={"requireConfidence": True}))
    assert (report["gate"]["passed"], report["warnings"]) == (True, [])


def test_rows_that_also_calibrated_are_counted_whatever_their_names(build):
    copies = [replace(sample, origin="copy.png") for sample in pictures(24, 1)[:7]]
    report = report_of(build(colour_model(CLOSE), copies + pictures(200, 3)))
    assert report["gate"]["overlappingSamples"] == 7
    assert any("7 of the gate's 207 rows" in warning for warning in report["warnings"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"rows": pictures(199, 3)}, Cause.TOO_FEW_SAMPLES),
        ({"float_model": colour_model(SWAPPED)}, Cause.LABELS_MISMATCHED),
        ({"float_model": colour_model(CLOSE * np.nan)}, Cause.INVALID_MODEL),
        ({"report": {"inputLengths": [64]}}, Cause.INVALID_SPEC),
    ],
)
def test_a_build_that_could_have_no_verdict_stops_before_the_search(build, tmp_path, arguments, cause):
    with pytest.raises(Failure) as caught:
        build(None, **arguments)
    assert caught.value.cause is cause
    assert not (tmp_path / "artifact").exists()


def test_the_summary_fits_a_termination_message_whatever_the_warnings(build):
    result = Quantized('"' * 900, {}, warnings=('"' * 900, "\x01é" * 900) * 20)
    info = read_info(build(colour_model(SWAPPED), result=result))
    message = StageResult(
        cause=Cause.GATE_FAILED, message=info.verdict, digest="0" * 71, summary=info.summary
    )
    assert len(message.as_json().encode()) < 3500
    assert info.summary.warnings[-1] == "36 more in the report"


def test_the_self_check_covers_every_answer_and_holds_no_labels_or_names(build):
    artifact = build(colour_model(CLOSE))
    task, engine = load_task(artifact / "task"), OnnxEngine(artifact / "model.onnx")
    samples = self_check.recorded_samples(artifact)
    encoded = [task.encode(sample.inputs) for sample in samples]
    assert len(samples) == 4
    assert {task.decode(e, engine.run(e.tensors)).outputs["label"].item() for e in encoded} == set(COLOURS)
    assert {(sample.label, sample.origin) for sample in samples} == {(None, "")}


def test_the_self_check_takes_a_slightly_different_device_but_no_broken_one(build):
    artifact = build(colour_model(CLOSE))
    task, engine = load_task(artifact / "task"), OnnxEngine(artifact / "model.onnx")
    self_check.verify(artifact, task, lambda t: {"logits": 0.9 * engine.run(t)["logits"]}, 0.1)
    broken = [
        lambda t: {"logits": np.array([[9.0, 0, 0]])},
        lambda t: {"logits": np.nan * engine.run(t)["logits"]},
        lambda t: {},
    ]
    for run in broken:
        with pytest.raises(Failure, match=r"self-check sample \d of 4") as caught:
            self_check.verify(artifact, task, run, 0.1)
        assert caught.value.cause is Cause.SELF_CHECK_FAILED
    shutil.rmtree(artifact / "self-check")
    with pytest.raises(Failure, match="no readable self-check"):
        self_check.verify(artifact, task, engine.run, 0.1)


@pytest.mark.parametrize(("milliseconds", "warns"), [(0.89, False), (1.25, True)])
def test_a_slow_model_is_warned_about_by_the_speedup_that_the_report_shows(
    build, monkeypatch, milliseconds, warns
):
    timings = [
        latency.Timing(model=model, batch_size=1, milliseconds=ms, rows_per_second=1000 / ms)
        for model, ms in {latency.FLOAT: 1, latency.QUANTIZED: milliseconds}.items()
    ]
    monkeypatch.setattr(performance, "measure", lambda models, loads: (timings, []))
    search = Search(candidates=[Candidate(name="given", agreement=100, relative_latency=1.02, chosen=True)])
    report = report_of(build(colour_model(CLOSE), result=Quantized("given", {}, search=search)))
    assert report["speedup"] == round(1 / milliseconds, 2)
    assert any("slower than the float model (the speedup is 0.80)" in w for w in report["warnings"]) == warns
    assert any("slower" in warning for warning in report["warnings"]) == warns
