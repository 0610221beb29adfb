"""The operator's own process, with the chart's rights, against real controllers."""

import json
import signal
import time
from collections import Counter

import pytest

from benchmarks.operator.kubelet import RUNNING, SUCCEED, digest_of, exited, request_of, summary
from benchmarks.operator.process import NAMESPACE
from hack.host import Problem, wait_for
from quantfleet_api import RETRY_ANNOTATION
from quantfleet_api.failures import Cause
from quantfleet_api.jobs import StageResult
from quantfleet_operator.kube.kinds import (
    BUDGET,
    CONFIG_MAP,
    DAEMON_SET,
    DEPLOYMENT,
    GRPC_ROUTE,
    HTTP_ROUTE,
    JOB,
    LEASE,
    MODEL,
    POD,
    ROUTES,
    SERVICE,
    Kind,
)
from quantfleet_operator.kube.naming import STAGE_LABEL
from tests.operator.test_volumes import BAD_VOLUMES, VOLUMES
from tests.support.cluster import Kube, quantfleet
from tests.support.gateway import gateway_api
from tests.support.operator_rig import holding, message, running_rig, settle

pytestmark = pytest.mark.slow

BUILD = ["prepare", "calibrate", "quantize"]
BUILDS = "quantfleet_operator_builds_total"
ROLLOUTS = "quantfleet_operator_rollouts_total"
CHILDREN = (CONFIG_MAP, JOB, POD, DEPLOYMENT, SERVICE, BUDGET)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with running_rig(tmp_path_factory.mktemp("operator"), "jobs.maxConcurrent=2") as rig:
        yield rig
    lines = [json.loads(line) for line in rig.operator.log.read_text().splitlines()]
    assert [line for line in lines if line["level"] == "error"] == []


@pytest.fixture
def team(rig):
    team = rig.tenant()
    yield team
    rig.api.send("DELETE", MODEL.path(team.namespace))


def outcomes(rig, metric):
    return Counter({labels["outcome"]: count for labels, count in rig.operator.series(metric)})


def serving(team, **spec):
    team.create(**spec)
    return team.until("Serving")


def test_a_model_goes_from_apply_to_ready_and_only_its_status_is_written(rig, team):
    team.script("calibrate", RUNNING)
    created = team.create()
    assert holding(team.until("Calibrating")) == {"Reconciling"}
    rig.kubelet.set_state(team.pod("calibrate"), SUCCEED)
    team.kubectl("wait", "--for=condition=Ready", "qm/model", "--timeout=90s")

    resource = team.get()
    assert holding(resource["status"]) == {"Ready", "Available"}
    assert resource["status"]["url"] == f"http://model.{team.namespace}.svc:8080"
    assert resource["spec"] == created["spec"]
    assert resource["metadata"].keys() == created["metadata"].keys()
    assert team.runs == BUILD
    wait_for("the Events", lambda: {"Preparing", "GatePassed", "Serving"} <= set(team.events()), 10)
    score = rig.operator.metric(
        "quantfleet_model_gate_score_percent", namespace=team.namespace, precision="float"
    )
    assert score == 91


def test_a_model_on_every_node_is_served_by_a_daemon_set_with_its_environment_unchanged(team):
    variable = {"name": "GREETING", "value": "안녕 🙂"}
    assert serving(team, serving={"placement": "EveryNode", "env": [variable]})["readyReplicas"] == 1
    (workload,) = team.items(DAEMON_SET)
    assert variable in workload["spec"]["template"]["spec"]["containers"][0]["env"]


def test_the_api_server_takes_pods_with_the_users_volumes_and_refuses_bad_ones(team):
    for volumes, advice in BAD_VOLUMES:
        with pytest.raises(Problem, match=advice):
            team.create(jobs={"volumes": volumes})
    serving(team, jobs={"volumes": VOLUMES[:2]}, serving={"volumes": VOLUMES[:2]})
    pods = team.items(POD)
    assert len(pods) == 4
    for pod in pods:
        mounts = pod["spec"]["containers"][0]["volumeMounts"]
        assert [mount["mountPath"] for mount in mounts[-2:]] == ["/mnt/ca", "/mnt/ca-key"]


def test_kopf_leaves_no_mark_and_takes_no_other_operators_finalizer(rig, team):
    serving(team)
    objects = [obj for kind in (MODEL, *CHILDREN) for obj in team.items(kind)]
    assert len(objects) > len(CHILDREN)
    assert "kopf" not in json.dumps(objects).lower()
    assert not any("quantfleet" in name for obj in objects for name in obj["metadata"].get("finalizers", ()))

    theirs = ["kopf.zalando.org/KopfFinalizerMarker"]
    rig.api.patch(SERVICE, team.namespace, "model", {"metadata": {"finalizers": theirs}})
    settle(rig.operator)
    assert team.get(SERVICE)["metadata"]["finalizers"] == theirs
    rig.api.patch(SERVICE, team.namespace, "model", {"metadata": {"finalizers": None}})


