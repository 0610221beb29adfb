"""A good, slow model and a bad, fast one, behind a real Traefik. The tests run in order."""

import json
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import pytest
import requests

from hack.client import condition
from hack.host import Problem, wait_for
from quantfleet_api.server import GRPC_PORT
from tests.support import grpc_caller, models
from tests.support.cluster import quantfleet, tiny_model
from tests.support.gateway import ADDRESS, running_traefik
from tests.support.traffic import Traffic, inference_request

NAME = "opinions"
ROUTED = f"http://{ADDRESS}/v2/models/{NAME}/infer"
SHORT = "a wonderful film"
LONG = SHORT + " " * 5000
"""Over this the first version is much slower than the second."""


def version(model, **rollout):
    if model == "bad":  # A busy machine must not make it look the slower.
        rollout["analysis"] = {"maxLatencyRatio": 1000}
    serving = {
        "replicas": 2,
        "route": {"parentRefs": [{"name": "traefik"}]},
        "rollout": {"pauseSeconds": 0, "steps": [5], **rollout},
    }
    source = {"uri": f"pvc://models/on-call-{model}"}
    return tiny_model(NAME, model=source, gate={"maxDropPoints": 3}, serving=serving)


def status(kube):
    return kube.get("qm", NAME)["status"]


def wait_reason(kube, reason):
    def reached():
        model = kube.get("qm", NAME)
        found = condition(model, "Reconciling") or condition(model, "Stalled") or {}
        assert found.get("reason") == reason or found.get("type") != "Stalled", found
        return found.get("reason") == reason and model["status"]

    return wait_for(reason, reached, timeout=300, interval=1)


def answering(kube, url, count, *, kept_open=False):
    """How many of the requests each revision answered."""
    revisions, headers = Counter(), {} if kept_open else {"Connection": "close"}
    with kube.network(), requests.Session() as session:
        session.trust_env = False
        for _ in range(count):
            response = session.post(url, json=inference_request(SHORT), headers=headers, timeout=30)
            assert response.ok, response.text
            revisions[response.headers["quantfleet-revision"]] += 1
    return revisions


def answering_grpc(kube, count):
    """In a process of its own: gRPC connects from threads that stay in the network where it first ran."""
    return Counter(kube.run(sys.executable, grpc_caller.__file__, ADDRESS, NAME, SHORT, str(count)).split())


@contextmanager
def no_grpc_call_fails(kube, ends_with):
    """On one channel to the Service, which must find its way to the revision `ends_with`."""
    address = f"{kube.get('service', NAME)['spec']['clusterIP']}:{GRPC_PORT}"
    command = [sys.executable, grpc_caller.__file__, address, NAME, LONG]
    with kube.network():
        caller = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with caller:
        assert caller.stdout.readline() not in ("", f"{ends_with}\n")
        yield
        servers = f"quantfleet.dev/model={NAME},app.kubernetes.io/component=server"
        wait_for("the old pods to end", lambda: len(kube.items("pods", servers)) == 2, 120, interval=1)
        answered, _ = caller.communicate()
    assert (caller.returncode, answered.split()[-1]) == (0, ends_with)


@contextmanager
def no_request_fails(kube, ends_with):
    """Through the Service and through the Gateway. `ends_with` is the label that the last ones get."""
    routed = Traffic(ROUTED, inference_request(LONG))
    with kube.traffic(NAME, LONG) as direct, kube.network(), routed:
        yield
        wait_for("the last answers", lambda: {*direct.labels[-5:], *routed.labels[-5:]} == {ends_with})
    assert (direct.failures, routed.failures) == ([], [])


def story(kube):
    entries = json.loads(quantfleet(kube, "history", NAME, "-o", "json"))
    return [(entry["source"]["uri"].rpartition("-")[2], entry["outcome"]) for entry in reversed(entries)]


@pytest.fixture(scope="module")
def kube(module_cluster, models_folder, tmp_path_factory):
    models.slow_text_onnx(models_folder / "on-call-good")
    models.worse_text_onnx(models_folder / "on-call-bad")
    module_cluster.run("chmod", "-R", "a+rX", models_folder)
    with running_traefik(module_cluster, tmp_path_factory.mktemp("traefik") / "log"):
        module_cluster.apply(version("good"))
        module_cluster.good = module_cluster.wait_ready(NAME)["status"]["servingRevision"]
        wait_for(
            "the route", lambda: module_cluster.request("POST", ROUTED, json=inference_request(SHORT)).ok
        )
        yield module_cluster


