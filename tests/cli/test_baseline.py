"""`quantfleet build --baseline`, and the stages as a Job runs them while a revision serves."""

import json
import logging
import os
import shutil
import tarfile
from pathlib import Path

import pytest
import yaml

from quantfleet import output_folder
from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import BUILD_STAGES, JobRequest
from quantfleet_api.schema import LOCAL
from quantfleet_api.spec.root import Spec
from quantfleet_cli import build
from quantfleet_cli.main import main
from quantfleet_runtime.stages.pipeline import run_stage
from quantfleet_runtime.store.layout import Layout
from tests.support import models

pytestmark = pytest.mark.slow

STRICT = {"baseline": {"maxDropPoints": 2}}
RELEASED = Path(__file__).parents[1] / "compatibility/v1"


def spec_of(model, gate):
    return {
        "target": "CPU",
        "model": {"uri": model},
        "calibration": {"data": {"uri": "reviews.csv"}, "samples": 16},
        "quantization": {"approach": "Dynamic", "searchSeconds": 0},
        "gate": {"maxSamples": 200, "maxDropPoints": 3, **gate},
    }


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    models.tiny_text_onnx(folder / "first")
    models.worse_text_onnx(folder / "second")
    models.write_text_data(folder / "reviews.csv", 400)
    return folder


@pytest.fixture
def quantfleet(project, monkeypatch, capsys):
    monkeypatch.setenv("QUANTFLEET_CACHE", str(project / "cache"))
    monkeypatch.setattr(build.signal, "signal", lambda *_: None)
    monkeypatch.setattr(build, "show_progress", lambda: None)

    def run(model, gate, output, baseline=None, expect=0, **sections):
        manifest = {
            "apiVersion": "quantfleet.dev/v1alpha1",
            "kind": "QuantizedModel",
            "metadata": {"name": "m"},
        }
        (project / "m.yaml").write_text(yaml.safe_dump(manifest | {"spec": spec_of(model, gate) | sections}))
        flags = ["--baseline", str(baseline)] if baseline else []
        code = main(["build", str(project / "m.yaml"), "-o", str(output), "--simulate-npus", *flags])
        printed = "".join(capsys.readouterr())
        assert code == expect, printed
        return printed

    return run


@pytest.fixture
def serving(quantfleet, tmp_path):
    quantfleet("first", STRICT, tmp_path / "serving")
    return tmp_path / "serving"


def comparison_in(folder):
    return json.loads((folder / "report.json").read_text())["gate"].get("baseline")


def test_a_worse_model_is_refused_whatever_the_cache_holds_and_one_search_serves_all(
    quantfleet, serving, tmp_path, caplog
):
    out = tmp_path / "out"
    quantfleet("second", STRICT, out)
    assert comparison_in(out) is None

    caplog.set_level(logging.INFO)
    assert "worse than the one before it" in quantfleet("second", STRICT, out, serving, expect=1)
    found = comparison_in(out)
    assert (found["digest"], found["passed"]) == (output_folder.verify(serving)[1], False)
    assert found["serving"] > 95 > 90 > found["quantized"]
    assert not (out / "model.onnx").exists()

    assert "Warning:  the model is worse" in quantfleet("second", {}, out, serving)
    assert caplog.messages.count("search: found in the cache") == 2


def test_the_baseline_may_be_the_output_and_survives_a_refusal(quantfleet, serving):
    before = output_folder.verify(serving)
    assert "rejected/report.html" in quantfleet("second", STRICT, serving, serving, expect=1)
    assert output_folder.verify(serving) == before
    assert comparison_in(serving / "rejected")["worse"]

    assert "Baseline: accuracy is" in quantfleet("first", STRICT, serving, serving)
    assert comparison_in(serving)["dropPoints"] == 0
    assert not (serving / "rejected").exists()
    settled = output_folder.verify(serving)
    quantfleet("first", STRICT, serving, serving)
    assert output_folder.verify(serving) == settled


def test_a_folder_that_is_no_passed_artifact_is_refused(quantfleet, project, serving, tmp_path):
    quantfleet("second", STRICT, tmp_path / "failed", serving, expect=1)
    altered = shutil.copytree(serving, tmp_path / "altered")
    (altered / "model.onnx").write_bytes(b"")
    for folder, words in {
        tmp_path / "absent": "holds no artifact",
        project / "first": "holds no artifact",
        project / "reviews.csv": "holds no artifact",
        tmp_path / "failed": "failed its gate",
        altered: "does not match its digest",
    }.items():
        printed = quantfleet("first", {}, tmp_path / "out", folder, expect=2)
        assert printed.startswith(f"error: --baseline: {folder}")
        assert words in printed


