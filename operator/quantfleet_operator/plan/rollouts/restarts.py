"""Restarts of the stable revision's containers, which leave no trace once the pod is ready again."""

from quantfleet_operator.kube.clock import timestamp_of
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.reasons import Event
from quantfleet_operator.plan.rollouts.contract import Notice
from quantfleet_operator.plan.rollouts.fleet import Seen
from quantfleet_operator.plan.rollouts.health import last_exit
from quantfleet_operator.plan.rollouts.memory import Memory

_NEWS_SECONDS = 24 * 3600
"""How long status warns of a restart. History keeps the count."""


def count(memory: Memory, stable: Seen, now: float) -> list[Notice]:
    """Adds those not yet counted to the stable revision's term."""
    at = next(at for at, term in enumerate(memory.terms) if term.outcome == "Serving")
    term, counted, notices = memory.terms[at], {}, []
    for pod in stable.pods:
        name = pod["metadata"]["name"]
        before = memory.restarts.get(name, 0)
        if total := max(before, _restarts(pod)):
            counted[name] = total
        if total > before:
            what = f"pod {name} on {pod['spec'].get('nodeName')} {last_exit(pod)}"
            restarts = (term.restarts or 0) + total - before
            term = term.model_copy(
                update={"restarts": restarts, "last_restart": f"{timestamp_of(now)}: {what}"}
            )
            notices.append(Notice(Event.POD_RESTARTED, f"Restart {total}: {what}", warning=True))
            memory.restarted_at = now
    memory.terms[at], memory.restarts = term, counted
    if not term.restarts or (seconds_left(memory, now) or 0) <= 0:
        memory.restarted_at = None
    return notices


def seconds_left(memory: Memory, now: float) -> float | None:
    return None if memory.restarted_at is None else memory.restarted_at + _NEWS_SECONDS - now


def warning(memory: Memory) -> str | None:
    if memory.restarted_at is None:
        return None
    term = next(term for term in memory.terms if term.outcome == "Serving")
    times = "once" if term.restarts == 1 else f"{term.restarts} times"
    return f"Pods of revision {term.revision} have restarted {times}, last seen at {term.last_restart}"


def _restarts(pod: KubeObject) -> int:
    return sum(container.get("restartCount", 0) for container in pod["status"].get("containerStatuses", ()))
