"""Moves replicas toward one revision, knowing nothing of Kubernetes or of time.

Invariants of `move`:

- Only the destination and the stable revision ever gain a replica.
- A ready replica is taken away only if it is surplus, or to make room for a pod that is waiting.
- Making room never leaves fewer than `held - max_unavailable` ready, nor none unless that is allowed.
- No room is made while room made earlier is unused, so a pod that cannot start costs one pod's room.
- For a pod that takes more devices than an old one, room is made on one node and in full, or not at all.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum


class State(IntEnum):
    """In the order in which a ReplicaSet gives up its pods."""

    ABSENT = 0
    WAITING = 1
    """The scheduler has found no room."""
    STARTING = 2
    READY = 3


@dataclass(frozen=True, slots=True)
class Replica:
    state: State
    node: str | None = None
    pod: str | None = None
    failing: bool = False
    """Whether it has tried to start, and could not."""

    @property
    def placed(self) -> bool:
        return self.state >= State.STARTING

    @property
    def ready(self) -> bool:
        return self.state is State.READY


@dataclass(frozen=True, eq=False)
class Group:
    """One revision's replicas: what it was allotted, with or without a pod yet."""

    name: str
    replicas: Sequence[Replica]
    size: int
    """How many replicas it would have if it served alone."""
    nodes: Mapping[str, int]
    """How many of its pods each eligible node could hold if it were empty."""
    pinned: bool = False
    """Whether it is allotted nodes, and not a count."""
    device: str | None = None
    shrinking: bool = False
    """Whether pods that it has lost are still seen running. Growing now would count them again."""
    devices_each: int = 0
    stock: Mapping[str, int] = field(default_factory=dict)
    """How many devices each eligible node has."""

    def count(self, state: State) -> int:
        return sum(replica.state is state for replica in self.replicas)


@dataclass(frozen=True)
class Limits:
    width: int
    """How many replicas the destination should have."""
    held: int
    """How many replicas had room before any was stopped."""
    max_unavailable: int
    max_surge: int
    allow_downtime: bool
    calm: bool
    """Whether every stopped pod is gone, and the scheduler has had time to use its room."""
    canary: bool = False
    """Whether the stable revision keeps the replicas that the destination has made surplus."""
    stable_width: int = 1
    """How many it keeps in any case, unless their room is needed."""


@dataclass(frozen=True)
class Moves:
    replicas: Mapping[str, Sequence[Replica]]
    freed: Sequence[Replica] = ()
    """Stopped to make room."""
    needs_downtime: bool = False


def census(groups: Iterable[Group], replicas: Iterable[Replica]) -> int:
    """Where all is placed by node, two revisions' pods on one node stand for one replica."""
    if all(group.pinned for group in groups if group.replicas):
        return len({replica.node for replica in replicas})
    return sum(1 for _ in replicas)


def move(groups: Sequence[Group], destination: Group, stable: Group | None, limits: Limits) -> Moves:
    """`stable` is the revision to fall back to, if the destination is not yet proven."""
    if destination.size == 0 and not destination.pinned:
        return Moves({group.name: () for group in groups})
    board = _Board(groups, destination, stable, limits)
    board.widen()
    board.retire_strays()
    if stable:
        board.fit_stable(stable)
    freed, needs_downtime = board.make_room()
    return Moves({group.name: board.of[group] for group in groups}, freed, needs_downtime)


