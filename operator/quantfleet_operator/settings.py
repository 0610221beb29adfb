"""How this installation is set up. The chart writes these from its values."""

from typing import Any, Literal

from pydantic import Field

from quantfleet_api.schema import Record


class Images(Record):
    build: str
    serve: str
    warboy: str
    pull_policy: str = "IfNotPresent"
    pull_secrets: list[str] = Field(default_factory=list)


class Election(Record):
    namespace: str
    name: str


class Settings(Record):
    images: Images
    store_url: str
    store_bundled: bool = True
    store_secret: str | None = None
    """For the user's own registry: a dockerconfigjson Secret of this name in each model's namespace."""
    simulate_npus: bool = False
    serving_priority_class: str | None = None
    """Keeps other pods from taking an NPU that a rollout has just freed."""
    node_cache_path: str | None = None
    """A folder on each node where serving pods keep artifacts."""
    job_env: list[dict[str, Any]] = Field(default_factory=list)
    job_resources: dict[str, Any] = Field(default_factory=dict)
    max_concurrent_builds: int = Field(default=4, ge=1)
    lease: Election | None = None
    """Without one, this process must be the only operator."""
    http_host: str = "127.0.0.1"
    http_port: int | None = None
    """Where probes and metrics are served, if anywhere."""
    log_format: Literal["json", "text"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    def repository(self, namespace: str) -> str:
        return f"{self.store_url.rstrip('/')}/{namespace}"
