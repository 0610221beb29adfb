"""What `quantfleet check` decides with no cluster. tests/cluster/test_rngd_in_depth.py runs it whole."""

import onnx
import pytest

from hack import colours
from quantfleet_api.devices import LEGACY_RESOURCE, RNGD_RESOURCE
from quantfleet_api.failures import Failure
from quantfleet_api.spec.root import Spec
from quantfleet_cli.cluster.check import subjects
from quantfleet_cli.cluster.check.command import advertised_targets, must_claim
from quantfleet_cli.cluster.check.findings import npu_nodes
from quantfleet_cli.cluster.check.obstacles import Obstacle, rngd_drivers
from quantfleet_cli.cluster.npus import with_slices
from tests.operator.serving.parts import resource_slice


def node(resource, count="1", family=None):
    labels = {"beta.furiosa.ai/npu.family": family} if family else {}
    return {"metadata": {"labels": labels}, "status": {"allocatable": {"cpu": "4", resource: count}}}


@pytest.mark.parametrize(
    ("nodes", "targets"),
    [
        ([node(RNGD_RESOURCE), node("furiosa.ai/warboy")], ["Warboy", "RNGD"]),
        ([node(LEGACY_RESOURCE), node(RNGD_RESOURCE, "0")], ["Warboy"]),
        ([node(LEGACY_RESOURCE, family="Rngd")], ["RNGD"]),
        ([node(LEGACY_RESOURCE, family="renegade")], ["RNGD"]),
    ],
)
def test_each_npu_that_a_node_advertises_is_checked(nodes, targets):
    assert advertised_targets(nodes) == targets


def test_a_cluster_with_no_npu_does_not_pass():
    with pytest.raises(Failure, match="no node advertises"):
        advertised_targets([node("nvidia.com/gpu")])


def test_real_devices_get_a_listed_size_and_every_subject_fits_a_config_map():
    real = subjects.rngd("data", simulated=False, model=None, data=None, kernels="s3://k/a.fxb")
    assert not Spec.model_validate(real.spec).rngd.allow_nearest_entry
    for subject in (real, subjects.warboy("data")):
        assert Spec.model_validate(subject.spec).sources()
        assert 50_000 < sum(map(len, subject.files.values())) < 2**20


def test_the_kept_model_is_the_one_that_its_script_writes():
    assert onnx.printer.to_text(onnx.load(colours.FILE)) == onnx.printer.to_text(colours.model())


def test_like_nodes_share_a_line_of_the_report_and_none_is_named():
    nodes = [node(LEGACY_RESOURCE, family="warboy") for _ in range(3)] + [node("nvidia.com/gpu")]
    for number, each in enumerate(nodes):
        each["metadata"]["labels"]["kubernetes.io/hostname"] = f"host-{number}"
        each["status"]["nodeInfo"] = {"kernelVersion": "6.8.0", "machineID": str(number)}
    nodes[2]["metadata"]["labels"]["beta.furiosa.ai/driver.version"] = "1.9.2"
    assert npu_nodes(nodes) == [
        "2 with beta.furiosa.ai/npu=1, beta.furiosa.ai/npu.family=warboy, 6.8.0",
        "1 with beta.furiosa.ai/driver.version=1.9.2, beta.furiosa.ai/npu=1, "
        "beta.furiosa.ai/npu.family=warboy, 6.8.0",
    ]


def with_driver(major, minor):
    labels = {"furiosa.ai/npu.driver.version.major": major, "furiosa.ai/npu.driver.version.minor": minor}
    return node(RNGD_RESOURCE) | {"metadata": {"labels": labels}}


def test_old_drivers_stop_the_check_only_if_no_other_node_could_serve():
    old = [with_driver("2025", "9"), with_driver("2026", "3")]
    with pytest.raises(Obstacle, match=r"older than 2026\.4"):
        rngd_drivers([*old, node("furiosa.ai/warboy")])
    for usable in (with_driver("2026", "10"), with_driver("2027", "0"), node(RNGD_RESOURCE)):
        assert rngd_drivers([*old, usable]).startswith("2 of 3")


@pytest.mark.parametrize("nodes", [[], [node(RNGD_RESOURCE)]])
def test_drivers_that_no_label_names_neither_pass_nor_stop_the_check(nodes):
    with pytest.raises(Failure, match="feature discovery") as caught:
        rngd_drivers(nodes)
    assert not isinstance(caught.value, Obstacle)


def through_dra(found, *architectures):
    named = {
        "metadata": {**found["metadata"], "name": "a"},
        "status": {"nodeInfo": {"kernelVersion": "6.8.0"}},
    }
    return with_slices([named], [resource_slice("a", *architectures)])[0]


def test_npus_of_the_dra_driver_are_checked_and_claimed_unless_a_plugin_has_them_too():
    nodes = [through_dra(node(RNGD_RESOURCE), "rngd", "rngd", "warboy"), node("furiosa.ai/warboy")]
    assert advertised_targets(nodes[:1]) == ["Warboy", "RNGD"]
    assert [must_claim(target, nodes) for target in ("Warboy", "RNGD")] == [False, True]
    assert not must_claim("RNGD", [])
    assert npu_nodes(nodes[:1]) == ["1 with npu.furiosa.ai:rngd=2, npu.furiosa.ai:warboy=1, 6.8.0"]


def test_an_old_driver_is_seen_however_the_node_offers_its_rngd():
    old, legacy = with_driver("2026", "3"), node(LEGACY_RESOURCE, family="rngd")
    legacy["metadata"]["labels"] |= old["metadata"]["labels"]
    for found in (through_dra(old, "rngd"), legacy):
        with pytest.raises(Obstacle, match="older than"):
            rngd_drivers([found])
