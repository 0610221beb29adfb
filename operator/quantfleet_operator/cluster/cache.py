"""What exists, cut down to what reconciling reads, and filed under the resource that it belongs to.

Watches and the answers to our own writes both feed it, and the higher resourceVersion wins, so a
reconcile always sees the writes of the one before. Objects are kept as compact JSON, which takes far
less memory than dicts, and makes "did anything that matters change?" one comparison.
"""

import itertools
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass

from quantfleet_api import GROUP
from quantfleet_operator.builds.runs import slim_job, slim_job_pod
from quantfleet_operator.cluster.drift import body_of
from quantfleet_operator.cluster.kinds import CONFIG_MAP, JOB, MODEL, NODE, POD, WORKLOADS, Kind
from quantfleet_operator.ledger import LEDGER_KEY
from quantfleet_operator.naming import MODEL_LABEL, STAGE_LABEL, Key, model_label
from quantfleet_operator.serving.contract import KubeObject
from quantfleet_operator.serving.slim import slim_node, slim_pod, slim_workload

NODES = Key("", "")
"""Nodes belong to no resource."""

_WORTH_COMPRESSING = 3000
"""Workloads and ledgers repeat a pod template, and would be most of the memory."""
_encode = json.JSONEncoder(separators=(",", ":"), sort_keys=True, check_circular=False).encode


@dataclass(slots=True)
class Entry:
    kind: Kind
    key: Key
    name: str
    uid: str
    version: int
    owner: str | None
    """The UID of its controller."""
    packed: bytes
    tick: int
    """Orders this sighting against the start of a list."""
    accepted: str | None = None
    """A hash of the body that the API server made of our last apply."""

    def read(self) -> KubeObject:
        slim: KubeObject = json.loads(
            self.packed if self.packed.startswith(b"{") else zlib.decompress(self.packed)
        )
        return slim


def controller_of(obj: KubeObject) -> KubeObject:
    return next(
        (owner for owner in obj["metadata"].get("ownerReferences", ()) if owner.get("controller")), {}
    )


def key_of(kind: Kind, obj: KubeObject) -> Key | None:
    metadata = obj["metadata"]
    if kind is NODE:
        return NODES
    label = model_label(metadata["name"]) if kind is MODEL else metadata.get("labels", {}).get(MODEL_LABEL)
    return Key(metadata["namespace"], label) if label else None


class Cache:
    def __init__(self, on_change: Callable[[Key], None]) -> None:
        self._on_change = on_change
        self._entries: dict[Kind, dict[tuple[str, str], Entry]] = {}
        self._families: dict[Key, dict[str, Entry]] = {}
        self._nodes: list[KubeObject] | None = None
        self._ticks = itertools.count()
        # The last version of each deleted object, by UID, so that a late event cannot revive it.
        self._graves: dict[str, int] = {}
        self._older_graves: dict[str, int] = {}
        self.lost_ledgers: dict[Key, Entry] = {}
        """Deleted ledgers, until the next reconcile has put them back."""

    def tick(self) -> int:
        return next(self._ticks)

    def find(self, kind: Kind, namespace: str, name: str) -> Entry | None:
        return self._entries.get(kind, {}).get((namespace, name))

    def all(self, kind: Kind) -> list[Entry]:
        return list(self._entries.get(kind, {}).values())

    def family(self, key: Key) -> list[Entry]:
        """In an order that does not depend on when each was seen."""
        return sorted(self._families.get(key, {}).values(), key=lambda entry: entry.name)

    def nodes(self) -> list[KubeObject]:
        if self._nodes is None:
            self._nodes = [entry.read() for entry in self.family(NODES)]
        return self._nodes

    def put(self, kind: Kind, obj: KubeObject, *, rewind: bool = False) -> Entry | None:
        """`rewind` admits an older version, as a cluster restored from a backup has."""
        metadata = obj["metadata"]
        name, uid, version = metadata["name"], metadata["uid"], int(metadata["resourceVersion"])
        place = (metadata.get("namespace", ""), name)
        entries = self._entries.setdefault(kind, {})
        old = entries.get(place)
        newest = max(old.version if old else 0, self._graves.get(uid, 0), self._older_graves.get(uid, 0))
        if (version <= newest and not rewind) or (key := key_of(kind, obj)) is None:
            return old
        if old and (old.uid, old.key) != (uid, key):
            self.remove(old)
            old = None
        owner, packed = controller_of(obj).get("uid"), _packed(_slim(kind, obj))
        entry = Entry(
            kind, key, name, uid, version, owner, packed, self.tick(), old.accepted if old else None
        )
        entries[place] = self._families.setdefault(key, {})[uid] = entry
        if old is None or (old.packed, old.owner) != (packed, owner):
            self._changed(key)
        return entry

    def deleted(self, kind: Kind, obj: KubeObject) -> None:
        """For a watch's DELETED, which also means that an object lost our labels."""
        metadata = obj["metadata"]
        version = int(metadata["resourceVersion"])
        entry = self.find(kind, metadata.get("namespace", ""), metadata["name"])
        if entry and entry.uid == metadata["uid"] and entry.version <= version:
            self.remove(entry)
        self._graves[metadata["uid"]] = version

    def remove(self, entry: Entry) -> None:
        family = self._families.get(entry.key, {})
        if (current := family.pop(entry.uid, None)) is None:
            return
        del self._entries[entry.kind][entry.key.namespace, entry.name]
        self._graves[entry.uid] = current.version
        if entry.kind is CONFIG_MAP and current.owner in family:
            self.lost_ledgers[entry.key] = current
        if entry.kind is MODEL:
            self.lost_ledgers.pop(entry.key, None)
        if not family:
            del self._families[entry.key]
        self._changed(entry.key)

    def forget_old_graves(self) -> None:
        self._graves, self._older_graves = {}, self._graves

    def _changed(self, key: Key) -> None:
        if key == NODES:
            self._nodes = None
        self._on_change(key)


def _packed(slim: KubeObject) -> bytes:
    text = _encode(slim).encode()
    return zlib.compress(text, 1) if len(text) > _WORTH_COMPRESSING else text


def _slim(kind: Kind, obj: KubeObject) -> KubeObject:
    if kind is MODEL:
        return _slim_model(obj)
    if kind is NODE:
        return slim_node(obj)
    if kind is JOB:
        return slim_job(obj)
    if kind is POD:
        builds = STAGE_LABEL in obj["metadata"]["labels"]
        return {"build": slim_job_pod(obj)} if builds else {"server": slim_pod(obj)}
    if kind is CONFIG_MAP:
        return {"text": obj.get("data", {}).get(LEDGER_KEY)}
    if kind in WORKLOADS:
        return {"body": body_of(obj), "workload": {"kind": kind.name, **slim_workload(obj)}}
    return {"body": body_of(obj)}


def _slim_model(obj: KubeObject) -> KubeObject:
    metadata = obj["metadata"]
    kept = metadata.keys() & {"name", "namespace", "uid", "generation", "labels", "deletionTimestamp"}
    annotations = {k: v for k, v in metadata.get("annotations", {}).items() if k.startswith(f"{GROUP}/")}
    return {
        "apiVersion": MODEL.api_version,
        "kind": MODEL.name,
        "metadata": {**{key: metadata[key] for key in kept}, "annotations": annotations},
        "spec": obj.get("spec"),
        "status": obj.get("status", {}),
    }
