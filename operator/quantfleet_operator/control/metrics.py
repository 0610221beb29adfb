"""The operator's own Prometheus metrics."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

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
for _outcome in ("passed", "unscored", "gate_failed", "failed", "retried"):
    BUILDS.labels(_outcome)
for _outcome in ("completed", "failed"):
    ROLLOUTS.labels(_outcome)