def test_an_operator_that_is_told_to_stop_gives_up_the_lease_and_exits_cleanly(rig):
    def holder():
        return rig.api.get(LEASE, NAMESPACE, "quantfleet-operator")["spec"].get("holderIdentity")

    wait_for("the Lease", holder)
    try:
        assert (rig.operator.stop(), holder()) == (0, None)
    finally:
        rig.operator.start()


def test_a_failed_gate_leaves_the_old_revision_serving_and_going_back_runs_no_job(rig, team):
    earlier = outcomes(rig, BUILDS)
    first = serving(team)["servingRevision"]
    team.edit(calibration={"samples": 64})
    assert team.until("Serving")["servingRevision"]["artifact"] != first["artifact"]

    failed = StageResult(cause=Cause.GATE_FAILED, digest=digest_of("report"), summary=summary(passed=False))
    team.script("quantize", exited(failed))
    team.edit(calibration={"samples": 1})
    status = team.until("GateFailed")
    assert (holding(status), status["gate"]["quantized"]) == ({"Stalled", "Available"}, 70)
    workloads = json.dumps(team.items(DEPLOYMENT))
    assert status["servingRevision"]["artifact"] in workloads
    assert failed.digest not in workloads

    team.edit(calibration={"samples": None})
    status = team.until("Serving")
    assert (status["servingRevision"], status["gate"]["passed"]) == (first, True)
    assert team.runs == BUILD * 3
    assert "MetricsUnreachable" not in team.events()
    assert outcomes(rig, BUILDS) - earlier == {"passed": 2, "gate_failed": 1}


def test_a_job_is_told_what_serves_and_its_warnings_and_advice_reach_the_user(rig, team):
    first = serving(team)["servingRevision"]["artifact"]
    advised = summary(passed=False).model_copy(update={"advice": "Add labels."})
    team.script("quantize", RUNNING)
    team.edit(gate={"baseline": {"maxDropPoints": 2}})
    team.until("Quantizing")

    def told():
        pods = [pod for pod in team.items(POD) if pod["status"]["phase"] == "Running"]
        return [
            pod
            for pod in pods
            if first in json.dumps(pod["spec"]) and STAGE_LABEL in pod["metadata"]["labels"]
        ]

    (pod,) = wait_for("the quantize pod", told)
    assert request_of(pod)["baseline"] == first
    refusal = StageResult(cause=Cause.GATE_FAILED, message="worse", digest=digest_of(1), summary=advised)
    rig.kubelet.set_state(pod, exited(refusal))
    status = team.until("GateFailed")
    assert (message(status), status["advice"]) == ("worse. Advice: Add labels.", "Add labels.")

    warned = summary().model_copy(update={"warnings": ["it is worse"]})
    team.script("quantize", exited(StageResult(digest=digest_of(2), summary=warned)))
    team.edit(gate=None, calibration={"samples": 64})
    status = team.until("Serving")
    assert (status["warnings"], status.get("advice")) == (["it is worse"], None)
    assert "BuildWarning" in team.events()
    assert team.runs == BUILD * 3


def test_a_rollout_that_fails_is_counted_once_and_keeps_the_old_revision(rig, team):
    earlier = outcomes(rig, ROLLOUTS)
    first = serving(team)["servingRevision"]
    team.edit(serving={"nodeSelector": {"pool": "absent"}, "rollout": {"deadlineSeconds": 2}})
    status = team.until("DeadlineExceeded")
    assert (holding(status), status["servingRevision"]) == ({"Stalled", "Available"}, first)
    settle(rig.operator)
    assert outcomes(rig, ROLLOUTS) - earlier == {"completed": 1, "failed": 1}


def test_a_killed_operator_resumes_with_no_second_job_and_writes_nothing_that_is_already_true(rig, team):
    serving(team, serving={"resources": {"requests": {"cpu": "0.5", "memory": "1024Mi"}}})
    team.script("calibrate", RUNNING)
    team.create("second")
    pod = team.pod("calibrate", "second")
    team.until("Calibrating", "second")
    settle(rig.operator)
    rig.operator.stop(signal.SIGKILL)
    rig.operator.start()
    settle(rig.operator)
    assert rig.operator.writes() == {}
    rig.kubelet.set_state(pod, SUCCEED)
    team.until("Serving", "second")
    assert team.runs == BUILD * 2


