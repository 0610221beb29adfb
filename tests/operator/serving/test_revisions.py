"""What stays the same, and what is kept, as replicas, builds and the operator change."""

import pytest

from quantfleet_api import RETRY_ANNOTATION
from tests.operator.serving.parts import SETTINGS
from tests.operator.serving.world import World, serving

UPGRADED = SETTINGS.model_copy(update={"images": SETTINGS.images.model_copy(update={"warboy": "warboy:2"})})


@pytest.mark.parametrize("placement", ["Replicas", "EveryNode"])
def test_the_old_revision_is_rendered_as_it_was_whatever_is_lost_or_upgraded(placement):
    world = serving(placement=placement)
    before = world.objects
    world.artifact, world.memory, world.settings = None, {}, UPGRADED
    world.serving["nodeSelector"] = {"pool": "other"}
    assert world.run(10).objects == before
    assert world.plan.kept_artifacts == {"sha256:good-1"}


def test_a_new_server_image_gets_its_own_canary():
    world = serving(5)
    world.settings = UPGRADED
    world.run(20)
    images = [pod.template["spec"]["containers"][0]["image"] for pod in world.pods]
    assert images == ["warboy:1"] * 4 + ["warboy:2"]


def test_a_deleted_deployment_comes_back_while_a_build_is_failing():
    world = serving()
    world.artifact, world.objects, world.pods = None, {}, []
    world.settle()
    assert world.ready() == {"good-1": 4}


@pytest.mark.parametrize("replicas", [0, 2, 6])
@pytest.mark.parametrize("meanwhile", [None, "wrong"])
def test_the_old_revision_scales_while_a_build_runs_or_after_a_rollback(meanwhile, replicas):
    world = serving(8)
    world.artifact = None
    if meanwhile:
        world.deliver(meanwhile).settle()
    world.serving["replicas"] = replicas
    world.settle()
    assert world.ready()["good-1"] == world.plan.replicas == replicas


@pytest.mark.parametrize("replicas", [2, 8])
def test_a_rollout_keeps_the_count_that_an_autoscaler_sets(replicas):
    world = serving(12, rollout={"pauseSeconds": 200})
    world.deliver("good-2").run(30).serving["replicas"] = replicas
    world.run(30)
    assert world.ready()["good-2"] == 1
    assert world.ready().total() in (replicas, replicas + 1)
    world.settle()
    assert world.ready() == {"good-2": replicas}
    assert [notice.reason for notice in world.notices].count("RolloutStarted") == 1


@pytest.mark.parametrize(
    ("name", "serves"), [("good-2", "good-2"), ("wrong", "good-1"), ("erring", "good-1")]
)
def test_an_edit_at_zero_replicas_starts_no_pod_and_is_tried_on_scaling_up(name, serves):
    world = serving(2, 2)
    world.serving["replicas"] = 0
    world.deliver(name).run(1000)
    assert (world.plan.reason, world.created, world.pods) == ("ScaledToZero", 2, [])
    world.serving["replicas"] = 2
    world.settle()
    assert world.ready() == {serves: 2}


@pytest.mark.parametrize(
    "edit",
    [
        {"rollout": {"pauseSeconds": 1}},
        {"service": {"type": "NodePort", "port": 80}},
        {"disruptionBudget": {"maxUnavailable": "50%"}},
        {"revisionHistoryLimit": 1},
    ],
)
def test_an_edit_outside_the_pod_restarts_nothing(edit):
    world = serving()
    world.serving.update(edit)
    assert (world.run(20).created, world.notices) == (4, [])


def test_earlier_artifacts_are_kept_up_to_the_limit():
    world = serving(2, 1, revisionHistoryLimit=2, rollout={"pauseSeconds": 0})
    for name in ("good-2", "good-3", "wrong", "good-2", "good-4"):
        world.deliver(name).settle()
        assert f"sha256:{name}" in world.plan.kept_artifacts
    assert world.plan.kept_artifacts == {"sha256:good-4", "sha256:good-2", "sha256:good-3"}


def test_ready_falls_when_pods_crash_and_returns_by_itself():
    world = serving(2, 2)
    for pod in world.pods:
        pod.set(ready=False, exits=3, exit_message="Bus error", due=world.now + 30)
    world.run(4)
    assert (world.plan.state, world.plan.reason, world.plan.ready_replicas) == ("Failed", "CrashLoop", 0)
    assert world.run(40).plan.state == "Settled"


def test_retry_replaces_the_failing_pods_of_a_first_revision():
    world = World().deliver("wrong").run(30)
    world.metadata["annotations"][RETRY_ANNOTATION] = "1"
    assert world.run(60).created == 2


def test_a_settled_model_asks_for_nothing_more():
    world = serving()
    plan = world.run(100).plan
    world.wake_at = 0
    assert world.run(2).plan == plan
    assert (plan.wake_after, plan.scrape) == (None, {})


@pytest.mark.parametrize("name", ["llama-3.1", "7b", "long." * 49 + "name"])
def test_every_name_and_label_fits(name):
    world = World()
    world.metadata["name"] = name
    objects = world.deliver("good-1").run(2).plan.objects
    assert {"Service", "Deployment"} <= {obj["kind"] for obj in objects}
    for obj in objects:
        assert max(map(len, (obj["metadata"]["name"], *obj["metadata"]["labels"].values()))) <= 63
        assert obj["metadata"]["ownerReferences"][0]["name"] == name
    assert world.plan.url == f"http://{world.object('Service')['metadata']['name']}.team.svc:8080"
