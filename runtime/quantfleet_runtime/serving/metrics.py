"""What the server tells Prometheus. Self-checks appear in none of the request or batch figures."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from quantfleet_api.server import (
    ABANDONED_METRIC,
    CALLERS_OUTCOMES,
    DURATION_METRIC,
    JUDGED_OUTCOMES,
    REQUESTS_METRIC,
)

# Fine enough that a canary's latency can be compared with the old revision's from the buckets alone.
_SECONDS = (
    *(round(step * 10.0**power, 6) for power in range(-3, 1) for step in (1, 1.5, 2.5, 4, 6)),
    *(10, 20, 60),
)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024)


class Metrics:
    def __init__(self, model: str, revision: str) -> None:
        self.registry = CollectorRegistry()
        self._labels = {"model": model, "revision": revision}
        ProcessCollector(registry=self.registry)

        requests = Counter(
            REQUESTS_METRIC, "Inference requests.", [*self._labels, "outcome"], registry=self.registry
        )
        self.requests = {
            outcome: requests.labels(**self._labels, outcome=outcome)
            for outcome in (*JUDGED_OUTCOMES, *CALLERS_OUTCOMES)
        }
        self.duration = self._histogram(DURATION_METRIC, "Successful requests, arrival to answer.", _SECONDS)
        self.abandoned = self._histogram(ABANDONED_METRIC, "Waiting until the caller gave up.", _SECONDS)
        self.queue = self._histogram("quantfleet_queue_duration_seconds", "Waiting for a worker.", _SECONDS)
        self.compute = self._histogram("quantfleet_compute_duration_seconds", "Running a batch.", _SECONDS)
        self.batch_size = self._histogram("quantfleet_batch_size", "Rows in a batch, before padding.", _ROWS)
        self.pending = self._gauge("quantfleet_pending_requests", "Requests waiting or running.")
        self.pending_bytes = self._gauge(
            "quantfleet_pending_request_bytes", "The bodies of pending requests."
        )
        self.queued = self._gauge("quantfleet_queued_samples", "Samples or raw tensors waiting for a worker.")
        self.healthy = self._gauge(
            "quantfleet_engine_healthy", "0 while the engine hangs or fails its check."
        )

    def render(self) -> bytes:
        return generate_latest(self.registry)

    def _histogram(self, name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
        family = Histogram(name, description, list(self._labels), registry=self.registry, buckets=buckets)
        return family.labels(**self._labels)

    def _gauge(self, name: str, description: str) -> Gauge:
        return Gauge(name, description, list(self._labels), registry=self.registry).labels(**self._labels)
