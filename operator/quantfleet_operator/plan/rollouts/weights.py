"""Each revision's percentage of a route's requests.

A Gateway fails the share of a backend that has no pod, and it learns of pods and of routes apart. So a
revision joins the route a moment after its first pod is ready, and leaves it before its last one stops.
"""

from collections.abc import Mapping
from dataclasses import replace

from quantfleet_operator.plan.rollouts.contract import ServingInputs
from quantfleet_operator.plan.rollouts.memory import Memory
from quantfleet_operator.plan.rollouts.moves import Group, Moves, State
from quantfleet_operator.plan.rollouts.pods import UNROUTE_SECONDS
from quantfleet_operator.plan.rollouts.routes import live_weights
from quantfleet_operator.plan.rollouts.steps import route_share

_JOIN_SECONDS = 2


class Weigher:
    def __init__(self, memory: Memory, groups: Mapping[str, Group], inputs: ServingInputs) -> None:
        self._memory, self._groups, self._inputs = memory, groups, inputs
        self._live = live_weights(inputs)
        self._ready = {name: count for name, group in groups.items() if (count := group.count(State.READY))}
        self._leaving: set[str] = set()
        unrouted = () if self._live is None else self._ready.keys() - self._live.keys()
        memory.unrouted_since = {name: memory.unrouted_since.get(name, inputs.now) for name in unrouted}

    def spare_last_pods(self, moves: Moves) -> Moves:
        """Puts off each move that would leave a revision on the route with no ready pod."""
        staying = {name for name, replicas in moves.replicas.items() if any(r.ready for r in replicas)}
        if self._live is None or not staying:
            return moves
        self._leaving = self._ready.keys() - staying
        spared = {
            name: self._groups[name].replicas
            for name in self._leaving
            if self._unrouted_for(name) < UNROUTE_SECONDS
        }
        freed = [r for r in moves.freed if not any(r in replicas for replicas in spared.values())]
        return replace(moves, replicas={**moves.replicas, **spared}, freed=freed)

    def weights(self) -> dict[str, int]:
        memory, live = self._memory, self._live or {}
        joined = {
            name: count
            for name, count in self._ready.items()
            if self._live is None or name in live or self._unrouted_for(name) >= _JOIN_SECONDS
        }
        able = {n: count for n, count in joined.items() if n not in self._leaving} or joined or self._ready
        if not able:
            return {memory.stable or memory.destination or "": 100}
        on_trial = memory.destination if memory.destination != memory.stable else None
        # It takes what the others do not: the stable revision, or else the one that has most of the traffic.
        main = max(able, key=lambda n: (n == memory.stable, n != on_trial, live.get(n, 0), able[n], n))
        pods, weights = sum(able.values()), {}
        for name in sorted(able.keys() - {main}):
            if name == on_trial:
                size, steps = self._groups[name].size, self._inputs.model.spec.serving.rollout.steps
                share = route_share(memory.progress.percent if memory.progress else 0, steps, size)
                # A step's share comes only with its pods.
                weights[name] = min(share, -(-100 * able[name] // max(min(size, pods), 1)))
            else:
                # What has failed or was superseded never gains, and loses with its pods.
                weights[name] = min(live.get(name, 0), 100 * able[name] // pods)
        weights[main] = max(100 - sum(weights.values()), 0)
        return {name: weight for name, weight in weights.items() if weight}

    def wake_after(self) -> float | None:
        waits = (
            seconds - self._unrouted_for(name)
            for name in self._memory.unrouted_since
            for seconds in (_JOIN_SECONDS, UNROUTE_SECONDS)
        )
        # The route that this plan writes is read only by the next.
        rewritten = [1.0] if self._live is not None and self._live != self.weights() else []
        return min([*(wait for wait in waits if wait > 0), *rewritten], default=None)

    def _unrouted_for(self, name: str) -> float:
        return self._inputs.now - self._memory.unrouted_since.get(name, self._inputs.now)
