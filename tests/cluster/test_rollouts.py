"""One model's life on two nodes with one NPU each, so that every NPU is taken. The tests run in order."""

import io
import json
from contextlib import contextmanager

import pytest
from PIL import Image

from hack import images, release
from hack.client import WARBOY, condition
from hack.host import wait_for
from hack.testbed.network import GATEWAY
from quantfleet_api.devices import LEGACY_RESOURCE, REVISION_LABEL
from quantfleet_api.jobs import STORE_READ_AUDIENCE
from quantfleet_operator.plan.containers import container_security_context, pod_security_context
from quantfleet_runtime.core.artifact import SELF_CHECK_FOLDER
from quantfleet_runtime.core.samples import SampleFile, write_samples
from quantfleet_runtime.store import open_store
from tests.support import models
from tests.support.cluster import tiny_model
from tests.support.registry import running_registry

pytestmark = pytest.mark.cluster

NAME = "shapes"
NODES = ("node1", "node2")
SERVERS = "app.kubernetes.io/component=server"


def manifest(**serving):
    defaults = {"replicas": 2, "rollout": {"pauseSeconds": 3}}
    return tiny_model(NAME, "image", "Warboy", serving=defaults | serving)


def edit(number):
    """The same artifact in another pod template."""
    return manifest(env=[{"name": "EDIT", "value": str(number)}])


def status(kube):
    return kube.get("qm", NAME)["status"]


def servers(kube):
    return [pod for pod in kube.items("pods", SERVERS) if "deletionTimestamp" not in pod["metadata"]]


def revisions(pods):
    return [pod["metadata"]["labels"][REVISION_LABEL] for pod in pods]


def jobs(kube):
    return {job["metadata"]["uid"] for job in kube.items("jobs")}


def wait_attempt(kube):
    """The revision that the latest edit asks for, once it has a pod."""

    def attempted():
        model = kube.get("qm", NAME)
        name = model["status"].get("attemptedRevision", {}).get("name")
        return condition(model, "Reconciling") and name in revisions(servers(kube)) and name

    return wait_for("a pod of the new revision", attempted, interval=1)


def wait_restored(kube):
    def restored():
        now = status(kube)
        return now["replicas"] == now["servingRevision"]["readyReplicas"] == 2

    wait_for("the old revision to be whole again", restored, interval=1)


@contextmanager
def steady_requests(kube):
    """Yields the traffic, whose `revisions` are afterwards those that answered, in order."""
    (sample,) = models.samples("image", 1)
    # Large enough that no machine decodes it within a millisecond.
    picture, buffer = Image.open(io.BytesIO(sample.inputs["image"])), io.BytesIO()
    picture.resize((768, 768), Image.Resampling.NEAREST).save(buffer, "PNG")
    with kube.traffic(NAME, buffer.getvalue()) as traffic:
        yield traffic
    traffic.revisions = [response.headers["quantfleet-revision"] for response in traffic.responses]


@pytest.fixture(scope="module")
def kube(module_cluster):
    module_cluster.apply(manifest())
    wait_for(
        "the build",
        lambda: (
            (condition(module_cluster.get("qm", NAME), "Reconciling") or {}).get("reason") == "NoEligibleNode"
        ),
        timeout=400,
        interval=2,
    )
    module_cluster.without_nodes = status(module_cluster)
    for node in NODES:
        module_cluster.set_npus(node, {LEGACY_RESOURCE: 1})
    module_cluster.wait_ready(NAME)
    return module_cluster


@pytest.fixture
def rival(kube):
    """Someone else's pod, first in the queue for an NPU, which must not get one that a rollout frees."""
    container = {
        "name": "rival",
        "image": "localhost/pause:1",
        "resources": {"limits": {LEGACY_RESOURCE: 1}},
        "securityContext": container_security_context(),
    }
    spec = {"containers": [container], "securityContext": pod_security_context()}
    kube.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "rival"}, "spec": spec})
    yield
    node = kube.get("pod", "rival")["spec"].get("nodeName")
    kube.kubectl("delete", "pod", "rival", "--force", "--grace-period=0")
    assert node is None


