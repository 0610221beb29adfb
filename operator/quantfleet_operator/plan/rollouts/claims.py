"""NPUs through dynamic resource allocation, which the rest of a plan counts like a device plugin's.

What a node's ResourceSlices offer stands among its allocatable resources, under a name that none can have.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from quantfleet_api.devices import DRA_ARCHITECTURES, DRA_DRIVER
from quantfleet_api.resource import QuantizedModel
from quantfleet_operator.kube.kinds import CLAIM_TEMPLATE
from quantfleet_operator.kube.naming import child_name, short_hash
from quantfleet_operator.kube.objects import KubeObject, child

CLAIMED = {target: f"{DRA_DRIVER}:{arch}" for target, arch in DRA_ARCHITECTURES.items()}
"""The name of each target's device."""

_NAME = "npu"
_REPELLING = ("NoSchedule", "NoExecute")

Stock = Mapping[str, Mapping[str, int]]
"""How many devices of each name a node has, by the node's name."""


def offered_devices(slices: Sequence[KubeObject]) -> Iterator[tuple[str, str, tuple[str, str]]]:
    """Each one's node, name, and pool and device. As for the scheduler, a pool's latest generation counts."""
    specs = sorted((found["spec"] for found in slices), key=lambda spec: spec["pool"]["generation"])
    latest = {spec["pool"]["name"]: spec["pool"]["generation"] for spec in specs}
    for spec in specs:
        if "nodeName" not in spec or spec["pool"]["generation"] != latest[spec["pool"]["name"]]:
            continue
        for device in spec.get("devices") or ():
            attributes = device.get("attributes", {})
            arch = (attributes.get("arch") or attributes.get(f"{DRA_DRIVER}/arch", {})).get("string")
            if arch and not any(taint["effect"] in _REPELLING for taint in device.get("taints", ())):
                yield spec["nodeName"], f"{DRA_DRIVER}:{arch}", (spec["pool"]["name"], device["name"])


def stock_of(slices: Sequence[KubeObject]) -> Stock:
    stock: dict[str, Counter[str]] = {}
    for node, name, _ in offered_devices(slices):
        stock.setdefault(node, Counter())[name] += 1
    return stock


def stocked(node: KubeObject, stock: Stock) -> KubeObject:
    allocatable = {**node["status"].get("allocatable", {}), **stock.get(node["metadata"]["name"], {})}
    return {**node, "status": {"allocatable": allocatable}}


def claim_of(model: QuantizedModel, count: int) -> KubeObject:
    """The spec of each pod's ResourceClaim. The class holds every architecture."""
    arch = f"device.attributes['{DRA_DRIVER}'].arch"
    # Reading an attribute that one device lacks would fail the pod on every node.
    expression = f"has({arch}) && {arch} == '{DRA_ARCHITECTURES[model.spec.target]}'"
    wanted = {
        "deviceClassName": model.spec.serving.devices.device_class_name,
        "count": count,
        "selectors": [{"cel": {"expression": expression}}],
    }
    return {"devices": {"requests": [{"name": _NAME, "exactly": wanted}]}}


def add_claim(pod: KubeObject, model: QuantizedModel, claim: KubeObject) -> None:
    # A template's spec cannot change, so it is named after it.
    name = child_name(model, _NAME, short_hash(claim))
    pod["resourceClaims"] = [{"name": _NAME, "resourceClaimTemplateName": name}]
    pod["containers"][0]["resources"]["claims"] = [{"name": _NAME}]


def template_name(pod: KubeObject) -> str | None:
    return str(pod["resourceClaims"][0]["resourceClaimTemplateName"]) if "resourceClaims" in pod else None


def claim_template(model: QuantizedModel, name: str, claim: KubeObject) -> KubeObject:
    return child(model, CLAIM_TEMPLATE, name, spec={"spec": claim})


def as_request(pod: KubeObject, device: str, claim: KubeObject) -> KubeObject:
    """The pod as if it requested what it claims, for counting its room."""
    first, *others = pod["containers"]
    count = claim["devices"]["requests"][0]["exactly"]["count"]
    limits = {**first["resources"].get("limits", {}), device: str(count)}
    return {**pod, "containers": [{**first, "resources": {**first["resources"], "limits": limits}}, *others]}
