"""From `kubectl apply` to a prediction, with the real images, chart and kubelets."""

import io
import json
from collections import Counter

import pytest

from hack import release
from hack.client import WARBOY, condition
from hack.host import ROOT, wait_for
from tests.support import detectors
from tests.support.cluster import quantfleet, tiny_model
from tests.support.models import IMAGE_LABELS, TEXT_LABELS, pictures, sentences

OPERATOR = f"deployment/{release.RELEASE}-operator"


@pytest.fixture(scope="module")
def kube(module_cluster):
    return module_cluster


@pytest.fixture
def reviews(kube):
    """A text model that is serving. It is built once, and put back as it was for each test."""
    kube.apply(tiny_model("reviews", serving={"replicas": 1}))
    return kube.wait_ready("reviews")


def children(kube, kind, model):
    return kube.items(kind, f"quantfleet.dev/model={model}")


def servers(kube, model):
    pods = kube.items("pods", f"quantfleet.dev/model={model},app.kubernetes.io/component=server")
    return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]


def uids(objects):
    return {item["metadata"]["uid"] for item in objects}


def operator_pods(system):
    return [
        pod["metadata"]["name"] for pod in system.items("pods") if "-operator-" in pod["metadata"]["name"]
    ]


def test_an_applied_model_becomes_ready_and_predicts_correctly(kube, reviews):
    kube.kubectl("wait", "--for=condition=Ready", "qm/reviews", "--timeout=5s")

    for text, label in sentences(10, seed=99):
        assert kube.predict("reviews", text) == TEXT_LABELS[label]
    gate = reviews["status"]["gate"]
    assert gate["passed"]
    assert gate["samples"] >= 200
    assert gate["quantized"] >= gate["float"] - 1


def test_a_change_of_replicas_runs_no_job(kube, reviews):
    jobs = uids(children(kube, "jobs", "reviews"))
    assert len(jobs) == 3

    kube.kubectl("scale", "qm/reviews", "--replicas=2")

    status = kube.wait_ready("reviews")["status"]
    assert status["readyReplicas"] == 2
    assert status["servingRevision"]["name"] == reviews["status"]["servingRevision"]["name"]
    assert uids(children(kube, "jobs", "reviews")) == jobs


def test_the_gate_stops_a_harmful_recipe_while_the_old_revision_answers(kube, reviews):
    workloads = uids(children(kube, "deployments", "reviews"))
    text, label = next(iter(sentences(1, seed=99)))

    with kube.traffic("reviews", text) as traffic:
        # Ranges so wide that nearly every value rounds to zero.
        kube.apply(tiny_model("reviews", serving={"replicas": 1}, quantization={"minRealRange": 1000}))
        model = kube.wait_stalled("reviews")

    assert condition(model, "Stalled")["reason"] == "GateFailed"
    gate = model["status"]["gate"]
    assert not gate["passed"]
    assert gate["quantized"] < gate["float"] - 1
    assert condition(model, "Available")
    assert uids(children(kube, "deployments", "reviews")) == workloads
    assert traffic.failures == []
    assert len(traffic.responses) > 20
    assert set(traffic.labels) == {TEXT_LABELS[label]}
    revisions = {response.headers["quantfleet-revision"] for response in traffic.responses}
    assert revisions == {reviews["status"]["servingRevision"]["name"]}


def test_npu_pods_wait_for_an_npu_node_and_run_only_there(kube):
    kube.apply(tiny_model("shapes", "image", "Warboy", serving={"replicas": 2}))

    def waits_for_a_node():
        model = kube.get("qm", "shapes")
        assert not condition(model, "Ready")
        stalled = condition(model, "Stalled")
        assert not stalled or "Node" in stalled["reason"], stalled
        status = model.get("status", {})
        return status.get("gate") and any(WARBOY in c["message"] for c in status["conditions"])

    wait_for("status to ask for a Warboy node", waits_for_a_node, timeout=240, interval=1)
    waiting = wait_for("a pod that waits too", lambda: servers(kube, "shapes"))
    assert not any(pod["spec"].get("nodeName") for pod in waiting)

    kube.set_npus("node2", {WARBOY: 2})

    status = kube.wait_condition("shapes", "Ready")["status"]
    assert "Simulated" in status["target"]
    assert status["gate"]["scoredOn"] == "Simulation"
    pods = [pod["spec"] for pod in servers(kube, "shapes")]
    assert [pod["nodeName"] for pod in pods] == ["node2", "node2"]
    assert [pod["containers"][0]["resources"]["limits"][WARBOY] for pod in pods] == ["1", "1"]
    for picture, label in pictures(5, seed=99):
        file = io.BytesIO()
        picture.save(file, "PNG")
        assert kube.predict("shapes", file.getvalue()) == IMAGE_LABELS[label]


