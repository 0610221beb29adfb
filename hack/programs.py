"""Programs that tests and the demo need: from PATH when the version fits, else from conda-forge or Debian."""

import os
import re
import shutil
from functools import cache
from pathlib import Path
from typing import NamedTuple

from hack.host import CACHE, Problem, locked, run, say

_PREFIX = CACHE / "programs"


class _Conda(NamedTuple):
    package: str
    version_arguments: str = ""
    fits: str = ""
    """Matches the version of a copy that will do."""


def _kubernetes(part: str, version_arguments: str = "--version") -> _Conda:
    # From 1.35 on, the kubelet refuses cgroup v1.
    return _Conda(f"kubernetes-{part}=1.34.3", version_arguments, r"v1\.3[34]\.")


_CONDA = {
    "coredns": _Conda("coredns"),
    "cosign": _Conda("cosign=3.0.4", "version", r"GitVersion:\s+v3\."),
    "docker-buildx": _Conda("docker-buildx"),
    "etcd": _Conda("etcd", "--version", r"Version: 3\.[4-9]"),
    "helm": _Conda("kubernetes-helm=4", "version --short", r"^v4\."),
    "kind": _Conda("kubernetes-kind=0.31", "version", r"^kind v0\.31\."),
    "kube-apiserver": _kubernetes("server"),
    "kube-controller-manager": _kubernetes("server"),
    "kube-proxy": _kubernetes("node"),
    "kube-scheduler": _kubernetes("server"),
    "kubectl": _kubernetes("client", "version --client"),
    "kubelet": _kubernetes("node"),
    "kustomize": _Conda("kustomize=5", "version", r"^v?5\."),
    "patchelf": _Conda("patchelf"),
    "python3.10": _Conda("python=3.10", "--version", r"3\.10\."),
    "traefik": _Conda("traefik=3.7", "version", r"Version: +3\.7\."),
    "weed": _Conda("seaweedfs"),
}

_DEBIAN = {
    "/usr/aarch64-linux-gnu/include/stdint.h": "libc6-dev-arm64-cross",
    "/usr/bin/aws": "awscli",
    "/usr/lib/cni/ptp": "containernetworking-plugins",
    "/usr/share/doc/busybox-static/copyright": "busybox-static",
    "aarch64-linux-gnu-gcc": "gcc-aarch64-linux-gnu",
    "buildah": "buildah",
    "conntrack": "conntrack",
    "containerd": "containerd",
    "docker-registry": "docker-registry",
    "gpg": "gnupg",
    "h2load": "nghttp2-client",
    "ip": "iproute2",
    "iptables": "iptables",
    "mmdebstrap": "mmdebstrap",
    "openssl": "openssl",
    "prometheus": "prometheus",
    "promtool": "prometheus",
    "runc": "runc",
    "skopeo": "skopeo",
    "valgrind": "valgrind",
    "wrk": "wrk",
}


def program(name: str) -> Path:
    return programs(name)[name]


def programs(*names: str) -> dict[str, Path]:
    """Finds each program, and installs those that are missing together."""
    missing = [name for name in names if not find(name)]
    if unknown := [name for name in missing if name not in _CONDA and name not in _DEBIAN]:
        raise Problem(f"{', '.join(unknown)} is not on PATH, and hack/programs.py has no package for it")
    if packages := {_DEBIAN[name] for name in missing if name in _DEBIAN}:
        _apt_install(sorted(packages))
    if packages := {_CONDA[name].package for name in missing if name in _CONDA}:
        with locked("programs"):
            conda_install(_PREFIX, sorted(packages))
    found = {name: path for name in names if (path := find(name))}
    if absent := set(names) - set(found):
        raise Problem(f"{', '.join(sorted(absent))} is still missing after its package was installed")
    return found


def conda_install(prefix: Path, packages: list[str], *options: str) -> None:
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if not conda:
        raise Problem(f"needs {', '.join(packages)}: put that on PATH, or install micromamba to fetch it")
    say(f"Installing from conda-forge: {' '.join(packages)}")
    verb = "install" if (prefix / "conda-meta").exists() else "create"
    run(conda, verb, "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge", *options, *packages)


def _apt_install(packages: list[str]) -> None:
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        raise Problem(f"needs these Debian packages, which only root can install: {' '.join(packages)}")
    with locked("apt"):
        say(f"Installing from Debian: {' '.join(packages)}")
        # One unreachable third-party source fails the update; the install says what matters.
        run("sh", "-c", "apt-get update -q || true")
        run(
            *("apt-get", "install", "-qy", "--no-install-recommends", *packages),
            env={"DEBIAN_FRONTEND": "noninteractive"},
        )


def find(name: str) -> Path | None:
    if name.startswith("/"):
        return Path(name) if Path(name).exists() else None
    for folder in [*os.get_exec_path(), "/usr/sbin", "/sbin", str(_PREFIX / "bin")]:
        path = Path(folder, name).absolute()
        if path.is_file() and os.access(path, os.X_OK) and _fits(path):
            return path
    return None


@cache
def _fits(path: Path) -> bool:
    wanted = _CONDA.get(path.name)
    if not wanted or not wanted.fits:
        return True
    try:
        return bool(re.search(wanted.fits, run(path, *wanted.version_arguments.split())))
    except Problem:  # Such as a pyenv shim for a version that is not selected.
        return False
