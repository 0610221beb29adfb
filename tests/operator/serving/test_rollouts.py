import pytest

from quantfleet_api import REBUILD_ANNOTATION, RETRY_ANNOTATION
from tests.operator.serving.world import World, serving

PLACEMENTS = pytest.mark.parametrize("placement", ["Replicas", "EveryNode"])


def reasons(world):
    return [notice.reason for notice in world.notices]


@PLACEMENTS
def test_an_update_with_every_npu_taken_frees_one_device_at_a_time(placement):
    world = serving(placement=placement)
    assert world.deliver("good-2").settle() == 3
    assert world.ready() == {"good-2": 4}
    assert world.plan.serving == world.plan.attempted
    assert reasons(world) == ["RolloutStarted", "RolloutWidened", "RolloutWidened", "RolloutCompleted"]


@pytest.mark.parametrize(
    "options", [{"nodes": 5}, {"devices": 2, "placement": "EveryNode"}, {"target": "CPU"}]
)
def test_an_update_with_room_to_spare_costs_no_replica(options):
    world = serving(**options)
    assert world.deliver("good-2").settle() == 4
    assert world.ready() == {"good-2": 4}


@PLACEMENTS
def test_a_revision_starts_with_one_canary_and_pauses_at_each_step(placement):
    world = serving(20, 20, devices=2, placement=placement, rollout={"steps": [10, 60], "pauseSeconds": 100})
    world.deliver("good-2")
    widths = [world.run(2).ready()["good-2"] for _ in range(300)]
    assert sorted({count for count in widths if widths.count(count) >= 50}) == [1, 2, 12, 20]


def test_a_larger_budget_frees_more_devices_at_once_but_only_one_for_the_canary():
    world = serving(40, 40, rollout={"maxUnavailable": "10%"})
    world.deliver("good-2").run_until(lambda: world.ready()["good-2"])
    assert world.fewest_ready == 39
    assert world.settle() == 36


@PLACEMENTS
@pytest.mark.parametrize(
    ("kind", "reason", "says"),
    [
        ("wrong", "SelfCheckFailed", "sample 1 differs"),
        ("crashing", "CrashLoop", "Segmentation fault"),
        ("hanging", "DeadlineExceeded", "600 s"),
        ("unreachable", "DeadlineExceeded", "the store is down"),
        ("erring", "ErrorRateIncreased", "maxErrorIncreasePoints"),
        ("slow", "LatencyIncreased", "maxLatencyRatio"),
    ],
)
def test_a_bad_revision_costs_one_replica_says_why_and_is_not_tried_again(placement, kind, reason, says):
    world = serving(placement=placement)
    assert world.deliver(kind).settle() == 3
    assert (world.plan.state, world.plan.reason) == ("Failed", reason)
    assert says in world.plan.message
    assert world.ready() == {"good-1": 4}
    assert (world.plan.serving.artifact, world.plan.attempted.artifact) == ("sha256:good-1", f"sha256:{kind}")
    created = world.created
    assert world.run(700).created == created
    assert reasons(world) == ["RolloutStarted", "RolledBack"]


def test_a_store_outage_shorter_than_the_deadline_condemns_nothing():
    world = serving()
    world.store_up = False
    world.deliver("good-2").run(400)
    assert "the store is down" in world.plan.message
    world.store_up = True
    world.settle()
    assert world.ready() == {"good-2": 4}


@pytest.mark.parametrize(
    ("edit", "tried_again"),
    [
        (lambda world: world.metadata["annotations"].update({RETRY_ANNOTATION: "1"}), True),
        (lambda world: world.metadata["annotations"].update({REBUILD_ANNOTATION: "1"}), True),
        (lambda world: world.serving.update(rollout={"deadlineSeconds": 900}), True),
        (lambda world: world.serving.update(replicas=3), False),
        (lambda world: world.spec.update(suspend=False), False),
        (lambda world: world.memory.clear(), False),
    ],
)
def test_only_the_user_has_a_failed_revision_tried_again(edit, tried_again):
    world = serving()
    world.deliver("wrong").settle()
    edit(world)
    world.run(100)
    assert reasons(world).count("RolloutStarted") == 1 + tried_again


def test_removing_the_retry_annotation_is_no_retry():
    world = serving()
    world.metadata["annotations"][RETRY_ANNOTATION] = "1"
    world.deliver("wrong").settle()
    world.metadata["annotations"].clear()
    assert reasons(world.run(100)).count("RolloutStarted") == 1


