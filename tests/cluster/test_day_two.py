"""The commands that look after a model, and promotion through a second registry, on one real model."""

import json

import pytest
import yaml

from hack.host import wait_for
from hack.testbed.network import GATEWAY
from tests.support.cluster import condition, quantfleet, tiny_model
from tests.support.registry import docker_config, running_registry

pytestmark = pytest.mark.cluster


def stages(kube):
    return sorted(job["metadata"]["labels"]["quantfleet.dev/stage"] for job in kube.items("jobs"))


@pytest.fixture(scope="module")
def staging(module_cluster):
    module_cluster.apply(tiny_model("reviews"))
    module_cluster.watched = quantfleet(module_cluster, "status", "reviews", "--watch")
    return module_cluster


def test_status_follows_a_build_until_it_serves(staging):
    assert "Quantizing" in staging.watched
    status = json.loads(quantfleet(staging, "status", "reviews", "-o", "json"))
    assert f"{status['gate']['quantized']:.2f} quantized" in staging.watched
    assert status["servingRevision"]["artifact"] in staging.watched
    assert "not found" in quantfleet(staging, "status", "absent", expect=2)


def test_predict_logs_and_report_reach_into_the_cluster(staging, tmp_path):
    answers = quantfleet(staging, "predict", "reviews", "--text=a wonderful film", "--text=a terrible film")
    assert [line.split()[0] for line in answers.splitlines()] == ["LABEL", "positive", "negative"]
    assert "for the gate" in quantfleet(staging, "logs", "reviews", "--stage=prepare")
    assert "/server]" in quantfleet(staging, "logs", "reviews")
    report = quantfleet(staging, "report", "reviews", "-o", "json", "--file", tmp_path / "report.html")
    assert json.loads(report)["gate"]["passed"]
    assert "<html" in (tmp_path / "report.html").read_text()


def test_fleet_shows_devices_and_revisions(staging):
    staging.set_npus("node2", {"furiosa.ai/warboy": 2})
    nodes = {
        entry["node"]: entry for entry in json.loads(quantfleet(staging, "fleet", "-o", "json"))["items"]
    }
    assert nodes["node2"]["npus"] == [{"resource": "furiosa.ai/warboy", "used": 0, "free": 2}]
    revision = staging.get("qm", "reviews")["status"]["servingRevision"]["name"]
    assert f"{staging.namespace}/reviews@{revision} (1/1)" in quantfleet(staging, "fleet")


def test_another_namespace_serves_a_promoted_digest_without_calibrating(staging, tmp_path):
    production = staging.new_namespace("production")
    try:
        with staging.network(), running_registry(tmp_path, htpasswd=True, address=GATEWAY) as host:
            promote = (
                "promote",
                "reviews",
                f"--to={host}/models/reviews",
                "--plain-http",
                "--secret=registry",
            )
            assert "refused access" in quantfleet(staging, *promote, expect=2, DOCKER_CONFIG=str(tmp_path))
            (tmp_path / "config.json").write_text(docker_config(host))
            manifest = yaml.safe_load(quantfleet(staging, *promote, DOCKER_CONFIG=str(tmp_path)))

            # With the wrong password first, so that `retry` has something to mend.
            production.apply(pull_secret(docker_config(host, "wrong")), manifest)
            assert "StoreDenied" in quantfleet(production, "status", "reviews", "--watch", expect=1)
            production.apply(pull_secret(docker_config(host)))
            assert "retry started" in quantfleet(production, "retry", "reviews")
            status = production.wait_ready("reviews")["status"]

        built = staging.get("qm", "reviews")["status"]
        assert status["servingRevision"]["artifact"] == built["servingRevision"]["artifact"]
        assert status["gate"] == built["gate"]
        assert set(stages(production)) == {"import"}
        assert production.predict("reviews", "a wonderful film") == "positive"
    finally:
        production.kubectl("delete", "namespace", production.namespace, "--wait=false")


def test_rebuilding_unchanged_sources_keeps_the_revision(staging):
    before = staging.get("qm", "reviews")["status"]["servingRevision"]
    jobs = {job["metadata"]["name"] for job in staging.items("jobs")}
    assert "rebuild started" in quantfleet(staging, "rebuild", "reviews")
    assert wait_for("the rebuild", lambda: condition(staging.get("qm", "reviews"), "Ready"), timeout=240)
    assert not jobs & {job["metadata"]["name"] for job in staging.items("jobs")}
    assert "found in the cache" in quantfleet(staging, "logs", "reviews", "--stage=quantize")
    assert staging.get("qm", "reviews")["status"]["servingRevision"] == before


def pull_secret(config):
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "registry"},
        "type": "kubernetes.io/dockerconfigjson",
        "stringData": {".dockerconfigjson": config},
    }
