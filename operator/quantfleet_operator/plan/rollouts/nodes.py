"""Which nodes a pod could run on, by the scheduler's rules. What other pods use is not known here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from kubernetes.utils.quantity import parse_quantity

from quantfleet_operator.kube.objects import KubeObject

_UNLIMITED = 10_000
_OUT_OF_TOUCH = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_CORDON = "node.kubernetes.io/unschedulable"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


@dataclass(frozen=True)
class Eligibility:
    slots: Mapping[str, int]
    """The nodes that would take a new pod, with how many each has devices for."""
    resting: frozenset[str]
    """Nodes that take no new pod for now, but where a running one may stay."""
    deviceless: frozenset[str]
    """Nodes that lack only the device."""
    devices_each: int
    """How many devices the pod asks for."""
    stock: Mapping[str, int]
    """How many devices each node in `slots` has."""
    cordoned: frozenset[str]
    """Nodes that would take the pod if they were not cordoned."""


@lru_cache(maxsize=4096)
def quantity(text: str) -> float:
    return float(parse_quantity(text))


def allocatable(node: KubeObject, resource: str) -> float:
    return quantity(str(node["status"].get("allocatable", {}).get(resource, 0)))


def eligibility(pod: KubeObject, device: str | None, nodes: Sequence[KubeObject]) -> Eligibility:
    resources = pod["containers"][0]["resources"]
    needs = {k: quantity(v) for k, v in (resources.get("limits", {}) | resources.get("requests", {})).items()}
    devices = int(needs.pop(device, 0))
    slots, stock, resting, deviceless, cordoned = {}, {}, set(), set(), set()
    for node in nodes:
        if not _selected(pod, node):
            continue
        if any(allocatable(node, resource) < amount for resource, amount in needs.items()):
            continue
        taints = [taint for taint in node["spec"].get("taints", ()) if _repels(taint, pod)]
        if any(t["effect"] == "NoExecute" and t["key"] not in _OUT_OF_TOUCH for t in taints):
            continue
        name = node["metadata"]["name"]
        owned = int(allocatable(node, device)) if device else 0
        room = owned // devices if device else _UNLIMITED
        if node["spec"].get("unschedulable"):
            if room and all(taint["key"] in (_CORDON, *_OUT_OF_TOUCH) for taint in taints):
                cordoned.add(name)
        elif not room:
            deviceless.add(name)
        elif taints:
            resting.add(name)
        else:
            slots[name], stock[name] = room, owned
    return Eligibility(slots, frozenset(resting), frozenset(deviceless), devices, stock, frozenset(cordoned))


def _repels(taint: KubeObject, pod: KubeObject) -> bool:
    if taint["effect"] == "PreferNoSchedule":
        return False
    return taint["key"] in _OUT_OF_TOUCH or not any(
        toleration.get("key", "") in ("", taint["key"])
        and toleration.get("effect", "") in ("", taint["effect"])
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
        for toleration in pod.get("tolerations", ())
    )


def required_terms(pod: KubeObject) -> list[KubeObject]:
    required = pod.get("affinity", {}).get("nodeAffinity", {}).get(REQUIRED, {})
    return list(required.get("nodeSelectorTerms", ()))


def with_required_terms(pod: KubeObject, terms: list[KubeObject]) -> KubeObject:
    affinity = pod.get("affinity", {})
    node_affinity = {**affinity.get("nodeAffinity", {}), REQUIRED: {"nodeSelectorTerms": terms}}
    return {**pod, "affinity": {**affinity, "nodeAffinity": node_affinity}}


def requiring_one_of(pod: KubeObject, ways: Sequence[Sequence[KubeObject]]) -> KubeObject:
    """Besides what the pod requires already, its node must match all expressions of one of the ways."""
    terms = [
        {**term, "matchExpressions": [*term.get("matchExpressions", ()), *way]}
        for term in required_terms(pod) or [{}]
        for way in ways
    ]
    return with_required_terms(pod, terms)


def _selected(pod: KubeObject, node: KubeObject) -> bool:
    labels = node["metadata"].get("labels") or {}
    if any(labels.get(key) != value for key, value in pod.get("nodeSelector", {}).items()):
        return False
    terms = required_terms(pod)
    return not terms or any(_matches(term, labels, node["metadata"]["name"]) for term in terms)


def _matches(term: KubeObject, labels: Mapping[str, str], name: str) -> bool:
    results = [_holds(r, labels.get(r["key"])) for r in term.get("matchExpressions", ())]
    results += [_holds(r, name) for r in term.get("matchFields", ())]
    return bool(results) and all(results)


def _holds(requirement: KubeObject, value: str | None) -> bool:
    operator: str = requirement["operator"]
    values: Sequence[str] = requirement.get("values", ())
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    try:
        difference = int(value or "") - int(values[0])
    except (ValueError, IndexError):
        return False
    return difference > 0 if operator == "Gt" else difference < 0
