"""The four conditions, from one verdict, so that they never contradict each other.

kstatus, which Helm and Flux use, reads Reconciling and Stalled, and `kubectl wait` reads Ready.
At most one of the three is true.
"""

from dataclasses import dataclass
from typing import Literal

from quantfleet_api.status import Phase
from quantfleet_operator.kube.clock import timestamp_of
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.reasons import Reason

_LONGEST_MESSAGE = 3000


@dataclass(frozen=True)
class Standing:
    holds: Literal["Ready", "Reconciling", "Stalled"] | None
    phase: Phase
    reason: str
    message: str
    troubled: bool = False


def stalled(reason: str, message: str) -> Standing:
    return Standing("Stalled", "Failed", reason, message, troubled=True)


def condition(status: KubeObject, kind: str) -> KubeObject:
    return next((found for found in status.get("conditions", ()) if found["type"] == kind), {})


def with_verdict(facts: KubeObject, verdict: Standing, resource: KubeObject, now: float) -> KubeObject:
    """The whole status. It equals the resource's own for as long as nothing changes."""
    generation = resource["metadata"]["generation"]

    def stated(kind: str, holds: bool, reason: str, message: str) -> KubeObject:
        status, before = str(holds), condition(resource["status"], kind)
        return {
            "type": kind,
            "status": status,
            "reason": reason,
            "message": message[:_LONGEST_MESSAGE],
            "observedGeneration": generation,
            "lastTransitionTime": before["lastTransitionTime"]
            if before.get("status") == status
            else timestamp_of(now),
        }

    if facts.get("readyReplicas"):
        available = stated("Available", True, Reason.REPLICAS_READY.value, "the Service has ready pods")
    else:
        available = stated("Available", False, Reason.NO_READY_REPLICAS.value, "the Service has no ready pod")
    conditions = [stated("Ready", verdict.holds == "Ready", verdict.reason, verdict.message), available]
    for kind in ("Reconciling", "Stalled"):
        holds = verdict.holds == kind
        conditions.append(stated(kind, holds, verdict.reason, verdict.message if holds else ""))
    return {**facts, "observedGeneration": generation, "phase": verdict.phase, "conditions": conditions}
