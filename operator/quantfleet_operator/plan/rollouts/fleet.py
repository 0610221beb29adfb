"""Reads pods and nodes into the abstract groups that `move` works on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from quantfleet_api.devices import REVISION_LABEL
from quantfleet_operator.kube.clock import seconds_of
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.reasons import Reason
from quantfleet_operator.plan.rollouts.claims import as_request
from quantfleet_operator.plan.rollouts.contract import ServingInputs
from quantfleet_operator.plan.rollouts.health import Trouble, finished, refused_pods, state_of, trouble_of
from quantfleet_operator.plan.rollouts.hidden_failures import silent_troubles
from quantfleet_operator.plan.rollouts.memory import Allotment
from quantfleet_operator.plan.rollouts.moves import Group, Replica, State, census
from quantfleet_operator.plan.rollouts.node_list import advertised, eligible
from quantfleet_operator.plan.rollouts.nodes import Eligibility
from quantfleet_operator.plan.rollouts.revisions import Revision

PREVIEW = "preview"

_STUCK_SECONDS = 15
"""A pod that outlives its grace period by this much is on a dead node, and is not waited for."""


@dataclass(frozen=True)
class Seen:
    """One revision as it is now."""

    group: Group
    pods: Sequence[KubeObject]
    """Those that are neither stopping nor finished, by name."""
    nodes: Eligibility
    workload: KubeObject | None
    silent_trouble: Trouble | None

    def ready_pods(self) -> list[KubeObject]:
        return [pod for pod in self.pods if state_of(pod) is State.READY]

    def trouble(self, *, with_ready: bool) -> Trouble | None:
        """The gravest. A pod that is ready again after crashes counts only `with_ready`."""
        pods = [pod for pod in self.pods if with_ready or state_of(pod) is not State.READY]
        troubles = [trouble for pod in pods if (trouble := trouble_of(pod))]
        for condition in self.workload["status"]["conditions"] if self.workload else ():
            troubles.append(refused_pods(condition.get("message", "")))
        return max(
            troubles, key=lambda t: (t.fatal, t.reason != Reason.UNSCHEDULABLE), default=self.silent_trouble
        )


def preview_name(revision: str) -> str:
    """What stands for the revision in the labels of its preview."""
    return f"{revision}-{PREVIEW}"


def live_pods(pods: Sequence[KubeObject]) -> dict[str, list[KubeObject]]:
    """Those that may take traffic, by revision."""
    return {name: found for name, found in _by_revision(pods).items() if not name.endswith(PREVIEW)}


def preview_pods(pods: Sequence[KubeObject]) -> dict[str, list[KubeObject]]:
    return {name: found for name, found in _by_revision(pods).items() if name.endswith(PREVIEW)}


def _by_revision(pods: Sequence[KubeObject]) -> dict[str, list[KubeObject]]:
    by_revision: dict[str, list[KubeObject]] = {}
    for pod in sorted(pods, key=lambda pod: pod["metadata"]["name"]):
        revision = pod["metadata"]["labels"].get(REVISION_LABEL)
        if revision and not pod["metadata"].get("deletionTimestamp") and not finished(pod):
            by_revision.setdefault(revision, []).append(pod)
    return by_revision


def any_stopping(inputs: ServingInputs) -> bool:
    """A stopping pod holds its device until its containers have ended."""
    return any(
        inputs.now < seconds_of(deadline) + _STUCK_SECONDS
        for pod in inputs.pods
        if (deadline := pod["metadata"].get("deletionTimestamp")) and not finished(pod)
    )


def observe(allotment: Allotment, count: int, pods: Sequence[KubeObject], inputs: ServingInputs) -> Seen:
    revision = allotment.revision
    nodes = _eligible(revision, inputs)
    found = sorted((_replica(pod, nodes) for pod in pods), key=lambda replica: replica.state)
    if revision.every_node:
        by_node = {replica.node: replica for replica in found}
        replicas = [by_node.get(n) or Replica(State.ABSENT, n) for n in allotment.nodes if n in nodes.slots]
        size, shrinking = len(nodes.slots), bool(by_node.keys() - allotment.nodes)
    else:
        replicas = (found[::-1] + [Replica(State.ABSENT)] * allotment.replicas)[: allotment.replicas]
        size, shrinking = count, len(found) > allotment.replicas
    group = Group(
        revision.name,
        replicas,
        size,
        nodes.slots,
        revision.every_node,
        revision.device,
        shrinking,
        nodes.devices_each,
        nodes.stock,
    )
    workloads = (w for w in inputs.workloads if w["metadata"]["labels"].get(REVISION_LABEL) == revision.name)
    return Seen(group, pods, nodes, next(workloads, None), next(silent_troubles(revision.name, inputs), None))


def _eligible(revision: Revision, inputs: ServingInputs) -> Eligibility:
    pod, device = revision.template["spec"], revision.device
    if not (revision.claim and device):
        return eligible(pod, device, inputs.nodes)
    nodes = eligible(as_request(pod, device, revision.claim), device, inputs.nodes)
    if inputs.slices_unreadable:
        # Devices that cannot be seen are not lost, so their pods stay.
        return replace(nodes, resting=nodes.resting | nodes.deviceless, deviceless=frozenset())
    return nodes


def _replica(pod: KubeObject, nodes: Eligibility) -> Replica:
    state, node = state_of(pod), pod["spec"].get("nodeName") or pod["spec"].get("pinnedTo")
    if state is State.STARTING and node not in nodes.slots:
        # Its node is dead or has lost its device, so it holds no room that another pod could use.
        state = State.ABSENT
    return Replica(state, node, pod["metadata"]["name"], state is State.STARTING and bool(trouble_of(pod)))


def awaits_device(seen: Seen, inputs: ServingInputs) -> bool:
    """Whether it is for want of an NPU, and not through its selectors alone, that no node is eligible."""
    if seen.group.nodes or not seen.group.device:
        return False
    return bool(seen.nodes.deviceless) or not advertised(seen.group.device, inputs.nodes)


def placed(groups: Sequence[Group]) -> int:
    return census(groups, (replica for group in groups for replica in group.replicas if replica.placed))


def capacity(groups: Sequence[Group]) -> int:
    """How many replicas the nodes could hold, if nothing else used their devices."""
    room: Mapping[str, int] = Counter(r.node or "" for group in groups for r in group.replicas if r.placed)
    for group in groups:
        larger = {node: count for node, count in room.items() if count > group.nodes.get(node, 0)}
        room = {**group.nodes, **larger}
    return sum(room.values())
