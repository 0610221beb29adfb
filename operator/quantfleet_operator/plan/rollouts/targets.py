"""What each target's pods need: an image, and devices under the name that the nodes give them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quantfleet_api.devices import (
    FAMILY_LABELS,
    LEGACY_RESOURCE,
    RNGD_RESOURCE,
    WARBOY_ELEMENTS,
    WARBOY_RESOURCES,
)
from quantfleet_api.jobs import ArtifactSummary
from quantfleet_api.spec.root import Spec, TargetName
from quantfleet_api.spec.serving import Rollout
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.rollouts.claims import CLAIMED
from quantfleet_operator.plan.rollouts.nodes import requiring_one_of
from quantfleet_operator.settings import Images


@dataclass(frozen=True)
class Target:
    image: Callable[[Images], str]
    """Of our own server."""
    resources: Callable[[ArtifactSummary], Sequence[str]] = lambda _: ()
    """The devices that can run an artifact, by preference."""
    usual_resource: str | None = None
    """What pods ask for until a node advertises anything, so that a node autoscaler can act."""
    deadline_seconds: int | None = None
    """In place of the default of `serving.rollout.deadlineSeconds`."""


def _warboy_resources(summary: ArtifactSummary) -> list[str]:
    return [name for name, size in WARBOY_RESOURCES.items() if size >= (summary.processing_elements or 2)]


TARGETS: dict[TargetName, Target] = {
    "CPU": Target(image=lambda images: images.serve),
    "Warboy": Target(lambda images: images.warboy, _warboy_resources, "furiosa.ai/warboy"),
    "RNGD": Target(
        image=lambda images: images.serve,
        resources=lambda _: (RNGD_RESOURCE, LEGACY_RESOURCE),
        usual_resource=RNGD_RESOURCE,
        # A first start pulls gigabytes of image and of weights, and then loads them.
        deadline_seconds=3600,
    ),
}


def devices_per_copy(spec: Spec, summary: ArtifactSummary) -> int:
    least = summary.language_model.devices if summary.language_model else 1
    return least * spec.serving.server.pipeline_parallel_size


def devices_per_replica(spec: Spec, summary: ArtifactSummary) -> int:
    return spec.serving.devices.per_replica or devices_per_copy(spec, summary)


def usable_devices(spec: Spec, summary: ArtifactSummary, device: str | None) -> int:
    """As the server counts them: a whole Warboy is two for a model that takes one of its elements."""
    elements = WARBOY_ELEMENTS if device == CLAIMED["Warboy"] else WARBOY_RESOURCES.get(device or "", 1)
    return devices_per_replica(spec, summary) * (elements if summary.processing_elements == 1 else 1)


def rollout_policy(spec: Spec) -> Rollout:
    policy, deadline = spec.serving.rollout, TARGETS[spec.target].deadline_seconds
    if deadline is None or policy.has("deadline_seconds"):
        return policy
    return policy.model_copy(update={"deadline_seconds": deadline})


def avoid_other_families(
    pod: KubeObject, device: str | None, target: TargetName, rngd_family: Sequence[str]
) -> KubeObject:
    """Only the legacy resource needs this. It is a Warboy, unless one of the node's labels says RNGD."""
    if device != LEGACY_RESOURCE:
        return pod
    if target == "RNGD":
        ways = [[{"key": key, "operator": "In", "values": list(rngd_family)}] for key in FAMILY_LABELS]
    else:
        ways = [[{"key": key, "operator": "NotIn", "values": list(rngd_family)} for key in FAMILY_LABELS]]
    return requiring_one_of(pod, ways)
