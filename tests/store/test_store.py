import json
import subprocess

import pytest

from quantfleet_api.failures import Cause
from quantfleet_runtime.store import open_store, pull_artifact, pull_reference, retries, split_reference
from quantfleet_runtime.store.cache import StoreCache
from quantfleet_runtime.store.layout import Layout
from quantfleet_runtime.store.manifest import Manifest, describe, digest_of
from tests.support.folders import FILES, contents, damage, refusal, write
from tests.support.programs import program
from tests.support.registry import docker_config, free_port, running_registry


@pytest.fixture(autouse=True)
def _no_pauses_and_no_docker_login(monkeypatch, tmp_path):
    monkeypatch.setattr(retries, "_PAUSES", (0, 0))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))


@pytest.fixture(params=["layout", "registry"])
def store(request, tmp_path):
    if request.param == "layout":
        yield open_store(str(tmp_path / "store"))
        return
    with running_registry(tmp_path / "store") as host:
        yield open_store(f"http://{host}/team")


@pytest.mark.parametrize("files", [FILES, {}], ids=["nested", "empty"])
def test_a_folder_comes_back_as_it_went_in(store, tmp_path, files):
    digest = store.push(write(tmp_path / "in", files), "tag")
    assert store.resolve("tag") == digest == describe(write(tmp_path / "same", files)).digest
    assert store.pull(digest, tmp_path / "out") == digest
    assert contents(tmp_path / "out") == files
    assert store.resolve("other") is None


def test_a_corrupt_blob_is_never_delivered(store, tmp_path):
    digest = store.push(write(tmp_path / "in"), "tag")
    damage(tmp_path / "store", digest_of(FILES["model.onnx"]))
    failure = refusal(store.pull, digest, tmp_path / "out")
    assert failure.cause is Cause.DIGEST_MISMATCH
    assert "model.onnx" in failure.message
    assert set(contents(tmp_path / "out")) <= {"empty"}


def test_a_manifest_that_is_not_the_one_asked_for_is_refused(tmp_path):
    store = Layout(tmp_path / "store")
    wanted = store.push(write(tmp_path / "a"), "a")
    other = store.push(write(tmp_path / "b", {"model.onnx": b"other"}), "b")
    store.path_of(wanted).write_bytes(store.path_of(other).read_bytes())
    assert refusal(store.pull, wanted, tmp_path / "out").cause is Cause.DIGEST_MISMATCH


def test_an_interrupted_push_leaves_nothing_that_looks_complete(store, tmp_path, monkeypatch):
    upload = store.upload

    def killed_at_the_model(blob, source):
        if blob.path == "model.onnx":
            raise KeyboardInterrupt
        upload(blob, source)

    monkeypatch.setattr(store, "upload", killed_at_the_model)
    with pytest.raises(KeyboardInterrupt):
        store.push(write(tmp_path / "in"), "tag")
    assert store.resolve("tag") is None
    assert refusal(store.manifest, describe(tmp_path / "in").digest).cause is Cause.ARTIFACT_NOT_FOUND


@pytest.mark.parametrize("title", ["../escaped", "a/../../escaped", "ABSOLUTE"])
def test_no_file_of_an_artifact_lands_outside_its_folder(store, tmp_path, title):
    store.push(write(tmp_path / "in", {"file": b"content"}), "honest")
    document = json.loads(store.manifest("honest").content)
    document["layers"][0]["annotations"]["org.opencontainers.image.title"] = title.replace(
        "ABSOLUTE", str(tmp_path / "escaped")
    )
    store.write_manifest(Manifest(json.dumps(document).encode(), ()), "bad")
    assert refusal(store.pull, "bad", tmp_path / "out").cause is Cause.ARTIFACT_REFUSED
    assert not (tmp_path / "escaped").exists()


def test_skopeo_copies_a_layout_to_a_registry_with_its_digest(tmp_path):
    digest = Layout(tmp_path / "layout").push(write(tmp_path / "in"), "model")
    with running_registry(tmp_path / "registry") as host:
        copy = [
            program("skopeo"),
            "--insecure-policy",
            "copy",
            "--preserve-digests",
            "--dest-tls-verify=false",
        ]
        subprocess.run([*copy, f"oci:{tmp_path}/layout:model", f"docker://{host}/a/b:v1"], check=True)
        assert pull_reference(f"oci://{host}/a/b:v1", tmp_path / "out", None, plain_http=True) == digest
    assert contents(tmp_path / "out") == FILES


def test_a_registry_with_a_password_takes_the_right_one_alone(tmp_path):
    folder = write(tmp_path / "in")
    with running_registry(tmp_path / "registry", htpasswd=True) as host:
        right = write(tmp_path / "right", {".dockerconfigjson": docker_config(host).encode()})
        wrong = write(tmp_path / "wrong", {".dockerconfigjson": docker_config(host, "hunter2").encode()})
        for credentials in (None, wrong):
            failure = refusal(open_store(f"http://{host}/team", credentials).push, folder, "tag")
            assert failure.cause is Cause.STORE_DENIED
            assert "hunter2" not in failure.message
        digest = open_store(f"http://{host}/team", right).push(folder, "tag")
        write(tmp_path / "docker", {"config.json": docker_config(host).encode()})
        assert open_store(f"http://{host}/team").resolve("tag") == digest


def test_a_store_that_is_down_is_a_passing_fault():
    failure = refusal(open_store(f"http://127.0.0.1:{free_port()}/team").resolve, "tag")
    assert failure.cause.transient
    assert "refused" in failure.message


def test_a_pod_restarts_from_the_node_cache_while_the_store_is_down(tmp_path):
    cache = tmp_path / "cache"
    with running_registry(tmp_path / "registry") as host:
        repository = f"http://{host}/team"
        digest = open_store(repository).push(write(tmp_path / "in"), "tag")
        pull_artifact(repository, digest, tmp_path / "first", None, cache)
        damage(cache, digest_of(FILES["model.onnx"]))
        pull_artifact(repository, digest, tmp_path / "mended", None, cache)
    pull_artifact(repository, digest, tmp_path / "offline", None, cache)
    assert contents(tmp_path / "mended") == contents(tmp_path / "offline") == FILES


def test_a_step_runs_again_only_for_new_inputs_or_a_damaged_entry(tmp_path):
    runs = []

    def step(name, inputs):
        output = tmp_path / name
        StoreCache(Layout(tmp_path / "store"))(
            "step", inputs, output, lambda: runs.append(write(output).name)
        )
        assert contents(output) == FILES

    step("first", {"samples": 1})
    step("cached", {"samples": 1})
    step("changed", {"samples": 2})
    damage(tmp_path / "store", digest_of(FILES["model.onnx"]))
    step("damaged", {"samples": 1})
    step("mended", {"samples": 1})
    assert runs == ["first", "changed", "damaged"]


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("oci://host:5000/a/b", ("oci://host:5000/a/b", "latest")),
        ("host:5000/a:v1", ("oci://host:5000/a", "v1")),
        ("oci://host/a:v1@sha256:00", ("oci://host/a", "sha256:00")),
    ],
)
def test_a_reference_splits_at_its_tag_or_digest(uri, expected):
    assert split_reference(uri) == expected


def test_a_jobs_proxy_is_not_used_for_the_bundled_store(tmp_path, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    with running_registry(tmp_path / "store") as host:
        bundled = open_store(f"http://{host}/team", write(tmp_path / "credentials", {"token": b"secret"}))
        assert bundled.resolve("tag") is None
        assert refusal(open_store(f"http://{host}/team").resolve, "tag").cause is Cause.STORE_UNAVAILABLE
