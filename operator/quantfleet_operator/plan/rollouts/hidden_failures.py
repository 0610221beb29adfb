"""Troubles that no living pod and no workload shows in its status."""

import re
from collections.abc import Iterator, Sequence

from quantfleet_api.devices import REVISION_LABEL
from quantfleet_operator.kube.clock import seconds_of
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.reasons import Reason
from quantfleet_operator.plan.rollouts.contract import ServingInputs
from quantfleet_operator.plan.rollouts.health import Trouble, finished, refused_pods

TELLING_EVENTS = (
    "FailedCreate",
    "FailedMount",
    "FailedCreatePodSandBox",
    "FailedResourceClaimCreation",
    "FailedPrepareDynamicResources",
)
_CREATING_SECONDS = 10
_RECENT_SECONDS = 600
"""Failed pods linger, and an old one says nothing about today's."""


def silent_objects(workloads: Sequence[KubeObject], pods: Sequence[KubeObject], now: float) -> list[str]:
    """Those whose Events the next plan needs, by name: DaemonSets that lack pods, and a pod per revision."""
    slow = {_revision(pod): pod["metadata"]["name"] for pod in pods if _slow_to_create(pod, now)}
    return [*(w["metadata"]["name"] for w in workloads if w["status"].get("lacksPods")), *slow.values()]


def silent_troubles(revision: str, inputs: ServingInputs) -> Iterator[Trouble]:
    for workload in inputs.workloads:
        if _revision(workload) == revision and (why := inputs.warnings.get(workload["metadata"]["name"])):
            # Each try names another pod, which would make status change for ever.
            why = re.sub(r'^.*?[pP]ods? "[^"]*" is (forbidden|invalid): ', "", why)
            yield refused_pods(f"the cluster refuses its pods: {why}")
    for pod in inputs.pods:
        name, status = pod["metadata"]["name"], pod["status"]
        if _revision(pod) != revision:
            continue
        if why := inputs.warnings.get(name):
            yield Trouble(Reason.CONTAINER_NOT_STARTED, f"pod {name} cannot start: {why}")
        elif finished(pod) and "reason" in status and _age(pod, inputs.now) < _RECENT_SECONDS:
            why = f"{status['reason']}: {status.get('message', '')}".rstrip(": ")
            yield Trouble(
                Reason.PODS_REFUSED, f"node {pod['spec'].get('nodeName')} turned a pod away ({why})"
            )


def _revision(obj: KubeObject) -> str | None:
    revision: str | None = obj["metadata"]["labels"].get(REVISION_LABEL)
    return revision


def _age(pod: KubeObject, now: float) -> float:
    return now - seconds_of(pod["metadata"]["creationTimestamp"])


def _slow_to_create(pod: KubeObject, now: float) -> bool:
    waits = [c["state"].get("waiting", {}).get("reason") for c in pod["status"].get("containerStatuses", ())]
    creating = "ContainerCreating" in waits or "PodInitializing" in waits
    # The scheduler says nothing of a pod whose claim could not be made.
    creating = creating or ("resourceClaims" in pod["spec"] and not pod["status"]["conditions"])
    return creating and "deletionTimestamp" not in pod["metadata"] and _age(pod, now) >= _CREATING_SECONDS
