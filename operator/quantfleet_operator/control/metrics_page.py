"""The metrics page. A resource's series are made from its status, so a deleted one leaves none behind.

Their lines are written here, because the library would stop the event loop for a second at 10,000.
"""

from collections.abc import Iterable
from itertools import chain

from prometheus_client import generate_latest

from quantfleet_operator.control.cache import Entry
from quantfleet_operator.control.metrics import REGISTRY
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.conditions import condition

_PREFIX = "quantfleet_model_"
_GAUGES = {
    "status": "1, with the phase and the Ready condition's reason",
    "replicas": "Serving pods that exist",
    "ready_replicas": "Serving pods that take traffic",
    "gate_score_percent": "The latest gate's scores",
}
_HEADS = tuple(
    f"# HELP {_PREFIX}{name} {meaning}\n# TYPE {_PREFIX}{name} gauge\n".encode()
    for name, meaning in _GAUGES.items()
)


class MetricsPage:
    """Keeps the lines from one scrape to the next, because few resources change in between."""

    def __init__(self) -> None:
        self._lines: dict[int, tuple[bytes, ...]] = {}

    def render(self, models: Iterable[Entry]) -> bytes:
        known = self._lines
        self._lines = {m.fingerprint: known.get(m.fingerprint) or _lines_of(m.read()) for m in models}
        gauges = zip(_HEADS, *self._lines.values(), strict=True)
        return b"".join(chain([generate_latest(REGISTRY)], *gauges))


def _lines_of(resource: KubeObject) -> tuple[bytes, ...]:
    """A block of lines for each gauge."""
    metadata, status = resource["metadata"], resource["status"]
    who = f'namespace="{metadata["namespace"]}",model="{metadata["name"]}"'
    phase, reason = status.get("phase", "Pending"), condition(status, "Ready").get("reason", "")
    gate = status.get("gate")
    samples = {
        "status": {f",phase={_quoted(phase)},reason={_quoted(reason)}": 1},
        "replicas": {"": status.get("replicas", 0)},
        "ready_replicas": {"": status.get("readyReplicas", 0)},
        "gate_score_percent": {
            f',metric={_quoted(gate["metric"])},precision="{precision}"': gate[precision]
            for precision in (("float", "quantized") if gate else ())
        },
    }
    return tuple(
        "".join(f"{_PREFIX}{name}{{{who}{more}}} {value}\n" for more, value in samples[name].items()).encode()
        for name in _GAUGES
    )


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n") + '"'
