"""The real operator on a real control plane, with a stand-in for the kubelet."""

import secrets
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.operator.api import Api
from benchmarks.operator.kubelet import Kubelet
from benchmarks.operator.process import Operator, install_chart
from hack.host import Problem, wait_for
from hack.testbed.instance import Instance
from hack.testbed.network import GATEWAY
from quantfleet_api.server import HTTP_PORT, REQUESTS_METRIC
from quantfleet_operator.kube.kinds import EVENT, MODEL, POD, Kind
from quantfleet_operator.plan.conditions import condition
from tests.support.cluster import Kube, running_cluster

NAMESPACE = Kind("v1", "Namespace", "namespaces", namespaced=False)
SERVICE_ACCOUNT = Kind("v1", "ServiceAccount", "serviceaccounts")


def model_spec(**changes):
    return {
        "target": "CPU",
        "model": {"uri": "hf://acme/model"},
        "calibration": {"data": {"uri": "https://data.test/rows.csv"}},
        "serving": {"rollout": {"pauseSeconds": 0}},
        **changes,
    }


@dataclass
class Rig:
    instance: Instance
    api: Api
    kubelet: Kubelet
    operator: Operator

    def tenant(self, name=None):
        name = name or f"team-{secrets.token_hex(3)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.api.create(NAMESPACE, {"metadata": {"name": name, "labels": labels}})
        wait_for(
            "the default service account", lambda: self.api.get(SERVICE_ACCOUNT, name, "default"), 60, 0.05
        )
        return Tenant(self, name)


class Tenant:
    """One namespace, whose model is called `model` unless told otherwise."""

    def __init__(self, rig, namespace):
        self.rig, self.api, self.namespace = rig, rig.api, namespace
        self.kubectl = Kube(rig.instance, namespace).kubectl

    @property
    def runs(self):
        return self.rig.kubelet.runs[self.namespace]

    def script(self, stage, *states):
        self.rig.kubelet.scripts[self.namespace, stage] += states

    def create(self, name="model", **changes):
        metadata = {"namespace": self.namespace, "name": name}
        return self.api.create(MODEL, {"metadata": metadata, "spec": model_spec(**changes)})

    def edit(self, name="model", **changes):
        self.api.patch(MODEL, self.namespace, name, {"spec": changes})

    def annotate(self, annotations, name="model"):
        self.api.patch(MODEL, self.namespace, name, {"metadata": {"annotations": annotations}})

    def get(self, kind=MODEL, name="model"):
        return self.api.get(kind, self.namespace, name)

    def items(self, kind):
        return self.api.items(kind, self.namespace, f"labelSelector={kind.selector or ''}")

    def events(self):
        return [e["reason"] for e in self.items(EVENT) if e["involvedObject"]["kind"] == MODEL.name]

    def pod(self, stage, name="model"):
        """The stage's pod, once the kubelet has given it a state."""
        query = f"labelSelector=quantfleet.dev/stage={stage},quantfleet.dev/model={name}"

        def started():
            return [
                p for p in self.api.items(POD, self.namespace, query) if "containerStatuses" in p["status"]
            ]

        return wait_for(f"a {stage} pod", started, 60, 0.1)[0]

    def until(self, reason, name="model", timeout=90):
        """The status, once it gives this reason for the current generation."""

        def reached():
            resource = self.get(name=name)
            status = resource["status"]
            if status["observedGeneration"] != resource["metadata"]["generation"]:
                raise Problem("the generation is not observed")
            if condition(status, "Ready")["reason"] != reason:
                raise Problem(str(condition(status, "Ready")))
            return status

        return wait_for(f"{name} to say {reason}", reached, timeout, 0.1)


def holding(status):
    return {entry["type"] for entry in status["conditions"] if entry["status"] == "True"}


def message(status):
    return condition(status, "Ready")["message"]


def settle(operator):
    """Waits until the operator leads and has done nothing for two seconds."""
    wait_for("the Lease", lambda: operator.metric("quantfleet_operator_leader"))
    seen = []

    def quiet():
        seen.append(operator.reconciles())
        return len(seen) > 2 and seen[-1] == seen[-3] > 0

    wait_for("the operator to rest", quiet, 60, 1)


class QuietMetrics(BaseHTTPRequestHandler):
    """What a server that has had no request would show. Every stand-in pod has this one address."""

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f'{REQUESTS_METRIC}{{outcome="success"}} 0\n'.encode())

    def log_message(self, *_):
        pass


@contextmanager
def running_rig(folder: Path, *values):
    with running_cluster(0) as instance:
        install_chart(instance, *values)
        api = Api(instance)
        operator = Operator(instance, folder / "first")
        with instance.network():
            pages = ThreadingHTTPServer((GATEWAY, HTTP_PORT), QuietMetrics)
        threading.Thread(target=pages.serve_forever, daemon=True).start()
        with pages, Kubelet(api) as kubelet:
            kubelet.add_node("node")
            try:
                operator.start()
                yield Rig(instance, api, kubelet, operator)
            finally:
                operator.stop()
                pages.shutdown()
