"""Fixtures for a real Kubernetes. tests/conftest.py offers them to every test.

The cluster has a private network. `kubectl`, `helm` and the HTTP methods here enter it by themselves.
Inside `with kube.network():` everything does: sockets, clients, new threads and subprocesses.
"""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import requests

from hack.client import Client, condition
from hack.host import CACHE, Problem, wait_for
from hack.testbed.instance import Instance, obstacle
from quantfleet_api.server import HTTP_PORT
from tests.support.programs import program
from tests.support.traffic import Traffic, inference_request, label_of


class Kube(Client):
    def __init__(self, instance: Instance, namespace: str = "default") -> None:
        super().__init__(instance, namespace)
        self.instance = instance
        self.kubeconfig = instance.kubeconfig
        self.network = instance.network
        self.run = instance.run

    def within(self, namespace: str) -> "Kube":
        return Kube(self.instance, namespace)

    def new_namespace(self, prefix: str = "test") -> "Kube":
        kube = self.within(f"{prefix}-{secrets.token_hex(3)}")
        kube.create_namespace()
        wait_for("the default service account", lambda: kube.get("serviceaccount", "default"))
        return kube

    def wait_ready(self, name: str, timeout: float = 240) -> dict:
        """The model, once its current generation is Ready. Gives up at once if it stalls."""
        model = self.wait_condition(name, "Ready", "Stalled", timeout=timeout)
        assert condition(model, "Ready"), model["status"]
        return model

    def wait_stalled(self, name: str, timeout: float = 240) -> dict:
        model = self.wait_condition(name, "Ready", "Stalled", timeout=timeout)
        assert condition(model, "Stalled"), model["status"]
        return model

    def wait_condition(self, name: str, *types: str, timeout: float = 240) -> dict:
        def check() -> dict:
            model = self.get("quantizedmodel", name)
            if not any(condition(model, wanted) for wanted in types):
                raise Problem(f"its status is {model.get('status')}")
            return model

        return wait_for(f"{name} to be {' or '.join(types)}", check, timeout, interval=1)

    def service_url(self, name: str) -> str:
        spec = self.get("service", name)["spec"]
        port = next((port for port in spec["ports"] if port.get("name") == "http"), spec["ports"][0])
        return f"http://{spec['clusterIP']}:{port['port']}"

    def request(self, method: str, url: str, **options) -> requests.Response:
        with self.network(), requests.Session() as session:
            session.trust_env = False
            return session.request(method, url, **{"timeout": 30, **options})

    def predict(self, model: str, value: str | bytes) -> str:
        """The label that the model's Service gives to a text, or to the bytes of an image file."""
        url = self._infer_url(model)

        def answer() -> list[requests.Response]:
            try:
                return [self.request("POST", url, json=inference_request(value))]
            except requests.ConnectionError:  # kube-proxy learns of a first endpoint a moment after status.
                return []

        return label_of(wait_for(f"a connection to {model}", answer, timeout=15)[0])

    @contextmanager
    def traffic(
        self, model: str, value: str | bytes, interval: float = 0.1, pod: dict | None = None
    ) -> Iterator[Traffic]:
        """Sends steady requests to the model's Service, or to one pod of it, while the block runs."""
        self.predict(model, value)
        traffic = Traffic(self._infer_url(model, pod), inference_request(value), interval)
        with ExitStack() as stack:
            with self.network():
                stack.enter_context(traffic)
            yield traffic

    def _infer_url(self, model: str, pod: dict | None = None) -> str:
        server = f"http://{pod['status']['podIP']}:{HTTP_PORT}" if pod else self.service_url(model)
        return f"{server}/v2/models/{model}/infer"


def tiny_model(name: str, kind: str = "text", target: str = "CPU", **spec) -> dict:
    """A manifest for the `cluster` fixture's volume. Each keyword is merged into that section of the spec."""
    sections = {
        "model": {"uri": f"pvc://models/{kind}-model"},
        "calibration": {"data": {"uri": f"pvc://models/{'text.csv' if kind == 'text' else 'images'}"}},
    }
    # One recipe, not a search.
    sections["calibration"] |= {"method": "MinMax", "samples": 32}
    sections["quantization"] = {"searchSeconds": 0}
    for key, value in spec.items():
        sections[key] = sections.get(key, {}) | value if isinstance(value, dict) else value
    return {
        "apiVersion": "quantfleet.dev/v1alpha1",
        "kind": "QuantizedModel",
        "metadata": {"name": name},
        "spec": {"target": target, **sections},
    }


def quantfleet(kube, *arguments, expect=0, timeout=300, **environment):
    """Runs the command line against the cluster, in the namespace."""
    path = f"{os.path.dirname(program('kubectl'))}:{os.environ['PATH']}"  # noqa: PTH120
    with kube.network():
        finished = subprocess.run(
            [sys.executable, "-m", "quantfleet_cli", *map(str, arguments), "-n", kube.namespace],
            env=os.environ | {"KUBECONFIG": str(kube.kubeconfig), "PATH": path} | environment,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
    assert finished.returncode == expect, finished.stdout + finished.stderr
    return finished.stdout + finished.stderr * bool(expect)


@contextmanager
def running_cluster(nodes: int, reuse_variable: str | None = None) -> Iterator[Instance]:
    """A new cluster, or the running one whose folder the environment variable names."""
    if reuse_variable and (state := os.environ.get(reuse_variable)):
        yield Instance(Path(state))
        return
    if reason := obstacle(nodes):
        pytest.skip(reason)
    instance = Instance(CACHE / f"clusters/test-{secrets.token_hex(4)}")
    try:
        instance.up(nodes, outlive_caller=False)
        yield instance
    finally:
        instance.down()


@pytest.fixture(scope="session")
def control_plane() -> Iterator[Kube]:
    """The API server, the controllers and the scheduler, with no node and nothing installed."""
    with running_cluster(0, "QUANTFLEET_TEST_CONTROL_PLANE") as instance:
        yield Kube(instance)
