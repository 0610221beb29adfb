"""What each target's pods need: an image, and a device under the name that the nodes give it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quantfleet_api.devices import FAMILY_LABELS, LEGACY_RESOURCE, WARBOY_RESOURCES
from quantfleet_api.jobs import ArtifactSummary
from quantfleet_api.spec.root import TargetName
from quantfleet_operator.serving.contract import KubeObject
from quantfleet_operator.serving.nodes import required_terms, with_required_terms
from quantfleet_operator.settings import Images


@dataclass(frozen=True)
class Target:
    image: Callable[[Images], str]
    resources: Callable[[ArtifactSummary], Sequence[str]] = lambda _: ()
    """The devices that can run an artifact, by preference."""
    usual_resource: str | None = None
    """What pods ask for until a node advertises anything, so that a node autoscaler can act."""


def _warboy_resources(summary: ArtifactSummary) -> list[str]:
    return [name for name, size in WARBOY_RESOURCES.items() if size >= (summary.processing_elements or 2)]


TARGETS: dict[TargetName, Target] = {
    "CPU": Target(image=lambda images: images.serve),
    "Warboy": Target(lambda images: images.warboy, _warboy_resources, "furiosa.ai/warboy"),
}


def avoid_other_families(pod: KubeObject, device: str | None) -> KubeObject:
    """Only the legacy resource needs this: RNGD nodes may advertise it too."""
    if device != LEGACY_RESOURCE:
        return pod
    not_rngd = [
        {"key": key, "operator": "NotIn", "values": ["rngd", "Rngd", "RNGD"]} for key in FAMILY_LABELS
    ]
    terms = [
        {**term, "matchExpressions": [*term.get("matchExpressions", ()), *not_rngd]}
        for term in required_terms(pod) or [{}]
    ]
    return with_required_terms(pod, terms)