def test_the_first_releases_artifacts_can_be_baselines(quantfleet, tmp_path):
    for name in ("artifact", "language-model"):
        with tarfile.open(RELEASED / f"{name}.tar.gz") as archive:
            archive.extractall(tmp_path / name, filter="data")
    quantfleet("second", STRICT, tmp_path / "out", tmp_path / "artifact", expect=1)
    assert comparison_in(tmp_path / "out")["serving"] > 95
    assert "it is a language model" in quantfleet("first", {}, tmp_path / "out", tmp_path / "language-model")


@pytest.fixture
def jobs(project, serving, tmp_path):
    """Runs a build's stages on a store that holds the first version."""
    store = Layout(shutil.copytree(project / "cache", tmp_path / "store"))

    def run(model, gate, baseline, before=None):
        fields, digests = Spec.model_validate(spec_of(model, gate), context=LOCAL).build_fields(), {}
        for stage in BUILD_STAGES:
            request = JobRequest(
                stage=stage,
                simulate=True,
                spec=fields,
                served_before=before,
                repository=store.location,
                inputs=digests,
                baseline=baseline,
            )
            result = run_stage(request, local_root=project)
            digests[stage] = result.digest
        return result

    return run, store, output_folder.verify(serving)[1]


def test_a_rebuild_of_what_serves_gives_the_same_artifact_or_mends_it(jobs):
    run, store, first = jobs
    assert run("first", STRICT, first).digest == first
    second = run("second", {}, first).digest
    assert run("second", {}, second).digest == second

    store.path_of(store.manifest(first).files["report.html"].digest).unlink()
    mended = run("first", STRICT, first)
    assert (mended.cause, store.pull(mended.digest, store.folder / "pulled")) == (None, mended.digest)


def test_only_a_revision_that_has_served_comes_back_with_no_comparison(jobs):
    run, _, first = jobs
    worse = run("second", STRICT, None).digest
    assert run("second", STRICT, first).cause is Cause.GATE_FAILED
    back = run("second", STRICT, first, [worse])
    assert (back.cause, back.digest) == (None, worse)


def test_a_baseline_that_the_store_has_lost_is_no_pass_and_an_outage_is_no_verdict(jobs, monkeypatch):
    run, store, first = jobs
    lost = "sha256:" + "0" * 64
    refused = run("second", STRICT, lost)
    assert refused.cause is Cause.GATE_FAILED
    assert "remove gate.baseline" in refused.message
    assert "not compared with the serving revision" in run("second", {}, lost).summary.warnings[0]

    download, report = Layout.download, store.manifest(first).files["report.html"]

    def unreliable(self, blob, destination):
        if blob == report:
            raise Failure(Cause.STORE_UNAVAILABLE, "the store is down")
        download(self, blob, destination)

    monkeypatch.setattr(Layout, "download", unreliable)
    result = run("second", {"minSamples": 100}, first)
    assert (result.cause, result.summary) == (Cause.STORE_UNAVAILABLE, None)


def test_without_labels_only_the_same_float_model_can_be_the_judge(quantfleet, serving, tmp_path):
    unlabelled = {"metric": "agreement", "maxDropPoints": None}
    quantfleet("first", unlabelled, tmp_path / "out", serving)
    assert "against the serving revision's" in comparison_in(tmp_path / "out")["reason"]
    assert "only labels in gate.data" in quantfleet("second", unlabelled, tmp_path / "out", serving)


@pytest.mark.skipif(not os.environ.get("QUANTFLEET_WARBOY_PYTHON"), reason="needs Furiosa's SDK")
def test_a_warboy_simulation_and_a_cpu_model_are_each_others_baseline(quantfleet, project, tmp_path):
    models.tiny_image_onnx(project / "shapes")
    models.write_image_data(project / "pictures", 240)
    rows = {"calibration": {"data": {"uri": "pictures"}, "samples": 16, "method": "MinMax"}}
    on_cpu = {"quantization": {"searchSeconds": 0}, **rows}
    on_warboy = {"target": "Warboy", "quantization": {}, "warboy": {"uint8Input": True}, **rows}
    cpu, warboy = tmp_path / "cpu", tmp_path / "warboy"
    quantfleet("shapes", {}, cpu, **on_cpu)
    quantfleet("shapes", STRICT, warboy, cpu, **on_warboy)
    assert (
        comparison_in(warboy)["serving"] == json.loads((cpu / "report.json").read_text())["gate"]["quantized"]
    )

    # Its graph takes raw pixels, and is still known to come from the same float model.
    quantfleet("shapes", STRICT | {"metric": "agreement", "maxDropPoints": None}, cpu, warboy, **on_cpu)
    own = json.loads((warboy / "report.json").read_text())["gate"]["agreement"]
    assert comparison_in(cpu)["serving"] == own
    assert "against the serving revision's" in comparison_in(cpu)["reason"]
