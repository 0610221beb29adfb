"""What a serving pod's status says: its state, and why it is not ready."""

from dataclasses import dataclass

from pydantic import ValidationError

from quantfleet_api.jobs import StageResult
from quantfleet_operator.kube.clock import seconds_of
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.conditions import condition
from quantfleet_operator.plan.reasons import Reason
from quantfleet_operator.plan.rollouts.moves import State

_CRASH_LOOP = 2
"""One exit may be the node's doing."""
_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff")
IMAGE_WAITS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
IMAGE_FIX = "check the chart's image values, and imagePullSecrets in this namespace"


@dataclass(frozen=True)
class Trouble:
    reason: str
    message: str
    fatal: bool = False
    """Whether waiting is no use."""


def finished(pod: KubeObject) -> bool:
    return pod["status"].get("phase") in ("Failed", "Succeeded")


def state_of(pod: KubeObject) -> State:
    if pod["spec"].get("nodeName"):
        return State.READY if condition(pod["status"], "Ready").get("status") == "True" else State.STARTING
    unschedulable = condition(pod["status"], "PodScheduled").get("reason") == "Unschedulable"
    return State.WAITING if unschedulable else State.ABSENT


def unready_since(pod: KubeObject) -> float:
    changed = condition(pod["status"], "Ready").get("lastTransitionTime")
    return seconds_of(changed or pod["metadata"]["creationTimestamp"])


def trouble_of(pod: KubeObject) -> Trouble | None:
    name, status, state = pod["metadata"]["name"], pod["status"], state_of(pod)
    if state is State.WAITING:
        why = condition(status, "PodScheduled").get("message", "").partition(" preemption:")[0]
        return Trouble(Reason.UNSCHEDULABLE, f"pod {name} has no room: {why.rstrip('. ')}")
    where = f"pod {name} on {pod['spec'].get('nodeName')}"
    troubles = [
        trouble
        for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
        if (trouble := _waiting(container, where) or _exit(container, where, ready=state is State.READY))
    ]
    # An engine that its probe killed says less than the sidecar that failed it.
    return max(troubles, key=lambda t: (t.fatal, t.reason != Reason.CRASH_LOOP), default=None)


def refused_pods(why: str) -> Trouble:
    """`why` is what the API server told the workload's controller."""
    if "violates PodSecurity" in why and "Unconfined" in why:
        return Trouble(
            Reason.POD_SECURITY_REFUSED,
            "furiosa-llm needs the seccomp profile Unconfined, which the namespace's Pod Security level "
            "forbids. Serve the model from a namespace labelled "
            "pod-security.kubernetes.io/enforce=privileged. The API server said: "
            + why[why.index("violates PodSecurity") :],
            fatal=True,
        )
    return Trouble(Reason.PODS_REFUSED, why)


def _waiting(container: KubeObject, where: str) -> Trouble | None:
    waiting = container["state"].get("waiting", {})
    reason = waiting.get("reason")
    if reason is None or reason in _ORDINARY_WAITS:
        return None
    message = f"{where} cannot start: {waiting.get('message', reason)}"
    if reason not in IMAGE_WAITS:
        return Trouble(Reason.CONTAINER_NOT_STARTED, message)
    return Trouble(Reason.IMAGE_UNAVAILABLE, f"{message}; {IMAGE_FIX}", fatal=reason == "InvalidImageName")


def _exit(container: KubeObject, where: str, *, ready: bool) -> Trouble | None:
    current = container["state"].get("terminated")
    ended = current or container["lastState"].get("terminated")
    if not ended or (current and ended.get("exitCode") == 0 and ended.get("reason") == "Completed"):
        return None
    exits = container.get("restartCount", 0) + (bool(current) or "waiting" in container["state"])
    result = _result(ended)
    if result.cause:
        if ready:
            return None
        return Trouble(result.cause.value, f"{where}: {result.message}", fatal=not result.cause.transient)
    if ready and exits < _CRASH_LOOP:
        return None
    reason = Reason.OUT_OF_MEMORY if ended.get("reason") == "OOMKilled" else Reason.CRASH_LOOP
    return Trouble(reason, f"{where} {_why(ended)}", fatal=exits >= _CRASH_LOOP)


def last_exit(pod: KubeObject) -> str:
    """How a container that has restarted last ended, as a phrase."""
    states = (c["lastState"] for c in pod["status"].get("containerStatuses", ()) if c.get("restartCount"))
    ends = [state["terminated"] for state in states if "terminated" in state]
    return _why(max(ends, key=lambda ended: ended.get("finishedAt") or "")) if ends else "restarted"


def _why(ended: KubeObject) -> str:
    if ended.get("reason") == "OOMKilled":
        return "ran out of memory; raise serving.resources.limits.memory"
    last_words = " ".join(_result(ended).message.split() or ended.get("message", "").split())[-300:]
    return f"exited with code {ended.get('exitCode')}" + (last_words and f": {last_words}")


def _result(ended: KubeObject) -> StageResult:
    try:
        return StageResult.model_validate_json(ended.get("message", ""))
    except ValidationError:
        return StageResult()