def test_routes_come_once_their_crds_do_are_not_written_when_idle_and_go_with_the_field(rig, team):
    def look_again():
        """Routes are otherwise read once a minute."""
        team.annotate({"quantfleet.dev/note": str(time.time())})

    def weight():
        return team.get(HTTP_ROUTE)["spec"]["rules"][0]["backendRefs"][0]["weight"]

    route = {"parentRefs": [{"name": "public"}], "hostnames": ["a.test"], "grpcHostnames": ["grpc.a.test"]}
    team.create(serving={"route": route})
    assert holding(team.until("RouteNotReady")) == {"Reconciling", "Available"}
    with gateway_api(Kube(rig.instance)):
        theirs = {
            "apiVersion": GRPC_ROUTE.api_version,
            "kind": GRPC_ROUTE.name,
            "spec": {"hostnames": ["b.test"]},
        }
        rig.api.create(GRPC_ROUTE, theirs | {"metadata": {"namespace": team.namespace, "name": "model"}})
        look_again()
        assert "GRPCRoute model" in message(team.until("NameTaken"))
        rig.api.delete(GRPC_ROUTE, team.namespace, "model")
        team.until("Serving")
        assert [team.get(kind)["spec"]["hostnames"] for kind in (HTTP_ROUTE, GRPC_ROUTE)] == [
            ["a.test"],
            ["grpc.a.test"],
        ]

        look_again()
        settle(rig.operator)
        before = rig.operator.writes()
        look_again()
        settle(rig.operator)
        assert [rig.operator.writes()[kind] for kind in ROUTES] == [before[kind] for kind in ROUTES]

        edit = [{"op": "replace", "path": "/spec/rules/0/backendRefs/0/weight", "value": 0}]
        team.kubectl("patch", "httproute", "model", "--type=json", "-p", json.dumps(edit))
        look_again()
        wait_for("the weight to be repaired", lambda: weight() == 100, 30)

        team.edit(serving={"route": None})
        wait_for("the revision's Service to go", lambda: len(team.items(SERVICE)) == 1, 30)
        assert team.items(HTTP_ROUTE) == team.items(GRPC_ROUTE) == []


def test_children_that_are_edited_or_deleted_are_repaired_and_nothing_is_built_again(rig, team):
    status = serving(team)
    name, api, namespace = team.items(DEPLOYMENT)[0]["metadata"]["name"], rig.api, team.namespace
    selector = team.get(SERVICE)["spec"]["selector"]
    api.send("DELETE", JOB.path(namespace), {"propagationPolicy": "Background"})
    api.delete(CONFIG_MAP, namespace, "model-ledger")
    api.delete(BUDGET, namespace, "model")
    api.patch(SERVICE, namespace, "model", {"spec": {"selector": {"extra": "label"}}})
    api.patch(DEPLOYMENT, namespace, name, {"spec": {"replicas": 0}})
    wait_for("the budget and the ledger", lambda: team.items(BUDGET) and team.items(CONFIG_MAP), 30)
    wait_for("the selector", lambda: team.get(SERVICE)["spec"]["selector"] == selector, 30)
    wait_for("the replica", lambda: team.get(DEPLOYMENT, name)["spec"]["replicas"] == 1, 30)
    api.patch(SERVICE, namespace, "model", {"metadata": {"labels": None}})
    wait_for("the labels", lambda: team.items(SERVICE), 30)
    assert team.until("Serving")["servingRevision"] == status["servingRevision"]
    assert team.runs == BUILD


def test_a_resource_that_loses_its_status_keeps_its_pods_and_every_other_child(rig, team):
    revision = serving(team)["servingRevision"]
    settle(rig.operator)
    pods, written = {pod["metadata"]["uid"] for pod in team.items(POD)}, rig.operator.writes()
    rig.api.patch(MODEL, team.namespace, "model/status", {"status": None})
    assert team.until("Serving")["servingRevision"] == revision
    settle(rig.operator)
    assert {pod["metadata"]["uid"] for pod in team.items(POD)} == pods
    assert {kind for kind, count in rig.operator.writes().items() if count > written[kind]} <= {
        "QuantizedModel",
        "Event",
    }


def test_a_resource_restored_beside_its_orphans_keeps_its_pods_and_takes_all_with_it_when_deleted(rig, team):
    serving(team)
    pods = {pod["metadata"]["uid"] for pod in team.items(POD)}
    rig.api.delete(MODEL, team.namespace, "model", propagationPolicy="Orphan")
    wait_for("the deletion", lambda: not team.items(MODEL), 90)
    serving(team)
    assert {pod["metadata"]["uid"] for pod in team.items(POD)} == pods
    assert team.runs == BUILD
    rig.api.delete(MODEL, team.namespace, "model")
    wait_for("every child to go", lambda: not any(team.items(kind) for kind in CHILDREN), 60)


