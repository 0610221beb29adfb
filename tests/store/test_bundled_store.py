"""The store's real process, with the real registry behind it and tokens from a real API server."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import requests

from hack.host import wait_for
from quantfleet_api.crd import crd_yaml
from quantfleet_api.failures import Cause
from quantfleet_api.jobs import STORE_READ_AUDIENCE, STORE_WRITE_AUDIENCE, signature_tag
from quantfleet_runtime.store import open_store
from quantfleet_runtime.store.cache import StoreCache
from quantfleet_runtime.store.manifest import describe, digest_of
from tests.support import registry_quirks as quirks
from tests.support.folders import FILES, contents, damage, refusal, write
from tests.support.programs import program
from tests.support.registry import free_port, wait_for_port

pytestmark = pytest.mark.slow


class Bundled:
    def __init__(self, url, folder):
        self.url, self.folder = url, folder

    def token(self, kube, audience):
        return kube.kubectl(
            "create", "token", "default", *([f"--audience={audience}"] if audience else [])
        ).strip()

    def client(self, kube, audience=STORE_WRITE_AUDIENCE, repository=None):
        files = {"token": self.token(kube, audience).encode()}
        credentials = write(self.folder / os.urandom(4).hex(), files)
        return open_store(f"{self.url}/{repository or kube.namespace}", credentials)

    def holds(self, content):
        return any((self.folder / "data").glob(f"*/*/*/blobs/*/*/{digest_of(content)[7:]}/data"))


@contextmanager
def bundled_store(control_plane, folder, cleanup_interval):
    program("docker-registry")
    with control_plane.network():
        port = free_port()
        command = [
            sys.executable,
            "-m",
            "quantfleet_operator.store",
            f"--data={folder}/data",
            f"--port={port}",
        ]
        command += [
            f"--registry-port={free_port()}",
            "--retention=0s",
            "--quota=20Mi",
            f"--cleanup-interval={cleanup_interval}",
        ]
        environment = {**os.environ, "KUBECONFIG": str(control_plane.kubeconfig)}
        environment.pop("KUBERNETES_SERVICE_HOST", None)
        with subprocess.Popen(command, env=environment) as process:
            try:
                wait_for_port(port, process)
                wait_for("the registry", lambda: requests.get(f"http://127.0.0.1:{port}/healthz").ok)
                yield Bundled(f"http://127.0.0.1:{port}", folder)
            finally:
                process.terminate()
        assert process.returncode == 0


@pytest.fixture(scope="module")
def teams(control_plane):
    return control_plane.new_namespace("a"), control_plane.new_namespace("b")


class TestTenants:
    @pytest.fixture(scope="class")
    @classmethod
    def store(cls, control_plane, tmp_path_factory):
        with bundled_store(control_plane, tmp_path_factory.mktemp("store"), "1h") as store:
            yield store

    @pytest.fixture
    def digest(self, store, teams, tmp_path):
        return store.client(teams[0]).push(write(tmp_path / "in"), "model")

    def test_a_serving_pod_reads_what_a_job_wrote_and_cannot_write(self, store, teams, digest, tmp_path):
        reader = store.client(teams[0], STORE_READ_AUDIENCE)
        reader.pull(digest, tmp_path / "out")
        assert contents(tmp_path / "out") == FILES
        assert refusal(reader.push, write(tmp_path / "new", {"a": b"a"}), "model").cause is Cause.STORE_DENIED
        assert refusal(reader.write_manifest, reader.manifest(digest), "other").cause is Cause.STORE_DENIED

    def test_a_pod_without_a_token_for_the_store_is_refused(self, store, teams, digest):
        anonymous = open_store(f"{store.url}/{teams[0].namespace}")
        for client in (anonymous, store.client(teams[0], None), store.client(teams[0], "another-service")):
            assert refusal(client.manifest, digest).cause is Cause.STORE_DENIED

    def test_a_namespace_neither_reads_nor_poisons_another(self, store, teams, digest, tmp_path):
        neighbour = store.client(teams[1], repository=teams[0].namespace)
        assert refusal(neighbour.manifest, digest).cause is Cause.STORE_DENIED
        poison = write(tmp_path / "poison", {"a": b"a"})
        assert refusal(neighbour.push, poison, "model").cause is Cause.STORE_DENIED
        assert store.client(teams[0]).resolve("model") == digest

    def test_knowing_a_digest_does_not_open_the_blob_of_another_namespace(
        self, store, teams, digest, tmp_path
    ):
        blob = describe(tmp_path / "in").files["model.onnx"]
        mount = {"mount": blob.digest, "from": teams[0].namespace}
        headers = {"Authorization": f"Bearer {store.token(teams[1], STORE_WRITE_AUDIENCE)}"}
        uploads = f"{store.url}/v2/{teams[1].namespace}/blobs/uploads/"
        assert requests.post(uploads, params=mount, headers=headers).status_code == 202
        assert requests.post(uploads, data=mount, headers=headers).status_code == 202
        assert not store.client(teams[1]).has_blob(blob)
        assert requests.get(f"{store.url}/v2/_catalog", headers=headers).status_code == 403

    def test_a_namespace_at_its_quota_is_told_so_and_stops_no_other(
        self, control_plane, store, teams, tmp_path
    ):
        first, second = (write(tmp_path / name, {"weights": os.urandom(12 << 20)}) for name in "ab")
        greedy = store.client(control_plane.new_namespace("greedy"))
        digest = greedy.push(first, "first")
        failure = refusal(greedy.push, second, "second")
        assert failure.cause is Cause.STORE_UNAVAILABLE
        assert "raise the chart's store.quota" in failure.message
        assert not store.holds((second / "weights").read_bytes())
        greedy.pull(digest, tmp_path / "out")
        store.client(teams[1]).push(second, "second")

    def test_pieces_and_resumed_transfers_pass_the_proxy_and_count_against_the_quota(
        self, control_plane, store, pauses, tmp_path
    ):
        team, files = control_plane.new_namespace("pieces"), {"weights": os.urandom(11 << 20)}
        secret = write(tmp_path / "secret", {"token": store.token(team, STORE_WRITE_AUDIENCE).encode()})
        obstacles = (
            quirks.size_cap(4 << 20),
            quirks.at(lambda call: call.method == "PATCH", {2}, quirks.DROP),
            quirks.at(
                lambda call: call.method == "GET" and "/blobs/sha" in call.path, {1}, quirks.cut_download
            ),
        )
        with quirks.with_quirks(store.url.removeprefix("http://"), *obstacles) as front:
            client = open_store(f"{front.url}/{team.namespace}", secret)
            client.pull(client.push(write(tmp_path / "in", files), "model"), tmp_path / "out")
            assert contents(tmp_path / "out") == files
            assert len(pauses) == 2
            more = write(tmp_path / "more", {"weights": os.urandom(11 << 20)})
            assert "raise the chart's store.quota" in refusal(client.push, more, "more").message

    def test_a_corrupt_blob_is_mended_by_the_next_push(self, store, teams, digest, tmp_path):
        client = store.client(teams[0])
        damage(store.folder / "data", digest_of(FILES["model.onnx"]))
        assert refusal(client.pull, digest, tmp_path / "bad").cause is Cause.DIGEST_MISMATCH
        wait_for("the blob to be discarded", lambda: not store.holds(FILES["model.onnx"]))
        client.push(tmp_path / "in", "model")
        client.pull(digest, tmp_path / "out")
        assert contents(tmp_path / "out") == FILES


def test_cleanup_drops_what_no_model_needs_and_never_during_a_push(control_plane, tmp_path):
    control_plane.kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", stdin=crd_yaml())
    control_plane.wait_for_crd()
    known, unknown = control_plane.new_namespace(), control_plane.new_namespace()
    kept = write(tmp_path / "kept", {"model": b"kept", "task": b"shared"})
    slow = write(tmp_path / "slow", {"model": b"slow"})
    spec = {"target": "CPU", "artifact": {"uri": f"oci://host/model@{describe(kept).digest}"}}
    for kube in (known, unknown):
        kube.apply(
            {
                "apiVersion": "quantfleet.dev/v1alpha1",
                "kind": "QuantizedModel",
                "metadata": {"name": "m"},
                "spec": spec,
            }
        )
    status = {"observedGeneration": 1, "keptDigests": [describe(kept).digest, describe(slow).digest]}
    known.patch("qm", "m", {"status": status}, "--subresource=status")

    with bundled_store(control_plane, tmp_path, "2s") as store:
        client, other = store.client(known), store.client(unknown)
        client.push(kept, "kept")
        signature = client.push(
            write(tmp_path / "signature", {"by": b"a key"}), signature_tag(describe(kept).digest)
        )
        StoreCache(client).save("old", write(tmp_path / "old", {"model": b"old", "task": b"shared"}))
        other.push(write(tmp_path / "lost", {"model": b"its status is lost"}), "lost")

        # A push that lasts through several rounds of clean-up, with a blob that no manifest names yet.
        blob = describe(slow).files["model"]
        client.upload(blob, slow / "model")
        for _ in range(25):
            assert client.has_blob(blob)
            time.sleep(0.2)
        client.push(slow, "slow")

        wait_for("the old model to be dropped", lambda: not store.holds(b"old"))
        assert client.resolve("old") is None
        assert client.resolve(signature_tag(describe(kept).digest)) == signature
        for reader, tag in ((client, "kept"), (client, "slow"), (other, "lost")):
            reader.pull(tag, tmp_path / f"{tag}-again")
            assert contents(tmp_path / f"{tag}-again") == contents(tmp_path / tag)
