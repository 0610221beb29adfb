"""A cluster that assigns every pod its user, and puts a sidecar that never ends into each Job."""

import pytest

from hack import images, release
from hack.client import WARBOY
from hack.host import wait_for
from tests.support import models
from tests.support.admission import ASSIGNED, company_rules
from tests.support.cluster import tiny_model


@pytest.mark.faults
def test_models_build_and_serve_under_an_assigned_user_beside_a_sidecar(cluster, models_folder, tmp_path):
    tag, system = images.build_images(), cluster.within(release.NAMESPACE)
    # From PyTorch's weights, because the export is what asks for the user's name.
    cluster.run("chmod", "-R", "a+rX", models.tiny_text_model(models_folder / "torch-model"))
    cluster.set_npus("node1", {WARBOY: 1})
    # The test cluster's claims are folders of the host, to which fsGroup does not apply.
    values = {
        "openShift": True,
        "store": {"persistence": {"enabled": False}},
        "serving": {"deviceGroupId": 995},
    }
    try:
        with company_rules(cluster, tmp_path):
            release.install_chart(cluster.instance, tag, values)
            cluster.apply(tiny_model("reviews", model={"uri": "pvc://models/torch-model"}))
            cluster.kubectl("create", "configmap", "company", "--from-literal=motto=measure twice")
            own = {"volumes": [{"mountPath": "/etc/company", "configMapName": "company"}]}
            cluster.apply(tiny_model("shapes", "image", "Warboy", jobs=own, serving=own))
            for name in ("reviews", "shapes"):
                cluster.wait_ready(name, timeout=420)
            for text, label in models.sentences(4, seed=99):
                assert cluster.predict("reviews", text) == models.TEXT_LABELS[label]
            wait_for("the Jobs to be stopped", lambda: not cluster.items("jobs"))
            pods = [*system.items("pods"), *cluster.items("pods")]
            users = [
                pod["spec"]["securityContext"]["runAsUser"]
                for pod in pods
                if "deletionTimestamp" not in pod["metadata"]
            ]
            assert users == [ASSIGNED] * 4
            (server,) = cluster.items(
                "pods", "quantfleet.dev/model=shapes,app.kubernetes.io/component=server"
            )
            inside = ("exec", server["metadata"]["name"], "--")
            assert set(cluster.kubectl(*inside, "id", "-G").split()) == {"0", "995", str(ASSIGNED)}
            assert cluster.kubectl(*inside, "cat", "/etc/company/motto") == "measure twice"
    finally:
        release.install_chart(cluster.instance, tag)
