"""Applies a subject, follows it, asks it, and removes it."""

import base64
import json
import secrets
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from quantfleet_api import API_VERSION, KIND
from quantfleet_api.devices import DRA_DRIVER
from quantfleet_api.failures import Cause, Failure
from quantfleet_cli.cluster.check import subjects
from quantfleet_cli.cluster.check.findings import Findings
from quantfleet_cli.cluster.check.obstacles import Obstacle, rngd_drivers, unconfined_pods
from quantfleet_cli.cluster.kubectl import MODELS, Kubectl
from quantfleet_cli.cluster.npus import plugin_targets, read_nodes, targets_of
from quantfleet_cli.cluster.predict import served
from quantfleet_cli.cluster.status import current_condition, holds, state_line, status_of

ONLY_SIMULATED = 3

_OPERATOR_SECONDS = 60
_SIMULATION_NOTICE = (
    "SIMULATION ONLY: NO NPU IS CHECKED. This installation has simulateNPUs=true, so its pods compute on "
    "the CPU. Set it to false and run this again to check the devices."
)


def check(args: Namespace) -> int:
    # Unwinds, so the model is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    kubectl = Kubectl(args)
    findings = Findings(kubectl)
    try:
        nodes = _nodes(kubectl, needed=not args.target)
        targets = [args.target] if args.target else advertised_targets(nodes)
    except Failure:
        print(findings.report(), flush=True)
        raise
    if "RNGD" not in targets and (args.model or args.data or args.kernels):
        raise Failure(Cause.INVALID_SPEC, "--model, --data and --kernels apply only to RNGD; remove them")
    checks = [_Check(kubectl, target, args, findings, must_claim(target, nodes)) for target in targets]
    try:
        outcomes = [each.run() for each in checks]
    finally:  # Also when the user stops a check that waits.
        print(findings.report(), flush=True)
    if not all(outcomes):
        return 1
    if any(each.simulated for each in checks):
        print(_SIMULATION_NOTICE)
        return ONLY_SIMULATED
    print(f"The installation works on {' and '.join(targets)}.")
    return 0


def _nodes(kubectl: Kubectl, *, needed: bool) -> list[dict[str, Any]]:
    try:
        return read_nodes(kubectl)
    except Failure:
        if needed:
            raise
        return []


def must_claim(target: str, nodes: list[dict[str, Any]]) -> bool:
    """Whether only the DRA driver offers the target."""
    having = [node for node in nodes if target in targets_of(node)]
    return bool(having) and not any(target in plugin_targets(node) for node in having)


def advertised_targets(nodes: list[dict[str, Any]]) -> list[str]:
    found = {target for node in nodes for target in targets_of(node)}
    if not found:
        raise Failure(
            Cause.DEVICE_UNAVAILABLE,
            "no node advertises a Warboy or an RNGD; check Furiosa's driver and its device plugin, or its "
            "DRA driver and your right to list ResourceSlices. Pass --target where an autoscaler adds "
            "such nodes",
        )
    return sorted(found, reverse=True)


