"""Grows a fleet by writing copies of one settled model straight into etcd.

Through the API server and its controllers, 10,000 models take two cores about two hours.
"""

import base64
import ipaddress
import json
import os
import re
import signal
import time
import uuid
from collections.abc import Iterable

import urllib3

from benchmarks.operator.api import Api, KubeObject
from hack.host import Problem
from hack.testbed.instance import Instance
from hack.testbed.network import SERVICES
from quantfleet_operator.control.cache import Cache
from quantfleet_operator.control.family import Family
from quantfleet_operator.kube.drift import APPLIED_ANNOTATION, stamped
from quantfleet_operator.kube.kinds import MODEL, NODE, SERVICE, WATCHED, Kind
from quantfleet_operator.kube.naming import MODEL_LABEL, Key
from quantfleet_operator.plan.reconcile import reconcile
from quantfleet_operator.plan.rollouts.contract import ServingPlan
from quantfleet_operator.settings import Settings

_REPLICA_SET = Kind("apps/v1", "ReplicaSet", "replicasets")
_ADDRESS = Kind("networking.k8s.io/v1", "IPAddress", "ipaddresses", namespaced=False)
_CHILDREN = (*(kind for kind in WATCHED if kind not in (MODEL, NODE)), _REPLICA_SET)
_KINDS = {kind.name: kind for kind in (MODEL, *_CHILDREN, _ADDRESS)}
_FOLDERS = {MODEL: "quantfleet.dev/quantizedmodels", SERVICE: "services/specs"}
_ETCD = "http://127.0.0.1:2379"


class Original:
    """A model with its ledger, Jobs, pods, workload, Service and budget, managedFields and all."""

    def __init__(self, api: Api, key: Key, settings: Settings) -> None:
        self._key, self._settings = key, settings
        self._address = api.get(SERVICE, *key)["spec"]["clusterIP"]
        objects = [api.get(MODEL, *key), api.get(_ADDRESS, None, self._address)] + [
            {"apiVersion": kind.api_version, "kind": kind.name, **obj}
            for kind in _CHILDREN
            for obj in api.items(kind, key.namespace, f"labelSelector={MODEL_LABEL}={key.label}")
        ]
        self._text = json.dumps(objects)
        self._uids = [obj["metadata"]["uid"] for obj in objects]
        self._revision = objects[0]["status"]["servingRevision"]["name"]

    def copy(self, key: Key, address: str) -> list[KubeObject]:
        """The hashes that follow from a name are the operator's, or it would rewrite the copy."""
        words = {uid: str(uuid.uuid4()) for uid in self._uids}
        words |= {self._address: address, **dict(zip(self._key, key, strict=True))}
        text = re.sub("|".join(map(re.escape, words)), lambda match: words[match[0]], self._text)
        wanted = self._plan(key, json.loads(text)).attempted
        assert wanted
        objects: list[KubeObject] = json.loads(text.replace(self._revision, wanted.name))
        stamps = {obj["kind"]: stamped(obj)["metadata"] for obj in self._plan(key, objects).objects}
        for obj in objects:
            if stamp := stamps.get(obj["kind"]):
                obj["metadata"]["annotations"][APPLIED_ANNOTATION] = stamp["annotations"][APPLIED_ANNOTATION]
        # The Deployment controller would bring them in line, with a write for each.
        deployment, replica_set = (
            next(obj for obj in objects if obj["kind"] == kind) for kind in ("Deployment", "ReplicaSet")
        )
        replica_set["metadata"]["annotations"] |= deployment["metadata"]["annotations"]
        return objects

    def _plan(self, key: Key, objects: list[KubeObject]) -> ServingPlan:
        cache = Cache(lambda _: None)
        for obj in objects:
            if (kind := _KINDS[obj["kind"]]) in WATCHED:
                cache.put(kind, obj)
        family = Family.of(cache, key)
        assert family
        plan = reconcile(family.observed([], time.time()), self._settings).serving
        assert plan
        return plan


def add_copies(instance: Instance, api: Api, original: Original, keys: Iterable[Key]) -> None:
    """The operator must not be running: like the controllers, it would mend a half-seen copy."""
    taken = {obj["metadata"]["name"] for obj in api.items(_ADDRESS)}
    free = (text for text in map(str, ipaddress.ip_network(SERVICES).hosts()) if text not in taken)
    controllers = instance.pid_of("kube-controller-manager")
    os.kill(controllers, signal.SIGSTOP)
    try:
        with instance.network(), urllib3.PoolManager(retries=False, timeout=90) as pool:
            for key, address in zip(keys, free, strict=False):
                puts = [_put(obj) for obj in original.copy(key, address)]
                answer = pool.request("POST", f"{_ETCD}/v3/kv/txn", json={"success": puts})
                if answer.status != 200:
                    raise Problem(f"etcd refuses a copy: {answer.data[:300].decode()}")
    finally:
        # It is started again, and then lists everything before it acts.
        os.kill(controllers, signal.SIGKILL)


def _put(obj: KubeObject) -> KubeObject:
    kind, metadata = _KINDS[obj["kind"]], obj["metadata"]
    del metadata["resourceVersion"]
    parts = ("/registry", _FOLDERS.get(kind, kind.plural), metadata.get("namespace"), metadata["name"])
    pair = {"key": "/".join(filter(None, parts)), "value": json.dumps(obj, separators=(",", ":"))}
    return {"requestPut": {name: base64.b64encode(text.encode()).decode() for name, text in pair.items()}}
