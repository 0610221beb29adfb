"""What Kubernetes' own controllers leave undone for the revision that should be serving."""

from quantfleet_api.spec.serving import count_of
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.rollouts.contract import ServingInputs
from quantfleet_operator.plan.rollouts.fleet import Seen
from quantfleet_operator.plan.rollouts.health import state_of, trouble_of
from quantfleet_operator.plan.rollouts.moves import State
from quantfleet_operator.plan.rollouts.slim import RESTARTED_AT


def _unready(seen: Seen) -> list[KubeObject]:
    return [pod for pod in seen.pods if state_of(pod) is State.STARTING]


def without_device(seen: Seen) -> list[str]:
    """The kubelet never evicts these. One that still passes its self-check is left to serve."""
    if seen.group.pinned:
        return []
    return [p["metadata"]["name"] for p in _unready(seen) if p["spec"]["nodeName"] in seen.nodes.deviceless]


def failing(seen: Seen) -> list[str]:
    """New pods in their place skip the kubelet's back-off of up to five minutes."""
    return [pod["metadata"]["name"] for pod in _unready(seen) if trouble_of(pod)]


def due_for_restart(seen: Seen, inputs: ServingInputs) -> list[str]:
    """Carries out `kubectl rollout restart`, which an OnDelete DaemonSet does not.

    Always the first by name, so a stale cache asks again for the same pods, and for no others.
    """
    if not (seen.group.pinned and seen.workload):
        return []
    asked = seen.workload["spec"]["template"]["metadata"]["annotations"].get(RESTARTED_AT)
    unready = sum(r.state in (State.ABSENT, State.STARTING) for r in seen.group.replicas)
    budget = count_of(inputs.model.spec.serving.rollout.max_unavailable, seen.group.size) - unready
    stale = [pod for pod in seen.ready_pods() if pod["metadata"]["annotations"].get(RESTARTED_AT) != asked]
    return [pod["metadata"]["name"] for pod in stale[: max(budget, 0)]] if asked else []