class _Check:
    def __init__(
        self, kubectl: Kubectl, target: str, args: Namespace, findings: Findings, claims: bool
    ) -> None:
        self.simulated = False
        self._claims = claims
        self._note = findings.note
        self._kubectl, self._target, self._args = kubectl, target, args
        self._name = f"check-{target.lower()}-{secrets.token_hex(3)}"
        self._deadline = 0.0

    def run(self) -> bool:
        self._note(f"Checking {self._target} with the model {self._name}")
        self._deadline = time.monotonic() + 60 * (self._args.minutes or float("inf"))
        # Suspended, it runs nothing, but its status already tells whether NPUs are simulated.
        created = self._create(self._manifest(self._subject(), suspend=True))
        try:
            self._prove(created)
        except Failure as failure:
            hint = "" if self._args.keep else ". With --keep, `quantfleet logs` can show more"
            self._note(f"FAILED  {failure.message.rstrip('.')}{hint}")
            return False
        finally:
            if self._args.keep:
                print(f"Kept; remove it with `kubectl delete qm {self._name}`")
            else:
                self._kubectl.run("delete", MODELS, self._name, "--ignore-not-found", "--cascade=foreground")
        return True

    def _prove(self, created: dict[str, Any]) -> None:
        seen = self._kubectl.wait_for(self._name, lambda m: current_condition(m, "Ready"), _OPERATOR_SECONDS)
        if seen is None:
            raise Failure(
                Cause.SOURCE_UNAVAILABLE,
                f"no operator has answered in {_OPERATOR_SECONDS} s; does one watch this namespace?",
            )
        self.simulated = "Simulated" in (status_of(seen).target or "")
        self._passed("the operator runs")
        if self.simulated:
            self._note(_SIMULATION_NOTICE)
        elif self._target == "RNGD":
            self._before_a_long_build("the nodes' drivers", lambda: rngd_drivers(read_nodes(self._kubectl)))
            namespace = created["metadata"]["namespace"]
            self._before_a_long_build(
                "Pod Security", lambda: unconfined_pods(self._kubectl.get("namespace", namespace))
            )
        subject = self._subject()
        owner = {
            "apiVersion": API_VERSION,
            "kind": KIND,
            "name": self._name,
            "uid": created["metadata"]["uid"],
        }
        self._create(
            {
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": {"name": f"{self._name}-data", "ownerReferences": [owner]},
                "binaryData": {name: base64.b64encode(data).decode() for name, data in subject.files.items()},
            },
        )
        patch = [{"op": "replace", "path": "/spec", "value": self._manifest(subject, suspend=False)["spec"]}]
        self._kubectl.run("patch", MODELS, self._name, "--type=json", f"--patch={json.dumps(patch)}")
        model = self._await_ready()
        where = "in simulation" if self.simulated else f"on a real {self._target}"
        self._passed(f"a pod pulled it from the store, and reproduced the self-check {where}")
        with served(self._kubectl, model) as server:
            self._passed(subject.question(server))

    def _before_a_long_build(self, what: str, look: Callable[[], str]) -> None:
        try:
            self._passed(look())
        except Obstacle:
            raise
        except Failure as failure:  # A user who may apply models need not have the right to read these.
            self._note(f"skipped {what}: {failure.message}")

    def _subject(self) -> subjects.Subject:
        args, config_map = self._args, f"{self._name}-data"
        if self._target == "Warboy":
            return subjects.warboy(config_map)
        return subjects.rngd(
            config_map, simulated=self.simulated, model=args.model, data=args.data, kernels=args.kernels
        )

    def _manifest(self, subject: subjects.Subject, *, suspend: bool) -> dict[str, Any]:
        # The node cache is a hostPath, which the namespace may refuse, and would outlive the check.
        serving: dict[str, Any] = {"nodeCache": False}
        if self._claims:
            serving["devices"] = {"deviceClassName": DRA_DRIVER}
        if self._args.tolerate:
            serving["tolerations"] = [{"key": key, "operator": "Exists"} for key in self._args.tolerate]
        spec = {**subject.spec, "serving": serving, "suspend": suspend}
        return {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": self._name}, "spec": spec}

    def _create(self, manifest: dict[str, Any]) -> dict[str, Any]:
        return dict(
            json.loads(self._kubectl.run("create", "-f", "-", "--output=json", stdin=json.dumps(manifest)))
        )

    def _await_ready(self) -> dict[str, Any]:
        shown, gated = None, False
        while True:
            model = self._kubectl.model(self._name)
            gate, line = status_of(model).gate, state_line(model)
            if gate and gate.passed and not gated:
                gated = True
                built = "was built" if self.simulated else "was built for the device"
                self._passed(
                    f"the model {built}, was pushed to the store and passed its gate ({gate.metric} "
                    f"{gate.float_score:.2f} float, {gate.quantized:.2f} quantized)"
                )
            if holds(model, "Ready"):
                return model
            if holds(model, "Stalled"):
                raise Failure(Cause.SOURCE_UNAVAILABLE, line)
            if time.monotonic() > self._deadline:
                raise Failure(
                    Cause.SOURCE_UNAVAILABLE, f"not ready after {self._args.minutes:g} minutes: {line}"
                )
            if line != shown:
                self._note(f"        {time.strftime('%H:%M:%S')} {line}")
                shown = line
            time.sleep(2)

    def _passed(self, what: str) -> None:
        self._note(f"passed  {what}")
