"""Options of the server inside each serving pod."""

from typing import Literal

from pydantic import Field

from quantfleet_api.schema import Section
from quantfleet_api.spec.data import SecretRef
from quantfleet_api.spec.pods import KubernetesValue


class SelfCheck(Section):
    tolerance: float = Field(default=0.1, ge=0, lt=1)
    """How far each answer may be from the one recorded at build time, from 0 (equal) to 1 (unrelated)."""
    interval_seconds: int = Field(default=30, ge=1, le=86_400)
    """How often a running pod repeats the check, so that a broken device is noticed without traffic."""
    timeout_seconds: int = Field(default=60, ge=1, le=3600)
    """How long one run of the model may take before the engine counts as hung and the probes fail."""


class TokenSecretRef(SecretRef):
    all_keys: bool = False
    """Whether every key of the Secret is a caller's name, and its value a valid token. Keys can then be
    added and removed with no restart, which rotates a token with no failed request."""


class Tls(Section):
    secret_ref: SecretRef
    """A Secret of type kubernetes.io/tls. A renewed certificate needs no restart."""
    allow_plaintext: bool = False
    """Whether the ports without TLS serve the model too, for callers that have yet to move, or `route`."""


class Server(Section):
    token_secret_ref: TokenSecretRef | None = None
    """A Secret whose `token` key callers must send as a bearer token. Health and metrics need none."""
    tls: Tls | None = None
    """Serves REST on port 8443 and gRPC on 8444 with TLS, in place of the usual ports. Not for RNGD."""
    access_log: bool = False
    """Whether to log each request's caller, route, status and duration. Not for RNGD."""
    max_batch_size: int = Field(default=16, ge=1, le=1024)
    """The most rows that run together. A model compiled for one batch size uses that size instead.
    For RNGD, the most requests that generate at once, which furiosa-llm chooses unless this is set."""
    max_pending_requests: int = Field(default=256, ge=1, le=100_000)
    """How many requests a pod holds, waiting or running. Further ones get 429 or RESOURCE_EXHAUSTED."""
    request_timeout_milliseconds: int = Field(default=20_000, ge=1, le=3_600_000)
    """How long a request may take from arrival to answer. It then gets 504 or DEADLINE_EXCEEDED.
    For RNGD, ten minutes unless set, and also how long a stopping pod may take to finish its streams."""
    max_request_bytes: int = Field(default=32 << 20, ge=1024, le=1 << 30)
    """The largest request body or gRPC message, and the most that its tensors may take once decoded."""
    threads: int | None = Field(default=None, ge=1, le=256)
    """CPU threads for one run of the model. By default the container's CPU limit, up to 4."""
    workers: int | None = Field(default=None, ge=1, le=256)
    """How many batches run at once. By default the CPU limit divided by `threads`, or 4 for each NPU."""
    tool_call_parser: (
        Literal["hermes", "llama3_json", "qwen3_coder", "qwen3_xml", "openai", "gemma4", "solar_open"] | None
    ) = None
    """For RNGD: how the model writes tool calls. Requests with `tool_choice: auto` need it."""
    reasoning_parser: (
        Literal["qwen3", "deepseek_r1", "exaone4", "deepseek_v3", "gemma4", "solar_open"] | None
    ) = None
    """For RNGD: how the model marks its reasoning, which is then returned apart from the answer."""
    chat_template_kwargs: KubernetesValue = Field(default_factory=dict)
    """For RNGD: arguments of the chat template, such as `enable_thinking: false`. A request's own win."""
    pipeline_parallel_size: int = Field(default=1, ge=1, le=16)
    """For RNGD: into how many stages the layers are split, which leaves more memory for long contexts.
    Each stage takes the devices of `rngd.tensorParallelSize`."""

    @property
    def only_tls(self) -> bool:
        return self.tls is not None and not self.tls.allow_plaintext
