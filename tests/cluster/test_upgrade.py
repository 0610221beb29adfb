"""A Helm upgrade from each release, with that release's own chart, images, ledgers and store."""

import pytest

from hack import images, release
from hack.host import ROOT, run, wait_for
from tests.support.cluster import tiny_model

pytestmark = pytest.mark.faults

RELEASES = {"v1": "d5f5ac0"}
CPU_IMAGES = ("operator", "store", "serve", "build")
TEXT = "a wonderful film"
ROLLOUT = {"pauseSeconds": 0, "analysis": {"maxLatencyRatio": 1000}}
MODELS = {
    "replicas": {"replicas": 2, "rollout": ROLLOUT},
    "everywhere": {"placement": "EveryNode", "rollout": ROLLOUT},
}


@pytest.fixture(params=RELEASES)
def released(request, cluster, tmp_path):
    """The cluster, with an earlier release in place of this checkout's."""
    run("git", "-C", ROOT, "archive", f"--output={tmp_path}/release.tar", RELEASES[request.param])
    run("tar", "-C", tmp_path, "-xf", tmp_path / "release.tar")
    tag = images.build_images(tmp_path, CPU_IMAGES)
    cluster.instance.load_images(images.LAYOUT, images.image_names(tag, CPU_IMAGES).values())
    try:
        release.install_chart(cluster.instance, tag, chart=tmp_path / "charts/quantfleet")
        yield cluster
    finally:
        release.install_chart(cluster.instance, images.build_images())


def jobs(kube):
    return {job["metadata"]["uid"] for job in kube.items("jobs")}


def serving(kube, name):
    return kube.get("qm", name)["status"]["servingRevision"]


def test_an_upgrade_rebuilds_nothing_and_fails_no_request(released):
    kube = released
    kube.apply(*(tiny_model(name, serving=options) for name, options in MODELS.items()))
    before = {name: kube.wait_ready(name, timeout=400)["status"]["servingRevision"] for name in MODELS}
    built, tag = jobs(kube), images.build_images()
    assert len(built) == 3 * len(MODELS)

    with kube.traffic("replicas", TEXT) as first, kube.traffic("everywhere", TEXT) as second:
        release.install_chart(kube.instance, tag)
        for name, old in before.items():
            wait_for(
                f"{name} to roll out", lambda n=name, o=old: serving(kube, n)["name"] != o["name"], 300, 2
            )
            kube.wait_ready(name)
            assert serving(kube, name)["artifact"] == old["artifact"]

        def server_images():
            pods = kube.items("pods", "app.kubernetes.io/component=server")
            return {pod["spec"]["containers"][0]["image"] for pod in pods}

        wait_for("the old pods to go", lambda: server_images() == {images.image_names(tag)["serve"]}, 120, 2)

    assert first.responses
    assert second.responses
    assert first.failures == second.failures == []
    assert jobs(kube) == built
