"""What `spec.artifact` lets in."""

import json

import pytest

from quantfleet_api.failures import Cause
from quantfleet_api.jobs import JobRequest
from quantfleet_runtime.stages.pipeline import run_stage
from quantfleet_runtime.store import open_store
from tests.support.folders import write
from tests.support.registry import running_registry

GATE = {
    "passed": True,
    "metric": "top1",
    "float": 90,
    "quantized": 89.5,
    "samples": 400,
    "scoredOn": "Simulation",
}
SUMMARY = {"task": "ImageClassification", "recipe": "static", "gate": GATE}
INFO = {"formatVersion": 1, "target": "Warboy", "summary": SUMMARY}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as host:
        yield host


def imported(host, folder, info, simulate=False):
    files = {"model.onnx": b"weights"} | ({"artifact.json": json.dumps(info).encode()} if info else {})
    digest = open_store(f"http://{host}/models").push(write(folder / "built", files), "latest")
    spec = {"target": "Warboy", "artifact": {"uri": f"oci://{host}/models@{digest}", "plainHttp": True}}
    request = JobRequest(stage="import", spec=spec, simulate=simulate, repository=str(folder / "store"))
    return digest, run_stage(request, mounts=folder)


@pytest.mark.parametrize("simulate", [False, True])
def test_a_gated_artifact_arrives_with_its_digest_and_its_verdict(host, tmp_path, simulate):
    digest, result = imported(
        host, tmp_path, INFO | {"summary": SUMMARY | {"simulationOnly": simulate}}, simulate
    )
    assert (result.cause, result.digest, result.summary.gate.quantized) == (None, digest, 89.5)
    assert "model.onnx" in open_store(str(tmp_path / "store")).manifest(digest).files


@pytest.mark.parametrize(
    ("info", "cause", "expected"),
    [
        (
            INFO | {"summary": SUMMARY | {"gate": GATE | {"passed": False}}},
            Cause.ARTIFACT_REFUSED,
            "failed its gate",
        ),
        (INFO | {"summary": SUMMARY | {"simulationOnly": True}}, Cause.ARTIFACT_REFUSED, "simulated"),
        (INFO | {"target": "CPU"}, Cause.ARTIFACT_REFUSED, "built for CPU"),
        (INFO | {"formatVersion": 2}, Cause.UNKNOWN_FORMAT, "upgrade"),
        (None, Cause.ARTIFACT_REFUSED, "not a QuantFleet artifact"),
    ],
)
def test_an_unfit_artifact_never_reaches_the_store(host, tmp_path, info, cause, expected):
    _, result = imported(host, tmp_path, info)
    assert (result.cause, result.digest) == (cause, None)
    assert expected in result.message
    assert not (tmp_path / "store").exists()
