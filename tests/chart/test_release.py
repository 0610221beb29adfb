"""The chart through real Helm, on a control plane of its own: a release owns cluster-wide objects."""

import shutil
import sys

import pytest

from benchmarks.operator.api import Api
from benchmarks.operator.kubelet import Kubelet
from benchmarks.operator.process import NAMESPACE, Operator, install_chart
from hack.host import ROOT, Problem, wait_for
from quantfleet_operator.kube.kinds import DEPLOYMENT, POD, Kind
from tests.support.cluster import Kube, running_cluster
from tests.support.operator_rig import Rig

pytestmark = pytest.mark.slow

CHART = ROOT / "charts/quantfleet"
CRD = "quantizedmodels.quantfleet.dev"
OPERATOR = f"system:serviceaccount:{NAMESPACE}:quantfleet-operator"


@pytest.fixture(scope="module")
def system():
    with running_cluster(0) as instance:
        kube = Kube(instance, NAMESPACE)
        kube.create_namespace()
        yield kube


def may(system, user, verb, resource, namespace=""):
    group_resource, _, subresource = resource.partition("/")
    name, _, group = group_resource.partition(".")
    attributes = {
        "verb": verb,
        "group": group,
        "resource": name,
        "subresource": subresource,
        "namespace": namespace,
    }
    review = Kind("authorization.k8s.io/v1", "SubjectAccessReview", "subjectaccessreviews", namespaced=False)
    answer = Api(system.instance).create(
        review, {"metadata": {}, "spec": {"user": user, "resourceAttributes": attributes}}
    )
    return answer["status"]["allowed"]


def test_without_the_crd_the_operator_says_how_to_get_it(system):
    with pytest.raises(Problem, match=r"error: the cluster has no QuantizedModel CRD; run `quantfleet crd"):
        system.run(sys.executable, "-m", "quantfleet_operator")


def test_an_upgrade_upgrades_the_crd_and_every_pod_is_restricted(system, tmp_path):
    older = shutil.copytree(CHART, tmp_path / "older")
    path = older / "files/quantizedmodels.yaml"
    path.write_text(path.read_text().replace("- qm\n", "- old\n"))
    system.helm("upgrade", "--install", "quantfleet", older)
    assert system.get("crd", CRD)["spec"]["names"]["shortNames"] == ["old"]
    system.helm("upgrade", "quantfleet", CHART)
    assert system.get("crd", CRD)["spec"]["names"]["shortNames"] == ["qm"]
    wait_for("the operator's and the store's pods to be admitted", lambda: len(system.items("pods")) == 2, 60)


def test_the_operator_reads_no_secret_and_edits_no_spec_and_editors_write_no_status(system):
    install_chart(system.instance)
    assert may(system, OPERATOR, "patch", f"{CRD}/status")
    for verb, resource in [("list", "secrets"), ("get", "secrets"), ("patch", CRD), ("update", CRD)]:
        assert not may(system, OPERATOR, verb, resource, "default")
    for role in ("view", "edit"):
        system.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user=may-{role}")
    wait_for("the roles to be aggregated", lambda: may(system, "may-edit", "create", CRD, NAMESPACE), 30)
    wait_for("the roles to be aggregated", lambda: may(system, "may-view", "list", CRD, NAMESPACE), 30)
    assert not may(system, "may-view", "create", CRD, NAMESPACE)
    assert not may(system, "may-edit", "patch", f"{CRD}/status", NAMESPACE)


def test_a_confined_operator_serves_its_namespaces_alone_and_its_models_outlive_an_uninstall(
    system, tmp_path
):
    api = Api(system.instance)
    with Kubelet(api) as kubelet:
        kubelet.add_node("node")
        rig = Rig(system.instance, api, kubelet, None)
        inside, _, outside = (rig.tenant(name) for name in ("inside", "also-inside", "outside"))
        install_chart(system.instance, "watchNamespaces={inside,also-inside}", "networkPolicy.enabled=true")
        operator = Operator(system.instance, tmp_path, ["inside", "also-inside"])
        operator.start()
        try:
            outside.create()
            inside.create()
            inside.until("Serving")
        finally:
            operator.stop()
        assert outside.get()["status"] == {"observedGeneration": -1}
        assert not may(system, OPERATOR, "list", "configmaps", "outside")

        pods = inside.items(POD)
        system.helm("uninstall", "quantfleet")
        assert inside.get()["status"]["phase"] == "Ready"
        assert (len(inside.items(DEPLOYMENT)), inside.items(POD)) == (1, pods)
        assert system.get("priorityclass", "quantfleet-serving")
        install_chart(system.instance)
