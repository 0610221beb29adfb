"""What the server tells Prometheus. Self-checks appear in none of the request or batch figures."""

from collections.abc import Callable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from quantfleet_api.server import (
    ABANDONED_METRIC,
    CALLERS_OUTCOMES,
    DURATION_METRIC,
    JUDGED_OUTCOMES,
    REQUESTS_METRIC,
)

HEALTHY_METRIC = "quantfleet_engine_healthy"
CERTIFICATE_METRIC = "quantfleet_certificate_expiry_timestamp_seconds"

# Fine enough that a canary's latency can be compared with the old revision's from the buckets alone.
_SECONDS = (
    *(round(step * 10.0**power, 6) for power in range(-3, 1) for step in (1, 1.5, 2.5, 4, 6)),
    *(10, 20, 60),
)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024)


class LabelledMetrics:
    """Metrics that all carry the same labels."""

    def __init__(self, **labels: str) -> None:
        self.registry = CollectorRegistry()
        self._labels = labels

    def counter(self, name: str, description: str) -> Counter:
        return self.counters(name, description)()

    def counters(self, name: str, description: str, *more_labels: str) -> Callable[..., Counter]:
        """The result takes the values of `more_labels`, and gives their series."""
        family = Counter(name, description, [*self._labels, *more_labels], registry=self.registry)
        return partial(family.labels, *self._labels.values())

    def gauge(self, name: str, description: str) -> Gauge:
        return Gauge(name, description, list(self._labels), registry=self.registry).labels(**self._labels)

    def histogram(self, name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
        family = Histogram(name, description, list(self._labels), registry=self.registry, buckets=buckets)
        return family.labels(**self._labels)

    def render(self) -> bytes:
        return generate_latest(self.registry)


class Metrics(LabelledMetrics):
    def __init__(self, model: str, revision: str) -> None:
        super().__init__(model=model, revision=revision)
        ProcessCollector(registry=self.registry)

        requests = self.counters(REQUESTS_METRIC, "Inference requests.", "outcome")
        self.requests = {outcome: requests(outcome) for outcome in (*JUDGED_OUTCOMES, *CALLERS_OUTCOMES)}
        self.duration = self.histogram(DURATION_METRIC, "Successful requests, arrival to answer.", _SECONDS)
        self.abandoned = self.histogram(ABANDONED_METRIC, "Waiting until the caller gave up.", _SECONDS)
        self.queue = self.histogram("quantfleet_queue_duration_seconds", "Waiting for a worker.", _SECONDS)
        self.compute = self.histogram("quantfleet_compute_duration_seconds", "Running a batch.", _SECONDS)
        self.batch_size = self.histogram("quantfleet_batch_size", "Rows in a batch, before padding.", _ROWS)
        self.pending = self.gauge("quantfleet_pending_requests", "Requests waiting or running.")
        self.pending_bytes = self.gauge("quantfleet_pending_request_bytes", "The bodies of pending requests.")
        self.memory_used = self.gauge("quantfleet_request_memory_bytes", "All the memory that requests hold.")
        self.memory_budget = self.gauge("quantfleet_request_memory_budget_bytes", "The most that they may.")
        self.queued = self.gauge("quantfleet_queued_samples", "Samples or raw tensors waiting for a worker.")
        self.healthy = self.gauge(HEALTHY_METRIC, "0 while the engine hangs or fails its check.")
