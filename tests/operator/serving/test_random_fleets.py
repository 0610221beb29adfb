"""Random edits, failures and node changes, on lagging caches. A failure names its seed."""

import os

import pytest

from quantfleet_api import RETRY_ANNOTATION
from tests.operator.serving.parts import BAD, CLAIMING
from tests.operator.serving.world import World

pytestmark = pytest.mark.slow

SMALL_FLEETS = int(os.environ.get("QUANTFLEET_TEST_FLEETS", "42"))


class Fleet(World):
    """Checks every tick against its own count of what the user is entitled to."""

    def __init__(self, **options):
        super().__init__(**options)
        self.entitled = 0
        """The most replicas that were ready at once, less those lost through no doing of the operator."""
        self.upset = 0
        """Ticks until the operator must have seen the last pod that something else removed."""
        self.asked, self.ever_ready, self.most_wanted = {}, set(), 0

    def by_node(self):
        return self.serving["placement"] == "EveryNode"

    def serving_now(self):
        ready = [pod for pod in self.live() if pod.ready]
        return len({pod.node for pod in ready}) if self.by_node() else len(ready)

    def wanted(self):
        return sum(map(self.sound, self.nodes)) if self.by_node() else self.serving["replicas"]

    def evict(self, pod):
        self.entitled -= bool(pod.node and not pod.gone_at)
        super().evict(pod)

    def lose_use_of(self, name):
        """A device that a rollout has just freed is lost with its node, as one with a pod is."""
        self.entitled -= self.nodes[name].devices

    def remove_node(self, name):
        entitled = self.entitled - self.nodes[name].devices
        super().remove_node(name)
        self.entitled = min(self.entitled, entitled)

    def on_stopped(self, pods):
        if self.by_node():
            pods = [pod for pod in pods if self.sound(pod.node)]
        floor = min(self.entitled, self.wanted()) - self.serving["rollout"]["maxUnavailable"]
        assert not pods or self.serving_now() >= floor, "over the unavailability budget"
        if pods and self.wanted() and self.entitled > 0 and not self.upset:
            assert self.serving_now() or self.serving["rollout"]["allowDowntime"], "took the model down"

    def tick(self):
        self.most_wanted = max(self.most_wanted, self.wanted())
        super().tick()
        usable = [pod for pod in self.live() if pod.ready]
        if self.by_node():
            usable = {p.node for p in usable if self.sound(p.node)}
        self.entitled = min(max(self.entitled, len(usable)), self.wanted())
        assert not any(pod.ready for pod in self.pods if pod.kind in ("wrong", "crashing"))
        self.check_surge()
        self.upset = max(self.upset - 1, 0)

    def check_surge(self):
        """The scheduler cannot overbook a device, but the operator could ask for ever more of them."""
        self.ever_ready |= {(pod.workload, pod.name) for pod in self.pods if pod.ready}
        before, self.asked = self.asked, {w["metadata"]["name"]: self.asks(w) for w in self.workloads()}
        surge = max(1, self.most_wanted // 4)
        for name, count in self.asked.items():
            assert count <= self.most_wanted
            proven = self.plan is None or not self.plan.serving or name.endswith(self.plan.serving.name)
            if count > before.get(name, 0) and not proven and sum(before.values()) > before.get(name, 0):
                ready = sum(workload == name for workload, _ in self.ever_ready)
                assert count <= ready + surge or count == sum(self.asked.values()), "over the surge"

    def asks(self, workload):
        if workload["kind"] == "Deployment":
            return workload["spec"]["replicas"]
        name = workload["metadata"]["name"]
        return sum(pod.workload == name and self.sound(pod.pinned_to) for pod in self.live())

    def sound(self, name):
        return self.nodes[name].devices > 0 and not self.nodes[name].cordoned

    def disturb(self, number):  # noqa: C901
        random = self.random
        name = random.choice(sorted(self.nodes))
        match random.choices(range(13), (4, 4, 1, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1))[0]:
            case 0:
                self.deliver(f"good-{number}")
            case 1:
                self.deliver(f"{random.choice(BAD)}-{number}")
            case 2:
                self.artifact = None
            case 3:
                self.serving["replicas"] = random.randint(0, len(self.nodes) * self.devices + 1)
            case 4:
                self.change_node(f"new{number}", devices=self.devices)
            case 5 if len(self.nodes) > 2:
                self.remove_node(name)
                self.upset = self.lag + 2
            case 6:
                self.lose_use_of(name)
                self.change_node(name, **random.choice(({"cordoned": True}, {"devices": 0})))
            case 7 if self.pods:
                self.evict(random.choice(self.pods))
                self.upset = self.lag + 2
            case 8:
                self.metadata["annotations"][RETRY_ANNOTATION] = str(number)
            case 9:
                self.operator_running = False
                self.run(random.choice((10, 120))).operator_running = True
            case 10:
                self.requests_per_tick = random.choice((0, 20))
            case 11:
                self.serving["env"] = [{"name": "EDIT", "value": str(number)}]
            case 12 if not self.lag:
                self.memory = {}


def shake(seed, nodes, placement, disturbances, budget=None, claiming=False):
    fleet = Fleet(nodes=nodes, seed=seed, lag=seed % 3, step=3, placement=placement, claiming=claiming)
    random = fleet.random
    fleet.devices = 1 if budget else random.choice((1, 1, 2))
    for name in fleet.nodes:
        fleet.change_node(name, devices=fleet.devices)
    fleet.serving["replicas"] = max(1, nodes * fleet.devices - random.choice((0, 0, 1, 3)))
    fleet.serving["rollout"] = {
        "maxUnavailable": budget or random.choice((1, 1, 2)),
        "allowDowntime": random.random() < 0.3,
        "pauseSeconds": random.choice((0, 10)),
        "deadlineSeconds": 90,
    }
    fleet.deliver("good-first").settle()
    for number in range(disturbances):
        fleet.disturb(number)
        fleet.run(random.choice((3, 9, 30, 90)))

    # Left alone, with whatever is broken still broken, it comes to rest.
    history = []

    def at_rest():
        history.append(fleet.workloads())
        return len(history) > 40 and all(past == history[-1] for past in history[-40:])

    fleet.run_until(at_rest)
    assert not fleet.plan.scrape, "a rollout that neither moves nor ends: " + fleet.plan.message

    # And once the fleet is sound, a good edit ends with every replica on it.
    for name in list(fleet.nodes):
        fleet.change_node(name, cordoned=False, devices=fleet.devices)
    fleet.serving["replicas"] = len(fleet.nodes) * fleet.devices
    fleet.serving["rollout"] |= {"allowDowntime": True}
    fleet.deliver("good-last").settle()
    assert (fleet.plan.state, fleet.ready()) == ("Settled", {"good-last": fleet.wanted()}), fleet.plan.message


@pytest.mark.parametrize("seed", range(SMALL_FLEETS))
def test_a_small_fleet_stays_within_its_budget_and_settles(seed):
    shake(seed, nodes=1 + seed % 7, placement=("Replicas", "EveryNode")[seed % 2], disturbances=12)


@pytest.mark.parametrize("seed", range(SMALL_FLEETS // 3))
def test_a_small_fleet_that_claims_its_devices_stays_within_its_budget_and_settles(seed):
    placement = ("Replicas", "EveryNode")[seed % 2]
    shake(seed, nodes=1 + seed % 7, placement=placement, disturbances=12, claiming=True)


@pytest.mark.parametrize("seed", range(SMALL_FLEETS // 3))
def test_a_model_that_keeps_moving_between_the_plugin_and_claims_stays_up_and_settles(seed):
    size, placement = 2 + seed % 3, ("Replicas", "EveryNode")[seed % 2]
    world = World(nodes=size, replicas=size, seed=seed, lag=seed % 3, step=3, placement=placement)
    for number in range(size):
        world.change_node(f"dra{number}", resource="warboy")
    world.serving["rollout"] = {"pauseSeconds": 10, "deadlineSeconds": 90}
    world.deliver("good-first").settle()
    for number in range(10):
        world.serving["devices"] = world.random.choice(({}, CLAIMING))
        world.deliver(f"{world.random.choice(('good', 'good', *BAD))}-{number}")
        world.run(world.random.choice((3, 9, 30, 90)))
    assert world.deliver("good-last").settle() >= size - 1
    claims = bool(world.serving["devices"])
    assert (world.ready(), len(world.claim_templates)) == ({"good-last": size}, claims)
    assert {pod.node.startswith("dra") for pod in world.pods} == {claims}


@pytest.mark.parametrize("placement", ["Replicas", "EveryNode"])
@pytest.mark.parametrize(("seed", "nodes"), [(1, 100), (2, 1000)])
def test_a_large_fleet_stays_within_its_budget_and_settles(seed, nodes, placement):
    shake(seed, nodes, placement, disturbances=8, budget=nodes // 5)
