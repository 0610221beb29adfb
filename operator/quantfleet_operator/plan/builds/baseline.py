"""What a build is judged against, and when a verdict has outlived that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quantfleet_api.spec.root import Spec
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.ledger import Build
from quantfleet_operator.plan.rollouts.fleet import live_pods
from quantfleet_operator.plan.rollouts.health import state_of
from quantfleet_operator.plan.rollouts.memory import recall
from quantfleet_operator.plan.rollouts.moves import State


@dataclass(frozen=True)
class Served:
    """Digests of artifacts."""

    now: str = ""
    """Empty where nothing is serving."""
    before: Sequence[str] = ()


def served(stored: Mapping[str, Any], workloads: Sequence[KubeObject], pods: Sequence[KubeObject]) -> Served:
    """`stored` is the serving plan's memory."""
    running = live_pods(pods)
    memory = recall(stored, workloads, set(running))
    name = memory.stable
    # A first revision takes traffic from its first ready pod, before any plan has called it stable.
    if name is None and any(state_of(p) is State.READY for p in running.get(memory.destination or "", ())):
        name = memory.destination
    return Served(memory.allotments[name].revision.artifact, memory.history) if name else Served()


def outdated(build: Build, spec: Spec, artifacts: Served) -> bool:
    """Whether the verdict rests on a comparison with something other than what serves now."""
    if build.summary is None or build.baseline in (None, artifacts.now):
        return False
    if not build.passed:  # Only a comparison that was made, and that had a limit, can have refused it.
        return bool(build.baseline and spec.gate.baseline)
    # What has served is not judged again, so that the user can always go back to it.
    return bool(artifacts.now) and build.digest not in (artifacts.now, *artifacts.before)
