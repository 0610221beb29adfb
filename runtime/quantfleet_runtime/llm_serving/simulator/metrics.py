"""The main metrics of furiosa-llm, under its names and labels."""

from functools import partial

from quantfleet_api.llm_server import ENGINE_METRICS_PREFIX, GENERATED_TOKENS_METRIC, TOKEN_LATENCY_METRIC
from quantfleet_runtime.serving.metrics import LabelledMetrics

_SECONDS = tuple(round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6))


class EngineMetrics(LabelledMetrics):
    def __init__(self, model: str) -> None:
        super().__init__(model_name=model, engine="0")
        prefix, seconds = ENGINE_METRICS_PREFIX, partial(self.histogram, buckets=_SECONDS)
        self.running = self.gauge(f"{prefix}num_requests_running", "Requests that are generating.")
        self.waiting = self.gauge(f"{prefix}num_requests_waiting", "Requests that wait for their turn.")
        self.prompt_tokens = self.counter(f"{prefix}prompt_tokens_total", "Tokens read.")
        self.generated_tokens = self.counter(GENERATED_TOKENS_METRIC, "Tokens generated.")
        self.first_token = seconds(f"{prefix}time_to_first_token_seconds", "From arrival to the first token.")
        self.between_tokens = seconds(TOKEN_LATENCY_METRIC, "From one token to the next.")
        self.duration = seconds(f"{prefix}e2e_request_latency_seconds", "From arrival to the last token.")
        self.finished = self.counters(
            f"{prefix}request_success_total", "Finished requests.", "finished_reason"
        )
