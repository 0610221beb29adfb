"""Serving that cannot start says why, also where no living pod's status does."""

import asyncio
from types import SimpleNamespace

from quantfleet_operator.control.cache import Cache
from quantfleet_operator.control.family import Family
from quantfleet_operator.control.pod_events import PodEvents
from quantfleet_operator.kube.kinds import DAEMON_SET, MODEL, POD
from quantfleet_operator.kube.naming import Key
from quantfleet_operator.plan.rollouts.contract import ServingInputs
from quantfleet_operator.plan.rollouts.plan import plan_serving
from tests.operator.serving.parts import timestamp
from tests.operator.serving.world import World, serving


class Stuck:
    """A first revision on every node, seen through the real cache and the real reader of Events."""

    def __init__(self, daemon_set_status=None, pod_status=None, **events):
        self.world = world = World(nodes=1, placement="EveryNode").deliver("good-1").run(2)
        self.events, self.lists = events, 0
        daemon_set = world.object("DaemonSet")
        objects = {
            MODEL: {"metadata": world.metadata},
            DAEMON_SET: {**daemon_set, "status": daemon_set_status},
        }
        if pod_status:
            metadata = {"name": "p", "namespace": "team", "creationTimestamp": timestamp(world.now)}
            metadata |= daemon_set["spec"]["template"]["metadata"]
            objects[POD] = {"metadata": metadata, "spec": {"nodeName": "n0"}, "status": pod_status}
        cache = Cache(lambda _: None)
        for kind, obj in objects.items():
            cache.put(
                kind, {**obj, "metadata": {"uid": kind.name, **obj["metadata"], "resourceVersion": "1"}}
            )
        self.family = Family.of(cache, Key("team", "resnet"))
        self.complaints = PodEvents(SimpleNamespace(select=self.select))

    async def select(self, _kind, _namespace, fields):
        self.lists += 1
        return [
            {"metadata": {"resourceVersion": "1"}, "reason": reason, "message": message}
            for kind, (reason, message) in self.events.items()
            if f"uid={kind}," in fields
        ]

    def plan(self, after):
        now = self.world.now + after
        observed = self.family.observed([], now)
        seen = self.world.cached() | {"workloads": observed.workloads, "pods": observed.pods}
        warnings = asyncio.run(self.complaints.about(self.family, now))
        return plan_serving(
            ServingInputs(**seen, memory=self.world.memory, metrics={}, now=now, warnings=warnings)
        )


def test_a_daemon_set_whose_pods_are_refused_says_why_and_asks_seldom():
    refusal = ("FailedCreate", 'Error creating: pods "resnet-x7" is forbidden: violates PodSecurity')
    stuck = Stuck({"desiredNumberScheduled": 1, "currentNumberScheduled": 0}, DaemonSet=refusal)
    for plan in map(stuck.plan, range(5)):
        assert plan.reason == "PodsRefused"
        assert plan.message.endswith("refuses its pods: violates PodSecurity")
        assert plan.wake_after
    assert stuck.lists == 1


def test_a_secret_that_cannot_be_mounted_is_named():
    creating = {"containerStatuses": [{"state": {"waiting": {"reason": "ContainerCreating"}}}]}
    stuck = Stuck(pod_status=creating, Pod=("FailedMount", 'SetUp failed : secret "token" not found'))
    assert (stuck.plan(1).reason, stuck.lists) == ("Starting", 0)
    plan = stuck.plan(30)
    assert plan.reason == "ContainerNotStarted"
    assert 'secret "token" not found' in plan.message


def test_a_pod_that_the_kubelet_turned_away_is_reported_while_that_is_news():
    failed = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": "no healthy devices"}
    stuck = Stuck(pod_status=failed)
    assert "n0 turned a pod away (UnexpectedAdmissionError: no healthy devices)" in stuck.plan(5).message
    assert stuck.plan(3600).reason == "Starting"


def test_a_deployment_that_is_refused_costs_no_replica_and_is_rolled_back_with_a_hint():
    world = serving()
    (stable,) = world.workloads()
    everything = world.workloads
    world.workloads = lambda: [w for w in everything() if w["metadata"]["name"] == stable["metadata"]["name"]]
    assert world.deliver("good-2").settle() == 4
    assert world.plan.reason == "DeadlineExceeded"
    assert "its workload was never created" in world.plan.message
