"""From a resource and what exists to the serving objects that should exist.

Replicas move toward one destination: the revision that the spec asks for, or the stable one when
that has failed or is not built. A rollback is therefore a rollout like any other, under the same budget.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from quantfleet_api import REBUILD_ANNOTATION, RETRY_ANNOTATION
from quantfleet_api.spec.serving import count_of
from quantfleet_operator.kube.naming import short_hash
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.reasons import Event, Reason
from quantfleet_operator.plan.rollouts import history, preview, restarts, undo, upkeep
from quantfleet_operator.plan.rollouts.claims import claim_template
from quantfleet_operator.plan.rollouts.contract import Notice, ServingInputs, ServingPlan
from quantfleet_operator.plan.rollouts.fleet import (
    Seen,
    any_stopping,
    awaits_device,
    capacity,
    live_pods,
    observe,
    placed,
    preview_name,
    preview_pods,
)
from quantfleet_operator.plan.rollouts.health import Trouble
from quantfleet_operator.plan.rollouts.memory import Allotment, Memory, Rejection, recall
from quantfleet_operator.plan.rollouts.moves import Limits, Moves, State, move
from quantfleet_operator.plan.rollouts.result import result
from quantfleet_operator.plan.rollouts.revisions import Revision, wanted_revision
from quantfleet_operator.plan.rollouts.steps import CALM_SECONDS, width
from quantfleet_operator.plan.rollouts.summary import Summary, refusal, summarize
from quantfleet_operator.plan.rollouts.trial import examine, scrape_targets
from quantfleet_operator.plan.rollouts.weights import Weigher

_FORGET_SECONDS = 60
"""After this long at rest, room that was lost is no longer a rollout's doing."""
_DEVICE_GRACE_SECONDS = 15
"""A restart of the kubelet or the device plugin hides working devices for a moment."""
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
        self.earlier_claims = memory.claims()
        self.fleet = {name: self.observe(name) for name in memory.allotments}
        self.notices: list[Notice] = []
        self.doomed: list[str] = []
        self.freed: list[str] = []
        self.asked: Revision | None = None
        """The revision of the spec."""
        self.refusal = refusal(inputs)
        if inputs.artifact and not self.refusal:
            known = [memory.allotments[n].revision for n in (memory.stable, memory.destination) if n]
            known += [memory.preview.revision] if memory.preview else []
            self.asked = wanted_revision(inputs, inputs.artifact, [r.device for r in known if r.device])
        if memory.allotments and not memory.terms:
            history.record(memory, self.asked, inputs)
        self.notices += undo.follow(memory, self.asked, inputs)
        self.wanted = undo.held_revision(memory) or self.asked
        self.returning = False

    @cached_property
    def weigher(self) -> Weigher:
        return Weigher(self.memory, {name: seen.group for name, seen in self.fleet.items()}, self.inputs)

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
        asked += [self.memory.undo] if self.memory.hold else []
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
        before, memory.preview = memory.preview, None
        if wanted is None or self.condemned(wanted):
            memory.destination = memory.stable or memory.destination
        elif not memory.hold and preview.needed(wanted, memory, self.inputs):
            memory.destination, memory.verdict = memory.stable, None
            same = before and before.revision.name == wanted.name
            self.show(before if before and same else Allotment(revision=wanted))
        else:
            memory.destination, memory.verdict = wanted.name, None
            if wanted.name not in memory.allotments:
                memory.allotments[wanted.name] = Allotment(revision=wanted)
                self.fleet[wanted.name] = self.observe(wanted.name)
        if memory.progress and memory.progress.revision != memory.destination:
            why = "was undone" if memory.hold else "is no longer what the spec asks for"
            self.notices.append(Notice(Event.ROLLOUT_CANCELLED, f"Revision {memory.progress.revision} {why}"))
            memory.progress = None

    def show(self, allotment: Allotment) -> None:
        """Keeps the preview of a revision that awaits approval, unless it has failed."""
        seen, revision = preview.look(allotment, self.inputs), allotment.revision
        # With no replica, the pods are an earlier try's.
        trouble = seen.trouble(with_ready=True) if allotment.replicas else None
        if trouble and trouble.fatal:
            self.reject(revision, f"Revision {revision.name} failed in its preview", trouble)
        elif allotment.replicas or not seen.pods:
            replicas = preview.replicas(seen, self.destination)
            self.memory.preview = Allotment(revision=revision, replicas=replicas)
        else:
            self.memory.preview = allotment

    def take_stock(self) -> None:
        memory, groups = self.memory, [seen.group for seen in self.fleet.values()]
        # A preview that has just been given up still holds its device.
        shown = memory.preview and preview_name(memory.preview.revision.name)
        given_up = preview_pods(self.inputs.pods).keys() - {shown}
        if given_up or any_stopping(self.inputs) or any(group.shrinking for group in groups):
            memory.calm_since = None
        elif memory.calm_since is None:
            memory.calm_since = self.now
        size = max(seen.group.size for seen in (self.destination, self.fallback) if seen)
        held = size if memory.held is None else memory.held
        if self.was_resting and memory.calm_for(_FORGET_SECONDS, self.now):
            held = 0
        memory.held = min(max(held, placed(groups)), size, capacity(groups))

    def try_destination(self) -> None:
        memory, new, stable = self.memory, self.destination, self.fallback
        # An undo has proved itself with one ready pod: no later failure may bring back what it left.
        if (memory.stable is None or (stable and memory.hold)) and new.group.count(State.READY):
            self.promote()
            return
        if not (stable and self.wanted) or (new.group.size == 0 and not new.group.pinned):
            memory.progress = None
            return
        old = [seen.group for seen in self.fleet.values() if seen is not new]
        self.returning = history.was_stable(memory, self.wanted, self.inputs)
        finding = examine(memory, new, stable, old, self.inputs, returning=self.returning)
        self.notices += finding.notices
        if finding.passed:
            self.promote()
        elif finding.failure:
            what = f"{'The undo to revision' if memory.hold else 'Revision'} {new.group.name}"
            self.reject(self.wanted, f"{what} was rolled back to {memory.stable}", finding.failure)
            memory.destination, memory.progress = memory.stable, None

    def reject(self, revision: Revision, what: str, failure: Trouble) -> None:
        name = self.inputs.model.metadata.name
        again = f"`quantfleet undo {name} --to {revision.name}`" if self.memory.hold else "`quantfleet retry`"
        message = f"{what}: {failure.message.rstrip('.')}. Change the spec or run {again} to try again"
        self.memory.verdict = Rejection(
            attempt=self.attempt(revision), reason=failure.reason, message=message
        )
        self.notices.append(Notice(Event.ROLLED_BACK, message, warning=True))

    def promote(self) -> None:
        memory = self.memory
        if memory.stable:
            memory.retired[memory.stable] = memory.allotments[memory.stable].revision
        memory.stable, memory.progress = memory.destination, None
        self.notices.append(
            Notice(Event.ROLLOUT_COMPLETED, f"Revision {memory.stable} is now the stable one")
        )

    def move_replicas(self) -> Summary:
        memory, policy, group = self.memory, self.serving.rollout, self.destination.group
        percent = memory.progress.percent if memory.progress else 100
        max_unavailable = count_of(policy.max_unavailable, group.size)
        limits = Limits(
            width=width(percent, group.size),
            held=memory.held or 0,
            max_unavailable=max_unavailable,
            max_surge=group.size if memory.hold else count_of(policy.max_surge, group.size),
            allow_downtime=policy.allow_downtime,
            calm=memory.calm_for(CALM_SECONDS, self.now),
            canary=percent == 0,
            # What a route still sends to the stable revision needs its share of the pods.
            stable_width=max(width(100 - percent, group.size), 1) if self.serving.route else 1,
        )
        groups = [seen.group for seen in self.fleet.values()]
        moves = move(groups, group, self.fallback.group if self.fallback else None, limits)
        moves = self.weigher.spare_last_pods(moves)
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
        memory, inputs = self.memory, self.inputs
        if memory.progress is None:
            memory.marks = {}
        history.record(memory, self.asked, inputs)
        if memory.stable:
            self.notices += restarts.count(memory, self.fleet[memory.stable], self.now)
        if memory.hold and self.asked and memory.hold.revision == self.asked.name == memory.stable:
            memory.hold = None
        if memory.hold:
            others_remain = any(name != memory.destination for name in self.pods)
            summary = undo.described(summary, memory, memory.hold, others_remain)
        elif memory.preview:
            summary = preview.described(summary, memory.preview, inputs)
        judged = memory.progress and memory.progress.running and not self.returning
        trial = (self.destination, self.fallback) if judged else ()
        summary = summary if memory.hold else self.refusal or summary
        claims = memory.claims()
        reads_slices = bool(claims or self.earlier_claims or self.serving.devices.device_class_name)
        # Where slices cannot be read, templates cannot be written either.
        writable = () if inputs.slices_unreadable else claims.items()
        return replace(
            result(memory, summary, self.asked, self.fleet, self.weigher, inputs),
            refused=self.refusal is not None,
            reads_slices=reads_slices,
            claim_templates=[claim_template(inputs.model, name, claim) for name, claim in writable],
            delete_claim_templates=[name for name in self.earlier_claims if name not in claims],
            delete_pods=sorted(set(self.doomed)),
            annotate_pods=dict.fromkeys(self.freed, _STOP_FIRST),
            scrape={pod: url for seen in trial if seen for pod, url in scrape_targets(seen).items()},
            notices=self.notices,
        )
