"""One node: containerd, a kubelet and kube-proxy, in namespaces and cgroups of their own."""

import ctypes
import json
import socket
import sys
from pathlib import Path

from hack.host import run, wait_for
from hack.testbed import cgroups
from hack.testbed.daemons import Daemons
from hack.testbed.network import GATEWAY, PODS, network_of, node_address, pod_subnet

PAUSE_IMAGE = "localhost/pause:1"
"""Static busybox. Tests may run it too."""

_SOCKET = "/run/containerd/containerd.sock"
_NEW_MOUNTS_CGROUPS_AND_HOSTNAME = 0x00020000 | 0x02000000 | 0x04000000
_MACHINE_SETTINGS = (
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
)


def main(state: Path, number: int) -> None:
    name = f"node{number}"
    folder = state / name
    cgroups.join(f"quantfleet-{state.stat().st_ino}-{name}", state / "cgroups")
    with network_of(Path("/run/netns", name)):
        if ctypes.CDLL(None, use_errno=True).unshare(_NEW_MOUNTS_CGROUPS_AND_HOSTNAME):
            raise OSError(ctypes.get_errno(), "unshare failed")
        socket.sethostname(name)
        _mount(folder)
        address = node_address(number)
        links = f"link set lo up\naddr add {address}/24 dev eth0\nlink set eth0 up\n"
        run("ip", "-batch", "-", stdin=f"{links}route add default via {GATEWAY}")
        _configure(folder, number)

        daemons = Daemons(state / "log")
        daemons.start(f"{name}-containerd", "containerd", f"--config={folder}/containerd.toml")
        wait_for("containerd", lambda: run("ctr", "-n", "k8s.io", "images", "import", state / "pause.tar"))
        kubeconfig = f"--kubeconfig={state}/kubeconfig"
        daemons.start(
            f"{name}-kubelet",
            "kubelet",
            kubeconfig,
            f"--config={folder}/kubelet.json",
            f"--node-ip={address}",
        )
        daemons.start(
            f"{name}-kube-proxy",
            "kube-proxy",
            kubeconfig,
            f"--cluster-cidr={PODS}",
            # Zero leaves the machine's settings alone.
            "--conntrack-max-per-core=0",
            "--conntrack-tcp-timeout-established=0",
            "--conntrack-tcp-timeout-close-wait=0",
            "--oom-score-adj=0",
        )
        daemons.supervise()


def _mount(folder: Path) -> None:
    run("mount", "--make-rprivate", "/")
    cgroups.mount_own()
    for own, target in {"lib": "/var/lib", "log": "/var/log", "run": "/run"}.items():
        (folder / own).mkdir(parents=True, exist_ok=True)
        run("mount", "--bind", folder / own, target)
    # The kubelet writes these machine-wide settings, so it gets copies.
    for setting in (Path("/proc/sys", name) for name in _MACHINE_SETTINGS):
        if setting.exists():
            (folder / setting.name).write_text(setting.read_text())
            run("mount", "--bind", folder / setting.name, setting)
    run("mount", "--make-rshared", "/")


def _configure(folder: Path, number: int) -> None:
    (folder / "cni").mkdir(exist_ok=True)
    addresses = {"type": "host-local", "subnet": pod_subnet(number), "routes": [{"dst": "0.0.0.0/0"}]}
    (folder / "cni/10-pods.conflist").write_text(
        json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]})
    )
    (folder / "containerd.toml").write_text(f"""\
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
cni.bin_dir = "/usr/lib/cni"
cni.conf_dir = "{folder}/cni"
registry.config_path = "{folder}/registries"
[plugins."io.containerd.internal.v1.opt"]
path = "{folder}/opt"
""")
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{_SOCKET}",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [GATEWAY],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "volumePluginDir": f"{folder}/volume-plugins",
        "oomScoreAdj": 0,
        "failSwapOn": False,
        # An image that was collected could not be pulled again.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%", "nodefs.inodesFree": "0%"},
        "featureGates": {"KubeletInUserNamespace": True},
    }
    (folder / "kubelet.json").write_text(json.dumps(kubelet))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
