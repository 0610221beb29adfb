"""A revision that awaits approval: one pod of its own Deployment, behind a Service of its own.

Its labels match neither the model's Service nor a route's, so no order of writes can give it traffic.
"""

from quantfleet_api import APPROVE_ANNOTATION
from quantfleet_api.devices import REVISION_LABEL
from quantfleet_api.resource import QuantizedModel
from quantfleet_operator.kube.kinds import DEPLOYMENT, SERVICE
from quantfleet_operator.kube.naming import COMPONENT_LABEL, child_name, owned_labels
from quantfleet_operator.kube.objects import KubeObject, child
from quantfleet_operator.plan.reasons import Reason
from quantfleet_operator.plan.rollouts import objects
from quantfleet_operator.plan.rollouts.contract import ServingInputs
from quantfleet_operator.plan.rollouts.fleet import PREVIEW, Seen, observe, preview_name, preview_pods
from quantfleet_operator.plan.rollouts.memory import Allotment, Memory
from quantfleet_operator.plan.rollouts.moves import State
from quantfleet_operator.plan.rollouts.ports import ports
from quantfleet_operator.plan.rollouts.revisions import Revision
from quantfleet_operator.plan.rollouts.summary import Summary


def needed(revision: Revision, memory: Memory, inputs: ServingInputs) -> bool:
    """What has served, or takes traffic already, is approved."""
    model = inputs.model
    if model.spec.serving.rollout.approval != "Manual" or memory.stable is None:
        return False
    approved = model.metadata.annotations.get(APPROVE_ANNOTATION, "").strip()
    return revision.name not in (approved, memory.stable, memory.destination, *memory.retired)


def look(preview: Allotment, inputs: ServingInputs) -> Seen:
    name = preview_name(preview.revision.name)
    revision = preview.revision.model_copy(update={"name": name, "every_node": False})
    pods = preview_pods(inputs.pods).get(name, ())
    return observe(Allotment(revision=revision, replicas=preview.replicas), 1, pods, inputs)


def replicas(seen: Seen, stable: Seen) -> int:
    """None at zero replicas, nor while a replica that takes traffic waits for room that it could have."""
    group = stable.group
    if group.size == 0 and not group.pinned:
        return 0
    waiting = [replica for replica in group.replicas if replica.state is State.WAITING]
    if not waiting or group.device not in (None, seen.group.device):
        return 1
    wanted = {replica.node for replica in waiting} if group.pinned else group.nodes.keys()
    in_the_way = any(replica.placed and replica.node in wanted for replica in seen.group.replicas)
    return 0 if in_the_way or not seen.group.replicas else 1


def url(model: QuantizedModel, preview: Allotment) -> str:
    return objects.url(model, preview.revision, child_name(model, PREVIEW))


def objects_of(model: QuantizedModel, preview: Allotment) -> list[KubeObject]:
    revision, name = preview.revision, preview_name(preview.revision.name)
    labels = {**owned_labels(model), COMPONENT_LABEL: PREVIEW, REVISION_LABEL: name}
    metadata = revision.template["metadata"]
    template = {**revision.template, "metadata": {**metadata, "labels": metadata["labels"] | labels}}
    options = model.spec.serving.service
    service = {"selector": labels, "ports": ports([revision], options.port, options.grpc_port)}
    deployment = {
        "selector": {"matchLabels": labels},
        "replicas": preview.replicas,
        "revisionHistoryLimit": 1,
        # A second pod might wait for a device for ever.
        "strategy": {"type": "Recreate"},
        "template": template,
    }
    return [
        child(model, SERVICE, child_name(model, PREVIEW), spec=service),
        child(model, DEPLOYMENT, child_name(model, name), labels, spec=deployment),
    ]


def described(stable: Summary, preview: Allotment, inputs: ServingInputs) -> Summary:
    """`stable` is the summary of what takes traffic, whose failure matters more."""
    model, seen, name = inputs.model, look(preview, inputs), preview.revision.name
    if stable.state == "Failed":
        return Summary("Failed", stable.reason, f"{stable.message}. Revision {name} awaits approval")
    trouble, room = seen.trouble(with_ready=False), preview.revision.device or "room"
    reason = Reason.AWAITING_APPROVAL
    blind = "; its canary must still pass the self-check"
    if seen.group.count(State.READY):
        state, blind = f"has passed its self-check, and answers only at {url(model, preview)}", ""
    elif stable.reason == Reason.SCALED_TO_ZERO:
        state = "has no preview while serving.replicas is 0"
    elif not preview.replicas or seen.group.count(State.WAITING):
        state = (
            f"has no preview, because no {room} is free and no serving replica is stopped for one"
            f"{f' ({trouble.message})' if trouble else ''}. Add a node or lower serving.replicas to get one"
        )
    else:
        reason, state = Reason.STARTING_PREVIEW, f"is starting{f': {trouble.message}' if trouble else ''}"
    command = f"quantfleet approve {model.metadata.name}"
    message = f"Revision {name} {state}. It takes no traffic until `{command}`{blind}"
    return Summary(
        "Progressing", reason, message if stable.state == "Settled" else f"{message}. {stable.message}"
    )
