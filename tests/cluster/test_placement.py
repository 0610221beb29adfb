"""The planner's objects before the real scheduler and controllers, on nodes that have no kubelet."""

from collections import Counter
from datetime import datetime, timezone

import pytest

from hack.host import wait_for
from tests.operator.serving.parts import SETTINGS, WARBOY
from tests.operator.serving.world import World

pytestmark = pytest.mark.cluster

ZONE = "topology.kubernetes.io/zone"


@pytest.fixture
def kube(control_plane):
    kube = control_plane.new_namespace()
    yield kube
    kube.kubectl("delete", "deployments,daemonsets", "--all", "--wait=false")
    kube.kubectl("delete", "nodes", "-l", f"pool={kube.namespace}", "--wait=false")


def place(kube, nodes, **serving):
    """Where the pods of a first revision land. `nodes` gives each node's further labels."""
    world = World(0, nodeSelector={"pool": kube.namespace}, **serving)
    world.settings = SETTINGS.model_copy(update={"serving_priority_class": None})
    world.metadata["namespace"] = kube.namespace
    now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    objects = []
    for index, labels in enumerate(nodes):
        name = f"{kube.namespace}-{index}"
        labels = {"pool": kube.namespace, "kubernetes.io/hostname": f"host-{index}", **labels}
        world.change_node(name, devices=4, labels=labels)
        # The first node is so much the largest that, left alone, the scheduler would fill it first.
        room = {
            WARBOY: "4",
            "pods": "110",
            "cpu": "2" if index else "64",
            "memory": "2Gi" if index else "1Ti",
        }
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": now}
        status = {"capacity": room, "allocatable": room, "conditions": [ready]}
        objects.append(
            {
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {"name": name, "labels": labels},
                "status": status,
            }
        )
    kube.apply(*objects)
    wait_for(
        "the nodes to be schedulable",
        lambda: not any(node["spec"].get("taints") for node in kube.items("nodes", f"pool={kube.namespace}")),
    )
    plan = world.deliver("good-1").run(2).plan
    kube.apply(*({**obj, "metadata": {**obj["metadata"], "ownerReferences": []}} for obj in plan.objects))

    def scheduled():
        names = [pod["spec"].get("nodeName") for pod in kube.items("pods")]
        return len(names) >= len(world.pods) and all(names) and names

    return Counter(int(name.rpartition("-")[2]) for name in wait_for("every pod to be scheduled", scheduled))


def test_replicas_spread_over_nodes_that_have_no_zone(kube):
    assert place(kube, [{}] * 4, replicas=4) == {0: 1, 1: 1, 2: 1, 3: 1}


def test_replicas_spread_over_zones(kube):
    placed = place(kube, [{ZONE: "a"}] * 5 + [{ZONE: "b"}], replicas=2)
    assert placed[5] == 1


def test_every_node_runs_one_pod_on_each_node_that_the_affinity_allows(kube):
    terms = [{"matchExpressions": [{"key": "rack", "operator": "In", "values": [rack]}]} for rack in "ab"]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    nodes = [{"rack": rack} for rack in "abcab"]
    placed = place(kube, nodes, placement="EveryNode", affinity={"nodeAffinity": required})
    assert placed == {0: 1, 1: 1, 3: 1, 4: 1}
