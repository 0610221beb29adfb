"""What Helm, and anything else that follows kstatus, makes of a model."""

import json

import pytest

from hack.client import condition
from hack.host import Problem
from tests.support.cluster import tiny_model

pytestmark = pytest.mark.cluster


def deploy(kube, chart, manifest, timeout):
    (chart / "templates").mkdir(exist_ok=True)
    (chart / "Chart.yaml").write_text("{apiVersion: v2, name: models, version: 1.0.0}")
    (chart / "templates/model.yaml").write_text(json.dumps(manifest, indent=1))
    kube.helm("upgrade", "--install", "models", chart, "--wait", f"--timeout={timeout}s")


def test_helm_waits_for_a_model_that_serves_sees_no_drift_and_fails_on_a_rollback(cluster, tmp_path):
    deploy(cluster, tmp_path, tiny_model("reviews"), timeout=300)
    model = cluster.get("qm", "reviews")
    assert condition(model, "Ready")
    assert cluster.predict("reviews", "a wonderful film") == "positive"

    rendered = cluster.helm("get", "manifest", "models")
    assert cluster.kubectl("diff", "--server-side", "--field-manager=diff", "-f", "-", stdin=rendered) == ""
    assert cluster.kubectl("diff", "-f", "-", stdin=rendered) == ""
    fields = json.loads(cluster.kubectl("get", "qm", "reviews", "--show-managed-fields", "-o", "json"))
    writers = {f["manager"] for f in fields["metadata"]["managedFields"] if f.get("subresource") != "status"}
    assert (writers, model["metadata"]["generation"]) == ({"helm"}, 1)

    nowhere = {"nodeSelector": {"no": "such-node"}, "rollout": {"deadlineSeconds": 2}}
    with pytest.raises(Problem, match="QuantizedModel"):
        deploy(cluster, tmp_path, tiny_model("reviews", serving=nowhere), timeout=15)
    assert condition(cluster.wait_stalled("reviews"), "Stalled")["reason"] == "DeadlineExceeded"
    assert cluster.predict("reviews", "a terrible film") == "negative"