def test_the_example_detector_goes_from_apply_to_boxes(kube, models_folder, tmp_path):
    detectors.write_detector(models_folder / "detector.onnx")
    for split, rows in {"train": 64, "val": 200}.items():
        detectors.write_yolo_data(models_folder / "objects", rows, split)
    kube.run("chmod", "-R", "a+rX", models_folder)
    detectors.picture((192, 100), {"green": [20, 10, 120, 90]}).save(tmp_path / "green.png")
    kube.set_npus("node1", {WARBOY: 1})

    kube.kubectl("apply", "-f", ROOT / "examples/detector.yaml")

    gate = kube.wait_ready("detector")["status"]["gate"]
    assert (gate["metric"], gate["samples"]) == ("mAP", 200)
    assert gate["quantized"] > 95
    answer = quantfleet(kube, "predict", "detector", "--image", tmp_path / "green.png", "-o", "json")
    [found] = json.loads(answer)["detections"]
    assert (found["label"], found["box"]) == ("green", pytest.approx([20, 10, 120, 90], abs=2))
    kube.kubectl("delete", "qm/detector")


def test_an_operator_killed_in_mid_build_resumes_with_no_duplicate_job(kube, installed_cluster):
    kube.apply(tiny_model("resumed", calibration={"seed": 7}))
    wait_for("the calibrate Job", lambda: len(children(kube, "jobs", "resumed")) >= 2, timeout=240)

    killed = operator_pods(installed_cluster)
    installed_cluster.kubectl("delete", "pods", *killed, "--force", "--grace-period=0")
    assert not condition(kube.get("qm", "resumed"), "Ready")

    kube.wait_ready("resumed")
    assert set(killed).isdisjoint(operator_pods(installed_cluster))
    jobs = children(kube, "jobs", "resumed")
    stages = Counter(job["metadata"]["labels"]["quantfleet.dev/stage"] for job in jobs)
    assert stages == {"prepare": 1, "calibrate": 1, "quantize": 1}
    # Events outlive a Job that was deleted and made again.
    started = [
        event["involvedObject"]["uid"]
        for event in kube.items("events")
        if (event["involvedObject"]["kind"], event["reason"]) == ("Job", "SuccessfulCreate")
        and event["involvedObject"]["name"].startswith("resumed-")
    ]
    assert sorted(started) == sorted(uids(jobs))


def test_deleting_a_model_leaves_nothing_behind_even_with_the_operator_stopped(kube, installed_cluster):
    kinds = set(kube.kubectl("api-resources", "--namespaced", "--verbs=list", "-o", "name").split())
    kinds -= {"events", "events.events.k8s.io"}

    def everything():
        return set(kube.kubectl("get", ",".join(kinds), "-o", "name").split())

    before = everything()
    kube.apply(tiny_model("doomed"))
    kube.wait_ready("doomed")
    made = {name.partition("/")[0] for name in everything() - before}
    assert made >= {"configmap", "deployment.apps", "job.batch", "pod", "service"}

    replicas = installed_cluster.get(*OPERATOR.split("/"))["spec"]["replicas"]
    installed_cluster.kubectl("scale", OPERATOR, "--replicas=0")
    try:
        wait_for("the operator to stop", lambda: not operator_pods(installed_cluster))
        kube.kubectl("delete", "qm/doomed", "--timeout=10s")
        wait_for("everything of the model's to go", lambda: everything() <= before, timeout=90, interval=2)
    finally:
        installed_cluster.kubectl("scale", OPERATOR, f"--replicas={replicas}")
        installed_cluster.kubectl("rollout", "status", OPERATOR, "--timeout=2m")
