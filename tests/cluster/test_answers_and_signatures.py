"""An installation that signs and verifies, and a second version that only live traffic shows to be broken."""

import json

import pytest
import yaml

from hack import images, release
from hack.client import condition
from hack.testbed.network import GATEWAY
from quantfleet_runtime.store import open_store
from tests.support import models, signing
from tests.support.cluster import quantfleet, tiny_model
from tests.support.registry import running_registry

pytestmark = pytest.mark.cluster


def version(model):
    rollout = {"pauseSeconds": 600, "analysis": {"maxAnswerShiftPoints": 20, "maxLatencyRatio": 1000}}
    return tiny_model("reviews", model={"uri": f"pvc://models/{model}"}, serving={"rollout": rollout})


@pytest.fixture(scope="module")
def key(module_cluster, tmp_path_factory):
    """The folder with the public key, after the command in the docs."""
    kube, folder = module_cluster, tmp_path_factory.mktemp("key")
    with kube.network():
        access = {"KUBECONFIG": str(kube.kubeconfig), "HTTPS_PROXY": ""}
        made = signing.cosign(folder, "generate-key-pair", f"k8s://{kube.namespace}/signing-key", **access)
    assert made.returncode == 0, made.stderr
    return folder


@pytest.fixture(scope="module")
def signed(module_cluster, key):
    kube, tag = module_cluster, images.build_images()
    values = {"secretName": "signing-key", "trustedKeys": [(key / "cosign.pub").read_text()]}
    try:
        release.install_chart(kube.instance, tag, {"signing": values})
        kube.apply(version("text-model"))
        kube.wait_ready("reviews")
        yield kube
    finally:
        release.install_chart(kube.instance, tag)


def test_cosign_verifies_a_signed_artifact_and_an_unsigned_one_is_refused(
    signed, module_cluster, key, tmp_path
):
    holders = [job for job in signed.items("jobs") if "signing-key" in json.dumps(job)]
    assert [job["metadata"]["labels"]["quantfleet.dev/stage"] for job in holders] == ["sign"]
    with signed.network(), running_registry(tmp_path, address=GATEWAY) as host:
        promoted = yaml.safe_load(
            quantfleet(signed, "promote", "reviews", f"--to={host}/signed", "--plain-http")
        )
        digest = promoted["spec"]["artifact"]["uri"].partition("@")[2]
        verified = signing.verify(key, f"{host}/signed@{digest}")
        assert verified.returncode == 0, verified.stderr
        assert "distribution.json" in open_store(f"http://{host}/signed").manifest(digest).files
        open_store(f"http://{host}/signed").copy(digest, open_store(f"http://{host}/unsigned"), "latest")

        for name in ("signed", "unsigned"):
            artifact = {"uri": f"oci://{host}/{name}@{digest}", "plainHttp": True}
            signed.apply(
                promoted | {"metadata": {"name": name}, "spec": {"target": "CPU", "artifact": artifact}}
            )
        refused = signed.wait_stalled("unsigned")
        signed.wait_ready("signed")
    assert (condition(refused, "Stalled")["reason"], refused["status"]["replicas"]) == ("SignatureRefused", 0)
    assert signed.predict("signed", "a wonderful film") == "positive"
    signed.kubectl("delete", "qm", "signed", "unsigned", "--wait=false")


def test_a_revision_that_passes_its_gate_but_answers_one_class_is_rolled_back(
    signed, module_cluster, models_folder
):
    # Its tokenizer has stopped folding case. The gate's rows are in lower case, and the callers shout.
    file = models.tiny_text_onnx(models_folder / "cased-model") / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"normalizer": None}))
    config = file.with_name("tokenizer_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"do_lower_case": False}))
    signed.run("chmod", "-R", "a+rX", file.parent)
    first = signed.get("qm", "reviews")["status"]["servingRevision"]["name"]

    with (
        signed.traffic("reviews", "A WONDERFUL FILM", interval=0.05) as praise,
        signed.traffic("reviews", "A TERRIBLE FILM", interval=0.05) as blame,
    ):
        signed.apply(version("cased-model"))
        model = signed.wait_stalled("reviews", timeout=300)
    stalled, status = condition(model, "Stalled"), model["status"]
    assert (stalled["reason"], status["servingRevision"]["name"]) == ("AnswersShifted", first)
    assert "where the gates saw 0" in stalled["message"]
    assert praise.failures == blame.failures == []
    answers = [
        (r.headers["quantfleet-revision"], label)
        for t in (praise, blame)
        for r, label in zip(t.responses, t.labels, strict=True)
    ]
    assert len({label for revision, label in answers if revision != first}) == 1
    assert {label for revision, label in answers if revision == first} == {"positive", "negative"}
