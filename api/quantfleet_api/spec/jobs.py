"""How the build's Jobs run. Nothing here changes what they build."""

from pydantic import Field

from quantfleet_api.spec.pods import PodOptions


class Jobs(PodOptions):
    active_deadline_seconds: int = Field(default=21_600, ge=1, le=2_592_000)
    """How long each Job may take, including the time that its pod waits to start.
    For RNGD, whose kernels compile slowly, two days unless set."""
    backoff_limit: int = Field(default=30, ge=0, le=10_000)
    """How often a build is retried after a transient error, such as an eviction or an unreachable source.
    The pause doubles from 10 seconds to 15 minutes. Bad input is never retried."""
    ttl_seconds_after_finished: int = Field(default=86_400, ge=60, le=2_592_000)
    """How long a finished Job and its logs are kept. Its result is kept apart, so it does not run again."""
