import pytest

from quantfleet_api.devices import LEGACY_RESOURCE, RNGD_RESOURCES, WARBOY_RESOURCES
from tests.operator.serving.parts import WARBOY
from tests.operator.serving.world import World, serving


def requested(world):
    (workload,) = world.workloads()
    resources = workload["spec"]["template"]["spec"]["containers"][0]["resources"]
    assert resources.get("limits", {}).items() <= resources["requests"].items()
    return resources.get("limits", {})


def nodes_of(world):
    return sorted(pod.pinned_to or pod.node for pod in world.live())


@pytest.mark.parametrize("placement", ["Replicas", "EveryNode"])
@pytest.mark.parametrize("name", WARBOY_RESOURCES)
def test_serving_waits_for_an_npu_and_asks_for_it_by_the_name_that_appears(name, placement):
    world = World(1, devices=0, placement=placement).deliver("good-1", processing_elements=1).run(1000)
    assert (world.plan.state, world.plan.reason) == ("Progressing", "NoEligibleNode")
    assert name in world.plan.message
    world.change_node("n0", resource=name, devices=1)
    world.settle()
    assert (requested(world), world.ready()) == ({name: "1"}, {"good-1": 1})


@pytest.mark.parametrize(
    "node",
    [
        {"resource": "furiosa.ai/warboy-1core.8gb"},
        {"resource": RNGD_RESOURCES[0]},
        {"resource": LEGACY_RESOURCE, "labels": {"furiosa.ai/npu.family": "rngd"}},
        {"devices": 0, "labels": {"furiosa.ai/npu.family": "warboy"}},
    ],
)
def test_a_device_that_cannot_run_the_artifact_does_not_count(node):
    world = World(1, placement="EveryNode")
    world.change_node("n0", **node)
    world.deliver("good-1").run(20)
    assert (world.plan.reason, world.pods) == ("NoEligibleNode", [])


def test_a_move_to_npus_that_do_not_exist_yet_has_no_deadline():
    world = serving(2, 2, devices=0, target="CPU")
    world.spec["target"] = "Warboy"
    assert world.deliver("good-2").run(2000).plan.reason == "NoEligibleNode"
    for name in world.nodes:
        world.change_node(name, devices=1)
    assert world.settle() == 2
    assert world.ready() == {"good-2": 2}


def test_the_user_names_the_resource_and_the_count():
    world = World(1, devices=4)
    world.serving["devices"] = {"resourceName": "furiosa.ai/mine", "perReplica": 2}
    assert "No node advertises 2 of furiosa.ai/mine" in world.deliver("good-1").run(4).plan.message
    assert requested(world) == {"furiosa.ai/mine": "2"}


def test_the_name_is_that_of_the_nodes_that_the_selector_allows():
    world = World(3, nodeSelector={"pool": "old"})
    world.change_node("n0", resource=LEGACY_RESOURCE, labels={"pool": "old"})
    world.deliver("good-1").settle()
    assert requested(world) == {LEGACY_RESOURCE: "1"}


def test_more_nodes_with_another_name_restart_nothing():
    world = serving(1, 1)
    pods = list(world.pods)
    for name in "abc":
        world.change_node(name, resource=LEGACY_RESOURCE)
    assert (world.run(100).pods, requested(world)) == (pods, {WARBOY: "1"})


@pytest.mark.parametrize("change", [{"cordoned": True}, {"devices": 0}, {"labels": {}}])
def test_every_node_follows_a_node_out_and_back_in(change):
    world = World(2, placement="EveryNode", replicas=0, nodeSelector={"pool": "a"})
    for name in world.nodes:
        world.change_node(name, labels={"pool": "a"})
    world.deliver("good-1").settle()
    stays = world.pods[0]
    world.change_node("n1", **change)
    assert (nodes_of(world.run(30)), world.plan.state) == (["n0"], "Settled")
    for name in ("n1", "n2"):
        world.change_node(name, cordoned=False, devices=1, labels={"pool": "a"})
    assert nodes_of(world.run(30)) == ["n0", "n1", "n2"]
    assert stays in world.pods


