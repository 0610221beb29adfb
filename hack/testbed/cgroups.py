"""Gives a node cgroups of its own, which its kubelet takes for the whole machine's. For cgroup v1 and v2."""

import os
from pathlib import Path

from hack.host import Problem, run

MOUNT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_V1 = ("cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "pids", "systemd")
_V2 = ("cpu", "cpuset", "memory", "pids")
"""Those whose files the kubelet writes."""


def parents(mount: Path = MOUNT, membership: Path = _MEMBERSHIP) -> list[Path]:
    """Where a node's groups go: as near to the caller's as can be, so that its limits hold for pods too."""
    lines = (line.split(":", 2) for line in membership.read_text().splitlines())
    paths = {name.removeprefix("name="): path.lstrip("/") for _, name, path in lines}
    if _unified(mount):
        return [_nearest_parent(mount, Path(paths[""]))]
    if missing := [name for name in _V1 if name not in paths]:
        raise Problem(
            "the test cluster's nodes need cgroup v2, or v1 with each controller mounted by itself "
            f"({missing[0]} is not); boot with systemd.unified_cgroup_hierarchy=1"
        )
    return [mount / name / paths[name] for name in _V1]


def join(name: str, record: Path) -> None:
    """Moves this process into new groups, and lists them in `record` for their removal."""
    for parent in parents():
        group = parent / name
        with record.open("a") as file:
            print(group, file=file)
        group.mkdir(exist_ok=True)
        if _unified(MOUNT):
            _hand_down(parent, *_V2)
        elif (parent / "cpuset.cpus").exists():
            for setting in ("cpuset.cpus", "cpuset.mems"):
                (group / setting).write_text((parent / setting).read_text())
        (group / "cgroup.procs").write_text(str(os.getpid()))


def mount_own() -> None:
    """Call it in new mount and cgroup namespaces. Mounts a /sys whose cgroups start at this process's."""
    unified = _unified(MOUNT)
    run("sh", "-c", "mount -t sysfs sysfs /sys || true")
    run("mount", "-t", "tmpfs", "tmpfs", MOUNT)
    if unified:
        run("mount", "-t", "cgroup2", "cgroup2", MOUNT)
        # The node's root may hand controllers down to pods only once it holds no process.
        (MOUNT / "daemons").mkdir()
        (MOUNT / "daemons/cgroup.procs").write_text(str(os.getpid()))
        _hand_down(MOUNT, *_listed(MOUNT / "cgroup.controllers"))
        return
    for controller in _V1:
        (MOUNT / controller).mkdir()
        options = "none,name=systemd" if controller == "systemd" else controller
        run("mount", "-t", "cgroup", "-o", options, "cgroup", MOUNT / controller)


def _unified(mount: Path) -> bool:
    return (mount / "cgroup.controllers").exists()


def _nearest_parent(mount: Path, own: Path) -> Path:
    """In v2, a group with processes gives its children no controllers. Only the machine's root is exempt."""
    for group in (mount / path for path in (own, *own.parents)):
        if _listed(group / "cgroup.subtree_control") >= set(_V2):
            return group
    if missing := sorted(set(_V2) - _listed(mount / "cgroup.controllers")):
        raise Problem(
            f"the test cluster's nodes need the cgroup controllers {', '.join(missing)}, "
            f"which {mount}/cgroup.controllers lacks; enable them in the kernel, or for this container"
        )
    # Every group has a type but the machine's root.
    if (mount / "cgroup.type").exists() and _listed(mount / "cgroup.procs"):
        raise Problem(
            "the test cluster's nodes need cgroups, and this container's processes fill its root cgroup; "
            "start the container with --cgroupns=host"
        )
    return mount


def _hand_down(group: Path, *controllers: str) -> None:
    control = group / "cgroup.subtree_control"
    if missing := set(controllers) - _listed(control):
        control.write_text(" ".join(f"+{name}" for name in missing))


def _listed(file: Path) -> set[str]:
    return set(file.read_text().split())
