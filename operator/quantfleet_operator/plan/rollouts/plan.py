"""From a resource and what exists to the serving objects that should exist.

Replicas move toward one destination: the revision that the spec asks for, or the stable one when
that has failed or is not built. A rollback is therefore a rollout like any other, under the same budget.
"""

from collections.abc import Mapping, Sequence

from quantfleet_api import REBUILD_ANNOTATION, RETRY_ANNOTATION, status
from quantfleet_api.spec.serving import count_of
from quantfleet_operator.kube.naming import serving_labels, short_hash
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.reasons import Event, Reason
from quantfleet_operator.plan.rollouts import objects, upkeep
from quantfleet_operator.plan.rollouts.contract import Notice, ServingInputs, ServingPlan
from quantfleet_operator.plan.rollouts.fleet import (
    Seen,
    any_stopping,
    awaits_device,
    capacity,
    live_pods,
    observe,
    placed,
)
from quantfleet_operator.plan.rollouts.health import state_of, unready_since
from quantfleet_operator.plan.rollouts.memory import Allotment, Memory, Rejection, recall
from quantfleet_operator.plan.rollouts.moves import Limits, Moves, State, move
from quantfleet_operator.plan.rollouts.revisions import Revision, wanted_revision
from quantfleet_operator.plan.rollouts.steps import WATCH_SECONDS, width
from quantfleet_operator.plan.rollouts.summary import Summary, refusal, summarize
from quantfleet_operator.plan.rollouts.trial import examine, scrape_targets

_CALM_SECONDS = 5
"""After a pod has gone, how long the scheduler gets to use its room."""
_FORGET_SECONDS = 60
"""After this long at rest, room that was lost is no longer a rollout's doing."""
_DEVICE_GRACE_SECONDS = 15
"""A restart of the kubelet or the device plugin hides working devices for a moment."""
_RECHECK_SECONDS = 30
_STOP_FIRST = {"controller.kubernetes.io/pod-deletion-cost": "-1"}


def plan_serving(inputs: ServingInputs) -> ServingPlan:
    pods = live_pods(inputs.pods)
    memory = recall(inputs.memory, inputs.workloads, set(pods))
    planner = _Planner(inputs, memory, pods)
    if inputs.model.spec.suspend:
        return planner.freeze()
    planner.aim()
    if memory.destination is None:
        return planner.plan(Summary("Progressing", Reason.NO_ARTIFACT, "No artifact has passed its gate yet"))
    planner.take_stock()
    planner.try_destination()
    return planner.plan(planner.move_replicas())


