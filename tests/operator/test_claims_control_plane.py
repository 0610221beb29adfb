"""Dynamic resource allocation on the real API server, controllers and scheduler, with the chart's rights.

The ResourceSlices are written here, and a stand-in plays the kubelet: no driver prepares a device.
"""

import json
import threading
from collections import Counter

import pytest

from hack.host import Problem, wait_for
from quantfleet_operator.kube.kinds import CLAIM_TEMPLATE, DEPLOYMENT, MODEL, NODE, POD, SLICE, Kind
from quantfleet_operator.kube.naming import STAGE_LABEL
from tests.operator.serving.parts import CLAIMING, WARBOY, resource_slice
from tests.support.cluster import Kube, quantfleet
from tests.support.operator_rig import holding, message, running_rig, settle

pytestmark = pytest.mark.slow

CLAIM = Kind(SLICE.api_version, "ResourceClaim", "resourceclaims")
CLASS = Kind(SLICE.api_version, "DeviceClass", "deviceclasses", namespaced=False)
QUOTA = Kind("v1", "ResourceQuota", "resourcequotas")
ROLE = Kind("rbac.authorization.k8s.io/v1", "ClusterRole", "clusterroles", namespaced=False)
QUICK = {"pauseSeconds": 0, "steps": []}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with running_rig(tmp_path_factory.mktemp("operator")) as rig:
        spec = {"selectors": [{"cel": {"expression": "device.driver == 'npu.furiosa.ai'"}}]}
        rig.api.create(CLASS, {"metadata": {"name": "npu.furiosa.ai"}, "spec": spec})
        for name in ("a", "b", "c"):
            rig.kubelet.add_node(name)
        mixed = resource_slice("a", "rngd", "none", "warboy")
        del mixed["spec"]["devices"][1]["attributes"]["arch"]
        for found in (mixed, resource_slice("b", "warboy"), resource_slice("c", "rngd")):
            rig.api.create(SLICE, found)
        yield rig
    lines = [json.loads(line) for line in rig.operator.log.read_text().splitlines()]
    assert [line for line in lines if line["level"] == "error"] == []


@pytest.fixture
def team(rig):
    wait_for("earlier claims to go", lambda: not (rig.api.items(CLAIM) or rig.api.items(CLAIM_TEMPLATE)), 90)
    team = rig.tenant()
    yield team
    rig.api.send("DELETE", MODEL.path(team.namespace))


def create(team, **serving):
    team.create(target="Warboy", serving={"devices": CLAIMING, "rollout": QUICK, **serving})


def servers(team):
    return [pod for pod in team.items(POD) if STAGE_LABEL not in pod["metadata"]["labels"]]


def allocated(team):
    allocations = filter(None, (claim.get("status", {}).get("allocation") for claim in team.items(CLAIM)))
    return sorted((r["pool"], r["device"]) for found in allocations for r in found["devices"]["results"])


def test_a_claim_and_a_resource_name_are_refused_together(team):
    with pytest.raises(Problem, match="cannot be set together with resourceName"):
        create(team, devices={**CLAIMING, "resourceName": WARBOY})


def test_a_full_fleet_claims_only_its_own_architecture_and_rolls_out(rig, team):
    ready, counts, done = {}, [], threading.Event()

    def count():
        for change, pod in rig.api.watch(POD, done):
            up = pod["status"].get("phase") == "Running" and "deletionTimestamp" not in pod["metadata"]
            ready[pod["metadata"]["uid"]] = up and change != "DELETED"
            counts.append(sum(ready.values()))

    threading.Thread(target=count, daemon=True).start()
    create(team, replicas=2)
    first = team.until("Serving")["servingRevision"]["name"]
    assert allocated(team) == [("a", "npu2"), ("b", "npu0")]

    team.edit(serving={"annotations": {"edit": "1"}})
    assert team.until("Serving")["servingRevision"]["name"] != first
    done.set()
    assert min(counts[counts.index(2) :]) == 1
    assert allocated(team) == [("a", "npu2"), ("b", "npu0")]


