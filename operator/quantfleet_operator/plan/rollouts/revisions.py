"""A revision: an artifact and a pod template, built once and never again from the spec."""

from collections.abc import Collection

from quantfleet_api.resource import QuantizedModel
from quantfleet_api.schema import Record
from quantfleet_operator.kube.naming import short_hash
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.memo import remembered
from quantfleet_operator.plan.rollouts.claims import CLAIMED
from quantfleet_operator.plan.rollouts.contract import GatedArtifact, ServingInputs
from quantfleet_operator.plan.rollouts.node_list import advertised, eligible
from quantfleet_operator.plan.rollouts.targets import TARGETS
from quantfleet_operator.plan.rollouts.template import pod_claim, pod_template, trusted_keys_of
from quantfleet_operator.settings import Settings

_NO_PART_OF_A_POD = ("replicas", "service", "route", "rollout", "disruptionBudget", "revisionHistoryLimit")


class Revision(Record):
    name: str
    artifact: str
    every_node: bool = False
    device: str | None = None
    simulated: bool = False
    template: KubeObject
    claim: KubeObject | None = None
    """The spec of each pod's ResourceClaim, if that is how it gets `device`."""


@remembered
def pod_options_hash(model: QuantizedModel) -> str:
    """Unlike a revision's name, it outlasts an upgrade."""
    written = model.spec.serving.as_written()
    return short_hash({key: value for key, value in written.items() if key not in _NO_PART_OF_A_POD})


def ban(revision: Revision, settings: Settings) -> str | None:
    """Why an earlier revision's pods may not start again: they would evade what the chart now demands."""
    containers = revision.template["spec"]["containers"]
    profiles = (
        container["securityContext"].get("seccompProfile", {}).get("type") for container in containers
    )
    if "Unconfined" in profiles and not settings.allow_unconfined_seccomp:
        return "it runs unconfined, which needs the chart's rngd.allowUnconfinedSeccomp=true"
    volumes = revision.template["spec"]["volumes"]
    if any(v["secret"]["secretName"] == settings.signing_secret for v in volumes if "secret" in v):
        return f"its pods mount the Secret {settings.signing_secret}, which now holds the signing key"
    if settings.trusted_keys:
        keys = trusted_keys_of(revision.template)
        if not (keys and set(keys) <= set(settings.trusted_keys)):
            return (
                "its pods would not hold it to the chart's signing.trustedKeys; revert the manifest instead"
            )
    return None


def wanted_revision(inputs: ServingInputs, artifact: GatedArtifact, in_use: Collection[str]) -> Revision:
    """`in_use` names the devices that the revisions so far ask for."""
    return _revision(inputs.model, artifact, inputs.settings, _choose_device(inputs, artifact, in_use))


@remembered
def _revision(
    model: QuantizedModel, artifact: GatedArtifact, settings: Settings, device: str | None
) -> Revision:
    every_node = model.spec.serving.placement == "EveryNode"
    name = short_hash([pod_template(model, artifact, settings, device, "", for_name=True), every_node])
    template = pod_template(model, artifact, settings, device, name)
    return Revision(
        name=name,
        artifact=artifact.digest,
        every_node=every_node,
        device=device,
        simulated=bool(device) and settings.simulate_npus,
        template=template,
        claim=pod_claim(model, artifact),
    )


def device_choices(inputs: ServingInputs, artifact: GatedArtifact) -> list[str]:
    spec = inputs.model.spec
    if spec.serving.devices.device_class_name:
        return [CLAIMED[spec.target]]
    choices = list(TARGETS[spec.target].resources(artifact.summary))
    override = spec.serving.devices.resource_name
    return [override] if choices and override else choices


def _choose_device(inputs: ServingInputs, artifact: GatedArtifact, in_use: Collection[str]) -> str | None:
    """The name with the most room. One that is in use stays, or nodes coming and going would roll pods."""
    choices = device_choices(inputs, artifact)
    if len(choices) <= 1:
        return next(iter(choices), None)
    kept = [name for name in in_use if name in choices]
    offered = [name for name in choices if advertised(name, inputs.nodes)]
    if kept and offered in ([], kept[:1]):
        return kept[0]
    room = {}
    for name in offered:
        pod = pod_template(inputs.model, artifact, inputs.settings, name, "")["spec"]
        room[name] = sum(eligible(pod, name, inputs.nodes).slots.values())
    usable = [name for name in kept if room.get(name)] or [name for name in room if room[name]]
    if usable:
        return max(usable, key=room.__getitem__)
    return next(iter((*kept, *room)), TARGETS[inputs.model.spec.target].usual_resource)
