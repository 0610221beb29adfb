"""The main metrics of furiosa-llm, under its names and labels."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from quantfleet_api.llm_server import ENGINE_METRICS_PREFIX, GENERATED_TOKENS_METRIC, TOKEN_LATENCY_METRIC

_SECONDS = tuple(round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6))


class EngineMetrics:
    def __init__(self, model: str) -> None:
        registry = self._registry = CollectorRegistry()
        labels = self._labels = {"model_name": model, "engine": "0"}
        names, prefix = list(labels), ENGINE_METRICS_PREFIX

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(name, text, names, registry=registry).labels(**labels)

        def counter(name: str, text: str) -> Counter:
            return Counter(name, text, names, registry=registry).labels(**labels)

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(name, text, names, registry=registry, buckets=_SECONDS).labels(**labels)

        self.running = gauge(f"{prefix}num_requests_running", "Requests that are generating.")
        self.waiting = gauge(f"{prefix}num_requests_waiting", "Requests that wait for their turn.")
        self.prompt_tokens = counter(f"{prefix}prompt_tokens_total", "Tokens read.")
        self.generated_tokens = counter(GENERATED_TOKENS_METRIC, "Tokens generated.")
        self.first_token = seconds(f"{prefix}time_to_first_token_seconds", "From arrival to the first token.")
        self.between_tokens = seconds(TOKEN_LATENCY_METRIC, "From one token to the next.")
        self.duration = seconds(f"{prefix}e2e_request_latency_seconds", "From arrival to the last token.")
        self._finished = Counter(
            f"{prefix}request_success_total",
            "Finished requests.",
            [*names, "finished_reason"],
            registry=registry,
        )

    def finished(self, reason: str) -> None:
        self._finished.labels(**self._labels, finished_reason=reason).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)