@pytest.mark.faults
def test_the_command_line_counts_and_claims_the_drivers_devices(rig, team):
    kube = Kube(rig.instance, team.namespace)
    create(team, replicas=2)
    team.until("Serving")
    entries = json.loads(quantfleet(kube, "fleet", "-o", "json"))["items"]
    assert {(e["node"], *npu.values()) for e in entries for npu in e["npus"]} == {
        ("a", "npu.furiosa.ai:warboy", 1, 0),
        ("a", "npu.furiosa.ai:rngd", 0, 1),
        ("b", "npu.furiosa.ai:warboy", 1, 0),
        ("c", "npu.furiosa.ai:rngd", 0, 1),
    }

    # No pod really runs here, so the check is given no time.
    said = quantfleet(kube, "check", "--target=Warboy", "--keep", "--minutes=0.0001", expect=1)
    assert "Nodes: 1 with npu.furiosa.ai:rngd=1, npu.furiosa.ai:warboy=1" in said
    (checked,) = (model for model in team.items(MODEL) if model["metadata"]["name"].startswith("check-"))
    assert checked["spec"]["serving"]["devices"] == CLAIMING


@pytest.mark.faults
def test_a_restarted_operator_writes_nothing_and_a_deleted_template_comes_back(rig, team):
    create(team, replicas=2)
    team.until("Serving")
    settle(rig.operator)
    rig.operator.stop()
    rig.operator.start()
    settle(rig.operator)
    assert rig.operator.writes() == {}

    (template,) = team.items(CLAIM_TEMPLATE)
    rig.api.delete(CLAIM_TEMPLATE, team.namespace, template["metadata"]["name"])
    team.edit(serving={"replicas": 3})
    assert "cannot allocate all claims" in message(team.until("Unschedulable"))


@pytest.mark.faults
def test_every_node_follows_the_slices_and_keeps_its_pods_while_they_cannot_be_read(rig, team):
    def nodes():
        return sorted(pod["spec"].get("nodeName", "") for pod in servers(team))

    create(team, placement="EveryNode")
    team.until("Serving")
    assert nodes() == ["a", "b"]
    rig.api.create(SLICE, resource_slice("node", "warboy"))
    try:
        wait_for("the new node's pod", lambda: nodes() == ["a", "b", "node"], 60)
        (role,) = (r for r in rig.api.items(ROLE, None) if r["metadata"]["name"].startswith("quantfleet-op"))
        fewer = [rule for rule in role["rules"] if SLICE.plural not in rule["resources"]]
        rig.api.patch(ROLE, None, role["metadata"]["name"], {"rules": fewer})
        try:
            status = team.until("ClaimsUnavailable")
            assert (holding(status), nodes()) == ({"Stalled", "Available"}, ["a", "b", "node"])
        finally:
            rig.api.patch(ROLE, None, role["metadata"]["name"], {"rules": role["rules"]})
        assert team.until("Serving")["readyReplicas"] == 3
    finally:
        rig.api.delete(SLICE, None, "node")


@pytest.mark.faults
def test_a_model_moves_to_a_claim_once_a_quota_allows_it_and_back(rig, team):
    room = {WARBOY: "1"}
    rig.api.patch(NODE, None, "node/status", {"status": {"capacity": room, "allocatable": room}})
    hard = {"npu.furiosa.ai.deviceclass.resource.k8s.io/devices": "0"}
    rig.api.create(QUOTA, {"metadata": {"namespace": team.namespace, "name": "none"}, "spec": {"hard": hard}})
    create(team, devices={})
    team.until("Serving")
    team.edit(serving={"devices": CLAIMING})
    wait_for("the quota to be named", lambda: "quota: none" in message(team.get()["status"]), 90)
    assert Counter(pod["spec"].get("nodeName") for pod in servers(team)) == {"node": 1, None: 1}

    rig.api.delete(QUOTA, team.namespace, "none")
    team.until("Serving")
    assert len(allocated(team)) == len(servers(team)) == 1
    (template,) = team.items(CLAIM_TEMPLATE)
    team.edit(serving={"devices": None})
    team.until("Serving")
    wait_for(
        "the claim and its template to go", lambda: not team.items(CLAIM) + team.items(CLAIM_TEMPLATE), 30
    )

    metadata = {"namespace": team.namespace, "name": template["metadata"]["name"]}
    rig.api.create(CLAIM_TEMPLATE, {"metadata": metadata, "spec": template["spec"]})
    team.edit(serving={"devices": CLAIMING})
    assert "ResourceClaimTemplate" in message(team.until("NameTaken"))
    assert len(team.items(DEPLOYMENT)) == 1
    rig.api.delete(CLAIM_TEMPLATE, team.namespace, metadata["name"])