class _Board:
    def __init__(
        self, groups: Sequence[Group], destination: Group, stable: Group | None, limits: Limits
    ) -> None:
        self.destination, self.stable, self.limits = destination, stable, limits
        self.strays = [group for group in groups if group not in (destination, stable)]
        self.others = [*self.strays, *([stable] if stable else [])]
        self.size = max(destination.size, stable.size if stable else 0, 1)
        # Best first, so that cutting a list drops the pods that a ReplicaSet would.
        self.of = {g: sorted(g.replicas, key=lambda r: -r.state)[: g.size] for g in groups}
        for stray in self.strays:
            self.of[stray] = [replica for replica in stray.replicas if replica.ready]

    def all(self, groups: Iterable[Group] | None = None) -> list[Replica]:
        return [replica for group in (self.of if groups is None else groups) for replica in self.of[group]]

    def ready(self) -> int:
        return census(self.of, (replica for replica in self.all() if replica.ready))

    def grow(self, group: Group, count: int, nodes: Iterable[str]) -> None:
        if group.shrinking or count <= 0:
            return
        if group.pinned:
            taken = {replica.node for replica in self.of[group]}
            self.of[group] += [Replica(State.ABSENT, node) for node in nodes if node not in taken][:count]
        else:
            self.of[group] += [Replica(State.ABSENT)] * count

    def widen(self) -> None:
        group, width = self.destination, self.limits.width
        if self.stable and self.all(self.others):
            width = min(width, group.count(State.READY) + self.limits.max_surge)
        # First the nodes where replacing costs nothing, and last those where there may never be room.
        rank = {
            replica.node: (replica.ready, other is self.stable)
            for other in self.others
            for replica in self.of[other]
            if replica.placed
        }
        choices = group.nodes if group.pinned else ()
        nodes = sorted(choices, key=lambda node: (node not in rank, rank.get(node), node))
        self.grow(group, width - len(self.of[group]), nodes)

    def retire_strays(self) -> None:
        """Revisions that failed or were superseded serve only until something proven or newer does."""
        keepers = [group for group in self.of if group not in self.strays]
        covered = {replica.node for replica in self.all(keepers) if replica.ready}
        for stray in self.strays:
            by_node = stray.pinned and self.destination.pinned
            surplus = self.ready() - self.size
            kept = []
            for replica in self.of[stray]:
                if by_node and replica.node in covered:
                    continue
                if surplus > 0 and not (by_node and replica.node in self.destination.nodes):
                    surplus -= 1
                else:
                    kept.append(replica)
            self.of[stray] = kept

    def fit_stable(self, stable: Group) -> None:
        """The stable revision makes up the full count, and keeps a replica to compare and fall back to."""
        if not self.all(self.others):
            return
        replicas, new = self.of[stable], self.of[self.destination]
        if stable.pinned and self.destination.pinned:
            covered = {replica.node for replica in new if replica.ready}
            if not self.limits.canary:
                alone = sum(r.node not in covered for r in replicas)
                by_need = sorted(replicas, key=lambda r: r.node in covered)
                self.of[stable] = by_need[: max(alone, self.limits.stable_width)]
            allotted = {replica.node for replica in self.all()}
            self.grow(stable, stable.size, sorted(stable.nodes.keys() - allotted))
            return
        rest = self.size - sum(r.ready for r in self.all([self.destination, *self.strays]))
        if not self.limits.canary:
            del replicas[max(rest, self.limits.stable_width) :]
        # More pods of the stable revision would race the destination's for the same room.
        contended = self.shares_room(stable) and not stable.nodes.keys().isdisjoint(self.destination.nodes)
        if not contended or all(replica.placed for replica in new):
            self.grow(stable, min(rest, stable.size) - len(replicas), sorted(stable.nodes))

    def shares_room(self, group: Group) -> bool:
        return self.destination.device in (None, group.device)

    def make_room(self) -> tuple[list[Replica], bool]:
        waiting = [replica for replica in self.of[self.destination] if replica.state is State.WAITING]
        wanted = {r.node for r in waiting} if self.destination.pinned else set(self.destination.nodes)
        in_the_way = [
            (group, replica)
            for group in self.others
            if self.shares_room(group)
            for replica in self.of[group]
            if replica.placed and replica.node in wanted
        ]
        if not (waiting and in_the_way and self.limits.calm):
            return [], False
        unused = self.limits.held - census(self.of, (r for r in self.all() if r.placed))
        # Starting pods count against the budget too: any of them may be ready by now.
        need = min(len(waiting), self.limits.max_unavailable) - max(unused, 0)
        larger = any(group.devices_each < self.destination.devices_each for group, _ in in_the_way)
        if larger and not self.destination.pinned:
            return self.make_larger_room(in_the_way, max(unused, 0))
        ready = self.ready()
        floor = self.limits.held - self.limits.max_unavailable
        freed: list[Replica] = []
        for group, replica in sorted(in_the_way, key=lambda pair: (pair[1].ready, not pair[1].failing)):
            if len(freed) >= need or (replica.ready and ready <= floor):
                break
            if not self.limits.allow_downtime and self.is_last(replica, ready):
                return freed, not freed and unused <= 0
            if replica.node in wanted:
                self.give_up(group, replica)
                freed.append(replica)
                ready -= replica.ready
                if self.destination.pinned:
                    wanted.discard(replica.node)
        return freed, False

    def make_larger_room(
        self, in_the_way: list[tuple[Group, Replica]], unused: int
    ) -> tuple[list[Replica], bool]:
        new = self.destination
        missing: dict[str | None, int] = {node: new.devices_each - count for node, count in new.stock.items()}
        for group in filter(self.shares_room, self.of):
            for replica in self.of[group]:
                if replica.placed and replica.node in missing:
                    missing[replica.node] += group.devices_each
        if unused and min(missing.values()) <= 0:
            return [], False
        by_node: dict[str | None, list[tuple[Group, Replica]]] = {}
        for group, replica in sorted(in_the_way, key=lambda pair: (pair[1].ready, not pair[1].failing)):
            # Where nothing seems to be missing, other pods hold devices. One replica may still be enough.
            if missing[replica.node] > 0 or replica.node not in by_node:
                by_node.setdefault(replica.node, []).append((group, replica))
                missing[replica.node] -= group.devices_each
        enough = [pairs for node, pairs in by_node.items() if missing[node] <= 0]
        chosen = min(enough, key=lambda pairs: (len(pairs), sum(r.ready for _, r in pairs)), default=[])
        freed = [replica for _, replica in chosen]
        lost, budget = sum(replica.ready for replica in freed), self.limits.max_unavailable
        if len(freed) + unused > budget or (lost and self.ready() - lost < self.limits.held - budget):
            return [], False
        sound = [r for r in self.all(self.others) if r.placed and not r.failing]
        down = self.ready() == lost and (lost > 0 or (bool(sound) and set(sound) <= set(freed)))
        if down and not self.limits.allow_downtime:
            return [], not unused
        for group, replica in chosen:
            self.give_up(group, replica)
        return freed, False

    def is_last(self, replica: Replica, ready: int) -> bool:
        """Whether the model is down without it. One that is merely restarting will serve again."""
        if replica.ready or ready:
            return replica.ready and ready == 1
        return [r for r in self.all(self.others) if r.placed and not r.failing] == [replica]

    def give_up(self, group: Group, replica: Replica) -> None:
        self.of[group].remove(replica)
        # A pod without a node would take the room, or be the one that its ReplicaSet gives up.
        for other in self.others:
            if not other.pinned:
                self.of[other] = [r for r in self.of[other] if r.placed]