def test_a_device_plugin_that_restarts_or_a_node_out_of_touch_costs_no_pod():
    world = serving(2, placement="EveryNode")
    pods = list(world.pods)
    world.change_node("n0", taints=[{"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}])
    world.change_node("n1", devices=0)
    world.run(10).change_node("n1", devices=1)
    assert world.run(100).live() == pods


def test_a_node_that_joins_during_the_canary_gets_the_proven_revision():
    world = serving(placement="EveryNode", rollout={"pauseSeconds": 300})
    world.deliver("good-2").run(60).change_node("late", devices=1)
    assert world.run(30).ready() == {"good-1": 4, "good-2": 1}


def requires(*terms):
    required = {"nodeSelectorTerms": [{"matchExpressions": list(term)} for term in terms]}
    return {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}}


def rack(operator, *values):
    return {"key": "rack", "operator": operator, "values": list(values)}


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ({}, "n0 n1 n2"),
        ({"tolerations": [{"key": "npu", "value": "yes"}]}, "n0 n1 n2 n3"),
        ({"tolerations": [{"operator": "Exists"}]}, "n0 n1 n2 n3"),
        ({"tolerations": [{"key": "npu", "value": "no"}]}, "n0 n1 n2"),
        ({"tolerations": [{"key": "npu", "operator": "Exists", "effect": "NoExecute"}]}, "n0 n1 n2"),
        (requires([rack("In", "1")]), "n1"),
        (requires([rack("NotIn", "1")]), "n0 n2"),
        (requires([rack("Exists"), rack("Gt", "1")]), "n2"),
        (requires([rack("DoesNotExist")], [rack("Lt", "2")]), "n0 n1"),
        (requires([rack("Gt", "many")], []), ""),
        ({"resources": {"requests": {"memory": "0.25Ti", "cpu": "64000m"}}}, "n0 n1 n2"),
        ({"resources": {"limits": {"memory": "3e11"}}}, ""),
    ],
)
def test_every_node_means_those_that_the_scheduler_would_allow(options, nodes):
    world = World(4, target="CPU", placement="EveryNode", **options)
    world.change_node("n1", labels={"rack": "1"})
    world.change_node("n2", labels={"rack": "2"}, taints=[{"key": "a", "effect": "PreferNoSchedule"}])
    world.change_node("n3", taints=[{"key": "npu", "value": "yes", "effect": "NoSchedule"}])
    assert nodes_of(world.deliver("good-1").run(2)) == nodes.split()


def test_an_unready_pod_on_a_node_without_its_device_is_moved():
    world = serving(3, 2)
    working, broken = world.pods
    for pod in world.pods:
        world.change_node(pod.node, devices=0)
    broken.set(ready=False, due=float("inf"))
    world.settle()
    assert working in world.pods
    assert broken not in world.pods


def test_kubectl_rollout_restart_works_on_every_node_within_the_budget():
    world = serving(placement="EveryNode", lag=2)
    before = set(world.pods)
    world.restarts[world.object("DaemonSet")["metadata"]["name"]] = "2026-01-01T00:00:00Z"
    world.run(200)
    assert before.isdisjoint(world.pods)
    assert (world.created, world.fewest_ready, world.plan.state) == (8, 3, "Settled")


def test_a_drain_is_held_up_by_a_replica_without_room_only_until_the_deadline():
    world = serving()
    world.change_node(world.pods[0].node, cordoned=True)
    world.evict(world.pods[0])
    assert world.run(500).object("PodDisruptionBudget")["spec"]["maxUnavailable"] == 1
    assert world.run(150).object("PodDisruptionBudget")["spec"]["maxUnavailable"] == 2


@pytest.mark.parametrize("options", [{"placement": "EveryNode"}, {"disruptionBudget": {"enabled": False}}])
def test_there_is_no_disruption_budget(options):
    assert "PodDisruptionBudget" not in {kind for kind, _ in serving(**options).objects}


@pytest.mark.parametrize(("replicas", "least", "may_go"), [(1, 0, 1), (1, 1, 0), (2, 1, 1), (2, 3, 0)])
def test_a_drain_can_be_made_to_leave_replicas(replicas, least, may_go):
    world = serving(replicas=replicas, disruptionBudget={"minAvailable": least})
    assert world.object("PodDisruptionBudget")["spec"]["maxUnavailable"] == may_go


def test_a_replica_without_room_does_not_let_a_drain_take_the_last_one():
    world = serving(2, 2, disruptionBudget={"minAvailable": 1})
    world.change_node(world.pods[0].node, cordoned=True)
    world.evict(world.pods[0])
    assert world.run(700).object("PodDisruptionBudget")["spec"]["maxUnavailable"] == 1
    assert "is cordoned" in world.plan.message


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"cordoned": True}, "Node n0 is cordoned"),
        ({"taints": [{"key": "maintenance", "effect": "NoSchedule"}]}, "Node n0 is not ready, or tainted"),
    ],
)
def test_the_device_plugin_is_not_blamed_for_a_node_that_is_closed(change, says):
    world = serving(1, 1)
    world.change_node("cpus", devices=0)
    world.change_node("n0", **change)
    world.evict(world.pods[0])
    assert world.run(20).plan.reason == "NoEligibleNode"
    assert says in world.plan.message
    assert "plugin" not in world.plan.message