def test_someone_elses_service_is_reported_and_never_taken_over(rig, team):
    metadata = {"namespace": team.namespace, "name": "model"}
    theirs = rig.api.create(SERVICE, {"metadata": metadata, "spec": {"ports": [{"port": 1}]}})
    team.create()
    status = team.until("NameTaken")
    assert "Stalled" in holding(status)
    assert "Service model" in message(status)
    assert team.get(SERVICE) == theirs
    rig.api.delete(SERVICE, team.namespace, "model")
    team.until("Serving")


def test_broken_resources_say_why_and_hold_up_no_other(rig, team):
    team.script("prepare", exited(StageResult(cause=Cause.INVALID_DATA, message='no column "text"')))
    team.create("bad-data")
    assert message(team.until("InvalidData", "bad-data")) == 'no column "text"'
    team.create("no-claim", model={"uri": "pvc://absent/model"})
    team.create("no-account", jobs={"serviceAccountName": "absent"})
    team.create("bad-toleration", jobs={"tolerations": [{"operator": "Equal"}]})
    team.create("7b." + "x" * 250)

    assert 'persistentvolumeclaim "absent" not found' in message(
        team.until("JobVolumeUnavailable", "no-claim")
    )
    assert 'serviceaccount "absent" not found' in message(team.until("JobPodRefused", "no-account"))
    assert "tolerations[0]" in message(team.until("ObjectRefused", "bad-toleration"))
    assert team.until("Serving", "7b." + "x" * 250)["url"].startswith("http://m-7b-xxx")

    team.edit("no-account", jobs=None)
    team.annotate({RETRY_ANNOTATION: "1"}, "bad-data")
    team.until("Serving", "no-account")
    team.until("Serving", "bad-data")


def test_a_quota_that_refuses_the_pod_is_named(rig, team):
    quota = {"metadata": {"namespace": team.namespace, "name": "none"}, "spec": {"hard": {"pods": "0"}}}
    rig.api.create(Kind("v1", "ResourceQuota", "resourcequotas"), quota)
    team.create()
    assert "quota: none" in message(team.until("JobPodRefused"))


def test_serving_pods_that_are_refused_or_mistyped_say_why(team):
    team.create("no-account", serving={"placement": "EveryNode", "serviceAccountName": "absent"})
    team.create("typo", serving={"env": [{"name": "A", "valueFrom": {"secretKeyReff": {}}}]})
    status = team.until("ObjectRefused", "typo")
    assert "secretKeyReff" in message(status)
    assert holding(status) == {"Stalled"}
    assert 'serviceaccount "absent" not found' in message(team.until("PodsRefused", "no-account"))


def test_builds_beyond_the_limit_queue_and_another_namespace_goes_first(rig, team):
    team.script("prepare", RUNNING, RUNNING, RUNNING)
    for name, reason in (("a", "Preparing"), ("b", "Preparing"), ("c", "Queued")):
        team.create(name)
        team.until(reason, name)
    other = rig.tenant()
    other.script("prepare", RUNNING)
    other.create()
    other.until("Queued")
    builds = [rig.operator.metric(f"quantfleet_operator_builds_{state}") for state in ("running", "queued")]
    assert builds == [2, 2]
    rig.api.delete(MODEL, team.namespace, "a")
    other.until("Preparing")
    team.until("Queued", "c")
    rig.api.delete(MODEL, other.namespace, "model")
    team.until("Preparing", "c")


def test_a_suspended_model_stays_ready_and_an_edit_waits(team):
    serving(team)
    team.edit(suspend=True)
    assert holding(team.until("Suspended")) == {"Ready", "Available"}
    team.edit(calibration={"samples": 64})
    assert holding(team.until("Suspended")) == {"Available"}
    assert len(team.items(JOB)) == 3
    team.edit(suspend=False)
    team.until("Serving")
    assert team.runs == BUILD * 2


def test_check_finds_a_namespace_that_forbids_furiosa_llm_before_it_builds_and_gives_a_report(rig, team):
    said = quantfleet(Kube(rig.instance, team.namespace), "check", "--target=RNGD", expect=1)
    report = said.partition("```text")[2]
    assert "Kubernetes: v1." in report
    assert "Nodes: none shows an NPU" in report
    assert f"Pod Security level restricted of {team.namespace} forbids" in report
    assert (team.runs, team.items(MODEL)) == ([], [])
