import itertools
from collections import Counter, deque

import pytest

from quantfleet_api import UNDO_ANNOTATION
from tests.operator.serving.world import World, serving

ROUTE = {"parentRefs": [{"name": "public", "namespace": "edge"}], "hostnames": ["resnet.example.com"]}
PLACEMENTS = pytest.mark.parametrize("placement", ["Replicas", "EveryNode"])


def backends(world, kind="HTTPRoute"):
    (rule,) = world.routes[kind]["spec"]["rules"]
    return {backend["name"]: backend["weight"] for backend in rule["backendRefs"]}


class Routed(World):
    """With a Gateway that follows the route up to two ticks late, and must never lack a pod."""

    def __init__(self, **options):
        super().__init__(**{"replicas": 2, "route": dict(ROUTE), **options})
        self.recent, self.shares = deque(maxlen=3), []
        self.checking = False
        self.deliver("good-1").settle()
        self.checking = True

    def tick(self):
        super().tick()
        if not self.checking:
            return
        self.recent.append(backends(self))
        assert all(self.behind(name) for route in self.recent for name in route), "a backend has no pod"
        assert backends(self, "GRPCRoute") == backends(self)
        shares = Counter()
        for name, weight in backends(self).items():
            shares[self.behind(name)[0].digest.removeprefix("sha256:")] += weight
        assert shares.total() == 100
        self.shares.append(shares)

    def course(self, artifact):
        return [share for share, _ in itertools.groupby(shares[artifact] for shares in self.shares)]


@PLACEMENTS
@pytest.mark.parametrize("devices", [1, 2])
def test_five_percent_means_five_percent_on_two_replicas(placement, devices):
    world = Routed(
        nodes=2, devices=devices, placement=placement, rollout={"steps": [5, 20], "pauseSeconds": 60}
    )
    world.deliver("good-2").settle()
    course = world.course("good-2")
    assert (course[:3], course[-1], sorted(course)) == ([0, 5, 20], 100, course)
    assert all(sum(shares["good-2"] == step for shares in world.shares) >= 30 for step in (5, 20))
    assert (world.plan.serving.route_percent, len(world.objects)) == (100, 3 + (placement == "Replicas"))
    assert "StepTooSmall" not in [notice.reason for notice in world.notices]


def test_the_stable_revision_keeps_the_pods_that_its_share_needs():
    world = Routed(nodes=4, rollout={"steps": [5, 20]})
    world.deliver("good-2").run_until(lambda: world.shares[-1]["good-2"] == 20)
    assert world.run(10).ready() == {"good-1": 2, "good-2": 1}


def test_a_step_gets_its_share_only_with_its_pods():
    world = Routed(nodes=10, replicas=10, rollout={"steps": [50]})
    world.deliver("good-2")
    # The last old pod leaves the route before it stops.
    while world.run(2).ready()["good-1"] > 1:
        assert world.shares[-1]["good-2"] <= 100 * world.ready()["good-2"] / world.ready().total() + 1
    assert {10, 30, 50, 70} <= set(world.course("good-2"))


@pytest.mark.parametrize("nodes", [2, 4])
def test_a_revision_that_is_rolled_back_never_gets_more_than_its_step(nodes):
    world = Routed(nodes=nodes, rollout={"steps": [5]})
    world.requests_per_tick = 1
    world.deliver("erring").settle()
    assert (world.course("erring"), world.ready()) == ([0, 5, 0], {"good-1": 2})


@pytest.mark.parametrize("seed", range(12))
def test_edits_undos_and_scaling_leave_no_backend_without_a_pod(seed):
    rollout = {"steps": [10, 50], "pauseSeconds": seed % 2 * 10}
    placement = "EveryNode" if seed % 4 == 3 else "Replicas"
    world = Routed(
        nodes=3, devices=1 + seed % 2, seed=seed, lag=seed % 3, placement=placement, rollout=rollout
    )
    random = world.random
    for number in range(10):
        action = random.choice(("good", "good", "erring", "wrong", "undo", "scale"))
        if action == "undo":
            kept = [entry.revision for entry in world.plan.history if entry.undoable]
            world.metadata["annotations"][UNDO_ANNOTATION] = f"{random.choice(kept)} {number}"
        elif action == "scale":
            world.serving["replicas"] = random.choice((2, 3))
        else:
            world.serving["labels"] = {"edit": str(number)}
            world.deliver(f"{action}-{number}")
        world.run(random.choice((4, 16, 40, 120)))
    world.serving["labels"] = {}
    world.deliver("good-last").settle()
    assert world.shares[-1] == {"good-last": 100}


def test_a_route_that_cannot_be_changed_keeps_its_revision_and_rolls_the_other_back():
    world = Routed(nodes=4, rollout={"deadlineSeconds": 60})
    world.routes_writable = False
    world.deliver("good-2").settle()
    assert (world.ready(), world.plan.reason) == ({"good-1": 2}, "DeadlineExceeded")
    assert "HTTPRoute" in world.plan.message


def test_without_the_gateway_api_a_rollout_goes_on_and_status_says_what_is_missing():
    world = serving()
    world.routes, world.serving["route"] = {}, ROUTE
    world.deliver("good-2").run(400)
    assert (world.ready(), world.plan.reason, world.plan.routes) == ({"good-2": 4}, "RouteNotReady", [])
    world.routes = {"HTTPRoute": {}, "GRPCRoute": {}}
    assert (world.run(70).plan.state, list(backends(world).values())) == ("Settled", [100])


def test_what_the_gateway_says_reaches_status():
    world = Routed()
    assert "No Gateway has accepted HTTPRoute resnet" in world.run(60).plan.warnings[0]
    for accepted, reason in (("False", "RouteNotReady"), ("True", "Serving")):
        condition = {"type": "Accepted", "status": accepted, "reason": "NotAllowedByListeners"}
        for route in world.routes.values():
            route["status"] = {"parents": [{"parentRef": {"name": "public"}, "conditions": [condition]}]}
        assert world.run(70).plan.reason == reason
        assert (
            ("NotAllowedByListeners" in world.plan.message)
            == bool(world.plan.warnings)
            == (accepted == "False")
        )


def test_a_language_model_has_no_grpc_route_and_no_time_limit():
    world = World(target="RNGD", route=ROUTE)
    world.settings = world.settings.model_copy(update={"simulate_npus": True})
    world.deliver("good-1", rngds=1).run(2)
    (route,) = world.plan.routes
    assert (route["kind"], route["spec"]["rules"][0]["timeouts"]) == ("HTTPRoute", {"request": "0s"})


def test_ports_name_their_protocols():
    ports = serving().object("Service")["spec"]["ports"]
    assert {p["name"]: p["appProtocol"] for p in ports} == {"http": "http", "grpc": "kubernetes.io/h2c"}


@pytest.mark.parametrize(
    ("replicas", "rollout", "says"),
    [(2, {"steps": [5]}, "33%"), (20, {"steps": [5]}, None), (2, {"steps": [50]}, None), (1, {}, None)],
)
def test_a_step_that_pods_cannot_give_is_warned_of(replicas, rollout, says):
    world = serving(target="CPU", replicas=replicas, rollout=rollout).deliver("good-2").run(2)
    events = [notice.message for notice in world.notices if notice.reason == "StepTooSmall"]
    assert events == world.plan.warnings
    assert [says in message and "serving.route" in message for message in events] == [True] * bool(says)
