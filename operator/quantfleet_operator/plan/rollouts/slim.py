"""The fields that plans read, and no others. Heartbeats change none of them."""

from collections.abc import Mapping
from typing import Any

from quantfleet_api import GROUP
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.rollouts.nodes import required_terms

RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"


def _pick(source: Mapping[str, Any] | None, *keys: str) -> KubeObject:
    return {key: source[key] for key in keys if key in source} if source else {}


def _ours(entries: Mapping[str, str] | None) -> dict[str, str]:
    return {k: v for k, v in (entries or {}).items() if k.startswith(f"{GROUP}/") or k == RESTARTED_AT}


def _metadata(obj: Mapping[str, Any]) -> KubeObject:
    metadata = obj.get("metadata") or {}
    return {
        **_pick(metadata, "name", "creationTimestamp", "deletionTimestamp"),
        "labels": _ours(metadata.get("labels")),
        "annotations": _ours(metadata.get("annotations")),
    }


def _conditions(status: Mapping[str, Any], types: tuple[str, ...], *keys: str) -> list[KubeObject]:
    return [_pick(c, "type", "status", *keys) for c in status.get("conditions") or () if c["type"] in types]


def slim_node(obj: Mapping[str, Any]) -> KubeObject:
    spec, status = obj.get("spec") or {}, obj.get("status") or {}
    taints = [_pick(taint, "key", "value", "effect") for taint in spec.get("taints") or ()]
    return {
        "metadata": _pick(obj["metadata"], "name", "labels"),
        "spec": {**_pick(spec, "unschedulable"), "taints": taints},
        "status": _pick(status, "allocatable"),
    }


def _container(status: Mapping[str, Any]) -> KubeObject:
    slim = _pick(status, "restartCount")
    for which in ("state", "lastState"):
        states = _pick(status.get(which), "waiting", "terminated")
        slim[which] = {
            name: _pick(s, "reason", "message", "exitCode", "finishedAt") for name, s in states.items()
        }
    return slim


def _whereabouts(spec: Mapping[str, Any]) -> KubeObject:
    """Until it is scheduled, a DaemonSet's pod names its node only in its affinity."""
    if spec.get("nodeName"):
        return {"nodeName": spec["nodeName"]}
    fields = [field for term in required_terms(dict(spec)) for field in term.get("matchFields", ())]
    names = [name for field in fields for name in field.get("values", ())]
    return _pick(spec, "resourceClaims") | ({"pinnedTo": names[0]} if names else {})


def slim_pod(obj: Mapping[str, Any]) -> KubeObject:
    status = obj.get("status") or {}
    return {
        "metadata": _metadata(obj),
        "spec": _whereabouts(obj.get("spec") or {}),
        "status": {
            **_pick(status, "phase", "podIP", "reason", "message"),
            "conditions": _conditions(
                status, ("Ready", "PodScheduled"), "reason", "message", "lastTransitionTime"
            ),
            **{
                key: [_container(container) for container in containers or ()]
                for key, containers in _pick(status, "initContainerStatuses", "containerStatuses").items()
            },
        },
    }


def slim_workload(obj: Mapping[str, Any]) -> KubeObject:
    spec, status = obj.get("spec") or {}, obj.get("status") or {}
    template = spec.get("template") or {}
    return {
        "metadata": _metadata(obj),
        "spec": {
            **_pick(spec, "replicas"),
            "template": {"metadata": _metadata(template), "spec": _pick(template.get("spec"), "affinity")},
        },
        "status": {
            "conditions": _conditions(status, ("ReplicaFailure",), "message"),
            # A DaemonSet has no condition for pods that are refused.
            "lacksPods": status.get("currentNumberScheduled", 0) < status.get("desiredNumberScheduled", 0),
        },
    }
