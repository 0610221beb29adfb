"""Which NPUs the nodes offer, through a device plugin or through Furiosa's DRA driver."""

from collections import Counter
from collections.abc import Sequence

from quantfleet_api.devices import (
    DRA_DRIVER,
    FAMILY_LABELS,
    LEGACY_RESOURCE,
    NPU_RESOURCES,
    RNGD_FAMILY,
    RNGD_RESOURCE,
    WARBOY_RESOURCES,
)
from quantfleet_api.failures import Failure
from quantfleet_cli.cluster.kubectl import Kubectl
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.rollouts.claims import CLAIMED, offered_devices, stock_of, stocked

NPU_NAMES = (*NPU_RESOURCES, *CLAIMED.values())


def read_slices(kubectl: Kubectl) -> list[KubeObject]:
    """Empty where the cluster has no such kind or the user may not list it: device plugins need neither."""
    try:
        found = kubectl.get("resourceslices.v1.resource.k8s.io", f"--field-selector=spec.driver={DRA_DRIVER}")
    except Failure:
        return []
    return list(found["items"])


def with_slices(nodes: Sequence[KubeObject], slices: Sequence[KubeObject]) -> list[KubeObject]:
    """What a node's slices offer stands among its allocatable resources, as it does for the operator."""
    stock = stock_of(slices)
    return [{**node, "status": node["status"] | stocked(node, stock)["status"]} for node in nodes]


def read_nodes(kubectl: Kubectl) -> list[KubeObject]:
    return with_slices(kubectl.get("nodes")["items"], read_slices(kubectl))


def claimed_devices(slices: Sequence[KubeObject], claims: Sequence[KubeObject]) -> Counter[tuple[str, str]]:
    """How many of the offered devices are allocated, by node and name."""
    allocations = (claim.get("status", {}).get("allocation", {}) for claim in claims)
    taken = {
        (result["pool"], result["device"])
        for allocation in allocations
        for result in allocation.get("devices", {}).get("results", ())
        if result["driver"] == DRA_DRIVER and not result.get("adminAccess")
    }
    return Counter((node, name) for node, name, identity in offered_devices(slices) if identity in taken)


def plugin_targets(node: KubeObject) -> set[str]:
    names = _offered(node)
    is_rngd = any(node["metadata"].get("labels", {}).get(label) in RNGD_FAMILY for label in FAMILY_LABELS)
    found = set()
    if RNGD_RESOURCE in names or (LEGACY_RESOURCE in names and is_rngd):
        found.add("RNGD")
    if not is_rngd and not names.isdisjoint(WARBOY_RESOURCES):
        found.add("Warboy")
    return found


def targets_of(node: KubeObject) -> set[str]:
    return plugin_targets(node) | {target for target, name in CLAIMED.items() if name in _offered(node)}


def _offered(node: KubeObject) -> set[str]:
    return {name for name, count in node["status"].get("allocatable", {}).items() if count != "0"}
