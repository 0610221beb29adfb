"""Faults on real nodes. Those of the control plane are in tests/operator/test_faults.py."""

import json
from contextlib import contextmanager

import pytest

from hack import images, release
from hack.host import Problem, wait_for
from tests.support.cluster import condition, tiny_model

pytestmark = pytest.mark.faults

TEXT = "a wonderful film"
STAGES = ("prepare", "calibrate", "quantize")
STORE = f"deployment/{release.RELEASE}-store"
SERVERS = "quantfleet.dev/model=reviews,app.kubernetes.io/component=server"
SERVING = {"replicas": 2, "rollout": {"pauseSeconds": 0, "analysis": {"maxLatencyRatio": 1000}}}
# At full speed a tiny model's stage can be over before the fault arrives.
SLOW_JOBS = {"resources": {"requests": {"cpu": "250m"}, "limits": {"cpu": "250m"}}}


@pytest.fixture(scope="module")
def kube(module_cluster):
    return module_cluster


@pytest.fixture
def reviews(kube):
    if not any(model["metadata"]["name"] == "reviews" for model in kube.items("qm")):
        kube.apply(tiny_model("reviews", serving=SERVING))
    return kube.wait_ready("reviews")


@pytest.fixture
def traffic(kube, reviews):
    """No request may fail, whatever the test does."""
    with kube.traffic("reviews", TEXT, interval=0.25) as traffic:
        yield traffic
    assert traffic.responses
    assert traffic.failures == []


def says(kube, name, words, timeout=240):
    def ready():
        found = next(
            (c for c in kube.get("qm", name)["status"].get("conditions", ()) if c["type"] == "Ready"), {}
        )
        text = f"{found.get('reason')}: {found.get('message')}"
        if words not in text:
            raise Problem(text)
        return text

    return wait_for(f"{name} to say {words}", ready, timeout, 1)


def uids(kube, kind, selector="quantfleet.dev/model=reviews"):
    return {item["metadata"]["uid"] for item in kube.items(kind, selector)}


@contextmanager
def store_down(system):
    system.kubectl("scale", STORE, "--replicas=0")
    try:
        wait_for("the store to stop", lambda: not system.items("pods", "app.kubernetes.io/component=store"))
        yield
    finally:
        system.kubectl("scale", STORE, "--replicas=1")
        system.kubectl("rollout", "status", STORE)


def test_a_server_has_no_api_token_and_a_store_token_that_only_reads(kube, reviews):
    pod = kube.items("pods", SERVERS)[0]
    sources = [
        source
        for volume in pod["spec"]["volumes"]
        for source in volume.get("projected", {}).get("sources", ())
    ]
    assert [source["serviceAccountToken"]["audience"] for source in sources] == ["store.quantfleet.dev/read"]
    builds = kube.items("pods", "quantfleet.dev/model=reviews,app.kubernetes.io/component=build")
    assert {pod["metadata"]["labels"]["quantfleet.dev/stage"] for pod in builds} == set(STAGES)
    assert "kube-api-access" not in json.dumps([pod["spec"] for pod in builds])


def test_a_pod_killed_at_each_stage_is_run_again(kube, traffic):
    kube.patch("qm", "reviews", {"spec": {"calibration": {"seed": 1}, "jobs": SLOW_JOBS}})
    for stage in STAGES:
        says(kube, "reviews", f"runs the {stage} stage")
        selector = f"quantfleet.dev/model=reviews,quantfleet.dev/stage={stage}"
        wait_for("its pod", lambda s=selector: kube.kubectl("delete", "pods", "-l", s, "--now", "-o", "name"))
        says(kube, "reviews", f"JobInterrupted: the {stage} Job")
    kube.wait_ready("reviews")


def test_a_build_waits_out_a_store_that_is_down(kube, installed_cluster, traffic):
    kube.patch("qm", "reviews", {"spec": {"calibration": {"seed": 2}, "jobs": SLOW_JOBS}})
    says(kube, "reviews", "Calibrating")
    with store_down(installed_cluster):
        says(kube, "reviews", "StoreUnavailable")
    kube.wait_ready("reviews")


def test_a_rollout_waits_out_a_store_that_is_down(kube, installed_cluster, reviews, traffic):
    with store_down(installed_cluster):
        kube.patch("qm", "reviews", {"spec": {"serving": {"env": [{"name": "NEW", "value": "1"}]}}})
        says(kube, "reviews", "store")
        assert kube.get("qm", "reviews")["status"]["readyReplicas"] == 2
    after = kube.wait_ready("reviews")["status"]["servingRevision"]
    assert after["name"] != reviews["status"]["servingRevision"]["name"]


