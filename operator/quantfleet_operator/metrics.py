"""The operator's Prometheus metrics."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

_OURS: dict[str, Any] = {"namespace": "quantfleet", "subsystem": "operator", "registry": REGISTRY}

LEADER = Gauge("leader", "1 if this replica may write", **_OURS)
SEES_CLUSTER = Gauge("sees_cluster", "1 if every watch is alive and the cache is complete", **_OURS)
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
BUILDS = Counter("builds", "Builds that ended, or will be retried", ["outcome"], **_OURS)
ROLLOUTS = Counter("rollouts", "Rollouts that ended", ["outcome"], **_OURS)

# A series that starts at 1 has no increase.
for _outcome in ("passed", "gate_failed", "failed", "retried"):
    BUILDS.labels(_outcome)
for _outcome in ("completed", "failed"):
    ROLLOUTS.labels(_outcome)


class ModelCollector(Collector):
    """Reads each resource's status when scraped, so a deleted resource leaves no series behind."""

    def __init__(self, resources: Callable[[], Iterable[dict[str, Any]]]) -> None:
        self._resources = resources

    def collect(self) -> Iterator[GaugeMetricFamily]:
        def family(name: str, description: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(
                f"quantfleet_model_{name}", description, labels=("namespace", "model", *labels)
            )

        state = family("status", "1, with the phase and the Ready condition's reason", "phase", "reason")
        replicas = family("replicas", "Serving pods that exist")
        ready = family("ready_replicas", "Serving pods that take traffic")
        scores = family("gate_score_percent", "The latest gate's scores", "metric", "precision")
        for resource in self._resources():
            who, status = (
                (resource["metadata"]["namespace"], resource["metadata"]["name"]),
                resource["status"],
            )
            reason = next((c["reason"] for c in status.get("conditions", ()) if c["type"] == "Ready"), "")
            state.add_metric((*who, status.get("phase", "Pending"), reason), 1)
            replicas.add_metric(who, status.get("replicas", 0))
            ready.add_metric(who, status.get("readyReplicas", 0))
            for precision in ("float", "quantized") if "gate" in status else ():
                scores.add_metric((*who, status["gate"]["metric"], precision), status["gate"][precision])
        yield from (state, replicas, ready, scores)
