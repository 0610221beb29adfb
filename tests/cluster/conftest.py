"""Two real nodes, with the images built from the Dockerfile and the chart installed.

QUANTFLEET_TEST_CLUSTER may name the folder of a running cluster. It is then updated from this
checkout and left running, and test sessions take turns on it.
"""

import fcntl
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest

from hack import images, release
from hack.host import Problem
from hack.testbed.instance import obstacle
from tests.support import models
from tests.support.cluster import Kube, running_cluster
from tests.support.programs import program


@pytest.fixture(scope="package")
def installed_cluster() -> Iterator[Kube]:
    """In the operator's namespace."""
    if reason := obstacle(2):
        pytest.skip(reason)
    program("docker-registry")  # Tests start it on the cluster's network, where nothing can be installed.
    tag = images.build_images()
    with (
        running_cluster(2, "QUANTFLEET_TEST_CLUSTER") as instance,
        (instance.state / "turn").open("w") as turn,
    ):
        fcntl.flock(turn, fcntl.LOCK_EX)
        release.prepare_nodes(instance, tag)
        release.install_chart(instance, tag)
        kube = Kube(instance, release.NAMESPACE)
        _reset_nodes(kube)
        yield kube


@pytest.fixture(scope="package")
def models_folder(installed_cluster) -> Path:
    """What the claim `models` holds."""
    folder = installed_cluster.instance.state / "volumes/models"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    models.tiny_text_onnx(folder / "text-model")
    models.tiny_image_onnx(folder / "image-model")
    models.write_text_data(folder / "text.csv", 500, 1)
    models.write_image_data(folder / "images", 500, 1)
    installed_cluster.run("chmod", "-R", "a+rX", folder)
    return folder


def _namespace(installed_cluster: Kube, models_folder: Path) -> Iterator[Kube]:
    kube = installed_cluster.new_namespace()
    kube.create_volume("models", models_folder)
    yield kube
    kube.kubectl("delete", "quantizedmodels,jobs,deployments,daemonsets", "--all", "--wait=false")
    # The next test must find the nodes' NPUs free.
    kube.kubectl("delete", "pods", "--all", "--force", "--grace-period=0", "--wait=false")
    kube.kubectl("delete", "namespace", kube.namespace, "--wait=false")
    kube.kubectl("delete", "persistentvolume", f"{kube.namespace}-models", "--wait=false")
    _reset_nodes(kube)


@pytest.fixture
def cluster(installed_cluster, models_folder) -> Iterator[Kube]:
    """A new namespace that enforces the `restricted` Pod Security level. No node has an NPU yet."""
    yield from _namespace(installed_cluster, models_folder)


@pytest.fixture(scope="module")
def module_cluster(installed_cluster, models_folder) -> Iterator[Kube]:
    """The same, for a module whose tests share a model rather than build one each."""
    yield from _namespace(installed_cluster, models_folder)


def _reset_nodes(kube: Kube) -> None:
    for node in kube.items("nodes"):
        name = node["metadata"]["name"]
        if devices := [resource for resource in node["status"]["capacity"] if "/" in resource]:
            kube.set_npus(name, dict.fromkeys(devices))
        labels = dict.fromkeys(key for key in node["metadata"]["labels"] if "kubernetes.io/" not in key)
        kube.patch(
            "node", name, {"metadata": {"labels": labels}, "spec": {"taints": None, "unschedulable": None}}
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """The cluster is gone by the time that someone reads a failure, so its state goes into the report."""
    report = yield
    fixtures = getattr(item, "funcargs", None) or {}
    if report.failed and (kube := fixtures.get("cluster") or fixtures.get("module_cluster")):
        commands = [
            (kube, "get quantizedmodels -o yaml"),
            (kube, "get pods -o wide"),
            (kube, "events"),
            (kube, "logs --prefix --tail=20 -l app.kubernetes.io/managed-by=quantfleet"),
            (kube.within(release.NAMESPACE), f"logs --tail=40 deployment/{release.RELEASE}-operator"),
        ]
        for client, command in commands:
            try:
                output = client.kubectl(*command.split())
            except Problem as problem:
                output = str(problem)
            report.sections.append((f"kubectl {command}", output))
    return report
