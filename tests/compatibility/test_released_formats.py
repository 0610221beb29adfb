"""What a release accepted or wrote must open in every later one.

Never edit a folder here: add one for each new format version. Each artifact is the output of
`quantfleet build` for a tiny model of tests/support.
"""

import tarfile
from pathlib import Path

import pytest
import requests
import yaml

from quantfleet import output_folder
from quantfleet_api.crd import crd_yaml
from quantfleet_api.manifests import read_manifests
from quantfleet_runtime.core.artifact import MODEL, TASK_FOLDER, read_info, require_servable
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.store import open_store
from quantfleet_runtime.store.manifest import describe
from quantfleet_runtime.tasks import load_task, self_check
from tests.support.llm_server import simulated


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*")), ids=lambda folder: folder.name)
def release(request):
    return request.param


def test_its_manifests_are_accepted_and_mean_the_same_build(release, control_plane):
    file = release / "manifests.yaml"
    found = read_manifests(file.read_bytes())
    assert found.problems == []
    for model, written in zip(found.models, yaml.safe_load_all(file.read_text()), strict=True):
        building = {k: v for k, v in written["spec"].items() if k not in ("jobs", "serving", "suspend")}
        assert model.spec.build_fields() == building
    control_plane.kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", stdin=crd_yaml())
    control_plane.wait_for_crd()
    accepted = control_plane.kubectl("create", "--dry-run=server", "-f", file)
    assert accepted.count("created") == len(found.models)


def unpack(file, name, scratch):
    """Returns the folder that `build` wrote, and the files that a pod would pull from it."""
    built, pulled = scratch / "built", scratch / "pulled"
    with tarfile.open(file) as archive:
        archive.extractall(built, filter="data")
    tag, digest = output_folder.verify(built)
    open_store(str(built)).pull(digest, pulled)
    assert (tag, describe(pulled).digest) == (name, digest)
    return built, pulled


def test_its_artifact_keeps_its_digest_and_its_answers(release, tmp_path):
    _, folder = unpack(release / "artifact.tar.gz", "reviews", tmp_path)
    info = read_info(folder)
    require_servable(info, simulate=False)
    task, engine = load_task(folder / TASK_FOLDER), OnnxEngine(folder / MODEL, info.execution.session_config)
    self_check.verify(folder, task, engine.run, tolerance=0.01)
    encoded = task.encode({"text": "a terrible film"})
    assert task.decode(encoded, engine.run(encoded.tensors)).outputs["label"] == "negative"


def test_its_language_model_keeps_its_digest_and_its_answers(release, tmp_path):
    built, _ = unpack(release / "language-model.tar.gz", "fables", tmp_path)
    question = {"model": "fables", "prompt": "The owl", "temperature": 0, "max_tokens": 6}
    with simulated(built, "fables") as url:
        answer = requests.post(f"{url}/v1/completions", json=question, timeout=60).json()
    assert answer["choices"][0]["text"] == " sleeps all day on a branch"
