"""Reverts, undos, and the history that they leave."""

import itertools
import json

import pytest

from quantfleet_api import RETRY_ANNOTATION, UNDO_ANNOTATION
from quantfleet_api.failures import Failure
from quantfleet_cli.cluster.actions import undo_target
from quantfleet_cli.cluster.history import find
from tests.operator.serving.world import World, serving

PLACEMENTS = pytest.mark.parametrize("placement", ["Replicas", "EveryNode"])
_requests = itertools.count()


def two_versions(first="slow-1", **options):
    """The first is the slower, so any comparison refuses to go back to it."""
    world = World(**{"nodes": 4, "replicas": 4, **options}).deliver(first)
    world.settle()
    world.deliver("good-2").settle()
    world.notices.clear()
    return world


def undo(world, to=None):
    entries = world.plan.history
    revision = next(e.revision for e in entries if e.artifact == f"sha256:{to}") if to else None
    revision = revision or undo_target(entries, "resnet").revision
    world.metadata["annotations"][UNDO_ANNOTATION] = f"{revision} {next(_requests)}"
    return world


def story(world):
    return [(entry.artifact.removeprefix("sha256:"), entry.outcome) for entry in reversed(world.plan.history)]


def upgrade(world):
    images = world.settings.images.model_copy(update={"warboy": "warboy:2"})
    world.settings = world.settings.model_copy(update={"images": images})


def as_the_first_release_stored_it(world):
    known = "allotments stable destination progress marks verdict replicas held calmSince history retry"
    world.memory = {key: value for key, value in world.memory.items() if key in known.split()}
    world.last_seen = None


@PLACEMENTS
def test_a_revert_is_not_judged_against_the_revision_that_it_leaves(placement):
    world = two_versions(placement=placement)
    assert world.deliver("slow-1").settle() == 3
    assert (world.ready(), world.plan.state) == ({"slow-1": 4}, "Settled")
    assert story(world) == [("slow-1", "Replaced"), ("good-2", "Replaced"), ("slow-1", "Serving")]
    assert not any(notice.warning for notice in world.notices)


@pytest.mark.parametrize("old_ledger", [False, True])
def test_nor_is_a_revert_after_an_upgrade(old_ledger):
    world = two_versions()
    if old_ledger:
        as_the_first_release_stored_it(world)
    upgrade(world)
    world.settle()
    world.deliver("slow-1").settle()
    assert world.ready() == {"slow-1": 4}


def test_an_earlier_artifact_in_other_pods_is_judged():
    world = two_versions()
    world.serving["env"] = [{"name": "NEW", "value": "1"}]
    world.deliver("slow-1").settle()
    assert (world.ready(), world.plan.reason) == ({"good-2": 4}, "LatencyIncreased")


def test_an_upgrade_alone_is_judged():
    world = two_versions()
    upgrade(world)
    assert world.run(30).plan.scrape


def test_a_ledger_with_no_history_changes_no_workload_and_its_revision_can_be_gone_back_to():
    world = serving()
    before = world.workloads()
    as_the_first_release_stored_it(world)
    assert (world.run(10).workloads(), story(world)) == (before, [("good-1", "Serving")])
    world.deliver("good-2").settle()
    undo(world).settle()
    assert world.ready() == {"good-1": 4}


@PLACEMENTS
def test_an_undo_takes_no_pause_and_stays_within_the_budget(placement):
    world = two_versions(placement=placement)
    world.serving["rollout"] = {"pauseSeconds": 3600, "approval": "Manual"}
    assert undo(world).run(2).plan.reason == "Undoing"
    assert world.settle(seconds=300) == 3
    assert (world.ready(), world.plan.state, world.plan.reason) == ({"slow-1": 4}, "Failed", "Undone")
    assert "differs from the spec" in world.plan.message
    assert (world.plan.serving.artifact, world.plan.attempted.artifact) == ("sha256:slow-1", "sha256:good-2")
    assert story(world) == [("slow-1", "Replaced"), ("good-2", "Undone"), ("slow-1", "Serving")]


def test_with_room_an_undo_starts_every_pod_at_once():
    world = two_versions(devices=2)
    assert len(undo(world).run(2).pods) == 8
    assert world.settle(seconds=40) == 4


