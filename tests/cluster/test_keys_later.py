"""Signatures turned on in an installation that is serving."""

import pytest

from hack import images, release
from hack.client import condition
from hack.host import wait_for
from tests.support import models, signing
from tests.support.cluster import quantfleet, tiny_model

pytestmark = pytest.mark.cluster


@pytest.mark.faults
def test_keys_that_come_later_stop_nothing_and_rebuild_nothing(cluster, tmp_path):
    tag, picture = images.build_images(), models.samples("image", 1)[0].inputs["image"]
    trust = {"trustedKeys": [signing.new_key(tmp_path)]}
    files = (f"--from-file={tmp_path / name}" for name in ("cosign.key", "cosign.password"))
    cluster.kubectl("create", "secret", "generic", "signing-key", *files)
    cluster.set_npus("node1", {"furiosa.ai/warboy": 2})
    cluster.apply(tiny_model("shapes", "image", "Warboy", serving={"rollout": {"pauseSeconds": 0}}))
    first = cluster.wait_ready("shapes")["status"]["servingRevision"]

    def status():
        return cluster.get("qm", "shapes")["status"]

    try:
        with cluster.traffic("shapes", picture) as traffic:
            release.install_chart(cluster.instance, tag, {"signing": trust})
            stalled = wait_for("a refusal", lambda: condition(cluster.get("qm", "shapes"), "Stalled"), 240)
            assert (stalled["reason"], status()["servingRevision"]) == ("SignatureRefused", first)

            release.install_chart(cluster.instance, tag, {"signing": trust | {"secretName": "signing-key"}})
            wait_for(
                "a signature",
                lambda: cluster.kubectl("get", "jobs", "-l", "quantfleet.dev/stage=sign", "-o", "name"),
                240,
            )
            quantfleet(cluster, "retry", "shapes")
            wait_for("a new revision", lambda: status()["servingRevision"]["name"] != first["name"], 240)
        assert (status()["servingRevision"]["artifact"], traffic.failures) == (first["artifact"], [])
        stages = [job["metadata"]["labels"]["quantfleet.dev/stage"] for job in cluster.items("jobs")]
        assert sorted(stages) == ["calibrate", "prepare", "quantize", "sign"]
    finally:
        release.install_chart(cluster.instance, tag)
