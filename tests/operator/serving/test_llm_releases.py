"""A language model stays with the furiosa-llm that compiled its kernels, and with drivers that suit it."""

import pytest
from pydantic import ValidationError

from quantfleet_api.devices import RNGD_RESOURCE
from quantfleet_api.jobs import LanguageModel
from quantfleet_operator.plan.rollouts.nodes import _selected
from tests.operator.serving.test_language_models import REAL, SIMULATED, pod_of
from tests.operator.serving.world import World

DIGEST = "@sha256:" + "a" * 64


def driver(major, minor):
    return {"furiosa.ai/npu.driver.version.major": major, "furiosa.ai/npu.driver.version.minor": minor}


def with_image(image):
    return REAL.model_copy(update={"images": REAL.images.model_copy(update={"furiosa_llm": image})})


class WithAffinity(World):
    """The stand-in scheduler knows only node selectors. This adds the operator's own reading of affinity."""

    def usable(self, pod, node):
        seen = {"metadata": {"name": node.name, "labels": node.labels}}
        return super().usable(pod, node) and _selected(pod.template["spec"], seen)


def serving(release, *labels, settings=REAL, **options):
    world = WithAffinity(len(labels), target="RNGD", **options)
    world.settings = settings
    for name, own in zip(list(world.nodes), labels, strict=True):
        world.change_node(name, resource=RNGD_RESOURCE, labels=own)
    return world.deliver("good-1", rngds=1, release=release).run(60)


@pytest.mark.parametrize(
    ("release", "chart", "engine"),
    [
        ("2026.4.0", "corp:5000/llm:2026.5.0", "corp:5000/llm:2026.4.0"),
        ("2026.4.0", f"llm:2026.4.1{DIGEST}", "llm:2026.4.0"),
        ("2026.5.0", "llm:2026.4.0", "llm:2026.5.0"),
        ("2026.4.0", f"llm:2026.4.0-patched{DIGEST}", None),
        ("2026.4.0", "llm:approved", None),
        ("2026.4.0", f"llm{DIGEST}", None),
        (None, "llm:2026.5.0b0", "llm:2026.4.0"),
        (None, "llm:2026.4.1", None),
    ],
)
def test_the_engine_is_of_the_artifacts_release(release, chart, engine):
    _, containers = pod_of(serving(release, {}, settings=with_image(chart)))
    assert containers["engine"]["image"] == (engine or chart)


@pytest.mark.parametrize("release", ["2026.4.0", None])
def test_a_new_furiosa_llm_in_the_chart_replaces_no_pod(release):
    world = serving(release, {}, settings=with_image("llm:2026.4.0"))
    before = world.plan.serving.name
    world.settings = with_image("llm:2026.5.0")
    assert (world.run(600).plan.serving.name, world.ready()) == (before, {"good-1": 1})


NODES = (
    {},
    driver("2025", "9"),
    driver("2026", "3"),
    driver("2026", "4"),
    driver("2026", "10"),
    driver("2027", "1"),
)


@pytest.mark.parametrize(
    ("release", "settings", "nodes"),
    [
        ("2026.4.0", REAL, [0, 3, 4, 5]),
        ("2027.0.0", REAL, [0, 5]),
        (None, REAL, range(6)),
        ("2026.4.0", SIMULATED, range(6)),
    ],
)
def test_pods_avoid_only_drivers_known_to_be_too_old(release, settings, nodes):
    world = serving(release, *NODES, settings=settings, placement="EveryNode").run(900)
    assert {pod.node for pod in world.live()} == {f"n{number}" for number in nodes}


def test_the_users_own_affinity_still_holds():
    term = {"matchExpressions": [{"key": "pool", "operator": "Exists"}]}
    affinity = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    }
    nodes = ({}, {"pool": "a"}, {"pool": "a", **driver("2026", "3")})
    world = serving("2026.4.0", *nodes, placement="EveryNode", affinity=affinity).run(900)
    assert {pod.node for pod in world.live()} == {"n1"}


@pytest.mark.parametrize("placement", ["Replicas", "EveryNode"])
def test_a_model_of_a_new_release_waits_for_its_driver_while_the_old_one_serves(placement):
    world = serving("2026.4.0", driver("2026", "4"), placement=placement)
    world.change_node("n0", devices=2)
    world.deliver("good-2", rngds=1, release="2026.5.0").run(600)
    assert (world.plan.reason, world.ready()) == ("NoEligibleNode", {"good-1": 1})
    assert "driver must be 2026.5 or later" in world.plan.message
    world.change_node("n0", labels=driver("2026", "5"))
    world.settle()
    assert world.ready() == {"good-2": 1}


def test_an_imported_artifact_cannot_choose_another_image():
    with pytest.raises(ValidationError, match="release"):
        LanguageModel(devices=1, tensor_parallel_size=8, max_model_length=128, release=f"2026.4.0{DIGEST}")


@pytest.mark.parametrize("placement", ["Replicas", "EveryNode"])
def test_a_claim_for_every_stage_goes_to_a_node_with_both_the_devices_and_the_driver(placement):
    world = WithAffinity(
        3, 4, target="RNGD", claiming=True, placement=placement, server={"pipelineParallelSize": 2}
    )
    world.settings = REAL.model_copy(update={"assigned_user_ids": True})
    world.serving["volumes"] = [{"mountPath": "/mnt/ca", "configMapName": "ca"}]
    world.change_node("n0", labels=driver("2026", "3"))
    world.change_node("n1", labels=driver("2026", "4"), devices=3)
    world.deliver("good-1", rngds=2, release="2026.4.0").settle()
    (pod,) = world.pods
    assert (pod.node, pod.claimed) == ("n2", ("rngd", 4))
    assert "--data-parallel-size=1" in pod.template["spec"]["containers"][0]["args"]
