"""The real operator as a process, with the settings and only the rights that the real chart gives it."""

import itertools
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import urllib3
import yaml
from prometheus_client.parser import text_string_to_metric_families

from hack.client import Client
from hack.host import ROOT, Problem, wait_for
from hack.testbed.instance import Instance

NAMESPACE = "quantfleet-system"

_ports = itertools.count(20_000 + os.getpid() % 400 * 100)


def install_chart(instance: Instance, *values: str, release: str = "quantfleet") -> None:
    """Everything but the pods, which have nowhere to run."""
    options = [
        f"--set={value}" for value in ("operator.replicas=0", "store.url=oci://store.test/qf", *values)
    ]
    kube = Client(instance, NAMESPACE)
    kube.helm("upgrade", "--install", "--create-namespace", release, ROOT / "charts/quantfleet", *options)
    kube.wait_for_crd()


class Operator:
    def __init__(
        self, instance: Instance, folder: Path, namespaces: Sequence[str] = (), release: str = "quantfleet"
    ) -> None:
        kube = Client(instance, NAMESPACE)
        folder.mkdir(parents=True, exist_ok=True)
        self.log = folder / "operator.log"
        self.kubeconfig = folder / "kubeconfig"
        self.settings = folder / "settings.yaml"
        self.port = next(_ports)
        self._instance = instance
        self._name = folder.name
        self._process: subprocess.Popen[bytes] | None = None

        settings = yaml.safe_load(kube.get("configmap", f"{release}-operator")["data"]["settings.yaml"])
        self.settings.write_text(json.dumps(settings | {"httpPort": self.port}))
        kubeconfig = json.loads(instance.kubeconfig.read_text())
        token = kube.kubectl("create", "token", f"{release}-operator", "--duration=24h").strip()
        kubeconfig["users"][0]["user"]["token"] = token
        self.kubeconfig.write_text(json.dumps(kubeconfig))
        self._arguments = [f"--settings={self.settings}", *(f"--namespace={n}" for n in namespaces)]

    @property
    def pid(self) -> int:
        assert self._process, "the operator was never started"
        return self._process.pid

    def launch(self, module: str = "quantfleet_operator") -> subprocess.Popen[bytes]:
        names = {"KUBECONFIG": str(self.kubeconfig), "POD_NAME": self._name}
        # A pod has no proxy either, and looking for one costs time on each request.
        inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        with self._instance.network(), self.log.open("ab") as log:
            command = [sys.executable, "-m", module, *self._arguments]
            self._process = subprocess.Popen(command, env=inherited | names, stdout=log, stderr=log)
        return self._process

    def start(self, timeout: float = 120) -> None:
        process = self.launch()
        wait_for(
            "the operator to start", lambda: process.poll() is not None or self.probe("/readyz"), timeout
        )
        if process.poll() is not None:
            raise Problem(f"the operator stopped:\n{self.log.read_text()[-3000:]}")

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int | None:
        if self._process is None:
            return None
        self._process.send_signal(how)
        return self._process.wait(60)

    def probe(self, path: str) -> bool:
        return self._get(path).status == 200

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the series that have these labels."""
        return sum(value for found, value in self.series(name) if labels.items() <= found.items())

    def series(self, name: str) -> list[tuple[dict[str, str], float]]:
        lines = (line for line in self._get("/metrics").data.decode().splitlines() if line.startswith(name))
        families = text_string_to_metric_families("\n".join(lines))
        return [(s.labels, s.value) for family in families for s in family.samples if s.name == name]

    def writes(self) -> dict[str, int]:
        """By kind, the Lease aside."""
        series = self.series("quantfleet_operator_writes_total")
        return {labels["kind"]: int(value) for labels, value in series if labels["kind"] != "Lease"}

    def reconciles(self) -> int:
        return int(self.metric("quantfleet_operator_reconcile_duration_seconds_count"))

    def _get(self, path: str) -> urllib3.BaseHTTPResponse:
        try:
            with self._instance.network(), urllib3.PoolManager(retries=False, timeout=60) as pool:
                return pool.request("GET", f"http://127.0.0.1:{self.port}{path}")
        except urllib3.exceptions.HTTPError as error:
            raise Problem(f"the operator does not answer: {error}") from None
