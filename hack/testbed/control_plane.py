"""PID 1 of the cluster: the bridge, etcd, the Kubernetes control plane and DNS. It starts the nodes."""

import os
import sys
from pathlib import Path

from hack.host import run, wait_for
from hack.testbed.daemons import Daemons
from hack.testbed.network import GATEWAY, SERVICES, node_address, pod_subnet


def main(state: Path, nodes: int, controller_options: list[str]) -> None:
    run("mount", "-t", "tmpfs", "tmpfs", "/run")
    _ip("link set lo up", "link add br0 type bridge", f"addr add {GATEWAY}/24 dev br0", "link set br0 up")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")

    daemons = Daemons(state / "log")
    kubeconfig, certificate, key = state / "kubeconfig", state / "tls.crt", state / "tls.key"
    daemons.start("etcd", "etcd", f"--data-dir={state}/etcd")
    daemons.start(
        "kube-apiserver",
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        f"--advertise-address={GATEWAY}",
        f"--tls-cert-file={certificate}",
        f"--tls-private-key-file={key}",
        f"--token-auth-file={state}/tokens.csv",
        "--authorization-mode=RBAC",
        # Some distributions turn this on, and it needs rights that an operator's RBAC easily lacks.
        "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
        f"--service-cluster-ip-range={SERVICES}",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--service-account-key-file={certificate}",
        f"--service-account-signing-key-file={key}",
        "--kubelet-preferred-address-types=InternalIP",
    )
    wait_for("the API server", lambda: run("kubectl", "get", "--raw=/readyz"), timeout=300, interval=1)

    client = [f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0"]
    client += ["--kube-api-qps=200", "--kube-api-burst=400"]
    daemons.start(
        "kube-controller-manager",
        "kube-controller-manager",
        *client,
        f"--root-ca-file={certificate}",
        f"--service-account-private-key-file={key}",
        "--pvclaimbinder-sync-period=2s",
        f"--flex-volume-plugin-dir={state}/volume-plugins",
        *controller_options,
    )
    daemons.start("kube-scheduler", "kube-scheduler", *client)
    if nodes:
        services = f"kubernetes cluster.local {{\n kubeconfig {kubeconfig} test\n}}"
        (state / "Corefile").write_text(f".:53 {{\n bind {GATEWAY}\n {services}\n}}\n")
        daemons.start("coredns", "coredns", "-conf", state / "Corefile")
        for number in range(1, nodes + 1):
            _ip(
                f"netns add node{number}",
                f"link add v{number} type veth peer name eth0 netns node{number}",
                f"link set v{number} master br0 up",
                f"route add {pod_subnet(number)} via {node_address(number)}",
            )
            daemons.start(f"node{number}", sys.executable, "-m", "hack.testbed.node", state, str(number))
        # Only nodes run kube-proxy, so Services are reached through the first.
        _ip(f"route add {SERVICES} via {node_address(1)}")
    daemons.supervise()


def _ip(*commands: str) -> None:
    run("ip", "-batch", "-", stdin="\n".join(commands))


if __name__ == "__main__":
    if os.getpid() != 1:
        sys.exit("this changes mounts and routes, so only `hack/cluster up` may start it")
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
