"""The Service, the disruption budget and one workload per revision."""

from collections.abc import Sequence

from quantfleet_api.resource import QuantizedModel
from quantfleet_api.server import HTTPS_PORT
from quantfleet_api.spec.serving import count_of
from quantfleet_operator.kube.encoding import sorted_json
from quantfleet_operator.kube.kinds import BUDGET, DAEMON_SET, DEPLOYMENT, SERVICE
from quantfleet_operator.kube.naming import (
    child_name,
    service_name,
    serving_labels,
)
from quantfleet_operator.kube.objects import KubeObject, child
from quantfleet_operator.plan.rollouts.memory import (
    HOLD_ANNOTATION,
    NO_NODE,
    REVISION_ANNOTATION,
    STABLE_ANNOTATION,
    VERDICT_ANNOTATION,
    Allotment,
    Memory,
)
from quantfleet_operator.plan.rollouts.nodes import with_required_terms
from quantfleet_operator.plan.rollouts.ports import offered, ports
from quantfleet_operator.plan.rollouts.revisions import Revision
from quantfleet_operator.plan.rollouts.template import revision_labels


def url(model: QuantizedModel, revision: Revision, service: str | None = None) -> str:
    host = f"{service or service_name(model)}.{model.metadata.namespace}.svc"
    if "https" in offered(revision):
        return f"https://{host}:{HTTPS_PORT}"
    return f"http://{host}:{model.spec.serving.service.port}"


def service(model: QuantizedModel, revisions: Sequence[Revision]) -> KubeObject:
    options = model.spec.serving.service
    labels = options.labels | serving_labels(model)
    exposed = ports(revisions, options.port, options.grpc_port)
    spec = {"type": options.type, "selector": serving_labels(model), "ports": exposed}
    return child(model, SERVICE, service_name(model), labels, options.annotations, spec=spec)


def disruption_budget(model: QuantizedModel, allotted: int, written_off: int) -> KubeObject:
    """Replicas that have long had no room are `written_off`, or a drain would wait for them for ever."""
    serving, budget = model.spec.serving, model.spec.serving.disruption_budget
    most = count_of(budget.max_unavailable, serving.replicas) + written_off
    if budget.min_available:
        # A budget takes only one of the two fields.
        most = min(most, max(min(allotted, serving.replicas) - budget.min_available, 0))
    spec = {
        "selector": {"matchLabels": serving_labels(model)},
        "maxUnavailable": most,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return child(model, BUDGET, service_name(model), spec=spec)


def workload(model: QuantizedModel, allotment: Allotment, memory: Memory) -> KubeObject:
    revision = allotment.revision
    labels = revision_labels(model, revision.name)
    annotations = {REVISION_ANNOTATION: sorted_json(revision.as_dict()).decode()}
    if revision.name == memory.stable:
        annotations[STABLE_ANNOTATION] = "true"
        if memory.verdict:
            annotations[VERDICT_ANNOTATION] = memory.verdict.as_json()
    if memory.hold and revision.name == memory.hold.revision:
        annotations[HOLD_ANNOTATION] = memory.hold.as_json()
    spec = {"selector": {"matchLabels": labels}, "revisionHistoryLimit": 1}
    spec |= _daemon_set(allotment) if revision.every_node else _deployment(model, allotment)
    kind = DAEMON_SET if revision.every_node else DEPLOYMENT
    return child(model, kind, child_name(model, revision.name), labels, annotations, spec=spec)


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
