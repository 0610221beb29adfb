"""`quantfleet fleet`."""

from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from quantfleet_api.devices import REVISION_LABEL
from quantfleet_cli.cluster.kubectl import Kubectl, is_ready
from quantfleet_cli.cluster.npus import NPU_NAMES, claimed_devices, read_slices, with_slices
from quantfleet_cli.cluster.printing import print_data, print_table
from quantfleet_operator.kube.naming import MODEL_LABEL
from quantfleet_operator.kube.objects import KubeObject


def fleet(args: Namespace) -> None:
    kubectl = Kubectl(args)
    nodes = kubectl.get("nodes", *(["--selector", args.selector] if args.selector else []))["items"]
    # Every namespace's pods, whoever made them, because any of them may hold a device.
    running = "--field-selector=status.phase!=Succeeded,status.phase!=Failed"
    pods = kubectl.get("pods", "--all-namespaces", running)["items"]
    slices = read_slices(kubectl)
    claims = kubectl.get("resourceclaims.v1.resource.k8s.io", "--all-namespaces")["items"] if slices else []
    entries = summarize(with_slices(nodes, slices), pods, args.namespace, claimed_devices(slices, claims))
    if args.output:
        print_data({"items": entries}, args.output)
        return
    rows = [("NODE", "STATUS", "NPU", "USED", "FREE", "REVISIONS")]
    for entry in entries:
        revisions = ", ".join(
            f"{r['namespace']}/{r['model']}@{r['revision']} ({r['ready']}/{r['pods']})"
            for r in entry["revisions"]
        )
        npus = [
            ",".join(str(npu[key]) for npu in entry["npus"]) or "-" for key in ("resource", "used", "free")
        ]
        rows.append((entry["node"], entry["status"], npus[0], npus[1], npus[2], revisions or "-"))
    print_table(rows)


def summarize(
    nodes: Sequence[KubeObject],
    pods: Sequence[KubeObject],
    namespace: str | None,
    claimed: Mapping[tuple[str, str], int],
) -> list[KubeObject]:
    """`namespace` narrows the revisions shown, not the devices counted."""
    on_node = defaultdict(list)
    for pod in pods:
        on_node[pod["spec"].get("nodeName")].append(pod)
    return [
        {
            "node": (name := node["metadata"]["name"]),
            "status": ("Ready" if is_ready(node) else "NotReady")
            + (",SchedulingDisabled" if node["spec"].get("unschedulable") else ""),
            "npus": _npus(node, on_node[name], claimed),
            "revisions": _revisions(
                [p for p in on_node[name] if namespace in (None, p["metadata"]["namespace"])]
            ),
        }
        for node in nodes
    ]


def _npus(
    node: KubeObject, pods: Sequence[KubeObject], claimed: Mapping[tuple[str, str], int]
) -> list[KubeObject]:
    limits = [c.get("resources", {}).get("limits", {}) for pod in pods for c in pod["spec"]["containers"]]
    found = []
    for resource in NPU_NAMES:
        total = int(node["status"].get("allocatable", {}).get(resource, 0))
        used = sum(int(limit.get(resource, 0)) for limit in limits)
        used += claimed.get((node["metadata"]["name"], resource), 0)
        if total or used:
            found.append({"resource": resource, "used": used, "free": max(0, total - used)})
    return found


def _revisions(pods: Sequence[KubeObject]) -> list[KubeObject]:
    counts: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for pod in pods:
        labels = pod["metadata"].get("labels", {})
        if REVISION_LABEL in labels and MODEL_LABEL in labels:
            key = (pod["metadata"]["namespace"], labels[MODEL_LABEL], labels[REVISION_LABEL])
            counts[key].update(pods=1, ready=int(is_ready(pod)))
    return [
        {"namespace": namespace, "model": model, "revision": revision, "pods": n["pods"], "ready": n["ready"]}
        for (namespace, model, revision), n in sorted(counts.items())
    ]