class _Planner:
    """The stages of one plan. Each updates `memory`, which is this plan's own copy."""

    def __init__(self, inputs: ServingInputs, memory: Memory, pods: Mapping[str, list[KubeObject]]) -> None:
        self.inputs, self.memory, self.pods = inputs, memory, pods
        self.serving, self.now = inputs.model.spec.serving, inputs.now
        if self.serving.placement == "Replicas":
            memory.replicas = self.serving.replicas
        self.was_resting = len(memory.allotments) <= 1
        self.fleet = {name: self.observe(name) for name in memory.allotments}
        self.notices: list[Notice] = []
        self.doomed: list[str] = []
        self.freed: list[str] = []
        self.wanted: Revision | None = None
        self.refusal = refusal(inputs)
        if inputs.artifact and not self.refusal:
            known = [memory.allotments[n].revision for n in (memory.stable, memory.destination) if n]
            self.wanted = wanted_revision(inputs, inputs.artifact, [r.device for r in known if r.device])

    def observe(self, name: str) -> Seen:
        return observe(
            self.memory.allotments[name], self.memory.replicas, self.pods.get(name, ()), self.inputs
        )

    @property
    def destination(self) -> Seen:
        return self.fleet[self.memory.destination or ""]

    @property
    def fallback(self) -> Seen | None:
        """The stable revision, while another is on trial."""
        stable = self.memory.stable
        return self.fleet[stable] if stable and stable != self.memory.destination else None

    def attempt(self, revision: Revision) -> str:
        """An autoscaler's edits and a suspension are no reason to try a failed revision again."""
        spec = self.inputs.model.spec.as_written()
        serving = {k: v for k, v in spec.get("serving", {}).items() if k != "replicas"}
        # A rebuild may mend the store and give the same digest, and so the same revision.
        asked = [self.memory.retry, self.inputs.model.metadata.annotations.get(REBUILD_ANNOTATION, "")]
        return short_hash([revision.name, {**spec, "serving": serving, "suspend": None}, asked])

    def condemned(self, revision: Revision) -> bool:
        return self.memory.verdict is not None and self.memory.verdict.attempt == self.attempt(revision)

    def freeze(self) -> ServingPlan:
        memory = self.memory
        memory.progress = memory.progress and memory.progress.halted()
        if self.wanted and not self.condemned(self.wanted):
            memory.verdict = None
        if self.wanted and (memory.verdict or self.wanted.name == memory.destination):
            return self.plan(summarize(memory, self.fleet, self.inputs, blocked=False))
        return self.plan(Summary("Progressing", Reason.SUSPENDED, "spec.suspend is set"))

    def aim(self) -> None:
        memory, wanted = self.memory, self.wanted
        retry = self.inputs.model.metadata.annotations.get(RETRY_ANNOTATION) or memory.retry
        if retry != memory.retry and memory.destination:
            self.doomed += upkeep.failing(self.destination)
        memory.retry = retry
        if wanted and not self.condemned(wanted):
            memory.destination, memory.verdict = wanted.name, None
            if wanted.name not in memory.allotments:
                memory.allotments[wanted.name] = Allotment(revision=wanted)
                self.fleet[wanted.name] = self.observe(wanted.name)
        else:
            memory.destination = memory.stable or memory.destination
        if memory.progress and memory.progress.revision != memory.destination:
            cancelled = f"Revision {memory.progress.revision} is no longer what the spec asks for"
            self.notices.append(Notice(Event.ROLLOUT_CANCELLED, cancelled))
            memory.progress = None

    def take_stock(self) -> None:
        memory, groups = self.memory, [seen.group for seen in self.fleet.values()]
        if any_stopping(self.inputs) or any(group.shrinking for group in groups):
            memory.calm_since = None
        elif memory.calm_since is None:
            memory.calm_since = self.now
        size = max(seen.group.size for seen in (self.destination, self.fallback) if seen)
        held = size if memory.held is None else memory.held
        if self.was_resting and self.calm_for(_FORGET_SECONDS):
            held = 0
        memory.held = min(max(held, placed(groups)), size, capacity(groups))

    def calm_for(self, seconds: float) -> bool:
        return self.memory.calm_since is not None and self.now - self.memory.calm_since >= seconds

    def try_destination(self) -> None:
        memory, new, stable = self.memory, self.destination, self.fallback
        if memory.stable is None and new.group.count(State.READY):
            self.promote()
        if not (stable and self.wanted) or (new.group.size == 0 and not new.group.pinned):
            memory.progress = None
            return
        old = [seen.group for seen in self.fleet.values() if seen is not new]
        finding = examine(memory, new, stable, old, self.inputs)
        self.notices += finding.notices
        if finding.passed:
            self.promote()
        elif failure := finding.failure:
            message = (
                f"Revision {new.group.name} was rolled back to {memory.stable}: "
                f"{failure.message.rstrip('.')}. Change the spec or run `quantfleet retry` to try again"
            )
            memory.verdict = Rejection(
                attempt=self.attempt(self.wanted), reason=failure.reason, message=message
            )
            memory.destination, memory.progress = memory.stable, None
            self.notices.append(Notice(Event.ROLLED_BACK, message, warning=True))

    def promote(self) -> None:
        self.memory.stable, self.memory.progress = self.memory.destination, None
        self.notices.append(
            Notice(Event.ROLLOUT_COMPLETED, f"Revision {self.memory.stable} is now the stable one")
        )

    def move_replicas(self) -> Summary:
        memory, policy, group = self.memory, self.serving.rollout, self.destination.group
        percent = memory.progress.percent if memory.progress else 100
        max_unavailable = count_of(policy.max_unavailable, group.size)
        limits = Limits(
            width=width(percent, group.size),
            held=memory.held or 0,
            max_unavailable=max_unavailable,
            max_surge=count_of(policy.max_surge, group.size),
            allow_downtime=policy.allow_downtime,
            calm=self.calm_for(_CALM_SECONDS),
            canary=percent == 0,
        )
        groups = [seen.group for seen in self.fleet.values()]
        moves = move(groups, group, self.fallback.group if self.fallback else None, limits)
        if memory.progress and (moves.needs_downtime or awaits_device(self.destination, self.inputs)):
            memory.progress = memory.progress.halted()
        elif memory.progress and moves.freed:
            memory.progress = memory.progress.but(moved_at=self.now)
        self.allot(moves)
        self.doomed += upkeep.without_device(self.destination)
        if len(self.fleet) == 1:
            self.doomed += upkeep.due_for_restart(self.destination, self.inputs)
        return summarize(memory, self.fleet, self.inputs, moves.needs_downtime)

    def allot(self, moves: Moves) -> None:
        memory, deviceless = self.memory, {}
        for name, seen in self.fleet.items():
            before, replicas = memory.allotments[name], moves.replicas[name]
            needed = name in (memory.stable, memory.destination)
            if sum(r.placed for r in replicas) < sum(r.placed for r in seen.group.replicas):
                memory.calm_since = None
            if not (needed or replicas or seen.pods):
                del memory.allotments[name]
            elif seen.group.pinned:
                nodes = {replica.node for replica in replicas if replica.node}
                occupied = {pod["spec"].get("nodeName") for pod in seen.pods} if needed else set()
                for node in occupied.intersection(before.nodes):
                    since = memory.deviceless_since.get(node, self.now)
                    if node in seen.nodes.deviceless and self.now - since < _DEVICE_GRACE_SECONDS:
                        deviceless[node] = since
                        nodes.add(node)
                    elif node in seen.nodes.resting:
                        nodes.add(node)
                memory.allotments[name] = Allotment(revision=before.revision, nodes=sorted(nodes))
            else:
                memory.allotments[name] = Allotment(revision=before.revision, replicas=len(replicas))
                self.freed += [r.pod for r in moves.freed if r.pod and r in seen.group.replicas]
        memory.deviceless_since = deviceless

    def plan(self, summary: Summary) -> ServingPlan:
        memory, model = self.memory, self.inputs.model
        summary = self.refusal or summary
        self.remember_history()
        pods = [pod for revision in self.pods.values() for pod in revision]
        trial = (self.destination, self.fallback) if memory.progress and memory.progress.running else ()
        stable = memory.allotments[memory.stable].revision if memory.stable else None
        revisions = [self.wanted, *(allotment.revision for allotment in memory.allotments.values())]
        return ServingPlan(
            state=summary.state,
            reason=summary.reason,
            message=summary.message,
            refused=self.refusal is not None,
            objects=self.objects(pods),
            delete_pods=sorted(set(self.doomed)),
            annotate_pods=dict.fromkeys(self.freed, _STOP_FIRST),
            memory=memory.as_dict() if memory.allotments else {},
            serving=self.describe(stable),
            attempted=self.describe(self.wanted),
            simulated=any(allotment.revision.simulated for allotment in memory.allotments.values()),
            replicas=len(pods),
            ready_replicas=sum(state_of(pod) is State.READY for pod in pods),
            selector=",".join(f"{key}={value}" for key, value in sorted(serving_labels(model).items())),
            url=objects.url(model) if memory.allotments else None,
            kept_artifacts=frozenset((*memory.history, *(r.artifact for r in revisions if r))),
            scrape={pod: url for seen in trial if seen for pod, url in scrape_targets(seen).items()},
            notices=self.notices,
            wake_after=self.wake_after(pods),
        )

    def remember_history(self) -> None:
        memory = self.memory
        if memory.progress is None:
            memory.marks = {}
        if memory.stable:
            artifacts = dict.fromkeys((memory.allotments[memory.stable].revision.artifact, *memory.history))
            memory.history = list(artifacts)[: self.serving.revision_history_limit + 1]

    def describe(self, revision: Revision | None) -> status.Revision | None:
        if revision is None:
            return None
        ready = sum(state_of(pod) is State.READY for pod in self.pods.get(revision.name, ()))
        return status.Revision(name=revision.name, artifact=revision.artifact, ready_replicas=ready)

    def objects(self, pods: Sequence[KubeObject]) -> list[KubeObject]:
        memory, model = self.memory, self.inputs.model
        if not memory.allotments:
            return []
        # The stable revision comes first, so that nothing wrong with a new one can hold it up.
        allotments = [
            memory.allotments[n] for n in sorted(memory.allotments, key=lambda n: n != memory.stable)
        ]
        result = [objects.service(model, allotments)]
        # A budget cannot count a DaemonSet's pods, and a drain does not evict them.
        if self.serving.disruption_budget.enabled and not any(a.revision.every_node for a in allotments):
            overdue = self.now - self.serving.rollout.deadline_seconds
            written_off = sum(state_of(p) is State.WAITING and unready_since(p) <= overdue for p in pods)
            result.append(objects.disruption_budget(model, written_off))
        return [*result, *(objects.workload(model, allotment, memory) for allotment in allotments)]

    def wake_after(self, pods: Sequence[KubeObject]) -> float | None:
        memory = self.memory
        if self.inputs.model.spec.suspend or not memory.allotments:
            return None
        if memory.progress and memory.progress.running:
            pause_left = (memory.progress.paused_at or 0) + self.serving.rollout.pause_seconds - self.now
            return pause_left if 0 < pause_left < WATCH_SECONDS else WATCH_SECONDS
        if memory.deviceless_since or (
            len(memory.allotments) > 1 and pods and not self.calm_for(_CALM_SECONDS)
        ):
            return WATCH_SECONDS
        unready = any(state_of(pod) is not State.READY for pod in pods)
        # Why a DaemonSet's pod is missing shows only in an Event, and Events are not watched.
        missing = any(workload["status"].get("lacksPods") for workload in self.inputs.workloads)
        return _RECHECK_SECONDS if unready or missing else None