def test_serving_waits_for_an_npu_and_then_asks_for_it_by_the_name_that_nodes_use(kube):
    assert f"No node advertises {WARBOY}" in json.dumps(kube.without_nodes["conditions"])
    pods = servers(kube)
    assert sorted(pod["spec"]["nodeName"] for pod in pods) == list(NODES)
    assert all(pod["spec"]["containers"][0]["resources"]["limits"] == {LEGACY_RESOURCE: "1"} for pod in pods)


def test_two_quick_edits_end_on_the_last_with_no_failed_request_though_the_operator_is_killed(kube):
    old, built = status(kube)["servingRevision"]["name"], jobs(kube)
    with steady_requests(kube) as traffic:
        kube.apply(edit(1))
        superseded = wait_attempt(kube)
        kube.apply(edit(2))
        last = wait_attempt(kube)
        wait_for("the canary", lambda: status(kube)["attemptedRevision"]["readyReplicas"], interval=1)
        operator = ("-l", "app.kubernetes.io/component=operator", "--force", "--grace-period=0")
        assert "deleted" in kube.within(release.NAMESPACE).kubectl("delete", "pods", *operator)
        model = kube.wait_ready(NAME)
    assert traffic.failures == []
    assert len({old, superseded, last}) == 3
    assert (traffic.revisions[0], traffic.revisions[-1]) == (old, last)
    assert model["status"]["servingRevision"]["name"] == last
    assert revisions(servers(kube)) == [last, last]
    assert jobs(kube) == built


@pytest.mark.usefixtures("rival")
def test_a_revision_that_fails_only_under_traffic_is_rolled_back(kube):
    old = status(kube)["servingRevision"]["name"]
    with steady_requests(kube) as traffic:
        kube.apply(manifest(server={"requestTimeoutMilliseconds": 1}, rollout={"pauseSeconds": 120}))
        model = kube.wait_stalled(NAME)
        wait_restored(kube)
    assert condition(model, "Stalled")["reason"] == "ErrorRateIncreased"
    assert condition(model, "Available")
    assert traffic.failures
    assert all("504" in failure for failure in traffic.failures)
    assert revisions(servers(kube)) == [old, old]


def with_other_answers(kube, folder, registry):
    """The serving artifact, expecting of each self-check sample what the next one gives."""
    (folder / "token").write_text(
        kube.kubectl("create", "token", "default", "--audience", STORE_READ_AUDIENCE)
    )
    store = kube.within(release.NAMESPACE).service_url(f"{release.RELEASE}-store")
    artifact = folder / "artifact"
    open_store(f"{store}/{kube.namespace}", folder).pull(
        status(kube)["servingRevision"]["artifact"], artifact
    )
    recorded = artifact / SELF_CHECK_FOLDER / "outputs.samples"
    first, *rest = SampleFile(recorded)
    write_samples(recorded, [*rest, first])
    return f"{registry}/shapes@{open_store(f'http://{registry}/shapes').push(artifact, 'altered')}"


@pytest.mark.usefixtures("rival")
def test_a_revision_that_fails_its_self_check_takes_no_request_and_going_back_runs_no_job(kube, tmp_path):
    old = status(kube)["servingRevision"]["name"]
    with kube.network(), running_registry(tmp_path / "registry", address=GATEWAY) as registry:
        artifact = {"uri": with_other_answers(kube, tmp_path, registry), "plainHttp": True}
        with steady_requests(kube) as traffic:
            spec = {"target": "Warboy", "artifact": artifact, "serving": manifest()["spec"]["serving"]}
            kube.apply(manifest() | {"spec": spec})
            model = kube.wait_stalled(NAME)
            wait_restored(kube)
    assert condition(model, "Stalled")["reason"] == "SelfCheckFailed"
    assert "serving.selfCheck.tolerance" in condition(model, "Stalled")["message"]
    assert (traffic.failures, set(traffic.revisions)) == ([], {old})

    ran = jobs(kube)
    kube.apply(edit(2))
    assert kube.wait_ready(NAME, timeout=30)["status"]["servingRevision"]["name"] == old
    assert jobs(kube) <= ran


