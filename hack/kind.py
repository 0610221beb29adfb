"""The demo's cluster on kind, for machines that have a Docker engine but cannot run the test cluster."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from hack.host import ROOT, Problem, run, say
from hack.programs import program, programs

# Made for the kind of hack/programs.py. Its default, 1.35, has a kubelet that refuses cgroup v1.
_NODE_IMAGE = "kindest/node:v1.34.3@sha256:08497ee19eace7b4b5348db5c6a1591d7752b164530a36f855cb0f2bdcbadd48"


def docker_answers() -> bool:
    try:
        return bool(run("docker", "info", "--format={{.ServerVersion}}").strip())
    except Problem:
        return False


def build_image(target: str, image: str, *options: str) -> None:
    """Into the Docker engine. Docker's older builder cannot read the Dockerfile, so this needs buildx."""
    try:
        run("docker", "buildx", "version")
        buildx: list[str | Path] = ["docker", "buildx"]
    except Problem:  # Debian's and Ubuntu's docker.io come without it.
        buildx = [program("docker-buildx")]
    # The demo only simulates, and Furiosa's tools for RNGD exist only for x86-64.
    options = ("--build-arg=RNGD_TOOLS=false", *options)
    # Without --load, a builder that the user has chosen may keep the image to itself.
    run(*buildx, "build", "--load", f"--target={target}", f"--tag={image}", *options, ROOT)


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
        roles = ("control-plane", "worker")
        nodes = [{"role": role, "image": _NODE_IMAGE, "extraMounts": mounts} for role in roles]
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

    def build_and_load(self, images: Mapping[str, str]) -> None:
        """`images` has the full name for each target of the Dockerfile."""
        for target, image in images.items():
            say(f"Building the {target} image")
            build_image(target, image)
        say("Loading the images into the nodes")
        self.run("kind", "load", "docker-image", "--name", self._name, *images.values())

    def load_archive(self, archive: Path) -> None:
        self.run("kind", "load", "image-archive", "--name", self._name, archive)

    def post(self, url: str, body: str) -> str:
        """From a node, where Services have an address."""
        return run(
            "docker", "exec", "-i", self.nodes[0], "curl", "-fsS", "--data-binary", "@-", url, stdin=body
        )