def test_undoing_a_bad_edit_is_ready_at_once():
    world = serving()
    world.deliver("wrong").settle()
    assert world.deliver("good-1").run(2).plan.state == "Settled"


@PLACEMENTS
def test_a_failure_that_shows_halfway_is_undone_within_the_budget(placement):
    world = serving(8, 8, placement=placement)
    world.requests_per_tick = 0
    world.deliver("erring").run_until(lambda: world.ready()["erring"] == 4)
    world.requests_per_tick = 20
    assert world.settle() == 7
    assert world.ready() == {"good-1": 8}


def test_a_quiet_service_rolls_out():
    world = serving()
    world.requests_per_tick = 0
    world.deliver("good-2").settle()
    assert world.ready() == {"good-2": 4}
    assert "MetricsUnreachable" not in reasons(world)


def test_metrics_that_cannot_be_read_give_a_warning_and_do_not_block():
    world = serving()
    world.metrics_reachable = False
    world.deliver("good-2").settle()
    assert world.ready() == {"good-2": 4}
    assert "MetricsUnreachable" in reasons(world)


@PLACEMENTS
def test_the_only_replica_on_the_only_device_is_not_stopped_unless_allowed(placement):
    world = serving(1, 1, placement=placement)
    world.deliver("good-2").run(1500)
    assert (world.plan.state, world.plan.reason) == ("Failed", "DowntimeNotAllowed")
    assert "serving.rollout.allowDowntime" in world.plan.message
    assert "Insufficient furiosa.ai/warboy" in world.plan.message
    assert world.fewest_ready == 1
    world.serving["rollout"] = {"allowDowntime": True}
    world.settle()
    assert world.ready() == {"good-2": 1}


def test_a_rollout_that_needs_a_second_device_goes_on_when_one_appears():
    world = serving(1, 1)
    world.deliver("good-2").run(1500).change_node("n1", devices=1)
    assert world.settle() == 1
    assert world.ready() == {"good-2": 1}


def test_a_lone_replica_stays_until_its_successor_has_passed():
    world = serving(2, 1)
    (old,) = world.pods
    world.deliver("erring").settle()
    assert world.pods == [old]


@PLACEMENTS
@pytest.mark.parametrize("gap", [2, 8, 14, 30, 80, 120])
def test_quick_edits_end_on_the_last_and_share_one_budget(placement, gap):
    world = serving(placement=placement)
    for name in ("good-2", "hanging", "good-3"):
        world.deliver(name).run(gap)
    assert world.settle() == 3
    assert world.ready() == {"good-3": 4}
    assert "RolloutCancelled" in reasons(world)


def test_an_edit_that_needs_a_build_cancels_the_rollout_in_flight():
    world = serving()
    world.deliver("good-2").run_until(lambda: world.ready()["good-2"] == 2)
    world.artifact = None
    assert world.settle() == 3
    assert world.ready() == {"good-1": 4}


def test_suspend_freezes_a_rollout_and_its_deadline():
    world = serving()
    world.deliver("good-2").run_until(lambda: len(world.workloads()) == 2)
    frozen = world.workloads()
    world.spec["suspend"] = True
    assert world.run(700).workloads() == frozen
    world.spec["suspend"] = False
    world.settle()
    assert world.ready() == {"good-2": 4}


@pytest.mark.parametrize("after", range(2, 100, 8))
def test_an_operator_that_was_down_for_long_neither_rolls_back_nor_passes_a_step_blind(after):
    for name, outcome in (("good-2", "good-2"), ("erring", "good-1")):
        world = serving(step=4)
        world.deliver(name).run(after).operator_running = False
        world.run(700).operator_running = True
        assert world.settle() == 3
        assert world.ready() == {outcome: 4}


@PLACEMENTS
@pytest.mark.parametrize("after", range(4, 200, 14))
def test_a_rollout_survives_the_loss_of_its_memory(placement, after):
    world = serving(placement=placement)
    world.deliver("good-2").run(after).memory = {}
    assert world.settle() == 3
    assert world.ready() == {"good-2": 4}