def test_kubectl_rollout_restart_is_carried_out_and_not_undone(kube):
    before = {pod["metadata"]["name"] for pod in servers(kube)}
    with steady_requests(kube) as traffic:
        kube.kubectl("rollout", "restart", "deployment", "-l", SERVERS)
        kube.kubectl("rollout", "status", "deployment", "-l", SERVERS, "--timeout=3m")
    assert traffic.failures == []
    after = {pod["metadata"]["name"] for pod in servers(kube)}
    assert (len(before), len(after), before & after) == (2, 2, set())
    assert len(kube.items("replicasets", SERVERS)) == 2


def test_a_drain_may_take_one_replica_at_a_time(kube):
    wait_for("the budget", lambda: kube.get("pdb", NAME)["status"]["currentHealthy"] == 2, interval=1)
    assert kube.get("pdb", NAME)["status"]["disruptionsAllowed"] == 1


def test_an_autoscaler_and_kubectl_scale_set_the_count_down_to_zero(kube):
    # With no metrics server, the autoscaler still enforces its bounds.
    kube.kubectl("autoscale", "qm", NAME, "--max=1", "--name=one")
    wait_for("the autoscaler to act", lambda: status(kube)["replicas"] == 1, interval=1)
    kube.kubectl("delete", "hpa", "one")
    kube.kubectl("scale", "qm", NAME, "--replicas=0")
    assert condition(kube.wait_ready(NAME), "Ready")["reason"] == "ScaledToZero"
    scale = json.loads(kube.kubectl("get", "qm", NAME, "--subresource=scale", "-o", "json"))["status"]
    assert (scale["replicas"], servers(kube)) == (0, [])
    assert SERVERS in scale["selector"]


def wait_on_nodes(kube, *nodes):
    def placed():
        now = sorted(pod["spec"].get("nodeName", "") for pod in servers(kube))
        return now == list(nodes) and status(kube)["readyReplicas"] == len(nodes)

    wait_for(f"one replica on each of {nodes}", placed, interval=1)


def test_a_node_that_loses_or_gains_its_device_loses_or_gains_its_replica(kube):
    kube.apply(manifest(placement="EveryNode", replicas=0))
    kube.wait_ready(NAME)
    wait_on_nodes(kube, *NODES)
    (stays,) = (pod["metadata"]["uid"] for pod in servers(kube) if pod["spec"]["nodeName"] == "node1")
    kube.set_npus("node2", {LEGACY_RESOURCE: 0})
    wait_on_nodes(kube, "node1")
    kube.set_npus("node2", {LEGACY_RESOURCE: 1})
    wait_on_nodes(kube, *NODES)
    assert stays in [pod["metadata"]["uid"] for pod in servers(kube)]


def test_with_the_node_cache_a_pod_restarts_while_the_store_is_down(kube):
    system, store = kube.within(release.NAMESPACE), f"deployment/{release.RELEASE}-store"
    kube.kubectl("label", "namespace", kube.namespace, "pod-security.kubernetes.io/enforce-")
    cache = {"serving": {"nodeCachePath": str(kube.instance.state / "volumes/node-cache")}}
    tag, old = images.build_images(), status(kube)["servingRevision"]["name"]
    try:
        with steady_requests(kube) as traffic:
            # New settings make a new revision, as an upgrade's new image does.
            release.install_chart(kube.instance, tag, cache)
            wait_for(
                "a new revision", lambda: status(kube)["servingRevision"]["name"] != old, 240, interval=2
            )
            kube.wait_ready(NAME)
        assert traffic.failures == []

        system.kubectl("scale", store, "--replicas=0")
        wait_for("the store to stop", lambda: not system.items("pods", "app.kubernetes.io/component=store"))
        stopped, stays = (pod["metadata"]["name"] for pod in servers(kube))
        kube.kubectl("delete", "pod", stopped)
        wait_on_nodes(kube, *NODES)
        (started,) = {pod["metadata"]["name"] for pod in servers(kube)} - {stays}
        assert "from the node's cache" in kube.kubectl("logs", started)
    finally:
        kube.kubectl("delete", "qm", NAME)
        system.kubectl("scale", store, "--replicas=1")
        release.install_chart(kube.instance, tag)
