"""A resource and its children as the cache has them, at one instant."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quantfleet_operator.control.cache import Cache, Entry
from quantfleet_operator.kube.kinds import CONFIG_MAP, JOB, MODEL, POD, WORKLOADS, Kind
from quantfleet_operator.kube.naming import Key
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.ledger import LEDGER_SUFFIX
from quantfleet_operator.plan.reconcile import Observed


@dataclass(frozen=True)
class Family:
    key: Key
    resource: KubeObject
    members: Mapping[tuple[Kind, str], Entry]
    ledger: str | None
    _slims: Mapping[Kind, list[KubeObject]]
    """Of the kinds that plans read."""

    @classmethod
    def of(cls, cache: Cache, key: Key) -> "Family | None":
        entries = cache.family(key)
        model = next((entry for entry in entries if entry.kind is MODEL), None)
        if model is None:
            return None
        # A child with our labels and no owner was orphaned or restored from a backup, and is adopted.
        ours = [e for e in entries if e is not model and (e.kind is POD or e.owner in (model.uid, None))]
        ledgers = (*ours, *filter(None, [cache.lost_ledgers.get(key)]))
        ledger = next((e for e in ledgers if e.kind is CONFIG_MAP and e.name.endswith(LEDGER_SUFFIX)), None)
        members = {(entry.kind, entry.name): entry for entry in ours}
        slims = {kind: [e.read() for e in ours if e.kind is kind] for kind in (JOB, POD, *WORKLOADS)}
        return cls(key, model.read(), members, ledger.read()["text"] if ledger else None, slims)

    def slims(self, *kinds: Kind, part: str | None = None) -> list[KubeObject]:
        found = [slim for kind in kinds for slim in self._slims[kind]]
        return [slim[part] for slim in found if part in slim] if part else found

    def observed(self, nodes: list[KubeObject], now: float, **surroundings: Any) -> Observed:
        """`surroundings` are the other fields of `Observed` that no member holds."""
        return Observed(
            resource=self.resource,
            now=now,
            ledger=self.ledger,
            jobs=self.slims(JOB),
            job_pods=self.slims(POD, part="build"),
            workloads=self.slims(*WORKLOADS, part="workload"),
            pods=self.slims(POD, part="server"),
            nodes=nodes,
            **surroundings,
        )
