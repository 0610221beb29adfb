"""Reads the Events that alone tell why pods are missing or do not start."""

import contextlib

from quantfleet_operator.control.family import Family
from quantfleet_operator.kube.client import ApiError, Client
from quantfleet_operator.kube.kinds import DAEMON_SET, EVENT, POD, WORKLOADS
from quantfleet_operator.kube.naming import Key
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.rollouts.hidden_failures import TELLING_EVENTS, silent_objects

_FRESH_SECONDS = 15
"""The API server reads all of a namespace's Events for each list, and a large rollout reconciles often."""


class PodEvents:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._known: dict[Key, tuple[float, dict[str, str]]] = {}

    def forget(self, key: Key) -> None:
        self._known.pop(key, None)

    async def about(self, family: Family, now: float) -> dict[str, str]:
        """The latest telling Warning of each silent object, by the object's name."""
        workloads, pods = family.slims(*WORKLOADS, part="workload"), family.slims(POD, part="server")
        names = silent_objects(workloads, pods, now)
        if not names:
            self.forget(family.key)
            return {}
        read_at, found = self._known.get(family.key, (0, {}))
        if now - read_at >= _FRESH_SECONDS:
            # An explanation that cannot be had must not hold up the rollout.
            with contextlib.suppress(ApiError):
                found = {name: await self._latest(family, name) for name in names}
            self._known[family.key] = now, found
        return {name: found[name] for name in names if found.get(name)}

    async def _latest(self, family: Family, name: str) -> str:
        entry = family.members.get((DAEMON_SET, name)) or family.members[POD, name]
        events = await self.warnings(family.key.namespace, entry.uid)
        return next(
            (str(e.get("message", "")) for e in events[::-1] if e.get("reason") in TELLING_EVENTS), ""
        )

    async def warnings(self, namespace: str, uid: str) -> list[KubeObject]:
        """About one object, the oldest first."""
        events = await self._client.select(EVENT, namespace, f"involvedObject.uid={uid},type=Warning")
        return sorted(events, key=lambda event: int(event["metadata"]["resourceVersion"]))
