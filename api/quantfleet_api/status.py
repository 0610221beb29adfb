"""The status of a QuantizedModel: for people and tools to read. The operator decides nothing from it."""

from typing import Literal

from pydantic import Field

from quantfleet_api.jobs import GateFigures, Origin, Unscored
from quantfleet_api.schema import STORED_DEFAULT, Record

Phase = Literal[
    "Pending",
    "Preparing",
    "Calibrating",
    "Quantizing",
    "Importing",
    "AwaitingApproval",
    "Signing",
    "RollingOut",
    "Ready",
    "Failed",
    "Suspended",
]
Outcome = Literal[
    "AwaitingApproval", "RollingOut", "Serving", "Replaced", "Undone", "RolledBack", "Cancelled"
]


class Condition(Record):
    type: str
    """Ready (this generation is serving), Available (something is), Reconciling or Stalled."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """Why, as one word."""
    message: str
    """Why, as a sentence."""
    observed_generation: int
    """The generation that the condition describes."""
    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})
    """When the condition's status last changed."""


class Revision(Record):
    name: str
    """A hash of the artifact and the pod template."""
    artifact: str
    """The artifact's digest."""
    ready_replicas: int = 0
    """How many of this revision's pods take traffic."""
    gate: GateFigures | None = None
    """The scores of this revision's artifact."""
    unscored: bool | None = None
    """True where it has passed no gate, because of `rngd.asPublished`."""
    route_percent: int | None = None
    """With `serving.route`: the share of its requests that this revision is given."""


class HistoryEntry(Record):
    """One try of a revision. A revision that comes back gets another."""

    revision: str
    """The revision's name."""
    outcome: Outcome
    """Where it stands, or how it ended."""
    message: str | None = None
    """Why it ended."""
    artifact: str
    """The artifact's digest."""
    source: Origin | None = None
    """The float model."""
    gate: GateFigures | None = None
    """The artifact's scores."""
    started_at: str
    """When its first pod was asked for."""
    stable_at: str | None = None
    """When it became the serving revision, if it did."""
    ended_at: str | None = None
    """When another revision took over, or it was given up."""
    restarts: int | None = None
    """How often its containers restarted while it was the serving revision."""
    last_restart: str | None = None
    """When and why the last one did."""
    undoable: bool = False
    """Whether `quantfleet undo` can go to this revision."""


class Store(Record):
    repository: str
    """Where this namespace's artifacts are."""
    bundled: bool
    """Whether that is the chart's own store."""


class Status(Record):
    observed_generation: int = Field(default=-1, json_schema_extra=STORED_DEFAULT)
    """The generation that this status describes."""
    phase: Phase | None = None
    """A one-word summary. Scripts should read the conditions."""
    conditions: list[Condition] = Field(
        default_factory=list,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """Ready, Available, Reconciling and Stalled."""
    target: str | None = None
    """The target, followed by "(Simulated)" where the NPU is."""
    gate: GateFigures | None = None
    """The latest verdict, which need not be of what is serving."""
    unscored: Unscored | None = None
    """In place of `gate`, where the latest build is of `rngd.asPublished`."""
    warnings: list[str] | None = None
    """The first few warnings of the latest verdict, such as that the model is worse than the one that was
    serving; the report has them all. Then those about serving, such as pods that have restarted."""
    advice: str | None = None
    """After a failed gate: the first thing to try. The report has more, as YAML to paste."""
    serving_revision: Revision | None = None
    """The last revision that rolled out completely."""
    attempted_revision: Revision | None = None
    """The revision that the spec asks for."""
    history: list[HistoryEntry] | None = None
    """The latest revisions that were tried, newest first."""
    report: str | None = None
    """The digest of the artifact that holds the latest report, whether its gate passed or not."""
    kept_digests: list[str] = Field(default_factory=list)
    """What the store must keep: the kept revisions' artifacts, and what a build under way reads."""
    replicas: int = 0
    """How many serving pods exist."""
    ready_replicas: int = 0
    """How many pods take traffic."""
    selector: str | None = None
    """The label selector of the serving pods, for autoscalers."""
    url: str | None = None
    """The Service's address inside the cluster."""
    preview_url: str | None = None
    """The address of a revision that awaits approval."""
    store: Store | None = None
    """The registry that holds the artifacts and the report."""
