"""The trial of a new revision beside the stable one: its pods, its metrics and its deadline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from quantfleet_api.server import HTTP_PORT, METRICS_PATH
from quantfleet_operator.plan.reasons import Event, Reason
from quantfleet_operator.plan.rollouts import analysis
from quantfleet_operator.plan.rollouts.contract import Notice, ServingInputs
from quantfleet_operator.plan.rollouts.fleet import Seen
from quantfleet_operator.plan.rollouts.health import Trouble
from quantfleet_operator.plan.rollouts.memory import Memory
from quantfleet_operator.plan.rollouts.moves import Group
from quantfleet_operator.plan.rollouts.routes import live_weights
from quantfleet_operator.plan.rollouts.steps import Progress, advance, step_reached, width
from quantfleet_operator.plan.rollouts.summary import coarse_steps
from quantfleet_operator.plan.rollouts.targets import rollout_policy

_SAMPLE = 8
"""Pods scraped of each revision, however large the fleet."""


@dataclass(frozen=True)
class Finding:
    passed: bool = False
    failure: Trouble | None = None
    notices: Sequence[Notice] = ()


def scrape_targets(seen: Seen) -> dict[str, str]:
    addresses = {pod["metadata"]["name"]: pod["status"].get("podIP") for pod in seen.ready_pods()}
    return {
        name: f"http://{f'[{ip}]' if ':' in ip else ip}:{HTTP_PORT}{METRICS_PATH}"
        for name, ip in list(addresses.items())[:_SAMPLE]
        if ip
    }


def _counts(seen: Seen, pages: Mapping[str, str]) -> dict[str, analysis.Counts]:
    names = [pod["metadata"]["name"] for pod in seen.pods]
    return {name: counts for name in names if name in pages and (counts := analysis.parse(pages[name]))}


def examine(
    memory: Memory, new: Seen, stable: Seen, old: Sequence[Group], inputs: ServingInputs, *, returning: bool
) -> Finding:
    """Brings `memory.progress` and `memory.marks` up to date.

    A revision that is `returning` was stable before, and is not compared with the one that it leaves.
    """
    name, policy = new.group.name, rollout_policy(inputs.model.spec)
    notices = []
    if memory.progress is None:
        memory.progress, memory.marks = Progress(revision=name, moved_at=inputs.now, seen_at=inputs.now), {}
        notices.append(Notice(Event.ROLLOUT_STARTED, f"Revision {name} starts beside {stable.group.name}"))
        if coarse := not memory.hold and coarse_steps(inputs, new.group.size):
            notices.append(Notice(Event.STEP_TOO_SMALL, coarse, warning=True))
    if memory.hold or not any(group.replicas for group in old):
        # An undo takes no steps. With nothing to protect, a lone canary would only carry all the traffic.
        memory.progress = memory.progress.but(percent=100)

    if not new.group.replicas and new.pods:
        return Finding(notices=notices)  # Those are an earlier try's, and about to go.
    trouble = new.trouble(with_ready=True)
    if trouble and trouble.fatal:
        return Finding(failure=trouble)

    pages = {} if returning else inputs.metrics
    after, before = _counts(new, pages), _counts(stable, pages)
    if before:
        memory.marks = {pod: memory.marks.get(pod, counts) for pod, counts in before.items()}
    usual = analysis.baseline(before, memory.marks, policy.analysis)
    if worse := analysis.judge(analysis.total(after.values()), usual, policy.analysis):
        return Finding(failure=Trouble(*worse))

    reached = step_reached(memory.progress, new.group, old, memory.held or 0)
    measured, weights = returning or bool(after), live_weights(inputs)
    unrouted = reached and weights is not None and name not in weights
    memory.progress, outcome = advance(
        memory.progress,
        new.group,
        policy,
        inputs.now,
        reached=reached and not unrouted,
        measured=measured,
        weighted=weights is not None,
    )
    if outcome == "Overdue":
        return Finding(failure=_overdue(new, trouble, policy.deadline_seconds, unrouted=unrouted))
    if outcome in ("Widened", "Complete") and not measured:
        blind = f"The metrics of revision {name} cannot be read on port {HTTP_PORT}; going on without them"
        notices.append(Notice(Event.METRICS_UNREACHABLE, blind, warning=True))
    if outcome in ("Widened", "Complete") and after:
        notices += analysis.cautions(name, analysis.total(after.values()), usual, policy.analysis)
    if outcome == "Widened":
        count = width(memory.progress.percent, new.group.size)
        notices.append(
            Notice(Event.ROLLOUT_WIDENED, f"Revision {name} widens to {count} of {new.group.size}")
        )
    return Finding(passed=outcome == "Complete", notices=notices)


def _overdue(new: Seen, trouble: Trouble | None, seconds: int, *, unrouted: bool) -> Trouble:
    late = f"it made no progress for {seconds} s (serving.rollout.deadlineSeconds)"
    if unrouted:
        late += ": its HTTPRoute could not be changed, and the resource's Events say why"
    elif new.workload is None and new.group.replicas:
        late += ": its workload was never created, and the resource's Events say why"
    return Trouble(Reason.DEADLINE_EXCEEDED, f"{late}: {trouble.message}" if trouble else late)
