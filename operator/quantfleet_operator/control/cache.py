"""What exists, cut down to what reconciling reads, and filed under the resource that it belongs to.

Watches and the answers to our own writes both feed it, and the higher resourceVersion wins, so a
reconcile always sees the writes of the one before. Objects are kept as compact JSON, which takes far
less memory than dicts, and makes "did anything that matters change?" one comparison.
"""

import itertools
import sys
import time
import zlib
from collections.abc import Callable, Container
from dataclasses import dataclass

import msgspec

from quantfleet_api import GROUP
from quantfleet_operator.kube.drift import body_of
from quantfleet_operator.kube.encoding import sorted_json
from quantfleet_operator.kube.kinds import CONFIG_MAP, JOB, MODEL, NODE, POD, WORKLOADS, Kind
from quantfleet_operator.kube.naming import MODEL_LABEL, STAGE_LABEL, Key, model_label
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.builds.runs import slim_job, slim_job_pod, uneventful
from quantfleet_operator.plan.ledger import LEDGER_KEY
from quantfleet_operator.plan.rollouts.node_list import NodeList
from quantfleet_operator.plan.rollouts.slim import slim_node, slim_pod, slim_workload

NODES = Key("", "")
"""Nodes belong to no resource."""

_WORTH_COMPRESSING = 3000
"""Workloads and ledgers repeat a pod template, and would be most of the memory."""
_decode = msgspec.json.Decoder().decode
_NO_GRAVE = (0, 0)
_GRAVE_SECONDS = 300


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
    fingerprint: int
    """Of the text before it was compressed."""
    tick: int
    """Orders this sighting against the start of a list."""
    accepted: str | None = None
    """A hash of the body that the API server made of our last apply."""

    def read(self) -> KubeObject:
        slim: KubeObject = _decode(self.packed if self.packed[:1] == b"{" else zlib.decompress(self.packed))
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
        self._nodes: NodeList | None = None
        self._ticks = itertools.count(1)
        # Nothing older than these may come in, so that a late event or answer revives no deleted object:
        # the version of each kind's last list, and the last version and tick of what was deleted, by UID.
        self._listed: dict[tuple[Kind, str | None], int] = {}
        self._graves: dict[str, tuple[int, int]] = {}
        self._older_graves: dict[str, tuple[int, int]] = {}
        self._graves_begun = time.monotonic()
        self.lost_ledgers: dict[Key, Entry] = {}
        """Deleted ledgers, until the next reconcile has put them back."""
        self.pod_followers: set[Key] = set()
        """Those that are woken by any change of a Job's pod, and not by its troubles alone."""
        self.closed: dict[str, set[Kind]] = {}
        """Namespaces with kinds that may not be read. Half a family would mislead, so they show none."""

    def tick(self) -> int:
        return next(self._ticks)

    def find(self, kind: Kind, namespace: str, name: str) -> Entry | None:
        return self._entries.get(kind, {}).get((namespace, name))

    def all(self, kind: Kind) -> list[Entry]:
        return list(self._entries.get(kind, {}).values())

    def family(self, key: Key) -> list[Entry]:
        """In an order that does not depend on when each was seen."""
        if key.namespace in self.closed:
            return []
        return sorted(self._families.get(key, {}).values(), key=lambda entry: entry.name)

    def nodes(self) -> NodeList:
        if self._nodes is None:
            self._nodes = NodeList(entry.read() for entry in self.family(NODES))
        return self._nodes

    def put(self, kind: Kind, obj: KubeObject, list_began: int = 0, *, news: bool = True) -> Entry | None:
        """A list overrules all that was seen before the tick at which it began, whatever the versions:
        those of a cluster restored from a backup go back. What is no `news` wakes nobody."""
        metadata = obj["metadata"]
        namespace, name, uid = metadata.get("namespace", ""), metadata["name"], metadata["uid"]
        version = int(metadata["resourceVersion"])
        entries = self._entries.setdefault(kind, {})
        old = entries.get((namespace, name))
        if old and (old.uid, old.version) == (uid, version):
            return old
        grave = self._graves.get(uid) or self._older_graves.get(uid, _NO_GRAVE)
        if grave[1] < list_began:
            self._graves.pop(uid, None)
            self._older_graves.pop(uid, None)
        elif version <= grave[0]:
            return old
        if old and old.tick > list_began and version < old.version:
            return old
        listed = self._listed.get((kind, None)) or self._listed.get((kind, namespace), 0)
        if (version <= listed and not list_began) or (key := key_of(kind, obj)) is None:
            return old
        if old and (old.uid, old.key) != (uid, key):
            self.remove(old)
            old = None
        return self._file(kind, key, obj, old, news)

    def _file(self, kind: Kind, key: Key, obj: KubeObject, old: Entry | None, news: bool) -> Entry:
        metadata, owner, slim = obj["metadata"], controller_of(obj).get("uid"), _slim(kind, obj)
        text = sorted_json(slim)
        version, fingerprint = int(metadata["resourceVersion"]), hash(text)
        if old and (old.fingerprint, old.owner) == (fingerprint, owner):
            old.version, old.tick = version, self.tick()
            return old
        # A large fleet repeats these strings a dozen times for each resource.
        key = Key(sys.intern(key.namespace), sys.intern(key.label))
        name, uid, owner = sys.intern(metadata["name"]), metadata["uid"], owner and sys.intern(owner)
        accepted = old.accepted if old else None
        entry = Entry(kind, key, name, uid, version, owner, _packed(text), fingerprint, self.tick(), accepted)
        self._entries[kind][key.namespace, name] = self._families.setdefault(key, {})[uid] = entry
        routine = kind is POD and "build" in slim and uneventful(slim["build"])
        if news and (not routine or key in self.pod_followers):
            self._changed(key)
        return entry

    def sweep(
        self, kind: Kind, namespace: str | None, uids: Container[str], version: int, list_began: int
    ) -> list[Entry]:
        """Ends a list: removes and returns what it lacked, except for what we have created since."""
        self._listed[kind, namespace] = version
        gone = [
            entry
            for entry in self.all(kind)
            if entry.uid not in uids
            and namespace in (None, entry.key.namespace)
            and (entry.tick < list_began or entry.version <= version)
        ]
        for entry in gone:
            self.remove(entry)
        return gone

    def close(self, kind: Kind, namespace: str) -> None:
        if namespace not in self.closed:
            self._changed_all(namespace)
        self.closed.setdefault(namespace, set()).add(kind)
        self.sweep(kind, namespace, (), 0, self.tick())

    def reopen(self, kind: Kind, namespace: str) -> None:
        if self.closed.get(namespace) == {kind}:
            del self.closed[namespace]
            self._changed_all(namespace)
        elif namespace in self.closed:
            self.closed[namespace].discard(kind)

    def deleted(self, kind: Kind, obj: KubeObject) -> None:
        """For a watch's DELETED, which also means that an object lost our labels."""
        metadata = obj["metadata"]
        uid, version = metadata["uid"], int(metadata["resourceVersion"])
        entry = self.find(kind, metadata.get("namespace", ""), metadata["name"])
        if entry and entry.uid == uid and entry.version <= version:
            self.remove(entry)
        self._bury(uid, version)

    def remove(self, entry: Entry) -> None:
        family = self._families.get(entry.key, {})
        if (current := family.pop(entry.uid, None)) is None:
            return
        del self._entries[entry.kind][entry.key.namespace, entry.name]
        self._bury(entry.uid, current.version)
        if entry.kind is CONFIG_MAP and current.owner in family:
            self.lost_ledgers[entry.key] = current
        if entry.kind is MODEL:
            self.lost_ledgers.pop(entry.key, None)
        if not family:
            del self._families[entry.key]
        self._changed(entry.key)

    def _bury(self, uid: str, version: int) -> None:
        if time.monotonic() > self._graves_begun + _GRAVE_SECONDS:
            self._graves, self._older_graves, self._graves_begun = {}, self._graves, time.monotonic()
        self._graves[uid] = version, self.tick()

    def _changed_all(self, namespace: str) -> None:
        for key in self._families:
            if key.namespace == namespace:
                self._changed(key)

    def _changed(self, key: Key) -> None:
        if key == NODES:
            self._nodes = None
        self._on_change(key)


def _packed(text: bytes) -> bytes:
    # A copy, because the encoder's buffer is up to half as large again as its text.
    return zlib.compress(text, 1) if len(text) > _WORTH_COMPRESSING else bytes(memoryview(text))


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