@pytest.mark.parametrize(
    "change",
    [
        lambda world: world.metadata["annotations"].clear(),
        lambda world: world.serving.update(replicas=3),
        lambda world: world.serving.update(rollout={"allowDowntime": True}),
        lambda world: world.memory.clear(),
        lambda world: setattr(world, "artifact", None),
        upgrade,
    ],
)
def test_an_undo_holds_while_the_spec_asks_for_the_same(change):
    world = two_versions()
    undo(world).settle()
    change(world)
    assert (set(world.run(300).ready()), world.plan.reason) == ({"slow-1"}, "Undone")


@pytest.mark.parametrize("artifact", ["slow-1", "good-3"])
def test_a_new_spec_ends_an_undo_and_the_old_annotation_does_not_bring_it_back(artifact):
    world = two_versions()
    undo(world).settle()
    world.spec["artifact"] = {"uri": f"r/m@sha256:{'1' * 64}"}
    world.deliver(artifact).run(20).memory = {}
    world.settle()
    assert (world.ready(), world.plan.state) == ({artifact: 4}, "Settled")


@pytest.mark.parametrize(
    "release",
    [
        lambda world: world.metadata["annotations"].update({RETRY_ANNOTATION: "1"}),
        lambda w: undo(w, "good-2"),
    ],
)
def test_an_undo_can_be_taken_back(release):
    world = two_versions()
    undo(world).settle()
    release(world)
    world.settle()
    assert (world.ready(), world.plan.reason) == ({"good-2": 4}, "Serving")


@pytest.mark.parametrize("reverted", [False, True], ids=["a fix that is being built", "a revert"])
def test_a_commit_that_follows_at_once_neither_cancels_nor_slows_an_undo(reverted):
    world = two_versions(devices=2)
    world.serving["rollout"] = {"pauseSeconds": 3600}
    undo(world).run(2)
    world.spec["artifact"] = {"uri": f"r/m@sha256:{'1' * 64}"}
    world.artifact = world.deliver("slow-1").artifact if reverted else None
    assert (world.settle(seconds=60), world.ready()) == (4, {"slow-1": 4})
    assert (story(world)[1], world.plan.undone) == (("good-2", "Undone"), False)


def test_an_undo_that_cannot_go_on_gives_way_to_a_new_revision():
    world = two_versions()
    world.store_up = False
    undo(world).run(20)
    world.spec["artifact"] = {"uri": f"r/m@sha256:{'1' * 64}"}
    assert not world.deliver("good-3").run(2).plan.undone


def test_an_undo_stops_a_rollout_under_way():
    world = serving()
    world.deliver("good-2").run_until(lambda: world.ready()["good-2"] == 2)
    assert undo(world).settle() == 3
    assert (world.run(200).ready(), world.plan.reason) == ({"good-1": 4}, "Undone")
    assert story(world) == [("good-1", "Serving"), ("good-2", "Undone")]


def test_an_undo_whose_pods_cannot_start_leaves_what_serves_and_can_be_tried_again():
    world = two_versions()
    world.store_up = False
    undo(world).run_until(lambda: world.plan.state == "Failed")
    assert "The undo to revision" in world.plan.message
    assert f"`quantfleet undo resnet --to {world.plan.history[0].revision}`" in world.plan.message
    world.store_up = True
    assert (world.settle(), world.ready()) == (3, {"good-2": 4})
    undo(world, "slow-1").settle()
    assert world.ready() == {"slow-1": 4}


def test_the_only_replica_on_the_only_device_is_undone_once_downtime_is_allowed():
    world = two_versions(nodes=2, replicas=1)
    world.remove_node(next(name for name in world.nodes if name != world.pods[0].node))
    assert undo(world).run(100).plan.reason == "DowntimeNotAllowed"
    world.serving["rollout"] = {"allowDowntime": True}
    world.settle()
    assert world.ready() == {"slow-1": 1}


def test_only_what_has_served_can_be_undone_to():
    world = serving()
    world.deliver("wrong").settle()
    created = world.created
    assert undo(world, "wrong").run(60).created == created
    (refusal,) = (notice for notice in world.notices if notice.reason == "UndoRefused")
    assert world.plan.serving.name in refusal.message


