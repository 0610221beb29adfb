"""`rngd.asPublished`, from a manifest to status. The mirror, the bundle and fxb stand in."""

import json

import openai
import pytest
from pydantic import ValidationError

import quantfleet
from benchmarks.operator.kubelet import digest_of
from quantfleet_api import API_VERSION, KIND, llm_server
from quantfleet_api.failures import Cause
from quantfleet_api.jobs import ArtifactSummary, JobRequest
from quantfleet_api.spec.server import Server
from quantfleet_cli.main import main
from quantfleet_operator.control.announcements import notices_for
from quantfleet_runtime.llm_serving.sidecar import require_language_model
from quantfleet_runtime.stages.pipeline import run_stage
from quantfleet_runtime.store import open_store
from tests.rngd.kernels.mirror import REPOSITORY
from tests.rngd.kernels.repositories import EMBEDDER, repository
from tests.support.build_world import BuildWorld
from tests.support.folders import contents, write
from tests.support.fxb import write_bundle
from tests.support.language_models import build, rngd_spec, tiny_artifact
from tests.support.llm_server import simulated
from tests.support.registry import running_registry


def spec_of(uri=f"hf://{REPOSITORY}", **options):
    return {"target": "RNGD", "model": {"uri": str(uri)}, "rngd": {"asPublished": True, **options}}


def manifest_of(spec):
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "chat"}, "spec": spec}


@pytest.fixture
def built(mirror, stand_in, tmp_path):
    mirror.files = repository(tmp_path, elements=32)
    result = build(spec_of(), tmp_path / "store", tmp_path / "artifact", simulate=False)
    assert result.cause is None, result.message
    return result


def test_the_artifact_holds_the_mirrors_bytes_and_no_gate(built, mirror, stand_in, tmp_path):
    files = contents(tmp_path / "artifact")
    published = dict(mirror.files)
    assert files["kernels.fxb"] == published.pop("model-2.fxb")
    assert contents(tmp_path / "artifact/checkpoint") == published
    assert not stand_in.calls("build")
    for name in ("artifact.json", "report.json", "report.html"):
        text = files[name].decode().rpartition("</style>")[2].lower()
        assert ("its accuracy" in text, "passed" in text, '"gate"' in text) == (True, False, False)
    assert b"<title>QuantFleet report: not scored" in files["report.html"]
    assert built.summary.origin.commit == json.loads(files["report.json"])["sources"]["model"]["content"]
    assert built.summary.language_model.as_dict() == {
        "devices": 4,
        "tensorParallelSize": 32,
        "release": "2026.4.0",
    }
    arguments = llm_server.engine_arguments("/a", "chat", built.summary, Server())
    assert "--max-model-len" not in " ".join(arguments)
    require_language_model(tmp_path / "artifact", simulate=False)
    assert build(spec_of(), tmp_path / "store", simulate=False, baseline=built.digest).digest == built.digest


def test_a_bundles_own_stages_multiply_with_the_servers(built):
    shape = built.summary.language_model.model_copy(update={"devices": 8})
    summary = built.summary.model_copy(update={"language_model": shape})
    options = Server.model_validate({"pipelineParallelSize": 3})
    assert "--pipeline-parallel-size=6" in llm_server.engine_arguments("/a", "chat", summary, options)


def test_a_summary_with_no_verdict_is_no_summary():
    with pytest.raises(ValidationError, match="exactly one"):
        ArtifactSummary(task="TextGeneration", recipe="FP8")


def test_status_and_events_never_say_that_it_passed(built):
    world = BuildWorld(settings={"simulate_npus": True})
    world.spec.clear()
    world.spec.update(spec_of())
    world.step()
    world.succeed()
    world.succeed()
    ledger, status = world.ledger, world.status
    world.report(digest=digest_of(9), summary=built.summary)
    assert world.serves()
    assert world.status["unscored"] == built.summary.unscored.as_dict()
    assert world.status["attemptedRevision"]["unscored"]
    assert "nobody scored" in world.status["warnings"][0]
    assert ('"gate"' in json.dumps(world.status), "passed" in json.dumps(world.status)) == (False, False)
    reasons = [notice.reason for notice in notices_for(world.desired, world.verdict, status, ledger)]
    assert ("NotScored" in reasons, "GatePassed" in reasons) == (True, False)


def test_a_copy_in_a_folder_builds_with_no_hub_and_does_not_count_as_passed(
    mirror, stand_in, tmp_path, capsys
):
    copy = write(tmp_path / "copy", repository(tmp_path, EMBEDDER))
    result = quantfleet.build(manifest_of(spec_of(copy)), tmp_path / "out", cache=False)
    assert (result.passed, result.summary.task, "gate" in result.report) == (False, "Embedding", False)
    assert (tmp_path / "out/checkpoint/1_Pooling/config.json").exists()
    (tmp_path / "m.yaml").write_text(json.dumps(manifest_of(spec_of(copy))))
    assert not main(["build", str(tmp_path / "m.yaml"), "-o", str(tmp_path / "out"), "--no-cache"])
    printed = capsys.readouterr().out
    assert ("Gate:     not scored. Checked" in printed, result.digest in printed) == (True, True)
    assert not mirror.server.seen


@pytest.mark.parametrize("changes", [{}, EMBEDDER])
def test_what_the_simulator_cannot_run_is_refused(mirror, stand_in, tmp_path, changes):
    mirror.files = repository(tmp_path, changes)
    assert "only a device can serve" in build(spec_of(), tmp_path / "store").message
    assert "model.safetensors" not in mirror.downloads()


@pytest.mark.slow
def test_another_cluster_must_choose_to_import_it(built, tmp_path):
    with running_registry(tmp_path / "registry") as host:
        open_store(f"http://{host}/models").push(tmp_path / "artifact", None)

        def imported(**choice):
            source = {"uri": f"oci://{host}/models@{built.digest}", "plainHttp": True, **choice}
            spec = {"target": "RNGD", "artifact": source}
            return run_stage(JobRequest(stage="import", spec=spec, repository=str(tmp_path / "other")))

        refused = imported()
        assert (refused.cause, "artifact.allowUnscored" in refused.message) == (Cause.ARTIFACT_REFUSED, True)
        assert imported(allowUnscored=True).summary == built.summary


@pytest.mark.slow
def test_it_serves_on_the_simulator_and_is_no_baseline_for_a_gate(tmp_path, monkeypatch):
    monkeypatch.delenv("QUANTFLEET_FXB", raising=False)
    folder = tiny_artifact(tmp_path / "gated", "qwen3")[0] / "checkpoint"
    write_bundle(folder / "tiny.fxb", json.loads((folder / "config.json").read_text()))
    result = quantfleet.build(manifest_of(spec_of(folder)), tmp_path / "out", simulate=True, cache=False)
    assert "fxb check" in result.summary.unscored.not_checked[-1]
    with simulated(result.folder, "chat") as url, openai.OpenAI(base_url=f"{url}/v1", api_key="x") as client:
        answer = client.completions.create(model="chat", prompt="The fox", max_tokens=2, temperature=0)
        assert answer.choices[0].text == " hunts mice"

    store = tmp_path / "gated/store"
    serving = build(spec_of(folder), store).digest
    limited = rngd_spec(store.parent / "model", store.parent / "text.jsonl", gate={"baseline": {}})
    refused = build(limited, store, baseline=serving)
    assert (refused.cause, "served as published" in refused.message) == (Cause.GATE_FAILED, True)
