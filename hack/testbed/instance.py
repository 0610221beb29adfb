"""One cluster as the host sees it: start it, reach it, load images into it, remove it."""

import base64
import hashlib
import json
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

from hack.host import CACHE, ROOT, Problem, post, run, wait_for
from hack.programs import programs
from hack.testbed import cgroups, containerd
from hack.testbed.archives import write_pause_image
from hack.testbed.network import API_SERVICE, GATEWAY, network_of
from hack.testbed.node import PAUSE_IMAGE

CONTROL_PLANE_PROGRAMS = ["etcd", "helm", "ip", "kubectl", "openssl"]
CONTROL_PLANE_PROGRAMS += ["kube-apiserver", "kube-controller-manager", "kube-scheduler"]
NODE_PROGRAMS = ["conntrack", "containerd", "coredns", "iptables", "kube-proxy", "kubelet", "runc"]
NODE_PROGRAMS += ["/usr/lib/cni/ptp", "/usr/share/doc/busybox-static/copyright"]

_INIT = "hack.testbed.control_plane"


def obstacle(nodes: int) -> str | None:
    """Why this machine cannot run the cluster, if it cannot."""
    if sys.platform != "linux":
        return "the test cluster needs Linux"
    if os.geteuid() != 0:
        return "the test cluster needs root"
    if subprocess.run(
        ["unshare", "--net", "--mount", "--pid", "--fork", "true"], capture_output=True
    ).returncode:
        return "the test cluster needs the right to make namespaces"
    try:
        if nodes:
            cgroups.parents()
    except Problem as problem:
        return str(problem)
    return None


def default_state() -> Path:
    checkout = hashlib.sha256(bytes(ROOT)).hexdigest()[:8]
    return Path(os.environ.get("QUANTFLEET_CLUSTER_DIR") or CACHE / "clusters" / checkout)


