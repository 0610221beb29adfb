"""Where the test cluster's nodes get their cgroups. Folders stand in for the kernel's."""

import pytest

from hack.host import Problem
from hack.testbed import cgroups
from tests.support.folders import write

ALL = "cpuset cpu io memory pids"
SESSION = "user.slice/user-0.slice/session-1.scope"


def parents(tmp_path, membership, files):
    mount = write(tmp_path / "cgroup", {name: text.encode() for name, text in files.items()})
    (tmp_path / "membership").write_text(membership)
    return [str(path.relative_to(mount)) for path in cgroups.parents(mount, tmp_path / "membership")]


@pytest.mark.parametrize(
    ("root", "users", "user", "expected"),
    [
        (ALL, ALL, "cpuset cpu memory pids", "user.slice/user-0.slice"),
        (ALL, ALL, "cpu memory pids", "user.slice"),
        ("memory pids", "memory pids", "memory pids", "."),
    ],
)
def test_v2_nests_under_the_nearest_group_that_hands_down_the_controllers(
    tmp_path, root, users, user, expected
):
    handed_down = {".": root, "user.slice": users, "user.slice/user-0.slice": user, SESSION: ""}
    files = {f"{group}/cgroup.subtree_control": names for group, names in handed_down.items()}
    files |= {"cgroup.controllers": ALL, "cgroup.procs": "2\n"}
    assert parents(tmp_path, f"0::/{SESSION}\n", files) == [expected]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"cgroup.controllers": "cpuset cpu pids"}, "controllers memory,"),
        ({"cgroup.controllers": ALL, "cgroup.type": "domain", "cgroup.procs": "1\n"}, "--cgroupns=host"),
    ],
)
def test_v2_says_why_it_cannot_hold_a_node(tmp_path, files, words):
    with pytest.raises(Problem, match=words):
        parents(tmp_path, "0::/\n", {"cgroup.subtree_control": "", **files})


def test_v1_nests_under_the_callers_groups_and_needs_each_controller_by_itself(tmp_path):
    names = ("cpu", "cpuacct", "cpuset", "devices", "freezer", "blkio", "pids", "name=systemd")
    hybrid = "".join(f"1:{name}:/\n" for name in names) + "4:memory:/job\n0::/\n"
    files = {"unified/cgroup.controllers": ""}
    assert {"cpu", "memory/job", "systemd"} < set(parents(tmp_path, hybrid, files))
    with pytest.raises(Problem, match="unified_cgroup_hierarchy"):
        parents(tmp_path, hybrid.replace("cpu:/\n1:cpuacct", "cpu,cpuacct"), files)
