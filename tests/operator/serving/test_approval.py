import pytest

from quantfleet_api import APPROVE_ANNOTATION, RETRY_ANNOTATION
from tests.operator.serving.world import World

PLACEMENTS = pytest.mark.parametrize("placement", ["Replicas", "EveryNode"])


class Guarded(World):
    """Checks at every tick that the Service reaches only what was approved."""

    approved = frozenset({"good-1"})

    def tick(self):
        super().tick()
        assert self.names_behind("resnet") <= self.approved

    def names_behind(self, service):
        return {pod.digest.removeprefix("sha256:") for pod in self.behind(service)}

    def approve(self):
        self.metadata["annotations"][APPROVE_ANNOTATION] = self.plan.attempted.name
        self.approved |= {self.plan.attempted.artifact.removeprefix("sha256:")}
        return self


def waiting(artifact="good-2", nodes=3, replicas=2, **options):
    world = Guarded(nodes=nodes, replicas=replicas, rollout={"approval": "Manual"}, **options)
    world.deliver("good-1").settle()
    return world.deliver(artifact).run(40)


@PLACEMENTS
def test_a_revision_answers_only_at_its_preview_and_waits_past_any_deadline(placement):
    world = waiting(nodes=2, devices=2, placement=placement)
    memory = world.memory
    assert (world.run(1300).plan.reason, world.memory, world.plan.wake_after) == (
        "AwaitingApproval",
        memory,
        None,
    )
    assert world.names_behind("resnet-preview") == {"good-2"}
    assert world.plan.preview_url == "http://resnet-preview.team.svc:8080"
    assert (world.plan.replicas, world.plan.history[0].outcome) == (2, "AwaitingApproval")
    assert "sha256:good-2" in world.plan.kept_artifacts

    assert world.approve().settle() == 2
    assert (world.ready(), world.plan.state) == ({"good-2": 2}, "Settled")
    assert ("Service", "resnet-preview") not in world.objects
    assert [entry.outcome for entry in world.plan.history] == ["Serving", "Replaced"]


@pytest.mark.parametrize("lag", [0, 2])
def test_the_canary_takes_the_device_of_the_preview_and_no_old_replicas(lag):
    world = waiting(lag=lag).approve()
    world.run_until(lambda: world.ready()["good-2"])
    assert world.fewest_ready == 2


def test_scaling_works_meanwhile_and_the_preview_gives_way_to_it():
    world = waiting()
    for replicas, previews in ((3, 0), (1, 1), (0, 0), (2, 1)):
        world.serving["replicas"] = replicas
        assert (world.run(80).ready()["good-1"], len(world.behind("resnet-preview"))) == (replicas, previews)
        assert world.plan.reason == "AwaitingApproval"


@PLACEMENTS
def test_with_no_free_device_no_replica_stops_for_a_preview_and_approval_still_works(placement):
    world = waiting(nodes=2, placement=placement).run(700)
    assert (world.fewest_ready, world.plan.reason) == (2, "AwaitingApproval")
    assert "no furiosa.ai/warboy is free" in world.plan.message
    world.approve().settle()
    assert world.ready() == {"good-2": 2}


def test_an_approval_is_of_one_revision_only():
    world = waiting(replicas=4, nodes=5).approve()
    world.run_until(lambda: world.ready()["good-2"] == 2)
    world.deliver("good-3").run(300)
    assert (world.ready(), world.names_behind("resnet-preview")) == ({"good-1": 4}, {"good-3"})


def test_neither_a_lost_ledger_nor_a_switch_to_automatic_lets_a_superseded_preview_in():
    world = waiting()
    world.memory = {}
    assert world.run(60).names_behind("resnet-preview") == {"good-2"}
    world.serving["rollout"] = {}
    world.approved |= {"good-3"}
    world.deliver("good-3").settle()
    assert world.ready() == {"good-3": 2}


def test_an_approval_outlasts_its_annotation_and_going_back_needs_none():
    world = waiting().approve().run(4)
    world.metadata["annotations"].clear()
    world.settle()
    assert world.ready() == {"good-2": 2}
    world.deliver("good-1").settle()
    assert world.ready() == {"good-1": 2}


def test_a_preview_that_fails_is_given_up_until_a_retry():
    world = waiting("wrong")
    assert (world.plan.state, world.plan.reason, len(world.pods)) == ("Failed", "SelfCheckFailed", 2)
    assert world.plan.history[0].outcome == "RolledBack"
    created = world.created
    assert world.run(100).created == created
    world.metadata["annotations"][RETRY_ANNOTATION] = "1"
    assert world.run(2).plan.reason == "StartingPreview"
