"""The demo's cluster on kind, for machines that have a Docker engine but cannot run the test cluster."""

import hashlib
import json
import os
import shutil
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from hack.host import ROOT, Problem, run, say
from hack.programs import programs


def docker_answers() -> bool:
    try:
        return bool(run("docker", "info", "--format={{.ServerVersion}}").strip())
    except Problem:
        return False


class Kind:
    def __init__(self, state: Path) -> None:
        self.state = state.absolute()
        self._name = f"quantfleet-{hashlib.sha256(bytes(self.state)).hexdigest()[:8]}"
        self._config = self.state / "kind.json"
        self.nodes = [f"{self._name}-control-plane", f"{self._name}-worker"]

    @property
    def environment(self) -> dict[str, str]:
        path = os.pathsep.join([str(self.state / "bin"), *os.get_exec_path()])
        return {"KUBECONFIG": str(self.state / "kubeconfig"), "PATH": path}

    @property
    def running(self) -> bool:
        return self._config.exists()

    def network(self) -> AbstractContextManager[None]:
        return nullcontext()

    def run(self, *command: str | Path, stdin: str = "") -> str:
        return run(*command, stdin=stdin, env=self.environment)

    def up(self) -> None:
        found = programs("helm", "kind", "kubectl")
        (self.state / "bin").mkdir(parents=True)
        (self.state / "volumes").mkdir()
        for name, path in found.items():
            (self.state / "bin" / name).symlink_to(path)
        # The same path inside the nodes, so that hostPath volumes work as on the test cluster.
        mounts = [{"hostPath": str(self.state / "volumes"), "containerPath": str(self.state / "volumes")}]
        nodes = [{"role": role, "extraMounts": mounts} for role in ("control-plane", "worker")]
        self._config.write_text(
            json.dumps({"apiVersion": "kind.x-k8s.io/v1alpha4", "kind": "Cluster", "nodes": nodes})
        )
        try:
            self.run("kind", "create", "cluster", "--name", self._name, "--config", self._config, "--wait=5m")
            self.run("kubectl", "taint", "node", self.nodes[0], "node-role.kubernetes.io/control-plane-")
        except BaseException:
            self.down()
            raise

    def down(self) -> None:
        if self.running:
            self.run("kind", "delete", "cluster", "--name", self._name)
            shutil.rmtree(self.state)

    def build_and_load(self, images: Collection[str]) -> None:
        """`images` are full names, such as localhost/quantfleet-serve:1."""
        for image in images:
            target = image.rpartition(":")[0].rpartition("-")[2]
            say(f"Building the {target} image")
            run("docker", "build", "--target", target, "--tag", image, ROOT)
        say("Loading the images into the nodes")
        self.run("kind", "load", "docker-image", "--name", self._name, *images)

    def load_archive(self, archive: Path) -> None:
        self.run("kind", "load", "image-archive", "--name", self._name, archive)

    def post(self, url: str, body: str) -> str:
        """From a node, where Services have an address."""
        return run(
            "docker", "exec", "-i", self.nodes[0], "curl", "-fsS", "--data-binary", "@-", url, stdin=body
        )
