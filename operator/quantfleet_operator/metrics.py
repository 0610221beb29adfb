"""The operator's Prometheus metrics."""

from collections.abc import Iterable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

_OURS: dict[str, Any] = {"namespace": "quantfleet", "subsystem": "operator", "registry": REGISTRY}

LEADER = Gauge("leader", "1 if this replica may write", **_OURS)
SEES_CLUSTER = Gauge("sees_cluster", "1 if every watch is alive and the cache is complete", **_OURS)
NAMESPACES_LEFT_OUT = Gauge("namespaces_left_out", "Listed namespaces that may not be read", **_OURS)
QUEUE_DEPTH = Gauge("queue_depth", "Resources that wait to be reconciled", **_OURS)
BUILDS_RUNNING = Gauge("builds_running", "Builds that hold a slot", **_OURS)
BUILDS_QUEUED = Gauge("builds_queued", "Builds that wait for a slot", **_OURS)
RECONCILE_SECONDS = Histogram(
    "reconcile_duration_seconds",
    "How long a reconcile takes, its requests included",
    buckets=(0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10),
    **_OURS,
)
RECONCILE_ERRORS = Counter("reconcile_errors", "Reconciles that failed", **_OURS)
WRITES = Counter("writes", "Writes sent to the API server", ["kind"], **_OURS)
LISTS = Counter("lists", "Full lists, at the start and after a watch broke", ["kind"], **_OURS)
BUILDS = Counter("builds", "Builds that ended, or will be retried", ["outcome"], **_OURS)
ROLLOUTS = Counter("rollouts", "Rollouts that ended", ["outcome"], **_OURS)

# A series that starts at 1 has no increase.
for _outcome in ("passed", "gate_failed", "failed", "retried"):
    BUILDS.labels(_outcome)
for _outcome in ("completed", "failed"):
    ROLLOUTS.labels(_outcome)


_MODEL_GAUGES = {
    "status": "1, with the phase and the Ready condition's reason",
    "replicas": "Serving pods that exist",
    "ready_replicas": "Serving pods that take traffic",
    "gate_score_percent": "The latest gate's scores",
}


def page(resources: Iterable[dict[str, Any]]) -> bytes:
    """Reads each resource's status when scraped, so a deleted resource leaves no series behind.

    Their lines are written here, because the library would stop the event loop for a second at 10,000.
    """
    series: dict[str, list[str]] = {name: [] for name in _MODEL_GAUGES}
    for resource in resources:
        metadata, status = resource["metadata"], resource["status"]
        who = f'namespace="{metadata["namespace"]}",model="{metadata["name"]}"'
        reason = next((c["reason"] for c in status.get("conditions", ()) if c["type"] == "Ready"), "")
        state = f"phase={_quoted(status.get('phase', 'Pending'))},reason={_quoted(reason)}"
        series["status"].append(f"{{{who},{state}}} 1")
        series["replicas"].append(f"{{{who}}} {status.get('replicas', 0)}")
        series["ready_replicas"].append(f"{{{who}}} {status.get('readyReplicas', 0)}")
        for precision in ("float", "quantized") if (gate := status.get("gate")) else ():
            which = f'metric={_quoted(gate["metric"])},precision="{precision}"'
            series["gate_score_percent"].append(f"{{{who},{which}}} {gate[precision]}")
    parts = [generate_latest(REGISTRY)]
    for short, lines in series.items():
        name = f"quantfleet_model_{short}"
        head = f"# HELP {name} {_MODEL_GAUGES[short]}\n# TYPE {name} gauge"
        parts.append(f"\n{name}".join([head, *lines]).encode() + b"\n")
    return b"".join(parts)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n") + '"'
