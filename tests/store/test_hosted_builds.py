"""Builds into a registry with immutable tags. tests/support/registry_quirks.py stands in for it."""

import pytest
import requests

from quantfleet_api.jobs import BUILD_STAGES, STORE_CA_VARIABLE, JobRequest
from quantfleet_api.schema import LOCAL
from quantfleet_api.spec.root import Spec
from quantfleet_runtime.core.artifact import read_info
from quantfleet_runtime.stages.pipeline import run_stage
from quantfleet_runtime.store import open_store, pull_artifact, signatures
from quantfleet_runtime.store.cache import StoreCache
from quantfleet_runtime.store.layout import Layout
from tests.support import models, signing
from tests.support import registry_quirks as quirks
from tests.support.folders import refusal, write
from tests.support.programs import program
from tests.support.tls import server_context

HARBOR, ECR = quirks.immutable_tags(412, "PRECONDITION"), quirks.immutable_tags(400, "TAG_INVALID")
SPEC = {
    "target": "CPU",
    "model": {"uri": "model"},
    "calibration": {"data": {"uri": "reviews.csv"}, "samples": 16},
    "quantization": {"approach": "Dynamic", "searchSeconds": 0},
    "gate": {"maxSamples": 200, "maxDropPoints": 3},
}


def tagged(registry, prefix=""):
    url = f"http://{registry.upstream}/v2/{registry.name}/tags/list"
    store = open_store(f"http://{registry.upstream}/{registry.name}")
    return {store.resolve(tag) for tag in requests.get(url).json()["tags"] if tag.startswith(prefix)}


@pytest.mark.slow
def test_a_build_reaches_a_harbor_that_throttles_cuts_and_never_moves_a_tag(
    hosted, pauses, tmp_path, monkeypatch
):
    limit = quirks.error(429, "TOOMANYREQUESTS", "slow down", Retry_After="9")
    harbor = hosted(
        quirks.harbor_cookies,
        quirks.Tokens(),
        HARBOR,
        quirks.at(lambda call: call.uploads, {2}, limit),
        quirks.at(lambda call: call.uploads and len(call.body) > 1000, {1}, quirks.cut_upload),
        tls=server_context(tmp_path),
    )
    monkeypatch.setenv(STORE_CA_VARIABLE, (tmp_path / "ca.crt").read_text())
    models.tiny_text_onnx(tmp_path / "model")
    fields = Spec.model_validate(SPEC, context=LOCAL).build_fields()

    def build(rows, baseline=None):
        models.write_text_data(tmp_path / "reviews.csv", rows)
        digests = {}
        for stage in BUILD_STAGES:
            request = JobRequest(
                stage=stage, spec=fields, repository=harbor.repository, inputs=digests, baseline=baseline
            )
            result = run_stage(request, credentials=harbor.secret, local_root=tmp_path)
            assert result.cause is None, result.message
            digests[stage] = result.digest
        return digests

    first = build(400)
    assert sorted(pauses) == [0.5, 9]
    assert build(400, baseline=first["quantize"]) == first
    # The same manifest on new data, which asks for the same `prepare-` tag.
    second = build(380, baseline=first["quantize"])
    assert second["prepare"] != first["prepare"]

    assert tagged(harbor) >= {*first.values(), *second.values()}
    assert tagged(harbor, "artifact-") == {first["quantize"], second["quantize"]}
    pull_artifact(harbor.repository, second["quantize"], tmp_path / "served", harbor.secret, None)
    assert read_info(tmp_path / "served").summary.gate.passed


@pytest.mark.parametrize("rules", [[], [HARBOR], [ECR]], ids=["mutable", "harbor", "ecr"])
def test_no_result_is_left_without_a_tag(hosted, tmp_path, rules):
    registry = hosted(*rules)
    cache = StoreCache(registry.store)
    digests = {cache.save("step-1", write(tmp_path / "in", {"rows": rows})) for rows in (b"a", b"a", b"b")}
    assert len(digests) == 2
    assert tagged(registry) == digests


@pytest.mark.parametrize("rule", [HARBOR, ECR], ids=["harbor", "ecr"])
def test_an_immutable_tag_takes_its_own_artifact_again_and_no_other(hosted, tmp_path, rule):
    registry, local = hosted(rule), Layout(tmp_path / "layout")
    digest = local.push(write(tmp_path / "a", {"model": b"a"}), "v1")
    assert [local.copy(digest, registry.store, "v1") for _ in range(2)] == [digest] * 2
    failure = refusal(registry.store.push, write(tmp_path / "b", {"model": b"b"}), "v1")
    assert f"exempt v1, which names {digest}" in failure.message
    assert registry.store.resolve("v1") == digest


@pytest.mark.slow
def test_a_signature_behind_a_private_ca_is_read_by_cosign_and_a_second_needs_a_mutable_tag(
    hosted, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", str(program("cosign").parent), prepend=":")
    registry = hosted(HARBOR, tls=server_context(tmp_path))
    monkeypatch.setenv(STORE_CA_VARIABLE, (tmp_path / "ca.crt").read_text())
    store = open_store(registry.repository)
    digest = store.push(write(tmp_path / "in", {"model": b"a"}), "v1")
    keys = [signing.new_key(tmp_path / name) for name in ("old", "new")]
    signatures.sign(store, digest, tmp_path / "old")
    options = ("--key=cosign.pub", "--insecure-ignore-tlog", f"--registry-cacert={tmp_path / 'ca.crt'}")
    verified = signing.cosign(
        tmp_path / "old", "verify", *options, f"{registry.host}/{registry.name}@{digest}"
    )
    assert verified.returncode == 0, verified.stderr

    assert "exempt sha256-" in refusal(signatures.sign, store, digest, tmp_path / "new").message
    registry.quirks.clear()
    signatures.sign(store, digest, tmp_path / "new")
    signatures.require_signed(store, digest, keys[1:])
