"""How this installation is set up. The chart writes these from its values."""

from typing import Any, Literal

from pydantic import Field

from quantfleet_api.schema import Record


class Images(Record):
    build: str
    serve: str
    warboy: str
    rngd: str
    furiosa_llm: str = "docker.io/furiosaai/furiosa-llm:2026.4.0"
    """An artifact of another release is served by that tag of the same repository."""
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
    store_ca_bundle: str | None = None
    """For the user's own registry: the certificates of its private CA, in PEM."""
    signing_secret: str | None = None
    """A Secret of this name in each model's namespace holds the key that signs what passes its gate."""
    trusted_keys: list[str] = Field(default_factory=list)
    """Public keys in PEM. With any, imports and servers refuse an artifact that none has signed."""
    simulate_npus: bool = False
    serving_priority_class: str | None = None
    """Keeps other pods from taking an NPU that a rollout has just freed."""
    device_group_id: int | None = None
    """The group that may open the nodes' device files, where a resource names none."""
    node_cache_path: str | None = None
    """A folder on each node where serving pods keep artifacts."""
    job_env: list[dict[str, Any]] = Field(default_factory=list)
    job_resources: dict[str, Any] = Field(default_factory=dict)
    rngd_job_resources: dict[str, Any] = Field(default_factory=dict)
    """In place of `job_resources`, for the Jobs of an RNGD build that is not simulated."""
    allow_unconfined_seccomp: bool = False
    """Whether furiosa-llm may run as it must, with no filter on its system calls."""
    assigned_user_ids: bool = False
    """Whether the cluster gives each pod its user and groups, and refuses a pod that names its own."""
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
