"""Gets images into the nodes' containerd.

Unpacking gigabytes takes minutes, so it is done once, into a seed in the cache. A new node starts with
hard links to the seed's files, which containerd never changes, and with copies of its databases.
"""

import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path

from hack.host import CACHE, Problem, locked, run, wait_for
from hack.testbed.archives import stream_images

_SEED = CACHE / "images/seed"
_ROOT = "lib/containerd"
# A relative path, because that of a socket is limited to 108 bytes.
_SOCKET = "/proc/self/cwd/run/containerd/containerd.sock"
_CTR = ("ctr", f"--address={_SOCKET}", "--namespace=k8s.io")


def ctr(node: Path, *arguments: str | Path) -> str:
    return run(*_CTR, *arguments, cwd=node)


def load(node: Path, layout: Path, names: Collection[str]) -> None:
    """Copies images from an OCI layout. A layer that the node has costs nothing."""
    known = set(ctr(node, "content", "list", "--quiet").split())
    command = [*_CTR, "images", "import", "-"]
    with subprocess.Popen(command, cwd=node, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        assert process.stdin
        stream_images(layout, names, known, process.stdin)
    if process.returncode:
        raise Problem(f"{node} could not import {', '.join(names)}")


def add_to_seed(layout: Path, name: str) -> None:
    """The image replaces its other tags."""
    with locked("seed"):
        (_SEED / "run/containerd").mkdir(parents=True, exist_ok=True)
        (_SEED / "containerd.toml").write_text(
            'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n'
        )
        command = [
            "setpriv",
            "--pdeathsig=TERM",
            "unshare",
            "--mount",
            "containerd",
            "--config=containerd.toml",
        ]
        command += [f"--root={_SEED / _ROOT}", f"--state={_SEED}/run/containerd", f"--address={_SOCKET}"]
        with (
            (_SEED / "containerd.log").open("w") as log,
            subprocess.Popen(command, cwd=_SEED, stdout=log, stderr=log) as daemon,
        ):
            try:
                wait_for(f"containerd (see {log.name})", lambda: ctr(_SEED, "version"), interval=0.1)
                load(_SEED, layout, [name])
                repository = name.rpartition(":")[0]
                held = ctr(_SEED, "images", "list", "--quiet").split()
                if older := [other for other in held if other.startswith(f"{repository}:") and other != name]:
                    ctr(_SEED, "images", "remove", "--sync", *older)
            finally:
                daemon.terminate()


def copy_seed(node: Path) -> None:
    root = node / _ROOT
    root.parent.mkdir(parents=True)
    with locked("seed"):
        if not (_SEED / _ROOT).exists():
            return
        linkable = _SEED.stat().st_dev == node.stat().st_dev
        run("cp", "--archive", *(["--link"] if linkable else []), _SEED / _ROOT, root)
        for database in root.glob("*/*.db"):
            database.unlink()
            shutil.copy(_SEED / _ROOT / database.relative_to(root), database)