def test_a_revision_that_is_not_approved_gets_no_request(kube):
    kube.apply(version("bad", approval="Manual", pauseSeconds=3600))
    waiting = wait_reason(kube, "AwaitingApproval")["attemptedRevision"]["name"]
    assert "negative" in quantfleet(kube, "predict", NAME, "--preview", f"--text={SHORT}")
    assert kube.get("service", f"{NAME}-preview")["spec"]["type"] == "ClusterIP"
    assert answering(kube, f"{kube.service_url(f'{NAME}-preview')}/v2/models/{NAME}/infer", 5) == {waiting: 5}
    assert answering(kube, f"{kube.service_url(NAME)}/v2/models/{NAME}/infer", 1000) == {
        kube.good["name"]: 1000
    }
    assert answering(kube, ROUTED, 100) == {kube.good["name"]: 100}
    refusal = quantfleet(kube, "approve", NAME, "--revision", kube.good["name"], expect=2)
    assert f"revision {waiting} that awaits" in refusal


def test_once_approved_a_five_percent_step_on_two_replicas_gets_five_percent(kube):
    new = status(kube)["attemptedRevision"]["name"]
    with no_request_fails(kube, ends_with="positive"):
        quantfleet(kube, "approve", NAME)
        wait_for("the step", lambda: status(kube)["attemptedRevision"]["routePercent"] == 5, 120, interval=1)
        wait_for("Traefik to follow", lambda: answering(kube, ROUTED, 40)[new])
    # With no other callers, who would take turns of Traefik's round robin.
    assert 60 <= answering(kube, ROUTED, 2000, kept_open=True)[new] <= 140
    assert 12 <= answering(kube, ROUTED, 400)[new] <= 28
    assert 12 <= answering_grpc(kube, 400)[new] <= 28
    with no_request_fails(kube, ends_with="negative"):
        kube.apply(version("bad"))
        kube.wait_ready(NAME)


def test_a_revert_ends_on_the_slower_model(kube):
    with no_request_fails(kube, ends_with="positive"), no_grpc_call_fails(kube, ends_with=kube.good["name"]):
        kube.apply(version("good", pauseSeconds=8, steps=[]))
        assert kube.wait_ready(NAME)["status"]["servingRevision"] == kube.good


def test_an_undo_ends_on_the_slower_model_and_holds_while_git_has_the_other(kube):
    kube.apply(version("bad", steps=[100]))
    bad = kube.wait_ready(NAME)["status"]["servingRevision"]
    in_git = version("bad", pauseSeconds=3600, approval="Manual")
    kube.apply(in_git)
    with no_request_fails(kube, ends_with="positive"):
        assert kube.good["name"] in quantfleet(kube, "undo", NAME)
        kube.kubectl("annotate", "qm", NAME, "quantfleet.dev/undo-")
        kube.apply(in_git)
        undone = wait_reason(kube, "Undone")
    assert (undone["servingRevision"], undone["attemptedRevision"]["name"]) == (kube.good, bad["name"])
    columns = kube.kubectl("get", "qm", NAME, "--no-headers").split()
    assert float(columns[4]) == kube.good["gate"]["quantized"] != bad["gate"]["quantized"]
    assert "--to" in quantfleet(kube, "undo", NAME, expect=2)

    kube.apply(version("good"))
    assert kube.wait_ready(NAME)["status"]["servingRevision"] == kube.good


def test_history_tells_the_story_and_each_revision_has_its_report(kube):
    assert story(kube) == [
        ("good", "Replaced"),
        ("bad", "Replaced"),
        ("good", "Replaced"),
        ("bad", "Undone"),
        ("good", "Serving"),
    ]
    bad = status(kube)["history"][1]
    (row, *_) = (line for line in quantfleet(kube, "history", NAME).splitlines() if "Undone" in line)
    facts = (bad["stableAt"], bad["endedAt"], bad["artifact"][:19], bad["source"]["commit"][:19])
    assert [fact for fact in facts if fact not in row] == []
    report = json.loads(quantfleet(kube, "report", NAME, "--revision", bad["revision"], "-o", "json"))
    assert report["sources"]["model"]["uri"] == bad["source"]["uri"]


def test_a_drain_can_be_blocked_and_a_restart_leaves_a_trace(kube):
    kube.patch("qm", NAME, {"spec": {"serving": {"replicas": 1, "disruptionBudget": {"minAvailable": 1}}}})
    kube.wait_ready(NAME)
    wait_for("the budget", lambda: kube.get("pdb", NAME)["status"]["expectedPods"] == 1, interval=1)
    pods = kube.items("pods", "app.kubernetes.io/component=server")
    (name,) = (pod["metadata"]["name"] for pod in pods if "deletionTimestamp" not in pod["metadata"])
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{kube.namespace}/pods/{name}/eviction"
    with pytest.raises(Problem, match="disruption budget"):
        kube.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))

    kube.kubectl("exec", name, "--", "sh", "-c", "kill 1")
    wait_for("the restart to be counted", lambda: status(kube)["history"][0].get("restarts") == 1, interval=1)
    assert f"pod {name}" in condition(kube.wait_ready(NAME), "Ready")["message"]
    assert [event["type"] for event in kube.items("events") if event["reason"] == "PodRestarted"] == [
        "Warning"
    ]