def test_the_kubelets_own_complaints_reach_status(kube):
    kube.apply(
        tiny_model("no-secret", model={"secretRef": {"name": "absent"}}),
        tiny_model("no-memory", jobs={"resources": {"limits": {"memory": "40Mi"}}}),
        tiny_model("no-node", jobs={"nodeSelector": {"pool": "absent"}}),
    )
    assert 'secret "absent" not found' in says(kube, "no-secret", "JobVolumeUnavailable")
    assert "raise jobs.resources.limits.memory" in says(kube, "no-memory", "JobOutOfMemory")
    assert "selector" in says(kube, "no-node", "JobUnschedulable")
    kube.kubectl("delete", "qm", "no-secret", "no-memory", "no-node")


def test_the_longest_names_serve(kube):
    names = ["a" * 63, "7b." + "b" * 250]
    kube.apply(*map(tiny_model, names))
    for name in names:
        service = kube.wait_ready(name)["status"]["url"].removeprefix("http://").partition(".")[0]
        url = f"{kube.service_url(service)}/v2/models/{name}/infer"

        def answered(url=url):
            try:
                return kube.request("POST", url, json={"text": TEXT}).ok
            except OSError:
                return False

        wait_for("an answer", answered, 30)
    kube.kubectl("delete", "qm", *names)


def test_an_upgrade_and_an_uninstall_rebuild_nothing_and_drop_no_request(kube, installed_cluster, traffic):
    jobs, pods, tag = uids(kube, "jobs"), uids(kube, "pods", SERVERS), images.build_images()
    assert jobs
    assert pods
    try:
        release.install_chart(kube.instance, tag, {"images": {"build": "localhost/absent:1"}})
        kube.apply(tiny_model("no-image"))
        assert "localhost/absent:1" in says(kube, "no-image", "JobImageUnavailable")
        kube.kubectl("delete", "qm", "no-image")
        installed_cluster.helm("uninstall", release.RELEASE, "--wait")
        assert kube.predict("reviews", TEXT)
    finally:
        release.install_chart(kube.instance, tag)
    assert (uids(kube, "jobs"), uids(kube, "pods", SERVERS)) == (jobs, pods)
    # A new pod proves that the operator is back, and that the store kept the artifact.
    kube.kubectl("scale", "qm/reviews", "--replicas=3")
    kube.wait_ready("reviews")
    kube.kubectl("scale", "qm/reviews", "--replicas=2")
    kube.wait_ready("reviews")
    assert uids(kube, "jobs") == jobs


def servers_on_both_nodes(kube):
    """The scheduler only prefers to keep replicas apart."""
    pods = [pod for pod in kube.items("pods", SERVERS) if "deletionTimestamp" not in pod["metadata"]]
    by_node = {pod["spec"].get("nodeName"): pod for pod in pods if condition(pod, "Ready")}
    if len(by_node) == 1 and len(pods) == 2 and all(condition(pod, "Ready") for pod in pods):
        kube.kubectl("delete", "pod", pods[0]["metadata"]["name"])
    return len(by_node) == len(pods) == 2 and by_node


@pytest.mark.parametrize("placement", ["Replicas", "EveryNode"])
def test_a_model_outlives_a_lost_node(kube, installed_cluster, reviews, placement):
    def until_ready(count):
        wait_for(
            f"{count} ready", lambda: kube.get("qm", "reviews")["status"]["readyReplicas"] == count, 180, 2
        )

    kube.kubectl("cordon", "node2")
    installed_cluster.kubectl(
        "delete", "pods", "--field-selector=spec.nodeName=node2", "-l", "app.kubernetes.io/component=operator"
    )
    kube.kubectl("uncordon", "node2")
    kube.patch("qm", "reviews", {"spec": {"serving": {"placement": placement}}})
    kube.wait_ready("reviews")
    survivor = wait_for("a replica on each node", lambda: servers_on_both_nodes(kube), 180, 2)["node1"]
    until_ready(2)
    # Until Kubernetes notices the loss, the Service sends some requests to the lost node.
    with kube.traffic("reviews", TEXT, pod=survivor) as throughout:
        kube.run("ip", "link", "set", "v2", "down")
        try:
            until_ready(1)
            with kube.traffic("reviews", TEXT) as afterwards:
                wait_for("some answers", lambda: len(afterwards.responses) > 20)
        finally:
            kube.run("ip", "link", "set", "v2", "up")
            kube.kubectl("wait", "--for=condition=Ready", "node/node2", "--timeout=120s")
        until_ready(2)
    assert throughout.responses
    assert throughout.failures == afterwards.failures == []