class Instance:
    def __init__(self, state: Path) -> None:
        self.state = state.absolute()
        self.kubeconfig = self.state / "kubeconfig"

    @property
    def nodes(self) -> list[str]:
        return sorted(path.name for path in self.state.glob("node[0-9]*"))

    @property
    def environment(self) -> dict[str, str]:
        """What a command needs beside the cluster's network."""
        path = os.pathsep.join([str(self.state / "bin"), *os.get_exec_path(), "/usr/sbin"])
        return {"KUBECONFIG": str(self.kubeconfig), "PATH": path, "NO_PROXY": "*", "no_proxy": "*"}

    @property
    def running(self) -> bool:
        return self._pid() is not None

    def network(self) -> AbstractContextManager[None]:
        """Puts this thread, and whatever it starts, on the cluster's network."""
        if not (pid := self._pid()):
            raise Problem(f"no cluster is running in {self.state}: start one with `make up`")
        return network_of(Path(f"/proc/{pid}/ns/net"))

    def run(self, *command: str | Path, stdin: str = "") -> str:
        with self.network():
            return run(*command, stdin=stdin, env=self.environment)

    def post(self, url: str, body: str) -> str:
        with self.network():
            return post(url, body)

    def up(
        self, nodes: int, *, outlive_caller: bool = True, controller_options: Collection[str] = ()
    ) -> None:
        if reason := obstacle(nodes):
            raise Problem(reason)
        if self.running:
            raise Problem(f"a cluster is already running in {self.state}: stop it with `make down`")
        if self.state.exists() and any(self.state.iterdir()):
            self.down()
        found = programs(*CONTROL_PLANE_PROGRAMS, *(NODE_PROGRAMS if nodes else ()))
        for folder in ("bin", "log"):
            (self.state / folder).mkdir(parents=True)
        (self.state / "cgroups").touch()
        self.state.chmod(0o700)
        for name, path in found.items():
            if "/" not in name:
                (self.state / "bin" / name).symlink_to(path)
        self._write_credentials()
        if nodes:
            write_pause_image(self.state / "pause.tar", PAUSE_IMAGE)
        for number in range(1, nodes + 1):
            containerd.copy_seed(self.state / f"node{number}")
        self._start(nodes, outlive_caller, controller_options)

    def down(self) -> None:
        if not self.state.exists():
            return
        if not (self.state / "cgroups").exists():
            raise Problem(f"{self.state} is not a cluster's folder: set QUANTFLEET_CLUSTER_DIR to a new one")
        if pid := self._pid():
            os.kill(pid, signal.SIGKILL)
        for group in (self.state / "cgroups").read_text().splitlines():
            _remove(Path(group), "find", group, "-depth", "-type", "d", "-delete")
        _remove(self.state, "rm", "-rf", self.state)

    def load_archive(self, archive: Path) -> None:
        for node in self.nodes:
            containerd.ctr(self.state / node, "images", "import", archive.absolute())

    def load_images(self, layout: Path, names: Collection[str]) -> None:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda node: containerd.load(self.state / node, layout, names), self.nodes))

    def allow_plain_http(self, registry: str) -> None:
        """Lets the nodes pull from HOST:PORT on the cluster's network without TLS."""
        for node in self.nodes:
            folder = self.state / node / "registries" / registry
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "hosts.toml").write_text(f'server = "http://{registry}"\n[host."http://{registry}"]\n')

    def pid_of(self, name: str) -> int:
        """A control plane program, for a test to freeze or kill. It is restarted when it dies."""
        for pid in run("pgrep", "--parent", run("pgrep", "--parent", str(self._pid())).strip()).split():
            if Path(f"/proc/{pid}/cmdline").read_text().split("\0")[0] == name:
                return int(pid)
        raise Problem(f"{name} is not running")

    def _pid(self) -> int | None:
        try:
            pid = int((self.state / "pid").read_text())
            words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
        except (FileNotFoundError, ProcessLookupError, ValueError):
            return None
        # After a reboot the number may be another process's.
        return pid if _INIT in words and str(self.state) in words else None

    def _start(self, nodes: int, outlive_caller: bool, controller_options: Collection[str]) -> None:
        command = [] if outlive_caller else ["setpriv", "--pdeathsig=KILL"]
        command += ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command += [sys.executable, "-m", _INIT, str(self.state), str(nodes), *controller_options]
        log = self.state / "log/init.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**os.environ, **self.environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        (self.state / "pid").write_text(str(process.pid))

        def started() -> bool:
            if process.poll() is not None:
                return True
            if not (self.state / "log/kube-scheduler.log").exists():
                return False
            self.run("kubectl", "get", "serviceaccount", "default")
            for number in range(1, nodes + 1):
                self.run("kubectl", "wait", "--for=condition=Ready", f"node/node{number}", "--timeout=10s")
            return True

        wait_for(f"the cluster to start (logs: {log.parent})", started, timeout=420, interval=1)
        if process.poll() is not None:
            raise Problem(f"the cluster did not start:\n{log.read_text()}")
        (self.state / "resolv.conf").write_text(
            f"nameserver {GATEWAY}\nsearch default.svc.cluster.local svc.cluster.local cluster.local\n"
            "options ndots:5\n"
        )

    def _write_credentials(self) -> None:
        certificate = self.state / "tls.crt"
        run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "365"),
            *("-subj", "/CN=quantfleet-test", "-keyout", self.state / "tls.key", "-out", certificate),
            *("-addext", f"subjectAltName=IP:{GATEWAY},IP:{API_SERVICE},DNS:kubernetes.default.svc"),
        )
        token = secrets.token_hex(16)
        (self.state / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        authority = base64.b64encode(certificate.read_bytes()).decode()
        server = {"server": f"https://{GATEWAY}:6443", "certificate-authority-data": authority}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(json.dumps(kubeconfig))
        self.kubeconfig.chmod(0o600)


def _remove(path: Path, *command: str | Path) -> None:
    """Tries until the processes that were killed have let go."""
    wait_for(f"the removal of {path}", lambda: not path.exists() or run(*command) == "")
