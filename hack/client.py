"""Working with a running cluster, for the demo and the tests."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from hack.host import wait_for

KubeObject = dict[str, Any]
WARBOY = "furiosa.ai/warboy"


def condition(resource: KubeObject, wanted: str) -> KubeObject | None:
    """The condition of this type, if it is true of the resource's current generation."""
    status = resource.get("status", {})
    if status.get("observedGeneration") != resource["metadata"]["generation"]:
        return None
    return next(
        (c for c in status.get("conditions", []) if (c["type"], c["status"]) == (wanted, "True")), None
    )


class Reachable(Protocol):
    def network(self) -> AbstractContextManager[None]: ...
    def run(self, *command: str | Path, stdin: str = "") -> str: ...


class Client:
    """kubectl and helm in one namespace. A command that fails raises `Problem` with its output."""

    def __init__(self, cluster: Reachable, namespace: str = "default") -> None:
        self._cluster = cluster
        self.namespace = namespace

    def kubectl(self, *arguments: str | Path, stdin: str = "") -> str:
        return self._cluster.run("kubectl", f"--namespace={self.namespace}", *arguments, stdin=stdin)

    def helm(self, *arguments: str | Path, stdin: str = "") -> str:
        return self._cluster.run("helm", f"--namespace={self.namespace}", *arguments, stdin=stdin)

    def apply(self, *objects: KubeObject) -> None:
        self.kubectl(
            "apply", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        )

    def get(self, kind: str, name: str) -> KubeObject:
        found: KubeObject = json.loads(self.kubectl("get", kind, name, "-o", "json"))
        return found

    def items(self, kind: str, selector: str = "") -> list[KubeObject]:
        found: list[KubeObject] = json.loads(self.kubectl("get", kind, "-l", selector, "-o", "json"))["items"]
        return found

    def patch(self, kind: str, name: str, patch: KubeObject, *options: str) -> None:
        self.kubectl("patch", kind, name, "--type=merge", "-p", json.dumps(patch), *options)

    def wait_for_crd(self) -> None:
        """`kubectl wait` fails outright while a new CRD has no conditions yet."""
        established = ("wait", "--for=condition=Established", "crd/quantizedmodels.quantfleet.dev")
        wait_for("the CRD", lambda: self.kubectl(*established))

    def create_namespace(self) -> None:
        """Every pod in it must pass the `restricted` Pod Security level."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.namespace, "labels": labels}}
        )

    def set_npus(self, node: str, resources: Mapping[str, int | None]) -> None:
        """Advertises devices as a device plugin would. `None` withdraws a resource."""
        amounts = {name: None if count is None else str(count) for name, count in resources.items()}
        self.patch(
            "node", node, {"status": {"capacity": amounts, "allocatable": amounts}}, "--subresource=status"
        )

    def create_volume(self, claim: str, folder: Path) -> None:
        """A PersistentVolumeClaim that shows a folder of the host, on every node."""
        name = f"{self.namespace}-{claim}"
        shared = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        size = {"storage": "10Gi"}
        reserved = {"namespace": self.namespace, "name": claim}
        self.apply(
            {
                "apiVersion": "v1",
                "kind": "PersistentVolume",
                "metadata": {"name": name},
                "spec": {**shared, "capacity": size, "hostPath": {"path": str(folder)}, "claimRef": reserved},
            },
            {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "metadata": {"name": claim},
                "spec": {**shared, "resources": {"requests": size}, "volumeName": name},
            },
        )