def test_a_freed_device_that_another_pod_takes_is_the_last_one_freed():
    world = serving(rollout={"maxUnavailable": 3})
    world.deliver("good-2").run_until(lambda: len(world.live()) < len(world.pods))
    (stopping,) = (pod for pod in world.pods if pod.gone_at)
    world.change_node(stopping.node, taken_by_others=1)
    world.run(1000)
    assert (world.plan.reason, world.fewest_ready) == ("DeadlineExceeded", 3)


@pytest.mark.parametrize("seed", range(5))
def test_the_device_freed_is_one_that_the_new_pod_can_use(seed):
    world = serving(seed=seed)
    world.change_node("n0", cordoned=True)
    world.deliver("good-2").run_until(lambda: world.plan.serving == world.plan.attempted)
    assert world.run(100).ready() == {"good-1": 1, "good-2": 3}
    assert world.fewest_ready == 3
    world.change_node("n0", cordoned=False)
    world.settle()
    assert world.ready() == {"good-2": 4}


@pytest.mark.parametrize(
    "edit", [{"nodeSelector": {"no": "such"}}, {"resources": {"requests": {"cpu": 999}}}]
)
def test_nothing_is_stopped_for_a_pod_that_no_node_would_take(edit):
    world = serving()
    world.usable = lambda pod, node: pod.workload == world.workloads()[0]["metadata"]["name"]
    world.serving.update(edit)
    assert world.settle() == 4
    assert world.plan.reason == "DeadlineExceeded"


def test_more_replicas_than_devices_still_roll_out():
    world = serving()
    world.serving["replicas"] = 7
    world.run(20).deliver("good-2").run(600)
    assert world.ready() == {"good-2": 4}
    assert world.fewest_ready == 3
    assert (world.plan.serving, world.plan.reason) == (world.plan.attempted, "Unschedulable")


def test_a_fix_replaces_a_first_revision_that_never_started():
    world = World(replicas=4).deliver("wrong").run(60)
    assert (world.plan.state, world.plan.reason, world.plan.serving) == ("Failed", "SelfCheckFailed", None)
    world.deliver("good-1").settle(seconds=60)
    assert world.ready() == {"good-1": 4}


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(("before", "after"), [("Replicas", "EveryNode"), ("EveryNode", "Replicas")])
def test_a_change_of_placement_is_a_rollout(before, after, devices):
    world = serving(placement=before, devices=devices)
    world.serving["placement"] = after
    assert world.settle() >= 3
    assert world.ready() == {"good-1": 4}
    assert world.workloads()[0]["kind"] == ("DaemonSet" if after == "EveryNode" else "Deployment")


def test_a_suspended_model_that_is_serving_stays_ready_unless_it_was_edited():
    world = serving()
    world.spec["suspend"] = True
    assert world.run(2).plan.state == "Settled"
    for edit in ({"replicas": 2}, {"replicas": 4, "labels": {"team": "vision"}}):
        world.serving.update(edit)
        assert world.run(20).plan.state == "Progressing"
        assert world.ready() == {"good-1": 4}


def test_a_rollout_that_waits_for_the_user_writes_and_scrapes_nothing():
    world = serving(1, 1)
    memory = world.deliver("good-2").run(60).memory
    assert (world.run(200).memory, world.plan.scrape) == (memory, {})


def test_a_move_to_every_node_that_drops_replicas_and_fails_leaves_every_old_replica():
    world = serving(devices=8)
    del world.serving["replicas"]
    world.serving["placement"] = "EveryNode"
    assert world.deliver("wrong").settle() == 4
    assert world.ready() == {"good-1": 4}


def test_a_retry_is_not_judged_by_the_pod_of_the_try_before():
    world = serving(5)
    world.deliver("wrong").run_until(lambda: world.plan.state == "Failed")
    (failed,) = (pod for pod in world.pods if pod.exits)
    failed.set(gone_at=None)  # As a cache that lags would show it.
    world.metadata["annotations"][RETRY_ANNOTATION] = "1"
    assert world.run(2).plan.state == "Progressing"


@pytest.mark.parametrize(("exits", "serves"), [(0, "good-1"), (3, "good-2")])
def test_a_lone_replica_that_is_restarting_keeps_its_device_and_one_that_is_crashing_does_not(exits, serves):
    world = serving(1, 1)
    world.pods[0].set(ready=False, exits=exits, due=world.now + 40)
    assert world.deliver("good-2").run(200).ready() == {serves: 1}
