"""When a rollout widens, completes or gives up. Pure: the clock is an argument.

A step ends only when its replicas are ready, its pause is over and the metrics were looked at.
The deadline counts only time in which the operator was watching and the rollout could have moved.
"""

from collections.abc import Sequence
from typing import Literal

from quantfleet_api.schema import Record
from quantfleet_api.spec.serving import Rollout
from quantfleet_operator.plan.rollouts.moves import Group, State

WATCH_SECONDS = 5
"""How often a rollout under way is looked at."""
CALM_SECONDS = 5
"""After a pod has gone, how long the scheduler gets to use its room."""
_HEARTBEAT_SECONDS = 30
_BLIND_SECONDS = 15
"""How long a step waits for metrics that cannot be read, before it goes on without them."""

Outcome = Literal["Moving", "Pausing", "Widened", "Complete", "Overdue"]


class Progress(Record):
    revision: str
    percent: int = 0
    """The current step. Zero is the canary."""
    most_ready: int = 0
    moved_at: float
    paused_at: float | None = None
    blind_since: float | None = None
    seen_at: float

    def but(self, **changes: float | None) -> "Progress":
        return self.model_copy(update=changes)

    def halted(self) -> "Progress":
        """While only someone else can move it. The step's pause and deadline then start afresh."""
        return self.but(moved_at=0, seen_at=0, paused_at=None, blind_since=None)

    @property
    def running(self) -> bool:
        return self.seen_at > 0


def width(percent: int, size: int) -> int:
    return min(size, max(1, -(-size * percent // 100)))


def route_share(percent: int, steps: Sequence[int], size: int) -> int:
    """A step's percentage of a route's requests. The canary gets a pod's share, up to the first step's."""
    return percent or min((*steps, -(-100 // (size + 1))))


def step_reached(progress: Progress, new: Group, old: Sequence[Group], held: int) -> bool:
    """A fleet that had no room for every replica before the rollout need not have it afterwards."""
    ready, waiting = new.count(State.READY), new.count(State.WAITING)
    stranded = sum(r.placed and r.node not in group.nodes for group in old for r in group.replicas)
    out_of_room = waiting > 0 and ready + waiting == len(new.replicas) and ready >= held - stranded
    return ready > 0 and (ready >= width(progress.percent, new.size) or out_of_room)


def advance(
    progress: Progress,
    new: Group,
    policy: Rollout,
    now: float,
    *,
    reached: bool,
    measured: bool,
    weighted: bool = False,
) -> tuple[Progress, Outcome]:
    """Where a route is `weighted`, a step counts even if it adds no replica."""
    progress = _keep_time(progress, new.count(State.READY), now)
    if not reached:
        since = progress.moved_at
        if progress.paused_at is not None:
            since = max(since, progress.paused_at + policy.pause_seconds)
        return progress, "Overdue" if now - since >= policy.deadline_seconds else "Moving"

    paused_at = now if progress.paused_at is None else progress.paused_at
    blind_since = None if measured else now if progress.blind_since is None else progress.blind_since
    progress = progress.but(paused_at=paused_at, blind_since=blind_since)
    if now - paused_at < policy.pause_seconds:
        return progress, "Pausing"
    if blind_since is not None and now - blind_since < _BLIND_SECONDS:
        return progress, "Pausing"

    current = width(progress.percent, new.size)
    wider = [percent for percent in (*policy.steps, 100) if width(percent, new.size) > current]
    if weighted:
        share = route_share(progress.percent, policy.steps, new.size)
        wider += [percent for percent in (*policy.steps, 100) if percent > share]
    if not wider:
        return progress, "Complete"
    return progress.but(percent=min(wider), moved_at=now, paused_at=None), "Widened"


def _keep_time(progress: Progress, ready: int, now: float) -> Progress:
    unseen = now - progress.seen_at
    if unseen > 3 * _HEARTBEAT_SECONDS:
        progress = progress.but(moved_at=now, paused_at=None, blind_since=None)
    if unseen >= _HEARTBEAT_SECONDS:
        progress = progress.but(seen_at=now)
    if ready > progress.most_ready:
        progress = progress.but(most_ready=ready, moved_at=now)
    return progress
