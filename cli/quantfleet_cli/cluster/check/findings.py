"""What the check saw, printed as it goes and again at the end, in a form to paste into a bug."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

from quantfleet_api.failures import Failure
from quantfleet_cli.cluster.kubectl import Kubectl
from quantfleet_cli.cluster.npus import NPU_NAMES, read_nodes

_NODE_INFO = ("osImage", "kernelVersion", "containerRuntimeVersion", "kubeletVersion")


class Findings:
    def __init__(self, kubectl: Kubectl) -> None:
        self._kubectl = kubectl
        self._lines: list[str] = []

    def note(self, line: str) -> None:
        self._lines.append(line)
        print(line, flush=True)

    def report(self) -> str:
        kubectl = self._kubectl
        facts = [
            f"quantfleet {metadata.version('quantfleet')}",
            *_readable("Kubernetes", lambda: [_server_version(kubectl)]),
            *_readable("Nodes", lambda: npu_nodes(read_nodes(kubectl))),
        ]
        return "\n".join(["", "For a bug report:", "", "```text", *facts, "", *self._lines, "```", ""])


def npu_nodes(nodes: Sequence[dict[str, Any]]) -> list[str]:
    """One line for each kind of node that has anything of Furiosa's. No name or address is in it."""
    kinds: Counter[str] = Counter()
    for node in nodes:
        status, labels = node["status"], node["metadata"].get("labels", {})
        ours = {name: count for name, count in status.get("allocatable", {}).items() if name in NPU_NAMES}
        ours |= {k: v for k, v in labels.items() if "furiosa.ai/" in k and "/machine." not in k}
        if ours:
            info = filter(None, map(status.get("nodeInfo", {}).get, _NODE_INFO))
            kinds[", ".join([*(f"{name}={value}" for name, value in sorted(ours.items())), *info])] += 1
    return [f"{count} with {kind}" for kind, count in kinds.most_common()] or ["none shows an NPU"]


def _server_version(kubectl: Kubectl) -> str:
    return str(json.loads(kubectl.run("get", "--raw=/version"))["gitVersion"])


def _readable(title: str, read: Callable[[], list[str]]) -> list[str]:
    """A user who may only apply models still gets the rest of the report."""
    try:
        return [f"{title}: {line}" for line in read()]
    except Failure as failure:
        return [f"{title}: not known ({failure.message})"]
