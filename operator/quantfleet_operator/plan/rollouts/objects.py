"""The Service, the disruption budget and one workload per revision."""

from collections.abc import Sequence

from quantfleet_api.resource import QuantizedModel
from quantfleet_api.spec.serving import count_of
from quantfleet_operator.kube.naming import (
    child_metadata,
    child_name,
    service_name,
    serving_labels,
    sorted_json,
)
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.rollouts.memory import (
    NO_NODE,
    REVISION_ANNOTATION,
    STABLE_ANNOTATION,
    VERDICT_ANNOTATION,
    Allotment,
    Memory,
)
from quantfleet_operator.plan.rollouts.nodes import with_required_terms
from quantfleet_operator.plan.rollouts.template import revision_labels


def url(model: QuantizedModel) -> str:
    return f"http://{service_name(model)}.{model.metadata.namespace}.svc:{model.spec.serving.service.port}"


def service(model: QuantizedModel, allotments: Sequence[Allotment]) -> KubeObject:
    options = model.spec.serving.service
    metadata = child_metadata(model, service_name(model))
    metadata["labels"] = {**options.labels, **serving_labels(model)}
    if options.annotations:
        metadata["annotations"] = dict(options.annotations)
    containers = [c for a in allotments for c in a.revision.template["spec"]["containers"]]
    offered = {port["name"] for container in containers for port in container.get("ports", ())}
    ports = [
        {"name": name, "port": port, "targetPort": name, "protocol": "TCP"}
        for name, port in (("http", options.port), ("grpc", options.grpc_port))
        if name in offered
    ]
    spec = {"type": options.type, "selector": serving_labels(model), "ports": ports}
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}


def disruption_budget(model: QuantizedModel, written_off: int) -> KubeObject:
    """Replicas that have long had no room are `written_off`, or a drain would wait for them for ever."""
    serving = model.spec.serving
    spec = {
        "selector": {"matchLabels": serving_labels(model)},
        "maxUnavailable": count_of(serving.disruption_budget.max_unavailable, serving.replicas) + written_off,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    metadata = child_metadata(model, service_name(model))
    return {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": spec}


def workload(model: QuantizedModel, allotment: Allotment, memory: Memory) -> KubeObject:
    revision = allotment.revision
    labels = revision_labels(model, revision.name)
    annotations = {REVISION_ANNOTATION: sorted_json(revision.as_dict()).decode()}
    if revision.name == memory.stable:
        annotations[STABLE_ANNOTATION] = "true"
        if memory.verdict:
            annotations[VERDICT_ANNOTATION] = memory.verdict.as_json()
    metadata = {**child_metadata(model, child_name(model, revision.name)), "labels": labels}
    spec = _daemon_set(allotment) if revision.every_node else _deployment(model, allotment)
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet" if revision.every_node else "Deployment",
        "metadata": {**metadata, "annotations": annotations},
        "spec": {"selector": {"matchLabels": labels}, "revisionHistoryLimit": 1, **spec},
    }


def _deployment(model: QuantizedModel, allotment: Allotment) -> KubeObject:
    """The strategy paces only `kubectl rollout restart`. A surge pod would wait for a device for ever."""
    serving = model.spec.serving
    pace = {"maxSurge": 0, "maxUnavailable": count_of(serving.rollout.max_unavailable, serving.replicas)}
    return {
        "replicas": allotment.replicas,
        "strategy": {"type": "RollingUpdate", "rollingUpdate": pace},
        "template": allotment.revision.template,
    }


def _daemon_set(allotment: Allotment) -> KubeObject:
    """Names its nodes, which already satisfy the user's affinity. With OnDelete that restarts no pod."""
    template = allotment.revision.template
    # A field selector takes one value, and the hostname label need not equal the node's name.
    terms = [
        {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
        for node in allotment.nodes or [NO_NODE]
    ]
    return {
        "updateStrategy": {"type": "OnDelete"},
        "template": {**template, "spec": with_required_terms(template["spec"], terms)},
    }
