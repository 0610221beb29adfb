"""Signing and verifying with the real cosign and a real registry."""

import json
import os
import shutil
import socket
from contextlib import suppress

import pytest

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import JobRequest, signature_tag
from quantfleet_runtime.stages.pipeline import run_stage
from quantfleet_runtime.store import open_store, pull_artifact, signatures
from quantfleet_runtime.store.manifest import parse
from tests.support import signing
from tests.support.folders import write
from tests.support.programs import program
from tests.support.registry import running_registry

pytestmark = pytest.mark.slow

GATE = {"metric": "top1", "float": 90, "quantized": 89.5, "samples": 400, "scoredOn": "Artifact"}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as host:
        yield host


@pytest.fixture(scope="module")
def mounts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mounts")
    for name in ("ours", "theirs"):
        signing.new_key(folder / "secret" / name)
    return folder


@pytest.fixture(autouse=True)
def proxy(tmp_path, monkeypatch):
    """Whatever cosign would send to Sigstore's services comes here instead, and nothing may."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        wrapper = write(
            tmp_path / "bin",
            {"cosign": f'#!/bin/sh\nHTTPS_PROXY={url} exec {program("cosign")} "$@"'.encode()},
        )
        (wrapper / "cosign").chmod(0o755)
        monkeypatch.setattr(shutil, "which", lambda name: str(wrapper / name) if name == "cosign" else None)
        yield url
        listener.setblocking(False)
        with suppress(BlockingIOError):
            pytest.fail(f"cosign sent {listener.accept()[0].recv(100)!r}")


class Built:
    def __init__(self, host, mounts, folder, passed=True):
        self.mounts, self.folder = mounts, folder
        summary = {"task": "Tensors", "recipe": "static", "gate": GATE | {"passed": passed}}
        info = json.dumps({"formatVersion": 1, "target": "CPU", "summary": summary}).encode()
        self.repository = f"http://{host}/models"
        self.store = open_store(self.repository)
        self.digest = self.store.push(
            write(folder / "built", {"artifact.json": info, "model.onnx": os.urandom(8)}), None
        )
        self.reference = f"{host}/models@{self.digest}"

    def keys(self, *names):
        return [(self.mounts / "secret" / name / "cosign.pub").read_text() for name in names]

    def sign(self, secret="ours", mounts=None):
        request = JobRequest(
            stage="sign",
            spec={},
            repository=self.repository,
            inputs={"quantize": self.digest},
            signing_secret=secret,
        )
        return run_stage(request, mounts=mounts or self.mounts)

    def imported(self, *trusted):
        spec = {"target": "CPU", "artifact": {"uri": f"oci://{self.reference}", "plainHttp": True}}
        request = JobRequest(
            stage="import", spec=spec, repository=str(self.folder / "store"), trusted_keys=self.keys(*trusted)
        )
        return run_stage(request, mounts=self.mounts)

    def pull(self, *trusted, repository=None, cache=None):
        """As a server does."""
        served = self.folder / "served"
        shutil.rmtree(served, ignore_errors=True)
        pull_artifact(repository or self.repository, self.digest, served, None, cache, self.keys(*trusted))
        assert (served / "model.onnx").exists()

    def signature(self):
        return json.loads(self.store.read_manifest(signature_tag(self.digest)))

    def set_signature(self, manifest):
        self.store.write_manifest(parse(json.dumps(manifest).encode()), signature_tag(self.digest))


@pytest.fixture
def built(host, mounts, tmp_path):
    return Built(host, mounts, tmp_path)


def test_stock_cosign_verifies_a_signed_artifact_with_its_key_alone(built, mounts, proxy):
    def verified(key):
        return signing.verify(mounts / "secret" / key, built.reference, HTTPS_PROXY=proxy)

    assert "no signatures found" in verified("ours").stderr
    assert built.sign().digest == built.digest
    (claim,) = json.loads(verified("ours").stdout)
    assert claim["critical"]["image"] == {"docker-manifest-digest": built.digest}
    assert verified("theirs").returncode != 0

    assert [built.sign(key).cause for key in ("theirs", "ours")] == [None, None]
    assert len(built.signature()["layers"]) == 2, "one for each key"
    assert [verified(key).returncode for key in ("ours", "theirs")] == [0, 0]


def test_what_stock_cosign_signed_is_accepted(built, mounts, proxy):
    options = ("--new-bundle-format=false", "--use-signing-config=false", "--tlog-upload=false")
    signed = signing.cosign(
        mounts / "secret/ours", "sign", "--key=cosign.key", *options, built.reference, HTTPS_PROXY=proxy
    )
    assert signed.returncode == 0, signed.stderr
    built.pull("ours")


def test_the_signature_travels_with_an_import_and_into_the_nodes_cache(built, tmp_path):
    built.sign()
    assert built.imported("theirs", "ours").digest == built.digest
    built.pull("ours", repository=str(tmp_path / "store"), cache=tmp_path / "cache")
    shutil.rmtree(tmp_path / "store")
    built.pull("ours", repository=str(tmp_path / "store"), cache=tmp_path / "cache")

    assert built.imported().cause is None, "keys may come later"
    built.pull("ours", repository=str(tmp_path / "store"))


def borrow_the_signature(built, host):
    (built.folder / "other").mkdir()
    other = Built(host, built.mounts, built.folder / "other")
    other.sign()
    built.set_signature(other.signature())


def borrow_and_rename(built, host):
    built.sign("theirs")
    claim = built.signature()
    borrow_the_signature(built, host)
    claim["layers"][0]["annotations"] = built.signature()["layers"][0]["annotations"]
    built.set_signature(claim)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda built, host: None, "is not signed"),
        (lambda built, host: built.sign("theirs"), "has no valid signature"),
        (borrow_the_signature, "has no valid signature"),
        (borrow_and_rename, "has no valid signature"),
        (
            lambda built, host: built.store.push(built.folder / "built", signature_tag(built.digest)),
            "is not signed",
        ),
    ],
    ids=[
        "unsigned",
        "another key",
        "another artifact's signature",
        "an altered claim",
        "no signature at all",
    ],
)
def test_imports_and_servers_refuse_what_no_trusted_key_signed(built, host, tmp_path, spoil, complaint):
    spoil(built, host)
    result = built.imported("ours")
    assert (result.cause, complaint in result.message) == (Cause.SIGNATURE_REFUSED, True)
    assert not (tmp_path / "store").exists()

    built.pull(cache=tmp_path / "cache")
    with pytest.raises(Failure, match=complaint):
        built.pull("ours", cache=tmp_path / "cache")
    assert not (tmp_path / "served").exists()


def test_a_signed_artifact_whose_file_was_altered_is_refused(built, tmp_path):
    built.sign()
    built.imported("ours")
    store = open_store(str(tmp_path / "store"))
    store.path_of(store.manifest(built.digest).files["model.onnx"].digest).write_bytes(bytes(8))
    with pytest.raises(Failure, match="was altered"):
        built.pull("ours", repository=store.location)


def test_a_failed_gate_is_never_signed(host, mounts, tmp_path):
    failed = Built(host, mounts, tmp_path, passed=False)
    assert failed.sign().cause is Cause.ARTIFACT_REFUSED
    assert failed.store.resolve(signature_tag(failed.digest)) is None


def test_a_wrong_password_or_public_key_is_named(built, mounts, tmp_path):
    secret = shutil.copytree(mounts / "secret/ours", tmp_path / "secret/ours")
    (secret / "cosign.password").write_text("wrong horse")
    result = built.sign(mounts=tmp_path)
    assert (result.cause, "decryption failed" in result.message) == (Cause.SIGNING_FAILED, True)
    assert "horse" not in result.message

    (secret / "cosign.password").write_text(signing.PASSWORD + "\n")  # As `echo` saves it.
    assert built.sign(mounts=tmp_path).cause is None
    with pytest.raises(Failure, match="give the text of a cosign"):
        signatures.require_signed(built.store, built.digest, ["-----BEGIN PUBLIC KEY-----"])


def test_the_signature_of_an_unscored_model_claims_no_gate(host, mounts, tmp_path):
    built = Built(host, mounts, tmp_path)
    unscored = {"checked": ["its files"], "notChecked": ["its accuracy"]}
    summary = {"task": "Embedding", "recipe": "as published", "unscored": unscored}
    info = json.dumps({"formatVersion": 1, "target": "RNGD", "summary": summary}).encode()
    built.digest = built.store.push(write(tmp_path / "unscored", {"artifact.json": info}), None)
    assert built.sign().cause is None
    key, reference = mounts / "secret/ours", f"{host}/models@{built.digest}"
    assert json.loads(signing.verify(key, reference).stdout)[0]["optional"] == {"gate": "none", **unscored}
    options = ("--key=cosign.pub", "--insecure-ignore-tlog", "--allow-http-registry", "-a")
    assert signing.cosign(key, "verify", *options, "gate=none", reference).returncode == 0
    assert signing.cosign(key, "verify", *options, "gate=passed", reference).returncode != 0
