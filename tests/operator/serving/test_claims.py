"""NPUs through dynamic resource allocation."""

import json

import pytest
from pydantic import ValidationError

from quantfleet_api import UNDO_ANNOTATION
from quantfleet_api.spec.serving import Devices
from quantfleet_operator.plan.rollouts.claims import stock_of
from tests.operator.serving.parts import CLAIMING, WARBOY, resource_slice
from tests.operator.serving.world import World, serving

PLACEMENTS = pytest.mark.parametrize("placement", ["Replicas", "EveryNode"])


def nodes_of(world):
    return sorted(pod.node for pod in world.live() if pod.ready)


def test_only_untainted_devices_of_a_pools_latest_generation_count():
    spelled = resource_slice("a", "rngd", generation=2)
    spelled["spec"]["devices"][0]["attributes"] = {"npu.furiosa.ai/arch": {"string": "rngd"}}
    odd = resource_slice("b", "rngd", "rngd", "rngd", "warboy")
    for device, change in zip(
        odd["spec"]["devices"],
        ({"taints": [{"effect": "NoSchedule"}]}, {"taints": [{"effect": "None"}]}, {"attributes": {}}),
        strict=False,
    ):
        device.update(change)
    empty = resource_slice("c")
    del empty["spec"]["devices"]
    slices = [spelled, resource_slice("a", "rngd", generation=2), resource_slice("a", "warboy"), odd, empty]
    assert stock_of(slices) == {
        "a": {"npu.furiosa.ai:rngd": 2},
        "b": {"npu.furiosa.ai:rngd": 1, "npu.furiosa.ai:warboy": 1},
    }


def test_a_model_that_does_not_claim_reads_no_slice_and_stores_nothing_of_claims():
    world = serving()
    assert (world.plan.reads_slices, world.plan.claim_templates) == (False, [])
    assert "claim" not in json.dumps([world.plan.objects, world.memory]).lower()


def test_a_claim_and_a_resource_name_exclude_each_other():
    with pytest.raises(ValidationError, match="remove one of them"):
        Devices.model_validate({**CLAIMING, "resourceName": WARBOY})


def test_a_claimed_warboy_is_a_whole_card_and_no_resource_is_requested():
    world = World(claiming=True).deliver("good-1", processing_elements=1)
    world.settle()
    (container,) = world.pods[0].template["spec"]["containers"]
    assert json.loads(container["env"][0]["value"])["devices"] == 2
    assert container["resources"]["claims"] == [{"name": "npu"}]
    assert "furiosa" not in json.dumps(container["resources"])


def test_only_a_language_models_engine_gets_the_claim_for_all_its_rngds():
    world = World(nodes=3, devices=4, target="RNGD", claiming=True, placement="EveryNode")
    world.settings = world.settings.model_copy(update={"allow_unconfined_seccomp": True})
    world.change_node("n0", devices=3)
    world.change_node("n1", resource="warboy")
    world.deliver("good-1", rngds=4).settle()
    (pod,) = world.pods
    containers = (*pod.template["spec"]["initContainers"], *pod.template["spec"]["containers"])
    assert (pod.node, pod.claimed) == ("n2", ("rngd", 4))
    assert [c["name"] for c in containers if "claims" in c["resources"]] == ["engine"]


@PLACEMENTS
def test_a_warboy_model_waits_among_rngds_and_plugins_and_starts_when_a_slice_offers_one(placement):
    world = World(nodes=2, claiming=True, placement=placement)
    world.change_node("n0", resource="rngd")
    world.change_node("n1", resource=WARBOY)
    assert world.deliver("good-1").run(2000).plan.reason == "NoEligibleNode"
    assert "ResourceSlices of npu.furiosa.ai offer 1 device with the arch warboy" in world.plan.message
    world.change_node("n2", resource="warboy")
    world.settle()
    assert nodes_of(world) == ["n2"]


@PLACEMENTS
@pytest.mark.parametrize(("artifact", "ends_on"), [("good-2", "good-2"), ("wrong-2", "good-1")])
def test_a_full_fleet_rolls_out_or_back_one_replica_at_a_time(placement, artifact, ends_on):
    world = serving(claiming=True, placement=placement)
    assert world.deliver(artifact).settle() == 3
    assert world.ready() == {ends_on: 4}


def test_the_only_claimed_device_is_not_taken_from_the_last_replica():
    world = serving(nodes=1, replicas=1, claiming=True).deliver("good-2").run(2000)
    assert (world.plan.reason, world.fewest_ready) == ("DowntimeNotAllowed", 1)


def test_a_larger_claim_gets_its_room_on_one_node_and_the_old_template_goes():
    world = serving(nodes=2, devices=2, claiming=True, rollout={"maxUnavailable": 2})
    world.serving.update(replicas=2, devices={**CLAIMING, "perReplica": 2})
    assert world.settle() >= 1
    assert [pod.claimed for pod in world.pods] == [("warboy", 2)] * 2
    assert len(world.claim_templates) == 1


@PLACEMENTS
def test_a_move_to_claims_and_its_undo_stop_no_replica_early(placement):
    world = serving(nodes=2, replicas=2, placement=placement)
    first = world.plan.serving.name
    world.serving["devices"] = CLAIMING
    assert (world.run(2000).plan.reason, world.fewest_ready) == ("NoEligibleNode", 2)
    for name in ("x", "y"):
        world.change_node(name, resource="warboy")
    assert (world.settle(), nodes_of(world)) == (2, ["x", "y"])
    second = world.plan.serving.name

    world.metadata["annotations"][UNDO_ANNOTATION] = first
    assert (world.settle(), nodes_of(world), world.claim_templates) == (2, ["n0", "n1"], {})
    world.serving["devices"] = {}
    world.settle()
    assert not world.plan.reads_slices
    world.metadata["annotations"][UNDO_ANNOTATION] = second
    assert (world.settle(), nodes_of(world), world.plan.reads_slices) == (2, ["x", "y"], True)


def test_a_preview_has_its_template():
    world = serving(nodes=1, replicas=1, rollout={"approval": "Manual"})
    world.change_node("x", resource="warboy")
    world.serving["devices"] = CLAIMING
    assert (world.run(60).plan.reason, nodes_of(world)) == ("AwaitingApproval", ["n0", "x"])


@PLACEMENTS
def test_without_the_api_the_old_revision_serves_on_and_the_advice_leads_back(placement):
    world = serving(placement=placement)
    world.slices_unreadable, world.serving["devices"] = "there is no such API", CLAIMING
    assert (world.run(100).plan.state, world.plan.reason) == ("Failed", "ClaimsUnavailable")
    assert (world.created, world.fewest_ready, world.claim_templates) == (4, 4, {})
    del world.serving["devices"]
    assert (world.run(10).plan.reason, world.created) == ("Serving", 4)


@PLACEMENTS
def test_slices_that_cannot_be_read_cost_no_pod(placement):
    world = serving(claiming=True, placement=placement)
    world.slices_unreadable, world.node_view = "forbidden", None
    assert world.run(2000).plan.reason == "ClaimsUnavailable"
    world.slices_unreadable, world.node_view = None, None
    assert (world.settle(), world.plan.reason, world.created) == (4, "Serving", 4)


def test_every_node_outlasts_a_restart_of_the_driver_but_not_a_lost_device():
    world = serving(claiming=True, placement="EveryNode")
    world.change_node("n0", devices=0)
    world.run(10).change_node("n0", devices=1)
    world.change_node("n1", devices=0)
    assert (nodes_of(world.run(60)), world.created) == (["n0", "n2", "n3"], 4)
