"""The contract between the operator and a serving pod."""

from typing import Any

from pydantic import Field

from quantfleet_api.schema import Record

SERVER_COMMAND = ("python", "-m", "quantfleet_runtime.serving")
CONFIG_VARIABLE = "QUANTFLEET_SERVER"
PROCESSES_VARIABLE = "QUANTFLEET_PROCESSES"
"""Set by the user, in `serving.env`: how many processes take requests, or `auto`."""

HTTP_PORT = 8080
GRPC_PORT = 8081
HTTPS_PORT = 8443
GRPCS_PORT = 8444
"""With TLS, `HTTP_PORT` stays open for probes and metrics."""
LIVE_PATH = "/v2/health/live"
READY_PATH = "/v2/health/ready"
METRICS_PATH = "/metrics"
PUBLIC_PATHS = (LIVE_PATH, READY_PATH, METRICS_PATH)

TOKEN_KEY = "token"
TOKEN_FILE = "/var/run/quantfleet/server/token"
"""Where that key of `serving.server.tokenSecretRef` is mounted. With `allKeys`, a folder of every key."""

TLS_KEYS = ("tls.crt", "tls.key")
TLS_FOLDER = "/var/run/quantfleet/tls"
"""Where those keys of `serving.server.tls.secretRef` are mounted."""

VERIFY_OPTION = "verifySignatures"
"""Goes into `ServerConfig.server` with any trusted key. An image from before signatures would ignore the
keys, but it refuses an option that it does not know."""

DRAIN_SECONDS = 30
"""The longest that a server works on after SIGTERM."""
LINGER_SECONDS = 5
"""Kubernetes sends SIGTERM while the pod is still being taken out of its Service. So a server goes on
accepting until requests have stopped coming, but no longer than this."""

REQUESTS_METRIC = "quantfleet_requests_total"
"""Inference requests, by `outcome`."""
JUDGED_OUTCOMES = ("success", "invalid", "rejected", "error")
"""Invalid is input that the model refuses, and rejected is overload."""
CALLERS_OUTCOMES = ("unauthenticated", "abandoned")
"""No token, or a caller that left or whose own deadline passed. Neither says how good a revision is."""
DURATION_METRIC = "quantfleet_request_duration_seconds"
"""A histogram of successful requests, from arrival to answer."""
ABANDONED_METRIC = "quantfleet_abandoned_wait_seconds"
"""A histogram of how long a caller had waited when it gave up on a request that had arrived whole."""

OBSERVED_METRIC = "quantfleet_observed_total"
"""A sample of the requests, by `signal` and `bin`. Each adds one in all to the bins of a signal."""
EXPECTED_METRIC = "quantfleet_expected_rows"
"""The same for the rows of the build: the gate's for `of="answers"`, calibration's for `of="inputs"`."""
CLASS_SIGNAL = "class"


class ServerConfig(Record):
    name: str
    """The model's name in the protocol's routes."""
    revision: str
    repository: str
    digest: str
    simulate: bool = False
    devices: int = 1
    """How many NPUs the pod was given. For Warboy, how many copies of the model they hold."""
    cache_dir: str | None = None
    """A folder that outlives the pod, to keep the artifact's blobs in."""
    trusted_keys: list[str] | None = None
    """Public keys in PEM, of which one must have signed the artifact."""
    self_check: dict[str, Any] = Field(default_factory=dict)
    """`serving.selfCheck`, as written."""
    server: dict[str, Any] = Field(default_factory=dict)
    """`serving.server`, as written."""
