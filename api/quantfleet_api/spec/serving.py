"""Where the model runs, and how a new revision replaces the old one."""

from typing import Annotated, Literal

from pydantic import Field

from quantfleet_api.schema import STORED_DEFAULT, Rule, Section
from quantfleet_api.server import GRPC_PORT, HTTP_PORT
from quantfleet_api.spec.pods import KubernetesValue, LabelValue, PodOptions, int_or_string
from quantfleet_api.spec.route import Route
from quantfleet_api.spec.server import SelfCheck, Server

_SHARE = int_or_string(r"^([1-9][0-9]?|100)%$", 1, "a count of at least 1, or a percentage from 1% to 100%")
Share = Annotated[int | str, _SHARE[0], _SHARE[1]]
"""A count of replicas, or a percentage of them."""


def count_of(share: int | str, replicas: int) -> int:
    """A percentage rounds down, but never to nothing: a rollout or a drain could not move."""
    return share if isinstance(share, int) else max(1, replicas * int(share.removesuffix("%")) // 100)


class Devices(Section):
    per_replica: int | None = Field(default=None, ge=1, le=64)
    """How many NPUs each pod gets. By default one, or as many RNGDs as the tensor-parallel size takes.
    A multiple of that runs several copies of a language model in one pod."""
    resource_name: str | None = Field(
        default=None, max_length=317, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?/[A-Za-z0-9][-A-Za-z0-9_.]*$"
    )
    """The extended resource to request. By default the one that the matching nodes advertise."""
    device_class_name: Literal["npu.furiosa.ai"] | None = None
    """Claims the NPUs from this DeviceClass, in place of a device plugin's resource. It needs Kubernetes
    1.34 and Furiosa's DRA driver."""
    group_id: int | None = Field(default=None, ge=0, le=2_147_483_647)
    """The group that may open the device's files: `furiosa`, on the nodes. By default the chart's."""

    rules = (
        Rule(
            field="deviceClassName",
            message="cannot be set together with resourceName; remove one of them",
            cel="!has(self.deviceClassName) || !has(self.resourceName)",
            holds=lambda s: not (s.device_class_name and s.resource_name),
        ),
    )


class Service(Section):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """How the Service is exposed."""
    port: int = Field(default=HTTP_PORT, ge=1, le=65_535)
    """The Service's port for REST."""
    grpc_port: int = Field(default=GRPC_PORT, ge=1, le=65_535)
    """The Service's port for gRPC."""
    labels: dict[str, LabelValue] = Field(default_factory=dict, max_length=64)
    """More labels for the Service."""
    annotations: dict[str, Annotated[str, Field(max_length=16_384)]] = Field(
        default_factory=dict, max_length=64
    )
    """Annotations for the Service, such as a load balancer's options."""

    rules = (
        Rule(
            field="grpcPort",
            message="must differ from port",
            cel=f"(has(self.port) ? self.port : {HTTP_PORT})"
            f" != (has(self.grpcPort) ? self.grpcPort : {GRPC_PORT})",
            holds=lambda s: s.port != s.grpc_port,
        ),
    )


class Analysis(Section):
    min_requests: int = Field(default=10, ge=1, le=1_000_000_000)
    """A revision that has had fewer requests is not judged by them, so a quiet service rolls out."""
    max_error_increase_points: float = Field(default=1.0, ge=0, le=100)
    """By how many percentage points the share of failed or shed requests may exceed the old revision's."""
    max_invalid_increase_points: float = Field(default=20.0, ge=0, le=100)
    """The same for requests refused as the caller's fault, which rise when a model's inputs change."""
    max_latency_ratio: float = Field(default=2.0, ge=1, le=1_000_000)
    """How many times the old revision's 90th percentile of latency the new one's may be.
    For RNGD, latency is the time between two tokens."""
    max_answer_shift_points: float | None = Field(default=None, ge=0, le=100)
    """How many percentage points of the live answers may move to other classes, beyond the difference
    that the two revisions' gates saw. Unset, such a shift is only a warning."""


class Rollout(Section):
    approval: Literal["Automatic", "Manual"] = "Automatic"
    """With Manual, a new revision runs as one pod behind the Service NAME-preview, and takes no other
    traffic until `quantfleet approve`. A model's first revision needs none, and neither does a return to a
    kept one, unless it is a revert across an upgrade."""
    steps: list[Annotated[int, Field(ge=1, le=100)]] = Field(default=[25, 50], max_length=20)
    """The percentages to pause at, between the one canary and all: of the replicas, and with `route` of
    its requests too. By default 25 and 50."""
    pause_seconds: int = Field(default=30, ge=0, le=604_800)
    """How long the new revision is watched at the canary, at each step and at full width."""
    deadline_seconds: int = Field(default=600, ge=1, le=604_800)
    """How long a rollout may go without one more ready replica, pauses aside, before it is rolled back.
    For RNGD, an hour unless set."""
    max_unavailable: Share = 1
    """How many replicas may be stopped to make room, when no device is free. A count or a percentage."""
    max_surge: Share = "25%"
    """How many new pods may be starting or waiting for a device at once. A count or a percentage."""
    allow_downtime: bool = False
    """Whether the last ready replica may be stopped, when the new revision needs its device."""
    analysis: Analysis = Analysis()
    """How much worse than the old revision the new one may do, by the pods' own metrics."""


class DisruptionBudget(Section):
    enabled: bool = True
    """Whether the replicas have a PodDisruptionBudget. With placement EveryNode they never do."""
    max_unavailable: Share = 1
    """How many replicas a drain may take at once. A count or a percentage."""
    min_available: int = Field(default=0, ge=0, le=10_000)
    """How many ready replicas a drain must leave. With 1 it waits rather than take the last one."""


class Serving(PodOptions):
    replicas: int = Field(default=1, ge=0, le=10_000, json_schema_extra=STORED_DEFAULT)
    """How many pods serve the model. Placement EveryNode ignores it."""
    placement: Literal["Replicas", "EveryNode"] = "Replicas"
    """Replicas spreads `replicas` pods over nodes and zones. EveryNode keeps one on each eligible node."""
    devices: Devices = Devices()
    """The NPUs of each pod."""
    topology_spread_constraints: list[KubernetesValue] | None = Field(default=None, max_length=16)
    """Replaces the default spreading. One with no labelSelector counts the pods of its own revision."""
    service: Service = Service()
    """The Service in front of every revision."""
    route: Route | None = None
    """An HTTPRoute and a GRPCRoute on your Gateway, whose weights follow a rollout's steps."""
    rollout: Rollout = Rollout()
    """How a new revision replaces the old one."""
    disruption_budget: DisruptionBudget = DisruptionBudget()
    """How replicas are protected from drains."""
    revision_history_limit: int = Field(default=5, ge=0, le=100)
    """How many earlier revisions and artifacts are kept, for `quantfleet undo` or a revert with no Job."""
    node_cache: bool = True
    """Whether pods use the node-local cache, if the chart has one. A restricted namespace needs false."""
    self_check: SelfCheck = SelfCheck()
    """What a new pod must reproduce on its own device before it takes traffic."""
    server: Server = Server()
    """The server's batching, limits and authentication."""
