"""What a release accepted or wrote must open in every later one.

Never edit a folder here: add one for each new format version. Each artifact is the output of
`quantfleet build` for the tiny text model of tests/support.
"""

import tarfile
from pathlib import Path

import pytest
import yaml

from quantfleet_api.crd import crd_yaml
from quantfleet_api.manifests import read_manifests
from quantfleet_cli import output_folder
from quantfleet_runtime import self_check
from quantfleet_runtime.artifact import MODEL, TASK_FOLDER, read_info, require_servable
from quantfleet_runtime.engine import OnnxEngine
from quantfleet_runtime.store import open_store
from quantfleet_runtime.store.manifest import describe
from quantfleet_runtime.tasks import load_task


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


def test_its_artifact_keeps_its_digest_and_its_answers(release, tmp_path):
    with tarfile.open(release / "artifact.tar.gz") as archive:
        archive.extractall(tmp_path / "built", filter="data")
    name, digest = output_folder.verify(tmp_path / "built")
    folder = tmp_path / "pulled"
    open_store(str(tmp_path / "built")).pull(digest, folder)
    assert (name, describe(folder).digest) == ("reviews", digest)

    info = read_info(folder)
    require_servable(info, simulate=False)
    task, engine = load_task(folder / TASK_FOLDER), OnnxEngine(folder / MODEL, info.execution.session_config)
    self_check.verify(folder, task, engine.run, tolerance=0.01)
    encoded = task.encode({"text": "a terrible film"})
    assert task.decode(encoded, engine.run(encoded.tensors)).outputs["label"] == "negative"
