"""A second version that is worse than the first, although it loses nothing to quantization."""

from hack.client import condition
from hack.host import wait_for
from tests.support import models
from tests.support.cluster import quantfleet, tiny_model

WORSE = "worse than the one before it"


def version(model, **gate):
    return tiny_model(
        "versions",
        model={"uri": f"pvc://models/{model}"},
        gate={"maxDropPoints": 3, **gate},
        serving={"replicas": 1, "rollout": {"pauseSeconds": 0}},
    )


def warnings(kube, reason):
    events = (e for e in kube.items("events") if (e["type"], e["reason"]) == ("Warning", reason))
    return [event["message"] for event in events if WORSE in event["message"]]


def test_it_is_refused_with_a_baseline_and_warned_about_without(cluster, models_folder):
    cluster.run("chmod", "-R", "a+rX", models.worse_text_onnx(models_folder / "worse-model"))
    cluster.apply(version("text-model", baseline={"maxDropPoints": 2}))
    first = cluster.wait_ready("versions")["status"]["servingRevision"]

    with cluster.traffic("versions", "a wonderful film") as traffic:
        cluster.apply(version("worse-model", baseline={"maxDropPoints": 2}))
        refused = cluster.wait_stalled("versions")
    stalled, status = condition(refused, "Stalled"), refused["status"]
    assert (stalled["reason"], status["servingRevision"]) == ("GateFailed", first)
    assert WORSE in stalled["message"]
    assert status["advice"] in stalled["message"]
    assert status["gate"]["float"] < 90
    assert traffic.failures == []
    assert set(traffic.labels) == {"positive"}
    assert {response.headers["quantfleet-revision"] for response in traffic.responses} == {first["name"]}
    wait_for("the refusal's Event", lambda: warnings(cluster, "GateFailed"))

    cluster.apply(version("worse-model"))
    status = cluster.wait_ready("versions")["status"]
    assert status["servingRevision"]["artifact"] != first["artifact"]
    assert WORSE in status["warnings"][0]
    assert warnings(cluster, "BuildWarning") == status["warnings"][:1]
    assert status["warnings"][0] in quantfleet(cluster, "status", "versions")