@pytest.mark.parametrize(
    ("then", "now", "allowed"),
    [([], ["a"], False), (["a", "b"], ["b"], False), (["a"], ["a", "b"], True), (["a"], [], True)],
)
def test_an_undo_brings_back_no_pod_that_trusts_more_than_the_chart_does(then, now, allowed):
    world = World(target="CPU", replicas=1, rollout={"pauseSeconds": 0})
    for name, keys in (("good-1", then), ("good-2", now)):
        world.settings = world.settings.model_copy(update={"trusted_keys": keys})
        world.deliver(name).settle()
    assert world.plan.history[1].undoable == allowed
    undo(world, "good-1").run(120)
    assert world.ready() == {"good-1" if allowed else "good-2": 1}
    assert any("trustedKeys" in notice.message for notice in world.notices) != allowed


def test_history_is_bounded_and_what_it_offers_keeps_its_artifact():
    world = serving(target="CPU", replicas=1, revisionHistoryLimit=2, rollout={"pauseSeconds": 0})
    for name in ("good-2", "good-3", "good-4", *(f"wrong-{number}" for number in range(15))):
        world.deliver(name).settle()
    offered = {entry.artifact for entry in world.plan.history if entry.undoable}
    assert offered == {"sha256:good-2", "sha256:good-3", "sha256:good-4"} <= world.plan.kept_artifacts
    assert len(world.plan.history) == 15
    assert "SelfCheckFailed" in world.plan.history[0].message
    undo(world, "good-2").settle()
    assert world.ready() == {"good-2": 1}


@pytest.mark.parametrize(
    ("uri", "shown"),
    [("hf://gpt2@main", "hf://gpt2@main"), ("https://host/m.onnx#key=secret", "https://host/m.onnx")],
)
def test_an_artifact_that_notes_no_origin_has_the_source_of_the_spec_as_a_report_shows_it(uri, shown):
    world = World(target="CPU", replicas=1)
    del world.spec["artifact"]
    world.spec |= {"model": {"uri": uri}, "calibration": {"data": {"uri": "pvc://data/rows.csv"}}}
    assert world.deliver("good-1").run(2).plan.history[0].source.uri == shown


def test_large_pods_do_not_outgrow_the_ledger():
    world = serving(target="CPU", replicas=1, revisionHistoryLimit=100, rollout={"pauseSeconds": 0})
    for number in range(12):
        world.serving["env"] = [{"name": f"V{at}", "value": f"{number:>10000}"} for at in range(10)]
        world.settle()
    assert len(json.dumps(world.memory)) < 500_000
    assert sum(entry.undoable for entry in world.plan.history) == 3


def test_a_second_undo_goes_no_further_back_unless_told_where():
    world = two_versions()
    world.deliver("good-3").settle()
    undo(world).run(2)
    with pytest.raises(Failure, match="going back to revision"):
        undo_target(world.plan.history, "resnet")
    for _ in ("after the undo", "after a rollback"):
        world.settle()
        with pytest.raises(Failure, match="taken back already"):
            undo_target(world.plan.history, "resnet")
        world.serving["labels"] = {"edit": "1"}
        world.deliver("wrong")


def test_an_undo_is_not_spent_on_a_revision_that_only_awaits_approval():
    world = two_versions(nodes=5)
    world.serving["rollout"] = {"approval": "Manual"}
    upgrade(world)
    _, stable, earlier = world.run(30).plan.history
    with pytest.raises(
        Failure, match=f"--to {earlier.revision} to go back, or --to {stable.revision} to stay"
    ):
        undo_target(world.plan.history, "resnet")
    undo(world, "slow-1").settle()
    assert world.ready() == {"slow-1": 4}


def test_a_revision_is_found_by_the_start_of_its_name():
    entries = two_versions().plan.history
    assert find(entries, entries[1].revision[:8], "resnet") is entries[1]
    with pytest.raises(Failure, match=f"it has: {entries[0].revision}, {entries[1].revision}"):
        find(entries, "zz", "resnet")
