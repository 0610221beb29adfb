"""Stands in for nodes: it fills in the results of pods, and runs nothing.

The Job and Deployment controllers, the scheduler and the garbage collector stay real.
"""

import contextlib
import hashlib
import json
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from benchmarks.operator.api import Api, KubeObject
from hack.host import Problem
from hack.testbed.network import GATEWAY
from quantfleet_api.jobs import REQUEST_VARIABLE, ArtifactSummary, GateFigures, StageResult
from quantfleet_operator.kube.clock import timestamp_of
from quantfleet_operator.kube.kinds import LEASE, NODE, POD
from quantfleet_operator.kube.naming import STAGE_LABEL

RUNNING: KubeObject = {"running": {}}
SUCCEED: KubeObject = {}
"""As a container's state: what a stage that went well would leave."""


def summary(*, passed: bool = True) -> ArtifactSummary:
    scores = {"float": 91.0, "quantized": 90.5 if passed else 70.0}
    gate = {"passed": passed, "metric": "accuracy", "samples": 872, "scoredOn": "Artifact", **scores}
    return ArtifactSummary(task="TextClassification", recipe="static", gate=GateFigures.model_validate(gate))


def digest_of(value: object) -> str:
    return f"sha256:{hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()}"


def exited(result: StageResult) -> KubeObject:
    return {"terminated": {"exitCode": 1 if result.cause else 0, "message": result.as_json()}}


def request_of(pod: KubeObject) -> KubeObject:
    variables = {entry["name"]: entry.get("value") for entry in pod["spec"]["containers"][0]["env"]}
    request: KubeObject = json.loads(variables[REQUEST_VARIABLE])
    return request


class Kubelet:
    def __init__(self, api: Api, *, leases: bool = True) -> None:
        """Without `leases`, the controllers must be told to wait for a silent node."""
        self.nodes: list[str] = []
        self.scripts: dict[tuple[str, str], list[KubeObject]] = defaultdict(list)
        """By namespace and stage, the container states of the next pods. Any further pod succeeds."""
        self.runs: dict[str, list[str]] = defaultdict(list)
        """By namespace, the stage of each Job's pod that reached a node."""
        self._api = api
        self._leases = leases
        self._seen: set[tuple[str, bool]] = set()
        self._stop = threading.Event()

    def __enter__(self) -> "Kubelet":
        for loop in (self._follow_pods, self._beat):
            threading.Thread(target=loop, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()

    def add_node(self, name: str) -> None:
        room = {"cpu": "1000000", "memory": "1000Ti", "ephemeral-storage": "1000Ti", "pods": "1000000"}
        status = {"capacity": room, "allocatable": room, "conditions": [self._node_ready()]}
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
        self._api.create(NODE, {"metadata": metadata, "status": status})
        self._api.create(
            LEASE, {"metadata": {"namespace": "kube-node-lease", "name": name}, **self._renewal()}
        )
        self.nodes.append(name)

    def report_node(self, name: str) -> None:
        self._api.patch(NODE, None, f"{name}/status", {"status": {"conditions": [self._node_ready()]}})

    def set_state(self, pod: KubeObject, state: KubeObject) -> None:
        container, now = pod["spec"]["containers"][0], timestamp_of(time.time())
        if not state:
            request = request_of(pod)
            final = request["stage"] in ("quantize", "import")
            digest = digest_of([request["stage"], request["spec"]])
            state = exited(StageResult(digest=digest, summary=summary() if final else None))
        running = "running" in state
        phase = "Running" if running else "Pending"
        if "terminated" in state:
            phase = "Failed" if state["terminated"]["exitCode"] else "Succeeded"
        conditions = [
            {"type": kind, "status": str(holds), "lastTransitionTime": now}
            for kind, holds in (("PodScheduled", True), ("Ready", running))
        ]
        described = {"name": container["name"], "image": container["image"], "ready": running, "state": state}
        status = {
            "phase": phase,
            "podIP": GATEWAY,
            "conditions": conditions,
            "containerStatuses": [described],
        }
        self._api.patch(
            POD, pod["metadata"]["namespace"], f"{pod['metadata']['name']}/status", {"status": status}
        )

    def _node_ready(self) -> KubeObject:
        return {"type": "Ready", "status": "True", "lastHeartbeatTime": timestamp_of(time.time())}

    def _renewal(self) -> KubeObject:
        return {"spec": {"renewTime": timestamp_of(time.time(), "microseconds")}}

    def _beat(self) -> None:
        while not self._stop.wait(10):
            for name in self.nodes if self._leases else ():
                with contextlib.suppress(Problem):
                    self._api.patch(LEASE, "kube-node-lease", name, self._renewal())

    def _follow_pods(self) -> None:
        with ThreadPoolExecutor(4) as pool:
            for change, pod in self._api.watch(POD, self._stop):
                sighting = (pod["metadata"]["uid"], "deletionTimestamp" in pod["metadata"])
                # A copied pod comes with its result.
                due = pod["spec"].get("nodeName") and (
                    sighting[1] or "containerStatuses" not in pod["status"]
                )
                if change != "DELETED" and due and sighting not in self._seen:
                    self._seen.add(sighting)
                    pool.submit(self._stop_pod if sighting[1] else self._start_pod, pod)

    def _start_pod(self, pod: KubeObject) -> None:
        namespace, stage = pod["metadata"]["namespace"], pod["metadata"]["labels"].get(STAGE_LABEL)
        state: KubeObject = RUNNING
        if stage:
            self.runs[namespace].append(stage)
            script = self.scripts[namespace, stage]
            state = script.pop(0) if script else SUCCEED
        while not self._stop.is_set():
            try:
                self.set_state(pod, state)
                return
            except Problem as problem:
                if ": 404 " in str(problem):
                    return
                self._stop.wait(1)

    def _stop_pod(self, pod: KubeObject) -> None:
        with contextlib.suppress(Problem):
            self._api.delete(POD, pod["metadata"]["namespace"], pod["metadata"]["name"], gracePeriodSeconds=0)
